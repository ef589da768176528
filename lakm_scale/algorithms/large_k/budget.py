"""Limits of large-k training. Like those of `SearchBudget`, they never depend on the memory limit or the workers."""

from dataclasses import dataclass

from lakm_scale.limits import MIB


@dataclass(frozen=True, kw_only=True)
class LargeKBudget:
    """When `method="auto"` trains over candidate lists, and how much work each step gets."""

    # Clusters from which it is used, and the rows for each cluster above which it is not used below the last value:
    # the search on a sample then reaches the same cost as quickly, and needs no scratch space.
    min_clusters: int = 512
    max_rows_per_cluster: int = 256
    min_clusters_at_any_size: int = 2048
    # With fewer values in the dataset or fewer clusters than these, training is cheap, so `tol` is lowered in
    # proportion, down to the last fraction.
    cheap_value_count: int = 2**26
    cheap_cluster_count: int = 4096
    min_tolerance_fraction: float = 0.1
    # A mean of m rows costs about 1 / m more than the exact mean, so each cluster gets this many training rows divided
    # by `tol`, clipped to the next values.
    rows_times_tolerance: float = 1.5
    training_rows_per_cluster: tuple[int, int] = (32, 4096)
    # A row whose cost is this multiple of the median or more is sampled in proportion to its cost. The multiple is
    # doubled until that adds at most this fraction of rows.
    high_cost_ratio: float = 2.0
    max_oversampling: float = 0.25
    # Training first converges on this fraction of the rows, clipped to these rows for each cluster. It is skipped if
    # that would be more than the last fraction.
    pilot_fraction: float = 0.3
    pilot_rows_per_cluster: tuple[int, int] = (20, 64)
    max_pilot_fraction: float = 0.6
    # The other rows of a cell start at the nearest of this multiple of its share of the centers.
    extension_center_factor: float = 1.5
    # Rows of a cell: few enough to stay in the CPU cache, and at most this many bytes of float32.
    cell_rows: int = 2**14
    cell_bytes: int = 24 * MIB
    # Clusters in the mean cell at least, so that most rows are near no boundary.
    min_cell_clusters: int = 8
    # Every row is compared with every cell's center, so their number is limited.
    max_cells: int = 2048
    # A cell with this multiple of the planned rows is cut into several, which bounds the memory of a task.
    max_cell_growth: int = 4
    # Sample rows for each cell's center, the limit of their size, and the Lloyd steps on them.
    coarse_rows_per_cell: int = 256
    coarse_sample_bytes: int = 64 * MIB
    coarse_steps: int = 3
    # Rows that such a center needs if training samples. A rare cluster at a center would cost little, and be missed.
    min_coarse_cell_rows: int = 4
    # Reading a spilled cell takes one read for each input partition. From this many, the cells are rewritten once.
    max_cell_pieces: int = 64
    # Cells get centers in proportion to cost, but their mean cost counts as within this factor of the median cell's,
    # so that outliers do not starve the other cells. Swaps correct the rest.
    max_cost_ratio: float = 4.0
    # One cell in this many, and at least the next number, is initialized both with and without `init` or the
    # predictions. These are discarded if their cost is higher by more than the last factor.
    trial_cell_stride: int = 16
    min_trial_cells: int = 4
    max_warm_cost_ratio: float = 1.1
    # Neighbors that are stored for each center, and those that the list of a group gets. That number rises between
    # the last two numbers of clusters, as more centers are almost equally near a row.
    n_neighbors: int = 24
    n_candidates: tuple[int, int] = (64, 112)
    candidate_cluster_counts: tuple[int, int] = (4096, 16384)
    # Rows that share a list at least, which fills the vector registers of the search.
    min_group_rows: int = 16
    # Rounds of row moves after each search, which costs several times as much as one of them.
    move_rounds: int = 3
    # Rounds after the first visit only this fraction of the rows: those nearest to a boundary.
    boundary_fraction: float = 0.3
    # An iteration starts this multiple of the last shift beyond each mean, since centers drift for many iterations.
    # It rises from 0 between these mean cluster sizes: in smaller clusters the shift is mostly noise.
    momentum: float = 0.6
    momentum_rows_per_cluster: tuple[int, int] = (40, 160)
    # The neighbors are searched again once the cost has fallen by this fraction.
    neighbor_refresh_gain: float = 0.08
    # Nearest neighbors that a cluster may merge with.
    merge_neighbors: int = 8
    # Fraction of the mean cluster's cost that a swap must save, and the same if it relabels a user's cluster.
    min_swap_gain: float = 0.005
    min_warm_swap_gain: float = 0.02
    # A swap that saves this multiple of the mean cluster's cost has found a missing cluster, so training continues.
    missing_cluster_gain: float = 1.0
    # Splits are no longer proposed once swaps save under this fraction of the gain at which training ends.
    negligible_swap_fraction: float = 0.05
    # Training ends once an iteration saves less than this multiple of `tol`, since the next would save about half as
    # much. The pilot has its own multiple, and the iteration limit is a guard.
    tolerance_factor: float = 2.0
    pilot_tolerance_factor: float = 3.0
    max_iterations: int = 40
    # The work for each row grows with its features. If the training rows have more features and more values than
    # these, an iteration must save more in proportion, up to the last factor.
    costly_feature_count: int = 128
    costly_value_count: int = 2**27
    max_work_factor: float = 2.0
    # With m rows in a cluster, part of each gain only fits those rows, so it must be 1 + this / m times as large.
    overfitting_rows: int = 50
    # Rows of the dataset up to which the training labels are kept, to seed the labeling pass.
    max_seeded_rows: int = 2**26
    # Rows on which the result is compared with `init`, and the standard errors by which it must win. Otherwise a full
    # pass compares them.
    comparison_rows: int = 1024
    comparison_standard_errors: float = 5

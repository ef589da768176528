"""The tuning constants of label correction. Each depends on the data alone, so results do not depend on resources."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class CorrectionBudget:
    """The sizes of the samples, neighborhoods and tables."""

    # Wider rows are projected on this many principal directions, which are estimated from `projection_rows` rows.
    max_dimensions: int = 256
    projection_rows: int = 4096
    # Up to this many labeled rows, each is a cell of its own. More are clustered.
    max_row_cells: int = 2**16
    # Rows that are clustered into cells, and the rows among them that tune the model.
    sample_rows: int = 2**18
    tuning_rows: int = 2**16
    # Both samples grow to this many rows for each class, so that the confusions of thousands of classes are seen.
    rows_per_class: int = 32
    # Labeled rows, and sampled rows, for each cluster. Smaller clusters cost more time than they gain in accuracy.
    rows_per_cluster: int = 16
    sampled_rows_per_cluster: int = 8
    lloyd_iterations: int = 1
    # The cells that vote for a row, if cells are rows and if they are clusters.
    row_neighbors: int = 32
    cluster_neighbors: int = 16
    # The fraction of the exact neighbors that the search finds. It misses distant ones, whose votes count little.
    target_recall: float = 0.85
    # The widths of the kernels, as fractions of the range of a row's squared distances to its cells.
    kernel_widths: tuple[float, ...] = (0.05, 0.15, 0.6)
    # The width with which a row spreads its label over clusters, and the fraction below which a cluster gets none.
    label_kernel_width: float = 0.15
    min_label_weight: float = 0.02
    # Up to this many classes, histograms are exact and every class is a candidate for every row.
    max_dense_classes: int = 32
    # With more classes: the candidates of a row, and the random classes that stand for all others.
    voted_candidates: int = 12
    sampled_candidates: int = 4
    # Rows that are scored at once. Enough for dense tiles in the search, in a few tens of megabytes.
    batch_rows: int = 8192


DEFAULT_BUDGET = CorrectionBudget()

"""The constants by which a search strategy is chosen. A wrong value costs time, never a label."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KernelCostModel:
    """Times are in nanoseconds on one AVX2 core, and only their ratios matter.

    `k` is the number of centers and `d` the number of features.
    """

    # One multiply-add of a row's feature by a center's. A 32-bit lane holds one float32, two int16 or four int8.
    float32_product_ns: float = 0.021
    int16_product_ns: float = 0.0125
    int8_product_ns: float = 0.0078
    center_ns: float = 0.12  # per row and center: storing a lower bound and comparing it
    rerank_ns: float = 10  # per candidate center: the fixed part of one float32 distance
    rerank_feature_ns: float = 0.05  # per candidate center and feature

    small_k_max_centers: int = 6  # with more centers, transposing the rows into tiles is faster
    small_k_features_per_center: int = 20  # with fewer, the horizontal sum of each distance dominates

    int8_center_ns: float = 0.11  # per row and center, beyond `center_ns`: rescaling and the error bound
    int8_row_ns: float = 1.5  # per row: quantizing it
    int8_min_products: float = 2**28  # n_rows * k * d; fewer do not amortize loading another kernel
    int8_min_batch_products: float = 2**25  # batch_rows * k * d; fewer do not amortize quantizing the centers
    int8_min_reranks: float = 0.25  # per row that the saved time must cover, or the search soon falls back

    pruning_min_centers: int = 96  # with fewer, projecting a row costs about as much as scoring every center
    pruning_widths: tuple[int, ...] = (8, 16, 24, 32, 48, 64, 96, 128)  # projection dimensions to try, ascending
    pruning_sample_rows: int = 48  # enough to estimate the mean number of candidates per row
    pruning_basis_centers: int = 1024  # centers from which the principal directions are computed; bounds tuning time
    pruning_sample_centers: int = 4096  # centers among which candidates are counted; bounds tuning time
    pruning_tuning_ns: float = 2e6  # the fixed part of tuning
    pruning_tuning_value_ns: float = 25  # per feature of each center that tuning reads
    pruning_min_search_to_tuning: float = 8  # ratio of times, so that tuning in vain adds at most an eighth

    max_time_ratio: float = 0.85  # of an int8 or pruned search to the simpler one; a margin for estimation error

    grid_min_centers: int = 160  # with fewer, scoring every center is faster than a cell's random memory accesses
    grid_min_rows: int = 2**14  # fewer do not amortize building the grid
    grid_min_batch_pairs: int = 2**24  # batch_rows * k; fewer do not amortize building a grid for each batch
    grid_sample_rows: int = 4096  # enough to estimate the quantiles that bound the grid
    grid_cells_per_center: int = 64  # at most; finer cells hardly shorten the candidate lists
    grid_pairs_per_cell: int = 10_000  # of n_rows * k, at least, so that building stays a small part of searching
    grid_max_cells: int = 2**19  # bounds the memory of the cell offsets at 4 MiB

    candidate_int8_min_features: int = 8  # with fewer, int8 bounds rarely separate neighboring centers
    candidate_chunk_values: int = 2**18  # centers * d that all tiles of a group scan in turn; they stay in L2 cache
    candidate_max_chunk_size: int = 1024  # centers; bounds the lower bounds of one tile at 64 KiB
    candidate_min_chunk_size: int = 256  # centers; fewer do not amortize quantizing the rows
    candidate_chunk_size_per_result: int = 8  # at least, so that the first chunk gives a tight threshold
    float64_product_ns: float = 0.05  # one squared difference of a row's feature and a center's, in a tile
    float64_rerank_feature_ns: float = 0.15  # the same for a single row and center

    scan_min_center_values: int = 2**22  # k * d; with more, the int8 index's centers and bounds leave the cache
    scan_min_centers_for_second: int = 512  # with fewer, the dense index finds the two nearest centers faster
    scan_min_features: int = 32  # with fewer, int8 bounds too often fail to separate many centers

    cells_per_root_center: float = 2  # coarse cells / sqrt(k), at which ranking cells costs about as much as probing
    cell_training_centers: int = 24  # per cell; more hardly raise the recall
    cell_training_iterations: int = 4
    neighbor_candidates_per_result: int = 12  # centers that are scanned for each neighbor of a center
    neighbor_min_cells: int = 12  # probed for the neighbors of a center, however few are requested
    neighbor_task_rows: int = 2**13  # centers whose neighbors one task finds

    # Of an approximate search, in units of the time to score one row against one center.
    ranked_cell_cost: float = 50  # per row and ranked cell: exact distances and a sorted insertion
    probed_cell_cost: float = 60  # per row and probed cell: gathering and quantizing the row, and unused lanes
    quantized_center_cost: float = 500  # per center: building the index
    typical_cost_per_root_center: float = 14  # per row and sqrt(k), before calibration has measured it
    typical_fixed_cost: float = 300  # per row, likewise
    approximate_min_features: int = 5  # with fewer, the exact grid index is faster
    approximate_max_time_ratio: float = 0.7  # to an exact search, above which inexact labels are not worthwhile

    min_counted_center_values: int = 2**20  # k * d; a smaller index is part of the memory of the libraries
    pruning_max_center_values: int = 2**24  # k * d; bounds the memory of its float32 copies of the centers

    def estimate_index_bytes(self, n_clusters: int, n_features: int) -> int:
        """The memory of any index on a CPU with byte products, without the centers themselves."""
        n_values = n_clusters * n_features
        if n_values < self.min_counted_center_values:
            return 0
        is_scanned = n_values > self.pruning_max_center_values and n_features >= self.scan_min_features
        # Int8 values with their headers and the cells; otherwise also two float32 copies, and a tile of bounds.
        return n_values * 3 // 2 + 64 * n_clusters if is_scanned else 10 * n_values + 512 * n_clusters

    def get_chunk_size(self, n_features: int, n_results: int) -> int:
        """The candidates of a list that are scanned at a time, to find the `n_results` nearest."""
        cached_size = min(self.candidate_chunk_values // n_features, self.candidate_max_chunk_size)
        return max(cached_size, self.candidate_min_chunk_size, self.candidate_chunk_size_per_result * n_results)

    def get_max_rerank_fraction(self, n_features: int) -> float:
        """The fraction of a tile's (row, candidate) pairs whose reranking takes as long as float64 sums for all."""
        tile_ns = n_features * self.float64_product_ns + self.center_ns
        return tile_ns / (self.rerank_ns + n_features * self.float64_rerank_feature_ns)

    def get_product_ns(self, features_per_word: int) -> float:
        """The time of one multiply-add when a 32-bit word holds `features_per_word` features: 1, 2 or 4."""
        return {1: self.float32_product_ns, 2: self.int16_product_ns, 4: self.int8_product_ns}[features_per_word]

    def estimate_scan_ns(self, n_centers: int, n_features: int, features_per_word: int) -> float:
        """The time to score one row against every center."""
        return n_centers * (n_features * self.get_product_ns(features_per_word) + self.center_ns)

    def estimate_rerank_ns(self, n_features: int) -> float:
        """The time of one float32 distance from a row to a candidate center."""
        return self.rerank_ns + n_features * self.rerank_feature_ns


COST_MODEL = KernelCostModel()

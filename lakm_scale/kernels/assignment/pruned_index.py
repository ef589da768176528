"""Search that prunes centers by lower bounds from a low-dimensional (PCA) projection, and reranks the rest.

Memory layout: rows and projections are both tiles of `TileEmitter`. Projected values are integer multiples of a step,
stored as int16 pairs on x86 and as float32 elsewhere.

Error bound: a center is pruned only if its projected distance, minus the row's projection error, exceeds the float32
distance to another center plus that distance's error. Labels therefore equal the float64 arg-min.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.assignment.accelerated_index import Float32Index
from lakm_scale.kernels.assignment.center_index import IndexBuilder, IndexSpec, SearchResult
from lakm_scale.kernels.assignment.int8_index import estimate_int8_search
from lakm_scale.kernels.assignment.projection import (
    PROJECTED_VALUES_PER_WORD,
    compute_principal_directions,
    project_points,
    truncate_projection,
)
from lakm_scale.kernels.assignment.reranking import (
    Workspace,
    compute_float32_distance,
    get_float32_error_bound,
    get_tile_address,
    get_workspace,
    rerank_float32,
    shift_row,
)
from lakm_scale.kernels.assignment.tiles.dense import (
    BIAS,
    DOT_FACTOR,
    ERROR_BOUND,
    FLOAT32_ROUNDOFF,
    MIN_UPPER_BOUND,
    NORM_MARGIN,
    SQUARED_NORM,
    WORD_BYTES,
    compute_tile_bounds,
    filter_tile_candidates,
    make_filter_limits,
    pack_tile,
)
from lakm_scale.kernels.assignment.tiles.layout import (
    MAX_FLOAT32_MAGNITUDE,
    MIN_FLOAT32_MAGNITUDE,
    TILE_SLACK_WORDS,
    TileLayout,
    get_features_per_word,
    make_tile_layout,
    select_origin,
)
from lakm_scale.kernels.assignment.tiles.packed_centers import PackedCenters, pack_centers
from lakm_scale.kernels.distances.pairwise import compute_pairwise_distances
from lakm_scale.kernels.jit.compiler import disable_refcounting, inlined_kernel, kernel
from lakm_scale.kernels.jit.instruction_set import ISA
from lakm_scale.kernels.jit.intrinsics import get_address, trailing_zeros

MAX_PROJECTED_VALUE = 8191  # the maximum magnitude of a row's projected values, in steps
_ROW_TO_CENTER_RANGE = 4  # so that only rows far outside the centers are clipped
_MIN_STEP = 1e-16  # keeps the reciprocal of the step finite
_TILE_ROWS = ISA.tile_rows
_BLOCK_CENTERS = ISA.centers_per_block
# Its dtype selects int16 pairs or float32 as the words in which projections are multiplied.
_PROJECTED_DTYPE_TAG = np.zeros(0, np.uint8 if PROJECTED_VALUES_PER_WORD == 2 else np.float32)
_IDENTITY_LIMITS = make_filter_limits()  # the filter's threshold is then the minimum upper bound itself


class ProjectedCenters(NamedTuple):
    """The projected centers, and what is needed to project rows in the same way."""

    packed_basis: PackedCenters  # the directions, packed so that a row's scores are its coordinates
    packed_centers: PackedCenters  # the centers' projections, in units of `step`
    shifted_centers: np.ndarray  # (n_centers, padded width) float32: the centers minus the origin, for reranking
    coordinate_error: float  # bounds the error of a row's coordinates, relative to its norm
    width: int  # values in a projection
    step: float  # the quantization step of projections


class _RowLayout(NamedTuple):
    """The fields of a `TileLayout` that the kernel reads."""

    origin_bytes: np.ndarray
    tail_mask: np.ndarray
    packed_origin: np.ndarray
    tail_masks: np.ndarray
    words_per_row: int


class PrunedIndex(Float32Index):
    """Bounds distances from below in a projection onto `basis`, (width - 1, n_features) orthonormal directions, and
    reranks the remaining candidates in float32."""

    def __init__(self, centers: np.ndarray, tile_layout: TileLayout, shifted: np.ndarray, basis: np.ndarray) -> None:
        super().__init__(centers, tile_layout, shifted)
        self.projection = _project_centers(centers, shifted, tile_layout, basis)

    @classmethod
    def needs_sample(cls, spec: IndexSpec) -> bool:
        # No CPU has a slower exhaustive search than that by float32 products.
        n_centers, n_features = spec.centers.shape
        return _should_tune(spec, spec.cost_model.estimate_scan_ns(n_centers, n_features, 1))

    @classmethod
    def plan(cls, spec: IndexSpec) -> IndexBuilder | None:
        if spec.sample is None or not len(spec.sample):
            return None
        exhaustive_ns = _estimate_exhaustive_ns(spec)
        if not _should_tune(spec, exhaustive_ns):
            return None
        basis = _choose_basis(spec, spec.sample, spec.cost_model.max_time_ratio * exhaustive_ns)
        return (
            None
            if basis is None
            else partial(cls.build, tile_layout=make_tile_layout(spec.centers, spec.dtype), basis=basis)
        )

    def _assign_rows(self, points: np.ndarray, out: SearchResult) -> None:
        tile_layout = self.tile_layout
        projection = self.projection
        buffers = get_workspace(
            points,
            len(projection.packed_centers.score_terms),
            tile_words=tile_layout.words_per_row + TILE_SLACK_WORDS,
            projection_width=len(projection.packed_basis.score_terms) + _BLOCK_CENTERS,
            shifted_width=len(tile_layout.origin),
        )
        packed_origin, tail_masks = tile_layout.pack_layout
        row_layout = _RowLayout(
            tile_layout.origin_bytes, tile_layout.tail_mask, packed_origin, tail_masks, tile_layout.words_per_row
        )
        _assign_tiles(
            points,
            self.centers,
            row_layout,
            projection,
            _PROJECTED_DTYPE_TAG,
            _IDENTITY_LIMITS,
            buffers,
            out.labels,
            out.approximate_distances,
        )


def _estimate_exhaustive_ns(spec: IndexSpec) -> float:
    """The time per row of the faster of the dense and int8 searches on this CPU."""
    n_centers, n_features = spec.centers.shape
    model = spec.cost_model
    dense_ns = model.estimate_scan_ns(n_centers, n_features, get_features_per_word(spec.dtype))
    int8 = estimate_int8_search(spec)
    return dense_ns if int8 is None else min(dense_ns, int8.row_ns + model.estimate_rerank_ns(n_features))


def _should_tune(spec: IndexSpec, exhaustive_ns: float) -> bool:
    n_centers, n_features = spec.centers.shape
    model = spec.cost_model
    is_too_large = spec.centers.size > model.pruning_max_center_values and n_features >= model.scan_min_features
    if n_centers < model.pruning_min_centers or is_too_large:
        return False
    n_read = min(n_centers, model.pruning_basis_centers) + min(n_centers, model.pruning_sample_centers)
    tuning_ns = model.pruning_tuning_ns + model.pruning_tuning_value_ns * n_features * n_read
    return spec.n_rows * exhaustive_ns > model.pruning_min_search_to_tuning * tuning_ns


def _choose_basis(spec: IndexSpec, sample: np.ndarray, max_ns: float) -> np.ndarray | None:
    """The basis that assigns rows like `sample` fastest, or None if none takes less than `max_ns` per row."""
    centers = spec.centers
    n_centers, n_features = centers.shape
    model = spec.cost_model
    product_ns = model.get_product_ns(get_features_per_word(spec.dtype))
    rerank_ns = model.estimate_rerank_ns(n_features)
    scan_ns = {
        width: width * n_features * product_ns + model.estimate_scan_ns(n_centers, width, PROJECTED_VALUES_PER_WORD)
        for width in model.pruning_widths
        if 2 * width <= min(n_features, n_centers)
    }
    widths = [width for width in scan_ns if scan_ns[width] + rerank_ns < max_ns]
    origin = select_origin(centers, spec.dtype).astype(np.float64)
    basis_centers = _subsample_rows(centers, model.pruning_basis_centers) - origin
    if not widths:
        return None
    if (
        not MIN_FLOAT32_MAGNITUDE
        < np.abs(basis_centers).max()
        <= np.abs([centers.min(axis=0) - origin, centers.max(axis=0) - origin]).max()
        < MAX_FLOAT32_MAGNITUDE
    ):
        return None
    directions = compute_principal_directions(basis_centers, widths[-1])
    rows = _subsample_rows(sample, model.pruning_sample_rows)
    sampled_centers = _subsample_rows(centers, model.pruning_sample_centers)
    distances = compute_pairwise_distances(rows, sampled_centers)
    projected_rows = project_points(rows, origin, directions)
    projected_centers = project_points(sampled_centers, origin, directions)
    best_basis = None
    best_ns = max_ns
    for width in widths:
        if scan_ns[width] > best_ns:
            break
        lower_bounds = compute_pairwise_distances(
            truncate_projection(projected_rows, width), truncate_projection(projected_centers, width)
        )
        upper_bounds = distances[np.arange(len(rows)), lower_bounds.argmin(axis=1), None]
        n_candidates = (lower_bounds <= 1.01 * upper_bounds).sum(axis=1).mean()
        row_ns = scan_ns[width] + n_candidates * np.sqrt(n_centers / len(sampled_centers)) * rerank_ns
        if row_ns < best_ns:
            best_basis = directions[: width - 1]
            best_ns = row_ns
    return best_basis


def _subsample_rows(rows: np.ndarray, max_rows: int) -> np.ndarray:
    """At most `max_rows` evenly spaced `rows`, as contiguous float64."""
    return np.ascontiguousarray(rows[:: -(-len(rows) // max_rows)], np.float64)


def _project_centers(
    centers: np.ndarray, shifted: np.ndarray, tile_layout: TileLayout, basis: np.ndarray
) -> ProjectedCenters:
    n_features = centers.shape[1]
    width = len(basis) + 1
    packed_basis = pack_centers(basis, np.zeros(n_features), tile_layout.features_per_word, tile_layout.words_per_row)
    packed_basis.score_terms[:, [BIAS, ERROR_BOUND]] *= 0  # the score becomes the plain dot product
    packed_basis.score_terms[:, DOT_FACTOR] *= -1
    quantization_error = (
        np.sqrt(n_features) / 2 * float(packed_basis.score_terms[0, DOT_FACTOR])
        if tile_layout.features_per_word > 1
        else 0
    )
    coordinate_error = float(np.sqrt(width) * (quantization_error + 1.01 * (n_features + width + 8) * FLOAT32_ROUNDOFF))
    projected = project_points(centers, tile_layout.origin[:n_features], basis)
    step = max(_ROW_TO_CENTER_RANGE * float(np.abs(projected).max()) / MAX_PROJECTED_VALUE, _MIN_STEP)
    packed_centers = pack_centers(
        projected / step,
        np.zeros(width),
        PROJECTED_VALUES_PER_WORD,
        width // PROJECTED_VALUES_PER_WORD,
        MAX_PROJECTED_VALUE,
    )
    packed_centers.score_terms[:, ERROR_BOUND] = 0  # so that the first filter selects the minimum lower bound
    return ProjectedCenters(packed_basis, packed_centers, shifted, coordinate_error, width, step)


@disable_refcounting
@kernel
def _assign_tiles(
    points: np.ndarray,
    centers: np.ndarray,
    row_layout: _RowLayout,
    projection: ProjectedCenters,
    projected_dtype_tag: np.ndarray,
    identity_limits: np.ndarray,
    buffers: Workspace,
    labels: np.ndarray,
    approximate_distances: np.ndarray,
) -> None:
    """Fill `labels` and `approximate_distances`, which come from `allocate_results`."""
    n_rows, n_features = points.shape
    n_centers = len(centers)
    row_bytes = n_features * points.itemsize
    basis = projection.packed_basis
    packed_centers = projection.packed_centers
    shifted_centers = projection.shifted_centers
    shifted_width = shifted_centers.shape[1]
    relative_error = get_float32_error_bound(n_features)
    norm_margin = packed_centers.filter_limits[NORM_MARGIN] / 2
    squared_norms = buffers.row_statistics[SQUARED_NORM * _TILE_ROWS :]
    min_upper_bounds = buffers.row_statistics[MIN_UPPER_BOUND * _TILE_ROWS :]

    statistics_address = get_address(buffers.row_statistics)
    tile_address = get_address(buffers.tile)
    bounds_address = get_address(buffers.lower_bounds)
    shifted_address = get_address(buffers.shifted_rows)
    layout_arguments = (
        row_bytes,
        len(row_layout.tail_masks),
        get_address(row_layout.packed_origin),
        get_address(row_layout.tail_masks),
    )
    shift_arguments = (shifted_width, get_address(row_layout.origin_bytes), get_address(row_layout.tail_mask))
    tile_arguments = (tile_address, row_layout.words_per_row)
    basis_arguments = (
        get_address(basis.words),
        get_address(basis.score_terms),
        len(basis.score_terms) // _BLOCK_CENTERS,
    )
    projected_arguments = (get_address(buffers.projected_tile), projection.width // PROJECTED_VALUES_PER_WORD)
    center_arguments = (
        get_address(packed_centers.words),
        get_address(packed_centers.score_terms),
        len(packed_centers.score_terms) // _BLOCK_CENTERS,
    )
    filter_arguments = (
        bounds_address,
        n_centers,
        statistics_address,
        get_address(identity_limits),
        get_address(buffers.candidate_masks),
    )

    for start in range(0, n_rows, _TILE_ROWS):
        # Project the rows, and find each one's nearest center in the projection.
        rows_address = get_tile_address(points, start, buffers.padded_rows)
        pack_tile(points, (rows_address, *layout_arguments, tile_address, statistics_address))
        compute_tile_bounds(
            points, (*tile_arguments, *basis_arguments, statistics_address, get_address(buffers.projected_rows))
        )
        _quantize_projections(
            buffers.projected_rows,
            squared_norms,
            projection.width,
            projection.step,
            projection.coordinate_error,
            buffers.projected_tile,
            buffers.projected_squared_norms,
            buffers.projection_errors,
        )
        compute_tile_bounds(
            projected_dtype_tag, (*projected_arguments, *center_arguments, statistics_address, bounds_address)
        )
        output_arguments = (get_address(labels) + WORD_BYTES * start, get_address(buffers.discarded_distances))
        filter_tile_candidates(points, (*filter_arguments, *output_arguments))

        # The full distance to that center is the upper bound that prunes the others.
        for lane in range(min(_TILE_ROWS, n_rows - start)):
            row_address = shifted_address + WORD_BYTES * shifted_width * lane
            first_candidate = min(max(labels[start + lane], 0), n_centers - 1)
            shift_row(points, (rows_address + lane * row_bytes, *shift_arguments, row_address))
            distance = compute_float32_distance(row_address, shifted_centers, first_candidate)
            approximate_distances[start + lane] = distance
            min_upper_bounds[lane] = _compute_max_score(
                distance,
                relative_error,
                projection.step,
                buffers.projection_errors[lane],
                buffers.projected_squared_norms[lane],
                norm_margin,
            )
        ambiguous_row_mask = filter_tile_candidates(points, (*filter_arguments, *output_arguments))

        while ambiguous_row_mask != 0 and start + trailing_zeros(ambiguous_row_mask) < n_rows:
            lane = trailing_zeros(ambiguous_row_mask)
            ambiguous_row_mask &= ambiguous_row_mask - 1
            row = start + lane
            row_address = shifted_address + WORD_BYTES * shifted_width * lane
            labels[row], approximate_distances[row], _ = rerank_float32(
                points, row, row_address, centers, shifted_centers, buffers.candidate_masks, squared_norms[lane]
            )


@disable_refcounting
@inlined_kernel
def _compute_max_score(
    distance: float,
    relative_error: float,
    step: float,
    projection_error: float,
    squared_norm: float,
    norm_margin: float,
) -> float:
    """The maximum projected score of a center within the squared `distance` of a row.

    `projection_error` and `squared_norm` are those of the row's projection, in units of `step`.
    """
    max_projected_distance = np.sqrt(distance) * (1 / step) + projection_error
    # The factors 1.00001 and 0.99999 cover the float32 rounding of the score and of the squared norm.
    return float(
        ((1.00001 + relative_error) * max_projected_distance * max_projected_distance - 0.99999 * squared_norm) / 2
        + norm_margin * squared_norm
    )


@disable_refcounting
@inlined_kernel
def _quantize_projections(
    projected_rows: np.ndarray,
    squared_norms: np.ndarray,
    width: int,
    step: float,
    coordinate_error: float,
    tile: np.ndarray,
    projected_squared_norms: np.ndarray,
    projection_errors: np.ndarray,
) -> None:
    """Append residual norms to `projected_rows`, round them to multiples of `step`, and pack them into `tile`.

    Also writes each projection's squared norm and error bound, in units of `step`. Values are clipped to a box that
    contains every projected center, which can only reduce distances, so lower bounds still hold.
    """
    residuals = projected_rows[(width - 1) * _TILE_ROWS :]
    scale = np.float32(1 / step)
    max_value = np.float32(MAX_PROJECTED_VALUE)
    relative_error = np.float32(coordinate_error)
    quantization_error = np.float32(np.sqrt(width) / 2 + 0.1)
    for lane in range(_TILE_ROWS):
        residuals[lane] = squared_norms[lane]
        projected_squared_norms[lane] = 0
    for axis in range(width - 1):
        values = projected_rows[axis * _TILE_ROWS :]
        for lane in range(_TILE_ROWS):
            residuals[lane] -= values[lane] * values[lane]
    # The squared residual is a difference, so its error is relative to the row's squared norm.
    for lane in range(_TILE_ROWS):
        residuals[lane] = np.sqrt(max(residuals[lane], np.float32(0)))
        squared_residual_error = np.float32(3) * relative_error * squared_norms[lane]
        absolute_error = relative_error * np.sqrt(squared_norms[lane]) + squared_residual_error / (
            max(residuals[lane], np.sqrt(squared_residual_error)) + np.float32(1e-30)
        )
        projection_errors[lane] = quantization_error + absolute_error * scale
    for axis in range(width):
        values = projected_rows[axis * _TILE_ROWS :]
        for lane in range(_TILE_ROWS):
            value = np.rint(min(max(values[lane] * scale, -max_value), max_value))
            values[lane] = value
            projected_squared_norms[lane] = projected_squared_norms[lane] + value * value
    for word in range(width // PROJECTED_VALUES_PER_WORD):
        out = tile[word * _TILE_ROWS :]
        axis = word // 2 * 4 + word % 2 if PROJECTED_VALUES_PER_WORD == 2 else word
        low_halves = projected_rows[axis * _TILE_ROWS :]
        high_halves = projected_rows[(axis + 2) * _TILE_ROWS :]
        for lane in range(_TILE_ROWS):
            if PROJECTED_VALUES_PER_WORD == 2:
                out[lane] = np.int32(np.int32(low_halves[lane]) & 0xFFFF | np.int32(high_halves[lane]) << 16).view(
                    np.float32
                )
            else:
                out[lane] = low_halves[lane]

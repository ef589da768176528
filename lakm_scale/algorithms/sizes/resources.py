"""The memory, passes and scratch space of balancing and of labeling under limits."""

from collections.abc import Iterator

from lakm_scale.algorithms.large_k.resources import estimate_iteration
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.sizes.gathering import get_gathering_task_bytes, get_training_bytes, plan_training_rows
from lakm_scale.algorithms.sizes.pages import (
    STORED_ROW_BYTES,
    TALLY_CLUSTER_BYTES,
    fits_in_memory,
    get_max_resident_bytes,
)
from lakm_scale.algorithms.sizes.sample import count_sample_rows
from lakm_scale.algorithms.sizes.search import get_search_task_bytes
from lakm_scale.dataset.partitions import FLOAT64_BYTES
from lakm_scale.dataset.sampling import estimate_sample_resources
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.assignment.cost_model import COST_MODEL

BALANCING_PHASE = "balance"
LIMITING_PHASE = "limit"
_CENTER_COPIES = 3  # the first centers, the balanced ones, and those that an index holds
_SELECTION_BYTES_PER_KEY = 48  # a collected key, its group, and the arrays that sort them
_PAGE_ROW_BYTES = 40  # the columns of the pages that every fit writes


def get_client_bytes(problem: FitProblem) -> int:
    """Return the memory that the client holds from balancing to the last label, without the training rows."""
    dataset = problem.dataset
    page_bytes = dataset.n_rows * STORED_ROW_BYTES
    return (
        _CENTER_COPIES * problem.n_clusters * dataset.n_features * FLOAT64_BYTES
        + COST_MODEL.estimate_index_bytes(problem.n_clusters, dataset.n_features)
        + _SELECTION_BYTES_PER_KEY * min(dataset.n_rows, problem.budget.sizes.max_collected_keys)
        + (page_bytes if fits_in_memory(problem, page_bytes) else 0)
    )


def estimate_size_stages(problem: FitProblem, is_refresh: bool, compute_labels: bool) -> Iterator[ResourceEstimate]:
    """Yield the stages that follow those of the method, or in a refresh replace them."""
    config = problem.config
    dataset = problem.dataset
    if is_refresh:
        yield estimate_sample_resources(dataset, count_sample_rows(problem), 0)._replace(name="agreement sample")
    client_bytes = get_client_bytes(problem)
    spilled_row_count = 0 if fits_in_memory(problem, dataset.n_rows * STORED_ROW_BYTES) else dataset.n_rows
    search = dataset.estimate_pass("assign", TALLY_CLUSTER_BYTES * problem.n_clusters, get_search_task_bytes(problem))
    search = search._replace(reserved_bytes=client_bytes, scratch_bytes=spilled_row_count * _PAGE_ROW_BYTES)
    is_balanced = is_refresh or (config.refine and config.max_cluster_size is not None)
    may_recenter = config.refine and config.max_changed_fraction is not None
    if is_balanced:
        yield search._replace(name=BALANCING_PHASE)
    if is_balanced or may_recenter:
        layout = plan_training_rows(problem)
        row_bytes = get_training_bytes(problem, layout.n_rows)
        # The rows of a few clusters may stay in memory even if all rows would not.
        resident_bytes = min(row_bytes, get_max_resident_bytes(problem))
        gathering = dataset.estimate_pass("gather", 0, get_gathering_task_bytes(problem, layout))
        gathering_count = is_balanced + may_recenter
        yield gathering._replace(
            passes=0,
            extra_passes=gathering_count,
            reserved_bytes=client_bytes + resident_bytes,
            extra_scratch_bytes=2 * gathering_count * row_bytes if layout.is_spilled else 0,
        )
        iteration = estimate_iteration(problem, layout)
        table_bytes = estimate_iteration(problem, layout._replace(is_spilled=True)).reserved_bytes
        yield iteration._replace(
            name="iterate", reserved_bytes=client_bytes + resident_bytes + table_bytes, retained_bytes=0
        )
    if compute_labels:
        # Balancing may find the final labels itself. A size limit may need the alternatives and the leftover rows.
        yield search._replace(
            passes=int(not is_balanced),
            extra_passes=is_balanced + may_recenter + 2 * (config.max_cluster_size is not None),
            extra_scratch_bytes=(1 + may_recenter) * spilled_row_count * STORED_ROW_BYTES,
        )

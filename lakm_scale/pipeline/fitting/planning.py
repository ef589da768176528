"""Estimate the resources of a fit before it reads a point, and refuse a fit that exceeds the memory or the disk."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from copy import replace
from itertools import chain
from typing import Any, NamedTuple

from lakm_scale.algorithms.common.dataset_search import advise_approximation
from lakm_scale.algorithms.method import KMEANS
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.group_counts import needs_group_counts
from lakm_scale.dataset.label_output import estimate_label_bytes
from lakm_scale.dataset.read_memory import assume_largest_partitions
from lakm_scale.dataset.sampling import estimate_sample_size
from lakm_scale.display.html import SummaryMixin
from lakm_scale.display.text import format_count
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.memory_advice import advise_memory_limits, count_stage_tasks
from lakm_scale.execution.resources import SCRATCH_OPTION, ResourceEstimate, check_disk_space
from lakm_scale.io.locations import Location
from lakm_scale.limits import LIBRARY_BYTES, MIB, MemoryLimitError
from lakm_scale.pipeline.fitting.problem_setup import ProblemSetup

# Upper bounds on the memory that methods use for the sample, outside the memory budget. Tests compare them with peaks.
_FLOAT64_BYTES = 8
_FIXED_SAMPLE_WORK_BYTES = MIB
_BYTES_PER_SAMPLE_ROW = 160  # costs, labels and weights
_CENTER_SET_COUNT = 32  # sets of float64 centers that exist at once
_MAX_FLOAT64_SAMPLE_ROWS = 2**14  # rows that are converted to float64 at once
_BYTES_PER_FLOAT64_SAMPLE_ROW = 256  # in addition to its features


class Plan(SummaryMixin, dict[str, Any]):
    """The resources of a fit, as a dictionary whose keys `docs/clusters.md` lists. `print` shows a summary."""

    def summary(self) -> dict[str, str]:
        """Return the title and the text of each line that `print` shows."""
        from dask.utils import format_bytes

        passes = format_count(self["passes"], "pass")
        reads = format_bytes(self["bytes_read"])
        if self["most_passes"] > self["passes"]:
            passes += f", and up to {self['most_passes']} if the data calls for more"
            reads += f", and up to {format_bytes(self['most_bytes_read'])}"
        memory = f"up to {format_bytes(self['memory_bytes'])}"
        if self["worker_memory_bytes"] is not None:
            memory += f" here and {format_bytes(self['worker_memory_bytes'])} on each worker"
        shape = "{rows:,} x {features:,} {dtype}".format(**self["input"])
        lines = {
            "input": f"{shape}, in {format_count(self['input']['parts'], 'partition')}",
            "clusters": f"{self['clusters']:,}",
            "passes": passes,
            "reads": reads,
            "scratch": f"up to {format_bytes(self['scratch_bytes'])} in {self['scratch_dir']}",
            "output": f"up to {format_bytes(self['output_bytes'])}",
            "memory": f"{memory}, on top of {format_bytes(LIBRARY_BYTES)} for Python and its libraries",
        }
        if self["notes"]:
            lines["note"] = " ".join(self["notes"])
        return lines


class _PeakMemory(NamedTuple):
    client_bytes: int
    worker_bytes: int


class _DiskUsage(NamedTuple):
    required_bytes: int
    extra_bytes: int  # used only if optional passes run


def make_plan(
    setup: ProblemSetup, opening_stages: Sequence[ResourceEstimate], writes_labels: bool, output: Location | None
) -> Plan:
    """Add up the stages of a fit. Raises `InputError` if one exceeds the memory limit or the free disk space.

    Parameters
    ----------
    setup : ProblemSetup
    opening_stages : sequence of ResourceEstimate
        The stages that open the input. Empty if it is open already.
    writes_labels : bool
        Whether the fit labels every row.
    output : Location or None
        Where the labels go. With None they stay in memory or in scratch space.
    """
    problem = setup.problem
    context = problem.context
    dataset = problem.dataset
    uses_workers = not context.executor.shares_memory
    with advise_fit_memory(setup, writes_labels, opening_stages):
        stages, peak = _simulate_stages(problem, _iter_stages(setup, opening_stages, writes_labels))

    passes = int(sum(stage.passes for stage in stages))
    extra_passes = int(sum(stage.extra_passes for stage in stages))
    bytes_read = passes * dataset.n_bytes + int(sum(stage.partial_read_bytes for stage in stages))
    extra_bytes_read = extra_passes * dataset.n_bytes + int(sum(stage.extra_partial_read_bytes for stage in stages))

    no_usage = _DiskUsage(0, 0)
    label_usage = _estimate_label_usage(setup, stages) if writes_labels else no_usage
    has_scratch_labels = output is None and (uses_workers or not setup.opened_input.in_memory)
    scratch_label_usage = label_usage if has_scratch_labels else no_usage
    output_usage = no_usage if output is None else label_usage
    scratch_bytes = scratch_label_usage.required_bytes + int(sum(stage.scratch_bytes for stage in stages))
    extra_scratch_bytes = scratch_label_usage.extra_bytes + int(sum(stage.extra_scratch_bytes for stage in stages))
    if not context.is_resumed:
        check_disk_space(
            [(context.scratch_dir, scratch_bytes, SCRATCH_OPTION), (output, output_usage.required_bytes, "the output")]
        )
    if scratch_bytes and uses_workers:
        context.make_scratch_directory("probe")  # raises unless all workers can access scratch_dir

    notes = []
    if setup.opened_input.has_unknown_labels and dataset.n_groups:
        notes.append(
            f"The labels are read with the points, so {problem.n_clusters:,} clusters of equal size are assumed."
        )
    is_exact_kmeans = setup.method.family == KMEANS and problem.config.target_recall is None
    if writes_labels and is_exact_kmeans and (advice := advise_approximation(dataset, problem.n_clusters)):
        notes.append(advice)
    return Plan(
        input={
            "rows": dataset.n_rows,
            "features": dataset.n_features,
            "dtype": setup.opened_input.dtype.name,
            "parts": len(dataset.partitions),
        },
        clusters=problem.n_clusters,
        stages=[stage.name for stage in stages],
        passes=passes,
        most_passes=passes + extra_passes,
        bytes_read=bytes_read,
        most_bytes_read=bytes_read + extra_bytes_read,
        scratch_dir=str(context.scratch_dir),
        scratch_bytes=scratch_bytes + extra_scratch_bytes,
        output_bytes=output_usage.required_bytes + output_usage.extra_bytes,
        memory_bytes=peak.client_bytes,
        worker_memory_bytes=peak.worker_bytes if uses_workers else None,
        notes=notes,
    )


def advise_fit_memory(
    setup: ProblemSetup, writes_labels: bool, opening_stages: Sequence[ResourceEstimate] = ()
) -> AbstractContextManager[None]:
    """Make a `MemoryLimitError` in the block name limits that suffice for every stage, including the optional ones."""

    def check_fit(context: JobContext) -> None:
        problem = replace(setup.problem, context=context, dataset=assume_largest_partitions(setup.problem.dataset))
        stages = _iter_stages(setup._replace(problem=problem), opening_stages, writes_labels)
        _simulate_stages(problem, (stage._replace(is_optional=False) for stage in stages))

    return advise_memory_limits(setup.problem.context, check_fit)


def _iter_stages(
    setup: ProblemSetup, opening_stages: Sequence[ResourceEstimate], writes_labels: bool
) -> Iterable[ResourceEstimate]:
    dataset = setup.problem.dataset
    counting_stages = [dataset.estimate_pass("count")] if needs_group_counts(dataset) else []
    return chain(opening_stages, counting_stages, setup.method.estimate_resources(setup.problem, writes_labels))


def _simulate_stages(
    problem: FitProblem, lazy_stages: Iterable[ResourceEstimate]
) -> tuple[list[ResourceEstimate], _PeakMemory]:
    """Evaluate each stage while the memory that earlier stages retain is reserved, as it will be in the fit."""
    stages = []
    peaks = []
    sample_work_bytes = 0
    with ExitStack() as reservations:
        for stage in lazy_stages:
            if stage.name == "sample":
                sample_work_bytes = _estimate_sample_work_bytes(problem)
            stages.append(stage)
            peaks.append(_estimate_peak_memory(problem, stage, sample_work_bytes))
            reservations.enter_context(problem.context.memory.reserve(stage.retained_bytes))
    return stages, _PeakMemory(max(peak.client_bytes for peak in peaks), max(peak.worker_bytes for peak in peaks))


def _estimate_peak_memory(problem: FitProblem, stage: ResourceEstimate, sample_work_bytes: int) -> _PeakMemory:
    """Return the peak memory of `stage`. If it is required and exceeds the limit, raise the error that it would."""
    context = problem.context
    reserved_bytes = context.memory.reserved_bytes + stage.reserved_bytes
    try:
        concurrent_tasks = count_stage_tasks(context, stage)
    except MemoryLimitError:
        if not stage.is_optional:
            raise
        concurrent_tasks = 1
    running_bytes = min(concurrent_tasks, stage.n_tasks) * stage.task_bytes
    task_bytes = running_bytes + stage.pending_result_bytes + stage.buffer_bytes
    client_bytes = reserved_bytes + sample_work_bytes
    if context.executor.shares_memory or stage.is_local:
        return _PeakMemory(client_bytes + task_bytes, 0)
    return _PeakMemory(client_bytes + stage.pending_result_bytes, task_bytes)


def _estimate_label_usage(setup: ProblemSetup, stages: Sequence[ResourceEstimate]) -> _DiskUsage:
    label_bytes = estimate_label_bytes(setup.opened_input, setup.label_mapping.classes)
    # A repeated assignment pass writes its labels while those of the best pass so far still exist.
    repeats_assignment = any(stage.name == "assign" and stage.passes + stage.extra_passes > 1 for stage in stages)
    return _DiskUsage(label_bytes, label_bytes if repeats_assignment else 0)


def _estimate_sample_work_bytes(problem: FitProblem) -> int:
    dataset = problem.dataset
    row_count, _ = estimate_sample_size(dataset, *problem.get_sample_size())
    float64_row_bytes = _FLOAT64_BYTES * dataset.n_features
    center_bytes = _CENTER_SET_COUNT * max(problem.n_clusters, dataset.n_groups) * float64_row_bytes
    converted_bytes = min(row_count, _MAX_FLOAT64_SAMPLE_ROWS) * (float64_row_bytes + _BYTES_PER_FLOAT64_SAMPLE_ROW)
    return int(_FIXED_SAMPLE_WORK_BYTES + _BYTES_PER_SAMPLE_ROW * row_count + center_bytes + converted_bytes)

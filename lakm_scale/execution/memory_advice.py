"""Turn the refusal of one stage into an error whose memory limits suffice for the entire job."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import replace

from lakm_scale.execution.context import JobContext
from lakm_scale.execution.profiler import Profiler
from lakm_scale.execution.resources import MemoryBudget, ResourceEstimate
from lakm_scale.limits import MemoryLimitError, MemoryRequirement

_MAX_TRIALS = 64
_MIN_GROWTH = 1.1  # of a limit between trials, where a stage's buffers grow with the limit


@contextmanager
def advise_memory_limits(context: JobContext, check_job: Callable[[JobContext], object]) -> Iterator[None]:
    """Replace a `MemoryLimitError` of the block by one that names limits under which `check_job` succeeds.

    `check_job` takes a context with trial limits, and raises `MemoryLimitError` if any stage exceeds them. The memory
    that is reserved when the block starts stays reserved in each trial.
    """
    reserved_bytes = context.memory.reserved_bytes
    try:
        yield
    except MemoryLimitError as error:
        requirement = error.requirement
        for trial_index in range(_MAX_TRIALS):
            try:
                check_job(_make_trial_context(context, requirement, reserved_bytes))
                break
            except MemoryLimitError as trial_error:
                growth = _MIN_GROWTH if trial_index > _MAX_TRIALS // 8 else 1
                requirement = requirement.merge(trial_error.requirement, growth)
        raise MemoryLimitError(context.budget.memory_bytes, requirement) from None


def require_memory(context: JobContext, estimate_stages: Callable[[JobContext], Iterable[ResourceEstimate]]) -> None:
    """Raise a `MemoryLimitError` that suffices for all stages of `estimate_stages(context)`, unless each one fits."""

    def check_stages(trial_context: JobContext) -> None:
        with ExitStack() as reservations:
            for stage in estimate_stages(trial_context):
                count_stage_tasks(trial_context, stage)
                reservations.enter_context(trial_context.memory.reserve(stage.retained_bytes))

    with advise_memory_limits(context, check_stages):
        check_stages(context)


def count_stage_tasks(context: JobContext, stage: ResourceEstimate) -> int:
    """Return how many tasks of `stage` can run concurrently. Raises `MemoryLimitError` if none can."""
    with context.memory.reserve(stage.reserved_bytes):
        task_count = context.count_concurrent_tasks(stage.task_bytes, stage.pending_result_bytes, stage.is_local)
        context.budget.get_thread_count(1, context.memory.reserved_bytes)  # the client, if tasks run on workers
    return task_count


def _make_trial_context(context: JobContext, requirement: MemoryRequirement, reserved_bytes: int) -> JobContext:
    """Return the context that a job would get from a user who meets `requirement`."""
    budget = context.budget
    if requirement.memory_limit:
        budget = replace(budget, memory_bytes=requirement.memory_limit, is_default=False)
    memory = MemoryBudget(budget)
    memory.retain(reserved_bytes)
    worker_budget = context.get_worker_budget()
    if worker_budget is not None:
        own_budget = worker_budget.own_budget or worker_budget
        own_budget = replace(own_budget, memory_bytes=max(own_budget.memory_bytes, requirement.worker_bytes))
        worker_budget = own_budget.apply_memory_limit(None if budget.is_default else budget.memory_bytes)
    return replace(context, memory=memory, trial_worker_budget=worker_budget, profiler=Profiler(lambda event: None))

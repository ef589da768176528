"""Check that tasks in other processes can access an output directory."""

from lakm_scale.execution.context import JobContext
from lakm_scale.io.locations import Location, get_storage, write_atomically


def require_directory_access(context: JobContext, directory: Location) -> None:
    """Raise an InputError unless tasks can access `directory`."""
    if not context.executor.shares_memory and not get_storage(directory).has_empty_directories:
        probe_path = directory / "probe"  # in object storage, a prefix without objects does not exist
        write_atomically(probe_path)
        context.require_worker_access(probe_path)
    else:
        context.require_worker_access(directory)

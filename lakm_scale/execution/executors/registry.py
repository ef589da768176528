"""Select an executor from the `client` parameter of a job."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lakm_scale.errors import InputError
from lakm_scale.execution.executors.base import Executor


class ExecutorFactory(NamedTuple):
    """The registration of an executor.

    Parameters
    ----------
    accepts : callable
        Tests whether a value of `client` selects this executor.
    create : callable
        Takes `client`, `memory_limit` (bytes or None) and `n_jobs` (or None), and returns the executor.
    """

    accepts: Callable[[Any], bool]
    create: Callable[[Any, int | None, int | None], Executor]


def _is_dask_client(client: Any) -> bool:
    from distributed import Client

    return isinstance(client, Client | str) or hasattr(client, "scheduler_address")


def _create_dask_executor(client: Any, memory_limit: int | None, n_jobs: int | None) -> Executor:
    from lakm_scale.execution.executors.dask_executor import DaskExecutor  # importing distributed is slow

    return DaskExecutor(client, memory_limit, n_jobs)


_FACTORIES = [ExecutorFactory(_is_dask_client, _create_dask_executor)]


def register_executor(factory: ExecutorFactory) -> None:
    """Register an executor. It takes precedence over earlier registrations that accept the same `client`."""
    _FACTORIES.insert(0, factory)


def create_executor(client: Any, memory_limit: int | None, n_jobs: int | None) -> Executor:
    """Create the registered executor that accepts `client`. See `ExecutorFactory` for the parameters."""
    for factory in _FACTORIES:
        if factory.accepts(client):
            return factory.create(client, memory_limit, n_jobs)
    raise InputError(f"client must be a distributed.Client, a cluster or a scheduler's address, got {client!r}.")

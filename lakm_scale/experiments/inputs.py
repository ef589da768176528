"""Open an input once for the several jobs of an experiment."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, NamedTuple

from lakm_scale.pipeline.inputs import open_input
from lakm_scale.pipeline.job_options import JobOptions, open_job_context, split_options

# The other read options describe the original files, and do not apply to a store.
_STORE_OPTION_NAMES = {"storage_options", *(field.name for field in fields(JobOptions))}


class ReusableInput(NamedTuple):
    points: Any  # a value for the parameter `X`
    options: dict[str, Any]  # the job options and read options to pass with it


@contextmanager
def open_reusable_input(X: Any, options: dict[str, Any]) -> Iterator[ReusableInput]:
    """Yield an input that several jobs can read. A stream is converted to a store that lasts until the block ends."""
    job, read_options = split_options(options)
    job = copy.replace(job, progress=False)
    with open_job_context(job) as context:
        store = open_input(context, X, job=job, read_options=read_options).store
        if store is None:
            yield ReusableInput(X, options)
        else:
            yield ReusableInput(store, {name: options[name] for name in options.keys() & _STORE_OPTION_NAMES})

"""The options that control how and where a job runs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

from lakm_scale.execution.context import JobContext
from lakm_scale.execution.job import open_job
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.io.atomic_output import translate_disk_full_errors
from lakm_scale.pipeline.validation import check_choice

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """The estimator parameters that apply to every job, not only to a fit. `LearningAugmentedKMeans` documents them."""

    on_nonfinite: str = "raise"
    memory_limit: int | str | None = None
    scratch_dir: PathLike | None = None
    client: Any = None
    n_jobs: int | None = None
    progress: Any = True

    @property
    def imputes(self) -> bool:
        return self.on_nonfinite == "impute"


DEFAULT_JOB_OPTIONS = JobOptions()


@contextmanager
def open_job_context(job: JobOptions) -> Iterator[JobContext]:
    """Validate `job`, and yield a context whose executor and scratch space last until the block ends."""
    check_choice("on_nonfinite", job.on_nonfinite, ("raise", "skip", "impute"))
    with (
        open_job(job.memory_limit, job.n_jobs, job.client, job.progress, job.scratch_dir) as context,
        translate_disk_full_errors(context.scratch_dir),
    ):
        yield context


def pop_options(options: dict[str, Any]) -> tuple[JobOptions, ReadOptions]:
    """Remove the job options and the read options from the keyword arguments `options`, and return them."""
    return JobOptions(**_pop_fields(options, JobOptions)), ReadOptions(**_pop_fields(options, ReadOptions))


def split_options(options: dict[str, Any]) -> tuple[JobOptions, ReadOptions]:
    """Split keyword arguments into job options and read options. Any other keyword raises `TypeError`."""
    remaining = dict(options)
    job, read_options = pop_options(remaining)
    if remaining:
        raise TypeError(f"unexpected keyword argument {min(remaining)!r}")
    return job, read_options


def _pop_fields(options: dict[str, Any], option_class: type) -> dict[str, Any]:
    return {field.name: options.pop(field.name) for field in fields(option_class) if field.name in options}

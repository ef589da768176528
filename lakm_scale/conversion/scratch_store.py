"""Convert a stream to a temporary store, so that a fit can make several passes over it."""

from pathlib import Path

from lakm_scale.conversion.commit import move_segments
from lakm_scale.conversion.job import ConversionJob
from lakm_scale.conversion.manifest_builder import build_manifest
from lakm_scale.conversion.runner import run_conversion
from lakm_scale.conversion.shard_groups import group_shards
from lakm_scale.conversion.sizing import check_space_for_segments, estimate_row_bytes, select_batch_rows
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.resources import SCRATCH_OPTION
from lakm_scale.formats.reader import Reader
from lakm_scale.io.locations import delete_recursively, list_names
from lakm_scale.store.input_source import InputKind, InputSource
from lakm_scale.store.manifest import has_manifest, write_manifest
from lakm_scale.store.reader import Store


def can_convert_on_workers(context: JobContext, points: InputSource) -> bool:
    """Return whether the job has a cluster, and `points` are files rather than an object in this process."""
    return not context.executor.shares_memory and points.kind is InputKind.FILES


def convert_to_scratch_store(
    context: JobContext, points: InputSource, readers: list[Reader], allow_nonfinite: bool
) -> Store:
    """Write the rows of `readers`, the shards of `points`, to a store in scratch space. It is not synced to disk.

    If `points` have a fingerprint, it resumes from what an interrupted run of the same fit left there.
    """
    may_resume = points.snapshot.fingerprint is not None
    directory = Path(context.make_scratch_directory("converted"))
    root = directory / "store"
    if may_resume and has_manifest(root):
        return Store(root)
    max_rows = points.options.max_rows
    row_bytes = estimate_row_bytes(readers, None)
    batch_rows = select_batch_rows(readers, row_bytes, max_rows, context.budget)
    work_directory = directory / f"segments-of-{batch_rows}x{row_bytes}"
    for name in list_names(directory):
        if not (may_resume and name == work_directory.name):
            delete_recursively(directory / name)
    work_directory.mkdir(exist_ok=True)
    check_space_for_segments(readers, max_rows, work_directory, SCRATCH_OPTION)
    job = ConversionJob(
        group_shards(readers),
        label_column=None,
        max_rows=max_rows,
        allow_nonfinite=allow_nonfinite,
        row_bytes=row_bytes,
        batch_rows=batch_rows,
        checkpoint_directory=work_directory,
        segment_directory=work_directory,
        is_resumed=may_resume,
    )
    on_workers = can_convert_on_workers(context, points)
    if on_workers:
        context.require_worker_access(*points.snapshot.get_locations())
    manifest = build_manifest(job, run_conversion(context, job, on_workers))
    write_manifest(root, move_segments(work_directory, root, manifest))
    return Store(root)

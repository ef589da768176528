"""Write a store inside an output transaction: validate the request, resume or start the conversion, and commit it."""

import copy
import logging
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

from lakm_scale import __version__
from lakm_scale.conversion import commit
from lakm_scale.conversion.duplicates import check_distinct_files, check_not_in_store, index_first_rows
from lakm_scale.conversion.input import ConversionInput, open_conversion_input
from lakm_scale.conversion.job import ConversionJob
from lakm_scale.conversion.manifest_builder import build_manifest, record_assumed_order
from lakm_scale.conversion.runner import run_conversion
from lakm_scale.conversion.shard_groups import group_shards
from lakm_scale.conversion.sizing import check_space_for_segments, estimate_row_bytes, select_batch_rows
from lakm_scale.display.text import format_name_list
from lakm_scale.errors import InputError
from lakm_scale.execution.context import JobContext
from lakm_scale.formats.reader import Reader
from lakm_scale.io.access_errors import AccessError
from lakm_scale.io.atomic_output import is_permanent_error, open_output_transaction
from lakm_scale.io.locations import Location, list_names, supports_rename
from lakm_scale.io.storage.base import compute_digest
from lakm_scale.io.transactions.base import OutputTransaction
from lakm_scale.store.append_inputs import inherit_store_columns
from lakm_scale.store.input_source import JobInputs
from lakm_scale.store.manifest import Manifest
from lakm_scale.store.reader import Store

_logger = logging.getLogger("lakm_scale")


@dataclass(frozen=True)
class ConversionRequest:
    """The arguments of `convert`, `append` or `regroup` that decide what is written."""

    inputs: JobInputs
    skip_nonfinite: bool
    allow_duplicates: bool
    overwrite: bool = False
    is_append: bool = False


def write_store(job: AbstractContextManager[JobContext], target: Location, request: ConversionRequest) -> Store:
    """Enter `job`, carry out `request`, and return the store at `target`.

    Once the store is committed the job has succeeded, so an interrupt or a failure of the cleanup is only a warning.
    """
    transaction = None
    try:
        with job as context, open_output_transaction(target, "store") as transaction:
            _convert_and_commit(context, transaction, request)
        return Store(target)
    except (KeyboardInterrupt, OSError, AccessError) as error:
        if transaction is None or not transaction.is_committed:
            raise
        cause = "an interrupt" if isinstance(error, KeyboardInterrupt) else f"an error ({error})"
        _logger.warning("%s was committed before %s. The next write to it removes any leftover files.", target, cause)
    return Store(target)


def _convert_and_commit(context: JobContext, transaction: OutputTransaction[Any], request: ConversionRequest) -> None:
    """Every check of the input precedes `open_work_directory`, which deletes the work of any other interrupted job."""
    target = transaction.target
    existing = Store(target) if request.is_append else None
    if existing is None:
        commit.check_store_replaceable(target, request.overwrite)
    inputs = request.inputs if existing is None else inherit_store_columns(existing, request.inputs)
    conversion_input = open_conversion_input(context, transaction, inputs)
    readers = conversion_input.readers
    if existing is not None:
        _check_appendable(existing, readers[0])
        previous_manifest: Manifest | None = existing.manifest
    else:
        # Segments that are written in place must not get the names of those of the store that they replace.
        previous_manifest = None if supports_rename(target) else commit.try_read_manifest(target)
    is_resumable = conversion_input.fingerprint is not None
    job_fingerprint = _compute_job_fingerprint(request, conversion_input)
    if is_resumable and previous_manifest and commit.was_committed(transaction, job_fingerprint, previous_manifest):
        transaction.is_committed = True
        _logger.warning("An interrupted run of this job has already committed it to %s.", target)
        commit.delete_orphan_segments(transaction)
        transaction.delete_other_work_directories(quiet=True)
        return

    max_rows = request.inputs.options.max_rows
    row_bytes = estimate_row_bytes(readers, conversion_input.label_column)
    batch_rows = select_batch_rows(readers, row_bytes, max_rows, context.budget)
    base = None if existing is None else index_first_rows(existing, context.budget.n_jobs)
    files = [file for file, _ in request.inputs.points.snapshot.files]
    if files and not request.allow_duplicates:
        check_distinct_files(files)
        if existing is not None and base is not None:
            check_not_in_store(existing, base, readers, batch_rows)

    groups = group_shards(readers)
    layout = [batch_rows, row_bytes, [group.first_shard for group in groups]]
    work_directory = transaction.open_work_directory(
        compute_digest(job_fingerprint, layout, previous_manifest) if is_resumable else None
    )
    destination = commit.get_segment_destination(target, work_directory)
    commit.roll_back_moves(transaction, work_directory, request.is_append)
    commit.delete_orphan_segments(transaction, destination.name_prefix)
    job = ConversionJob(
        groups,
        conversion_input.label_column,
        max_rows,
        allow_nonfinite=request.skip_nonfinite,
        row_bytes=row_bytes,
        batch_rows=batch_rows,
        checkpoint_directory=work_directory,
        segment_directory=destination.directory,
        segment_prefix=destination.name_prefix,
        first_shard=0 if base is None else len(base.shards),
        durable=True,
        is_resumed=bool(list_names(work_directory)),
    )
    manifest = _write_segments(context, transaction, request, conversion_input, job, base)
    try:
        existing_count = 0 if base is None else len(base.segments)
        commit.commit_store(transaction, work_directory, manifest, existing_count, job_fingerprint)
    finally:
        if transaction.is_committed:
            commit.delete_orphan_segments(transaction)


def _write_segments(
    context: JobContext,
    transaction: OutputTransaction[Any],
    request: ConversionRequest,
    conversion_input: ConversionInput,
    job: ConversionJob,
    base: Manifest | None,
) -> Manifest:
    """Run `job` and return the manifest to commit. After a failure, segments are kept only if they can be resumed."""
    if job.is_resumed:
        _logger.warning("Continuing the interrupted conversion to %s.", transaction.target)
    try:
        check_space_for_segments(job.readers, job.max_rows, job.checkpoint_directory, "the store")
        result = run_conversion(context, job, conversion_input.on_workers, conversion_input.dask_points)
        manifest = record_assumed_order(build_manifest(job, result, base), job.readers)
        for source in (request.inputs.points, *request.inputs.columns):
            source.snapshot.check_unchanged()
        if not request.is_append:
            commit.check_store_replaceable(transaction.target, request.overwrite)
    except BaseException as error:
        with suppress(AccessError):
            may_resume = transaction.resumable_directory is not None and not is_permanent_error(error)
            if not (may_resume and list_names(job.checkpoint_directory)):
                commit.delete_orphan_segments(transaction)
        raise
    return manifest


def _compute_job_fingerprint(request: ConversionRequest, conversion_input: ConversionInput) -> str:
    options = copy.replace(request.inputs.options, storage_options=None)  # credentials may change between runs
    shards = [(reader.name, reader.get_table_metadata()) for reader in conversion_input.readers]
    return compute_digest(
        __version__, conversion_input.fingerprint, shards, vars(options), request.skip_nonfinite, request.is_append
    )


def _check_appendable(store: Store, reader: Reader) -> None:
    """Raise an `InputError` unless the rows of `reader` have the features, dtype and ids of those of `store`."""
    if (reader.n_features, reader.dtype) != (store.n_features, store.dtype):
        remedy = "Select the same columns as before."
        if reader.n_features == store.n_features:
            remedy = f"Cast them with dtype='{store.dtype}' (--dtype {store.dtype})."
        raise InputError(
            f"{reader.name} has {reader.n_features:,} {reader.dtype} features, but {store.path} has "
            f"{store.n_features:,} {store.dtype} features. {remedy}"
        )
    if reader.has_ids != store.has_ids:
        remedy = "Name them with id_column (--id-column)." if store.has_ids else "Drop them with --drop-columns."
        raise InputError(f"Either both {store.path} and {reader.name} must have ids, or neither. {remedy}")
    stored = store.manifest.table_metadata
    appended = reader.get_table_metadata()
    if stored.get("header") and appended.get("header") and stored["feature_columns"] != appended["feature_columns"]:
        raise InputError(
            f"{reader.name} has the features {format_name_list(appended['feature_columns'])}, but {store.path} has "
            f"{format_name_list(stored['feature_columns'])}. Give the same ones, in the same order, with columns "
            "(--columns)."
        )

"""`convert`, `append`, `regroup` and `discard`. A failure leaves any existing store intact."""

from typing import Any

from lakm_scale.conversion import commit
from lakm_scale.conversion.store_writer import ConversionRequest, write_store
from lakm_scale.display.progress import ProgressCallback
from lakm_scale.errors import InputError
from lakm_scale.execution.checkpoint.resume import delete_fit_scratch
from lakm_scale.execution.job import open_job
from lakm_scale.formats.reader import LABEL_FILE_OPTIONS, ReadOptions
from lakm_scale.io.atomic_output import open_output_transaction
from lakm_scale.io.locations import Location, LocationLike, resolve_location, supports_rename
from lakm_scale.io.scratch import reclaim_scratch
from lakm_scale.io.transactions.base import has_unfinished_output
from lakm_scale.store.input_source import JobInputs, classify_inputs
from lakm_scale.store.path_overlap import check_no_overlap
from lakm_scale.store.reader import Store


def convert(
    source: Any,
    store: LocationLike,
    *,
    labels: Any = None,
    on_nonfinite: str = "raise",
    allow_duplicates: bool = False,
    overwrite: bool = False,
    memory_limit: int | str | None = None,
    n_jobs: int | None = None,
    client: Any = None,
    progress: bool | ProgressCallback = True,
    **read_options: Any,
) -> Store:
    """Write the rows of `source` to a new store, grouped by predicted cluster.

    If a conversion of files is interrupted, the same call resumes it.

    Parameters
    ----------
    source : path, glob, directory, URL, a list of those, array-like, data frame or store
        The points, of shape (n_samples, n_features).
    store : path or object storage URL
        No store can be opened here until the new one is complete.
    labels : path, glob or array-like of shape (n_samples,), optional
        The predicted cluster of each row. Labels with ids or a `row` column are joined on those.
    on_nonfinite : {"raise", "skip"}
        With "skip", rows that hold NaN or infinity keep their row numbers, and fits leave them out.
    allow_duplicates : bool
        Accept a file that `source` lists twice and, in `append`, a file or store whose rows `store` already holds.
    overwrite : bool
        Replace an earlier store. Anything else at the path is always refused.
    memory_limit : int or str, optional
        Working memory in bytes, or with a unit, such as "500MB".
    n_jobs : int, optional
        The number of threads; one for each core by default.
    client : distributed.Client, cluster or address, optional
        Its workers read and write the rows. They must reach `source`, `labels` and `store`.
    progress : bool or callable
        Show a bar on a terminal, or call this with each `Progress` event.
    **read_options
        How to read `source`, such as `max_rows` and `label_column`; see `docs/converting.md`. `storage_options`
        applies to every URL.

    Returns
    -------
    Store
    """
    options = ReadOptions(**read_options)
    target = resolve_location(store, options.storage_options)
    skip_nonfinite = _parse_on_nonfinite(on_nonfinite)
    if supports_rename(target):  # before the transaction creates a staging directory next to it
        commit.check_store_replaceable(target, overwrite=True)
    inputs = _classify_inputs(source, labels, options)
    check_no_overlap([target], inputs.locations, options.storage_options)
    request = ConversionRequest(inputs, skip_nonfinite, allow_duplicates, overwrite=overwrite)
    return write_store(open_job(memory_limit, n_jobs, client, progress), target, request)


def append(
    source: Any,
    store: Store | LocationLike,
    *,
    labels: Any = None,
    on_nonfinite: str = "raise",
    allow_duplicates: bool = False,
    memory_limit: int | str | None = None,
    n_jobs: int | None = None,
    client: Any = None,
    progress: bool | ProgressCallback = True,
    **read_options: Any,
) -> Store:
    """Add the rows of `source` after those of `store`, and return the longer store. Parameters are as in `convert`.

    No existing chunk is rewritten. Rows that come without labels have no prediction. Files and stores whose rows
    `store` already holds are refused unless `allow_duplicates` is set; arrays and data frames are always appended.
    """
    options = ReadOptions(**read_options)
    skip_nonfinite = _parse_on_nonfinite(on_nonfinite)
    target = _get_store_location(store, options)
    inputs = _classify_inputs(source, labels, options)
    check_no_overlap([target], inputs.locations, options.storage_options)
    request = ConversionRequest(inputs, skip_nonfinite, allow_duplicates, is_append=True)
    return write_store(open_job(memory_limit, n_jobs, client, progress), target, request)


def regroup(
    store: Store | LocationLike,
    labels: Any,
    *,
    out: LocationLike | None = None,
    overwrite: bool = False,
    memory_limit: int | str | None = None,
    n_jobs: int | None = None,
    client: Any = None,
    progress: bool | ProgressCallback = True,
    **label_options: Any,
) -> Store:
    """Group the rows of `store` by new labels, and return the resulting store. Row numbers and ids do not change.

    Parameters
    ----------
    store : Store, path or object storage URL
    labels : path, glob or array-like of shape (n_samples,)
        In input row order, or with ids or a `row` column to join on.
    out : path or object storage URL, optional
        Where the result is written. By default it replaces `store`, once it is complete.
    overwrite : bool
        Replace an earlier store at `out`.
    memory_limit, n_jobs, client, progress
        As in `convert`.
    **label_options
        How to read `labels`: `format`, `encoding`, `shard_order`, `ignore_table_log`, `mask_and_scale`, `quotes`,
        `missing_labels`, `label_options` and `storage_options`, as in `convert`.
    """
    if labels is None:
        raise InputError("regroup needs labels: a file or an array with one for each row.")
    for name in label_options:
        if name not in (*LABEL_FILE_OPTIONS, "format", "encoding"):
            raise TypeError(f"regroup() got an unexpected keyword argument {name!r}")
    options = ReadOptions(**label_options)
    location = _get_store_location(store, options)
    target = location if out is None else resolve_location(out, options.storage_options)
    inputs = _classify_inputs(Store(location), labels, options)
    protected = inputs.columns if out is None else [inputs.points, *inputs.columns]
    check_no_overlap([target], [path for source in protected for path in source.locations], options.storage_options)
    request = ConversionRequest(
        inputs,
        skip_nonfinite=True,  # the store holds non-finite rows only if it was converted with on_nonfinite="skip"
        allow_duplicates=True,
        overwrite=overwrite or out is None,
    )
    return write_store(open_job(memory_limit, n_jobs, client, progress), target, request)


def discard(output: LocationLike, *, storage_options: dict[str, Any] | None = None) -> bool:
    """Delete the work of an interrupted job, and return whether there was any. A finished output is kept.

    Parameters
    ----------
    output : path or object storage URL
        The store, label array or model that the job was writing.
    storage_options : dict, optional
        For an s3://, gs:// or az:// URL.
    """
    reclaim_scratch(None)
    target = resolve_location(output, storage_options)
    if not has_unfinished_output(target):
        return False
    with open_output_transaction(target, "output") as transaction:
        transaction.forget_stalled_writers()
        delete_fit_scratch(transaction.staging_directory)
        transaction.delete_other_work_directories(quiet=True)
        commit.delete_orphan_segments(transaction)
    return True


def _classify_inputs(source: Any, labels: Any, options: ReadOptions) -> JobInputs:
    return classify_inputs(source, labels, options=options, label_name="labels")


def _parse_on_nonfinite(on_nonfinite: str) -> bool:
    """Return whether non-finite rows are skipped."""
    if on_nonfinite == "impute":
        raise InputError(
            "A store keeps the original values, and a fit imputes them. Convert with on_nonfinite='skip' "
            "(--on-nonfinite skip), which keeps rows with NaN, then fit with on_nonfinite='impute'."
        )
    if on_nonfinite not in ("raise", "skip"):
        raise InputError(f"on_nonfinite must be 'raise' or 'skip', got {on_nonfinite!r}.")
    return on_nonfinite == "skip"


def _get_store_location(store: Store | LocationLike, options: ReadOptions) -> Location:
    """Raises a `StoreError` if there is no store at the path."""
    return (store if isinstance(store, Store) else Store(resolve_location(store, options.storage_options))).location

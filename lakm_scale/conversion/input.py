"""Open the points and labels of a conversion, and decide where its tasks run."""

import copy
import logging
import tempfile
import uuid
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lakm_scale.conversion.label_staging import stage_labels_for_workers, try_stage_on_workers
from lakm_scale.conversion.runner import DaskPoints
from lakm_scale.errors import InputError
from lakm_scale.execution.context import JobContext
from lakm_scale.formats.labels.column import MetadataColumn
from lakm_scale.formats.reader import Reader
from lakm_scale.io.locations import Location, can_memory_map, list_names
from lakm_scale.io.storage.base import compute_digest
from lakm_scale.io.transactions.base import OutputTransaction
from lakm_scale.pairing.column_pairing import check_label_row_counts, pair_column
from lakm_scale.pairing.dask_staging import needs_staging, stage_inputs
from lakm_scale.pairing.id_scans import compute_ids_checksum
from lakm_scale.pairing.join_context import JoinContext
from lakm_scale.pairing.keys import count_total_rows, get_point_keys
from lakm_scale.pairing.opening import list_worker_locations, open_local_column, open_point_readers, resolve_chunk_sizes
from lakm_scale.store.input_snapshot import compute_column_checksum
from lakm_scale.store.input_source import InputKind, InputSource, JobInputs

_logger = logging.getLogger("lakm_scale")


@dataclass(frozen=True)
class ConversionInput:
    """The opened points and labels of a conversion.

    Attributes
    ----------
    readers : list of Reader
    label_column : MetadataColumn or None
        In the row order of `readers`, and readable where the tasks run.
    fingerprint : str or None
        Identifies the points and the labels. None if they could change undetected, so that the job cannot be resumed.
    on_workers, dask_points
        The arguments of `run_conversion`.
    """

    readers: list[Reader]
    label_column: MetadataColumn | None
    fingerprint: str | None
    on_workers: bool
    dask_points: DaskPoints | None


@dataclass(frozen=True)
class _WorkDirectories:
    shared: Location  # next to the store, where workers can reach it
    local: Path  # for unpacked and parsed copies, which are memory-mapped: `shared` if it allows that

    @property
    def is_local_shared(self) -> bool:
        return self.local == self.shared


def open_conversion_input(
    context: JobContext, transaction: OutputTransaction[Any], inputs: JobInputs
) -> ConversionInput:
    """Open the readers of `inputs`, and pair its labels with their rows. `transaction` holds temporary copies."""
    shared = transaction.staging_directory / uuid.uuid4().hex
    directories = _WorkDirectories(
        shared, shared if can_memory_map(shared) else Path(context.scratch.make_path("copies"))
    )
    directories.local.mkdir()
    if needs_staging(inputs):
        (shared / "staged").mkdir(exist_ok=True)
        inputs = stage_inputs(context, inputs, shared / "staged")
    points = inputs.points
    has_workers = not context.executor.shares_memory
    dask_points = None
    if has_workers and points.kind is InputKind.DASK_ARRAY and not points.options.selects_columns:
        points = copy.replace(points, value=resolve_chunk_sizes(context, points.value))
        dask_points = DaskPoints(points.value, may_round=points.options.dtype is not None)
    readers = open_point_readers(points, directories.local)
    first = readers[0]
    if inputs.labels is not None and first.has_labels and not first.has_default_labels:
        raise InputError("Give the labels once: in a file (labels) or in a column (label_column), not both.")

    point_locations = list_worker_locations(points, first)
    is_in_files = points.kind is InputKind.FILES or bool(point_locations)
    has_private_copies = not directories.is_local_shared and bool(list_names(directories.local))
    on_workers = has_workers and (dask_points is not None or (is_in_files and not has_private_copies))
    if on_workers:
        label_locations = [] if inputs.labels is None else inputs.labels.snapshot.get_locations()
        context.require_worker_access(transaction.lock_path, *point_locations, *label_locations)
    elif has_workers:
        _logger.warning("No worker can read %s, so this process converts it.", first.name)

    if inputs.labels is None:
        return ConversionInput(readers, None, points.snapshot.fingerprint, on_workers, dask_points)
    staged = try_stage_on_workers(context, inputs.labels, shared / "labels") if on_workers else None
    column = open_local_column(inputs.labels, directories.local) if staged is None else staged
    fingerprint = _compute_fingerprint(points, inputs.labels, column if staged is None else None)
    join_context = JoinContext(
        context,
        make_directory=partial(tempfile.mkdtemp, prefix="join-", dir=directories.local),
        use_cluster=on_workers and directories.is_local_shared,
        max_rows=points.options.max_rows,
    )
    paired = pair_column(join_context, get_point_keys(points, readers), column, "labels")
    if on_workers and (staged is None or paired.array is not staged.array):
        paired = stage_labels_for_workers(paired, shared / "paired")
    if count_total_rows(readers) is not None:
        check_label_row_counts(paired, readers, [reader.n_rows or 0 for reader in readers], points.options.max_rows)
    return ConversionInput(readers, paired, fingerprint, on_workers, dask_points)


def _compute_fingerprint(points: InputSource, labels: InputSource, local_column: MetadataColumn | None) -> str | None:
    """Labels without file versions are identified by their values, if this process has them as `local_column`."""
    if points.snapshot.fingerprint is None:
        return None
    if labels.snapshot.fingerprint is not None:
        return compute_digest(points.snapshot.fingerprint, labels.snapshot.fingerprint)
    if local_column is None:
        return None
    id_checksums = [compute_ids_checksum(ids) for ids in local_column.id_candidates]
    return compute_digest(points.snapshot.fingerprint, compute_column_checksum(local_column), id_checksums)

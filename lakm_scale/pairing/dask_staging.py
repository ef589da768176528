"""Compute Dask points together with their labels and weights.

The row order after a shuffle differs between computations, so collections that are computed separately do not line up.
One graph writes all their blocks to scratch space, and the job then reads equivalent collections over those files.
"""

import copy
import io
import re
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.dask_compat import get_meta
from lakm_scale.errors import InputError
from lakm_scale.execution.context import JobContext
from lakm_scale.formats.chunked.dask_arrays import require_dense_chunk
from lakm_scale.formats.labels.encoding import to_arrow_labels
from lakm_scale.formats.labels.row_ids import get_index_ids
from lakm_scale.formats.masks import get_nullable_dtype, has_mask
from lakm_scale.formats.tabular.table import ID_NAME_PATTERN
from lakm_scale.io.locations import Location, write_atomically
from lakm_scale.pairing.arrow_files import write_arrow_file
from lakm_scale.store.input_source import InputKind, InputSource, JobInputs

_ASSUMED_TEXT_BYTES = 40  # of a text value with its offset, whose length no header gives
_BLOCK_OVERHEAD_BYTES = 2**12  # for the header and the schema of one file
_UNORDERED_SHUFFLE = re.compile(r"(diskshuffle|p2pshuffle|hashjoinp2p)")  # prefixes of Dask's task names
# Sources that give the same rows in every computation, so that sharing them alone needs no copy.
_CONSTANT_SOURCE = re.compile(r"(original-)?(arange|linspace|array|from-zarr)-[0-9a-f]{32}$")


class StagingBytes(NamedTuple):
    minimum: int
    extra: int  # for file headers, indexes, text and spools


def needs_staging(inputs: JobInputs) -> bool:
    """Return whether the pairing of labels or weights with the points would depend on two computations of one graph."""
    points = inputs.points
    if not points.is_dask:
        return False
    if _has_frame_ids(points) and any(map(_can_have_ids, inputs.columns)):
        return True  # the ids are read before the points
    dask_columns = [column for column in inputs.columns if column.is_dask]
    point_keys = _get_task_keys(points) if dask_columns else set()
    shares_tasks = False
    for column in dask_columns:
        column_keys = _get_task_keys(column)
        if InputKind.DASK_ARRAY in (points.kind, column.kind):
            _check_same_shuffles(point_keys, column_keys)
        shares_tasks |= not all(_CONSTANT_SOURCE.match(_get_task_name(key)) for key in point_keys & column_keys)
    return shares_tasks


def has_unstable_row_order(frame: Any) -> bool:
    """Return whether the Dask `frame` has a shuffle that may order its rows differently in each computation."""
    return _has_unordered_shuffle(set(frame.optimize(fuse=False).dask))


def _has_frame_ids(points: InputSource) -> bool:
    if points.kind is not InputKind.DASK_FRAME:
        return False
    has_id_name = any(ID_NAME_PATTERN.fullmatch(str(name)) for name in points.value.columns)
    return has_id_name or points.options.id_column is not None or points.index is not None


def _can_have_ids(column: InputSource) -> bool:
    return column.kind in (InputKind.FILES, InputKind.DASK_FRAME) or column.index is not None


def _get_task_keys(source: InputSource) -> set[Any]:
    return set(_get_blocks(source)[0].dask)


def _get_task_name(key: Any) -> str:
    return str(key[0] if isinstance(key, tuple) else key)


def _has_unordered_shuffle(keys: set[Any]) -> bool:
    return any(_UNORDERED_SHUFFLE.match(_get_task_name(key)) for key in keys)


def _check_same_shuffles(point_keys: set[Any], column_keys: set[Any]) -> None:
    """`to_dask_array` and `values` optimize each column selection into a shuffle of its own."""
    if _has_unordered_shuffle(point_keys - column_keys) and _has_unordered_shuffle(column_keys - point_keys):
        raise InputError(
            "X and its labels or weights come from separate Dask shuffles, whose row orders differ. Pass the Dask "
            "DataFrame and Series themselves instead of arrays made from them, or persist() the frame first."
        )


def _get_blocks(source: InputSource) -> list[Any]:
    """Return a delayed block for each row range. Optimization would give each collection a copy of the shared tasks."""
    collection = source.value
    if source.kind is InputKind.DASK_FRAME:
        return list(collection.to_delayed(optimize_graph=False))
    by_rows = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    return list(by_rows.to_delayed(optimize_graph=False).flat)


def estimate_staging_bytes(inputs: JobInputs, row_count: int, point_row_bytes: int) -> StagingBytes:
    """Estimate the scratch space of `stage_inputs` for `row_count` points of `point_row_bytes` bytes each."""
    minimum = 0
    extra = 0
    for source in (inputs.points, *inputs.columns):
        if not source.is_dask:
            continue
        collection = source.value
        if source.kind is InputKind.DASK_ARRAY:
            dtypes = [collection.dtype] * int(np.nan_to_num(np.prod(collection.shape[1:]), nan=1))
            staged_rows = int(np.nan_to_num(collection.shape[0], nan=row_count))  # max_rows is applied afterward
        else:
            dtypes = [collection.dtype] if collection.ndim == 1 else list(collection.dtypes)
            staged_rows = row_count
            extra += row_count * _estimate_value_bytes(collection.index.dtype)
        number_bytes = sum(dtype.itemsize for dtype in dtypes if dtype.kind in "iuf")
        row_bytes = sum(map(_estimate_value_bytes, dtypes))
        if source is inputs.points:
            row_bytes = max(row_bytes, point_row_bytes)  # a column may hold vectors
        else:
            row_bytes *= 2  # opening a staged column spools it
        minimum += staged_rows * number_bytes
        extra += staged_rows * (row_bytes - number_bytes) + collection.npartitions * _BLOCK_OVERHEAD_BYTES
    return StagingBytes(minimum, extra)


def _estimate_value_bytes(dtype: Any) -> int:
    return _ASSUMED_TEXT_BYTES if dtype.kind in "OT" else int(getattr(dtype, "itemsize", _ASSUMED_TEXT_BYTES))


def stage_inputs(context: JobContext, inputs: JobInputs, directory: Location) -> JobInputs:
    """Return `inputs` with each Dask collection replaced by one that reads its computed blocks from `directory`."""
    import dask

    sources = {role: source for role, source in vars(inputs).items() if source is not None and source.is_dask}
    writes = {}
    for role, source in sources.items():
        write = dask.delayed(_write_partition if source.kind is InputKind.DASK_FRAME else _write_chunk, pure=False)
        writes[role] = [write(block, directory / f"{role}-{index}") for index, block in enumerate(_get_blocks(source))]
    with context.profile_phase("convert"):
        (row_counts,) = dask.compute(writes, scheduler=context.executor.dask_scheduler, optimize_graph=False)
    staged = {}
    for role, source in sources.items():
        paths = [directory / f"{role}-{index}" for index in range(len(row_counts[role]))]
        if source.kind is InputKind.DASK_FRAME:
            frame = _open_frame(source.value, paths)
            staged[role] = copy.replace(source, value=frame, index=get_index_ids(frame, source.name))
        else:
            staged[role] = copy.replace(source, value=_open_array(source.value, paths, row_counts[role]))
    return copy.replace(inputs, **staged)


def _write_chunk(chunk: Any, path: Location) -> int:
    import pyarrow as pa

    values = require_dense_chunk(chunk)
    if values.dtype.kind in "OT":
        write_arrow_file(path, pa.table({"values": to_arrow_labels(values.reshape(-1))}))
        return len(values)
    buffer = io.BytesIO()
    np.save(buffer, values, allow_pickle=False)
    write_atomically(path, buffer.getbuffer())
    return len(values)


def _read_chunk(paths: list[Location], block_id: tuple[int, ...]) -> np.ndarray:
    data = paths[block_id[0]].read_bytes()
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return np.load(io.BytesIO(data), allow_pickle=False)
    values = np.array(_parse_arrow(data)["values"].to_pylist(), object)
    return values.reshape(-1, *[1] * (len(block_id) - 1))


def _open_array(array: Any, paths: list[Location], row_counts: list[int]) -> Any:
    import dask.array

    chunks = (tuple(row_counts), *((width,) for width in array.shape[1:]))
    dtype = get_nullable_dtype(array.dtype) if has_mask(array) else array.dtype
    return dask.array.map_blocks(partial(_read_chunk, paths), chunks=chunks, meta=np.empty((0,) * array.ndim, dtype))


def _parse_arrow(data: bytes) -> Any:
    import pyarrow as pa

    return pa.ipc.open_file(data).read_all()


def _write_partition(partition: Any, path: Location) -> int:
    """Arrow needs distinct text names, so the columns are numbered and `_read_partition` restores their names."""
    import pyarrow as pa

    frame = partition.to_frame() if partition.ndim == 1 else partition
    frame = frame.set_axis(list(map(str, range(frame.shape[1]))), axis=1)
    frame = frame.rename_axis([None] * frame.index.nlevels)
    write_arrow_file(path, pa.Table.from_pandas(frame, preserve_index=True))
    return len(frame)


def _read_partition(template: Any, path: Location) -> Any:
    frame = _parse_arrow(path.read_bytes()).to_pandas().rename_axis(template.index.names)
    return frame.iloc[:, 0].rename(template.name) if template.ndim == 1 else frame.set_axis(template.columns, axis=1)


def _open_frame(frame: Any, paths: list[Location]) -> Any:
    import dask
    import dask.dataframe

    template = get_meta(frame)
    read = partial(_read_partition, template)
    divisions = frame.divisions if frame.known_divisions and len(frame.divisions) == len(paths) + 1 else None
    with dask.config.set({"dataframe.convert-string": False}):  # which would turn a column of vectors into text
        return dask.dataframe.from_map(read, paths, meta=template, divisions=divisions, enforce_metadata=False)

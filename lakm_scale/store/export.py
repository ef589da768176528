"""Write centers and labels in the formats that other tools read. Each file appears complete or not at all."""

from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.casting import cast_points
from lakm_scale.formats.tabular.output import write_table
from lakm_scale.io.atomic_output import check_file_replaceable, check_replaceable, open_atomic_file, stage_output
from lakm_scale.io.locations import Location, LocationLike, get_storage, list_names, resolve_location
from lakm_scale.io.prefetch import prefetch_blocks
from lakm_scale.limits import MIB
from lakm_scale.store.chunked_array import ZARR_METADATA_FILE, read_zarr_attributes
from lakm_scale.store.ids import StoredIds
from lakm_scale.store.labels import SKIPPED_LABEL, LabelArray

CENTER_SUFFIXES = (".npy", ".fvecs", ".fbin", ".csv", ".tsv")
LABEL_SUFFIXES = (".parquet", ".csv", ".tsv", ".npy", ".zarr")
_BATCH_ROWS = 2**18  # amortizes the overhead of Arrow calls, in a few megabytes
_BATCH_ID_BYTES = 4 * MIB  # bounds a batch of long text ids
_NPY_BLOCK_BYTES = 4 * MIB  # bounds the expansion of text to fixed-width UTF-32
_EXPORT_ATTRIBUTE = "lakm_export"
_ZARR_KIND = "exported label group"
_ZARR_ARRAY_NAMES = {"id", "label", "distance", "given", "error_probability", "confidence"}

type DistanceReader = Callable[[int, int], np.ndarray]  # the float64 distances of the rows from start to stop


class FloatColumn(NamedTuple):
    """One number for each row. NaN is written as null where the format has it."""

    dtype: np.dtype
    read: Callable[[int, int], np.ndarray]  # the rows from start to stop


type Columns = Mapping[str, LabelArray | FloatColumn]


def get_export_suffix(path: LocationLike, allowed: tuple[str, ...], kind: str) -> str:
    """Return the lowercase suffix of `path`, which must be in `allowed`. `kind` names the contents in the error."""
    suffix = PurePath(str(path)).suffix.lower()
    if suffix not in allowed:
        raise InputError(f"{path}: the name of a file of {kind} must end in {', '.join(allowed)}.")
    return suffix


def export_centers(
    centers: np.ndarray, classes: np.ndarray, names: list[str], path: LocationLike, overwrite: bool
) -> None:
    """Write `centers` in the format that `path`'s suffix names: as float32 in .fvecs and .fbin, else losslessly.

    Row i of `centers`, of shape (n_clusters, n_features), is the center of `classes[i]`. `names` are the feature names.
    """
    suffix = get_export_suffix(path, CENTER_SUFFIXES, "centers")
    if suffix in (".csv", ".tsv"):
        if len({"label", *names}) <= len(names):  # the column names would not be unique
            names = [f"x{j}" for j in range(len(names))]
        write_table(path, [{"label": classes, **dict(zip(names, centers.T, strict=True))}], overwrite)
        return
    with open_atomic_file(path, overwrite) as file:
        if suffix == ".npy":
            np.save(file, centers)
            return
        rows = cast_points(centers, np.dtype("<f4"), True, "The centers", 0).view("<u4")
        if suffix == ".fbin":
            file.write(np.array(rows.shape, "<u4").tobytes())
        else:  # each row of .fvecs starts with its length
            rows = np.insert(rows, 0, rows.shape[1], axis=1)
        file.write(rows.tobytes())


def check_labels_replaceable(path: Location, overwrite: bool) -> None:
    """Raise, before a job does its work, the error that `export_labels` would raise about an existing `path`."""
    if get_export_suffix(path, LABEL_SUFFIXES, "labels") == ".zarr":
        check_replaceable(path, _ZARR_KIND, _is_export_directory, overwrite)
    else:
        check_file_replaceable(path, overwrite)


def export_labels(
    labels: LabelArray,
    path: LocationLike,
    overwrite: bool,
    read_distances: DistanceReader | None = None,
    extra_columns: Columns | None = None,
) -> None:
    """Write `labels` in input order, with any ids and other columns, in the format that `path`'s suffix names."""
    columns = dict(extra_columns or {})
    if read_distances is not None:
        columns["distance"] = FloatColumn(np.dtype(np.float64), read_distances)
    suffix = get_export_suffix(path, LABEL_SUFFIXES, "labels")
    ids = labels.ids
    if suffix == ".npy":
        with open_atomic_file(path, overwrite) as file:
            _write_npy(file, labels, ids, columns)
    elif suffix == ".zarr":
        with (
            stage_output(resolve_location(path), _ZARR_KIND, _is_export_directory, overwrite) as staged,
            get_storage(staged).translate_write_errors(staged),
        ):
            _write_zarr(staged, labels, ids, columns)
    else:
        threads = 2 if len(labels) > _BATCH_ROWS else 1
        batches = prefetch_blocks(_iter_batches(labels, ids, columns), _estimate_batch_bytes, threads)
        with closing(batches):
            write_table(path, batches, overwrite)


def _estimate_batch_bytes(batch: dict[str, Any]) -> int:
    return sum(column.nbytes for column in batch.values())


def _iter_batches(labels: LabelArray, ids: StoredIds | None, columns: Columns) -> Generator[dict[str, Any]]:
    """Yield the NumPy or Arrow columns `id` or `row`, `label`, and `columns`.

    A row without a cluster has the label -1 if the labels are signed integers, and otherwise null.
    """
    import pyarrow as pa

    class_arrays = {
        name: pa.array(column.classes)
        for name, column in {"label": labels, **columns}.items()
        if isinstance(column, LabelArray) and column.classes.dtype.kind != "i"
    }

    def decode(name: str, column: LabelArray, stored: np.ndarray) -> Any:
        if name not in class_arrays:
            return stored.astype(column.dtype)
        return class_arrays[name].take(pa.array(stored, mask=stored == SKIPPED_LABEL))

    read_rows = labels.chunk_rows * -(-_BATCH_ROWS // labels.chunk_rows)  # a multiple, so each chunk is read once
    batch_rows = _choose_batch_rows(ids)
    for first_row in range(0, len(labels), read_rows):
        stored = labels.read_stored(slice(first_row, first_row + read_rows))
        for start in range(0, len(stored), batch_rows):
            values = stored[start : start + batch_rows]
            rows = np.arange(first_row + start, first_row + start + len(values))
            batch = {"row": rows} if ids is None else {"id": ids.take(rows)}
            batch["label"] = decode("label", labels, values)
            row_range = (int(rows[0]), int(rows[-1]) + 1)
            for name, column in columns.items():
                if isinstance(column, LabelArray):
                    batch[name] = decode(name, column, column.read_stored(slice(*row_range)))
                else:
                    batch[name] = pa.array(column.read(*row_range), from_pandas=True)
            yield batch
    labels.check_not_replaced()  # the last ids were read after the last labels


def _choose_batch_rows(ids: StoredIds | None) -> int:
    """Return `_BATCH_ROWS`, or fewer if that many text ids would exceed `_BATCH_ID_BYTES`."""
    segments = [] if ids is None else ids.segments
    id_bytes = max((segment.entry.id_bytes // segment.entry.n_rows for segment in segments), default=0)
    return max(1, min(_BATCH_ROWS, _BATCH_ID_BYTES // max(id_bytes, 1)))


def _to_numpy(column: Any) -> np.ndarray:
    """Convert an Arrow array. NumPy has no null, so a null becomes "" or NaN."""
    import pyarrow as pa

    if isinstance(column, np.ndarray):
        return column
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        column = column.fill_null("")
    elif column.null_count and not pa.types.is_floating(column.type):
        raise InputError(f"Some rows have no cluster, which {column.type} labels cannot represent. Export to Parquet.")
    return np.asarray(column.to_numpy(zero_copy_only=False))


def _get_dtype(column: LabelArray | FloatColumn) -> np.dtype:
    return column.dtype if isinstance(column, FloatColumn) or column.classes.dtype.kind == "i" else column.classes.dtype


def _write_npy(file: Any, labels: LabelArray, ids: StoredIds | None, columns: Columns) -> None:
    """Write a plain array, or with ids or columns a structured one. Text has a fixed width, so nothing is pickled."""
    import pyarrow.compute as pc

    fields: list[tuple[str, Any]] = [
        (name, _get_dtype(column)) for name, column in {"label": labels, **columns}.items()
    ]
    if ids is not None:
        id_dtype = ids.dtype
        if id_dtype == "text":
            max_length = max(pc.max(pc.utf8_length(batch["id"])).as_py() for batch in _iter_batches(labels, ids, {}))
            id_dtype = f"U{max(max_length, 1)}"
        fields.insert(0, ("id", id_dtype))
    dtype = np.dtype(fields) if len(fields) > 1 else _get_dtype(labels)
    block_rows = max(_NPY_BLOCK_BYTES // dtype.itemsize, 1)
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": (len(labels),)}
    np.lib.format.write_array_header_1_0(file, header)
    for batch in _iter_batches(labels, ids, columns):
        for start in range(0, len(batch["label"]), block_rows):
            arrays = [_to_numpy(batch[name][start : start + block_rows]) for name, _ in fields]
            block = np.rec.fromarrays(arrays, dtype) if len(fields) > 1 else arrays[0]
            file.write(block.astype(dtype, copy=False).tobytes())


def _write_zarr(path: Location, labels: LabelArray, ids: StoredIds | None, columns: Columns) -> None:
    """Write a group with the array `label`, any array `id`, and `columns`, all in the user's values."""
    import zarr

    storage = get_storage(path)
    group = zarr.create_group(storage.get_zarr_store(storage.get_path(path)), attributes={_EXPORT_ATTRIBUTE: 1})
    dtypes = {name: _get_dtype(column) for name, column in {"label": labels, **columns}.items()}
    dtype_names = {name: "text" if dtype.kind == "U" else dtype.name for name, dtype in dtypes.items()}
    if ids is not None:
        dtype_names["id"] = ids.dtype
    arrays = {
        name: group.create_array(
            name,
            shape=labels.shape,
            dtype=str if dtype_name == "text" else dtype_name,
            chunks=(min(len(labels), _choose_batch_rows(ids)),),
            dimension_names=["row"],
            config={"write_empty_chunks": True},
        )
        for name, dtype_name in dtype_names.items()
    }
    start = 0
    for batch in _iter_batches(labels, ids, columns):
        stop = start + len(batch["label"])
        for name, array in arrays.items():
            array[start:stop] = _to_numpy(batch[name])
        start = stop


def _is_export_directory(path: Location) -> bool:
    expected_names = {ZARR_METADATA_FILE, *_ZARR_ARRAY_NAMES}
    return _EXPORT_ATTRIBUTE in read_zarr_attributes(path) and list_names(path) <= expected_names

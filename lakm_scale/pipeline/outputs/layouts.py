"""The files of `partition_rows`: Hive directories or plain sorted files, their encoding, and their marker."""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lakm_scale.errors import InputError
from lakm_scale.io.locations import Location, list_file_sizes, write_atomically
from lakm_scale.io.storage.base import compute_digest
from lakm_scale.pipeline.outputs.model_rows import CLUSTER_COLUMN, DISTANCE_COLUMN

LAYOUTS = ("auto", "hive", "sorted")
MAX_HIVE_CLUSTERS = 1024  # more directories are slow to list, and their files are small
_MARKER_DIGEST_LENGTH = 16  # hexadecimal digits
_ENCODED_BATCH_VALUES = 2**14  # pyarrow's 1,024 would be only a few vectors
_PAGE_BYTES = 2**17  # a page stays in the CPU cache while it is encoded and its checksum is computed
_MAX_DIRECTORY_BYTES = 255  # of a name, on most file systems
_HIVE_INTEGERS = np.iinfo(np.int32)  # pyarrow reads a larger value of a partition key as text
# Text that a reader would take for a number, a date, a boolean or a null.
_INFERRED_TYPE_PATTERN = re.compile(
    r"(?is)\s*[-+]?(\.?\d.*|true|false|null|nan|inf|infinity|epoch|__HIVE_DEFAULT_PARTITION__|)\s*"
)


def get_directory_name(label: int | str) -> str:
    """Return the Hive directory of a cluster. All but ASCII letters, digits and `_.-~` is percent-encoded."""
    return f"{CLUSTER_COLUMN}={quote(str(label), safe='')}"


def select_layout(requested: str, labels: list[Any], n_clusters: int) -> str:
    """Resolve the parameter `layout` for an output that has these `labels`, None included."""
    if requested == "sorted" or (requested == "auto" and n_clusters > MAX_HIVE_CLUSTERS):
        return "sorted"
    problem = _describe_hive_problem(labels)
    if problem is not None and requested == "hive":
        raise InputError(
            f"layout='hive' puts labels in directory names, but {problem}. Use layout='sorted' (--layout)."
        )
    return "hive" if problem is None else "sorted"


def _describe_hive_problem(labels: list[Any]) -> str | None:
    """Return why a reader would not get `labels` back from the names of directories, if it would not."""
    labels_by_name: dict[str, Any] = {}
    for label in labels:
        if label is None:
            return "rows without a cluster have the label null, which pandas cannot read from one"
        is_integer = type(label) is int and _HIVE_INTEGERS.min <= label <= _HIVE_INTEGERS.max
        if not is_integer and (not isinstance(label, str) or _INFERRED_TYPE_PATTERN.fullmatch(label)):
            return f"readers would infer another type for the label {label!r}"
        name = get_directory_name(label).lower()
        if len(name) > _MAX_DIRECTORY_BYTES:
            return f"the label {label!r} is too long for one"
        if labels_by_name.setdefault(name, label) != label:
            return f"some file systems do not distinguish the labels {labels_by_name[name]!r} and {label!r}"
    return None


def make_writer_options(schema: pa.Schema) -> dict[str, Any]:
    """Return the options of `ParquetWriter`. Floats in lists, such as embeddings, neither repeat nor compress."""
    sink = pa.BufferOutputStream()
    pq.write_metadata(schema, sink)
    leaves = list(pq.read_metadata(sink.getvalue()).schema)
    plain_paths = {leaf.path for leaf in leaves if leaf.max_repetition_level and _is_float(leaf)}
    return {
        "compression": {leaf.path: "none" if leaf.path in plain_paths else "snappy" for leaf in leaves},
        "use_dictionary": [leaf.path for leaf in leaves if leaf.path not in plain_paths | {DISTANCE_COLUMN}],
        "write_statistics": [leaf.path for leaf in leaves if not leaf.max_repetition_level],
        "write_page_checksum": True,
        "write_batch_size": _ENCODED_BATCH_VALUES,
        "data_page_size": _PAGE_BYTES,
    }


def _is_float(leaf: Any) -> bool:
    return leaf.physical_type in ("FLOAT", "DOUBLE") or leaf.logical_type.type == "FLOAT16"


def write_marker(directory: Location, file_names: Iterable[str]) -> None:
    """Mark `directory`, which holds `file_names`, as a complete output."""
    write_atomically(directory / _get_marker_name(file_names), b"")


def is_partition_directory(directory: Location) -> bool:
    """Return whether `directory` holds an output of `partition_rows` and nothing else."""
    names = list_file_sizes(directory).keys()
    data_names = {name for name in names if name.endswith(".parquet")}
    return names == {*data_names, _get_marker_name(data_names)}


def _get_marker_name(file_names: Iterable[str]) -> str:
    """The marker is empty, because Polars rejects a directory with any other file that is not Parquet.

    So its name identifies the files. A transaction on object storage publishes names that end in .json last.
    """
    return f"_SUCCESS-{compute_digest(sorted(file_names))[:_MARKER_DIGEST_LENGTH]}.json"

"""The `Table` of the `obs` group of an `.h5ad` file."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import pyarrow as pa

from lakm_scale.formats.chunked.hdf5 import open_root_group
from lakm_scale.formats.tabular.arrow_tables import ArrowTable
from lakm_scale.io.input_file import InputFile


class ObsTable(ArrowTable):
    """The annotations of the rows of `file`. The first column is the index, `obs_names` unless it has a name."""

    default_id_column = 0

    def __init__(self, file: InputFile) -> None:
        self.name = file.name
        self._file = file
        with open_root_group(file) as root:
            obs = root["obs"]
            index_key = str(obs.attrs["_index"])
            self._keys = list(dict.fromkeys([index_key, *map(str, obs.attrs.get("column-order", ()))]))
            index = obs[index_key]
            self.n_rows = len(index if hasattr(index, "shape") else index["codes" if "codes" in index else "values"])
        self.column_names = ["obs_names" if key == "_index" else key for key in self._keys]

    def is_index_column(self, column: int) -> bool:
        return column == self.default_id_column

    def read_head(self, columns: list[int], n_rows: int) -> list[Any]:
        with open_root_group(self._file) as root:
            return [read_rows(slice(n_rows)) for read_rows in self._make_readers(root, columns)]

    def iter_column_blocks(self, columns: list[int], n_rows: int, threads: int = 1) -> Generator[list[Any]]:
        with open_root_group(self._file) as root:
            readers = self._make_readers(root, columns)
            for start in range(0, self.n_rows or 0, n_rows):
                yield [read_rows(slice(start, start + n_rows)) for read_rows in readers]

    def _make_readers(self, root: Any, columns: list[int]) -> list[Callable[[slice], Any]]:
        return [_make_reader(root["obs"][self._keys[column]]) for column in columns]


def _make_reader(node: Any) -> Callable[[slice], Any]:
    """Return a function from rows to an Arrow array, for a plain, nullable or categorical element."""
    if hasattr(node, "shape"):
        return partial(_read_values, node, None)
    if "codes" not in node:
        return partial(_read_values, node["values"], node["mask"])
    return partial(_read_categorical, node["codes"], _make_reader(node["categories"])(slice(None)))


def _read_values(dataset: Any, mask: Any, rows: slice) -> Any:
    null_mask = None if mask is None else mask[rows]
    if dataset.dtype.kind in "OS":
        return pa.array(dataset[rows], pa.large_binary(), mask=null_mask).cast(pa.large_string())
    return pa.array(dataset[rows], mask=null_mask)


def _read_categorical(dataset: Any, categories: Any, rows: slice) -> Any:
    codes = dataset[rows]
    return categories.take(pa.array(codes, mask=codes < 0))

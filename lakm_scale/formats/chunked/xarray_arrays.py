"""xarray `DataArray`s. One that is backed by a file is sliced lazily, since its `data` would load all of it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lakm_scale.formats.chunked.dask_arrays import open_dask_array
from lakm_scale.formats.chunked.slabs import is_chunked_array, open_chunked_array
from lakm_scale.formats.file_format import ObjectFormat, OpenRequest, Rows


@dataclass(frozen=True)
class _LazyVariable:
    """An xarray `Variable` as a chunked array, with the chunks of its file."""

    variable: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.variable.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.variable.dtype)

    @property
    def chunks(self) -> tuple[int, ...]:
        stored_chunks = self.variable.encoding.get("preferred_chunks", {})
        return tuple(stored_chunks.get(dimension, 1) for dimension in self.variable.dims)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.asarray(self.variable[rows].values)


def _open_data_array(source: Any, name: str, request: OpenRequest) -> Rows:
    if source.chunks is not None:
        return open_dask_array(source.data, name)
    return open_chunked_array(_LazyVariable(source.variable), name)


XARRAY_ARRAY = ObjectFormat(
    matches=lambda source: is_chunked_array(source) and hasattr(source, "coords"), open=_open_data_array
)

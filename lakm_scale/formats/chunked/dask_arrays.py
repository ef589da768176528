"""Dask arrays, streamed through the calling process a few rows of chunks at a time."""

from collections.abc import Generator
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np

from lakm_scale.dask_compat import compute_delayed_groups
from lakm_scale.errors import InputError
from lakm_scale.formats.arrays import ArrayStream, count_rows_in_bytes
from lakm_scale.formats.chunked import slabs
from lakm_scale.formats.file_format import ObjectFormat
from lakm_scale.formats.masks import fill_masked, get_nullable_dtype, has_mask


def is_dask_array(source: Any) -> bool:
    """Return whether `source` is a Dask array, without importing Dask."""
    return hasattr(source, "numblocks")


def open_dask_array(array: Any, name: str) -> ArrayStream:
    """Return a stream of the Dask `array`, whose chunk sizes may be unknown. `name` identifies it in messages."""
    if np.isnan(array.shape[1:]).any():
        array = array.copy().compute_chunk_sizes()
    n_rows = None if np.isnan(array.shape[0]) else array.shape[0]
    dtype = get_nullable_dtype(array.dtype) if has_mask(array) else array.dtype
    return ArrayStream((n_rows, *array.shape[1:]), dtype, partial(_iter_chunk_rows, array, name))


def _iter_chunk_rows(array: Any, name: str) -> Generator[np.ndarray]:
    """Yield each row of chunks. They are computed in groups of about two slabs, or alone if of unknown length."""
    rows_per_group = count_rows_in_bytes(2 * slabs.SLAB_BYTES, array)
    lengths = np.nan_to_num(array.chunks[0], nan=rows_per_group).astype(np.int64)
    group_indices = (np.cumsum(lengths) - lengths) // rows_per_group
    group_bounds = [*np.flatnonzero(np.diff(group_indices, prepend=-1)), len(lengths)]
    delayed_chunks = array.to_delayed().reshape(len(lengths), -1)
    results = compute_delayed_groups(list(delayed_chunks[start:stop].flat) for start, stop in pairwise(group_bounds))
    for _ in lengths:
        chunks = [require_dense_chunk(chunk, name) for chunk in islice(results, delayed_chunks.shape[1])]
        yield chunks[0] if len(chunks) == 1 else np.concatenate(chunks, axis=1)


def require_dense_chunk(chunk: Any, name: str = "X") -> np.ndarray:
    """Return a computed chunk of the Dask array `name` as a plain array, with NaN for masked values."""
    if not isinstance(chunk, np.ndarray):
        raise InputError(f"{name} has chunks of {type(chunk).__name__}; they must be dense NumPy arrays.")
    return fill_masked(chunk, f"A chunk of {name}")


DASK_ARRAY = ObjectFormat(matches=is_dask_array, open=lambda source, name, _: open_dask_array(source, name))

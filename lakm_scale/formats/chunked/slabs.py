"""Read a chunked array in slabs: ranges of complete rows that are aligned to its chunks."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.arrays import ArrayStream, count_rows_in_bytes
from lakm_scale.formats.chunked.cf_packing import Packing, read_packing
from lakm_scale.formats.file_format import OpenRequest
from lakm_scale.formats.masks import fill_masked
from lakm_scale.io.access_errors import is_access_error, make_access_error, redact_credentials
from lakm_scale.io.prefetch import map_in_threads
from lakm_scale.limits import MIB

SLAB_BYTES = 16 * MIB  # the target size, which amortizes the library's overhead for each read
MAX_SLAB_BYTES = 128 * MIB  # bounds memory; a larger row of chunks is read in several slabs


@dataclass(frozen=True)
class SlabDecoder:
    """Reads, validates and decodes the slabs of one array. It references no open file, so it can be pickled.

    Attributes
    ----------
    name : identifies the array in messages.
    dtype : of the decoded values.
    packing : the CF packing of the stored values, if any.
    check_slab : `check_slab(array, slab, first_row)` validates the stored values of a slab.
    is_concurrent : whether two slabs may be read at the same time.
    """

    name: str
    dtype: np.dtype
    packing: Packing | None = None
    check_slab: Callable[[Any, np.ndarray, int], None] | None = None
    is_concurrent: bool = False

    def read_slab(self, array: Any, start: int, stop: int) -> np.ndarray:
        """Return the decoded rows `start` to `stop` of `array`."""
        with translate_decoding_errors(f"{self.name}, from row {start:,},"):
            slab = array[start:stop]
            if self.check_slab is not None:
                self.check_slab(array, slab, start)
        if self.packing is None:
            return fill_masked(slab, self.name, start)
        return self.packing.decode(slab, self.name, start).astype(self.dtype, copy=False)


def make_cf_decoder(array: Any, name: str, request: OpenRequest) -> SlabDecoder:
    """Return a decoder that applies the CF attributes of a Zarr or h5py `array`, unless `mask_and_scale` is False."""
    if not array.shape or request.options.mask_and_scale is False:
        return SlabDecoder(name, array.dtype)
    with translate_decoding_errors(name):
        packing = read_packing(array, name)
    return SlabDecoder(name, array.dtype if packing is None else packing.dtype, packing)


def is_chunked_array(source: Any) -> bool:
    """Return whether `source` is an array with chunks, as those of Dask, Zarr, h5py and xarray are."""
    return hasattr(source, "chunks") and hasattr(source, "shape")


def open_chunked_array(array: Any, name: str) -> ArrayStream:
    """Return a stream of an array whose stored values need no decoding."""
    return stream_slabs(array, SlabDecoder(name, array.dtype))


def stream_slabs(array: Any, decoder: SlabDecoder) -> ArrayStream:
    """Return a stream of the decoded slabs of `array`, which can start at any row."""
    return ArrayStream(tuple(array.shape), decoder.dtype, partial(iter_slabs, array, decoder), get_chunk_rows(array))


def get_chunk_rows(array: Any) -> int:
    """Return the number of rows in a chunk of `array`, or 1 if it is contiguous."""
    chunk_shape = getattr(array, "chunks", None)
    return int(chunk_shape[0]) if chunk_shape else 1


def iter_slabs(array: Any, decoder: SlabDecoder, start: int = 0, stop: int | None = None) -> Generator[np.ndarray]:
    """Yield the decoded rows `start` to `stop` of `array`."""
    stop = stop or array.shape[0]
    chunk_rows = get_chunk_rows(array)
    aligned_rows = max(count_rows_in_bytes(SLAB_BYTES, array) // chunk_rows, 1) * chunk_rows
    slab_rows = min(aligned_rows, count_rows_in_bytes(MAX_SLAB_BYTES, array))

    def read_slab(slab_start: int) -> np.ndarray:
        return decoder.read_slab(array, max(slab_start, start), min(slab_start + slab_rows, stop))

    slab_starts = range(start - start % chunk_rows, stop, slab_rows)
    if decoder.is_concurrent and slab_rows <= count_rows_in_bytes(2 * SLAB_BYTES, array):
        yield from map_in_threads(read_slab, slab_starts, 2)
    else:
        yield from map(read_slab, slab_starts)


@contextmanager
def translate_decoding_errors(name: str) -> Iterator[None]:
    """Convert any exception to an error that names the array, because codecs raise every type on corrupt data."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if is_access_error(error):
            raise make_access_error(name, error) from None
        raise InputError(
            f"{name} is damaged, truncated or of another format ({redact_credentials(str(error))}). "
            "Download or write it again."
        ) from None

"""Pickle the content of a run without its large arrays, which travel as Dask keys of their own.

An array such as the centers is then sent to each worker once, however many objects refer to it, and a later run with
the same bytes reuses it. The scheduler imports this module too, so NumPy is imported on first use.
"""

import hashlib
import io
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle

from lakm_scale.limits import MIB

MIN_SHARED_BYTES = MIB  # below this, the overhead of one more task exceeds the time to send the array again


class PickledContent(NamedTuple):
    data: bytes
    arrays: dict[str, Any]  # the arrays that `data` refers to, by the digest of their dtype, shape and bytes


def pickle_content(content: Any) -> PickledContent:
    """Pickle `content`, replacing each C-contiguous array of at least `MIN_SHARED_BYTES` by a reference."""
    stream = io.BytesIO()
    pickler = _ArrayExtractor(stream)
    pickler.dump(content)
    return PickledContent(stream.getvalue(), pickler.arrays)


def unpickle_content(data: bytes, arrays: Mapping[str, Any]) -> Any:
    """Invert `pickle_content`. The arrays are not copied, and are read-only because runs share them."""
    return _ArrayRestorer(data, arrays).load()


class _ArrayExtractor(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        from numpy import ndarray

        super().__init__(stream)
        self.arrays: dict[str, Any] = {}
        self._array_type = ndarray

    def persistent_id(self, value: Any) -> str | None:
        if type(value) is not self._array_type or value.nbytes < MIN_SHARED_BYTES:
            return None
        if value.dtype.hasobject or not value.flags.c_contiguous:
            return None
        digest = hashlib.sha256(f"{value.dtype.descr} {value.shape}".encode())
        digest.update(value.reshape(-1).view("uint8").data)
        self.arrays.setdefault(digest.hexdigest(), value)
        return digest.hexdigest()


class _ArrayRestorer(pickle.Unpickler):
    def __init__(self, data: bytes, arrays: Mapping[str, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._arrays = arrays

    def persistent_load(self, digest: str) -> Any:
        view = self._arrays[digest].view()
        view.flags.writeable = False
        return view

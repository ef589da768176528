"""Hash the functions and data of a reduction, so that a resumed fit recognizes its own checkpoints."""

import hashlib
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

_HASH_HEX_DIGITS = 32  # 128 bits rule out accidental collisions, and keep file names short


class _HashingPickler(cloudpickle.Pickler):
    """Pickle only traverses the objects here. Its output is hashed and discarded."""

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
            return f"{value.dtype} {value.shape} {hashlib.sha256(data).hexdigest()}"
        return repr(value.get_checkpoint_key()) if hasattr(type(value), "get_checkpoint_key") else None


def compute_step_hash(value: Any) -> str:
    """Return a hexadecimal hash of the picklable `value` that is the same in every process.

    An object with a `get_checkpoint_key` method is represented by the `repr` of that method's result, which
    omits what may change between runs, such as credentials.
    """
    digest = hashlib.sha256()
    pickler = _HashingPickler(SimpleNamespace(write=digest.update))
    pickler.fast = True  # disables the memo, with which the output would depend on the identity of equal objects
    pickler.dump(value)
    return digest.hexdigest()[:_HASH_HEX_DIGITS]

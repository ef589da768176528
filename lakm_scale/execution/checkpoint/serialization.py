"""The checkpoint file format: one line of JSON, arrays in the .npy format, and a CRC-32C. Loading executes no code."""

import dataclasses
import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from crc32c import crc32c

from lakm_scale.errors import StoreError
from lakm_scale.io.locations import Location, write_atomically
from lakm_scale.io.npy_buffers import encode_npy

_CHECKSUM_BYTES = 4

# Named tuples and dataclasses by their stored tag, which is independent of the class's module and name.
RECORD_TYPES: dict[str, type] = {}


def register_record_types(types: Mapping[str, type]) -> None:
    """Allow named tuples and dataclasses in checkpoints. `types` maps each stored tag to its class."""
    for tag, record_type in types.items():
        if RECORD_TYPES.setdefault(tag, record_type) is not record_type:
            raise ValueError(f"The checkpoint tag {tag!r} is already registered for {RECORD_TYPES[tag]}.")


class CheckpointRecord:
    """A value that is encoded for saving.

    Parameters
    ----------
    value : object
        Composed of arrays, dtypes, numbers, strings, None, lists, tuples and instances of `types`. Anything else raises
        a TypeError.
    types : mapping of str to type
        The allowed classes by tag.

    Attributes
    ----------
    n_bytes : int
        Total size of the arrays in `value`.
    """

    def __init__(self, value: Any, types: Mapping[str, type] = RECORD_TYPES) -> None:
        self._tags = {record_type: tag for tag, record_type in types.items()}
        self._arrays: list[np.ndarray] = []
        self._encoded = self._encode(value)
        self.n_bytes = sum(array.nbytes for array in self._arrays)

    def save(self, path: Location) -> None:
        """Write the record to `path` atomically."""
        buffers = [memoryview(json.dumps([len(self._arrays), self._encoded]).encode() + b"\n")]
        buffers += [buffer for array in self._arrays for buffer in encode_npy(array) if buffer.nbytes]
        checksum = 0
        for buffer in buffers:
            checksum = crc32c(buffer, checksum)
        write_atomically(path, *buffers, checksum.to_bytes(_CHECKSUM_BYTES, "little"))

    def _encode(self, value: Any) -> Any:
        """Return a JSON scalar, or a list of a tag and its operands. An array's operand is its index in `_arrays`."""
        value_type = type(value)
        if value is None or value_type in (bool, int, float, str):
            return value
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            self._arrays.append(np.asarray(value))
            return ["array" if isinstance(value, np.ndarray) else "scalar", len(self._arrays) - 1]
        if isinstance(value, np.dtype):
            return ["dtype", self._encode(np.empty(0, value))]
        if value_type in (list, tuple):
            return [value_type.__name__, *map(self._encode, value)]
        if value_type in self._tags:
            fields = [self._encode(getattr(value, name)) for name in _get_field_names(value_type)]
            return [self._tags[value_type], *fields]
        raise TypeError(f"A checkpoint cannot contain the unregistered type {value_type.__name__}.")


def load_checkpoint_record(path: Location, types: Mapping[str, type] = RECORD_TYPES) -> Any:
    """Load the value of a `CheckpointRecord`. Raises a StoreError if it is corrupt or has a tag not in `types`."""
    data = path.read_bytes()
    stored_checksum = int.from_bytes(data[-_CHECKSUM_BYTES:], "little")
    if len(data) <= _CHECKSUM_BYTES or crc32c(memoryview(data)[:-_CHECKSUM_BYTES]) != stored_checksum:
        raise StoreError(f"The checkpoint {path} is corrupt: its checksum does not match. Run the job again.")
    stream = io.BytesIO(data)
    array_count, encoded = json.loads(stream.readline())
    arrays = [np.lib.format.read_array(stream, allow_pickle=False) for _ in range(array_count)]
    return _decode(encoded, arrays, types)


def _get_field_names(record_type: Any) -> list[str]:
    if dataclasses.is_dataclass(record_type):
        return [field.name for field in dataclasses.fields(record_type)]
    return list(getattr(record_type, "_fields", ()))


def _decode(encoded: Any, arrays: list[np.ndarray], types: Mapping[str, type]) -> Any:
    if not isinstance(encoded, list):
        return encoded
    tag, *operands = encoded
    values = [_decode(operand, arrays, types) for operand in operands]
    match tag, values:
        case "array", [index]:
            return arrays[index]
        case "scalar", [index]:
            return arrays[index][()]
        case "dtype", [empty_array]:
            return empty_array.dtype
        case "list", _:
            return values
        case "tuple", _:
            return tuple(values)
    record_type: Any = types.get(tag)
    if record_type is None or len(_get_field_names(record_type)) != len(values):
        raise StoreError(
            f"A checkpoint contains the type {tag!r}, which is unknown to this release. Run the job again."
        )
    # The constructor is bypassed, so that no code runs on the file's values.
    if issubclass(record_type, tuple):
        return tuple.__new__(record_type, values)
    instance: Any = object.__new__(record_type)
    vars(instance).update(zip(_get_field_names(record_type), values, strict=True))
    return instance

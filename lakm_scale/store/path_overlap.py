"""Reject an output path that is an input, is inside one, or contains one."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from glob import has_magic
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.discovery.listing import refers_to_files, split_column_selector
from lakm_scale.io.locations import (
    Location,
    LocationLike,
    get_storage,
    is_location_like,
    is_supported_location,
    resolve_links,
    resolve_location,
)
from lakm_scale.store.reader import Store


def check_no_overlap(
    outputs: Iterable[LocationLike | None],
    inputs: Iterable[Any],
    storage_options: dict[str, Any] | None = None,
    *,
    may_replace: bool = False,
) -> None:
    """Raise an `InputError` if writing any of `outputs` would replace or modify any of `inputs`.

    Parameters
    ----------
    outputs : iterable of path, URL or None
    inputs : iterable
        Points, labels, weights or models as the user passed them. Those that no file backs are ignored.
    storage_options : dict, optional
        For object storage URLs.
    may_replace : bool
        The job updates these inputs in place, so only an output strictly inside one is rejected.
    """
    output_locations = [resolve_location(output, storage_options) for output in outputs if output is not None]
    if not output_locations:
        return
    input_locations = [location for value in inputs for location in _list_locations(value, storage_options)]
    for output in output_locations:
        output_path = _resolve_path(output)
        for location in input_locations:
            input_path = _resolve_path(location)
            if may_replace and input_path.is_relative_to(output_path):
                continue
            if output_path == input_path:
                problem = f"The output {output} is also an input of this job"
            elif output_path.is_relative_to(input_path):
                problem = f"The output {output} is inside {location}, an input of this job"
            elif input_path.is_relative_to(output_path):
                problem = f"The output {output} contains {location}, an input of this job"
            else:
                continue
            raise InputError(f"{problem}. Inputs are never modified, even with overwrite. Choose another output path.")


def contains_location(directory: Location, location: Location) -> bool:
    """Return whether `location` is `directory` or is inside it, after resolving symbolic links."""
    return _resolve_path(location).is_relative_to(_resolve_path(directory))


def _resolve_path(location: Location) -> PurePosixPath:
    return PurePosixPath(str(resolve_links(location)))


def _list_locations(value: Any, storage_options: dict[str, Any] | None) -> Iterator[Location]:
    """Yield the files and directories that back one input."""
    if isinstance(value, Store):
        yield value.location
    elif isinstance(value, str | os.PathLike):
        yield from _expand_pattern(os.fspath(value), storage_options)
    elif is_location_like(value):
        yield resolve_location(value)
    elif isinstance(value, list | tuple):
        if _is_path_list(value):
            for path in value:
                yield from _list_locations(path, storage_options)
    elif (path := _get_backing_path(value)) is not None:
        yield Path(path)


def _is_path_list(values: Sequence[Any]) -> bool:
    """Return whether `values` holds paths, rather than points or label values."""
    if not values or not isinstance(values[0], str | os.PathLike):
        return False
    text = os.fspath(values[0])
    return refers_to_files(values[:1]) or "/" in text or has_magic(text) or os.path.exists(text)


def _get_backing_path(array: Any) -> str | os.PathLike[str] | None:
    """Return the path of a memory map, an open HDF5 dataset or a local Zarr array."""
    if isinstance(array, np.memmap):
        return array.filename
    library = type(array).__module__.partition(".")[0]
    if library == "h5py":
        return str(array.file.filename)
    if library == "zarr" and isinstance(root := getattr(array.store, "root", None), os.PathLike):
        return Path(root, array.path)
    return None


def _expand_pattern(text: str, storage_options: dict[str, Any] | None) -> list[Location]:
    """Return the locations that a path or pattern matches. An input on read-only storage cannot overlap an output."""
    if not is_supported_location(text):
        return []
    with suppress(InputError):  # the reader reports a malformed URL
        location = resolve_location(split_column_selector(text)[0], storage_options)
        if not has_magic(str(location)) or location.exists():
            return [location]
        storage = get_storage(location)
        with storage.translate_errors(str(location)):
            return [storage.get_location(path) for path in storage.glob(storage.get_path(location))]
    return []

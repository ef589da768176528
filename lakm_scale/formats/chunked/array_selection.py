"""Select one array of an HDF5 file or a Zarr group."""

from typing import Any

from lakm_scale.display.text import format_name_list
from lakm_scale.errors import InputError
from lakm_scale.formats.chunked.hdf5_links import UnreadableLink
from lakm_scale.formats.file_format import OpenRequest
from lakm_scale.formats.refusals import make_sparse_error

_DEFAULT_POINT_KEYS = ("train",)  # the convention of ann-benchmarks
_DEFAULT_LABEL_KEYS = ("label", "labels")


def select_array(file_name: str, arrays: dict[str, Any], request: OpenRequest) -> str:
    """Return the key in `arrays` of the array to read, or raise `InputError`.

    That is `request.member`, else an array with a default name, else the only array with the expected number of
    dimensions. `arrays` maps the path of each array in the file to the array or to an `UnreadableLink`.
    """
    links = [key for key, array in arrays.items() if isinstance(array, UnreadableLink)]
    shapes = {key: array.shape for key, array in arrays.items() if not isinstance(array, UnreadableLink)}
    member = request.member
    if member is None:
        candidates = _list_candidates(shapes, links, request.is_points)
        # Several HDF5 links can name one dataset, and then have the same `id`.
        is_unique = len({getattr(arrays[key], "id", key) for key in candidates}) == 1
        member = candidates[0] if is_unique else ""
    key = member.strip("/")
    syntax = "with member (--member NAME)" if request.is_points else "as FILE#NAME"
    if key in links:
        raise InputError(f"{file_name}: {key} {arrays[key].reason}; an array is named {syntax}.")
    if key not in shapes:
        groups = [name.removesuffix("indptr").rstrip("/") for name in shapes if name.split("/")[-1] == "indptr"]
        if request.is_points and groups and (key in groups or all(len(shape) < 2 for shape in shapes.values())):
            group = key if key in groups else groups[0]
            expression = "scipy.sparse.csr_array((data, indices, indptr), shape)"
            raise make_sparse_error(f"{file_name}/{group}".rstrip("/"), "a sparse matrix", expression)
        descriptions = [*(f"{key} {shape}" for key, shape in shapes.items()), *(f"{key} (a link)" for key in links)]
        raise InputError(
            f"{file_name} holds {format_name_list(descriptions) or 'no arrays'}. "
            f"Name one of its arrays {syntax.replace('FILE', file_name)}."
        )
    return key


def _list_candidates(shapes: dict[str, tuple[int, ...]], links: list[str], is_points: bool) -> list[str]:
    """An unreadable link can have any shape, so it is always a candidate, and no other array silently replaces it."""
    ndim = 2 if is_points else 1
    default_keys = _DEFAULT_POINT_KEYS if is_points else _DEFAULT_LABEL_KEYS
    candidates = [key for key in default_keys if key in links or len(shapes.get(key, ())) >= ndim]
    keys = [key for key, shape in shapes.items() if len(shape) == ndim]
    if is_points and not keys:
        keys = [key for key, shape in shapes.items() if len(shape) > ndim]
    return candidates or [*links, *keys]

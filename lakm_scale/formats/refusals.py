"""Inputs that are recognized but not read. Each error says what the input is and how to convert it."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NoReturn

from lakm_scale.display.text import format_name_list
from lakm_scale.errors import InputError
from lakm_scale.formats.batches.query_types import is_instance_of
from lakm_scale.formats.file_format import FileFormat, ObjectFormat, OpenRequest
from lakm_scale.io.input_file import InputFile

_PICKLE_CAUSE = "which is never loaded because that can run arbitrary code. If you trust it, convert it:"
_SCIPY_MEMBERS = {"format.npy", "shape.npy", "data.npy"}


def make_sparse_error(name: str, description: str, expression: str) -> InputError:
    """Return the error for the sparse input `name`, which the Python `expression` loads as a SciPy matrix."""
    return InputError(
        f"{name} is {description}, but points must be dense. If that fits in memory, convert it: "
        f"numpy.save('points.npy', {expression}.toarray()). Otherwise reduce its dimension first, for example with "
        "sklearn.decomposition.TruncatedSVD."
    )


def reject_sparse_archive(name: str, member_names: Collection[str]) -> None:
    """Raise `InputError` if the members of the archive `name` are those that `scipy.sparse.save_npz` writes."""
    if _SCIPY_MEMBERS.issubset(member_names):
        raise make_sparse_error(name, "a SciPy sparse matrix", "scipy.sparse.load_npz(path)")


def _reject_sparse_file(description: str, expression: str, file: InputFile, request: OpenRequest) -> NoReturn:
    raise make_sparse_error(file.name, description, expression)


def _reject_pickle(description: str, expression: str, file: InputFile, request: OpenRequest) -> NoReturn:
    raise InputError(f"{file.name} is {description}, {_PICKLE_CAUSE} numpy.save('values.npy', {expression}).")


def _declare_refusal(name: str, suffixes: tuple[str, ...], reject: Any, **fields: Any) -> FileFormat:
    return FileFormat(name=name, suffixes=suffixes, open=reject, is_readable=False, may_be_sidecar=True, **fields)


REFUSED_FORMATS = (
    _declare_refusal(
        "torch",
        ("pt", "pth", "ckpt"),
        partial(_reject_pickle, "a PyTorch pickle", "torch.load(path, 'cpu').detach().float().numpy()"),
        name_pattern=r"pytorch_model.*\.bin",
    ),
    _declare_refusal(
        "pickle",
        ("pkl", "pickle", "joblib"),
        partial(_reject_pickle, "a Python pickle", "joblib.load(path)"),
        magic=tuple(bytes([0x80, protocol]) for protocol in range(2, 6)),
    ),
    _declare_refusal(
        "mtx",
        ("mtx",),
        partial(_reject_sparse_file, "a Matrix Market file", "scipy.sparse.csr_array(scipy.io.mmread(path))"),
    ),
    _declare_refusal(
        "libsvm",
        ("libsvm", "svm", "svmlight"),
        partial(_reject_sparse_file, "a sparse LIBSVM file", "sklearn.datasets.load_svmlight_file(path)[0]"),
    ),
)


def is_container(source: Any) -> bool:
    """Return whether `source` holds several arrays or tables, as a `DatasetDict` or an xarray `Dataset` does."""
    return isinstance(source, Mapping) or is_instance_of(source, "anndata.AnnData")


def _reject_container(source: Any, name: str, request: OpenRequest) -> NoReturn:
    choices = [f"{name}[{key!r}]" for key in source] if isinstance(source, Mapping) else [f"{name}.X"]
    choices += [f"{name}.obsm[{key!r}]" for key in getattr(source, "obsm", ())]
    raise InputError(
        f"{name} is a {type(source).__name__}, not one array or table. Pass one of its items: "
        f"{format_name_list(choices) or 'it has none'}."
    )


def _reject_sparse_matrix(source: Any, name: str, request: OpenRequest) -> NoReturn:
    method = "toarray" if hasattr(source, "toarray") else "todense"
    raise InputError(f"{name} is a sparse {type(source).__name__}, but it must be dense. Pass {name}.{method}().")


CONTAINER = ObjectFormat(matches=is_container, open=_reject_container)
SPARSE_MATRIX = ObjectFormat(
    matches=lambda source: hasattr(source, "toarray") or hasattr(source, "todense"), open=_reject_sparse_matrix
)

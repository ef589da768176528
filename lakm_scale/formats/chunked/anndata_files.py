"""AnnData's `.h5ad`: a dense matrix, with the table `obs` as its ids and labels.

The elements are sliced through h5py, because anndata loads all of `obs` even in its backed mode.
"""

from copy import replace

from lakm_scale.display.text import format_name_list
from lakm_scale.errors import InputError
from lakm_scale.formats.chunked.hdf5 import open_hdf5, open_root_group
from lakm_scale.formats.file_format import FileFormat, OpenRequest, Rows
from lakm_scale.formats.row_views import flatten_rows
from lakm_scale.io.input_file import InputFile


def _open_h5ad(file: InputFile, request: OpenRequest) -> Rows:
    from lakm_scale.formats.chunked.anndata_obs import ObsTable  # imports pyarrow
    from lakm_scale.formats.tabular.annotated_matrix import AnnotatedMatrix
    from lakm_scale.formats.tabular.column_selection import resolve_single_column

    file = file.to_uncompressed()
    member = (request.member or "").strip("/")
    with open_root_group(file) as root:
        has_obs = "obs" in root and "_index" in root["obs"].attrs  # older files have a compound dataset
        is_column = has_obs and not request.is_points and (member.startswith("obs/") or "/" not in member)
        key = member or "X"
        if not is_column and key in root and "indptr" in getattr(root[key], "keys", tuple)():
            dense_keys = [f"obsm/{name}" for name, node in root.get("obsm", {}).items() if hasattr(node, "shape")]
            raise _make_sparse_error(file.name, key, dense_keys)
    if is_column:
        obs = ObsTable(file)
        obs.default_label_column = resolve_single_column(obs, member.removeprefix("obs/") or None, "the part after #")
        return obs
    rows = open_hdf5(file, replace(request, member=key))
    if not (has_obs and request.is_points) or key.startswith(("var", "uns/")):
        return rows
    return AnnotatedMatrix(flatten_rows(rows), ObsTable(file), file.name, request.options.max_rows)


def _make_sparse_error(file_name: str, key: str, dense_keys: list[str]) -> InputError:
    choice = ""
    if dense_keys:
        choice = f"Choose one of {format_name_list(dense_keys)} with member (--member {dense_keys[0]}). Or else: "
    return InputError(
        f"{file_name}: {key} is a sparse matrix, but points must be dense. {choice}Reduce its dimension, as "
        "scanpy.pp.pca does, or set adata.X = adata.X.toarray(), and write the file again."
    )


H5AD_FORMAT = FileFormat(name="h5ad", suffixes=("h5ad",), open=_open_h5ad, has_members=True)

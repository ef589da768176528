"""`export`: write the centers and labels of a fit or a prediction in the formats of other tools."""

import os
from contextlib import ExitStack
from typing import Any

from lakm_scale.errors import InputError
from lakm_scale.io.atomic_output import check_file_replaceable
from lakm_scale.io.locations import Location, LocationLike, resolve_location
from lakm_scale.pipeline.fitted_model import FittedModel, as_fitted_model
from lakm_scale.pipeline.model_io import REPORT_FILE, read_model
from lakm_scale.store.chunked_array import ZARR_METADATA_FILE
from lakm_scale.store.export import (
    CENTER_SUFFIXES,
    LABEL_SUFFIXES,
    check_labels_replaceable,
    export_centers,
    export_labels,
    get_export_suffix,
)
from lakm_scale.store.labels import LabelArray, open_label_array
from lakm_scale.store.path_overlap import check_no_overlap, contains_location


def export(
    result: Any,
    *,
    centers: LocationLike | None = None,
    labels: LocationLike | None = None,
    distances: Any = None,
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write centers, labels or both, in the format of each path's suffix.

    Parameters
    ----------
    result : fitted estimator or path
        A path is the directory of a saved model, or the label array that a prediction wrote.
    centers : path ending in .npy, .fvecs, .fbin, .csv or .tsv, optional
        Receives an array of shape (n_clusters, n_features).
    labels : path ending in .parquet, .csv, .tsv, .npy or .zarr, optional
        Receives one label for each row, in input order, with the row's id if the input had an id column.
    distances : array-like of shape (n_samples, n_features), store or path, optional
        The input of the fit. `labels` then also gets the column `distance`, from each row to the center of its label.
        An outlier has the distance to its nearest center, and a skipped row has none.
    overwrite : bool, default False
        Whether to replace existing files.
    storage_options : dict, optional
        fsspec options for the paths that are object storage URLs.
    **options
        With `distances`: the options for reading it and for the job, as for `partition_rows`.

    Returns
    -------
    dict
        For "centers" and "labels", if written, their `path` and number of `rows`, and for labels `has_ids`.
    """
    if centers is None and labels is None:
        raise InputError("No output was given. Pass centers (--centers FILE), labels (--labels FILE) or both.")
    if distances is None and options:
        raise InputError(f"{min(options)} applies only with distances (--distances). Leave it out.")
    if distances is not None and labels is None:
        raise InputError("distances are written next to the labels. Also pass labels (--labels FILE).")
    centers_file = _resolve_output(centers, CENTER_SUFFIXES, "centers", storage_options)
    labels_file = _resolve_output(labels, LABEL_SUFFIXES, "labels", storage_options)
    if centers_file is not None and labels_file is not None and contains_location(labels_file, centers_file):
        raise InputError(f"centers and labels must be different files, but both are in {labels_file}.")
    if isinstance(result, str | os.PathLike):
        result_name = os.fspath(result)
        directory = resolve_location(result, storage_options)
        check_no_overlap([centers_file, labels_file], [directory], storage_options)
        model, label_array = _read_result(directory)
    else:
        result_name = "The estimator"
        model = as_fitted_model(result)
        label_array = None if model is None else model.labels
        check_no_overlap([centers_file, labels_file], [] if model is None else model.list_locations(), storage_options)
    if centers is not None and model is None:
        raise InputError(f"{result_name} has no centers. Pass a fitted estimator, or the --out directory of a fit.")
    if labels is not None and label_array is None:
        raise InputError(f"{result_name} has no labels. Fit with compute_labels=True, or export what `predict` wrote.")
    if distances is not None and model is None:
        raise InputError(f"{result_name} has no centers to measure distances to. Pass the --out directory of a fit.")
    if labels_file is not None:
        check_labels_replaceable(labels_file, overwrite)
    if centers_file is not None:
        check_file_replaceable(centers_file, overwrite)

    written_files: dict[str, Any] = {}
    with ExitStack() as stack:
        read_distances = None
        if distances is not None:  # the pass comes first, so that no file is written if it fails
            from lakm_scale.pipeline.outputs.fit_distances import compute_fit_distances
            from lakm_scale.pipeline.outputs.model_rows import build_output_request

            options["storage_options"] = storage_options
            request = build_output_request(
                model if isinstance(result, str | os.PathLike) else result, distances, True, options
            )
            check_no_overlap([centers_file, labels_file], request.inputs.locations, storage_options)
            read_distances = stack.enter_context(compute_fit_distances(request)).read
        if centers_file is not None and model is not None:
            export_centers(model.user_centers, model.classes, _get_column_names(model), centers_file, overwrite)
            written_files["centers"] = {"path": str(centers), "rows": len(model.classes)}
        if labels_file is not None and label_array is not None:
            export_labels(label_array, labels_file, overwrite, read_distances)
            has_ids = label_array.ids is not None
            written_files["labels"] = {"path": str(labels), "rows": len(label_array), "has_ids": has_ids}
    return written_files


def _resolve_output(
    path: LocationLike | None, suffixes: tuple[str, ...], name: str, storage_options: dict[str, Any] | None
) -> Location | None:
    if path is None:
        return None
    location = resolve_location(path, storage_options)
    get_export_suffix(location, suffixes, name)  # raises for an unsupported suffix
    return location


def _read_result(directory: Location) -> tuple[FittedModel | None, LabelArray | None]:
    """Read a saved model, or a label array, which has no model."""
    if (directory / ZARR_METADATA_FILE).is_file() and not (directory / REPORT_FILE).exists():
        return None, open_label_array(directory)
    model = read_model(directory)
    return model, model.labels


def _get_column_names(model: FittedModel) -> list[str]:
    if model.feature_names is None:
        return [f"x{index}" for index in range(model.n_features)]
    return model.feature_names.tolist()

"""Write a test instance: a reference clustering, and predictions made by corrupting it."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from lakm_scale.experiments.corruption import check_corruption, corrupt
from lakm_scale.experiments.evaluation import evaluate
from lakm_scale.experiments.inputs import open_reusable_input
from lakm_scale.experiments.reference import reference_clustering
from lakm_scale.io.atomic_output import stage_output
from lakm_scale.pipeline import validation
from lakm_scale.pipeline.job_options import PathLike
from lakm_scale.pipeline.model_io import CENTERS_FILE, LABELS_DIRECTORY
from lakm_scale.store.chunked_array import write_json
from lakm_scale.store.labels import is_label_directory
from lakm_scale.store.path_overlap import check_no_overlap

PREDICTED_LABELS_DIRECTORY = "predicted.zarr"
SUMMARY_FILE = "corruption.json"


def write_instance(
    X: Any,
    path: PathLike,
    alpha: float,
    kind: str = "closest",
    *,
    n_clusters: int | None = None,
    centers: Any = None,
    random_state: Any = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Write the reference's `centers.npy` and `labels.zarr`, `predicted.zarr` and `corruption.json`.

    Parameters
    ----------
    X, n_clusters, centers, random_state, **options
        As for `reference_clustering`.
    path : path
        The output directory. It is created atomically.
    alpha, kind
        As for `corrupt`.
    overwrite : bool
        Whether to replace an earlier test instance at `path`.

    Returns
    -------
    dict
        The content of `corruption.json`: the parameters, the reference's cost and the scores of `evaluate`.
    """
    check_corruption(alpha, kind)
    check_no_overlap([path], [X, centers], options.get("storage_options"))
    rng = validation.make_rng(random_state)
    with (
        stage_output(path, "test instance", _is_instance, overwrite) as staging_directory,
        open_reusable_input(X, options) as (points, point_options),
    ):
        staging_directory.mkdir()
        reference_path = staging_directory / LABELS_DIRECTORY
        predicted_path = staging_directory / PREDICTED_LABELS_DIRECTORY
        reference = reference_clustering(
            points, n_clusters, centers=centers, random_state=rng, labels_out=reference_path, **point_options
        )
        np.save(staging_directory / CENTERS_FILE, reference.centers)
        corrupt(points, reference.centers, alpha, kind, random_state=rng, labels_out=predicted_path, **point_options)
        summary = {
            "kind": kind,
            "nominal_alpha": alpha,
            "clusters": len(reference.centers),
            "reference_cost": reference.cost,
            **evaluate(predicted_path, reference_path),
        }
        write_json(str(staging_directory / SUMMARY_FILE), summary)
    return summary


def _is_instance(directory: Path) -> bool:
    label_directories = (LABELS_DIRECTORY, PREDICTED_LABELS_DIRECTORY)
    return (
        directory.is_dir()
        and set(os.listdir(directory)) == {CENTERS_FILE, SUMMARY_FILE, *label_directories}
        and all(is_label_directory(directory / name) for name in label_directories)
    )

"""`lakm demo`: both jobs on scikit-learn's digits, each with noisy labels and each scored against its own truth."""

import tempfile
from typing import Any

import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits

from lakm_scale.conversion.api import convert
from lakm_scale.dataset.label_output import to_user_labels
from lakm_scale.pipeline.correction.api import correct_labels
from lakm_scale.pipeline.fitting.fit import fit_model
from lakm_scale.pipeline.parameters import KMeansParameters

_N_LABELS = 10  # digits, and as many clusters
_CORRUPTED_FRACTION = 0.3  # of the rows; enough to displace the means visibly
_REFERENCE_RESTARTS = 50  # enough for scikit-learn to find a near-optimal clustering
_SEED = 0


def run_demo() -> dict[str, Any]:
    """Return the scores "before" and "after" a fit, and under "correction" those of `correct_labels`.

    The fit's accuracy is its agreement with a reference k-means clustering. The correction's is against the digits.
    """
    points, digits = load_digits(return_X_y=True)
    points = points.astype(np.uint8)
    return {
        "rows": len(points),
        "corrupted": _CORRUPTED_FRACTION,
        **_run_clustering(points),
        "correction": _run_correction(points, digits),
    }


def _run_clustering(points: np.ndarray) -> dict[str, Any]:
    reference = KMeans(_N_LABELS, n_init=_REFERENCE_RESTARTS, random_state=_SEED).fit(points)
    predicted = _corrupt_labels(reference.labels_)
    with tempfile.TemporaryDirectory() as directory:
        store = convert(points, f"{directory}/digits.zarr", labels=predicted)
        baseline = fit_model(KMeansParameters(method="mean"), store)
        model = fit_model(KMeansParameters(random_state=_SEED), store)
        assert model.labels is not None
        clusters = np.asarray(to_user_labels(model.labels))
    return {
        "reference_cost": float(reference.inertia_),
        "before": {"cost": baseline.inertia, "accuracy": float(np.mean(predicted == reference.labels_))},
        "after": {"cost": model.inertia, "accuracy": float(np.mean(clusters == reference.labels_))},
    }


def _run_correction(points: np.ndarray, digits: np.ndarray) -> dict[str, Any]:
    given = _corrupt_labels(digits)
    corrected = correct_labels(points, given, random_state=_SEED).labels
    return {
        stage: {"wrong_labels": int(np.sum(labels != digits)), "accuracy": float(np.mean(labels == digits))}
        for stage, labels in {"before": given, "after": corrected}.items()
    }


def _corrupt_labels(labels: np.ndarray) -> np.ndarray:
    """Return a copy in which _CORRUPTED_FRACTION of the labels are replaced with another one at random."""
    rng = np.random.default_rng(_SEED)
    rows = rng.choice(len(labels), int(_CORRUPTED_FRACTION * len(labels)), replace=False)
    corrupted = labels.copy()
    corrupted[rows] = (labels[rows] + rng.integers(1, _N_LABELS, len(rows))) % _N_LABELS
    return corrupted

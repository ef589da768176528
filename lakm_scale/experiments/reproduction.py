"""The paper's experiments: sweep alpha and k, corrupt a reference clustering, and score every method on it."""

import time
from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property, lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.algorithms.common.assignment import AssignmentRequest, assign_dataset
from lakm_scale.dataset.label_output import to_user_labels
from lakm_scale.display.meter import Progress
from lakm_scale.display.progress import open_progress
from lakm_scale.errors import InputError
from lakm_scale.experiments import published_results, result_tables
from lakm_scale.experiments.corruption import MIN_CLUSTERS, check_corruption, corrupt
from lakm_scale.experiments.evaluation import evaluate
from lakm_scale.experiments.experiment_directory import load_or_compute_record, open_experiment_directory
from lakm_scale.experiments.inputs import ReusableInput, open_reusable_input
from lakm_scale.experiments.reference import Reference, reference_clustering
from lakm_scale.pipeline import validation
from lakm_scale.pipeline.fitting.fit import fit_model
from lakm_scale.pipeline.inputs import open_unlabeled_dataset
from lakm_scale.pipeline.job_options import PathLike, split_options
from lakm_scale.pipeline.parameters import KMeansParameters
from lakm_scale.store.path_overlap import check_no_overlap

SEEDING_METHOD = "k-means++"  # the paper's baseline: seeding alone, without predictions
DEFAULT_METHODS = (*published_results.METHODS, "auto")
DEFAULT_ALPHAS = (0.1, 0.2, 0.3, 0.4, 0.5)
DEFAULT_KS = (10, 20, 30, 40, 50)


class _Setting(NamedTuple):
    sweep: str  # the parameter that its table varies: "alpha" or "k"
    n_clusters: int
    alpha: float


class _Predictions(NamedTuple):
    labels: Any
    realized_alpha: float


class _RandomStream(IntEnum):
    """The last entry of a stage's seed. Stored records depend on these values."""

    REFERENCE = 0
    CORRUPTION = 1
    FIT = 2


def reproduce(
    X: Any = None,
    *,
    out: PathLike,
    methods: Sequence[str] = DEFAULT_METHODS,
    alphas: Sequence[float] = DEFAULT_ALPHAS,
    ks: Sequence[int] = DEFAULT_KS,
    n_clusters: int = 20,
    alpha: float = 0.2,
    kind: str = "closest",
    runs: int = 10,
    random_state: int = 0,
    progress: Any = True,
    **options: Any,
) -> dict[str, Any]:
    """Score `methods` at each of `alphas` with `n_clusters`, and at each of `ks` with `alpha`.

    Each fit is recorded in `out` when it ends, so repeating the call resumes an interrupted experiment.

    Parameters
    ----------
    X : array of shape (n_samples, n_features), path or store, optional
        The default is scikit-learn's digits, for which the table also shows the paper's results.
    out : path
        The directory for `table.md`, `table.csv` and, with matplotlib, `plot.png`.
    methods : sequence of str
        Methods of `LearningAugmentedKMeans`, or "k-means++" for seeding alone.
    alphas, n_clusters
        The sweep over the corrupted fraction.
    ks, alpha
        The sweep over the number of clusters.
    kind : str
        As for `corrupt`.
    runs : int
        Repetitions with different seeds.
    random_state : int
    progress : bool or callable
    **options
        As for `reference_clustering`.

    Returns
    -------
    dict
        The "rows" of the table, the number of "runs", and the paths "table", "csv" and "plot".
    """
    settings = [_Setting("alpha", n_clusters, float(value)) for value in alphas]
    settings += [_Setting("k", value, float(alpha)) for value in ks]
    _check_parameters(settings, methods, kind, runs, random_state)
    check_no_overlap([out], [X], options.get("storage_options"), may_replace=True)  # only its own files are replaced
    settings = list(dict.fromkeys(settings))
    methods = list(dict.fromkeys(methods))
    has_published_results = X is None and kind == "closest"
    with open_reusable_input(_load_digits() if X is None else X, options | {"progress": False}) as data:
        fingerprint = {"kind": kind, "random_state": random_state, "input": _compute_input_fingerprint(data)}
        with (
            open_experiment_directory(Path(out), fingerprint) as record_directory,
            open_progress(progress, unit="cases") as report_progress,
        ):
            cases = list(product(sorted({setting.n_clusters for setting in settings}), range(runs)))
            records: dict[tuple[_Setting, str], list[dict[str, float]]] = {
                key: [] for key in product(settings, methods)
            }
            for completed_count, (case_clusters, run) in enumerate(cases):
                report_progress(Progress("reproduce", completed_count, len(cases)))
                case = _Case(data, record_directory, case_clusters, run, kind, random_state)
                for (setting, method), run_records in records.items():
                    if setting.n_clusters == case_clusters:
                        run_records.append(case.get_record(setting.alpha, method))
            rows = [
                _build_row(setting, method, run_records, has_published_results)
                for (setting, method), run_records in records.items()
            ]
            return {"rows": rows, "runs": runs, **result_tables.write_results(Path(out), rows)}


def _build_row(
    setting: _Setting, method: str, run_records: list[dict[str, float]], has_published_results: bool
) -> result_tables.ResultRow:
    published_ratio = published_results.get_cost_ratio(setting.sweep, setting.n_clusters, setting.alpha, method)
    return {
        "sweep": setting.sweep,
        "k": setting.n_clusters,
        "alpha": setting.alpha,
        "method": method,
        **result_tables.summarize_runs(run_records),
        "paper": published_ratio if has_published_results else None,
    }


class _Case:
    """One reference clustering, and the fits on its corruptions. Nothing is computed unless a record is missing."""

    def __init__(
        self, data: ReusableInput, record_directory: Path, n_clusters: int, run: int, kind: str, seed: int
    ) -> None:
        self._points = data.points
        self._options = data.options
        self._record_directory = record_directory
        self._n_clusters = n_clusters
        self._run = run
        self._kind = kind
        self._seed = seed
        self._get_predictions = lru_cache(maxsize=1)(self._corrupt_reference)

    def get_record(self, alpha: float, method: str) -> dict[str, float]:
        """Return the stored scores of `method` at `alpha`, computing them if there are none."""
        path = self._get_record_path(f"alpha{alpha!r}-{method}")
        return load_or_compute_record(path, partial(self.score_method, alpha, method))

    def score_method(self, alpha: float, method: str) -> dict[str, float]:
        """Fit `method` and score it. The keys are stored in records and in table.csv."""
        predictions = self._get_predictions(alpha)
        start_time = time.perf_counter()
        clustering = self._fit_method(method, predictions.labels)
        seconds = time.perf_counter() - start_time
        scores = evaluate(clustering, self._reference)
        return {
            "cost": clustering.cost,
            "cost_ratio": clustering.cost / self._reference.cost,
            "nmi": scores["nmi"],
            "ari": scores["ari"],
            "seconds": seconds,
            "realised_alpha": predictions.realized_alpha,
        }

    def _fit_method(self, method: str, predicted_labels: Any) -> Reference:
        rng = self._make_rng(_RandomStream.FIT)
        if method == SEEDING_METHOD:
            return reference_clustering(
                self._points, self._n_clusters, converge=False, random_state=rng, **self._options
            )
        job, read_options = split_options(self._options)
        parameters = KMeansParameters(n_clusters=self._n_clusters, method=method, random_state=rng)
        model = fit_model(parameters, self._points, predicted_labels, job=job, read_options=read_options)
        assert model.labels is not None and model.inertia is not None
        return Reference(model.centers, to_user_labels(model.labels), model.inertia)

    @cached_property
    def _reference(self) -> Reference:
        def compute_centers() -> Any:
            rng = self._make_rng(_RandomStream.REFERENCE)
            reference = reference_clustering(self._points, self._n_clusters, random_state=rng, **self._options)
            return reference.centers.tolist()

        centers = load_or_compute_record(self._get_record_path("reference"), compute_centers)
        reference = reference_clustering(self._points, centers=centers, **self._options)
        if not reference.cost:
            raise InputError(
                f"X has at most k={self._n_clusters} distinct rows, so the reference cost is 0 and cost ratios are "
                "undefined. Lower n_clusters and ks."
            )
        return reference

    def _corrupt_reference(self, alpha: float) -> _Predictions:
        rng = self._make_rng(_RandomStream.CORRUPTION)
        labels = corrupt(self._points, self._reference.centers, alpha, self._kind, random_state=rng, **self._options)
        return _Predictions(labels, evaluate(labels, self._reference)["alpha"])

    def _get_record_path(self, suffix: str) -> Path:
        return self._record_directory / f"k{self._n_clusters}-run{self._run}-{suffix}.json"

    def _make_rng(self, stream: _RandomStream) -> np.random.Generator:
        return np.random.default_rng([self._seed, self._n_clusters, self._run, stream.value])


def _check_parameters(settings: list[_Setting], methods: Sequence[str], kind: str, runs: int, seed: int) -> None:
    if not settings or not methods or not validation.check_count("runs", runs):
        raise InputError("There is nothing to run: methods, runs, and one of alphas and ks must not be empty.")
    if not isinstance(seed, int) or seed < 0:
        raise InputError(f"random_state must be a non-negative integer, so that a run can be resumed, got {seed!r}.")
    for method in methods:
        validation.check_choice("methods", method, (SEEDING_METHOD, *KMeansParameters.get_method_names()))
    for setting in settings:
        check_corruption(setting.alpha, kind)
        if (validation.check_count("k", setting.n_clusters) or 0) < MIN_CLUSTERS:
            raise InputError(f"A wrong label requires at least {MIN_CLUSTERS} clusters, got k={setting.n_clusters}.")


def _load_digits() -> np.ndarray:
    from sklearn.datasets import load_digits

    return load_digits().data.astype(np.uint8)


def _compute_input_fingerprint(data: ReusableInput) -> list[Any]:
    """Identify the rows regardless of their location or format, by their shape and their cost at a fixed point."""
    job, read_options = split_options(data.options)
    with open_unlabeled_dataset(data.points, job=job, read_options=read_options) as (context, _, dataset):
        center = np.random.default_rng(0).random((1, dataset.n_features))
        cost = assign_dataset(context, dataset, center, AssignmentRequest()).totals.cost
        return [dataset.n_rows, dataset.n_features, f"{cost:.9e}"]  # rounded, since the summation order varies

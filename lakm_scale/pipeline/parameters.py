"""The parameters of each estimator as frozen data, without its `JobOptions`.

Field names and defaults are those of the estimators, which document them. Values are stored as the user passed them,
and `validate` checks them when a job starts.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np

from lakm_scale.algorithms import registry
from lakm_scale.algorithms.common.dataset_search import DEFAULT_TARGET_RECALL
from lakm_scale.algorithms.config import FitConfig
from lakm_scale.algorithms.method import KCENTER, KMEANS, KMEDIAN, THRESHOLDED_KMEANS, Method
from lakm_scale.errors import InputError
from lakm_scale.limits import MAX_CLUSTERS
from lakm_scale.pipeline import validation

DEFAULT_N_CLUSTERS = 8  # as in scikit-learn's KMeans
DEFAULT_TOL = 3e-3  # a fraction of the cost
DEFAULT_OUTLIER_FRACTION = 0.01
DEFAULT_METRIC = "euclidean"
_MIN_EPS = 1e-3  # sample sizes and candidate counts grow as eps shrinks
_MIN_TARGET_RECALL = 0.1  # the nearest cell alone gives more
_MAX_RADIUS = 1e150  # the square of twice the radius must be finite in float64
_ROUNDING_GUARD = 1 - 2.0**-50  # keeps ceil(0.07 * 100) from rounding up to 8


@dataclass(frozen=True, kw_only=True)
class Parameters(ABC):
    """What the parameters of all estimators have in common."""

    ESTIMATOR_NAME: ClassVar[str]  # the public class, whose name saved models store
    FAMILY: ClassVar[str]  # the key of its methods and metrics in `algorithms.registry`
    USES_PREDICTIONS: ClassVar[bool]

    standardize: bool | str = "auto"
    random_state: Any = None

    @property
    def writes_labels(self) -> bool:
        """Whether a fit labels every row."""
        return True

    def get_target_recall(self) -> float | None:
        """Return the validated fraction of the labels that must be exact, or None if the search is exact."""
        return None

    @abstractmethod
    def get_method(self) -> Method:
        """Return the registered algorithm that these parameters select."""

    @abstractmethod
    def get_config_fields(self) -> dict[str, Any]:
        """Return the validated fields of `FitConfig` that do not depend on the input."""

    def validate(self) -> None:
        """Raise `InputError` for any value that is invalid whatever the input."""
        self.get_config_fields()
        validation.check_choice("standardize", self.standardize, ("auto", True, False))
        validation.check_random_state(self.random_state)

    def build_config(self, n_clusters: int, metric_name: str, **input_dependent_fields: Any) -> FitConfig:
        """Return the configuration that the method receives."""
        objective = registry.get_objective(self.FAMILY, metric_name)
        return FitConfig(
            n_clusters,
            metric=objective.metric,
            is_spherical=objective.is_spherical,
            budget=self.get_method().budget,
            **self.get_config_fields(),
            **input_dependent_fields,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the keyword arguments of the estimator. Unlike `dataclasses.asdict`, this copies no value."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def to_json(self) -> dict[str, Any]:
        """Return the values that a saved model stores, under the estimator's public parameter names.

        `init` is omitted: it belongs to one run, and its URL may contain credentials.
        """
        return {name: _to_json_value(value) for name, value in self.to_dict().items() if name != "init"}


@dataclass(frozen=True, kw_only=True)
class AugmentedParameters(Parameters):
    """The parameters of the learning-augmented estimators."""

    USES_PREDICTIONS = True

    n_clusters: int | None = None
    method: str = "auto"
    alpha: Any = "auto"
    refine: bool | str = "auto"
    metric: str = "auto"
    init: Any = None
    tol: float = DEFAULT_TOL
    eps: float | None = None
    n_candidates: int | None = None
    sample_size: int | None = None
    compute_labels: bool = True
    unlabeled: Any = "auto"

    @classmethod
    def get_method_names(cls) -> tuple[str, ...]:
        """Return the valid values of `method`."""
        return registry.get_method_names(cls.FAMILY)

    @property
    def writes_labels(self) -> bool:
        return bool(self.compute_labels)

    @property
    def should_refine(self) -> bool:
        """`refine`, with "auto" resolved."""
        return self.get_method().refines_by_default if self.refine == "auto" else bool(self.refine)

    def get_method(self) -> Method:
        validation.check_choice("method", self.method, self.get_method_names())
        return registry.get_method(self.FAMILY, self.method)

    def get_config_fields(self) -> dict[str, Any]:
        validation.check_choice("refine", self.refine, ("auto", True, False))
        return {
            "refine": self.should_refine,
            "tol": validation.check_number("tol", self.tol, 0, 1),
            "alpha_grid": validation.check_alpha_grid(self.alpha),
            "eps": None if self.eps is None else validation.check_number("eps", self.eps, _MIN_EPS, 1),
            "n_candidates": validation.check_count("n_candidates", self.n_candidates),
            "sample_size": validation.check_count("sample_size", self.sample_size),
        }

    def validate(self) -> None:
        self.get_method()
        validation.check_choice("metric", self.metric, ("auto", *registry.get_metric_names(self.FAMILY)))
        validation.check_choice("compute_labels", self.compute_labels, (True, False))
        validation.check_count("n_clusters", self.n_clusters)
        super().validate()


@dataclass(frozen=True, kw_only=True)
class KMeansParameters(AugmentedParameters):
    """The parameters of `LearningAugmentedKMeans`."""

    ESTIMATOR_NAME = "LearningAugmentedKMeans"
    FAMILY = KMEANS

    assignment: str = "exact"
    target_recall: float = DEFAULT_TARGET_RECALL
    target_cluster_size: int | None = None
    max_cluster_size: int | None = None
    max_changed_fraction: float | None = None

    def get_target_recall(self) -> float | None:
        validation.check_choice("assignment", self.assignment, ("exact", "approximate"))
        target_recall = validation.check_number("target_recall", self.target_recall, _MIN_TARGET_RECALL, 1)
        return target_recall if self.assignment == "approximate" else None

    def get_config_fields(self) -> dict[str, Any]:
        return super().get_config_fields() | {"target_recall": self.get_target_recall()} | self._get_size_fields()

    def _get_size_fields(self) -> dict[str, Any]:
        target_size = validation.check_count("target_cluster_size", self.target_cluster_size)
        max_size = validation.check_count("max_cluster_size", self.max_cluster_size)
        fraction = self.max_changed_fraction
        if fraction is not None:
            fraction = validation.check_number("max_changed_fraction", fraction, 0, 1)
        if target_size is not None and self.n_clusters is not None:
            raise InputError("n_clusters and target_cluster_size both set the number of clusters. Omit one of them.")
        if target_size is not None and max_size is not None and max_size < target_size:
            raise InputError(f"max_cluster_size must be at least target_cluster_size={target_size}, got {max_size}.")
        if not self.compute_labels and (max_size is not None or fraction is not None):
            raise InputError("max_cluster_size and max_changed_fraction limit the labels, so need compute_labels=True.")
        return {"target_cluster_size": target_size, "max_cluster_size": max_size, "max_changed_fraction": fraction}


@dataclass(frozen=True, kw_only=True)
class KMedianParameters(AugmentedParameters):
    """The parameters of `LearningAugmentedKMedian`."""

    ESTIMATOR_NAME = "LearningAugmentedKMedian"
    FAMILY = KMEDIAN


@dataclass(frozen=True, kw_only=True)
class OutlierParameters(Parameters):
    """The parameters of the estimators that exclude outliers."""

    USES_PREDICTIONS = False

    n_clusters: int = DEFAULT_N_CLUSTERS
    n_outliers: int | float = DEFAULT_OUTLIER_FRACTION
    extra_centers: int | float = 0

    def get_method(self) -> Method:
        return registry.get_method(self.FAMILY)

    def get_outlier_limit(self) -> int | float:
        """Return the validated `n_outliers`: a row count, or as a float a fraction of the rows."""
        return validation.check_count_or_fraction("n_outliers", self.n_outliers, "the rows, below 1", 1)

    def count_centers(self) -> int:
        """Return the validated sum of `n_clusters` and `extra_centers`."""
        n_clusters = validation.check_count("n_clusters", self.n_clusters) or DEFAULT_N_CLUSTERS
        extra = validation.check_count_or_fraction("extra_centers", self.extra_centers, "n_clusters", MAX_CLUSTERS)
        extra_count = extra if isinstance(extra, int) else math.ceil(extra * n_clusters * _ROUNDING_GUARD)
        center_count = n_clusters + extra_count
        if center_count > MAX_CLUSTERS:
            raise InputError(f"n_clusters and extra_centers add up to {center_count:,}; the limit is {MAX_CLUSTERS:,}.")
        return center_count

    def validate(self) -> None:
        super().validate()
        self.count_centers()


@dataclass(frozen=True, kw_only=True)
class ThresholdedKMeansParameters(OutlierParameters):
    """The parameters of `ThresholdedKMeans`."""

    ESTIMATOR_NAME = "ThresholdedKMeans"
    FAMILY = THRESHOLDED_KMEANS

    tol: float = DEFAULT_TOL

    def get_config_fields(self) -> dict[str, Any]:
        return {"tol": validation.check_number("tol", self.tol, 0, 1), "n_outliers": self.get_outlier_limit()}


@dataclass(frozen=True, kw_only=True)
class KCenterParameters(OutlierParameters):
    """The parameters of `KCenter`."""

    ESTIMATOR_NAME = "KCenter"
    FAMILY = KCENTER

    radius: float | None = None

    def get_config_fields(self) -> dict[str, Any]:
        radius = None if self.radius is None else validation.check_number("radius", self.radius, 0, _MAX_RADIUS)
        return {"radius": radius, "n_outliers": self.get_outlier_limit()}


PARAMETER_CLASSES: dict[str, type[Parameters]] = {
    parameter_class.ESTIMATOR_NAME: parameter_class
    for parameter_class in (KMeansParameters, KMedianParameters, ThresholdedKMeansParameters, KCenterParameters)
}


def _to_json_value(value: Any) -> Any:
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None
    return np.asarray(value).tolist() if isinstance(value, np.ndarray | np.generic | tuple | list) else value

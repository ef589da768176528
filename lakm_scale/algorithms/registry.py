"""The methods and objectives of every estimator, by name.

To add a method, write a module that defines a `Method`, and list it in `_BUILTIN_METHODS`.
"""

from lakm_scale.algorithms.kmeans import (
    auto,
    det,
    ergun,
    fast_estimation,
    fast_filtering,
    fast_sampling,
    guaranteed_filtering,
    mean,
)
from lakm_scale.algorithms.kmeans import objectives as kmeans_objectives
from lakm_scale.algorithms.kmedian import auto as kmedian_auto
from lakm_scale.algorithms.kmedian import ergun as kmedian_ergun
from lakm_scale.algorithms.kmedian import fast_sampling as kmedian_fast_sampling
from lakm_scale.algorithms.kmedian import nguyen
from lakm_scale.algorithms.kmedian import objectives as kmedian_objectives
from lakm_scale.algorithms.method import DEFAULT_METHOD_NAME, Method, Objective
from lakm_scale.algorithms.outliers import kcenter, thresholded_kmeans
from lakm_scale.errors import InputError

# The default of each family comes first.
_BUILTIN_METHODS = (
    auto.METHOD,
    fast_filtering.METHOD,
    guaranteed_filtering.METHOD,
    fast_sampling.METHOD,
    fast_estimation.METHOD,
    det.METHOD,
    ergun.METHOD,
    mean.METHOD,
    kmedian_auto.METHOD,
    kmedian_fast_sampling.METHOD,
    nguyen.METHOD,
    kmedian_ergun.METHOD,
    thresholded_kmeans.METHOD,
    kcenter.METHOD,
)
_BUILTIN_OBJECTIVES = (
    kmeans_objectives.EUCLIDEAN_OBJECTIVE,
    kmeans_objectives.COSINE_OBJECTIVE,
    kmedian_objectives.EUCLIDEAN_OBJECTIVE,
    kmedian_objectives.MANHATTAN_OBJECTIVE,
    thresholded_kmeans.OBJECTIVE,
    kcenter.OBJECTIVE,
)

_methods: dict[tuple[str, str], Method] = {}
_objectives: dict[tuple[str, str], Objective] = {}


def register_method(method: Method) -> None:
    """Offer `method` as a value of its family's parameter `method`. Raises `ValueError` if the name is taken."""
    _add_entry(_methods, method.family, method.name, method)


def register_objective(objective: Objective) -> None:
    """Offer `objective` as a value of its family's parameter `metric`. Raises `ValueError` if the name is taken."""
    _add_entry(_objectives, objective.family, objective.metric_name, objective)


def get_method(family: str, name: str = DEFAULT_METHOD_NAME) -> Method:
    """Return a registered method. Raises `InputError` if `family` has none of that `name`."""
    return _get_entry(_methods, family, name, "method")


def get_objective(family: str, metric_name: str = "euclidean") -> Objective:
    """Return a registered objective. Raises `InputError` if `family` has none for `metric_name`."""
    return _get_entry(_objectives, family, metric_name, "metric")


def get_method_names(family: str) -> tuple[str, ...]:
    """Return the method names of `family` in order of registration."""
    return _get_names(_methods, family)


def get_metric_names(family: str) -> tuple[str, ...]:
    """Return the metric names of `family` in order of registration."""
    return _get_names(_objectives, family)


def _add_entry[T](table: dict[tuple[str, str], T], family: str, name: str, entry: T) -> None:
    if (family, name) in table:
        raise ValueError(f"{name!r} is already registered for family={family!r}.")
    table[family, name] = entry


def _get_entry[T](table: dict[tuple[str, str], T], family: str, name: str, parameter: str) -> T:
    names = _get_names(table, family)
    if not isinstance(name, str) or name not in names:
        raise InputError(f"{parameter} must be one of {', '.join(map(repr, names))}, got {name!r}.")
    return table[family, name]


def _get_names[T](table: dict[tuple[str, str], T], family: str) -> tuple[str, ...]:
    return tuple(name for entry_family, name in table if entry_family == family)


def _register_builtins() -> None:
    for method in _BUILTIN_METHODS:
        register_method(method)
    for objective in _BUILTIN_OBJECTIVES:
        register_objective(objective)


_register_builtins()

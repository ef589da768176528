"""Validate parameter values. Each error names the parameter, the allowed values and the received value."""

from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from lakm_scale.errors import InputError

_SEED_BYTES = 16  # the size of the entropy pool of NumPy's SeedSequence


def check_choice(name: str, value: Any, allowed: Collection[Any]) -> None:
    """Require a string or boolean in `allowed`."""
    if not isinstance(value, str | bool | np.bool_) or value not in allowed:
        raise InputError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}.")


def check_count(name: str, value: Any) -> int | None:
    """Require a positive integer or None, and return it as a Python value."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a positive integer or None, got {value!r}.")
    return int(value)


def check_number(name: str, value: Any, low: float, high: float) -> float:
    """Require a number in the closed interval from `low` to `high`, and return it as a float."""
    if not isinstance(value, Real) or not low <= float(value) <= high:
        raise InputError(f"{name} must be a number from {low:g} to {high:g}, got {value!r}.")
    return float(value)


def check_count_or_fraction(name: str, value: Any, total_name: str, fraction_limit: float) -> int | float:
    """Require a non-negative integer, or a float in [0, `fraction_limit`) that is a fraction of `total_name`."""
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    if isinstance(value, Real) and not isinstance(value, Integral) and 0 <= float(value) < fraction_limit:
        return float(str(value)) if isinstance(value, np.floating) else float(value)  # float32(0.01) means 0.01
    raise InputError(f"{name} must be a count (an integer from 0) or a fraction of {total_name}, got {value!r}.")


def check_alpha_grid(alpha: Any) -> np.ndarray | None:
    """Return the candidate values of `alpha` as an ascending float64 array, or None for "auto"."""
    if isinstance(alpha, str) and alpha == "auto":
        return None
    values = np.atleast_1d(alpha)
    is_numeric_vector = values.dtype.kind in "fiu" and values.ndim == 1 and values.size > 0
    if not is_numeric_vector or not ((values >= 0) & (values < 1)).all():
        raise InputError(f"alpha must be 'auto', or one or more numbers in [0, 1), got {alpha!r}.")
    return np.unique(values.astype(np.float64))


def check_random_state(random_state: Any) -> None:
    """Require None, a non-negative integer or a NumPy generator. The state of a generator is not advanced."""
    is_seed = isinstance(random_state, Integral) and int(random_state) >= 0
    if not (is_seed or isinstance(random_state, np.random.RandomState | np.random.Generator | None)):
        raise InputError(f"random_state must be None, an integer from 0 or a NumPy generator, got {random_state!r}.")


def check_seed(random_state: Any) -> int | None:
    """Validate `random_state` and return it as a seed. A generator is advanced to draw one."""
    check_random_state(random_state)
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(_SEED_BYTES))
    return None if random_state is None else int(random_state)


def make_rng(random_state: Any) -> np.random.Generator:
    """Return a new generator that is seeded from `random_state`."""
    return np.random.default_rng(check_seed(random_state))


def check_feature_names(input_name: str, names: Sequence[str] | None, fitted_names: np.ndarray | None) -> None:
    """Require the same names in the same order, unless the two have no name in common and are matched by position."""
    if names is None or fitted_names is None:
        return
    if list(names) != list(fitted_names) and set(names) & set(fitted_names):
        index = next(index for index, name in enumerate(names) if name != fitted_names[index])
        raise InputError(
            f"{input_name}: feature {index} is {names[index]!r}, but the model was fitted with "
            f"{str(fitted_names[index])!r} at that index. Select the same columns, in the same order, with columns "
            "(--columns)."
        )

"""The values of alpha, the error rate of the predictions, that a method tries."""

import numpy as np

from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.errors import InputError

DEFAULT_ALPHA_GRID = np.linspace(0.01, 0.5, 15)  # that of the paper's experiments


def resolve_alpha_grid(problem: FitProblem, method_name: str, trim_factor: float = 1) -> np.ndarray:
    """Return the ascending (n_alphas,) grid of a method that trims the fraction `trim_factor * alpha` of a cluster.

    A value that would trim everything is omitted from the default grid, and raises `InputError` in the user's.
    """
    alphas = problem.config.alpha_grid
    if alphas is None:
        return DEFAULT_ALPHA_GRID[trim_factor * DEFAULT_ALPHA_GRID < 1]
    if trim_factor * alphas[-1] >= 1:
        raise InputError(
            f"method={method_name!r} trims {trim_factor:g} * alpha of each cluster, so alpha must be in "
            f"[0, {1 / trim_factor:.4g}), got {alphas[-1]:g}. Lower alpha or eps, or use method='auto'."
        )
    return alphas

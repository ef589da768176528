"""`Preprocessing`: the imputation and standardization that a scan applies to each block."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lakm_scale.kernels.jit.compiler import as_kernel_input
from lakm_scale.kernels.rows.nonfinite import find_nonfinite_rows
from lakm_scale.kernels.statistics.moments import impute_and_scale


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """The map `(row - offsets) * factors` from the units of the input to the space in which distances are measured.

    Attributes
    ----------
    means : float64 ndarray of shape (n_features,)
        The weighted mean of each feature's finite values, which replaces NaN and infinity if the job imputes.
    factors : float64 ndarray of shape (n_features,)
        The inverse standard deviation if `standardizes`, and 1 otherwise or for a constant feature. It is 0 for a
        feature that had no finite value, which therefore never contributes to a distance.
    standardizes : bool
    is_placeholder : bool
        Whether this is the identity that stands in for the statistics in a plan, which reads no row.
    """

    means: np.ndarray
    factors: np.ndarray
    standardizes: bool
    is_placeholder: bool = False

    @classmethod
    def make_placeholder(cls, n_features: int, standardizes: bool) -> Preprocessing:
        return cls(np.zeros(n_features), np.ones(n_features), standardizes, is_placeholder=True)

    @property
    def offsets(self) -> np.ndarray:
        return self.means if self.standardizes else np.zeros_like(self.means)

    @property
    def changes_finite_rows(self) -> bool:
        return self.standardizes or not self.factors.all()

    def transform_rows(self, points: np.ndarray) -> np.ndarray:
        """Impute and scale the C-contiguous (n_rows, n_features) `points`. They are not copied unless they change."""
        dtype = get_preprocessed_dtype(points.dtype)
        if dtype == points.dtype and not self.changes_finite_rows and not len(find_nonfinite_rows(points)):
            return points
        transformed = np.empty(points.shape, dtype)
        vectors = map(as_kernel_input, (self.means, self.offsets, self.factors))
        impute_and_scale(as_kernel_input(points), *vectors, float(np.finfo(dtype).max), transformed)
        return transformed

    def transform_centers(self, centers: np.ndarray) -> np.ndarray:
        """Scale (n_centers, n_features) `centers` in the units of the input, in float64. NaN stays NaN."""
        return (centers - self.offsets) * self.factors

    def restore_units(self, points: np.ndarray) -> np.ndarray:
        """Return the (n_rows, n_features) scaled rows or centers `points` in the units of the input, as float64."""
        return points / np.where(self.factors > 0, self.factors, np.inf) + self.offsets

    def to_json(self) -> dict[str, Any]:
        """Return the stored form. Its keys are part of the model format."""
        return {"means": self.means.tolist(), "factors": self.factors.tolist(), "standardize": self.standardizes}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Preprocessing:
        means = np.array(document["means"], np.float64)
        return cls(means, np.array(document["factors"], np.float64), bool(document["standardize"]))


def get_preprocessed_dtype(dtype: np.dtype) -> np.dtype:
    """Return float32, or float64 if float32 cannot represent every value of `dtype`."""
    return np.promote_types(dtype, np.float32)

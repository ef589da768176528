"""The notes of a report on the features of the input."""

from collections.abc import Sequence

import numpy as np

from lakm_scale.dataset.preprocessing import Preprocessing
from lakm_scale.dataset.sampling import StratifiedSample

_DOMINANT_VARIANCE_FRACTION = 0.95
# A prefix of the sample suffices to see one feature dominate, and its cost does not grow with the input.
_MAX_VARIANCE_VALUES = 2**16
_MIN_VARIANCE_ROWS = 64


def build_feature_notes(
    sample: StratifiedSample | None, preprocessing: Preprocessing | None, feature_names: Sequence[str] | None
) -> list[str]:
    """Return notes on features without a finite value, on standardization, and on a dominant feature."""

    def describe_feature(index: int) -> str:
        return f"feature {index if feature_names is None else repr(feature_names[index])}"

    notes = []
    if preprocessing is not None and len(empty_features := np.flatnonzero(preprocessing.factors == 0)):
        others = f" and {len(empty_features) - 1:,} more" if len(empty_features) > 1 else ""
        notes.append(f"Ignored for having no finite value: {describe_feature(empty_features[0])}{others}.")
    if preprocessing is not None and preprocessing.standardizes:
        return [*notes, "The features were standardized: costs and distances are in standard deviations."]
    if sample is None:
        return notes
    variances = _estimate_variances(sample)
    if np.count_nonzero(variances) > 1 and variances.max() >= _DOMINANT_VARIANCE_FRACTION * variances.sum():
        notes.append(
            f"In the sample, {describe_feature(int(variances.argmax()))} holds {variances.max() / variances.sum():.1%} "
            "of the variance, so the others barely affect the clusters. If the features have different units, pass "
            "standardize=True (--standardize)."
        )
    return notes


def _estimate_variances(sample: StratifiedSample) -> np.ndarray:
    sample = sample.take_prefix(max(_MAX_VARIANCE_VALUES // sample.points.shape[1], _MIN_VARIANCE_ROWS))
    weights = sample.sampling_weights / sample.sampling_weights.sum()
    deviations = np.subtract(sample.points, sample.points[0], dtype=np.float64)  # exactly 0 for a constant feature
    deviations -= np.einsum("i,ij->j", weights, deviations)
    return np.einsum("i,ij,ij->j", weights, deviations, deviations)

"""Find rows that contain NaN or infinity, by an exact test for an IEEE 754 exponent with all bits set.

The values are scanned as one flat array of unsigned integers; rows are identified only if the scan finds one.
"""

import numpy as np

from lakm_scale.kernels.jit.compiler import as_kernel_input, kernel


def find_nonfinite_rows(points: np.ndarray) -> np.ndarray:
    """Return the int64 indices of the non-finite rows of the C-contiguous (n_samples, n_features) `points`."""
    if points.dtype.kind == "f":
        bits_dtype = np.dtype(f"u{points.itemsize}")
        exponent_mask = np.array(np.inf, points.dtype).view(bits_dtype)[()]
        if _has_nonfinite_bits(as_kernel_input(points.reshape(-1).view(bits_dtype)), exponent_mask):
            return np.flatnonzero(~np.isfinite(points).all(axis=1))
    return np.empty(0, np.int64)


@kernel
def _has_nonfinite_bits(bits: np.ndarray, exponent_mask: int) -> bool:
    found = False
    for i in range(len(bits)):
        found |= bits[i] & exponent_mask == exponent_mask
    return found

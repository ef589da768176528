"""Prefault memory-mapped pages without holding the GIL."""

import numpy as np

from lakm_scale.kernels.jit.compiler import kernel

_FAULT_AROUND_BYTES = 2**16  # Linux maps this much of a cached file on each page fault


@kernel
def prefault_pages(data: np.ndarray) -> int:
    """Read one byte of the flat uint8 `data` per page fault. Returning the sum prevents dead-code elimination."""
    total = 0
    for i in range(0, len(data), _FAULT_AROUND_BYTES):
        total += data[i]
    return total

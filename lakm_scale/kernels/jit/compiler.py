"""The one JIT policy: no GIL, no `prange`, and the disk cache of `code_cache`."""

from collections.abc import Callable
from ctypes import addressof, c_char
from math import prod
from typing import Any

import numba
import numpy as np

from lakm_scale.display.progress import show_notice
from lakm_scale.kernels.jit import numba_compat
from lakm_scale.kernels.jit.code_cache import FunctionCache, is_cacheable
from lakm_scale.kernels.jit.instruction_set import CACHE_LINE_BYTES


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` with strict floating point."""
    return _compile(function, fastmath=False)


def inlined_kernel(function: Callable[..., Any]) -> Any:
    """A `kernel` that is inlined into each caller, whatever its size."""
    dispatcher = kernel(function)
    numba_compat.force_inlining(dispatcher)
    return dispatcher


def reassociating_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` with reassociation, so that its sums vectorize. NaN and infinity keep their meaning."""
    return _compile(function, fastmath={"reassoc", "contract"})


def disable_refcounting(dispatcher: Any) -> Any:
    """Drop reference counting from a kernel that allocates nothing. In an inner loop it costs more than the work."""
    numba_compat.disable_refcounting(dispatcher)
    return dispatcher


def as_kernel_input(array: np.ndarray) -> np.ndarray:
    """A read-only view for a kernel, which then compiles once for memory maps and for writable arrays.

    numba has no float16, so such values are passed as their uint16 bits; `to_float64` reads them.
    """
    view = array.view(np.uint16) if array.dtype == np.float16 else array.view()
    view.setflags(write=False)
    return view


def as_kernel_weights(weights: np.ndarray | None) -> np.ndarray:
    """The (n_samples,) `weights` as a kernel input. An empty array stands for None."""
    return NO_WEIGHTS if weights is None else as_kernel_input(weights)


NO_WEIGHTS = as_kernel_input(np.empty(0))


def allocate_aligned(shape: tuple[int, ...], dtype: Any, fill: Callable[..., np.ndarray] = np.zeros) -> np.ndarray:
    """Allocate an array that starts on a cache line, with `fill`: `np.zeros` or `np.empty`.

    Loading a vector that straddles two cache lines costs twice as much, and storing one costs more.
    """
    n_bytes = prod(shape) * np.dtype(dtype).itemsize
    buffer = fill(n_bytes + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, -addressof(c_char.from_buffer(buffer.data)) % CACHE_LINE_BYTES)


def _compile(function: Callable[..., Any], fastmath: Any) -> Any:
    dispatcher = numba.njit(nogil=True, fastmath=fastmath, error_model="numpy")(function)
    numba_compat.disable_c_wrapper(dispatcher)
    if is_cacheable(function):
        numba_compat.attach_code_store(dispatcher, FunctionCache(function), _announce_compilation)
    return dispatcher


def _announce_compilation() -> None:
    show_notice("Compiling kernels on their first use. Later runs load them from a cache.")

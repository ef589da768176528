"""Every use of numba's private API. Where a numba release lacks a part of it, kernels still run, but more slowly."""

import pickle
from collections.abc import Callable
from typing import Any, Protocol

try:
    from numba.core.caching import NullCache
    from numba.core.compiler import CompileResult
    from numba.core.runtime import rtsys
    from numba.core.serialize import dumps

    _reduce_compiled = CompileResult._reduce
    _rebuild_compiled = CompileResult._rebuild
    _initialize_runtime = rtsys.initialize
    HAS_CACHE_API = True
except ImportError, AttributeError:
    NullCache = object
    HAS_CACHE_API = False

try:
    from numba.core.cpu import CPUTargetOptions
except ImportError:
    CPUTargetOptions = None


class CodeStore(Protocol):
    """Persistent storage for the compiled code of one function."""

    def load(self, key: str) -> bytes | None: ...

    def save(self, key: str, code: bytes) -> None: ...


def force_inlining(dispatcher: Any) -> None:
    """Inline a jitted function into each caller."""
    _set_target_option(dispatcher, "forceinline", True)


def disable_refcounting(dispatcher: Any) -> None:
    """Compile a jitted function that allocates nothing without reference counting."""
    _set_target_option(dispatcher, "_nrt", False)


def disable_c_wrapper(dispatcher: Any) -> None:
    """Do not compile the C entry point of a jitted function, which only first-class function values need."""
    _set_target_option(dispatcher, "no_cfunc_wrapper", True)


def _set_target_option(dispatcher: Any, name: str, value: bool) -> None:
    if hasattr(CPUTargetOptions, name) and hasattr(dispatcher, "targetoptions"):
        dispatcher.targetoptions[name] = value


def attach_code_store(dispatcher: Any, store: CodeStore, on_compile: Callable[[], None]) -> None:
    """Make a jitted function load its code from `store`, and call `on_compile` before compiling what is missing."""
    if HAS_CACHE_API and hasattr(dispatcher, "_cache"):
        dispatcher._cache = _CacheAdapter(store, on_compile)


class _CacheAdapter(NullCache):
    """numba's cache interface over a `CodeStore`."""

    def __init__(self, store: CodeStore, on_compile: Callable[[], None]) -> None:
        self._store = store
        self._on_compile = on_compile

    def load_overload(self, signature: Any, context: Any) -> Any:
        # numba's own cache refreshes the whole context here, which imports SciPy and takes half a second.
        _initialize_runtime(context)
        code = self._store.load(_make_key(signature, context.codegen()))
        if code is None:
            self._on_compile()
            return None
        return _rebuild_compiled(context, *pickle.loads(code))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not compiled.library.has_dynamic_globals:  # those are addresses in this process
            self._store.save(_make_key(signature, compiled.codegen), dumps(_reduce_compiled(compiled)))


def _make_key(signature: Any, codegen: Any) -> str:
    """The argument types, and the target's triple, CPU name and features."""
    return repr((signature, codegen.magic_tuple()))

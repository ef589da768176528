"""The disk cache of compiled kernels.

numba's own `cache=True` fails at import in a read-only install, goes stale when a callee in another file changes, runs
corrupt files, and can pair an index entry with the wrong code when two processes save at once. Here each entry is one
file that is named by a hash of its key and renamed into place, so there is no index and no lock. The file holds the
SHA-256 of the key and the code, then the code. An entry that is corrupt or unreadable costs a compilation.
"""

import hashlib
import os
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
import platformdirs

from lakm_scale import kernels

CACHE_DIRECTORY = Path(os.environ.get("LAKM_CACHE_DIR") or platformdirs.user_cache_dir("lakm_scale"))
_KERNEL_TREE = Path(kernels.__file__).parent
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _hash_kernel_tree() -> str:
    """Hash the path and the content of every module in the kernel package, at any depth, and the compiler versions."""
    versions = (sys.implementation.cache_tag, sys.abiflags, numba.__version__, llvmlite.__version__, np.__version__)
    digest = hashlib.sha256(repr(versions).encode())
    for path in sorted(_KERNEL_TREE.rglob("[!.]*.py")):  # editors keep lock files such as .#name.py
        digest.update(path.relative_to(_KERNEL_TREE).as_posix().encode())
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


_TREE_HASH = _hash_kernel_tree()


def is_cacheable(function: Callable[..., Any]) -> bool:
    """Whether the hash of the kernel tree covers all that the code of `function` depends on."""
    source = Path(function.__code__.co_filename)
    return function.__closure__ is None and source.is_relative_to(_KERNEL_TREE) and source.is_file()


class FunctionCache:
    """The entries of one function that `is_cacheable`. A key names its argument types and the target CPU."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._directory = CACHE_DIRECTORY / f"kernels-{_TREE_HASH}"
        self._name = f"{function.__module__}.{function.__name__}-{function.__code__.co_firstlineno}"

    def load(self, key: str) -> bytes | None:
        """The code that was saved under `key`, or None if it is absent or corrupt."""
        path = self._get_path(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        code = content[_CHECKSUM_BYTES:]
        return code if content[:_CHECKSUM_BYTES] == _compute_checksum(path, code) else None

    def save(self, key: str, code: bytes) -> None:
        """Replace the entry of `key`, if the cache directory is writable."""
        path = self._get_path(key)
        temporary_path = path.with_name(f"{uuid.uuid4().hex}.tmp")
        with suppress(OSError):
            if _hash_kernel_tree() != _TREE_HASH:  # `code` may come from a module that was edited, then imported
                return
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                temporary_path.write_bytes(_compute_checksum(path, code) + code)
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)

    def _get_path(self, key: str) -> Path:
        return self._directory / f"{self._name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.nbc"


def _compute_checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode() + code).digest()

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lakm_scale
from lakm_scale.kernels.assignment import reranking
from lakm_scale.kernels.jit import code_cache, compiler, intrinsics

PACKAGE = Path(lakm_scale.__file__).parent
PROGRAM = """
import numpy as np
from lakm_scale.kernels.distances import row_distances as distances
costs = distances.compute_assigned_costs(np.array([[3, 4]], np.dtype("{dtype}")), np.zeros((1, 2)), np.zeros(1, "i4"))
print(costs[0], sum(distances._compute_float_costs.stats.cache_hits.values()))
"""


def start_program(cache_directory, dtype):
    command = [sys.executable, "-c", PROGRAM.format(dtype=dtype)]
    environment = {"LAKM_CACHE_DIR": str(cache_directory)}
    return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)


def test_concurrent_processes_fill_an_empty_cache(tmp_path):
    for hits in (0, 1):
        processes = [start_program(tmp_path, dtype) for dtype in ("u1", "f2", "f4", "f8")]
        assert [process.communicate()[0].split() for process in processes] == [["25.0", str(hits)]] * 4


def test_cached_kernels_load_without_the_compiler(tmp_path):
    fit = (
        "import sys; from lakm_scale.cli import main; main(sys.argv[1:], standalone_mode=False);"
        "print('numba.np.arraymath' in sys.modules)"
    )
    files = [tmp_path / name for name in ("points.npy", "labels.npy")]
    np.save(files[0], np.random.default_rng(0).normal(size=(300, 5)))
    np.save(files[1], np.arange(300) % 3)
    arguments = ["fit", files[0], "--labels", files[1], "--seed", "0", "--out", tmp_path / "model", "--overwrite"]
    printed = [subprocess.check_output([sys.executable, "-c", fit, *arguments], text=True) for _ in range(2)]
    assert printed[1].splitlines()[-1] == "False"


def test_kernels_run_with_an_unwritable_cache(tmp_path):
    (tmp_path / "file").touch()
    assert start_program(tmp_path / "file" / "cache", "f4").communicate()[0].split() == ["25.0", "0"]


CORRUPTIONS = {
    "empty": lambda content, other: b"",
    "truncated in the checksum": lambda content, other: content[:10],
    "truncated in the code": lambda content, other: content[:-1],
    "extended": lambda content, other: content + b"\0",
    "zeroed": lambda content, other: bytes(len(content)),
    "bit flipped in the checksum": lambda content, other: flip_bit(content, 0),
    "bit flipped in the machine code": lambda content, other: flip_bit(content, content.index(b"\x7fELF") + 100),
    "entry of another signature": lambda content, other: other,
}


def flip_bit(content, offset):
    return content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]


def call_new_dispatcher(value):
    """Call a small kernel as a new process would. Returns the result and the number of cache hits."""
    dispatcher = compiler.kernel(reranking.get_float32_error_bound.py_func)
    return dispatcher(value), dispatcher.stats.cache_hits.total()


@pytest.mark.skipif(sys.platform != "linux", reason="finds the machine code by its ELF header")
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_entry_is_recompiled_and_replaced(tmp_path, monkeypatch, corruption):
    monkeypatch.setattr(code_cache, "CACHE_DIRECTORY", tmp_path)
    expected = 16 * 2.0**-23
    assert call_new_dispatcher(4) == (expected, 0)
    [entry] = tmp_path.glob("*/*")
    call_new_dispatcher(4.0)
    [other_entry] = set(tmp_path.glob("*/*")) - {entry}
    entry.write_bytes(CORRUPTIONS[corruption](entry.read_bytes(), other_entry.read_bytes()))
    assert call_new_dispatcher(4) == (expected, 0)
    assert call_new_dispatcher(4) == (expected, 1)
    assert set(tmp_path.glob("*/*")) == {entry, other_entry}


def test_function_outside_the_kernel_tree_is_not_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(code_cache, "CACHE_DIRECTORY", tmp_path)
    count_zeros = compiler.kernel(lambda bits: (intrinsics.leading_zeros(bits), intrinsics.trailing_zeros(bits)))
    assert [count_zeros(bits) for bits in (0, 1, 40, -1)] == [(64, 64), (63, 0), (58, 3), (0, 0)]
    assert list(tmp_path.iterdir()) == []


CALLER = """
from lakm_scale.kernels.jit.compiler import kernel
from ..deep.er.callee import get_value
@kernel
def compute():
    return {factor} * get_value()
"""
CALLEE = """
from lakm_scale.kernels.jit.compiler import kernel
@kernel
def get_value():
    return {value}
"""
CALL_BOTH = """
from lakm_scale.kernels.first.caller import compute as first
from lakm_scale.kernels.second.caller import compute as second
print(first(), second(), first.stats.cache_hits.total(), second.stats.cache_hits.total())
"""


def test_editing_a_callee_in_a_subdirectory_recompiles_callers_of_the_same_stem(tmp_path):
    tree = shutil.copytree(PACKAGE, tmp_path / "lakm_scale", ignore=shutil.ignore_patterns("__pycache__")) / "kernels"
    callee = tree / "deep" / "er" / "callee.py"
    for path, source in [
        (tree / "first" / "caller.py", CALLER.format(factor=2)),
        (tree / "second" / "caller.py", CALLER.format(factor=3)),
        (callee, CALLEE.format(value=1)),
    ]:
        path.parent.mkdir(parents=True)
        path.write_text(source)

    def run_program(program):
        environment = os.environ | {"LAKM_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True)

    assert run_program(CALL_BOTH) == "2 3 0 0\n"
    assert run_program(CALL_BOTH) == "2 3 1 1\n"
    callee.write_text(CALLEE.format(value=10))
    assert run_program(CALL_BOTH) == "20 30 0 0\n"


def test_nothing_is_saved_after_the_kernel_tree_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(code_cache, "CACHE_DIRECTORY", tmp_path)
    monkeypatch.setattr(code_cache, "_TREE_HASH", "hash at import")
    call_new_dispatcher(4)
    assert list(tmp_path.iterdir()) == []


WITHOUT_PRIVATE_API = """
import builtins
import numpy as np

def import_public_api(name, globals=None, *arguments, original=builtins.__import__, **options):
    importer = (globals or {}).get("__name__", "")
    if importer.startswith("lakm_scale") and name.startswith("numba.") and name != "numba.extending":
        raise ImportError(name)
    return original(name, globals, *arguments, **options)

builtins.__import__ = import_public_api
from lakm_scale.kernels.assignment import dense_index
from lakm_scale.kernels.assignment.index_selection import make_index
points = np.array([[0, 1], [9, 9], [5, 5]], np.float32)
print(*make_index(np.array([[0, 0], [10, 10]]), points.dtype).search(points).labels)
print("_nrt" in dense_index._assign_tiles.targetoptions)
"""


@pytest.mark.slow
def test_search_works_without_the_private_api_of_numba(tmp_path):
    environment = os.environ | {"LAKM_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_PRIVATE_API], env=environment, text=True)
    assert output == "0 1 0\nFalse\n"
    assert list(tmp_path.iterdir()) == []


def test_only_the_compatibility_module_imports_the_private_api_of_numba():
    public_names = {"numba", "numba.types", "numba.extending.intrinsic"}
    importers = set()
    for path in PACKAGE.rglob("*.py"):
        source = path.read_text()
        for node in ast.walk(ast.parse(source)) if "numba" in source else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = {prefix + alias.name for alias in node.names} - public_names
                if any(name.startswith("numba.") for name in names):
                    importers.add(path.name)
    assert importers == {"numba_compat.py"}

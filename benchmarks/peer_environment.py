"""Create the peers' virtual environment, and measure functions in it.

superkmeans has no wheel for a Python that lakm_scale supports, so the `peer_*` modules run in another interpreter.
Running this file creates the environment and prints its versions.
"""

import os
import pickle
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from timing import Measurement

PYTHON_VERSION = "3.13"
PYTHON_VARIABLE = "LAKM_BENCH_PEER_PYTHON"
BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
ENVIRONMENT_DIRECTORY = BENCHMARK_DIRECTORY.parent / ".venv-peers"
PEER_PYTHON = ENVIRONMENT_DIRECTORY / "bin" / "python"
REQUIRED_PACKAGES = ["faiss-cpu", "numpy", "pyarrow", "scikit-learn", "scipy", "threadpoolctl"]
REQUIRED_LIBRARIES = ["numpy", "faiss", "sklearn"]
# The package of each library in `peer_assignment.ASSIGNER_FACTORIES` that some platforms have no wheel for.
OPTIONAL_PACKAGES = {"sklearnex": "scikit-learn-intelex", "superkmeans": "superkmeans"}
# Libraries that only train, which some platforms have no wheel for either. rabitqlib has k-means since 0.9.
TRAINING_PACKAGES = {"rabitqlib": "rabitqlib>=0.9"}


def _run_command(*command: str | Path) -> subprocess.CompletedProcess:
    return subprocess.run(command, capture_output=True, text=True, check=False)


def _get_python_version(python: str | Path) -> str | None:
    """Return "major.minor", or None if `python` does not run, like a version manager's shim for an inactive version."""
    if shutil.which(python) is None:
        return None
    result = _run_command(python, "-I", "-c", "import sys; print(*sys.version_info[:2], sep='.')")
    return result.stdout.strip() if result.returncode == 0 else None


def _list_python_candidates() -> Iterator[str]:
    yield f"python{PYTHON_VERSION}"
    if shutil.which("uv"):
        yield _run_command("uv", "python", "find", PYTHON_VERSION).stdout.strip()
    if shutil.which("pyenv"):
        yield from reversed(_run_command("pyenv", "whence", "--path", f"python{PYTHON_VERSION}").stdout.splitlines())


def find_python() -> str:
    """Return the interpreter to create the environment from."""
    if override := os.environ.get(PYTHON_VARIABLE):
        if _get_python_version(override) is None:
            raise SystemExit(f"{PYTHON_VARIABLE}={override} is not a working Python interpreter. Correct or unset it.")
        return override
    for candidate in _list_python_candidates():
        if _get_python_version(candidate) == PYTHON_VERSION:
            return candidate
    raise SystemExit(
        f"The benchmark peers need Python {PYTHON_VERSION}, which was not found on PATH, by uv or by pyenv. Install it "
        f"(for example with 'uv python install {PYTHON_VERSION}'), or set {PYTHON_VARIABLE} to its path."
    )


def _create_environment() -> None:
    """Create the virtual environment, unless it exists with the version of the interpreter."""
    python = find_python()
    if _get_python_version(PEER_PYTHON) == _get_python_version(python) and PEER_PYTHON.with_name("pip").exists():
        return
    print(f"Installing the peers into {ENVIRONMENT_DIRECTORY} ...", file=sys.stderr)
    result = _run_command(python, "-I", "-m", "venv", "--clear", ENVIRONMENT_DIRECTORY)
    if result.returncode:
        raise SystemExit(f"{python} could not create {ENVIRONMENT_DIRECTORY}:\n{result.stdout}{result.stderr}")


def _install_packages(*packages: str) -> subprocess.CompletedProcess:
    # A build from source could lack the optimizations of the published wheel, and understate the peer.
    options = ["--quiet", "--disable-pip-version-check", "--no-compile", "--only-binary", ":all:"]
    return _run_command(PEER_PYTHON, "-I", "-m", "pip", "install", *options, *packages)


def _print_versions(packages: list[str]) -> None:
    script = (
        "import importlib.metadata, platform, sys; "
        "print('Python', platform.python_version(), end=', '); "
        "print(*(name + ' ' + importlib.metadata.version(name) for name in sys.argv[1:]), sep=', ')"
    )
    versions = subprocess.check_output([PEER_PYTHON, "-I", "-c", script, *packages], text=True)
    print(f"Peers: {versions}", flush=True)


@cache
def install_peers() -> list[str]:
    """Install missing peers, and return the assignment libraries that can be imported.

    Prints the versions, and each peer that is unavailable, to standard output, so that they stay with the tables.
    """
    _create_environment()
    result = _install_packages(*REQUIRED_PACKAGES)
    if result.returncode:
        raise SystemExit(f"pip could not install the peers into {ENVIRONMENT_DIRECTORY}:\n{result.stderr}")
    available = {}
    for library, package in (OPTIONAL_PACKAGES | TRAINING_PACKAGES).items():
        result = _install_packages(package)
        if result.returncode == 0:
            result = _run_command(PEER_PYTHON, "-I", "-c", f"import {library}")
        if result.returncode == 0:
            available[library] = package.partition(">=")[0]
        else:
            cause = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
            print(f"**{package} is unavailable on this {platform.machine()} machine, and is not compared:** {cause}\n")
    _print_versions([*REQUIRED_PACKAGES, *available.values()])
    return [*REQUIRED_LIBRARIES, *(library for library in available if library in OPTIONAL_PACKAGES)]


def measure_peer(function: Callable, *arguments, warm_up: tuple | None = None) -> Measurement:
    """Run `timing.measure_call` in a new process of the peers' interpreter.

    `function` must belong to a `peer_*` module. That process takes the time, so its start-up and the transfer of
    `arguments` and of the result are excluded.
    """
    install_peers()
    # -E ignores PYTHONPATH, which could name packages that were built for this interpreter.
    return _measure_in_worker([PEER_PYTHON, "-E"], None, function, arguments, warm_up)


def measure_checkout(checkout: Path, function: Callable, *arguments, warm_up: tuple | None = None) -> Measurement:
    """Like `measure_peer`, in a new process of this interpreter that imports lakm_scale from `checkout`."""
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return _measure_in_worker([sys.executable], environment, function, arguments, warm_up)


def _measure_in_worker(
    interpreter: list[str | Path],
    environment: dict[str, str] | None,
    function: Callable,
    arguments: tuple,
    warm_up: tuple | None,
) -> Measurement:
    with tempfile.TemporaryDirectory() as directory:
        request_path = Path(directory, "request.pickle")
        result_path = Path(directory, "result.pickle")
        request_path.write_bytes(pickle.dumps((function, arguments, warm_up)))
        command = [*interpreter, BENCHMARK_DIRECTORY / "peer_worker.py", request_path, result_path]
        subprocess.run(command, check=True, env=environment)
        return pickle.loads(result_path.read_bytes())


if __name__ == "__main__":
    install_peers()

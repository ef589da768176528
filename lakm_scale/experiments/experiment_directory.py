"""The output directory of `reproduce`: one JSON record per completed computation, so that a run can be resumed."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from lakm_scale.errors import InputError
from lakm_scale.io.atomic_output import stage_output
from lakm_scale.store.chunked_array import read_json, write_json

_SETTINGS_FILE = "reproduce.json"
_LOCK_FILE = ".reproduce.lock"
_RECORD_DIRECTORY = "runs"


@contextmanager
def open_experiment_directory(output_directory: Path, settings: dict[str, Any]) -> Iterator[Path]:
    """Lock `output_directory` and yield its record directory.

    Raises `InputError` unless it is new, is empty, or contains an experiment with the same `settings`.
    """
    settings_path = output_directory / _SETTINGS_FILE
    if output_directory.exists() and not settings_path.is_file() and not _is_empty_directory(output_directory):
        raise InputError(
            f"{output_directory} exists and is not an experiment directory, so it was not modified. "
            "Choose another path for out (--out)."
        )
    output_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(output_directory / _LOCK_FILE, blocking=False).acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another process is writing {output_directory}. Wait for it, or choose another path."
        ) from None
    with lock:
        stored_settings = load_or_compute_record(settings_path, lambda: settings)
        for name, value in settings.items():
            if stored_settings.get(name) != value:
                raise InputError(
                    f"{output_directory} holds an experiment with another {name}. Choose another path for out (--out)."
                )
        record_directory = output_directory / _RECORD_DIRECTORY
        record_directory.mkdir(exist_ok=True)
        yield record_directory


def load_or_compute_record(path: Path, compute_record: Callable[[], Any]) -> Any:
    """Return the JSON value at `path`. If there is none, write `compute_record()` there atomically first."""
    if not path.exists():
        record = compute_record()
        with stage_output(path, "record", Path.is_file, overwrite=False) as temporary_path:
            write_json(str(temporary_path), record)
    return read_json(str(path))


def _is_empty_directory(path: Path) -> bool:
    return path.is_dir() and set(os.listdir(path)) <= {_LOCK_FILE}

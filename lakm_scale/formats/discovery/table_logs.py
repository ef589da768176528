"""Reject the data files of Delta Lake, Iceberg and Hudi tables, where only the log tells which rows are current."""

import posixpath
import re
from contextlib import suppress
from typing import NamedTuple

from lakm_scale.errors import InputError
from lakm_scale.io.input_file import InputFile
from lakm_scale.io.storage.base import Storage


class _TableFormat(NamedTuple):
    description: str  # with its article
    log_directory: str  # in the root directory of a table
    log_pattern: str  # matches a path, relative to the root directory, that only such a table has


_TABLE_FORMATS = (
    _TableFormat("a Delta Lake", "_delta_log", r"_delta_log/"),
    _TableFormat("a Hudi", ".hoodie", r"\.hoodie/"),
    _TableFormat("an Iceberg", "metadata", r"metadata/[^/]*\.metadata\.json(\.gz)?$"),
)


class TableLogChecker:
    """Searches the ancestor directories of files for a table log, visiting each directory once."""

    def __init__(self) -> None:
        self._visited: set[tuple[Storage, str]] = set()

    def check_file(self, file: InputFile) -> None:
        """Raise `InputError` if `file`, or the target of a link in its path, is inside a table with a log."""
        if not file.storage.has_directories:
            return
        with file.storage.translate_errors(file.name):
            self._check_ancestors(file, file.path)
            self._check_ancestors(file, file.storage.resolve_links(file.path))

    def _check_ancestors(self, file: InputFile, path: str) -> None:
        directory = file.storage.get_parent(path)
        while directory and (file.storage, directory) not in self._visited:
            self._visited.add((file.storage, directory))
            for table_format in _TABLE_FORMATS:
                if _has_log(file.storage, directory, table_format):
                    raise _make_error(file.name, table_format, f"{posixpath.basename(directory)}/")
            directory = file.storage.get_parent(directory)


def _has_log(storage: Storage, root: str, table_format: _TableFormat) -> bool:
    log_path = posixpath.join(root, table_format.log_directory)
    prefix = f"{table_format.log_directory}/"
    # Access may be limited to the directory of the input, and some drivers reject any path above a repository.
    with suppress(PermissionError, NotImplementedError, ValueError):
        if not storage.is_directory(log_path):
            return False
        if re.match(table_format.log_pattern, prefix):
            return True
        return any(re.match(table_format.log_pattern, prefix + name) for name in storage.list_directory(log_path))
    return False


def check_archive_members(archive_name: str, names: list[str], data_names: list[str]) -> None:
    """Raise `InputError` if the member `names` include the log of a table that one of `data_names` belongs to."""
    for table_format in _TABLE_FORMATS:
        roots = {match[1] for name in names if (match := re.match(f"(|.*/){table_format.log_pattern}", name))}
        for root in sorted(roots):
            table_files = [name for name in data_names if name.startswith(root)]
            if table_files:
                raise _make_error(f"{archive_name}/{min(table_files)}", table_format, root)


def _make_error(file_name: str, table_format: _TableFormat, root: str) -> InputError:
    return InputError(
        f"{file_name} belongs to {table_format.description} table (its log is {root}{table_format.log_directory}), "
        "whose files may hold deleted or replaced rows. Export the current snapshot to plain Parquet in another "
        "directory. If the given files hold only current rows, as in an append-only table, pass "
        "ignore_table_log=True (--ignore-table-log)."
    )

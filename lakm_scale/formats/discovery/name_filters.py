"""Decide from their names which files of a directory, an archive or a glob are the shards of one data set."""

import os
import re
from collections.abc import Callable
from fnmatch import fnmatchcase

from lakm_scale.display.text import format_name_list
from lakm_scale.errors import InputError
from lakm_scale.formats.discovery.shard_order import remove_shard_numbers
from lakm_scale.formats.file_format import ArchiveFormat, FileFormat
from lakm_scale.formats.registry import detect_format, detect_format_by_magic
from lakm_scale.io.input_file import split_compression_suffix

WORK_DIRECTORY_PATTERN = re.compile(r"(?:^|/)(_temporary|__magic[^/]*)(?=/|$)")  # uncommitted Hadoop or Spark output
_HIDDEN_NAME_PATTERN = re.compile(r"\.[^.].*|_[^=]*")  # the metadata of a tool, but not a partition such as _day=3
_DOCUMENTATION_PREFIXES = ("readme", "license", "licence")


def detect_file_format(
    name: str, requested: str | None, read_prefix: Callable[[str], bytes]
) -> FileFormat | ArchiveFormat | None:
    """Return `detect_format(name, requested)`, or for a name without a suffix the format of `read_prefix(name)`."""
    file_format = detect_format(name, requested)
    if file_format is None and _is_suffixless(name):
        return detect_format_by_magic(read_prefix(name))
    return file_format


def _is_suffixless(name: str) -> bool:
    """Hive, Trino and Athena write Parquet files with names such as 000000_0, part.3 or part-0.c000.snappy."""
    suffix = os.path.splitext(split_compression_suffix(name)[0].lower())[1][1:]
    return suffix == "snappy" or not re.fullmatch(r"[a-z]+[0-9]?", suffix)


def is_hidden_match(path: str, pattern: str) -> bool:
    """Return whether a wildcard of `pattern` matched a hidden component of `path`, such as `_SUCCESS`."""
    *directories, name = path.rstrip("/").split("/")
    is_data_file = name.startswith("_") and detect_format(name) is not None  # such as _part.npy
    components = directories if is_data_file else [*directories, name]
    explicit_patterns = [component for component in pattern.split("/") if component.startswith((".", "_"))]
    return any(
        _HIDDEN_NAME_PATTERN.fullmatch(component)
        and not any(fnmatchcase(component, explicit) for explicit in explicit_patterns)
        for component in components
    )


def _is_auxiliary_file(name: str) -> bool:
    """Return whether a file in a directory or archive is documentation, or metadata of the tool that wrote it."""
    is_documentation = os.path.basename(name).lower().startswith(_DOCUMENTATION_PREFIXES)
    return is_documentation or any(map(_HIDDEN_NAME_PATTERN.fullmatch, name.split("/")))


def select_data_files(
    names: list[str], requested: str | None, read_prefix: Callable[[str], bytes], has_other_shards: bool = False
) -> list[str]:
    """Return the `names` in a directory or archive that may contain rows.

    `requested` is the option `format`, and `read_prefix(name)` returns the leading bytes of a file. Files that
    may be sidecars are returned only if there are no others, among `names` or according to `has_other_shards`.
    """
    candidates = [name for name in names if not _is_auxiliary_file(name)]
    formats = {name: detect_file_format(name, requested, read_prefix) for name in candidates}
    recognized = {name for name, file_format in formats.items() if file_format is not None}
    sidecars = {name for name in recognized if requested is None and getattr(formats[name], "may_be_sidecar", False)}
    if has_other_shards or recognized != sidecars:
        recognized -= sidecars
    # A suffixless file that is named like the shards is a corrupt or misnamed shard, and must not be skipped.
    templates = {get_name_template(name) for name in recognized}
    templates |= {os.path.splitext(template)[0] for template in templates}
    return [
        name
        for name in candidates
        if name in recognized or (_is_suffixless(name) and get_name_template(name) in templates)
    ]


def get_name_template(name: str, wildcard: str = "") -> str:
    """Return `name` with `wildcard` for its numbers, hashes and partition values. Shards have equal templates."""
    path = os.path.normpath(split_compression_suffix(name)[0])
    return remove_shard_numbers(re.sub(r"=[^/]*/", f"={wildcard}/", path), wildcard)


def check_single_template(names: list[str], location: str, format_remedy: Callable[[str], str]) -> None:
    """Raise `InputError` unless `names`, the data files in `location`, have exactly one name template.

    `format_remedy` receives a glob pattern that matches the files of one template, and returns the remedy.
    """
    if not names:
        raise InputError(f"{location} holds no file of a known format. Name the format with format (--format).")
    examples = sorted({get_name_template(name): name for name in sorted(names, reverse=True)}.values())
    if len(examples) > 1:
        example = next((name for name in examples if "train" in name), None)
        example = example or next((name for name in examples if name.endswith(".npy")), examples[0])
        _, compression = split_compression_suffix(example)
        pattern = re.sub(r"\*+", "*", get_name_template(example, "*") + ("*" if compression else ""))
        remedy = format_remedy(pattern)
        if {".npy", ".parquet"} <= {os.path.splitext(name)[1] for name in examples}:
            remedy += " If the Parquet files hold the ids of the .npy files, pass them as metadata (--metadata)."
        raise InputError(f"{location} holds different files: {format_name_list(examples)}. {remedy}")

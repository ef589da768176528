"""The declarations that describe a file format, an archive format or a type of in-memory object."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from lakm_scale.formats.arrays import ArrayStream, SliceableArray
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.tabular.table import Table
from lakm_scale.io.input_file import InputFile

type Rows = Table | ArrayStream | SliceableArray
"""The contents of one shard. For a file it must pickle as a path, not as data, because workers receive it."""


@dataclass(frozen=True)
class OpenRequest:
    """The arguments with which a format opens a file or an object.

    Attributes
    ----------
    options : the user's read options.
    is_points : True for the points (2-D), False for a column of labels or weights (1-D).
    member : the array to open in a format that `has_members`; None selects the default array.
    first_table : the table of the first shard, whose dialect and header apply to later shards.
    scratch_dir : the parent directory for a copy of an object; None for the system's temporary directory.
    """

    options: ReadOptions
    is_points: bool = True
    member: str | None = None
    first_table: Table | None = None
    scratch_dir: str | os.PathLike[str] | None = None


@dataclass(frozen=True, kw_only=True)
class FileFormat:
    """A format of files that contain rows.

    Attributes
    ----------
    name : identifies the format in messages and in the option `format`.
    suffixes : lowercase file suffixes without the dot. The option `format` also accepts each of them.
    open : `open(file, request)` validates the header and returns the `Rows`. It imports heavy libraries lazily.
    name_pattern : a regular expression for a complete lowercase file name. It takes precedence over all suffixes.
    magic : the leading bytes that identify a file whose name has no suffix.
    directory_markers : file names that identify a directory as one shard of this format.
    options : the format-specific fields of `ReadOptions`. Every format that does not list one rejects it.
    has_members : whether a file contains several arrays, of which `member` or `FILE#NAME` selects one.
    may_have_table_log : whether Delta Lake, Iceberg and Hudi tables store their rows in this format.
    may_be_sidecar : whether such files often accompany shards, so that a directory or archive with files of other
        formats skips them.
    is_readable : False if `open` only raises an error that says how to convert the file.
    list_id_members : returns the members of a file of labels that contain row ids.
    """

    name: str
    suffixes: tuple[str, ...]
    open: Callable[[InputFile, OpenRequest], Rows]
    name_pattern: str | None = None
    magic: bytes | tuple[bytes, ...] | None = None
    directory_markers: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    has_members: bool = False
    may_have_table_log: bool = False
    may_be_sidecar: bool = False
    is_readable: bool = True
    list_id_members: Callable[[InputFile], list[str]] | None = None


PREFIX_BYTES = 16  # read from a file to compare with `FileFormat.magic`

type MemberFilter = Callable[[str, bytes], bool]
"""Receives the name and first `PREFIX_BYTES` bytes of a member, and returns whether it will probably be selected."""


class Archive(Protocol):
    """The table of contents of an archive."""

    @property
    def names(self) -> list[str]:
        """The names of the members that are files."""

    def read_prefix(self, name: str) -> bytes:
        """Return the first `PREFIX_BYTES` bytes of the member `name`."""

    def get_files(self, names: list[str]) -> list[InputFile]:
        """Return a readable file for each of the members `names`."""


@dataclass(frozen=True, kw_only=True)
class ArchiveFormat:
    """A format of files that contain other files.

    Attributes
    ----------
    name, suffixes : as in `FileFormat`.
    open : `open(file, member_filter)` lists the archive. A format without random access extracts the members that
        pass the filter in the same pass.
    members_are_shards : False if similarly named members are separate arrays, which are not concatenated by default.
    """

    name: str
    suffixes: tuple[str, ...]
    open: Callable[[InputFile, MemberFilter], Archive]
    members_are_shards: bool = True


@dataclass(frozen=True, kw_only=True)
class ObjectFormat:
    """A type of in-memory object that contains rows.

    Attributes
    ----------
    matches : returns whether an object has this type. It tests attributes, so that it imports no library.
    open : `open(source, name, request)` returns the `Rows`. `name` identifies the object in messages.
    """

    matches: Callable[[Any], bool]
    open: Callable[[Any, str, OpenRequest], Rows]

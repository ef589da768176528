"""Tar files. They have no index, so listing and extracting members to scratch space are sequential passes."""

import posixpath
import tarfile
from collections.abc import Callable
from typing import Any

from lakm_scale.errors import InputError
from lakm_scale.formats.archives.member_file import make_member_file
from lakm_scale.formats.file_format import PREFIX_BYTES, ArchiveFormat, MemberFilter
from lakm_scale.io.input_file import InputFile
from lakm_scale.io.prefetch import READ_BLOCK_BYTES
from lakm_scale.io.storage.local import LOCAL_STORAGE

_MAX_LINK_DEPTH = 40  # the limit of Linux
_BUFFER_BYTES = READ_BLOCK_BYTES // 8  # tarfile copies the rest of its buffer on every read


class TarArchive:
    """The `Archive` of a tar file. If a name is repeated the last entry applies, as on extraction.

    The listing pass also extracts each regular file that passes `member_filter`.
    """

    def __init__(self, file: InputFile, member_filter: MemberFilter) -> None:
        self._file = file
        self._names: dict[str, str] = {}  # by normalized path
        self._entries: dict[str, tarfile.TarInfo] = {}  # by normalized path; a hard link has the entry of its target
        self._prefixes: dict[int, bytes] = {}  # by the offset of the entry
        self._extracted_paths: dict[int, str] = {}  # by the offset of the entry

        def add_entry(entry: tarfile.TarInfo, stream: Any) -> None:
            path = posixpath.normpath(entry.name)
            self._names[path] = entry.name
            target = self._entries.get(posixpath.normpath(entry.linkname)) if entry.islnk() else None
            self._entries[path] = target or entry
            if stream is not None:
                prefix = stream.peek(PREFIX_BYTES)[:PREFIX_BYTES]
                self._prefixes[entry.offset] = prefix
                if member_filter(entry.name, prefix):
                    self._extracted_paths[entry.offset] = file.scratch.copy_stream(stream)

        self._scan_entries(add_entry)

    @property
    def names(self) -> list[str]:
        """The names of the regular files and the links, except links to directories of the archive."""
        directories = {path[:index] for path in self._entries for index, char in enumerate(path) if char == "/"}
        return [name for path, name in self._names.items() if self._resolve_path(path) not in directories]

    def read_prefix(self, name: str) -> bytes:
        entry = self._entries.get(self._resolve_path(name))
        return b"" if entry is None else self._prefixes.get(entry.offset, b"")

    def get_files(self, names: list[str]) -> list[InputFile]:
        """Return the extracted copies. Members that the listing pass skipped, such as link targets, take a second."""
        offsets = [self._get_file_entry(name).offset for name in names]
        remaining_offsets = set(offsets) - self._extracted_paths.keys()

        def extract_entry(entry: tarfile.TarInfo, stream: Any) -> None:
            if entry.offset in remaining_offsets:
                self._extracted_paths[entry.offset] = self._file.scratch.copy_stream(stream)

        if remaining_offsets:
            self._scan_entries(extract_entry)
        paths = [self._extracted_paths[offset] for offset in offsets]
        return [
            make_member_file(self._file, name, path=path, storage=LOCAL_STORAGE, is_scratch_copy=True)
            for name, path in zip(names, paths, strict=True)
        ]

    def _get_file_entry(self, name: str) -> tarfile.TarInfo:
        """Return the entry of the regular file that the member `name` is or links to."""
        entry = self._entries.get(self._resolve_path(name))
        if entry is None or not entry.isfile():
            raise InputError(
                f"{self._file.name}/{name} is a link to {self._entries[posixpath.normpath(name)].linkname}, "
                "which is not a file in the archive. Create the archive again with tar --dereference."
            )
        return entry

    def _resolve_path(self, name: str) -> str:
        """Return the normalized path of `name` after following symbolic links."""
        path = posixpath.normpath(name)
        for _ in range(_MAX_LINK_DEPTH):
            entry = self._entries.get(path)
            if entry is None or not entry.issym():
                break
            path = posixpath.normpath(posixpath.join(posixpath.dirname(path), entry.linkname))
        return path

    def _scan_entries(self, visit: Callable[[tarfile.TarInfo, Any], None]) -> None:
        """Call `visit` with each link and None, and with each regular file and its stream."""
        with self._file.open() as stream, tarfile.open(fileobj=stream, mode="r|", bufsize=_BUFFER_BYTES) as archive:
            for entry in archive:
                if entry.isfile() or entry.islnk() or entry.issym():
                    visit(entry, archive.extractfile(entry) if entry.isfile() else None)
            # tarfile treats a corrupt header as the end, and the checksum of a compressed file comes last.
            while trailing_bytes := archive.fileobj.read(READ_BLOCK_BYTES):
                if trailing_bytes.strip(b"\0"):
                    raise tarfile.ReadError("the header of a member is unreadable")
            if archive.fileobj.tell() < archive.offset + tarfile.BLOCKSIZE:
                raise tarfile.ReadError("the end-of-archive marker is missing")


TAR_FORMAT = ArchiveFormat(name="tar", suffixes=("tar",), open=TarArchive)

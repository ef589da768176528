"""Resolve listed files to shards: determine the format of each, and replace archives by their members."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from lakm_scale.errors import InputError
from lakm_scale.formats.archives.zip_archive import ZIP_FORMAT, ZipArchive
from lakm_scale.formats.binary.raw import RAW_REMEDY
from lakm_scale.formats.chunked.zarr_arrays import ZIPPED_ZARR_FORMAT, find_zipped_root
from lakm_scale.formats.discovery.archive_members import list_member_files
from lakm_scale.formats.discovery.name_filters import detect_file_format
from lakm_scale.formats.discovery.paths import PathMatch
from lakm_scale.formats.discovery.table_logs import TableLogChecker
from lakm_scale.formats.file_format import PREFIX_BYTES, ArchiveFormat, FileFormat
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.registry import get_format, list_suffixes
from lakm_scale.io.input_file import InputFile
from lakm_scale.io.scratch import ScratchSpace


class ShardFile(NamedTuple):
    """A file that contains rows."""

    file: InputFile
    file_format: FileFormat
    member: str | None  # the option `member`, unless it has already selected this file from an archive


def iter_shard_files(matches: Iterable[PathMatch], options: ReadOptions, scratch: ScratchSpace) -> Iterator[ShardFile]:
    """Yield the shards of `matches` in order. An archive is opened, and extracted to `scratch`, when it is reached."""
    log_checker = TableLogChecker()
    for match in matches:
        file = replace(match.file, scratch=scratch)
        file_format = get_format(match.directory_format) if match.directory_format else _detect_format(file, options)
        if file_format is ZIP_FORMAT:
            file = file.to_uncompressed()
            if find_zipped_root(ZipArchive(file).names) is not None:
                file_format = ZIPPED_ZARR_FORMAT
        if isinstance(file_format, ArchiveFormat):
            yield from _iter_archive_shards(file, file_format, options)
            continue
        if file_format.may_have_table_log and not options.ignore_table_log:
            log_checker.check_file(file)
        yield ShardFile(file, file_format, options.member)


def _iter_archive_shards(file: InputFile, archive_format: ArchiveFormat, options: ReadOptions) -> Iterator[ShardFile]:
    if options.format is not None and isinstance(get_format(options.format), ArchiveFormat):
        options = replace(options, format=None)  # it named the format of the archive, not of its members
    for member in list_member_files(file, archive_format, options):
        file_format = _detect_format(member, options)
        if isinstance(file_format, ArchiveFormat):
            raise InputError(f"{member.name} is an archive inside an archive. Unpack the outer one first.")
        yield ShardFile(member, file_format, None)


def _detect_format(file: InputFile, options: ReadOptions) -> FileFormat | ArchiveFormat:
    file_format = detect_file_format(file.name, options.requested_format, lambda _: file.read_prefix(PREFIX_BYTES))
    if file_format is None:
        raise InputError(
            f"{file.name}: its suffix names no format that can be read. Save it as one of "
            f"{', '.join(list_suffixes())}, or say which of them it is with format (--format). {RAW_REMEDY}"
        )
    return file_format

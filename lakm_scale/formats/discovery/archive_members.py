"""Select the members of an archive that contain the rows."""

import os
from dataclasses import replace
from fnmatch import fnmatchcase

from lakm_scale.display.text import format_name_list
from lakm_scale.errors import InputError
from lakm_scale.formats.discovery.name_filters import (
    WORK_DIRECTORY_PATTERN,
    check_single_template,
    get_name_template,
    select_data_files,
)
from lakm_scale.formats.discovery.shard_order import sort_shards
from lakm_scale.formats.discovery.table_logs import check_archive_members
from lakm_scale.formats.file_format import Archive, ArchiveFormat, FileFormat, MemberFilter
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.refusals import reject_sparse_archive
from lakm_scale.formats.registry import detect_format
from lakm_scale.io.input_file import InputFile


def list_member_files(file: InputFile, archive_format: ArchiveFormat, options: ReadOptions) -> list[InputFile]:
    """Return the members of the archive `file` that `options.member` selects, or its data files, in shard order."""
    archive = archive_format.open(file, _make_member_filter(options))
    if options.member is None:
        names = _select_default_members(file.name, archive, archive_format, options.requested_format)
    else:
        names = _select_named_members(file.name, archive.names, options.member)
    if not options.ignore_table_log:
        table_files = [name for name in names if _may_have_table_log(name, options.requested_format)]
        check_archive_members(file.name, archive.names, table_files)
    shards = sort_shards(names, options.shard_order)
    members = archive.get_files([shard.name for shard in shards])
    return [
        replace(member, is_order_ambiguous=True) if shard.is_order_ambiguous else member
        for member, shard in zip(members, shards, strict=True)
    ]


def _make_member_filter(options: ReadOptions) -> MemberFilter:
    templates: set[str] = set()

    def is_selected(name: str, prefix: bytes) -> bool:
        if options.member is not None:
            return _matches_member(name, options.member)
        if not select_data_files([name], options.requested_format, lambda _: prefix, has_other_shards=True):
            return False
        templates.add(get_name_template(name))
        return len(templates) == 1  # a second template is an error, so further extraction would be wasted

    return is_selected


def _select_default_members(
    archive_name: str, archive: Archive, archive_format: ArchiveFormat, requested_format: str | None
) -> list[str]:
    reject_sparse_archive(archive_name, archive.names)
    names = select_data_files(archive.names, requested_format, archive.read_prefix)
    check_single_template(
        names, archive_name, "Choose with member (--member), by name or by a pattern such as '{}'.".format
    )
    if len(names) > 1 and not archive_format.members_are_shards:
        raise InputError(
            f"{archive_name} holds {len(names):,} arrays: {format_name_list(names)}. Choose one with member "
            "(--member), or pass member='*' to concatenate their rows."
        )
    return names


def _select_named_members(archive_name: str, names: list[str], member: str) -> list[str]:
    selected = [name for name in names if _matches_member(name, member)]
    if not selected:
        raise InputError(f"{archive_name} has no member {member!r}. It holds {format_name_list(names)}.")
    return selected


def _matches_member(name: str, member: str) -> bool:
    """Return whether `member`, a name or a glob pattern, matches the path, the file name or the stem of `name`."""
    file_name = os.path.basename(name)
    is_sidecar = file_name.startswith("._")  # macOS stores extended attributes in these
    is_work_file = WORK_DIRECTORY_PATTERN.search(name) and not WORK_DIRECTORY_PATTERN.search(member)
    if is_sidecar or is_work_file:
        return False
    spellings = (name, os.path.normpath(name), file_name, file_name.split(".")[0])
    return any(spelling == member or fnmatchcase(spelling, member) for spelling in spellings)


def _may_have_table_log(name: str, requested_format: str | None) -> bool:
    file_format = detect_format(name, requested_format)
    return isinstance(file_format, FileFormat) and file_format.may_have_table_log

"""Decide whether the options `format` and `encoding` describe the points, the files of labels and weights, or both."""

from collections.abc import Sequence
from copy import replace

from lakm_scale.formats.discovery.listing import FileListing
from lakm_scale.formats.discovery.name_filters import detect_file_format
from lakm_scale.formats.discovery.paths import PathMatch
from lakm_scale.formats.file_format import PREFIX_BYTES, ArchiveFormat, FileFormat
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.registry import get_format

_AMBIGUOUS_FORMATS = ("bin", "raw")  # their suffixes do not tell the type of the values


def route_column_options(options: ReadOptions, listing: FileListing) -> ReadOptions:
    """Return the options for the labels or weights in `listing`. `format` applies if a file's name indicates none."""
    if options.format is None or _has_known_format(listing):
        return options
    return replace(options, label_options={"format": options.format} | (options.label_options or {}))


def route_point_options(
    options: ReadOptions, listing: FileListing | None, column_listings: Sequence[FileListing]
) -> ReadOptions:
    """Return `options` without a `format` or `encoding` that only the files in `column_listings` need.

    `listing` is None for points that are not files.
    """
    label_format = (options.label_options or {}).get("format")
    is_column_format = options.format and label_format is None and not all(map(_has_known_format, column_listings))
    if is_column_format:
        label_format = options.format
        if listing is None or _has_known_format(listing):
            options = replace(options, format=None)
    is_column_encoding = options.encoding and any(_may_be_text(column, label_format) for column in column_listings)
    if is_column_encoding and (listing is None or not _may_be_text(listing, options.requested_format)):
        options = replace(options, encoding=None)
    return options


def _detect_format(match: PathMatch, requested: str | None) -> FileFormat | ArchiveFormat | None:
    if match.directory_format is not None:
        return get_format(match.directory_format)
    return detect_file_format(match.file.name, requested, lambda _: match.file.read_prefix(PREFIX_BYTES))


def _has_known_format(listing: FileListing) -> bool:
    formats = (_detect_format(match, None) for match in listing.matches)
    return all(file_format is not None and file_format.name not in _AMBIGUOUS_FORMATS for file_format in formats)


def _may_be_text(listing: FileListing, requested: str | None) -> bool:
    formats = (_detect_format(match, requested) for match in listing.matches)
    return any(
        file_format.members_are_shards if isinstance(file_format, ArchiveFormat) else "encoding" in file_format.options
        for file_format in filter(None, formats)
    )

"""Describe a member of an archive as an input file."""

from dataclasses import replace
from typing import Any

from lakm_scale.io.input_file import InputFile, split_compression_suffix


def make_member_file(archive: InputFile, member_name: str, **location_fields: Any) -> InputFile:
    """Return the file `member_name` of `archive`. `location_fields` are the `InputFile` fields that locate its data."""
    _, compression = split_compression_suffix(member_name)
    return replace(archive, name=f"{archive.name}/{member_name}", compression=compression, **location_fields)

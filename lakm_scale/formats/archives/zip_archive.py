"""Zip files, including NumPy's `.npz`. Their members are read in place, without extraction."""

import zipfile

from lakm_scale.formats.archives.member_file import make_member_file
from lakm_scale.formats.file_format import PREFIX_BYTES, Archive, ArchiveFormat, MemberFilter
from lakm_scale.io.input_file import InputFile


class ZipArchive:
    """The `Archive` of a zip file."""

    def __init__(self, file: InputFile) -> None:
        self._file = file.to_uncompressed()
        with self._file.open() as stream:
            try:
                with zipfile.ZipFile(stream) as archive:
                    entries = archive.infolist()
            except (NotImplementedError, ValueError) as error:  # raised for some corrupt headers
                raise zipfile.BadZipFile(error) from None
        self.names = list(dict.fromkeys(entry.filename for entry in entries if not entry.is_dir()))

    def read_prefix(self, name: str) -> bytes:
        return self._get_file(name).read_prefix(PREFIX_BYTES)

    def get_files(self, names: list[str]) -> list[InputFile]:
        return [self._get_file(name) for name in names]

    def _get_file(self, name: str) -> InputFile:
        return make_member_file(self._file, name, zip_member=name)


def _open_zip(file: InputFile, member_filter: MemberFilter) -> Archive:
    return ZipArchive(file)


ZIP_FORMAT = ArchiveFormat(name="zip", suffixes=("zip",), open=_open_zip)
NPZ_FORMAT = ArchiveFormat(name="npz", suffixes=("npz",), open=_open_zip, members_are_shards=False)

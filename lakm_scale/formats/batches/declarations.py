"""The declarations of Arrow IPC files, and of the objects that produce record batches on demand."""

from typing import Any

from lakm_scale.formats.batches.query_types import is_query, make_repeatable
from lakm_scale.formats.file_format import FileFormat, ObjectFormat, OpenRequest, Rows
from lakm_scale.io.input_file import InputFile


def _open_ipc(file: InputFile, request: OpenRequest) -> Rows:
    from lakm_scale.formats.batches.ipc_table import IpcTable  # imports pyarrow

    return IpcTable(file)


def _open_query(source: Any, name: str, request: OpenRequest) -> Rows:
    from lakm_scale.formats.batches.query_tables import open_query

    return open_query(make_repeatable(source, is_read_twice=False), name, request)


IPC_FORMAT = FileFormat(name="arrow", suffixes=("arrow", "arrows", "feather", "ipc"), open=_open_ipc, magic=b"ARROW1")
QUERY = ObjectFormat(matches=is_query, open=_open_query)

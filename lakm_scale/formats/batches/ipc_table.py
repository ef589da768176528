"""The `Table` of an Arrow IPC file or stream. Feather version 2 is the same file format."""

import mmap
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import pyarrow as pa

from lakm_scale.errors import InputError
from lakm_scale.formats.batches.sequential_table import SequentialTable, iter_resized_blocks
from lakm_scale.formats.chunked.slabs import translate_decoding_errors
from lakm_scale.io.input_file import InputFile

_FILE_MAGIC = b"ARROW1"
_FEATHER_V1_MAGIC = b"FEA1"


class _OpenFile(NamedTuple):
    source: Any  # an Arrow `NativeFile`
    reader: Any
    mapping: mmap.mmap | None


class IpcTable(SequentialTable):
    """An IPC `file`. A local one is memory-mapped, so that an uncompressed batch of any size is read in slices."""

    def __init__(self, file: InputFile) -> None:
        self.name = file.name
        prefix = file.read_prefix(len(_FILE_MAGIC))
        if prefix.startswith(_FEATHER_V1_MAGIC):
            raise InputError(
                f"{self.name} is Feather version 1. Write it again in version 2: "
                "pyarrow.feather.write_feather(pyarrow.feather.read_table(path), 'new.feather')."
            )
        self._is_stream = prefix != _FILE_MAGIC
        self._file = file if self._is_stream else file.to_uncompressed()
        with self._open([]) as opened:
            self.set_schema(opened.reader.schema)
            if not self._is_stream:
                self.n_rows = opened.reader.count_rows()
        if self._is_stream and not len(self.read_head([0], 1)[0]):
            self.n_rows = 0

    def iter_column_blocks(self, columns: list[int], n_rows: int, threads: int = 1) -> Generator[list[Any]]:
        # Arrow trusts the offsets in a file. Validating a slice of a nested column would scan all its children.
        with self._open(columns) as opened:
            batches = (_validate_nested_columns(batch) for batch in self._iter_batches(opened))
            names = [self.column_names[column] for column in columns]
            for block in iter_resized_blocks((batch.select(names) for batch in batches), n_rows):
                for array in block:
                    if not pa.types.is_nested(array.type):
                        array.validate(full=True)
                yield block
                if opened.mapping is not None:  # mapped pages count as resident; any still in use are faulted in again
                    opened.mapping.madvise(mmap.MADV_DONTNEED)

    def _iter_batches(self, opened: _OpenFile) -> Iterator[Any]:
        if not self._is_stream:
            yield from map(opened.reader.get_batch, range(opened.reader.num_record_batches))
            return
        row_count = 0
        end_offset = opened.source.tell()
        for batch in opened.reader:
            row_count += len(batch)
            end_offset = opened.source.tell()
            yield batch
        if opened.source.tell() == end_offset:
            remedy = f", or if it is complete, pass max_rows={row_count} (--max-rows {row_count})" if row_count else ""
            raise InputError(
                f"{self.name} ends after {row_count:,} rows without an end-of-stream marker, so it may be truncated. "
                f"Download or write it again{remedy}."
            )
        if opened.source.read(1):
            raise InputError(
                f"{self.name} has more bytes after its stream ends at row {row_count:,}. If it is a concatenation of "
                "several files, give those files instead."
            )

    @contextmanager
    def _open(self, columns: list[int]) -> Iterator[_OpenFile]:
        """Open a reader that decodes only `columns`, or all if the list is empty."""
        with self._file.open() as stream, translate_decoding_errors(self.name):
            mapping = None
            if self._file.is_mappable:
                with suppress(OSError):  # some network file systems cannot map files
                    mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            source = pa.PythonFile(stream, "r") if mapping is None else pa.BufferReader(mapping)
            options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=sorted(set(columns)))
            open_reader = pa.ipc.open_stream if self._is_stream else pa.ipc.open_file
            yield _OpenFile(source, open_reader(source, options=options), mapping)


def _validate_nested_columns(batch: Any) -> Any:
    batch.validate()
    for array in batch.columns:
        if pa.types.is_nested(array.type):
            array.validate(full=True)
    return batch

"""Read a text file as UTF-8: its first lines, and blocks of complete records."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lakm_scale.errors import InputError
from lakm_scale.formats.text.records import join_first_lines, pad_text
from lakm_scale.io.input_file import InputFile, read_into
from lakm_scale.io.prefetch import READ_BLOCK_BYTES
from lakm_scale.kernels.text import delimited
from lakm_scale.limits import MIB

MAX_LINE_BYTES = 16 * MIB  # bounds memory if a quote is not closed, or the file is not text
BLANK_BYTES = b"\r\n\t ,;|"  # a line of only these has no value
ENCODING_REMEDY = "Name its encoding with encoding (--encoding cp1252, --encoding utf-16), or save it as UTF-8."
OVERLONG_BLOCK = pad_text(b"")  # a sentinel for a record that exceeds MAX_LINE_BYTES
_HEAD_BYTES = 2**18  # the size of the first read
_MIN_HEAD_LINES = 12  # more is read until there are more lines than this, so that long lines also give a sample


class TextHead(NamedTuple):
    """The first complete lines of a file."""

    text: bytes
    is_entire_file: bool


@dataclass(frozen=True)
class TextFile:
    """A text `file` in `encoding`, which is None for UTF-8."""

    file: InputFile
    encoding: str | None

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with self.file.open() as stream:
            try:
                if self.encoding:
                    yield pa.transcoding_input_stream(pa.PythonFile(stream, "r"), self.encoding, "utf-8")
                else:
                    yield stream
            except UnicodeError as error:
                raise InputError(f"{self.file.name} is not {self.encoding} text ({error}). {ENCODING_REMEDY}") from None

    def read_head(self, skipped_lines: int, line_count: int) -> TextHead:
        """Return the first `skipped_lines` lines and `line_count` non-blank lines after them, or fewer if long."""
        text = b""
        with self._open() as stream:
            while data := stream.read(max(len(text), _HEAD_BYTES)):
                text += data
                lines = text.splitlines(keepends=True)
                if len(lines) > skipped_lines + _MIN_HEAD_LINES and len(data) >= _HEAD_BYTES:
                    text = b"".join(lines[:-1])
                    break
                if len(lines[-1]) > MAX_LINE_BYTES:
                    raise InputError(f"{self.file.name}: line {len(lines):,} {describe_overlong_line()}")
        lines = text.splitlines(keepends=True)
        nonblank_indices = (
            index for index, line in enumerate(lines) if index >= skipped_lines and line.strip(BLANK_BYTES)
        )
        head = join_first_lines(lines, next(islice(nonblank_indices, line_count, None), len(lines)))
        self._check_utf8(head)
        return TextHead(head, is_entire_file=not data and len(head) == len(text))

    def _check_utf8(self, head: bytes) -> None:
        try:
            text = head.decode()
        except UnicodeDecodeError as error:
            line_number = len(head[: error.start + 1].splitlines())
            raise InputError(f"{self.file.name}: line {line_number:,} is not UTF-8 text. {ENCODING_REMEDY}") from None
        if "\0" in text:
            raise InputError(f"{self.file.name} holds zero bytes, so it is not UTF-8 text. {ENCODING_REMEDY}")

    def iter_record_blocks(self, offset: int, delimiter: str, has_quotes: bool) -> Generator[np.ndarray]:
        """Yield the complete records from byte `offset` on, in blocks with the layout of `pad_text`."""
        remainder = b""
        with self._open() as stream:
            stream.read(offset)
            while len(remainder) <= MAX_LINE_BYTES:
                block = np.empty(len(remainder) + READ_BLOCK_BYTES + 1 + delimited.PADDING_BYTES, np.uint8)
                block[: len(remainder)] = np.frombuffer(remainder, np.uint8)
                size = len(remainder) + len(read_into(stream, block[len(remainder) :][:READ_BLOCK_BYTES]))
                if size == len(remainder):
                    break
                block[size] = ord("\n")
                end = delimited.find_last_record_end(block.ctypes.data, size + 1, ord(delimiter), has_quotes)
                remainder = block[end:size].tobytes()
                yield block[:end]
        yield pad_text(remainder) if len(remainder) <= MAX_LINE_BYTES else OVERLONG_BLOCK


def describe_overlong_line() -> str:
    """Return the cause and the remedy for a line that exceeds `MAX_LINE_BYTES`."""
    return f"is longer than {MAX_LINE_BYTES // MIB} MiB, the limit. Check the format, and look for an unclosed quote."

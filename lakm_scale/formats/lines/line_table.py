"""The base class of text tables in which each line is parsed independently of the others."""

import codecs
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.batches.sequential_table import SequentialTable
from lakm_scale.formats.text.block_parser import LineError
from lakm_scale.formats.text.text_file import OVERLONG_BLOCK, TextFile, describe_overlong_line
from lakm_scale.io.input_file import InputFile
from lakm_scale.io.prefetch import map_in_threads
from lakm_scale.kernels.jit.compiler import as_kernel_input
from lakm_scale.kernels.text import delimited

_SAMPLE_LINES = 1000


class InvalidLineError(ValueError):
    """Some line of a text is invalid. The message follows "line N"."""


class SampleLine(NamedTuple):
    number: int  # from 1
    text: bytes
    end_offset: int  # bytes from the start of the file


class _ParsedLines(NamedTuple):
    arrays: list[Any] | None  # of the lines before `error`; None if they are all blank
    line_count: int
    error: LineError | None


class LineTable(SequentialTable):
    """A text `file` in `encoding`. A subclass calls `read_sample` and `set_schema`, and implements `parse_lines`."""

    def __init__(self, file: InputFile, encoding: str | None) -> None:
        self.name = file.name
        self._text_file = TextFile(file, encoding)
        self.column_names = []
        self._data_offset = 0
        self._first_line_number = 1

    @abstractmethod
    def parse_lines(self, text: bytes, columns: list[int]) -> list[Any]:
        """Return an Arrow array for each of `columns`, or raise `InvalidLineError`. Blank lines are skipped."""

    def read_sample(self) -> list[SampleLine]:
        """Return the first lines that are not blank."""
        text = self._text_file.read_head(0, _SAMPLE_LINES).text
        self._data_offset = len(codecs.BOM_UTF8) if text.startswith(codecs.BOM_UTF8) else 0
        sample = []
        end_offset = self._data_offset
        for number, line in enumerate(text[self._data_offset :].splitlines(keepends=True), 1):
            end_offset += len(line)
            if not line.isspace():
                sample.append(SampleLine(number, line, end_offset))
        return sample

    def skip_header(self, header: SampleLine) -> None:
        """Start reading rows after the line `header`."""
        self._data_offset = header.end_offset
        self._first_line_number = header.number + 1

    def iter_column_blocks(self, columns: list[int], n_rows: int, threads: int = 1) -> Generator[list[Any]]:
        line_number = self._first_line_number
        with closing(self._text_file.iter_record_blocks(self._data_offset, ",", has_quotes=False)) as blocks:
            parse_block = partial(self._parse_block, columns)
            for parsed in map(parse_block, blocks) if threads == 1 else map_in_threads(parse_block, blocks, threads):
                if parsed.arrays is not None:
                    yield parsed.arrays  # before raising, because an error after `max_rows` rows does not matter
                if parsed.error is not None:
                    error_line = line_number + parsed.error.line_index
                    raise InputError(f"{self.name}: line {error_line:,} {parsed.error.message}")
                line_number += parsed.line_count

    def _parse_block(self, columns: list[int], block: np.ndarray) -> _ParsedLines:
        if block is OVERLONG_BLOCK:
            return _ParsedLines(None, 0, LineError(0, describe_overlong_line()))
        text = block.tobytes()
        line_count = delimited.count_lines(as_kernel_input(block))
        result = self._try_parse(text, columns)
        if not isinstance(result, InvalidLineError):
            return _ParsedLines(result, line_count, None)
        lines = text.splitlines(keepends=True)

        def parse_prefix(length: int) -> Any:
            return self._try_parse(b"".join(lines[:length]), columns)

        def has_error_up_to(index: int) -> bool:
            return isinstance(parse_prefix(index + 1), InvalidLineError)

        line_index = bisect_left(range(len(lines)), True, key=has_error_up_to)
        error = LineError(line_index, str(parse_prefix(line_index + 1)))
        return _ParsedLines(parse_prefix(line_index), line_count, error)

    def _try_parse(self, text: bytes, columns: list[int]) -> list[Any] | InvalidLineError | None:
        try:
            return None if not text or text.isspace() else self.parse_lines(text, columns)
        except InvalidLineError as error:
            return error

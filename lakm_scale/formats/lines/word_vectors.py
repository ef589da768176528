"""Word vectors in text: each line is a word and its numbers. word2vec has the header "ROWS WIDTH", and GloVe none.

A quote is an ordinary character. A line is split from its end, because some words of GloVe contain spaces.
"""

import codecs
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakm_scale.errors import InputError
from lakm_scale.formats.lines.line_table import InvalidLineError, LineTable
from lakm_scale.formats.reader import check_feature_count
from lakm_scale.formats.tabular.table import ColumnRoles
from lakm_scale.formats.text.block_parser import BlockParser
from lakm_scale.formats.text.cells import NUMBER_PATTERN
from lakm_scale.formats.text.dialect import Dialect
from lakm_scale.formats.text.field_decoding import LabelFormat
from lakm_scale.formats.text.missing_labels import MissingLabels
from lakm_scale.formats.text.records import pad_text
from lakm_scale.formats.text.text_file import ENCODING_REMEDY
from lakm_scale.io.input_file import InputFile

_HEADER_PATTERN = re.compile(rb"\s*(?P<row_count>[0-9]{1,18})[ \t]+(?P<width>[0-9]{1,9})\s*")
_WORD_COLUMN = 0


class WordVectorTable(LineTable):
    """A `file` in `encoding`, as the columns `word`, which is the id by default, and `vector`."""

    default_id_column = _WORD_COLUMN

    def __init__(self, file: InputFile, encoding: str | None) -> None:
        super().__init__(file, encoding)
        sample = self.read_sample()
        if not sample:
            self.n_rows = 0
            return
        header = _HEADER_PATTERN.fullmatch(sample[0].text)
        if header:
            self.skip_header(sample[0])
            self.n_rows = int(header["row_count"])
            self._width = int(header["width"])
            if not self.n_rows and len(sample) > 1:
                raise InputError(f"{self.name} declares 0 rows, but holds some. Correct its first line.")
        else:
            self._width = len(sample[0].text.split()) - 1
            first_fields = (line.text.split()[0].decode(errors="replace") for line in sample)
            if all("." in field and NUMBER_PATTERN.fullmatch(field) for field in first_fields):
                raise InputError(
                    f"{self.name}: its lines start with numbers, not words. Read it with format='csv' (--format csv)."
                )
        check_feature_count(self.name, self._width, "Its first line says so; each line must be a word and its numbers.")
        self.set_schema(pa.schema({"word": pa.large_string(), "vector": pa.list_(pa.float64(), self._width)}))

    def parse_lines(self, text: bytes, columns: list[int]) -> list[Any]:
        return self._parse_plain_lines(text, columns) or self._parse_any_lines(text, columns)

    def _parse_plain_lines(self, text: bytes, columns: list[int]) -> list[Any] | None:
        """Use the faster CSV tokenizer. Returns None unless each line is a word without spaces and finite numbers."""
        dialect = Dialect(" ", ".", None, n_columns=self._width + 1, data_offset=0, title_lines=0, sample_rows=[])
        roles = ColumnRoles(tuple(range(1, dialect.n_columns)), id=_WORD_COLUMN)
        missing_labels = MissingLabels.from_option((), dialect)
        parser = BlockParser(dialect, roles, LabelFormat(), missing_labels, None, quotes=False, may_round=True)
        parsed = parser.parse_block(pad_text(text))
        points = parsed.batch.points
        if parsed.error is not None or parsed.empty_row_count or not np.isfinite(points).all():
            return None
        vectors = pa.FixedSizeListArray.from_arrays(points.reshape(-1), self._width)
        return [parsed.batch.ids if column == _WORD_COLUMN else vectors for column in columns]

    def _parse_any_lines(self, text: bytes, columns: list[int]) -> list[Any]:
        try:
            lines = pa.array(text.splitlines(), pa.large_binary()).cast(pa.large_string())
        except pa.ArrowInvalid:
            raise InvalidLineError(f"is not UTF-8 text. {ENCODING_REMEDY}") from None
        lines = pc.ascii_rtrim_whitespace(lines)
        lines = lines.filter(pc.not_equal(lines, ""))
        fields = pc.ascii_split_whitespace(lines, max_splits=self._width, reverse=True)
        words = pc.ascii_ltrim_whitespace(pc.list_element(fields, 0))
        has_extra_number = pc.any(pc.match_substring_regex(words, rf"(?i)\s({NUMBER_PATTERN.pattern}|nan)$")).as_py()
        if has_extra_number or pc.min(pc.list_value_length(fields)).as_py() <= self._width:
            raise InvalidLineError(
                f"is not a word and {self._width:,} numbers. Correct or remove the line; if it is the last, the file "
                "may be truncated."
            )
        return [words if column == _WORD_COLUMN else self._parse_vectors(fields) for column in columns]

    def _parse_vectors(self, fields: Any) -> Any:
        try:
            values = pc.list_slice(fields, 1).flatten().cast(pa.float64())
        except pa.ArrowInvalid as error:
            raise InvalidLineError(f"has a value that is not a number ({error}). Correct or remove the line.") from None
        return pa.FixedSizeListArray.from_arrays(values, self._width)


def has_word2vec_header(head: bytes) -> bool:
    """Return whether the first lines of a text are a row count and a width, then a word with that many numbers."""
    first_line, _, rest = head.removeprefix(codecs.BOM_UTF8).partition(b"\n")
    header = _HEADER_PATTERN.fullmatch(first_line)
    return header is not None and len(rest.partition(b"\n")[0].split()) - 1 == int(header["width"]) > 1

"""The `Table` of a JSON Lines file. Its first lines determine the keys and their types."""

import json
import re
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.json

from lakm_scale.errors import InputError
from lakm_scale.formats.lines.line_table import InvalidLineError, LineTable, SampleLine
from lakm_scale.formats.text.text_file import ENCODING_REMEDY
from lakm_scale.io.input_file import InputFile

_VALUE_KEY = "value"  # the column of a file whose lines are arrays or scalars
_STRING_OR_NONFINITE = re.compile(rb'("(?:[^"\\\n]|\\.)*+")|NaN|-?Infinity')
_DOCUMENT_REMEDY = (
    "If the file is one JSON document, write it with one record in each line: "
    "pandas.read_json(path).to_json('new.jsonl', orient='records', lines=True, double_precision=15)."
)


class JsonTable(LineTable):
    """A JSON Lines `file` in `encoding`. A later shard may omit keys that `first_table` has, or add others."""

    def __init__(self, file: InputFile, encoding: str | None, first_table: JsonTable | None) -> None:
        super().__init__(file, encoding)
        records = self._parse_sample(self.read_sample())
        self._has_objects = not records or isinstance(records[0], dict)
        self._mixed_keys: set[str] = set()  # whose values have no common Arrow type, and are read as text
        if not records:
            self.n_rows = 0
            return
        if first_table is None and len(records) == 1 and _is_document(records[0]):
            raise InputError(f"{self.name} is one JSON document, not JSON Lines. {_DOCUMENT_REMEDY}")
        if not self._has_objects:
            records = [{_VALUE_KEY: record} for record in records]
        records = [record for record in records if isinstance(record, dict)]  # any other is reported when it is read
        keys = dict.fromkeys(key for record in records for key in record)
        first_keys = set(first_table.column_names) if first_table else set()
        if first_table is not None and (keys.keys() <= first_keys or keys.keys() >= first_keys):
            keys = dict.fromkeys(first_table.column_names)
        self.set_schema(pa.schema({key: self._infer_type(key, records) for key in keys}))

    def parse_lines(self, text: bytes, columns: list[int]) -> list[Any]:
        if not self._has_objects:
            lines = filter(bytes.strip, text.splitlines())
            text = b"\n".join(b'{"%b":%b}' % (_VALUE_KEY.encode(), line) for line in lines)
        if b"NaN" in text or b"Infinity" in text:  # Python writes these, and Arrow rejects them
            text = _STRING_OR_NONFINITE.sub(lambda match: match[1] or b"null", text)
        fields = [self.schema.field(column) for column in columns]
        if not any(field.name in self._mixed_keys for field in fields):
            with suppress(pa.ArrowInvalid):
                return _read_fields(text, fields)
        return [self._read_column(text, field) for field in fields]

    def _parse_sample(self, sample: list[SampleLine]) -> list[Any]:
        """Return the records before the first invalid line, which is an error only once it is read."""
        records = []
        for line in sample:
            try:
                records.append(json.loads(line.text, parse_constant=lambda _: None))
            except (ValueError, RecursionError) as error:
                if records:
                    break
                cause = getattr(error, "msg", error)
                raise InputError(
                    f"{self.name}: line {line.number:,} is not a complete JSON value ({cause}). {_DOCUMENT_REMEDY}"
                ) from None
        return records

    def _infer_type(self, key: str, records: list[dict[str, Any]]) -> Any:
        values = [record.get(key) for record in records]
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(values).type
        if all(value is None or (type(value) is int and 0 <= value < 2**64) for value in values):
            return pa.uint64()
        self._mixed_keys.add(key)
        return pa.string()

    def _read_column(self, text: bytes, field: Any) -> Any:
        """Read one key, whose integers may have become fractions and whose nulls may have become values."""
        if field.name in self._mixed_keys:
            return _read_as_text(text, field.name)
        arrow_types = [
            field.type,
            _replace_leaf_types(field.type, {pa.null(): pa.int64()}),
            _replace_leaf_types(field.type, {pa.null(): pa.float64(), pa.int64(): pa.float64()}),
            _replace_leaf_types(field.type, {pa.null(): pa.string()}),
        ]
        causes = []
        for arrow_type in dict.fromkeys(arrow_types):
            try:
                return _read_fields(text, [field.with_type(arrow_type)])[0]
            except pa.ArrowInvalid as error:
                causes.append(re.sub(r"^JSON parse error: |\.? in row \d+$", "", str(error)))
        raise InvalidLineError(
            f"is not valid JSON, or differs in type from the first lines ({causes[-1]}). Correct or remove the line; "
            "if it is the last, the file may be truncated."
        )


def _is_document(value: Any) -> bool:
    """Return whether the only `value` of a file contains rows or columns, and so is not one record."""
    items = list(value.values()) if isinstance(value, dict) else value
    return isinstance(value, list) or (isinstance(value, dict) and all(isinstance(item, dict | list) for item in items))


def _read_fields(text: bytes, fields: list[Any]) -> list[Any]:
    """Other keys are skipped, so their types may vary."""
    table = pyarrow.json.read_json(
        pa.BufferReader(text),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        pyarrow.json.ParseOptions(explicit_schema=pa.schema(fields), unexpected_field_behavior="ignore"),
    )
    try:
        table.validate(full=True)
    except pa.ArrowInvalid:
        raise InvalidLineError(f"is not UTF-8 text. {ENCODING_REMEDY}") from None
    return list(table.columns)


def _read_as_text(text: bytes, key: str) -> Any:
    try:
        values = [json.loads(line).get(key) for line in filter(bytes.strip, text.splitlines())]
        cells = [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]
        return pa.array(cells, pa.string())
    except ValueError, AttributeError, RecursionError:
        raise InvalidLineError("is not a valid JSON object. Correct or remove the line.") from None


def _replace_leaf_types(arrow_type: Any, replacements: dict[Any, Any]) -> Any:
    if pa.types.is_list(arrow_type):
        return pa.list_(_replace_leaf_types(arrow_type.value_type, replacements))
    if pa.types.is_struct(arrow_type):
        return pa.struct([field.with_type(_replace_leaf_types(field.type, replacements)) for field in arrow_type])
    return replacements.get(arrow_type, arrow_type)

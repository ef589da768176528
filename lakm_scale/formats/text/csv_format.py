"""The declaration of delimited text: CSV, TSV and whitespace-separated values."""

from lakm_scale.formats.file_format import FileFormat, OpenRequest, Rows
from lakm_scale.io.input_file import InputFile

_DIALECT_OPTIONS = ("header", "skip_rows", "delimiter", "decimal")


def _open_text(file: InputFile, request: OpenRequest) -> Rows:
    from lakm_scale.formats.lines.word_vectors import WordVectorTable, has_word2vec_header
    from lakm_scale.formats.text.text_file import TextFile
    from lakm_scale.formats.text.text_table import TextTable  # imports pyarrow

    first_table = request.first_table if isinstance(request.first_table, TextTable) else None
    options = request.options
    has_dialect = any(getattr(options, name) is not None for name in ("format", *_DIALECT_OPTIONS))
    may_be_word2vec = request.is_points and first_table is None and not has_dialect
    if may_be_word2vec and has_word2vec_header(TextFile(file, options.encoding).read_head(0, 2).text):
        return WordVectorTable(file, options.encoding)
    return TextTable(file, options, first_table, request.is_points)


CSV_FORMAT = FileFormat(
    name="csv",
    suffixes=("csv", "tsv", "tab", "txt", "dat", "data"),
    open=_open_text,
    options=(*_DIALECT_OPTIONS, "encoding"),
)

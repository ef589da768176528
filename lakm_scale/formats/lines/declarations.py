"""The declarations of JSON Lines and of word vectors in text."""

from lakm_scale.formats.file_format import FileFormat, OpenRequest, Rows
from lakm_scale.io.input_file import InputFile


def _open_json_lines(file: InputFile, request: OpenRequest) -> Rows:
    from lakm_scale.formats.lines.json_table import JsonTable  # imports pyarrow

    first_table = request.first_table if isinstance(request.first_table, JsonTable) else None
    return JsonTable(file, request.options.encoding, first_table)


def _open_word_vectors(file: InputFile, request: OpenRequest) -> Rows:
    from lakm_scale.formats.lines.word_vectors import WordVectorTable

    return WordVectorTable(file, request.options.encoding)


JSON_LINES_FORMAT = FileFormat(
    name="jsonl",
    suffixes=("jsonl", "ndjson", "json"),
    open=_open_json_lines,
    options=("encoding",),
    may_be_sidecar=True,
)
WORD_VECTORS_FORMAT = FileFormat(
    name="word2vec",
    suffixes=("vec", "w2v", "word2vec", "glove"),
    name_pattern=r"glove[._-].*\d+d([._-].*)?\.txt",
    open=_open_word_vectors,
    options=("encoding",),
)

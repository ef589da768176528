"""The declaration of Apache Parquet."""

from lakm_scale.formats.file_format import FileFormat, OpenRequest, Rows
from lakm_scale.io.input_file import InputFile


def _open_parquet(file: InputFile, request: OpenRequest) -> Rows:
    from lakm_scale.formats.tabular.parquet_table import ParquetTable  # imports pyarrow

    return ParquetTable(file, request.options.label_column, request.first_table)


PARQUET_FORMAT = FileFormat(
    name="parquet",
    suffixes=("parquet", "parq", "pq"),
    open=_open_parquet,
    magic=b"PAR1",
    may_have_table_log=True,
)

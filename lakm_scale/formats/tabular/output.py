"""Write a table to a file atomically. pyarrow is imported only when a table is written."""

from collections.abc import Iterable, Mapping
from typing import Any

from lakm_scale.io.atomic_output import open_atomic_file
from lakm_scale.io.locations import LocationLike


def write_table(path: LocationLike, batches: Iterable[Mapping[str, Any]], overwrite: bool = False) -> int:
    """Stream batches of named NumPy or Arrow columns to Parquet, CSV or TSV, by suffix. Returns the rows written.

    Give at least one batch, even if it is empty. In CSV and TSV, text that a spreadsheet would run as a formula gets
    a leading apostrophe.
    """
    from lakm_scale.formats.tabular.encoding import get_table_suffix, write_table_batches

    suffix = get_table_suffix(path)
    with open_atomic_file(path, overwrite) as stream:
        return write_table_batches(stream, suffix, batches)

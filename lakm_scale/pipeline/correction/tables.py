"""Build and write the Arrow tables of `correct_labels` and `suspects`."""

from typing import Any

import numpy as np
import pyarrow as pa

from lakm_scale.algorithms.label_correction.suspects import SuspectScan
from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.errors import InputError
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.formats.tabular.encoding import get_table_suffix
from lakm_scale.formats.tabular.output import write_table
from lakm_scale.io.atomic_output import check_file_replaceable
from lakm_scale.io.locations import Location, resolve_location
from lakm_scale.pipeline.job_options import PathLike
from lakm_scale.store.ids import StoredIds
from lakm_scale.store.path_overlap import check_no_overlap

_CONFUSIONS_PER_CLASS = 3


def resolve_outputs(
    out: PathLike | None, summary_out: PathLike | None, input_locations: list[Any], storage_options: Any
) -> list[Location | None]:
    """Return the locations of the two outputs, which may overlap neither each other nor an input."""
    outputs = [None if path is None else resolve_location(path, storage_options) for path in (out, summary_out)]
    table_file, summary_file = outputs
    if table_file is not None and str(table_file) == str(summary_file):
        raise InputError(f"out and summary_out are both {table_file}. Give each table its own path.")
    check_no_overlap(outputs, input_locations, storage_options)
    return outputs


def check_table_replaceable(location: Location | None, overwrite: bool) -> None:
    """Raise, before any work, the errors of `write_arrow_table` about the suffix and about an existing file."""
    if location is not None:
        get_table_suffix(str(location))
        check_file_replaceable(location, overwrite)


def write_arrow_table(location: Location | None, table: pa.Table, overwrite: bool) -> None:
    if location is not None:
        write_table(location, [dict(zip(table.column_names, table.columns, strict=True))], overwrite)


def read_row_keys(context: JobContext, opened_input: OpenedInput, rows: np.ndarray) -> dict[str, Any]:
    """Return the column `id` of the input row indices `rows` if the input has ids, and otherwise the column `row`."""
    store = opened_input.store
    if store is not None and store.has_ids:
        return {"id": context.run(Reduction(StoredIds(store.segments).take), [rows])}
    return {"row": rows}


def build_confusion_columns(scan: SuspectScan, classes: np.ndarray) -> dict[str, Any]:
    """Return, for each class, the labels that are most often suggested for its rows, and their counts."""
    n_classes = len(classes)
    class_labels = pa.array(classes)
    columns = {}
    # Sort the (given, suggested) pairs by given class, then by descending count, then by suggested class.
    order = np.lexsort((scan.confusion_pairs, -scan.confusion_counts, scan.confusion_pairs // n_classes))
    given, suggested = np.divmod(scan.confusion_pairs[order], n_classes)
    pair_counts = scan.confusion_counts[order]
    rank_in_class = np.arange(len(order)) - np.searchsorted(given, given)
    for rank in range(_CONFUSIONS_PER_CLASS):
        has_rank = rank_in_class == rank
        confused_classes = np.zeros(n_classes, np.int64)
        confused_classes[given[has_rank]] = suggested[has_rank]
        confused_counts = np.zeros(n_classes, np.int64)
        confused_counts[given[has_rank]] = pair_counts[has_rank]
        columns[f"confused_with_{rank + 1}"] = class_labels.take(pa.array(confused_classes, mask=confused_counts == 0))
        columns[f"confused_rows_{rank + 1}"] = confused_counts
    return columns

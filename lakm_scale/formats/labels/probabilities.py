"""Predictions that are class probabilities or one-hot rows. The label of a row is its most probable class."""

import copy
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.arrays import iter_row_blocks
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.tabular.table import ColumnRoles, Table

_SUM_TOLERANCE = 0.05  # admits probabilities that were rounded to two decimals, or truncated to the largest


@dataclass(frozen=True, eq=False)
class ClassProbabilities:
    """A matrix of shape (n_samples, n_classes) that is read on demand.

    Attributes
    ----------
    name : identifies the matrix in messages.
    classes : (n_classes,) the label value of each column.
    iter_raw_blocks : yields the rows as stored, in 2-D blocks.
    remedy : ends the error for a row that is not a probability distribution.
    """

    name: str
    classes: np.ndarray
    iter_raw_blocks: Callable[[], Generator[np.ndarray]]
    remedy: str = ""

    @classmethod
    def from_array(cls, array: Any, name: str, remedy: str = "") -> ClassProbabilities:
        """Wrap a 2-D `ArrayStream` or sliceable array, whose classes are its column indices."""
        return cls(name, np.arange(array.shape[1]), partial(iter_row_blocks, array), remedy)

    @classmethod
    def from_table(cls, table: Table, columns: Sequence[int]) -> ClassProbabilities:
        """Wrap one vector column of `table`, or several numeric `columns`, whose names are the classes."""
        roles = ColumnRoles(tuple(columns))
        class_count = table.get_feature_layout(roles, ReadOptions()).n_features
        names = [table.column_names[column] for column in columns]
        if not table.has_header or class_count != len(names):
            classes = np.arange(class_count)
        elif all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in names):
            classes = np.array(list(map(int, names)))
        else:
            classes = np.array(names)
        return cls(table.name, classes, partial(_iter_table_blocks, table, roles))

    def iter_blocks(self) -> Generator[np.ndarray]:
        """Yield validated float blocks. NaN and masked values become 0, and a row of zeros has no prediction."""
        first_row = 0
        with closing(self.iter_raw_blocks()) as blocks:
            for block in blocks:
                yield self._validate_block(block, first_row)
                first_row += len(block)

    def iter_label_blocks(self, is_complete: bool = False) -> Iterator[np.ndarray]:
        """Yield the most probable class of each row, masked where there is no prediction. A tie goes to the first.

        `is_complete` says that the matrix is not one shard of several, so that some row must have a prediction.
        """
        has_prediction = False
        for block in self.iter_blocks():
            indices = block.argmax(axis=1)
            is_missing = block[np.arange(len(block)), indices] == 0
            has_prediction |= not is_missing.all()
            labels = self.classes[indices]
            yield np.ma.array(labels, mask=is_missing) if is_missing.any() else labels
        if is_complete and not has_prediction:
            raise self._make_error("all its values are 0 or missing")

    def _validate_block(self, block: np.ndarray, first_row: int) -> np.ndarray:
        try:
            values = np.ma.filled(block.astype(np.float64 if block.itemsize == 8 else np.float32, copy=False), np.nan)
        except TypeError, ValueError:
            raise self._make_error(f"it holds {block.dtype} values") from None
        with np.errstate(invalid="ignore", over="ignore"):
            sums = values.sum(axis=1)
        if np.isnan(sums).any():
            values = np.where(np.isnan(values), 0, values)
            with np.errstate(invalid="ignore", over="ignore"):
                sums = values.sum(axis=1)
        is_invalid = ~(np.abs(sums - 1) <= _SUM_TOLERANCE) & (sums != 0)
        if values.min(initial=0) < 0:
            row = int((values < 0).any(axis=1).argmax())
            raise self._make_error(f"row {first_row + row:,} has the negative value {values[row].min():.6g}")
        if is_invalid.any():
            row = int(is_invalid.argmax())
            raise self._make_error(f"row {first_row + row:,} sums to {sums[row]:.6g}, not 1")
        return values

    def _make_error(self, cause: str) -> InputError:
        return InputError(
            f"{self.name} has {len(self.classes):,} columns, so it must hold class probabilities or one-hot rows, but "
            f"{cause}. Give one value for each row, such as scores.argmax(axis=1), or apply a softmax to logits."
            f"{self.remedy}"
        )


def has_class_columns(shape: tuple[Any, ...]) -> bool:
    """Return whether `shape` is (n_samples, n_classes) with several classes."""
    return len(shape) == 2 and shape[1] > 1


def open_table_probabilities(table: Table, columns: Sequence[int]) -> ClassProbabilities | None:
    """Return `columns` of `table` as probabilities, or None if they hold one value in each row.

    Raises `InputError` unless the first block of rows is valid.
    """
    probabilities = ClassProbabilities.from_table(table, columns)
    if len(probabilities.classes) < 2:
        return None
    with closing(probabilities.iter_blocks()) as blocks:
        next(filter(len, blocks), None)
    return probabilities


def _iter_table_blocks(table: Table, roles: ColumnRoles) -> Generator[np.ndarray]:
    table = copy.copy(table)  # a table records the state of its last read
    with closing(table.iter_blocks(roles, ReadOptions(), 1)) as batches:
        yield from (batch.points for batch in batches)

"""Detect a class column in a table that is sorted by class, whose first rows hold only one or a few values."""

import numpy as np

MAX_CLASS_COUNT = 20  # a column of integers with more values is a count or an age, unless they start at 0 or 1
MIN_CLASS_ROWS = 4  # with fewer rows for each value, a column is a measurement
_CONCLUSIVE_ROWS = 4096  # rows after the first run that suffice for an error before the end of the shard


class ClassRunDetector:
    """Tracks whether a column consists of runs of integers, with no value in two runs."""

    def __init__(self, first_value: float) -> None:
        """`first_value` is that of the first row of the first shard, since a shard may hold a single class."""
        self.is_grouped = True
        self.run_values = [first_value]
        self._later_row_count = 0  # rows after the first run

    def update(self, values: np.ndarray) -> None:
        """Add the next rows, of shape (n_rows,). NaN is ignored."""
        if not self.is_grouped:
            return
        values = values[np.isfinite(values)].astype(np.float64)
        run_starts = np.flatnonzero(np.diff(values, prepend=self.run_values[-1]))
        if len(self.run_values) > 1:
            self._later_row_count += len(values)
        elif run_starts.size:
            self._later_row_count += len(values) - int(run_starts[0])
        run_values = np.append(self.run_values, values[run_starts])
        self.is_grouped = bool(
            len(run_values) <= MAX_CLASS_COUNT + self._later_row_count // MIN_CLASS_ROWS
            and (run_values == np.rint(run_values)).all()
            and len(np.unique(run_values)) == len(run_values)
        )
        self.run_values = run_values.tolist() if self.is_grouped else []

    def is_class_column(self, is_complete: bool) -> bool:
        """Return whether the rows so far are conclusive. `is_complete` says that the shard has no more rows."""
        if not self.is_grouped or self._later_row_count < MIN_CLASS_ROWS * max(len(self.run_values) - 1, 1):
            return False
        has_class_codes = min(self.run_values) in (-1, 0, 1)
        if is_complete:
            return has_class_codes or len(self.run_values) <= MAX_CLASS_COUNT
        return has_class_codes and self._later_row_count >= _CONCLUSIVE_ROWS


def has_class_runs(sample: np.ndarray) -> bool:
    """Return whether the first values of a column could be the start of a column that is sorted by class."""
    if len(sample) < MIN_CLASS_ROWS or np.count_nonzero(np.diff(sample)) * MIN_CLASS_ROWS > len(sample):
        return False
    detector = ClassRunDetector(float(sample[0]))
    detector.update(sample)
    return detector.is_grouped

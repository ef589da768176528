"""Which cells of a text file's label column mean that a row has no prediction."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from lakm_scale.formats.text.cells import QuotedCell
from lakm_scale.formats.text.dialect import Dialect

# Case-sensitive, since `Na` and `none` are plausible classes, and no program writes them for a missing value.
DEFAULT_MARKERS = frozenset(
    ["NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "-nan", "NAN", "NULL", "null", "None", "\\N", "?"]
)
_FRACTION_PATTERN = re.compile(r"-?[0-9]+\.[0-9]+(e[+-]?[0-9]+)?")  # quoted integers may be ids that are text
_SAMPLE_SIZE = 10  # rows and columns that show whether the file quotes its numbers


@dataclass(frozen=True)
class MissingLabels:
    """The markers of a missing label."""

    markers: frozenset[str]
    is_explicit: bool  # the user listed the markers
    matches_quoted: bool  # a marker in quotes is missing too

    @classmethod
    def from_option(cls, missing_labels: str | Iterable[str] | None, dialect: Dialect) -> MissingLabels:
        """Resolve the option `missing_labels`. By default a quoted marker is a class, unless numbers are quoted too."""
        if missing_labels is None:
            numbers = [
                row[column]
                for row in dialect.sample_rows[:_SAMPLE_SIZE]
                for column in dialect.value_columns[:_SAMPLE_SIZE]
                if _FRACTION_PATTERN.fullmatch(row[column])
            ]
            quotes_numbers = bool(numbers) and all(isinstance(cell, QuotedCell) for cell in numbers)
            return cls(DEFAULT_MARKERS, is_explicit=False, matches_quoted=quotes_numbers)
        markers = missing_labels.split(",") if isinstance(missing_labels, str) else missing_labels
        return cls(frozenset(str(marker).strip() for marker in markers) - {""}, is_explicit=True, matches_quoted=True)

    def is_marker(self, cell: str) -> bool:
        """Return whether `cell`, which may be a `QuotedCell`, denotes a missing label."""
        return cell in self.markers and (self.matches_quoted or not isinstance(cell, QuotedCell))

    def find_ambiguous_markers(self, labels: list[str]) -> frozenset[str]:
        """Return the default markers that resemble `labels`: NA among US and DE, or None among Low and High.

        If the labels are quoted, as R writes them, a class of that name would be quoted too.
        """
        quotes_classes = not self.matches_quoted and all(isinstance(label, QuotedCell) for label in labels)
        if self.is_explicit or not labels or quotes_classes:
            return frozenset()
        if all(re.fullmatch("[A-Z]{2,5}", label) for label in labels) and min(map(len, labels)) == 2:
            return frozenset(["NA"])
        return frozenset(["None"] if all(label[:2].istitle() and label[1:2].islower() for label in labels) else [])

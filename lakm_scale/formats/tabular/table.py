"""The `Table` interface, for shards whose columns have names and may differ in type."""

import re
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from lakm_scale.formats.arrays import get_feature_count, iter_row_blocks
from lakm_scale.formats.reader import ReadOptions, RowBatch
from lakm_scale.io.prefetch import prefetch_blocks

LABEL_NAME_PATTERN = re.compile(
    r"(?i)y|(.*[ _.-])?(label|class|target|cluster|category|pred|predicted|prediction)(e?s)?([ _.-]?id)?"
)
ID_NAME_PATTERN = re.compile(r"(?i:(.*[ _.-])?(id|uid|uuid)|idx|index|key|row([ _.-]?(id|no|number))?)|.*[a-z]I[dD]")
SERIES_HEADER = "0"  # the column name with which pandas saves an unnamed Series
EXAMPLE_LENGTH = 60  # the characters of a cell that an error message quotes
_INDEX_NAME_PATTERN = re.compile(r"|Unnamed: 0(\.\d+)?|__index_level_\d+__|__null_dask_index__")


class ColumnSample(NamedTuple):
    """The classification of a column by its first values.

    Attributes
    ----------
    kind : "vector" is a list of numbers in each row. "encoded" is bytes, structs and similar types, which may contain
        a vector. "numeral" is text that mostly starts like a number.
    numbers : the values that are present, for the kind "number".
    example : a cell or a description of the type, for messages.
    width : the number of values in each row of an encoded column, or of nested or printed lists.
    remedy : how to read an encoded column, with the placeholder `{name}` for its name.
    """

    kind: Literal["number", "vector", "encoded", "numeral", "empty", "other"]
    numbers: np.ndarray = np.empty(0)
    example: str = ""
    width: int | None = None
    remedy: str = ""


class ClassCandidate(NamedTuple):
    """A feature whose first rows are those of a column that is sorted by class. The remaining rows decide."""

    feature_index: int
    first_value: float


@dataclass(frozen=True)
class ColumnRoles:
    """The indices of the columns that contain the features, the label and the id.

    `empty_columns` were dropped because their first rows are empty. A number in a later row is an error.
    """

    features: tuple[int, ...]
    label: int | None = None
    id: int | None = None
    class_candidates: tuple[ClassCandidate, ...] = ()
    empty_columns: tuple[int, ...] = ()


class FeatureLayout(NamedTuple):
    n_features: int  # exceeds the number of feature columns if they contain lists
    dtype: np.dtype  # represents the values of all feature columns


class Table(ABC):
    """A shard with columns. `TableReader` assigns their roles and reads them.

    Attributes
    ----------
    name : identifies the shard in messages.
    column_names : the header, or without one the column indices as text.
    n_rows : None if the row count is unknown until the end.
    default_label_column, default_id_column : the columns that the format itself defines as the class and the id.
    """

    name: str
    column_names: list[str]
    has_header: bool = True
    n_rows: int | None = None
    default_label_column: int | None = None
    default_id_column: int | None = None

    @abstractmethod
    def sample_columns(self) -> list[ColumnSample]:
        """Classify each column by its first values."""

    @abstractmethod
    def get_feature_layout(self, roles: ColumnRoles, options: ReadOptions) -> FeatureLayout:
        """Return the feature count and the dtype of the columns `roles.features`."""

    @abstractmethod
    def iter_blocks(self, roles: ColumnRoles, options: ReadOptions, threads: int) -> Generator[RowBatch]:
        """Yield the columns in `roles`, in blocks of any length, decoding on up to `threads` threads."""

    @property
    def is_empty(self) -> bool:
        return self.n_rows == 0

    @property
    def has_text_partition(self) -> bool:
        """Whether a column comes from a `key=value` directory whose value is not a plain integer, as `01` is not."""
        return False

    def use_text_partitions(self) -> None:
        """Read the values of `key=value` directories as text, even if they are integers."""
        return

    def is_index_column(self, column: int) -> bool:
        """Return whether `column` is a row index that pandas or R wrote."""
        name = self.column_names[column]
        return self.has_header and bool(_INDEX_NAME_PATTERN.fullmatch(name)) and (column == 0 or name != "")

    def format_column(self, column: int) -> str:
        """Return the phrase that identifies `column` in a message."""
        return f"column {self.column_names[column]!r}" if self.has_header else f"column {column}"

    def convert_ids(self, ids: Any) -> Any:
        """Return the `ids` of a complete batch in the type in which they are stored."""
        return ids

    def get_format_metadata(self) -> dict[str, Any]:
        """Return what was detected about the format, for the manifest. It is complete once the rows are read."""
        return {}


class MatrixTable(Table):
    """A 2-D array or `ArrayStream` whose columns are selected by index. No role is inferred from their values."""

    has_header = False

    def __init__(self, array: Any, name: str, default_label: int | None = None) -> None:
        self.array = array
        self.name = name
        self.column_names = [str(column) for column in range(get_feature_count(name, array))]
        self.n_rows = array.shape[0]
        self.default_label_column = default_label

    def sample_columns(self) -> list[ColumnSample]:
        return [ColumnSample("number")] * len(self.column_names)

    def get_feature_layout(self, roles: ColumnRoles, options: ReadOptions) -> FeatureLayout:
        return FeatureLayout(len(roles.features), self.array.dtype)

    def iter_blocks(self, roles: ColumnRoles, options: ReadOptions, threads: int) -> Generator[RowBatch]:
        features: Any = np.array(roles.features, np.intp)
        if len(features) and (np.diff(features) == 1).all():
            features = slice(features[0], features[-1] + 1)  # a view instead of a copy
        with closing(prefetch_blocks(iter_row_blocks(self.array), lambda block: block.nbytes, threads)) as blocks:
            for block in blocks:
                yield RowBatch(block[:, features], _copy_column(block, roles.label), _copy_column(block, roles.id))


def _copy_column(block: np.ndarray, column: int | None) -> Any:
    """Return a copy of `column`, if it is not None. Masked labels or ids become Arrow nulls."""
    if column is None:
        return None
    values = block[:, column]
    if not isinstance(values, np.ma.MaskedArray):
        return values.copy()
    import pyarrow as pa

    return pa.array(values.data.astype(values.dtype.newbyteorder("=")), mask=np.ma.getmaskarray(values))

"""Infer the feature columns of a table from samples, and reject a numeric column that looks like a class or an id."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from lakm_scale.display.text import format_name_list
from lakm_scale.errors import InputError
from lakm_scale.formats.tabular.sorted_classes import MAX_CLASS_COUNT, MIN_CLASS_ROWS, has_class_runs
from lakm_scale.formats.tabular.table import (
    ID_NAME_PATTERN,
    LABEL_NAME_PATTERN,
    ClassCandidate,
    ColumnRoles,
    ColumnSample,
    Table,
)

ROLE_REMEDY = (
    "Say what it is: --label-column C, --id-column C or --drop-columns C; or list the features with --columns, which "
    "may be 'all'. (In Python: label_column, id_column, drop_columns, columns.)"
)
_VECTOR_NAME_PATTERN = re.compile(
    r"(?i)(.*[ _.-])?(emb|embed|embedding|vec|vector|feat|feature|descriptor)s?([ _.-]?\d+)?"
)
_MEDIA_NAME_PATTERN = re.compile(
    r"(?i)(.*[ _.-])?(image|img|photo|picture|thumb|thumbnail|jpe?g|png|audio|video)s?([ _.-].*)?"
)
_MIN_INCREASING_ROWS = 5  # fewer values often increase by chance
_MIN_DISTINCT_ROWS = 50  # fewer integers are often distinct by chance
_MAX_CLASS_SIZE_RATIO = 4  # between the largest and the smallest of balanced classes
_MAX_REPORTED_COLUMNS = 4


def infer_column_roles(table: Table, roles: ColumnRoles) -> ColumnRoles:
    """Narrow `roles.features` to one column of vectors, or to the numeric columns. An index column may become the id.

    Raises `InputError` if the choice is ambiguous, or if a remaining column does not look like a feature.
    """
    samples = table.sample_columns()
    roles = _remove_index_columns(table, samples, roles)
    number_count = sum(samples[column].kind == "number" for column in roles.features)
    vector_columns = tuple(column for column in roles.features if samples[column].kind == "vector")
    if vector_columns:
        _check_vector_columns(table, samples, vector_columns, number_count)
        return replace(roles, features=vector_columns)
    for column in roles.features:
        _check_encoded_column(table, column, samples[column], number_count)
    features = tuple(column for column in roles.features if samples[column].kind in ("number", "numeral"))
    empty_columns = tuple(column for column in roles.features if samples[column].kind == "empty")
    roles = replace(roles, features=features, empty_columns=empty_columns)
    problems = _describe_suspect_features(table, samples, roles)
    if problems:
        raise InputError(f"{table.name}: {'; '.join(problems[:_MAX_REPORTED_COLUMNS])}. {ROLE_REMEDY}")
    return replace(roles, class_candidates=_find_class_candidates(samples, roles))


def _remove_index_columns(table: Table, samples: list[ColumnSample], roles: ColumnRoles) -> ColumnRoles:
    """Without an id column, the first index column that is neither empty nor 0, 1, 2, ... becomes the id."""
    features = []
    id_column = roles.id
    for column in roles.features:
        sample = samples[column]
        if not table.is_index_column(column):
            features.append(column)
            continue
        is_row_number = sample.kind == "number" and (sample.numbers == range(len(sample.numbers))).all()
        if id_column is None and not is_row_number and sample.kind != "empty":
            id_column = column
    return replace(roles, features=tuple(features), id=id_column)


def _check_vector_columns(
    table: Table, samples: list[ColumnSample], vector_columns: tuple[int, ...], number_count: int
) -> None:
    """Raise `InputError` unless one column of vectors is clearly the features, rather than the numeric columns."""
    names = [table.column_names[column] for column in vector_columns]
    name = names[0]
    if len(names) > 1:
        raise InputError(
            f"{table.name} has several columns of lists: {format_name_list(names)}. "
            f"Choose with columns (--columns {name})."
        )
    width = samples[vector_columns[0]].width
    if width is not None and 0 < width <= number_count and not _VECTOR_NAME_PATTERN.fullmatch(name):
        raise InputError(
            f"{table.name} has lists of {width:,} numbers in column {name!r}, and {number_count:,} columns of "
            f"numbers. Choose the features with columns or drop_columns (--columns {name}, --drop-columns {name})."
        )


def _check_encoded_column(table: Table, column: int, sample: ColumnSample, number_count: int) -> None:
    """Raise `InputError` if an encoded column is named like a vector, or is as wide as the numeric columns."""
    if sample.kind != "encoded":
        return
    name = table.column_names[column]
    is_media = sample.example == "bytes" and _MEDIA_NAME_PATTERN.fullmatch(name)
    is_wide = (sample.width or 0) >= max(number_count, 2)
    if _VECTOR_NAME_PATTERN.fullmatch(name) or (is_wide and not is_media):
        raise InputError(
            f"{table.name}: {table.format_column(column)} holds {sample.example}, which may be the features. "
            f"{sample.remedy.format(name=name)}. To leave it out, pass --drop-columns {name}. "
            "(In Python, the flags are keywords: columns, drop_columns.)"
        )


def _describe_suspect_features(table: Table, samples: list[ColumnSample], roles: ColumnRoles) -> list[str]:
    """Return a phrase for each column in `roles.features` that does not look like a feature."""
    integer_columns = _IntegerColumns(table, samples, roles)
    problems = []
    for column in roles.features:
        sample = samples[column]
        if sample.kind == "numeral":
            problem: str | None = f"holds text such as {sample.example!r}, not plain numbers"
        else:
            problem = integer_columns.describe_role(column)
        if problem is not None:
            problems.append(f"{table.format_column(column)} {problem}")
    return problems


class _IntegerColumns:
    """The properties of the integer features that distinguish an id or a class from a measurement."""

    def __init__(self, table: Table, samples: list[ColumnSample], roles: ColumnRoles) -> None:
        self._table = table
        self._roles = roles
        numbers = {column: samples[column].numbers for column in roles.features}
        self._values = {
            column: values for column, values in numbers.items() if len(values) and (values == np.rint(values)).all()
        }
        self._increasing = {column for column, values in self._values.items() if _is_increasing(values)}
        self._distinct = {column for column, values in self._values.items() if _is_distinct(values)}
        self._balanced = {column for column, values in self._values.items() if _has_balanced_classes(values)}
        self._non_increasing = self._values.keys() - self._increasing
        # Ids and classes are written first or last, or second after an id.
        columns = (column for column, sample in enumerate(samples) if sample.kind != "empty")
        last_column = max((column for column in columns if not table.is_index_column(column)), default=0)
        self._edge_columns = {0, last_column}
        if 0 in self._increasing | self._distinct or 0 not in roles.features:
            self._edge_columns.add(1)

    def describe_role(self, column: int) -> str | None:
        """Return a phrase if `column` looks like a class or an id, by its name or else by its values."""
        if column not in self._values:
            return None
        if self._has_class_name(column):
            return "looks like a class"
        if ID_NAME_PATTERN.fullmatch(self._table.column_names[column]) or self._has_id_values(column):
            return "looks like a row id"
        return "looks like a class" if self._has_class_values(column) else None

    def _has_class_name(self, column: int) -> bool:
        names = self._table.column_names
        is_coordinate = names[column].lower() == "y" and len(self._values) > 1 and ("x" in names or "X" in names)
        return bool(LABEL_NAME_PATTERN.fullmatch(names[column])) and not is_coordinate

    def _has_id_values(self, column: int) -> bool:
        if self._roles.id is not None:
            return False
        is_edge = column in self._edge_columns
        return self._is_in_minority(column, self._increasing) or (
            is_edge and self._is_in_minority(column, self._distinct)
        )

    def _has_class_values(self, column: int) -> bool:
        if self._roles.label is not None or column not in self._edge_columns or column in self._increasing:
            return False
        if not (self._is_in_minority(column, self._non_increasing) or self._is_in_minority(column, self._balanced)):
            return False
        has_many_values = len(np.unique(self._values[column])) > MAX_CLASS_COUNT
        is_count = self._table.has_header and has_many_values and column not in self._balanced
        return not is_count

    def _is_in_minority(self, column: int, similar_columns: Collection[int]) -> bool:
        """A property marks an id or a class only if fewer than half of the other features also have it."""
        return column in similar_columns and 2 * (len(similar_columns) - 1) < len(self._roles.features) - 1


def _is_increasing(values: np.ndarray) -> bool:
    return len(values) >= _MIN_INCREASING_ROWS and bool((np.diff(values) > 0).all())


def _is_distinct(values: np.ndarray) -> bool:
    return len(np.unique(values)) == len(values) >= _MIN_DISTINCT_ROWS


def _has_balanced_classes(values: np.ndarray) -> bool:
    """Return whether `values` are a few consecutive integers from 0 or 1, with similar frequencies."""
    classes, counts = np.unique(values, return_counts=True)
    is_consecutive = classes[0] in (0, 1) and classes[-1] - classes[0] == len(classes) - 1 > 0
    is_balanced = counts.min() >= MIN_CLASS_ROWS and counts.max() <= _MAX_CLASS_SIZE_RATIO * counts.min()
    return bool(is_consecutive and is_balanced)


def _find_class_candidates(samples: list[ColumnSample], roles: ColumnRoles) -> tuple[ClassCandidate, ...]:
    """Return the first and last features, if they start with runs of integers and most other features do not."""
    feature_count = len(roles.features)
    if roles.label is not None or feature_count < 2:
        return ()
    numbers = [samples[column].numbers for column in roles.features]

    def is_candidate(index: int) -> bool:
        others = numbers[:index] + numbers[index + 1 :]
        return has_class_runs(numbers[index]) and 2 * sum(map(has_several_runs, others)) < len(others)

    def has_several_runs(values: np.ndarray) -> bool:
        return has_class_runs(values) and values[0] != values[-1]

    return tuple(
        ClassCandidate(index, float(numbers[index][0])) for index in (0, feature_count - 1) if is_candidate(index)
    )

"""Resolve the options `columns`, `drop_columns`, `label_column` and `id_column` to the columns of a table."""

import re
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any

from lakm_scale.display.text import format_name_list
from lakm_scale.errors import InputError
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.tabular.role_inference import infer_column_roles
from lakm_scale.formats.tabular.stored_columns import apply_stored_columns
from lakm_scale.formats.tabular.table import ColumnRoles, Table


def select_column_roles(table: Table, options: ReadOptions) -> ColumnRoles:
    """Return the roles that `options` assign. Without `columns`, the features are inferred from the other columns."""
    options = apply_stored_columns(table, options)
    label_column = resolve_single_column(table, options.label_column, "label_column")
    id_column = resolve_single_column(table, options.id_column, "id_column")
    excluded = {label_column, id_column, *_resolve_columns(table, options.drop_columns, "drop_columns")}
    selected = dict.fromkeys(_resolve_columns(table, options.columns, "columns"))
    if label_column is None and table.default_label_column not in excluded | selected.keys():
        label_column = table.default_label_column
        excluded.add(label_column)
    if id_column is None and table.default_id_column not in excluded | selected.keys():
        id_column = table.default_id_column
        excluded.add(id_column)
    candidates = range(len(table.column_names)) if options.columns is None else selected
    roles = ColumnRoles(tuple(column for column in candidates if column not in excluded), label_column, id_column)
    if options.columns is None:
        roles = infer_column_roles(table, roles)
    if not roles.features:
        raise InputError(
            f"{table.name} has no column of numbers left for features, among {format_name_list(table.column_names)}."
        )
    return roles


def match_column_roles(table: Table, first_table: Table, first_roles: ColumnRoles) -> ColumnRoles:
    """Return the roles of a later shard, `table`, whose header may list the columns of `first_table` in any order."""
    names = table.column_names
    first_names = first_table.column_names
    has_headers = table.has_header and first_table.has_header
    if names == first_names or (not has_headers and len(names) == len(first_names)):
        return first_roles
    if not has_headers or sorted(names) != sorted(first_names) or len(set(first_names)) < len(first_names):
        difference = f", and only one has {format_name_list(sorted(set(names) ^ set(first_names)))}"
        raise InputError(
            f"{table.name} has {len(names):,} columns, {first_table.name} has {len(first_names):,}"
            f"{difference if has_headers else ''}. All shards must have the same columns."
        )
    index_by_name = {name: index for index, name in enumerate(names)}
    new_indices = [index_by_name[name] for name in first_names]
    return replace(
        first_roles,
        features=tuple(new_indices[column] for column in first_roles.features),
        label=None if first_roles.label is None else new_indices[first_roles.label],
        id=None if first_roles.id is None else new_indices[first_roles.id],
        empty_columns=tuple(new_indices[column] for column in first_roles.empty_columns),
    )


def resolve_single_column(table: Table, selector: int | str | None, option: str) -> int | None:
    """Return the index of the one column that `selector` denotes. `option` names the selector in messages."""
    columns = _resolve_columns(table, selector, option)
    if selector is not None and len(columns) != 1:
        raise InputError(f"{option} must be one column of {table.name}, got {selector!r}.")
    return columns[0] if columns else None


def _resolve_columns(table: Table, selector: Any, option: str) -> list[int]:
    """Return the indices of the columns that `selector` denotes.

    An integer is an index. A string is a column name if there is one such; otherwise it is a comma-separated list, an
    inclusive range, "all", an index, or a name in another letter case. An iterable may contain any of these.
    """
    if selector is None:
        return []
    column_count = len(table.column_names)
    index_by_name: dict[str, int | None] = {}  # None for a name that is repeated
    for index, name in enumerate(table.column_names):
        index_by_name[name] = None if name in index_by_name else index

    def resolve_text(text: str) -> list[int]:
        if text in index_by_name:
            index = index_by_name[text]
            if index is None:
                raise InputError(f"{table.name} has several columns named {text!r}. Give {option} by position.")
            return [index]
        if "," in text:
            return resolve_item([item.strip() for item in text.split(",")])
        range_match = re.fullmatch(r"(?P<first>\d+)-(?P<last>\d*)", "0-" if text == "all" else text)
        if range_match:
            first = int(range_match["first"])
            last = int(range_match["last"] or column_count - 1)
            if first <= last < column_count:
                return list(range(first, last + 1))
        elif re.fullmatch(r"-?\d+", text):
            return resolve_item(int(text))
        else:
            similar_names = [name for name in index_by_name if name.casefold() == text.casefold()]
            if len(similar_names) == 1:
                return resolve_text(similar_names[0])
        raise _make_unknown_column_error(table, text, option)

    def resolve_item(item: Any) -> list[int]:
        if isinstance(item, str):
            return resolve_text(item)
        if isinstance(item, Integral) and -column_count <= int(item) < column_count:
            return [int(item) % column_count]
        if isinstance(item, Iterable):
            return [column for element in item for column in resolve_item(element)]
        raise _make_unknown_column_error(table, item, option)

    return resolve_item(selector)


def _make_unknown_column_error(table: Table, selector: Any, option: str) -> InputError:
    header = f"named {format_name_list(list(map(repr, table.column_names)))}" if table.has_header else "and no header"
    return InputError(
        f"{option}: {table.name} has no column {selector!r}. It has {len(table.column_names):,}, counted from 0, "
        f"{header}."
    )

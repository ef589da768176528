"""The columns that a store was converted from, as the defaults for a table that is appended to it."""

from dataclasses import dataclass, field, replace
from typing import Any

from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.tabular.table import Table


@dataclass(frozen=True)
class AppendOptions(ReadOptions):
    """The options of an append, with the `table_metadata` of the store."""

    stored_columns: dict[str, Any] = field(default_factory=dict)


def apply_stored_columns(table: Table, options: ReadOptions) -> ReadOptions:
    """Return `options` with the store's features, label and id wherever they name none and `table` has those columns.

    Options that select features replace all three. A table without a header must have the same number of columns.
    If `table` has a new column, its features are inferred, so that a new feature is refused instead of dropped.
    """
    if not isinstance(options, AppendOptions) or options.columns is not None or options.drop_columns is not None:
        return options
    stored = options.stored_columns
    names = table.column_names
    role_names = {role: stored[role] for role in ("label_column", "id_column") if stored.get(role) is not None}
    dropped_names = stored.get("dropped_columns", ())
    stored_names = {*stored["feature_columns"], *dropped_names, *role_names.values()}
    index_by_name = {name: index for index, name in enumerate(names)}
    is_same_layout = table.has_header == stored["header"] and (table.has_header or len(names) == len(stored_names))
    if (
        not is_same_layout
        or len(index_by_name) < len(names)
        or not index_by_name.keys() >= {*stored["feature_columns"]}
    ):
        return options
    roles: dict[str, Any] = {
        role: index_by_name.get(name) for role, name in role_names.items() if getattr(options, role) is None
    }
    if any(name not in stored_names and not table.is_index_column(index) for index, name in enumerate(names)):
        return replace(
            options, drop_columns=[index_by_name[name] for name in dropped_names if name in index_by_name], **roles
        )
    return replace(options, columns=[index_by_name[name] for name in stored["feature_columns"]], **roles)

"""Give the shards of a table one schema, and give its columns names that an output does not use."""

from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa

from lakm_scale.errors import InputError

_RENAMED_PREFIX = "source_"


def unify_schemas(schemas: Sequence[tuple[str, pa.Schema]], text_columns: Collection[str]) -> pa.Schema:
    """Return a schema that represents the values of each (shard name, schema), without the metadata of any.

    Those of `text_columns` that have incompatible types become text. For other columns this raises `InputError`.
    """
    types: dict[str, pa.DataType] = {}
    for shard_name, schema in schemas:
        for field in schema:
            new_type = _get_sortable_type(field.type)
            old_type = types.setdefault(field.name, new_type)
            if old_type == new_type:
                continue
            try:
                pair = [pa.schema([(field.name, candidate)]) for candidate in (old_type, new_type)]
                types[field.name] = pa.unify_schemas(pair, promote_options="permissive").field(0).type
            except pa.ArrowException:
                if field.name not in text_columns:
                    raise InputError(
                        f"{shard_name}: column {field.name!r} holds {new_type}, but earlier rows hold {old_type}. "
                        "Write it with one type in all shards."
                    ) from None
                types[field.name] = pa.large_string()
    return pa.schema(types)


def _get_sortable_type(data_type: pa.DataType) -> pa.DataType:
    """Replace dictionaries and views, whose slices reference the values of all rows, with plain types."""
    if pa.types.is_dictionary(data_type):
        return _get_sortable_type(data_type.value_type)
    if pa.types.is_struct(data_type):
        return pa.struct([field.with_type(_get_sortable_type(field.type)) for field in data_type])
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        value_field = data_type.value_field.with_type(_get_sortable_type(data_type.value_type))
        return pa.list_(value_field) if pa.types.is_list(data_type) else pa.large_list(value_field)
    if pa.types.is_string_view(data_type):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(data_type) else data_type


def conform_table(table: pa.Table, schema: pa.Schema, shard_name: str) -> pa.Table:
    """Order and cast the columns of `table` as in `schema`, from `unify_schemas`. A missing column is null."""
    if table.schema == schema:
        return table
    columns = []
    present_names = set(table.column_names)
    for field in schema:
        try:
            column = table[field.name] if field.name in present_names else pa.nulls(len(table), field.type)
            columns.append(_cast_column(column, field.type))
        except pa.ArrowException as error:
            raise InputError(
                f"{shard_name}: column {field.name!r} cannot be converted to {field.type}, its type in other rows "
                f"({error}). Write it with one type in all shards."
            ) from None
    return pa.table(columns, schema=schema)


def _cast_column(column: pa.ChunkedArray, data_type: pa.DataType) -> pa.ChunkedArray:
    if not pa.types.is_dictionary(column.type):
        return column.cast(data_type)
    # Arrow cannot decode a dictionary of views, as Polars has, before its values are cast.
    return pa.chunked_array(
        [chunk.dictionary.cast(data_type).take(chunk.indices) for chunk in column.chunks], data_type
    )


def find_renamed_columns(names: Sequence[str], reserved_names: Collection[str]) -> Mapping[str, str]:
    """Return a new name for each of `names` that is in the lowercase `reserved_names`, whatever its letter case.

    Case is ignored because SQL engines ignore it.
    """
    used_names = {*reserved_names, *map(str.lower, names)}
    new_names = {}
    for name in names:
        if name.lower() in reserved_names:
            new_name = name
            while new_name.lower() in used_names:
                new_name = _RENAMED_PREFIX + new_name
            used_names.add(new_name.lower())
            new_names[name] = new_name
    return new_names

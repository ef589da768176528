"""Give the input of an append the columns of its store as defaults."""

import copy

from lakm_scale.formats.tabular.stored_columns import AppendOptions
from lakm_scale.store.input_source import InputKind, JobInputs
from lakm_scale.store.reader import Store


def inherit_store_columns(store: Store, inputs: JobInputs) -> JobInputs:
    """Return `inputs` with options that select the columns of `store`, if that was converted from a table."""
    metadata = store.manifest.table_metadata
    if not metadata.keys() >= {"header", "feature_columns"} or inputs.points.kind is InputKind.STORE:
        return inputs
    options = AppendOptions(**vars(inputs.options), stored_columns=metadata)
    return copy.replace(inputs, points=copy.replace(inputs.points, options=options))

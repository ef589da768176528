"""The labels of a Dask frame, as a Dask Series with its partitions and its index.

Each computation of a shuffle or a merge orders the rows of a partition differently, and numbers them anew. Neither a
position nor the index then identifies a row, so each partition is labeled from its own values, in the user's graph.
"""

from copy import replace
from dataclasses import dataclass
from typing import Any

import numpy as np

from lakm_scale.dask_compat import get_meta
from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.errors import InputError
from lakm_scale.formats.opening import open_object_reader
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.tabular.table_reader import TableReader
from lakm_scale.pairing.dask_staging import has_unstable_row_order
from lakm_scale.pipeline.fitted_model import FittedModel
from lakm_scale.pipeline.inputs import adapt_input_to_model
from lakm_scale.pipeline.job_options import JobOptions
from lakm_scale.pipeline.predict import predict_labels
from lakm_scale.pipeline.report import Report
from lakm_scale.store.labels import LabelArray, decode_labels, encode_classes

_SERIES_NAME = "cluster"
# With any of these set, a row's label in a fit depends on the other rows, so `predict` cannot reproduce it.
_CONSTRAINT_PARAMETERS = ("max_cluster_size", "max_changed_fraction")


@dataclass(frozen=True, eq=False)
class FrameFit:
    """A fit on a Dask frame, as it was when the fit ended."""

    model: FittedModel
    frame: Any
    job: JobOptions
    read_options: ReadOptions

    def build_labels(self) -> Any:
        """Return the labels of the fit as a Dask Series."""
        parameters = self.model.parameters.to_dict()
        is_constrained = any(parameters.get(name) is not None for name in _CONSTRAINT_PARAMETERS)
        # `predict` may differ in rows at exactly the outlier radius, or that an approximate search misses.
        is_inexact = bool(self.model.n_outliers) or parameters.get("assignment") == "approximate"
        if (is_constrained or is_inexact) and not has_unstable_row_order(self.frame):
            assert self.model.labels is not None
            return _attach_stored_labels(self.frame, self.model.labels)
        if is_constrained:
            raise InputError(
                f"With {' or '.join(_CONSTRAINT_PARAMETERS)}, labels_ pairs with the rows by position, but X is "
                "shuffled into another order by each computation. Call X = X.persist() before the fit."
            )
        return predict_frame(self.model, self.frame, self.job, self.read_options)


def is_complete_dask_frame(X: Any, read_options: ReadOptions) -> bool:
    """Return whether `X` is a Dask frame of which every row is read."""
    return hasattr(X, "npartitions") and hasattr(X, "columns") and read_options.max_rows is None


def predict_frame(model: FittedModel, frame: Any, job: JobOptions, read_options: ReadOptions) -> Any:
    """Return the lazy predictions for a Dask `frame`. Only its first rows are computed, to check its columns."""
    import dask

    reader = open_object_reader(frame, read_options)
    assert isinstance(reader, TableReader)
    names = reader.get_table_metadata()["feature_columns"]
    header = OpenedInput(reader.name, (), reader.n_features, reader.dtype)
    adapt_input_to_model(model, header, names if len(names) == reader.n_features else None, job)
    parameters: Any = model.parameters
    if parameters.USES_PREDICTIONS:
        parameters = replace(parameters, init=None)
    predictor = _PartitionPredictor(
        replace(model, parameters=parameters, centers=model.centers.copy(), labels=None, report=Report()),
        replace(job, client=None, n_jobs=1, progress=False),
        replace(read_options, columns=reader.roles.features, drop_columns=None, label_column=None, id_column=None),
    )
    # As a node of the graph, the model is sent to each worker once instead of with each task.
    predictor_node = dask.delayed(predictor, traverse=False, pure=False)
    return frame.map_partitions(_predict_partition, predictor_node, meta=_make_meta(frame, model.classes))


@dataclass(frozen=True, eq=False)
class _PartitionPredictor:
    model: FittedModel
    job: JobOptions
    read_options: ReadOptions


def _predict_partition(partition: Any, predictor: _PartitionPredictor) -> Any:
    model = predictor.model
    if not len(partition):
        return _to_series(_make_empty_labels(model.classes), partition.index)
    try:
        (batch,) = open_object_reader(partition, predictor.read_options).iter_batches(len(partition))
        prediction = predict_labels(
            model, batch.points, job=predictor.job, compute_sizes=False, validate_array=np.asarray
        )
    except InputError as error:
        raise InputError(f"In the partition that starts at index {partition.index[0]}: {error}") from None
    return _to_series(prediction.labels[:], partition.index)


def _attach_stored_labels(frame: Any, labels: LabelArray) -> Any:
    import dask

    bounds = np.cumsum([0, *frame.map_partitions(len).compute()])
    labels_node = dask.delayed(_StoredLabels(labels, bounds), traverse=False, pure=False)
    return frame.map_partitions(_read_partition_labels, labels_node, meta=_to_series(labels[:0], _get_index(frame)))


@dataclass(frozen=True, eq=False)
class _StoredLabels:
    labels: LabelArray
    bounds: np.ndarray  # (n_partitions + 1,) the first row of each partition


def _read_partition_labels(partition: Any, stored: _StoredLabels, partition_info: Any = None) -> Any:
    bounds = stored.bounds[partition_info["number"] :][:2].tolist()
    if len(bounds) < 2 or bounds[1] - bounds[0] != len(partition) or stored.bounds[-1] != len(stored.labels):
        raise InputError("The partitions of X differ from those of the fit. Call X = X.persist() before the fit.")
    return _to_series(stored.labels[bounds[0] : bounds[1]], partition.index)


def _make_empty_labels(classes: np.ndarray) -> np.ndarray:
    return decode_labels(encode_classes(classes)[:0], classes)


def _get_index(frame: Any) -> Any:
    return get_meta(frame).index


def _make_meta(frame: Any, classes: np.ndarray) -> Any:
    return _to_series(_make_empty_labels(classes), _get_index(frame))


def _to_series(labels: np.ndarray, index: Any) -> Any:
    import pandas as pd

    return pd.Series(labels, index, name=_SERIES_NAME)

"""`BaseClusterer`, which converts between scikit-learn's estimator interface and the functions of `pipeline`."""

from copy import replace
from dataclasses import fields
from functools import cache, cached_property
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import validate_data

from lakm_scale.dataset.label_output import to_user_labels
from lakm_scale.dataset.preprocessing import Preprocessing
from lakm_scale.display.templating import render_template
from lakm_scale.errors import InputError
from lakm_scale.estimators.frame_labels import FrameFit, is_complete_dask_frame, predict_frame
from lakm_scale.formats.objects import get_column_names
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.io.locations import LocationLike, resolve_location
from lakm_scale.pipeline.fitted_model import FittedModel
from lakm_scale.pipeline.fitting.fit import fit_model, plan_fit
from lakm_scale.pipeline.fitting.planning import Plan
from lakm_scale.pipeline.initial_centers import build_model_from_centers
from lakm_scale.pipeline.inputs import validate_numeric_array
from lakm_scale.pipeline.job_options import JobOptions
from lakm_scale.pipeline.model_io import read_model, save_model
from lakm_scale.pipeline.nearest_centers import find_nearest_centers
from lakm_scale.pipeline.parameters import DEFAULT_METRIC, Parameters
from lakm_scale.pipeline.predict import compute_cost, compute_distances, predict_labels
from lakm_scale.pipeline.report import Report
from lakm_scale.store.input_source import DEFAULT_READ_OPTIONS, classify_inputs
from lakm_scale.store.labels import LabelArray
from lakm_scale.store.model_labels import record_label_origin, resolve_model_labels

# The attribute that holds each optional field of `FittedModel`. It is absent while the field is None.
_OPTIONAL_ATTRIBUTES = {
    "labels": "_labels",
    "preprocessing": "_preprocessing",
    "inertia": "inertia_",
    "radius": "radius_",
    "n_outliers": "n_outliers_",
    "header_names": "columns_in_",
    "frame_names": "feature_names_in_",
    "directory": "_directory",
}
_FITTED_ATTRIBUTES = (
    "cluster_centers_",
    "classes_",
    "report_",
    "n_features_in_",
    "n_iter_",
    "alpha_",
    "metric_",
    "labels_",
    "_fitted_centers",
    "_frame_fit",
    *_OPTIONAL_ATTRIBUTES.values(),
)


def export_from_package[Estimator: type](estimator_class: Estimator) -> Estimator:
    """Make pickles refer to `lakm_scale.<class name>`, so that they load after the defining module has moved."""
    estimator_class.__module__ = "lakm_scale"
    return estimator_class


@cache
def _list_field_names(data_class: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(data_class))


class BaseClusterer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """The methods of all estimators. A subclass sets `_parameter_class`, and stores its parameters in `__init__`.

    The attributes are the only state. Each call builds frozen values from them, so `set_params` and assignments to
    fitted attributes such as `cluster_centers_` take effect on the next call.
    """

    _parameter_class: ClassVar[type[Parameters]]

    on_nonfinite: str
    client: Any
    cluster_centers_: np.ndarray
    classes_: np.ndarray
    report_: Report
    _labels: LabelArray
    _preprocessing: Preprocessing

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        labels_out: LocationLike | None = None,
        overwrite: bool = False,
        **read_options: Any,
    ) -> Self:
        """Find the centers, and label every row with its nearest center.

        Parameters
        ----------
        X : numeric array-like of shape (n_samples, n_features), store or path
            It is never modified, and a store or file is never loaded entirely.
        y : array-like of shape (n_samples,), path or fitted estimator, optional
            The predicted cluster of each row; by default a store's own labels. -1 or null means no prediction.
            A model or its directory gives its labels; rows appended to its store since have no prediction.
            `ThresholdedKMeans` and `KCenter` ignore predictions.
        sample_weight : non-negative float array-like of shape (n_samples,) or path, optional
            A row of weight w counts as w rows, also toward `n_outliers`.
        labels_out : path, optional
            Write `labels_` here as a Zarr array, instead of to scratch space that is deleted with the estimator. An
            interrupted fit keeps its checkpoints next to this path, and resumes when it is run again.
        overwrite : bool, default False
            Whether to replace an existing label array at `labels_out`.
        **read_options
            Options for reading a file, as for `convert`.

        Returns
        -------
        self
            If the fit raises, the estimator is left unfitted.
        """
        parameters = self._get_parameters()
        options = ReadOptions(**read_options)
        if y is self:  # the next step deletes its labels
            y = resolve_model_labels(self, None)
        self._clear_fitted_state()
        try:
            model = fit_model(
                parameters,
                X,
                y,
                sample_weight,
                job=self.get_job_options(),
                read_options=options,
                labels_out=labels_out,
                overwrite=overwrite,
                validate_array=self._validate_fit_array,
            )
        except BaseException:
            self._clear_fitted_state()  # `validate_data` has set the feature attributes
            raise
        self._set_fitted_state(model)
        if is_complete_dask_frame(X, options):
            if isinstance(y, str) and parameters.USES_PREDICTIONS:  # it may name a column, which is then no feature
                options = classify_inputs(X, y, options=options).options
            snapshot = replace(model, centers=model.centers.copy())
            self._frame_fit = FrameFit(snapshot, X.copy(), self.get_job_options(), options)
        return self

    def plan(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        labels_out: LocationLike | None = None,
        overwrite: bool = False,
        **read_options: Any,
    ) -> Plan:
        """Estimate the passes, bytes read, scratch space and memory of `fit` with the same arguments.

        It reads no point and changes nothing, and raises every error that `fit` would raise before it reads a point.
        """
        return plan_fit(
            self._get_parameters(),
            X,
            y,
            sample_weight,
            job=self.get_job_options(),
            read_options=ReadOptions(**read_options),
            labels_out=labels_out,
            overwrite=overwrite,
            validate_array=self._copy_shallow()._validate_fit_array,  # it sets attributes
        )

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None, **options: Any) -> Any:
        """Fit, and return `labels_`. The arguments are those of `fit`, including `y`."""
        if not self._get_parameters().writes_labels:
            raise InputError("fit_predict needs compute_labels=True. Call fit to find only the centers.")
        return self.fit(X, y, sample_weight, **options).labels_

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None, **options: Any) -> Any:
        """Fit, and return `transform(X)`. The arguments are those of `fit`, including `y`."""
        read_options = {name: value for name, value in options.items() if name not in ("labels_out", "overwrite")}
        if isinstance(y, str) and y in (get_column_names(X) or ()):
            read_options["label_column"] = y
        return self.fit(X, y, sample_weight, **options).transform(X, **read_options)

    def predict(
        self,
        X: Any,
        *,
        seeds: Any = None,
        labels_out: LocationLike | None = None,
        overwrite: bool = False,
        **read_options: Any,
    ) -> Any:
        """Return the label of each row's nearest center.

        Parameters
        ----------
        X : numeric array-like of shape (n_samples, n_features), store or path
        seeds : array-like of shape (n_samples,), path or fitted estimator, optional
            Earlier labels of the rows, given as `y` is to `fit`; by default a store's own labels. They speed up
            `assignment="approximate"`. Wrong or unknown ones cost time, not recall.
        labels_out : path, optional
            Also write the labels here, as a Zarr array.
        overwrite : bool, default False
            Whether to replace an existing label array at `labels_out`.
        **read_options
            Options for reading a file, as for `convert`.

        Returns
        -------
        array of shape (n_samples,)
            Values of `classes_`, or -1 for a skipped row or an outlier. It is a NumPy array if `X` is in memory, a
            Dask Series with the partitions and the index of `X` if that is a Dask frame, and otherwise a Dask array.
        """
        model = self.to_fitted_model()
        options = self._get_call_options(read_options)
        is_frame = is_complete_dask_frame(X, options["read_options"])
        if is_frame and seeds is not None:
            raise InputError("The partitions of a Dask frame are labeled without seeds. Omit them, or convert X.")
        if not is_frame or labels_out is not None:
            result = predict_labels(
                model, X, seeds=seeds, labels_out=labels_out, overwrite=overwrite, compute_sizes=False, **options
            )
            if not is_frame:
                return to_user_labels(result.labels)
        return predict_frame(model, X, options["job"], options["read_options"])

    def find_nearest_centers(
        self, X: Any, n_centers: int = 1, *, seeds: Any = None, **read_options: Any
    ) -> tuple[Any, Any]:
        """Return the nearest centers of each row and their distances, without computing all distances.

        Parameters
        ----------
        X, seeds, **read_options
            As for `predict`.
        n_centers : int, default 1
            From 1 to the number of clusters.

        Returns
        -------
        labels : array of shape (n_samples, n_centers)
            Values of `classes_`, nearest first, also for an outlier; -1 for a skipped row.
        distances : float64 array of shape (n_samples, n_centers)
            Those of `transform`. Both are NumPy arrays if `X` is in memory, and otherwise Dask arrays.
        """
        options = self._get_call_options(read_options)
        return find_nearest_centers(self.to_fitted_model(), X, n_centers, seeds=seeds, **options)

    def transform(self, X: Any, **read_options: Any) -> Any:
        """Return the distance from each row to each center.

        Parameters
        ----------
        X : numeric array-like of shape (n_samples, n_features), store or path
        **read_options
            Options for reading a file, as for `convert`.

        Returns
        -------
        float array of shape (n_samples, n_clusters)
            NaN for a skipped row. It is a NumPy array if `X` is in memory, and otherwise a Dask array.
        """
        return compute_distances(self.to_fitted_model(), X, **self._get_call_options(read_options))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, **read_options: Any) -> float:
        """Return the negative cost of `X` under the fitted centers. The arguments are as in `fit`; `y` is ignored."""
        return -compute_cost(self.to_fitted_model(), X, sample_weight, **self._get_call_options(read_options))

    @cached_property
    def labels_(self) -> Any:
        """The label of each row, in input order, as the type that `predict` returns for the input of the fit."""
        if "_labels" not in vars(self):
            raise AttributeError("labels_ is set by a fit with compute_labels=True")
        if "_frame_fit" in vars(self):
            return self._frame_fit.build_labels()
        labels = to_user_labels(self._labels)
        if not isinstance(labels, np.ndarray):
            record_label_origin(labels, self.report_)
        return labels

    def save(
        self, path: LocationLike, *, overwrite: bool = False, storage_options: dict[str, Any] | None = None
    ) -> None:
        """Write `centers.npy`, `report.json` and any `labels.zarr` to a directory that `load` and `lakm predict` read.

        Parameters
        ----------
        path : local path or object storage URL
        overwrite : bool, default False
            Whether to replace an existing saved model. Other directories are never replaced.
        storage_options : dict, optional
            fsspec options for a URL.
        """
        model = self.to_fitted_model()
        saved_labels = save_model(model, resolve_location(path, storage_options), overwrite).labels
        if saved_labels is not None and saved_labels is not model.labels:
            self._labels = saved_labels
            self.__dict__.pop("labels_", None)

    @classmethod
    def load(cls, path: LocationLike, *, storage_options: dict[str, Any] | None = None) -> Self:
        """Read a model of this class that `save` or `lakm fit` wrote. The parameters are those of `load_model`."""
        directory = resolve_location(path, storage_options)
        model = read_model(directory)
        # A user's subclass inherits the attribute. It is saved as its base class, so it cannot be restored.
        if type(model.parameters) is not vars(cls).get("_parameter_class"):
            raise InputError(f"{directory} holds a {model.parameters.ESTIMATOR_NAME}. Open it with load_model.")
        return cls.from_fitted_model(model)

    @classmethod
    def from_centers(
        cls, centers: Any, classes: Any = None, *, storage_options: dict[str, Any] | None = None, **parameters: Any
    ) -> Self:
        """Return an estimator that predicts with the given centers, without a fit.

        Parameters
        ----------
        centers : float array of shape (n_clusters, n_features), path or fitted estimator
        classes : array-like of shape (n_clusters,), optional
            A distinct label for each center. By default a file's `label` column, or else the indices.
        storage_options : dict, optional
            fsspec options for a URL.
        **parameters
            Those of the estimator, such as `metric` and `assignment`.
        """
        estimator = cls(**parameters)
        model = build_model_from_centers(estimator._get_parameters(), centers, classes, storage_options)
        estimator.set_params(n_clusters=len(model.centers))
        estimator._set_fitted_state(model)
        return estimator

    @classmethod
    def from_fitted_model(cls, model: FittedModel) -> Self:
        """Return an estimator with the parameters and the fitted attributes of `model`."""
        parameters: dict[str, Any] = model.parameters.to_dict() | {"on_nonfinite": model.on_nonfinite}
        estimator = cls(**parameters)
        estimator._set_fitted_state(model)
        return estimator

    def to_fitted_model(self) -> FittedModel:
        """Return the current parameters and fitted attributes as frozen data. Raises `NotFittedError` before `fit`."""
        if not hasattr(self, "cluster_centers_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        centers = self._get_preprocessed_centers()
        metric = getattr(self, "metric_", getattr(self, "metric", "auto"))
        optional_fields: dict[str, Any] = {
            field: getattr(self, attribute, None) for field, attribute in _OPTIONAL_ATTRIBUTES.items()
        }
        if optional_fields["header_names"] is not None:
            optional_fields["frame_names"] = None  # `feature_names_in_` is a copy of the header
        # The defaults serve an estimator whose centers were assigned rather than fitted.
        return FittedModel(
            parameters=self._get_parameters(),
            centers=centers,
            classes=np.asarray(self.classes_) if hasattr(self, "classes_") else np.arange(len(centers)),
            report=self.report_ if hasattr(self, "report_") else Report(),
            metric=DEFAULT_METRIC if metric == "auto" else metric,
            on_nonfinite=self.on_nonfinite,
            alpha=getattr(self, "alpha_", None),
            **optional_fields,
        )

    def get_job_options(self) -> JobOptions:
        """Return the current values of the parameters that control how a job runs."""
        return JobOptions(**self._get_field_values(JobOptions))

    def _get_preprocessed_centers(self) -> np.ndarray:
        """Return the centers of the fit bit for bit, unless `cluster_centers_` has been changed since."""
        centers = np.asarray(self.cluster_centers_)
        preprocessing = getattr(self, "_preprocessing", None)
        if preprocessing is None:
            return centers
        if np.array_equal(preprocessing.restore_units(self._fitted_centers), centers):
            return self._fitted_centers
        return preprocessing.transform_centers(centers)

    def _get_parameters(self) -> Parameters:
        """Unlike `get_params`, this ignores the signature of a subclass's `__init__`."""
        return self._parameter_class(**self._get_field_values(self._parameter_class))

    def _get_field_values(self, data_class: type) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _list_field_names(data_class)}

    def _get_call_options(self, read_options: dict[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments that all functions of `pipeline.predict` take."""
        return {
            "job": self.get_job_options(),
            # Validating the options would take a tenth of the time of a small prediction.
            "read_options": ReadOptions(**read_options) if read_options else DEFAULT_READ_OPTIONS,
            "validate_array": self._validate_predict_array,
        }

    def _set_fitted_state(self, model: FittedModel) -> None:
        self.cluster_centers_ = model.user_centers
        if model.preprocessing is not None:
            self._fitted_centers = model.centers
        self.classes_ = model.classes
        self.report_ = model.report
        self.n_features_in_ = model.n_features
        self.n_iter_ = model.n_iterations
        if model.header_names is not None:
            self.feature_names_in_ = model.header_names.astype(object)
        if model.parameters.USES_PREDICTIONS:
            self.alpha_ = model.alpha
            self.metric_ = model.metric
        for field, attribute in _OPTIONAL_ATTRIBUTES.items():
            if (value := getattr(model, field)) is not None:
                setattr(self, attribute, value)

    def _clear_fitted_state(self) -> None:
        """Delete only this class's attributes: a subclass may have set its own before it called `fit`."""
        for attribute in _FITTED_ATTRIBUTES:
            self.__dict__.pop(attribute, None)

    def _validate_fit_array(self, X: Any) -> Any:
        return validate_data(self, X, reset=True, ensure_all_finite=False)

    def _validate_predict_array(self, X: Any) -> Any:
        """`validate_data` takes longer than labeling a small array, so an array that it would return as is skips it."""
        is_numeric_matrix = type(X) is np.ndarray and X.ndim == 2 and X.size > 0 and X.dtype.kind in "fiu"
        n_features = getattr(self, "n_features_in_", None)
        has_header_names = hasattr(self, "columns_in_")
        has_frame_names = hasattr(self, "feature_names_in_") and not has_header_names
        if is_numeric_matrix and X.shape[1] == n_features and not has_frame_names:
            return X
        if has_header_names:  # the pipeline compares those, and accepts an array without a warning
            return validate_numeric_array(X)
        return validate_data(self, X, reset=False, ensure_all_finite=False)

    def _copy_shallow(self) -> Self:
        """Unlike `copy.copy`, this bypasses `__getstate__`, which may read all labels."""
        duplicate = type(self).__new__(type(self))
        duplicate.__dict__.update(vars(self))
        return duplicate

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def __sklearn_clone__(self) -> Self:
        """A Dask client cannot be copied, so clones use the same one."""
        without_client = self._copy_shallow()
        without_client.client = None
        clone = BaseEstimator.__sklearn_clone__(without_client)
        clone.client = self.client  # a subclass need not have it among its parameters
        return clone

    def __getstate__(self) -> dict[str, Any]:
        """Return the state without a connection, and with plain values instead of internal classes."""
        state = dict(super().__getstate__())
        state.pop("labels_", None)
        state.pop("_frame_fit", None)
        if not isinstance(self.client, str):
            state["client"] = None
        if isinstance(state.get("report_"), Report):
            state["report_"] = self.report_.to_json()
        if "_labels" in state:
            state["_labels"] = self._labels.to_plain_data()
        if "_preprocessing" in state:
            state["_preprocessing"] = self._preprocessing.to_json()
            # A release that would ignore the preprocessing finds no centers, and raises `NotFittedError`.
            state["_user_centers"] = state.pop("cluster_centers_")
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of an earlier release lacks the parameters that were added since.
        state = {field.name: field.default for field in fields(self._parameter_class)} | state
        if "_preprocessing" in state:
            state["_preprocessing"] = Preprocessing.from_json(state["_preprocessing"])
            state["cluster_centers_"] = state.pop("_user_centers")
        if "report_" in state:
            state["report_"] = Report.from_json(state["report_"])
        if "_labels" in state:
            state["_labels"] = LabelArray.from_plain_data(state["_labels"])
        super().__setstate__(state)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        """In a notebook, a fitted estimator shows its report instead of scikit-learn's diagram."""
        if not hasattr(self, "report_"):
            return super()._repr_mimebundle_(**options)
        name = type(self).__name__
        return {
            "text/plain": f"{name}\n{self.report_}",
            "text/html": render_template("estimator.html", name=name, report_html=self.report_._repr_html_()),
        }

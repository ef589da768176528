"""`Plots`, the public plotting interface."""

import os
from collections.abc import Callable, Sequence
from copy import replace
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.io.locations import LocationLike, resolve_location
from lakm_scale.pipeline.fitted_model import FittedModel, as_fitted_model
from lakm_scale.pipeline.job_options import JobOptions
from lakm_scale.pipeline.model_io import read_model
from lakm_scale.pipeline.report_page import resolve_report_location, write_page
from lakm_scale.plotting.cluster_profiles import build_cluster_profiles
from lakm_scale.plotting.plot_sample import PlotSample, index_by_label
from lakm_scale.store.path_overlap import check_no_overlap

_NEIGHBORHOOD_SIZE = 6


class _PlotInput(NamedTuple):
    X: Any
    y: Any
    sample_weight: Any
    read_options: dict[str, Any]


class Plots:
    """Plots of a fit, drawn from its report and from one small sample of rows that is read on first use.

    A plot that does not apply to the fit raises `InputError`.

    Parameters
    ----------
    model : fitted estimator or path
        A path is the directory of a saved model.
    X : numeric array of shape (n_samples, n_features), or any other input of `fit`, optional
        By default, the store that the model was fitted on.
    y : array of shape (n_samples,), or any other labels that `fit` accepts, optional
        The predicted labels that were passed to `fit`.
    sample_weight : float array of shape (n_samples,), or any other weights that `fit` accepts, optional
        The weights that were passed to `fit`.
    **read_options
        The options for reading `X`, as in `fit`.
    """

    def __init__(
        self, model: Any, X: Any = None, y: Any = None, sample_weight: Any = None, **read_options: Any
    ) -> None:
        require_matplotlib()
        if isinstance(model, str | os.PathLike):
            model = read_model(resolve_location(model, read_options.get("storage_options")))
        if isinstance(model, FittedModel):
            self._model = model
            self._job = JobOptions(on_nonfinite=model.on_nonfinite)
        else:
            self._model = model.to_fitted_model()
            self._job = model.get_job_options()
        self._model_argument = model
        self._input = _PlotInput(X, y, sample_weight, read_options)
        self._report = self._model.report
        self._drawing = import_module("lakm_scale.plotting.figures")

    @classmethod
    def from_plot_sample(cls, model: FittedModel, plot_sample: PlotSample) -> Self:
        """Return plots that are drawn from `plot_sample`, and never read an input."""
        plots = cls(model)
        plots._plot_sample = plot_sample
        return plots

    def alphas(self, *, ax: Any = None) -> Any:
        """Plot the cost at each candidate value of alpha, and mark the chosen one.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Axes to draw on. By default a new figure is created.

        Returns
        -------
        matplotlib.figure.Figure
        """
        return self._draw_plot(self._drawing.draw_alphas, ax, self._report)

    def agreement(self, *, ax: Any = None) -> Any:
        """Plot the percentage of each predicted cluster that is assigned to each final cluster.

        With more than 20 clusters, only those with the most changed labels are shown.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Axes to draw on. By default a new figure is created.

        Returns
        -------
        matplotlib.figure.Figure
        """
        return self._draw_plot(self._drawing.draw_agreement, ax, self._plot_sample)

    def projection(self, labels: Sequence[Any] | np.ndarray | None = None, *, ax: Any = None) -> Any:
        """Plot rows, centers and changed labels in two dimensions.

        Parameters
        ----------
        labels : sequence of elements of `model.classes_`, optional
            The final clusters to show. By default, all.
        ax : matplotlib.axes.Axes, optional
            Axes to draw on. By default a new figure is created.

        Returns
        -------
        matplotlib.figure.Figure
        """
        # Features that are drawn as they are have their own units. More are projected where distances are measured.
        model, plot_sample = self._restore_units() if self._model.n_features <= 2 else (self._model, self._plot_sample)
        requested_labels = np.ravel(self._model.classes if labels is None else labels).tolist()
        clusters = np.unique([self._resolve_cluster(label) for label in requested_labels])
        draw = self._drawing.draw_projection
        return self._draw_plot(draw, ax, plot_sample, model.centers, clusters, self._feature_names)

    def neighbours(self, label: Any = None, *, ax: Any = None) -> Any:
        """Plot the `projection` of one cluster and its five nearest clusters.

        Parameters
        ----------
        label : element of `model.classes_`, optional
            The cluster. By default, the one with the most changed labels or, if none changed, the largest.
        ax : matplotlib.axes.Axes, optional
            Axes to draw on. By default a new figure is created.

        Returns
        -------
        matplotlib.figure.Figure
        """
        centers = self._model.centers
        distances = np.linalg.norm(centers - centers[self._resolve_cluster(label)], axis=1)
        return self.projection(self._model.classes[np.argsort(distances)[:_NEIGHBORHOOD_SIZE]], ax=ax)

    def window(self, label: Any = None, feature: int | str | None = None, *, ax: Any = None) -> Any:
        """Plot a histogram of one feature in one predicted cluster, with the window that the method retained.

        Parameters
        ----------
        label : element of `model.classes_`, optional
            The cluster. By default, the one with the most changed labels or, if none changed, the largest.
        feature : int or str, optional
            Index or name of the feature. By default, the one in which the center is farthest from the cluster's mean
            or, if no label changed, the one with the largest standard deviation.
        ax : matplotlib.axes.Axes, optional
            Axes to draw on. By default a new figure is created.

        Returns
        -------
        matplotlib.figure.Figure
        """
        plot_sample = self._plot_sample
        cluster = self._resolve_cluster(label)
        rows = plot_sample.select_plot_rows(plot_sample.predicted_clusters == cluster)
        if not len(rows):
            raise InputError(f"The sample contains no row of cluster {self._model.classes[cluster].item()!r}.")
        if feature is None:
            offsets = plot_sample.points[rows] - self._model.centers[cluster]
            if plot_sample.is_changed.any():
                feature_scores = np.abs(np.average(offsets, axis=0, weights=plot_sample.sampling_weights[rows]))
            else:
                feature_scores = offsets.std(axis=0)
            feature = int(feature_scores.argmax())
        column = self._resolve_feature(feature)
        feature_name = self._feature_names[column]
        model, plot_sample = self._restore_units()
        return self._draw_plot(self._drawing.draw_window, ax, plot_sample, model, cluster, column, feature_name)

    def sizes(self, *, ax: Any = None) -> Any:
        """Plot the predicted and final size of each cluster, in rows.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Axes to draw on. By default a new figure is created.

        Returns
        -------
        matplotlib.figure.Figure
        """
        clusters = self._report["clusters"]
        classes = self._model.classes
        predicted_sizes = np.array(clusters["predicted_size"]) if "predicted_size" in clusters else None
        if "size" in clusters:
            final_sizes = np.array(clusters["size"])
            accuracy_note = "exact"
        else:  # the fit did not compute labels
            plot_sample = self._plot_sample
            user_weights = 1 if plot_sample.user_weights is None else plot_sample.user_weights
            counts = np.bincount(plot_sample.final_clusters, plot_sample.sampling_weights / user_weights, len(classes))
            final_sizes = counts * self._report["input"]["rows"] / counts.sum()
            accuracy_note = "estimated from a sample"
        return self._draw_plot(self._drawing.draw_sizes, ax, classes, final_sizes, predicted_sizes, accuracy_note)

    def save(
        self, path: LocationLike, *, overwrite: bool = False, storage_options: dict[str, Any] | None = None
    ) -> None:
        """Write the report, every applicable plot and the cluster profiles as one self-contained HTML page.

        Parameters
        ----------
        path : str or path-like
            Local path or URL, ending in .html or .htm.
        overwrite : bool, default False
            Whether to replace an existing report page. Other files are never replaced.
        storage_options : dict, optional
            fsspec options for a URL.
        """
        fitted_store = self._report["input"]["store"]
        check_no_overlap([path], [self._input.X, self._input.y, fitted_store], storage_options)
        write_page(resolve_report_location(path, storage_options), self._render_page, overwrite)

    def _render_page(self) -> bytes:
        from lakm_scale.plotting.html_report import render_report

        profiles = None
        # This raises input errors, for which render_report would only omit the plots.
        if self._input.X is not None or self._report["input"]["store"] is not None or "_plot_sample" in vars(self):
            profiles = build_cluster_profiles(self._model, self._plot_sample, self._feature_names)
        plot_methods: list[Callable[[], Any]] = [self.sizes, self.agreement, self.projection]
        if len(self._model.classes) > 2 * _NEIGHBORHOOD_SIZE:
            plot_methods.append(self.neighbours)
        plot_methods += [self.window, self.alphas]
        return render_report(self._model.parameters.ESTIMATOR_NAME, self._report, plot_methods, profiles)

    @cached_property
    def _plot_sample(self) -> PlotSample:
        return PlotSample.from_input(self._model, self._job, *self._input)

    @cached_property
    def _feature_names(self) -> list[str]:
        names = self._model.feature_names
        return [f"feature {j}" for j in range(self._model.n_features)] if names is None else names.tolist()

    @cached_property
    def _cluster_of_label(self) -> dict[Any, int]:
        return index_by_label(self._model.classes)

    def _restore_units(self) -> tuple[FittedModel, PlotSample]:
        """Return the model and the sample in the units of the input."""
        model = self._model
        if not model.standardizes:
            return model, self._plot_sample
        plot_sample = replace(self._plot_sample, points=model.restore_units(self._plot_sample.points))
        return replace(model, centers=model.user_centers, preprocessing=None), plot_sample

    def _resolve_cluster(self, label: Any) -> int:
        if label is None:
            plot_sample = self._plot_sample
            rows = plot_sample.is_changed if plot_sample.is_changed.any() else plot_sample.predicted_clusters >= 0
            return int(
                np.bincount(plot_sample.predicted_clusters[rows], plot_sample.sampling_weights[rows], 1).argmax()
            )
        if label not in self._cluster_of_label:
            raise InputError(f"The model has no cluster {label!r}. Its labels are in `model.classes_`.")
        return self._cluster_of_label[label]

    def _resolve_feature(self, feature: int | str) -> int:
        n_features = len(self._feature_names)
        if isinstance(feature, Integral) and -n_features <= int(feature) < n_features:
            return int(feature) % n_features
        if isinstance(feature, str) and feature in self._feature_names:
            return self._feature_names.index(feature)
        raise InputError(
            f"The model has no feature {feature!r}. Pass a column name or an index from 0 to {n_features - 1:,}."
        )

    def _draw_plot(self, draw: Callable[..., None], axes: Any, *arguments: Any) -> Any:
        current_model = as_fitted_model(self._model_argument)
        if current_model is None or current_model.report is not self._report:
            raise InputError("The model was fitted again after this Plots object was created. Call Plots(model) again.")
        if axes is None:
            axes = self._drawing.create_axes()
        draw(axes, *arguments)
        return axes.figure


def require_matplotlib() -> None:
    if find_spec("matplotlib") is None:
        raise InputError("Plots need matplotlib, which is not installed. Install it with `pip install matplotlib`.")

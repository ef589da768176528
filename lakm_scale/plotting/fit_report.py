"""Write the HTML report of a fit, for `lakm fit --report`."""

import os
from copy import replace
from typing import Any, NamedTuple

from lakm_scale.algorithms.method import Solution
from lakm_scale.errors import InputError
from lakm_scale.io.locations import Location, resolve_location
from lakm_scale.pipeline.fitted_model import FittedModel
from lakm_scale.pipeline.fitting.fit import fit_model
from lakm_scale.pipeline.fitting.problem_setup import ProblemSetup
from lakm_scale.pipeline.report import HTML_REPORT_FILE
from lakm_scale.pipeline.report_page import check_page_replaceable, check_page_writable, resolve_report_location
from lakm_scale.plotting.plot_sample import PlotSample
from lakm_scale.plotting.plots import Plots, require_matplotlib
from lakm_scale.store.input_source import JobInputs
from lakm_scale.store.path_overlap import check_no_overlap, contains_location


class ReportPage(NamedTuple):
    """The validated output location of an HTML report."""

    location: Location
    display_path: str  # as the user wrote it
    is_in_model_directory: bool


def locate_page(path: str, model_path: str, inputs: JobInputs, overwrite: bool) -> ReportPage:
    """Validate the page at `path`, or in the model directory if `path` is empty. Nothing is written."""
    storage_options = inputs.options.storage_options
    check_no_overlap([path or None], inputs.locations, storage_options)
    require_matplotlib()
    model_directory = resolve_location(model_path, storage_options)
    default_location = model_directory / HTML_REPORT_FILE
    location = resolve_report_location(path or default_location, storage_options)
    if contains_location(default_location, location) and contains_location(location, default_location):
        # It is replaced with the model.
        return ReportPage(location, path or os.path.join(model_path, HTML_REPORT_FILE), is_in_model_directory=True)
    if contains_location(model_directory, location) or contains_location(location, model_directory):
        raise InputError(
            f"A report page in the model directory must be {HTML_REPORT_FILE}, got {path!r}. "
            "Pass --report without a value, or a path outside that directory."
        )
    check_page_replaceable(location, overwrite)
    return ReportPage(location, path, is_in_model_directory=False)


def fit_with_report(page: ReportPage, *arguments: Any, overwrite: bool, **options: Any) -> FittedModel:
    """Call `fit_model` with the other arguments, then write `page` from the sample of that fit."""
    if not page.is_in_model_directory:
        check_page_writable(page.location)
    plot_samples = []

    def collect_plot_sample(model: FittedModel, setup: ProblemSetup, solution: Solution) -> None:
        plot_samples.append(PlotSample.from_fit(model, setup, solution))

    model = fit_model(*arguments, overwrite=overwrite, before_close=collect_plot_sample, **options)
    plot_sample = replace(plot_samples[0], ids=None if model.labels is None else model.labels.ids)
    Plots.from_plot_sample(model, plot_sample).save(page.location, overwrite=overwrite)
    return model

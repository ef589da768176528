"""Commands that fit a model and apply it."""

from typing import TYPE_CHECKING, Any

import click

from lakm_scale.cli.estimator_options import get_estimator_parameters, outlier_flags, prediction_flags, size_flags
from lakm_scale.cli.garbage_collection import suspend_garbage_collection
from lakm_scale.cli.options import (
    combine_options,
    drop_unset_options,
    input_argument,
    job_flags,
    json_flag,
    overwrite_flag,
    seed_flag,
)
from lakm_scale.cli.output import print_result
from lakm_scale.cli.read_options import read_flags

if TYPE_CHECKING:
    from lakm_scale.pipeline.fitted_model import FittedModel
    from lakm_scale.pipeline.parameters import Parameters

_ESTIMATOR_NAMES = {
    "kmeans": "LearningAugmentedKMeans",
    "kmedian": "LearningAugmentedKMedian",
    "thresholded-kmeans": "ThresholdedKMeans",
    "kcenter": "KCenter",
}
assignment_flags = combine_options(
    click.option(
        "--assignment",
        type=click.Choice(["exact", "approximate"]),
        help="How k-means finds each row's label. With thousands of clusters, approximate is far faster.  "
        "[default: exact, or that of a saved model]",
    ),
    click.option(
        "--target-recall", type=float, help="The fraction of approximate labels that must be exact.  [default: 0.97]"
    ),
)


@click.command()
@input_argument
@click.option("--out", metavar="DIR", required=True, help="The directory for centers.npy, labels.zarr and report.json.")
@click.option(
    "--report",
    metavar="[FILE]",
    is_flag=False,
    flag_value="",
    help="Write an HTML report with plots.  [FILE: DIR/report.html]",
)
@click.option("--estimator", type=click.Choice(list(_ESTIMATOR_NAMES)), default="kmeans", show_default=True)
@click.option("-k", "--n-clusters", type=int, help="[default: the number of labels, or 8]")
@prediction_flags
@click.option(
    "--metric",
    help="euclidean, cosine (for kmeans) or manhattan (for kmedian).  [default: that of --init, or euclidean]",
)
@click.option(
    "--standardize/--no-standardize",
    default=None,
    help="Scale each feature to mean 0 and variance 1.  [default: only if the --init model does]",
)
@assignment_flags
@size_flags
@outlier_flags
@click.option("--sample-weight", metavar="FILE", help="The weight of each row.")
@click.option("--init", metavar="PATH", help="Initial centers: a file, or a saved model with its classes and metric.")
@click.option("--tol", type=float, help="Run another pass only if it saves more than this fraction of the cost.")
@click.option("--eps", type=float, help="The method's approximation parameter.")
@click.option("--n-candidates", type=int, help="The number of candidates that the method draws for each cluster.")
@click.option("--sample-size", type=int, help="The number of rows of each cluster that candidates are scored on.")
@click.option("--compute-labels/--no-compute-labels", default=None, help="Label every row, or find only the centers.")
@seed_flag
@read_flags
@overwrite_flag
@click.option("--dry-run", is_flag=True, help="Print the passes, bytes, scratch space and memory of the fit, and stop.")
@job_flags
@json_flag
def fit(
    inputs: tuple[str, ...],
    out: str,
    report: str | None,
    estimator: str,
    labels: str | None,
    sample_weight: str | None,
    overwrite: bool,
    dry_run: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Cluster INPUT, a store or files, and save the centers, labels and report.

    The labels are clusters; to repair class labels, use `lakm correct`. To resume an interrupted fit, run it again
    with the same --out.
    """
    with suspend_garbage_collection():
        from lakm_scale.pipeline.fitting.fit import fit_model, plan_fit
        from lakm_scale.pipeline.job_options import pop_options
        from lakm_scale.store.input_source import classify_inputs

        if report is not None:
            from lakm_scale.plotting.fit_report import fit_with_report, locate_page

    options = get_estimator_parameters(options)
    job, read_options = pop_options(options)
    parameters = _build_parameters(estimator, options)
    if labels is not None and not parameters.USES_PREDICTIONS:
        raise click.UsageError(f"--labels does not apply to --estimator {estimator}, which uses no predictions.")
    job_inputs = classify_inputs(list(inputs), labels, sample_weight, read_options)
    data = (job_inputs.points, job_inputs.labels, job_inputs.weights)
    fit_options: dict[str, Any] = {"job": job, "read_options": read_options, "model_out": out, "overwrite": overwrite}
    page = None if report is None else locate_page(report, out, job_inputs, overwrite)
    if dry_run:
        plan = plan_fit(parameters, *data, **fit_options)
        print_result(plan, as_json, plan.summary())
        return
    saved_paths = {"saved": out}
    if page is None:
        model = fit_model(parameters, *data, **fit_options)
    else:
        model = fit_with_report(page, parameters, *data, **fit_options)
        saved_paths["report"] = page.display_path
    print_result(model.report, as_json, model.report.summary() | saved_paths)


def _build_parameters(estimator: str, values: dict[str, Any]) -> Parameters:
    """Build the parameters of `--estimator`. A flag that belongs to another estimator is a usage error."""
    from dataclasses import fields

    from lakm_scale.pipeline.parameters import PARAMETER_CLASSES

    parameter_class = PARAMETER_CLASSES[_ESTIMATOR_NAMES[estimator]]
    if unknown_names := values.keys() - {field.name for field in fields(parameter_class)}:
        raise click.UsageError(f"--{min(unknown_names).replace('_', '-')} does not apply to --estimator {estimator}.")
    parameters = parameter_class(**values)
    _check_target_recall_flag(parameters, values)
    return parameters


@click.command()
@click.argument("model_path", metavar="MODEL")
@input_argument
@click.option("--out", metavar="PATH", required=True, help="The labels: a Zarr array, .parquet, .csv or .npy.")
@click.option(
    "--n-centers",
    metavar="N",
    type=click.IntRange(min=1),
    default=1,
    help="Write the N nearest centers to a table, as label, label_2 and so on.",
)
@click.option("--distances", is_flag=True, help="Write a table that also has the distance to each of those centers.")
@click.option(
    "--metric",
    type=click.Choice(["euclidean", "cosine", "manhattan"]),
    help="For a file of centers.  [default: euclidean]",
)
@assignment_flags
@click.option("--seeds", metavar="PATH", help="Earlier labels of the rows, which speed up an approximate search.")
@read_flags
@overwrite_flag
@job_flags
@json_flag
def predict(
    model_path: str,
    inputs: tuple[str, ...],
    out: str,
    n_centers: int,
    distances: bool,
    metric: str | None,
    assignment: str | None,
    target_recall: float | None,
    seeds: str | None,
    overwrite: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Label each row of INPUT with its nearest center in MODEL: the --out directory of a fit, or a file of centers."""
    with suspend_garbage_collection():
        from lakm_scale.pipeline.job_options import split_options
        from lakm_scale.pipeline.nearest_centers import write_nearest_centers
        from lakm_scale.pipeline.predict import write_predictions

    model = _open_model(model_path, metric, options["storage_options"])
    model = _override_search(model, drop_unset_options({"assignment": assignment, "target_recall": target_recall}))
    job, read_options = split_options({"on_nonfinite": model.on_nonfinite} | drop_unset_options(options))
    arguments: dict[str, Any] = {"seeds": seeds, "job": job, "read_options": read_options, "overwrite": overwrite}
    result: dict[str, Any] = {"path": out}
    if n_centers > 1 or distances:
        n_rows, recall = write_nearest_centers(
            model, list(inputs), out, n_centers=n_centers, has_distances=distances, **arguments
        )
        result |= {"rows": n_rows, "n_centers": n_centers}
        lines = {"searched": f"{n_rows:,} rows"}
    else:
        labels, sizes, recall = write_predictions(model, list(inputs), out, **arguments)
        result |= {"rows": len(labels), "classes": model.classes.tolist(), "sizes": sizes.tolist()}
        lines = {"labeled": f"{sizes.sum():,} of {len(labels):,} rows"}
    if recall is not None:
        result["recall"] = recall
        lines["recall"] = f"{recall:.1%}, measured on a sample"
    print_result(result, as_json, lines | {"saved": out})


def _open_model(path: str, metric: str | None, storage_options: dict[str, Any] | None) -> FittedModel:
    """Read a saved model, or build one from a file of centers."""
    from lakm_scale.io.locations import resolve_location
    from lakm_scale.pipeline.initial_centers import build_model_from_centers
    from lakm_scale.pipeline.model_io import REPORT_FILE, read_model
    from lakm_scale.pipeline.parameters import KMeansParameters, KMedianParameters

    location = resolve_location(path, storage_options)
    if location.is_file() and location.name != REPORT_FILE:
        parameter_class = KMedianParameters if metric == "manhattan" else KMeansParameters
        return build_model_from_centers(parameter_class(metric=metric or "auto"), path, None, storage_options)
    model = read_model(location)
    if metric not in (None, model.metric):
        raise click.UsageError(f"--metric is {metric}, but {path} was fitted with {model.metric}. Omit --metric.")
    return model


def _override_search(model: FittedModel, values: dict[str, Any]) -> FittedModel:
    """Replace the saved `assignment` and `target_recall` by the flags that were given."""
    from copy import replace

    from lakm_scale.pipeline.parameters import KMeansParameters

    if not values:
        return model
    if not isinstance(model.parameters, KMeansParameters):
        raise click.UsageError(
            f"--{min(values).replace('_', '-')} applies only to k-means, by Euclidean or cosine distance."
        )
    parameters = replace(model.parameters, **values)
    _check_target_recall_flag(parameters, values)
    return replace(model, parameters=parameters)


def _check_target_recall_flag(parameters: Parameters, values: dict[str, Any]) -> None:
    if "target_recall" in values and parameters.get_target_recall() is None:
        raise click.UsageError("--target-recall requires --assignment approximate.")


COMMANDS = [fit, predict]

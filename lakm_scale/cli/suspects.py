"""The commands that correct class labels, and that rank rows by how likely their label is wrong."""

from operator import itemgetter
from typing import Any

import click

from lakm_scale.cli.estimator_options import get_estimator_parameters, prediction_flags, unlabeled_flag
from lakm_scale.cli.options import input_argument, job_flags, json_flag, overwrite_flag, seed_flag
from lakm_scale.cli.output import print_result
from lakm_scale.cli.read_options import read_flags

_MAX_PRINTED_CLASSES = 10

_metric_flag = click.option("--metric", type=click.Choice(["euclidean", "cosine"]), help="[default: euclidean]")
_summary_flag = click.option(
    "--summary-out", metavar="FILE", help="Write a row for each class, with its most frequent confusions."
)


@click.command()
@input_argument
@click.option(
    "--out",
    metavar="FILE",
    required=True,
    help="The label and the error probability of each row: .parquet, .csv, .tsv, .npy or .zarr.",
)
@_summary_flag
@click.option("--report", "report_out", metavar="FILE", help="Write an HTML page of the confusions and example rows.")
@click.option("--labels", metavar="PATH", help="The given class, or the class probabilities, of each row.")
@unlabeled_flag
@click.option(
    "--method",
    type=click.Choice(["auto", "neighbors", "clusters"]),
    help="Whether the nearest rows or the nearest small clusters vote.  [default: auto, by the number of rows]",
)
@_metric_flag
@click.option("--standardize", is_flag=True, help="Scale each feature to unit variance first.")
@seed_flag
@read_flags
@overwrite_flag
@job_flags
@json_flag
def correct(inputs: tuple[str, ...], labels: str | None, out: str, as_json: bool, **options: Any) -> None:
    """Correct the wrong class labels of INPUT, and fill in the missing ones."""
    from lakm_scale import correct_labels

    result = correct_labels(list(inputs), labels, out=out, **get_estimator_parameters(options))
    summary = result.format_totals() | {"saved": out}
    if options["report_out"] is not None:
        summary["report"] = options["report_out"]
    for entry in result.confusions.slice(0, _MAX_PRINTED_CLASSES).to_pylist():
        summary[f"{entry['given']!r} to {entry['corrected']!r}"] = f"{entry['rows']:,} changed"
    print_result({"path": out, **result.report, "classes": result.summary.to_pylist()}, as_json, summary)


@click.command()
@input_argument
@click.option("--out", metavar="FILE", required=True, help="The ranked rows: .parquet, .csv or .tsv.")
@_summary_flag
@click.option("--top", type=int, default=1000, show_default=True, help="The number of rows to list.")
@click.option("--per-class", is_flag=True, help="List --top rows for each given label.")
@prediction_flags
@_metric_flag
@seed_flag
@read_flags
@overwrite_flag
@job_flags
@json_flag
def suspects(inputs: tuple[str, ...], labels: str | None, out: str, as_json: bool, **options: Any) -> None:
    """Rank the rows of INPUT whose label is most likely wrong. The default method is probability."""
    from lakm_scale import suspects

    result = suspects(list(inputs), labels, out=out, **get_estimator_parameters(options))
    classes = result.summary.to_pylist()
    suspect_count = sum(entry["suspects"] for entry in classes)
    row_count = sum(entry["rows"] for entry in classes)
    summary = {
        "suspects": f"{suspect_count:,} of {row_count:,} labeled rows",
        "saved": f"the top {len(result.table):,} in {out}",
    }
    for entry in sorted(classes, key=itemgetter("share"), reverse=True)[:_MAX_PRINTED_CLASSES]:
        if entry["suspects"]:
            top_confusion = f"most often {entry['confused_with_1']!r} ({entry['confused_rows_1']:,})"
            summary[f"label {entry['label']!r}"] = f"{entry['share']:.1%} of {entry['rows']:,} rows, {top_confusion}"
    print_result({"path": out, "listed": len(result.table), "classes": classes}, as_json, summary)


COMMANDS = [correct, suspects]

"""Commands that copy rows of the input, with their cluster and distance."""

from typing import Any

import click

from lakm_scale.cli.options import (
    combine_options,
    drop_unset_options,
    input_argument,
    job_flags,
    json_flag,
    overwrite_flag,
)
from lakm_scale.cli.output import print_result
from lakm_scale.cli.read_options import read_flags

_model_arguments = combine_options(click.argument("model_path", metavar="MODEL"), input_argument)
_table_flag = click.option("--out", metavar="FILE", required=True, help="The rows: .parquet, .csv or .tsv.")
_common_flags = combine_options(
    click.option(
        "--use-fit-labels/--no-use-fit-labels",
        default=None,
        help="Use the labels saved in MODEL. INPUT must be the input of its fit.  "
        "[default: only for the input of a fit with a size or change limit]",
    ),
    read_flags,
    overwrite_flag,
    job_flags,
    json_flag,
)


@click.command()
@_model_arguments
@click.option("--out", metavar="DIR", required=True, help="The directory of Parquet files.")
@click.option(
    "--layout",
    type=click.Choice(["auto", "hive", "sorted"]),
    help="A directory for each cluster, or sorted files.  [default: auto, which is hive for up to 1,024 clusters]",
)
@_common_flags
def partition(model_path: str, inputs: tuple[str, ...], out: str, as_json: bool, **options: Any) -> None:
    """Write all columns of INPUT as Parquet, grouped by the clusters of MODEL, nearest rows first."""
    from lakm_scale import partition_rows

    result = partition_rows(model_path, list(inputs), out, **drop_unset_options(options))
    summary = {"rows": f"{result['rows']:,}, of which {result['unassigned_rows']:,} have no cluster"}
    if result["renamed_columns"]:
        summary["renamed"] = ", ".join(f"{old} to {new}" for old, new in result["renamed_columns"].items())
    summary["saved"] = f"{result['files']:,} files with the {result['layout']} layout in {out}"
    print_result(result, as_json, summary)


@click.command()
@_model_arguments
@_table_flag
@click.option("-n", "--n-rows", type=int, default=5, show_default=True, help="The number of rows for each cluster.")
@_common_flags
def representatives(model_path: str, inputs: tuple[str, ...], out: str, as_json: bool, **options: Any) -> None:
    """Write the rows of INPUT that are nearest to each center of MODEL."""
    from lakm_scale import find_representatives

    _print_selection(
        find_representatives(model_path, list(inputs), out=out, **drop_unset_options(options)), out, as_json
    )


@click.command()
@_model_arguments
@_table_flag
@click.option("-n", "--n-rows", type=int, required=True, help="The number of rows in all.")
@click.option("--random-state", "--seed", type=int, help="The same seed gives the same sample.  [default: 0]")
@_common_flags
def sample(model_path: str, inputs: tuple[str, ...], out: str, as_json: bool, **options: Any) -> None:
    """Write a random sample of INPUT that is spread evenly over the clusters of MODEL."""
    from lakm_scale import sample_balanced

    _print_selection(sample_balanced(model_path, list(inputs), out=out, **drop_unset_options(options)), out, as_json)


def _print_selection(table: Any, out: str, as_json: bool) -> None:
    result = {"path": out, "rows": len(table), "clusters": len(table["cluster"].unique())}
    print_result(result, as_json, {"selected": f"{len(table):,} rows of {result['clusters']:,} clusters", "saved": out})


COMMANDS = [partition, representatives, sample]

"""The command that writes results in the formats of other tools."""

from typing import Any

import click

from lakm_scale.cli.options import drop_unset_options, job_flags, json_flag, overwrite_flag
from lakm_scale.cli.output import print_result
from lakm_scale.cli.read_options import read_flags


@click.command()
@click.argument("result")
@click.option("--centers", metavar="FILE", help="Write the centers: .npy, .fvecs, .fbin, .csv or .tsv.")
@click.option("--labels", metavar="FILE", help="Write the labels with any ids: .parquet, .csv, .tsv, .npy or .zarr.")
@click.option(
    "--distances",
    metavar="INPUT",
    multiple=True,
    help="The input of the fit: add each row's distance to its center to --labels. The flags below say how to read it.",
)
@read_flags
@overwrite_flag
@job_flags
@json_flag
def export(result: str, distances: tuple[str, ...], progress: bool, as_json: bool, **options: Any) -> None:
    """Write the centers or labels of RESULT, the --out of a fit or a prediction, in another format."""
    from lakm_scale import export

    if distances:
        options.update(distances=list(distances), progress=progress)
    written_files = export(result, **drop_unset_options(options))
    print_result(written_files, as_json, {name: _describe_file(file) for name, file in written_files.items()})


def _describe_file(file: dict[str, Any]) -> str:
    id_note = " with ids" if file.get("has_ids") else ""
    return f"{file['rows']:,} rows{id_note} in {file['path']}"


COMMANDS = [export]

"""Flags that set the `ReadOptions` of an input, for every command that takes one."""

import json
from contextlib import suppress
from typing import Any

import click

from lakm_scale.cli.options import combine_options

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_LABEL_OPTION_TYPES: dict[str, Any] = {"header": click.BOOL, "skip_rows": click.INT, "width": click.INT}


def _parse_json_object(context: click.Context, parameter: click.Parameter, text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    with suppress(ValueError):
        value = json.loads(text)
        if isinstance(value, dict):
            return value
    # The message omits `text`, which may contain credentials.
    raise click.BadParameter("""must be a JSON object, such as '{"anon": true}'""")


def _parse_delimiter(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    return None if text is None else _DELIMITER_NAMES.get(text, text)


def _parse_label_options(
    context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> dict[str, Any] | None:
    options = {}
    for text in texts:
        name, separator, value = text.partition("=")
        if not separator:
            raise click.BadParameter(f"must be NAME=VALUE, such as header=true; got {text!r}")
        name = name.replace("-", "_")
        value_type = _LABEL_OPTION_TYPES.get(name, click.STRING)
        options[name] = value_type.convert(_DELIMITER_NAMES.get(value, value), parameter, context)
    return options or None


storage_flag = click.option(
    "--storage-options", metavar="JSON", callback=_parse_json_object, help="fsspec's options for URLs."
)
# The options that also apply to a file of labels or weights.
label_file_flags = combine_options(
    click.option("--format", metavar="NAME", help="The format, if the suffix does not identify it: csv, u8bin, ..."),
    click.option("--encoding", metavar="NAME", help="The encoding of text files.  [default: utf-8]"),
    click.option(
        "--label-option",
        "label_options",
        metavar="NAME=VALUE",
        multiple=True,
        callback=_parse_label_options,
        help="An option for files of labels or weights only: format, encoding, header, skip-rows, delimiter, decimal, "
        "width or raw-dtype.",
    ),
    click.option(
        "--shard-order",
        type=click.Choice(["natural", "lexicographic"]),
        help="Read shard 2 before shard 10 (natural), or after it. Required where the pairing of labels depends on it.",
    ),
    click.option(
        "--ignore-table-log",
        is_flag=True,
        default=None,
        help="Read the Parquet files of a Delta Lake, Iceberg or Hudi table as they are, with any deleted rows.",
    ),
    click.option(
        "--mask-and-scale/--no-mask-and-scale",
        default=None,
        help="Apply scale_factor, add_offset, _FillValue and missing_value in Zarr and HDF5.  [default: yes]",
    ),
    click.option(
        "--quotes/--no-quotes",
        default=None,
        help="Whether double quotes enclose fields of text, or are ordinary characters.",
    ),
    click.option(
        "--missing-labels",
        metavar="TEXT,...",
        help="The labels in text files that mean no prediction; '' for none.  "
        "[default: NA, N/A, NaN, null, None, ? and similar]",
    ),
    storage_flag,
)
read_flags = combine_options(
    click.option("--label-column", metavar="C", help="The column that holds the labels, by name or position from 0."),
    click.option("--id-column", metavar="C", help="The column that identifies each row; outputs include it."),
    click.option("--columns", metavar="C,...", multiple=True, help="The features: names, positions, 2-51 or 'all'."),
    click.option("--drop-columns", metavar="C,...", multiple=True, help="Columns to exclude from the features."),
    click.option("--max-rows", type=int, help="Read only the first rows."),
    click.option("--dtype", metavar="TYPE", help="Convert points to uint8, int8, float16, float32 or float64."),
    click.option(
        "--member", metavar="NAME", help="What to read in an archive (or a pattern), or in a file of several arrays."
    ),
    click.option(
        "--missing-chunks",
        type=click.Choice(["error", "fill"]),
        help="Refuse an absent Zarr or HDF5 chunk of points, or read it as the fill value.  [default: error]",
    ),
    click.option("--width", type=int, metavar="N", help="The values in each row of a raw file, which has no header."),
    click.option(
        "--raw-dtype",
        metavar="TYPE",
        help="The type of the values in a raw file, such as int16, >f4 or bfloat16.  [default: --dtype]",
    ),
    click.option(
        "--metadata",
        metavar="FILES",
        help="Parquet files, one for each array shard, that hold the --id-column and --label-column. Quote a glob.",
    ),
    click.option("--header/--no-header", default=None, help="Whether the first line of text names the columns."),
    click.option("--skip-rows", type=int, metavar="N", help="Skip the first N lines of text."),
    click.option(
        "--delimiter",
        metavar="CHAR",
        callback=_parse_delimiter,
        help="The field separator: a character, 'tab' or 'space'.",
    ),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
    label_file_flags,
)

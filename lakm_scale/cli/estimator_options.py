"""Flags that set the parameters of an estimator."""

from typing import Any

import click

from lakm_scale.cli.options import combine_options, drop_unset_options, labels_flag


def _parse_alpha(context: click.Context, option: click.Parameter, text: str | None) -> str | list[float] | None:
    if text is None or text == "auto":
        return text
    try:
        return [float(value) for value in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"expected 'auto' or numbers such as 0.1,0.2, got {text!r}") from None


def _parse_count_or_fraction(context: click.Context, option: click.Parameter, text: str | None) -> int | float | None:
    if text is None:
        return None
    try:
        return int(text) if text.isdigit() else float(text)
    except ValueError:
        raise click.BadParameter(f"give a count such as 100 or a fraction such as 0.01; got {text!r}") from None


unlabeled_flag = click.option(
    "--unlabeled",
    metavar="LABEL",
    help="The label that means no prediction, or 'none'.  "
    "[default: auto, which is -1 unless the labels are exactly -1 and 1]",
)
prediction_flags = combine_options(
    labels_flag,
    unlabeled_flag,
    click.option("--method", help="auto, or the name of one algorithm, such as fast-filtering."),
    click.option("--alpha", callback=_parse_alpha, help="The fraction of wrong labels, or candidates such as 0.1,0.2."),
    click.option(
        "--refine/--no-refine",
        default=None,
        help="Run Lloyd iterations after the method.  [default: only for --method auto]",
    ),
)
size_flags = combine_options(
    click.option(
        "--target-cluster-size",
        type=int,
        help="The mean rows of a cluster, instead of -k. With --init, clusters are added, split and merged.",
    ),
    click.option("--max-cluster-size", type=int, help="A hard limit on the rows of each cluster."),
    click.option(
        "--max-changed-fraction", type=float, help="A hard limit on the fraction of --labels that the fit changes."
    ),
)
outlier_flags = combine_options(
    click.option(
        "--n-outliers",
        metavar="N",
        callback=_parse_count_or_fraction,
        help="The number or fraction of rows to exclude.  [default: 0.01]",
    ),
    click.option(
        "--extra-centers",
        metavar="N",
        callback=_parse_count_or_fraction,
        help="Additional centers: a count, or a fraction of k.",
    ),
    click.option("--radius", type=float, help="The optimal radius, for kcenter.  [default: search for it]"),
)


def get_estimator_parameters(options: dict[str, Any]) -> dict[str, Any]:
    """Convert flag values to keyword arguments: unset flags are dropped, and `--unlabeled none` becomes None."""
    parameters = drop_unset_options(options)
    if parameters.get("unlabeled") == "none":
        parameters["unlabeled"] = None
    return parameters

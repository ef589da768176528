"""Commands that generate noisy predictions, score a clustering, and run the demo and the paper's experiments."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from lakm_scale.cli.options import drop_unset_options, input_argument, job_flags, json_flag, overwrite_flag, seed_flag
from lakm_scale.cli.output import print_result
from lakm_scale.cli.read_options import read_flags
from lakm_scale.display.text import format_summary

_SCORE_TITLES = {"nmi": "NMI", "ari": "ARI", "accuracy": "accuracy", "alpha": "realized alpha"}

_optional_input_argument = click.argument("inputs", metavar="[INPUT...]", nargs=-1)
_kind_flag = click.option("--kind", help="closest (the paper's), uniform, confusion or farthest.  [default: closest]")


def _make_list_parser[Item](parse_item: Callable[[str], Item]) -> Callable[..., list[Item] | None]:
    """Return a click callback that parses comma-separated values."""

    def parse_list(context: click.Context, option: click.Parameter, text: str | None) -> list[Item] | None:
        if text is None:
            return None
        try:
            return [parse_item(item.strip()) for item in text.split(",") if item.strip()]
        except ValueError:
            raise click.BadParameter(f"expected numbers separated by commas, got {text!r}") from None

    return parse_list


@click.command()
@input_argument
@click.option(
    "--out",
    metavar="DIR",
    required=True,
    help="The directory for predicted.zarr, and the reference's centers and labels.",
)
@click.option("--alpha", type=float, required=True, help="The fraction of each cluster that gets a wrong label.")
@_kind_flag
@click.option("-k", "--n-clusters", type=int, help="Compute a reference clustering with this many centers.")
@click.option("--centers", metavar="PATH", help="Or read the reference's centers from a file or an --out directory.")
@seed_flag
@read_flags
@overwrite_flag
@job_flags
@json_flag
def corrupt(inputs: tuple[str, ...], out: str, as_json: bool, **options: Any) -> None:
    """Generate predicted labels with a known error rate for INPUT, by corrupting a reference clustering."""
    from lakm_scale.experiments.instances import PREDICTED_LABELS_DIRECTORY, write_instance

    result = write_instance(list(inputs), out, **drop_unset_options(options))
    result["predicted"] = str(Path(out, PREDICTED_LABELS_DIRECTORY))
    summary = {
        "reference": f"{result['clusters']:,} clusters of {result['rows']:,} rows, cost {result['reference_cost']:.8g}",
        "corruption": f"{result['kind']}, alpha {result['nominal_alpha']:g}, realized alpha {result['alpha']:.3f}",
        "saved": result["predicted"],
    }
    print_result(result, as_json, summary)


@click.command()
@click.argument("result")
@_optional_input_argument
@click.option("--reference", metavar="PATH", required=True, help="The --out directory of corrupt or fit, or labels.")
@read_flags
@job_flags
@json_flag
def evaluate(result: str, inputs: tuple[str, ...], reference: str, as_json: bool, **options: Any) -> None:
    """Score RESULT, the --out directory of a fit or a file of labels. Given the points as INPUT, also its cost."""
    from lakm_scale import evaluate

    scores = evaluate(result, reference, list(inputs) or None, **drop_unset_options(options))
    summary = {"rows": f"{scores['rows']:,}"}
    if inputs:
        summary["cost"] = f"{scores['cost']:.8g}"
        if scores["cost_ratio"] is not None:
            summary["cost"] += f", {scores['cost_ratio']:.4f} of the reference's"
    summary |= {title: f"{scores[key]:.4f}" for key, title in _SCORE_TITLES.items()}
    print_result(scores, as_json, summary)


@click.command()
@_optional_input_argument
@click.option(
    "--out", metavar="DIR", required=True, help="The directory for the table and the plot. Reuse it to resume."
)
@click.option(
    "--methods", callback=_make_list_parser(str), help="Such as det,auto.  [default: the paper's six, and auto]"
)
@click.option(
    "--alphas",
    callback=_make_list_parser(float),
    help="The values of alpha to run at -k; '' for none.  [default: 0.1,0.2,0.3,0.4,0.5]",
)
@click.option(
    "--ks",
    callback=_make_list_parser(int),
    help="The values of k to run at --alpha; '' for none.  [default: 10,20,30,40,50]",
)
@click.option("-k", "--n-clusters", type=int, help="[default: 20]")
@click.option("--alpha", type=float, help="[default: 0.2]")
@_kind_flag
@click.option("--runs", type=int, help="The number of seeds for each result.  [default: 10]")
@seed_flag
@read_flags
@job_flags
@json_flag
def reproduce(inputs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Run the paper's experiments on INPUT, or on scikit-learn's digits."""
    from lakm_scale import reproduce

    result = reproduce(list(inputs) or None, **drop_unset_options(options))
    if not as_json:
        click.echo(Path(result["table"]).read_text(encoding="utf-8"))
    plot = result["plot"] or "not drawn: pip install 'lakm_scale[plot]', then run this again"
    print_result(result, as_json, {"table": f"{result['table']}, {result['csv']}", "plot": plot})


@click.command()
@json_flag
def demo(as_json: bool) -> None:
    """Cluster handwritten digits, then correct their class labels. Needs no download."""
    from lakm_scale.experiments.demo import run_demo

    result = run_demo()
    corruption = f"{result['corrupted']:.0%} of them corrupted"
    clustering = {
        "lakm fit": f"finds k-means clusters, from the labels of a reference clustering with {corruption}",
        "": f"{'cost':>12}  {'cost / reference':>16}  {'in the reference cluster':>24}",
    }
    correction = {
        "lakm correct": f"repairs classes, from the true digits with {corruption}",
        "": f"{'wrong labels':>12}  {'label accuracy':>16}",
    }
    for stage in ("before", "after"):
        cost = result[stage]["cost"]
        agreement = result[stage]["accuracy"]
        clustering[stage] = f"{cost:>12,.0f}  {cost / result['reference_cost']:>16.4f}  {agreement:>24.1%}"
        correction[stage] = "{wrong_labels:>12,}  {accuracy:>16.1%}".format(**result["correction"][stage])
    print_result(result, as_json, {"data": f"{result['rows']:,} handwritten digits from scikit-learn"})
    if not as_json:
        click.echo(f"\n{format_summary(clustering)}\n\n{format_summary(correction)}")


COMMANDS = [corrupt, demo, evaluate, reproduce]

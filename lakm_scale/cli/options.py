"""Flags that several command groups use. Each flag sets the Python parameter of the same name."""

from collections.abc import Callable
from typing import Any

import click

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def combine_options(*options: Decorator) -> Decorator:
    """Return one decorator that adds all `options` to a command, in this order."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def drop_unset_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that the user set, so that the others keep the library's defaults."""
    return {name: value for name, value in options.items() if value is not None and value != ()}


input_argument = click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, for scripts.")
overwrite_flag = click.option("--overwrite", is_flag=True, help="Replace an existing output of the same kind.")
labels_flag = click.option(
    "--labels", metavar="PATH", help="The predicted cluster of each row: a file, or a saved model."
)
seed_flag = click.option("--random-state", "--seed", type=int, help="The same seed gives the same result.")
nonfinite_flag = click.option(
    "--on-nonfinite",
    type=click.Choice(["raise", "skip", "impute"]),
    help="Stop at a row with NaN or infinity, skip it, or (except in a conversion) fill in the feature's mean.",
)
scheduler_flag = click.option(
    "--scheduler", "client", metavar="ADDRESS", help="Run on the Dask cluster at this address."
)
thread_flags = combine_options(
    click.option("--n-jobs", type=int, help="The number of threads.  [default: one for each core]"),
    click.option("--progress/--no-progress", default=True, help="Show a progress bar if stderr is a terminal."),
)
budget_flags = combine_options(
    click.option("--memory-limit", metavar="SIZE", help="The limit on working memory, such as 500MB."), thread_flags
)
job_flags = combine_options(
    nonfinite_flag,
    scheduler_flag,
    click.option("--scratch-dir", metavar="DIR", help="The directory for temporary files. All workers need access."),
    budget_flags,
)

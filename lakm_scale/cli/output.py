"""Print the result of a command."""

from typing import Any

import click

from lakm_scale.display.text import format_summary


def print_result(result: dict[str, Any], as_json: bool, summary: dict[str, str]) -> None:
    """Print `result` as JSON if `as_json`, and otherwise `summary` as aligned lines of name and text."""
    import json

    click.echo(json.dumps(result) if as_json else format_summary(summary))

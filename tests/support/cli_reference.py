"""Generate `docs/cli.md` from the commands. Run `python tests/support/cli_reference.py` after changing a flag."""

from collections import Counter
from pathlib import Path

import click

from lakm_scale.cli import main
from lakm_scale.cli.read_options import read_flags

PAGE_PATH = Path(__file__).parents[2] / "docs" / "cli.md"
_MIN_SHARED_COMMAND_COUNT = 3  # commands
_PAGE_HEADER = """# Command line

`lakm COMMAND --help` prints the same. A flag matches the [Python parameter](api.md) of the same name. Results go to
stdout and progress to stderr. A command that fails prints one line, and exits with a non-zero status.
"""


def _list_flags(command):
    """The names and the help of each flag."""
    context = click.Context(command)
    return [
        record
        for option in command.params
        if isinstance(option, click.Option) and (record := option.get_help_record(context))
    ]


def _render_table(flags):
    rows = [
        f"`{names}` | {' '.join(text.split())}"
        for names, text in [[part.replace("|", r"\|") for part in flag] for flag in flags]
    ]
    return "\n".join(["| Flag | Meaning |", "|---|---|", *(f"| {row} |" for row in rows)]) + "\n"


def render_reference():
    commands = sorted(main.commands.items())
    reading = _list_flags(click.command()(read_flags(lambda: None)))
    counts = Counter(flag for _, command in commands for flag in _list_flags(command))
    readers = sum(set(reading) <= set(_list_flags(command)) for _, command in commands)
    shared = [
        flag
        for flag, count in counts.items()
        if count >= _MIN_SHARED_COMMAND_COUNT and (flag not in reading or count > readers)
    ]
    sections = [_PAGE_HEADER, " · ".join(f"[{name}](#lakm-{name})" for name, _ in commands) + "\n"]
    for name, command in commands:
        flags = _list_flags(command)
        usage = " ".join(command.collect_usage_pieces(click.Context(command)))
        reads = set(reading) <= set(flags)
        flags = [flag for flag in flags if not (reads and flag in reading)]
        sections += [f"## lakm {name}\n", f"`lakm {name} {usage}`\n", " ".join(command.help.split()) + "\n"]
        if own := [flag for flag in flags if flag not in shared]:
            sections.append(_render_table(own))
        common = ", ".join(f"`{flag[0].split()[0].rstrip(',')}`" for flag in flags if flag in shared)
        sections.append(
            f"[Shared flags](#shared-flags): {common}{', and those for [reading files](#reading-files)' * reads}.\n"
        )
    sections += ["## Shared flags\n", _render_table(shared), "## Reading files\n"]
    return "\n".join(
        [*sections, "[Input and output formats](converting.md#options) has the details.\n", _render_table(reading)]
    )


if __name__ == "__main__":
    PAGE_PATH.write_text(render_reference(), encoding="utf-8")

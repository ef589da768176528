"""The `lakm` command. Each subcommand parses its flags, calls the library and prints the result.

Subcommands import the library when they run, so that `lakm --help` imports neither NumPy nor Dask.
"""

import atexit
import gc
from typing import Any

import click

from lakm_scale import __version__
from lakm_scale.cli import experiments, export, models, outputs, stores, suspects
from lakm_scale.errors import LakmError
from lakm_scale.io.interrupts import Terminated, handle_termination

_SIGNAL_EXIT_STATUS_BASE = 128  # shells report termination by signal N as exit status 128 + N
_MAX_HELP_COLUMNS = 110


class _ErrorHandlingGroup(click.Group):
    """Converts expected errors and termination signals to a one-line message and an exit status."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        with handle_termination(restore=not options.get("standalone_mode", True)):
            return super().__call__(*arguments, **options)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except Terminated as termination:
            context.exit(_SIGNAL_EXIT_STATUS_BASE + termination.signal_number)
        except BrokenPipeError:
            raise  # click exits silently
        except (LakmError, OSError) as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_ErrorHandlingGroup,
    commands=[
        command for module in (experiments, export, models, outputs, stores, suspects) for command in module.COMMANDS
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": _MAX_HELP_COLUMNS},
)
@click.version_option(__version__, prog_name="lakm")
def main() -> None:
    """Find k-means clusters from noisy predictions (fit), or repair class labels (correct), on data of any size."""
    atexit.register(gc.freeze)  # skips the garbage collection of the libraries' objects at exit

"""The terminal progress bar. Importing this module imports rich."""

from contextlib import suppress
from typing import TextIO

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from lakm_scale.display.escaping import to_printable
from lakm_scale.display.meter import ProgressFrame

_BAR_WIDTH = 24


class TerminalRenderer:
    """Draws one transient line. Write errors are ignored, so that a job continues after its terminal is closed."""

    def __init__(self, stream: TextIO) -> None:
        self._console = Console(file=stream, force_terminal=True, force_jupyter=False)
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )

    def draw_frame(self, frame: ProgressFrame) -> None:
        with suppress(OSError):
            if not self._live.is_started:
                self._live.start()
                self._console.show_cursor()  # Live hides the cursor, and a killed process could not restore it
            self._live.update(self._build_line(frame), refresh=True)

    def print_notice(self, text: str) -> None:
        with suppress(OSError):
            self._console.print(Text(to_printable(text)), soft_wrap=True)

    def clear_output(self) -> None:
        with suppress(OSError):
            self._live.stop()

    def _build_line(self, frame: ProgressFrame) -> RenderableType:
        """Lay out the phase, the bar and the status. The bar is omitted if the terminal is too narrow."""
        phase = Text(f"{to_printable(frame.phase):<8}")
        status = Text(to_printable(frame.status_text))
        if phase.cell_len + _BAR_WIDTH + status.cell_len + 2 >= self._console.width:
            return Text.assemble(phase, " ", status, no_wrap=True, overflow="crop")
        bar = ProgressBar(total=1, completed=frame.fraction or 0, width=_BAR_WIDTH, pulse=frame.fraction is None)
        line = Table.grid(padding=(0, 1))
        line.add_row(phase, bar, status)
        return line

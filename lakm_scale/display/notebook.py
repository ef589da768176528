"""The notebook progress bar. Importing this module imports IPython."""

from typing import Any

from IPython.display import display

from lakm_scale.display.escaping import to_printable
from lakm_scale.display.meter import ProgressFrame
from lakm_scale.display.templating import render_template


class NotebookRenderer:
    """Updates one output of the running cell in place, without widgets."""

    def __init__(self) -> None:
        self._display_handle: Any = None
        self._notices: list[str] = []
        self._last_html = ""

    def draw_frame(self, frame: ProgressFrame) -> None:
        lines = [*self._notices, f"{frame.phase}: {frame.status_text}"]
        html = render_template("progress.html", notices=self._notices, frame=frame)
        self._publish_output("\n".join(map(to_printable, lines)), html)

    def print_notice(self, text: str) -> None:
        self._notices.append(text)

    def clear_output(self) -> None:
        if self._display_handle is not None:
            self._publish_output("", "")

    def _publish_output(self, text: str, html: str) -> None:
        bundle = {"text/plain": text, "text/html": html}
        if self._display_handle is None:
            self._display_handle = display(bundle, raw=True, display_id=True)
        elif html != self._last_html:  # an update restarts the animation of an indeterminate bar
            self._display_handle.update(bundle, raw=True)
        self._last_html = html

"""Resolve a `progress` parameter to a callback, and run the built-in display in a terminal or a notebook."""

import contextvars
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol, TextIO

from lakm_scale.display.meter import Progress, ProgressFrame, ProgressMeter
from lakm_scale.errors import InputError

DISPLAY_DELAY_SECONDS = 1.0
_REFRESH_INTERVAL_SECONDS = 0.2

ProgressCallback = Callable[[Progress], None]


class _Renderer(Protocol):
    def draw_frame(self, frame: ProgressFrame) -> None: ...

    def print_notice(self, text: str) -> None: ...

    def clear_output(self) -> None: ...


_display_lock = threading.RLock()  # guards the two variables below and all rendering
_active_displays: list[_ProgressDisplay] = []  # at most one, since concurrent displays would overwrite each other
_shown_notices: set[str] = set()


@contextmanager
def open_progress(progress: bool | ProgressCallback, unit: str = "rows") -> Iterator[ProgressCallback]:
    """Yield the callback for a `progress` parameter: the user's function, the built-in display, or a no-op.

    `unit` is the plural noun that the display prints after counts.
    """
    if callable(progress):
        yield progress
        return
    if not isinstance(progress, bool):
        raise InputError(f"progress must be True, False or a function of one event, got {progress!r}.")
    display = None
    with _display_lock:
        if progress and not _active_displays and (create_renderer := _select_renderer_factory()):
            display = _ProgressDisplay(create_renderer, unit)
            _active_displays.append(display)
    if display is None:
        yield lambda event: None
        return
    try:
        display.start()
        yield display
    finally:
        display.close()


def report_phase(callback: ProgressCallback, phase: str) -> None:
    """Report a phase between passes. It has no row count, so only the built-in display receives it."""
    if isinstance(callback, _ProgressDisplay):
        callback(Progress(phase, 0, None))


def show_notice(text: str) -> None:
    """Print `text` above the progress bar, at most once per process. Does nothing without an active display."""
    with _display_lock:
        for display in _active_displays:
            display.notices.add(text)


class _ProgressDisplay:
    """Refreshes from a background thread. A job shorter than `DISPLAY_DELAY_SECONDS` never creates a renderer."""

    def __init__(self, create_renderer: Callable[[], _Renderer], unit: str) -> None:
        self._create_renderer = create_renderer
        self._renderer: _Renderer | None = None
        self._meter = ProgressMeter(unit, time.monotonic())
        self._closed = threading.Event()
        self.notices: set[str] = set()

    def __call__(self, event: Progress) -> None:
        with _display_lock:
            self._meter.record_event(event, time.monotonic())

    def start(self) -> None:
        # A notebook kernel uses context variables to route output to the running cell.
        context = contextvars.copy_context()
        threading.Thread(target=self._refresh_until_closed, name="lakm-progress", daemon=True, context=context).start()

    def close(self) -> None:
        self._closed.set()
        _active_displays.remove(self)
        with _display_lock:
            if self._renderer is not None:
                self._renderer.clear_output()

    def _refresh_until_closed(self) -> None:
        if self._closed.wait(DISPLAY_DELAY_SECONDS):
            return
        renderer = self._create_renderer()  # outside the lock, so that its imports do not block the job
        while True:
            with _display_lock:
                if self._closed.is_set():
                    return
                self._renderer = renderer
                for text in sorted(self.notices - _shown_notices):
                    _shown_notices.add(text)
                    renderer.print_notice(text)
                renderer.draw_frame(self._meter.make_frame(time.monotonic()))
            self._closed.wait(_REFRESH_INTERVAL_SECONDS)


def _select_renderer_factory() -> Callable[[], _Renderer] | None:
    """Return None unless the process is a notebook kernel or stderr is a terminal."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return _create_notebook_renderer
    if sys.stderr is not None and sys.stderr.isatty():
        return partial(_create_terminal_renderer, sys.stderr)
    return None


def _create_notebook_renderer() -> _Renderer:
    from lakm_scale.display.notebook import NotebookRenderer

    return NotebookRenderer()


def _create_terminal_renderer(stream: TextIO) -> _Renderer:
    from lakm_scale.display.terminal import TerminalRenderer

    return TerminalRenderer(stream)

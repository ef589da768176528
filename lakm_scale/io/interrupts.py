"""Signal handling: termination cleans up as Ctrl-C does, and neither separates a commit from its report."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_SIGNALS = (signal.SIGINT, *_TERMINATION_SIGNALS)


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP, raised in the main thread of a command."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def _raise_terminated(signal_number: int, frame: FrameType | None) -> None:
    for number in _TERMINATION_SIGNALS:  # `timeout` and job schedulers repeat them, which would abort the cleanup
        signal.signal(number, signal.SIG_IGN)
    raise Terminated(signal_number)


def _get_handlers() -> dict[int, Any]:
    """Return the handler of each signal, or {} outside the main thread, the only one that can set handlers."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {int(number): signal.getsignal(number) for number in _SIGNALS if is_main_thread}
    return {number: handler for number, handler in handlers.items() if handler is not None}


@contextmanager
def handle_termination(restore: bool) -> Iterator[None]:
    """Raise `Terminated` on SIGTERM and SIGHUP, unless they are handled or ignored (as by `nohup`) already.

    With `restore`, the previous handlers return when the block ends.
    """
    previous = _get_handlers()
    for number in _TERMINATION_SIGNALS:
        if previous.get(number) == signal.SIG_DFL:
            signal.signal(number, _raise_terminated)
    try:
        yield
    finally:
        if restore:
            for signal_number, handler in previous.items():
                signal.signal(signal_number, handler)


def ignore_interrupts() -> None:
    """Inside `handle_termination`, let a command that has committed print its result and exit with status 0."""
    if _raise_terminated in (handlers := _get_handlers()).values():
        for number in handlers:
            signal.signal(number, signal.SIG_IGN)


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Deliver the signals that Python handles when the block ends."""
    previous = {number: handler for number, handler in _get_handlers().items() if callable(handler)}
    received: list[int] = []
    try:
        for number in previous:
            signal.signal(number, lambda signal_number, frame: received.append(signal_number))
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])

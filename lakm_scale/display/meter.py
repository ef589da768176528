"""Progress events, and the throughput and remaining time estimated from them."""

from collections import deque
from typing import NamedTuple

# Throughput is measured over a sliding window, so that it follows changes such as the end of the cached data.
_RATE_WINDOW_SECONDS = 10.0


class Progress(NamedTuple):
    """The event that a `progress` callback receives.

    Attributes
    ----------
    phase : str
        Name of the current phase, such as "convert" or "assign".
    rows : int
        Number of rows processed so far in the current pass.
    total_rows : int or None
        Number of rows in the pass, or None for a stream of unknown length.
    """

    phase: str
    rows: int
    total_rows: int | None


class ProgressFrame(NamedTuple):
    """The content of one refresh of the display."""

    phase: str
    fraction: float | None  # completed fraction in [0, 1], or None if the total is unknown
    status_text: str


class _RateSample(NamedTuple):
    timestamp: float
    row_count: int


class ProgressMeter:
    """Converts timestamped events to frames. `now` is a monotonic time in seconds."""

    def __init__(self, unit: str, now: float) -> None:
        self._unit = unit
        self._start_time = now
        self._last_event = Progress("start", 0, None)
        self._samples = deque([_RateSample(now, 0)])

    def record_event(self, event: Progress, now: float) -> None:
        is_new_pass = event.phase != self._last_event.phase or not event.rows or event.rows < self._last_event.rows
        if is_new_pass:
            self._samples.clear()
        self._last_event = event
        self._samples.append(_RateSample(now, event.rows))
        while len(self._samples) > 2 and self._samples[1].timestamp < now - _RATE_WINDOW_SECONDS:
            self._samples.popleft()

    def make_frame(self, now: float) -> ProgressFrame:
        phase, row_count, total_rows = self._last_event
        elapsed_text = f"{_format_duration(now - self._start_time)} so far"
        if row_count == (total_rows or 0):  # no pass is running
            return ProgressFrame(phase, None, elapsed_text)
        total_text = f" of {_format_quantity(total_rows)}" if total_rows else ""
        fields = [f"{_format_quantity(row_count)}{total_text} {self._unit}"]
        oldest = self._samples[0]
        rows_per_second = (row_count - oldest.row_count) / (now - oldest.timestamp) if now > oldest.timestamp else 0
        if rows_per_second:
            fields.append(f"{_format_quantity(rows_per_second)}/s")
        if rows_per_second and total_rows:
            fields.append(f"{_format_duration(max(total_rows - row_count, 0) / rows_per_second)} left")
        else:
            fields.append(elapsed_text)
        return ProgressFrame(phase, min(row_count / total_rows, 1) if total_rows else None, ", ".join(fields))


def _format_quantity(number: float) -> str:
    """Format `number` with three significant digits and an SI prefix."""
    for scale, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= 0.9995 * scale:
            return f"{number / scale:.3g}{prefix}"
    return f"{number:.3g}"


def _format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"

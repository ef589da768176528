"""Escape control characters in user-supplied text."""

from typing import Any


def to_printable(value: Any, width: int | None = None) -> str:
    """Convert `value` to one line of at most `width` characters, with control characters backslash-escaped."""
    text = str(value) if width is None else str(value)[: width + 1]
    text = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
    return text if width is None or len(text) <= width else text[: width - 1] + "…"

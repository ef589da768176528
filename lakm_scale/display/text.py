"""Summaries as plain text. Control characters in labels, column names and file names are escaped."""

import os
from collections.abc import Mapping
from typing import Any

from lakm_scale.display.escaping import to_printable


def format_name_list(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def format_count(count: float, noun: str) -> str:
    """Format `count` followed by the singular or plural of `noun`."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def format_summary(summary: Mapping[str, str]) -> str:
    """Format `summary` as two aligned columns."""
    names = [to_printable(name) for name in summary]
    width = max(map(len, names))
    return "\n".join(
        f"{name:<{width}}  {to_printable(text)}" for name, text in zip(names, summary.values(), strict=True)
    )


def summarize_store(info: Mapping[str, Any]) -> dict[str, str]:
    """Build a store's summary, as a text for each field name, from its `info()`."""
    counts = info["counts"]
    lines = {
        "store": info["path"].removeprefix(os.getcwd() + os.sep),
        "rows": f"{info['rows']:,} in {format_count(info['segments'], 'segment')}",
        "from": _abbreviate_names(info["shards"]),
        "features": f"{info['features']:,} {info['dtype']}",
        "labels": f"{len(counts):,}, of {min(counts):,} to {max(counts):,} rows" if counts else "none",
    }
    if counts and info["null_labels"]:
        lines["no label"] = format_count(info["null_labels"], "row")
    if info.get("unmatched_rows"):
        lines["no matching id"] = f"{format_count(info['unmatched_rows'], 'row')}, left unlabeled"
    if info["nonfinite_rows"]:
        lines["not finite"] = f"{format_count(info['nonfinite_rows'], 'row')}, which fits leave out"
    if "feature_columns" in info:
        lines["feature columns"] = _abbreviate_names(info["feature_columns"])
        lines["label column"] = info["label_column"] or "none"
        lines["id column"] = {None: "none", "": "(unnamed)"}.get(info["id_column"], info["id_column"])
        lines["dropped columns"] = _abbreviate_names(info["dropped_columns"], 20) or "none"
    if "delimiter" in info:
        header = "a header" if info["header"] else "no header"
        lines["text"] = f"{header}, delimiter {info['delimiter']!r}, decimal mark {info['decimal']!r}"
    if info.get("title_lines") or info.get("empty_rows"):
        lines["passed over"] = f"{info.get('title_lines', 0):,} title lines, {info['empty_rows']:,} empty rows"
    return lines


def _abbreviate_names(names: list[str], max_names: int = 6) -> str:
    names = [name or "(unnamed)" for name in names]
    if len(names) > max_names:
        names = [*names[: max_names - 2], "...", f"{names[-1]} ({len(names):,} in all)"]
    return ", ".join(names)

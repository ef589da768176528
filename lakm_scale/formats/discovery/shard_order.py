"""The order of shards, and whether values that are paired with their rows by position depend on it.

Natural order puts `part2` before `part10`. Shells, `sorted()` and `pandas.read_parquet` put `part10` first.
"""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from lakm_scale.errors import InputError


class Shard(Protocol):
    """A `Reader`, an `InputFile` or a `ShardName`."""

    @property
    def name(self) -> str: ...

    @property
    def is_order_ambiguous(self) -> bool: ...


class ShardName(NamedTuple):
    """The name of a shard in a sorted list."""

    name: str
    is_order_ambiguous: bool = False  # shard_order is None, and the index of this shard depends on it


def _get_natural_key(name: str) -> tuple[list[Any], str]:
    tokens = re.split(r"([0-9]+)", name)
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name


def _get_locale_key(name: str) -> str:
    """The primary collation key of locales such as en_US, which ignore case and punctuation."""
    return re.sub(r"[\W_]", "", name).casefold()


SORT_KEYS: dict[str, Callable[[str], Any]] = {"natural": _get_natural_key, "lexicographic": str}


def remove_shard_numbers(name: str, replacement: str = "") -> str:
    """Return `name` without its numbers and hashes, which leaves what the shards of one data set have in common."""
    return re.sub(r"[0-9a-f-]{8,}|[0-9]+", replacement, name)


def sort_shards(names: Iterable[str], shard_order: str | None) -> list[ShardName]:
    """Sort the matches of a glob, or the files of a directory or archive. The default is natural order."""
    if shard_order is not None:
        return [ShardName(name) for name in sorted(names, key=SORT_KEYS[shard_order])]
    natural = sorted(names, key=_get_natural_key)
    return [ShardName(name, name != other) for name, other in zip(natural, sorted(natural), strict=True)]


def order_paths(paths: Iterable[Any], shard_order: str | None) -> list[ShardName]:
    """Order an explicit list of paths, which may be a glob that a shell expanded.

    `shard_order` applies to a list that is already sorted, or else to each sorted run of similar names in it. Any
    other order is deliberate and is kept. With `shard_order=None` no path moves.
    """
    names = [os.fspath(path) for path in paths]
    runs = [names] if _is_sorted(names) else [list(run) for _, run in groupby(names, remove_shard_numbers)]
    return [shard for run in runs for shard in _order_run(run, shard_order)]


def _is_sorted(names: list[str]) -> bool:
    keys = (*SORT_KEYS.values(), str.casefold, _get_locale_key)
    return any(names == sorted(names, key=key) for key in keys)


def _order_run(names: list[str], shard_order: str | None) -> list[ShardName]:
    natural = sorted(names, key=_get_natural_key)
    if natural == sorted(names) or not _is_sorted(names):
        return [ShardName(name) for name in names]
    if shard_order is not None:
        return sort_shards(names, shard_order)
    return [ShardName(name, name != other) for name, other in zip(names, natural, strict=True)]


def is_pairing_ambiguous(point_shards: Sequence[Shard], value_shards: Sequence[Shard] = ()) -> bool:
    """Return whether `shard_order` decides which row each label or weight belongs to.

    Parameters
    ----------
    point_shards : the shards of the points, in the order in which they are read.
    value_shards : likewise, the files of the labels or weights; empty for values in memory.
    """
    if not any(shard.is_order_ambiguous for shard in (*point_shards, *value_shards)):
        return False
    point_numbers = _get_shard_numbers(point_shards)
    value_numbers = _get_shard_numbers(value_shards[: len(point_shards)])  # max_rows can end the points early
    return point_numbers is None or point_numbers != value_numbers


def find_mismatched_shard(point_shards: Sequence[Shard], other_shards: Sequence[Shard]) -> int | None:
    """Return the first index at which two equally long lists of numbered files differ in their numbers, or None."""
    point_numbers = _get_shard_numbers(point_shards)
    other_numbers = _get_shard_numbers(other_shards)
    if point_numbers is None or other_numbers is None:
        return None
    pairs = enumerate(zip(point_numbers, other_numbers, strict=True))
    return next((index for index, (numbers, others) in pairs if numbers != others), None)


def _get_shard_numbers(shards: Sequence[Shard]) -> list[tuple[int, ...]] | None:
    """Return the leading numbers that distinguish the names, or None if their numbers do not."""
    numbers = [[int(digits) for digits in re.findall(r"[0-9]+", shard.name)] for shard in shards]
    varying_columns = []
    for column in zip(*numbers, strict=False):
        if len(set(column)) > 1:
            varying_columns.append(column)
            keys = list(zip(*varying_columns, strict=True))
            if len(set(keys)) == len(shards):
                return keys
    return None


def check_shard_order(point_shards: Sequence[Shard], value_shards: Sequence[Shard] = (), role: str = "labels") -> None:
    """Raise `InputError` if `is_pairing_ambiguous`. `role` names the values in the message."""
    if not is_pairing_ambiguous(point_shards, value_shards):
        return
    shard = next(shard for shard in (*point_shards, *value_shards) if shard.is_order_ambiguous)
    raise InputError(
        f"The rows and {role} are paired by position, but the index of the shard {shard.name} depends on the sort "
        f"order. Pass the order in which the {role} were written: shard_order='natural' (--shard-order natural) for "
        "2 before 10, or shard_order='lexicographic' (--shard-order lexicographic) for 10 before 2, as in sorted() "
        "and pandas.read_parquet."
    )

"""The order of the shards of a store, where `shard_order` did not decide it.

A conversion without labels accepts shards whose natural and lexicographic orders differ, and records the order that it
used. Labels that are later paired with the store by position must confirm that order.
"""

from collections.abc import Sequence
from itertools import groupby

from lakm_scale.errors import InputError
from lakm_scale.formats.discovery.shard_order import (
    SORT_KEYS,
    Shard,
    ShardName,
    is_pairing_ambiguous,
    remove_shard_numbers,
)
from lakm_scale.store.reader import Store

ASSUMED_ORDER_KEY = "assumed_shard_order"  # in the table metadata of the manifest
MIXED_ORDER = "mixed"  # no value of shard_order describes it


def detect_assumed_order(shards: Sequence[Shard]) -> str | None:
    """Return a value of `shard_order` that describes `shards`, or `MIXED_ORDER`; None if their order is unambiguous."""
    names = [shard.name for shard in shards]
    if not any(shard.is_order_ambiguous for shard in shards):
        return None
    runs = [list(run) for _, run in groupby(names, remove_shard_numbers)]
    orders = (order for order, key in SORT_KEYS.items() if all(run == sorted(run, key=key) for run in runs))
    return next(orders, MIXED_ORDER)


def is_order_confirmed(store: Store, value_shards: Sequence[Shard], shard_order: str | None, role: str) -> bool:
    """Return whether `store` has an assumed order, which the values follow. Raises `InputError` if they may not."""
    assumed_order = store.manifest.table_metadata.get(ASSUMED_ORDER_KEY)
    if assumed_order is None:
        return False
    store_shards = [ShardName(name, is_order_ambiguous=True) for name in store.manifest.shards]
    if shard_order == assumed_order or not is_pairing_ambiguous(store_shards, value_shards):
        return True
    confirmation = (
        f"If the {role} follow that order, as those of a fit on this store do, pass shard_order={assumed_order!r} "
        f"(--shard-order {assumed_order}). Otherwise convert"
    )
    raise InputError(
        f"The rows and {role} are paired by position, but {store.path} was converted without shard_order from shards "
        f"whose natural order (2 before 10) and lexicographic order (10 before 2) differ, and holds them in "
        f"{assumed_order} order. {'Convert' if assumed_order == MIXED_ORDER else confirmation} the points again, with "
        f"the shard_order (--shard-order) in which the {role} were written."
    )

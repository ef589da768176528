"""Keep the garbage collector from traversing the objects of libraries while a command imports them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Collect no cycles in the block, and then move all objects to the oldest generation, which is rarely traversed."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()
        if was_enabled:
            gc.enable()

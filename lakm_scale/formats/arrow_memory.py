"""Control Arrow's memory pool."""


def release_arrow_memory() -> None:
    """Return the pool's free pages to the system. Otherwise it retains about as many again as are in use."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()

"""Arrow IPC files in scratch space. pyarrow is imported on first use, since most fits do not need it."""

from typing import Any

import numpy as np

from lakm_scale.io.locations import Location, write_atomically


def write_arrow_file(path: Location, rows: Any) -> None:
    """Write an Arrow table or record batch atomically, so that a task may run twice."""
    import pyarrow as pa

    def write_rows(sink: Any) -> None:
        with pa.ipc.new_file(sink, rows.schema) as writer:
            writer.write(rows)

    # A buffer that grows by doubling would hold up to three copies, so a dry run measures the size first.
    counter = pa.MockOutputStream()
    write_rows(counter)
    buffer = pa.allocate_buffer(counter.size())
    write_rows(pa.FixedSizeBufferWriter(buffer))
    write_atomically(path, buffer)


def read_arrow_rows(path: str, start: int, stop: int) -> Any:
    """Return a copy of a row range of a local file with one record batch. The file is unmapped on return."""
    import pyarrow as pa

    with pa.memory_map(path) as file:
        return pa.ipc.open_file(file).get_batch(0).take(np.arange(start, stop))

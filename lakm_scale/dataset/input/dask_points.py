"""A Dask array as the points of a job on a cluster: workers write its chunks to scratch space for the passes."""

from functools import partial
from itertools import pairwise

import numpy as np

from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import ArrayChunk, DaskChunks, Reduction
from lakm_scale.formats.arrays import ArrayReader, ConcatenatedArray, get_feature_count
from lakm_scale.formats.casting import cast_points
from lakm_scale.formats.chunked.dask_arrays import require_dense_chunk
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.io.memory_map import FileArray
from lakm_scale.io.scratch import spill_if_needed
from lakm_scale.pairing.opening import resolve_chunk_sizes
from lakm_scale.store.input_source import InputSource


def open_dask_points(context: JobContext, points: InputSource) -> ArrayReader:
    """Return a reader that reports the shape and dtype. Only `spill_dask_points` reads its array."""
    get_feature_count(points.name, points.value)  # validate the shape before any chunk is computed
    array = resolve_chunk_sizes(context, points.value)
    return ArrayReader(array, points.name, points.options.max_rows, points.options.dtype)


def spill_dask_points(context: JobContext, reader: ArrayReader, options: ReadOptions) -> ArrayReader:
    """Compute the array of `reader` into one scratch file for each row chunk, and return a reader of those files."""
    array = reader.array[: reader.n_rows]
    nonempty_lengths = tuple(filter(None, array.chunks[0]))
    array = array.rechunk((nonempty_lengths, -1))
    directory = context.make_scratch_directory("points")
    write_chunk = partial(_write_chunk, directory, reader.dtype, options.dtype is not None)
    with context.profile_phase("convert"):
        context.run(Reduction.collect(write_chunk), DaskChunks(array))
    bounds = np.cumsum([0, *nonempty_lengths])
    files = [
        FileArray(f"{directory}/{start}", 0, (stop - start, reader.n_features), reader.dtype)
        for start, stop in pairwise(bounds.tolist())
    ]
    return ArrayReader(ConcatenatedArray(files, bounds), reader.name)


def _write_chunk(directory: str, dtype: np.dtype, may_round: bool, chunk: ArrayChunk) -> None:
    points = cast_points(require_dense_chunk(chunk.values), dtype, may_round, "X", chunk.first_row)
    spill_if_needed(directory, str(chunk.first_row), points)

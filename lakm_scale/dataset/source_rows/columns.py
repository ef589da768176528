"""`SourceColumns`: what an output copies from each input row. An array or a store has an id and a vector."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.dataset.partitions import Partition, ScanOptions, SegmentPartition
from lakm_scale.store.ids import StoredIds


class SourceBatch(NamedTuple):
    """Rows of one partition as the input has them, invalid ones included."""

    columns: pa.Table
    points: np.ndarray  # (n_rows, n_features), before any preprocessing
    positions: np.ndarray  # (n_rows,) as in `Block`


@dataclass(frozen=True)
class SourceColumns(ABC):
    """Reads the columns of the partitions of one input. It is sent to workers.

    Attributes
    ----------
    schema : pyarrow.Schema
    has_key : bool
        Whether a column identifies the row: its id, or its row number.
    row_bytes : int
        The estimated mean size of a row in memory.
    """

    schema: pa.Schema
    has_key: bool
    row_bytes: int

    @abstractmethod
    def iter_batches(self, partition: Partition, scan_options: ScanOptions) -> Iterator[SourceBatch]:
        """Yield every row of `partition` once, in any order."""

    def iter_columns(
        self, partition: Partition, scan_options: ScanOptions, positions: np.ndarray
    ) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """Yield the columns and the positions of batches that together contain the ascending `positions`."""
        return ((batch.columns, batch.positions) for batch in self.iter_batches(partition, scan_options))

    def take(self, partition: Partition, scan_options: ScanOptions, positions: np.ndarray) -> pa.Table:
        """Return the rows of `partition` at the ascending `positions`."""
        tables = []
        found_indices = []
        for columns, batch_positions in self.iter_columns(partition, scan_options, positions):
            indices = np.searchsorted(positions, batch_positions).clip(max=len(positions) - 1)
            rows = np.flatnonzero(positions[indices] == batch_positions)
            tables.append(columns.take(rows))
            found_indices.append(indices[rows])
        return pa.concat_tables(tables).take(np.argsort(np.concatenate(found_indices)))


@dataclass(frozen=True)
class VectorColumns(SourceColumns):
    """The columns `id`, or `row` if the input has no ids, and `vector`."""

    @classmethod
    def from_input(cls, opened_input: OpenedInput) -> VectorColumns:
        key_field = pa.field("row", pa.int64())
        key_bytes = key_field.type.byte_width
        store = opened_input.store
        if store is not None and store.has_ids:
            key_field = pa.field("id", StoredIds(store.segments).arrow_type)
            key_bytes += sum(entry.id_bytes for entry in store.manifest.segments) // store.n_rows
        vector_type = pa.list_(pa.from_numpy_dtype(opened_input.dtype), opened_input.n_features)
        return cls(pa.schema([key_field, ("vector", vector_type)]), True, key_bytes + opened_input.row_bytes)

    def iter_batches(self, partition: Partition, scan_options: ScanOptions) -> Iterator[SourceBatch]:
        ids = None
        if "id" in self.schema.names:
            assert isinstance(partition, SegmentPartition)
            ids = StoredIds([partition.segment]).take(np.arange(partition.n_rows)).cast(self.schema.field("id").type)
        for raw_points, positions, _ in partition.read_raw_blocks(scan_options):
            points = np.ascontiguousarray(raw_points)
            keys = partition.first_row + positions.astype(np.int64) if ids is None else ids.take(positions)
            vectors = pa.FixedSizeListArray.from_arrays(pa.array(points.ravel()), points.shape[1])
            yield SourceBatch(pa.table([keys, vectors], schema=self.schema), points, positions)

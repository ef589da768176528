"""Partitions, which are the rows of one task, and the blocks that they are read in."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.chunking import ChunkingConfig, get_chunking
from lakm_scale.dataset.preprocessing import Preprocessing, get_preprocessed_dtype
from lakm_scale.formats.reader import SeekableReader
from lakm_scale.io.memory_map import FileArray
from lakm_scale.io.prefetch import prefetch_reads
from lakm_scale.kernels.distances.row_distances import normalize_rows
from lakm_scale.kernels.jit.compiler import as_kernel_input, as_kernel_weights
from lakm_scale.kernels.rows.grouping import apply_lookup_table, expand_runs, gather_rows
from lakm_scale.kernels.rows.hash_sampling import find_hash_window_slices, select_rows_by_hash
from lakm_scale.kernels.rows.nonfinite import find_nonfinite_rows
from lakm_scale.store.manifest import Segment
from lakm_scale.store.row_ranges import is_cheaper_than_full_read, read_row_ranges
from lakm_scale.store.segment_writer import describe_nonfinite, make_nonfinite_error

FLOAT64_BYTES = 8
_NULL_CODE = -1
# A block that is a view and is traversed once need not fit the CPU cache, and larger blocks save interpreter overhead.
_SINGLE_READ_BLOCK_FACTOR = 8

# The points, their positions, and their groups if the partition itself stores them. See `Block`. This is a plain tuple
# because one is created for every block.
type RawBlock = tuple[np.ndarray, np.ndarray, np.ndarray | None]


class Block(NamedTuple):
    """Valid rows of one partition, in no particular order."""

    points: np.ndarray  # (n_rows, n_features), C-contiguous
    groups: np.ndarray  # (n_rows,) int32 predicted clusters; `n_groups` means no prediction
    positions: np.ndarray  # (n_rows,) uint32 input row indices, relative to the first row of the partition
    weights: np.ndarray | None = None  # (n_rows,) float64
    draws: np.ndarray | None = None  # (n_rows,) float64 uniform random values, if a `HashWindow` selected the rows

    def take(self, rows: np.ndarray | slice) -> Block:
        """Return the block of the given row indices."""
        return Block._make(None if column is None else column[rows] for column in self)


class HashWindow(NamedTuple):
    """A random sample: the rows whose hash, minus `offset` and scaled to [0, 1), is below `rates[group] * weight`."""

    offset: int
    rates: np.ndarray  # (n_groups + 1,) float64 sampling probability per unit of weight

    def compute_sampling_weights(self, block: Block) -> np.ndarray | None:
        """Return each sampled row's weight divided by its inclusion probability, or None if all are equal."""
        if block.weights is None and self.rates.min() == self.rates.max():
            return None
        weights = 1 if block.weights is None else block.weights
        return weights / np.minimum(1, self.rates[block.groups] * weights)


@dataclass(frozen=True)
class NullCodes:
    """The label codes of a partition that has no label. They take no memory until they are read."""

    n_rows: int

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.zeros(self.n_rows, np.uint8)[rows]


class PartitionLabels(NamedTuple):
    """The labels of one partition, when they are given separately from the points, as `values[codes]`."""

    codes: np.ndarray | FileArray | NullCodes  # (n_rows,) in input order; the code `len(values)` marks a null
    values: np.ndarray | FileArray


class BlockHandling(NamedTuple):
    """What the map function of a pass does with each block, so that the scan can omit work."""

    checks_finite: bool = False  # it detects NaN and infinity, and then calls `BlockIterator.check_finite`
    normalizes: bool = False  # it scales rows to unit length itself, or calls `BlockIterator.normalize_block`
    reads_once: bool = False  # it traverses a block once, so the block need not fit the CPU cache


@dataclass(frozen=True)
class ScanOptions:
    """How every partition of one dataset turns its rows into blocks. Each task receives a copy."""

    group_of_code: np.ndarray  # int32, indexed by label code + 1, so that the null code comes first
    check_finite: bool = False  # rows may contain NaN or infinity
    skip_invalid: bool = False  # omit rows that are not finite or cannot be normalized, instead of raising an error
    normalize: bool = False  # scale rows to unit length, as float64
    verify_checksums: bool = True
    window: HashWindow | None = None  # read only this sample
    labels: np.ndarray | None = None  # the sorted label value of each code, if the partitions have `label_codes`
    preprocessing: Preprocessing | None = None  # applied after `check_finite` and before `normalize`
    handling: BlockHandling = field(default_factory=BlockHandling)
    chunking: ChunkingConfig = field(default_factory=get_chunking)

    @property
    def converts_rows(self) -> bool:
        """Whether the rows of a block may differ from the stored rows."""
        return self.normalize or self.preprocessing is not None

    def get_block_dtype(self, stored_dtype: np.dtype) -> np.dtype:
        """Return the dtype of the points of the blocks."""
        if self.normalize:
            return np.dtype(np.float64)
        return stored_dtype if self.preprocessing is None else get_preprocessed_dtype(stored_dtype)

    def derive_for_pass(self, window: HashWindow | None, requested: BlockHandling) -> ScanOptions:
        """Return the options of one pass, with as much of the `requested` handling as applies to this dataset."""
        # Skipping and converting need the check to come first, and a window copies its rows, so checking is cheap.
        can_defer_check = self.check_finite and not (self.skip_invalid or self.converts_rows) and window is None
        checks_finite = requested.checks_finite and can_defer_check
        scan_traverses_blocks = self.converts_rows or (self.check_finite and not checks_finite)
        handling = BlockHandling(
            checks_finite=checks_finite,
            normalizes=requested.normalizes and self.normalize,
            reads_once=requested.reads_once and not scan_traverses_blocks,
        )
        return copy.replace(self, window=window, handling=handling)

    def map_codes_to_groups(self, codes: np.ndarray) -> np.ndarray:
        """Return the int32 group of each label code of a store."""
        return _look_up_groups(codes, _NULL_CODE, self.group_of_code)

    def make_group_table(self, values: np.ndarray) -> np.ndarray:
        """Return the int32 group of each of one partition's label `values`, followed by the group of a null."""
        assert self.labels is not None
        codes = np.searchsorted(self.labels, values.astype(self.labels.dtype))
        return self.group_of_code[np.append(codes, _NULL_CODE) - _NULL_CODE]


def _look_up_groups(codes: np.ndarray, min_code: int, table: np.ndarray) -> np.ndarray:
    groups = np.empty(len(codes), np.int32)
    apply_lookup_table(as_kernel_input(codes), min_code, as_kernel_input(table), groups)
    return groups


@dataclass(frozen=True, kw_only=True)
class Partition(ABC):
    """Consecutive input rows, which one task processes. A subclass implements `read_raw_blocks`."""

    name: str  # of the file or store, for error messages
    first_row: int  # index in the complete input
    row_in_shard: int  # index of the same row in its file
    first_row_key: int  # see `make_row_key`
    n_rows: int
    label_codes: PartitionLabels | None = None
    weights: np.ndarray | FileArray | None = None  # (n_rows,) float64, in input order

    @property
    def is_sampled(self) -> bool:
        """Whether the partition reads only a sample of its rows, even in a full pass."""
        return False

    def get_row_range_fields(self) -> dict[str, Any]:
        """Return the constructor arguments for another partition over the same rows."""
        return {name: getattr(self, name) for name in ("name", "first_row", "row_in_shard", "first_row_key", "n_rows")}

    def get_checksum_key(self) -> str | None:
        """Return an identifier of the stored data that has checksums, or None if there is none."""
        return None

    def estimate_read_fraction(self, rate: float) -> float:
        """Return the fraction of the rows that is read to sample the fraction `rate` of them."""
        return 1

    @abstractmethod
    def read_raw_blocks(self, scan_options: ScanOptions) -> Iterator[RawBlock]:
        """Yield the stored rows, before sampling, validation and normalization."""

    def iter_blocks(self, scan_options: ScanOptions, count_bytes: Callable[[int], None]) -> Iterator[Block]:
        """Yield the non-empty blocks, and call `count_bytes` with the size of the points that each read returns."""
        weights = None if self.weights is None else self.weights[:]
        if self.label_codes is not None:
            codes = self.label_codes.codes[:]
            group_table = scan_options.make_group_table(self.label_codes.values[:])
        checks_finite = scan_options.check_finite and not scan_options.handling.checks_finite
        normalizes = scan_options.normalize and not scan_options.handling.normalizes
        for points, positions, groups in self.read_raw_blocks(scan_options):
            count_bytes(points.nbytes)
            if self.label_codes is not None:
                groups = _look_up_groups(self._take_positions(codes, positions), 0, group_table)
            elif groups is None:
                groups = np.full(len(points), scan_options.group_of_code[0])
            block_weights = None if weights is None else self._take_positions(weights, positions)
            block = Block(points, groups, positions, block_weights)
            if scan_options.window is not None:
                block = self._sample_block(block, scan_options.window)
            if not block.points.flags.c_contiguous:
                block = block._replace(points=np.ascontiguousarray(block.points))
            if checks_finite:
                block = self.filter_nonfinite(block, scan_options)
            if scan_options.preprocessing is not None:
                block = block._replace(points=scan_options.preprocessing.transform_rows(block.points))
            if normalizes:
                block = self.normalize_block(block, scan_options)
            if len(block.points):
                yield block

    def filter_nonfinite(self, block: Block, scan_options: ScanOptions) -> Block:
        """Drop the rows with NaN or infinity if `scan_options.skip_invalid`, and otherwise raise `InputError`."""
        rows = find_nonfinite_rows(block.points)
        if not len(rows):
            return block
        first_row = block.points[rows[block.positions[rows].argmin()]]
        return self._drop_invalid_rows(block, rows, scan_options, describe_nonfinite(first_row, self._describe_feature))

    def _describe_feature(self, index: int) -> str:
        return f"column {index}"

    def normalize_block(self, block: Block, scan_options: ScanOptions) -> Block:
        """Scale the rows to unit length. All-zero rows are invalid, and are treated as in `filter_nonfinite`."""
        points, zero_rows = normalize_rows(block.points)
        normalized = block._replace(points=points)
        is_standardized = scan_options.preprocessing is not None and scan_options.preprocessing.standardizes
        cause = "equals the mean of all rows" if is_standardized else "is all zero"
        return self._drop_invalid_rows(normalized, zero_rows, scan_options, f"{cause}, so has no direction")

    def _take_positions(self, column: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return column.take(positions)

    def _locate_row(self, position: int) -> tuple[str, int]:
        """Return the name of the file or store that holds a row, and the index of the row in it."""
        return self.name, self.row_in_shard + position

    def _sample_block(self, block: Block, window: HashWindow) -> Block:
        n_rows, n_features = block.points.shape
        selected = np.empty(n_rows, np.int64)
        draws = np.empty(n_rows)
        n_selected = select_rows_by_hash(
            as_kernel_input(block.positions),
            self.first_row_key,
            window.offset,
            as_kernel_input(block.groups),
            as_kernel_weights(block.weights),
            as_kernel_input(window.rates),
            selected,
            draws,
        )
        # Read-only points are a memory map, which must be copied, or the sample would keep its file open.
        if n_selected == n_rows and block.points.flags.writeable:
            return block._replace(draws=draws)
        selected = selected[:n_selected]
        points = np.empty((n_selected, n_features), block.points.dtype)
        gather_rows(block.points, selected, points)
        weights = None if block.weights is None else block.weights[selected]
        return Block(points, block.groups[selected], block.positions[selected], weights, draws[:n_selected].copy())

    def _drop_invalid_rows(self, block: Block, invalid_rows: np.ndarray, options: ScanOptions, reason: str) -> Block:
        if not len(invalid_rows):
            return block
        if not options.skip_invalid:
            raise make_nonfinite_error(*self._locate_row(int(block.positions[invalid_rows].min())), reason)
        return block.take(np.delete(np.arange(len(block.points)), invalid_rows))


@dataclass(frozen=True, kw_only=True)
class ReaderPartition(Partition):
    """Rows of an array or a seekable file, read without conversion."""

    reader: SeekableReader

    def get_checkpoint_key(self) -> tuple[int, int]:
        """Return the row range. The checkpoint journal identifies the input itself by its fingerprint."""
        return self.first_row, self.n_rows

    def read_raw_blocks(self, scan_options: ScanOptions) -> Iterator[RawBlock]:
        value_bytes = scan_options.get_block_dtype(self.reader.dtype).itemsize
        block_rows = scan_options.chunking.get_block_rows(self.n_rows, self.reader.n_features * value_bytes)
        if scan_options.handling.reads_once and self._reads_views():
            block_rows = min(_SINGLE_READ_BLOCK_FACTOR * block_rows, scan_options.chunking.max_block_rows)

        def read_block(start: int) -> RawBlock:
            stop = min(start + block_rows, self.n_rows)
            points = self.reader.read(self.row_in_shard + start, self.row_in_shard + stop)
            return points, np.arange(start, stop, dtype=np.uint32), None

        return prefetch_reads(read_block, range(0, self.n_rows, block_rows), self.reader.has_high_latency)

    def _describe_feature(self, index: int) -> str:
        return self.reader.describe_feature(index)

    def _reads_views(self) -> bool:
        """Return whether blocks are views of the input array, and so allocate no memory."""
        array = getattr(self.reader, "array", None)
        return (
            isinstance(array, np.ndarray)
            and not isinstance(array, np.ma.MaskedArray)
            and array.flags.aligned
            and array.flags.c_contiguous
            and array.dtype == self.reader.dtype
        )

    def _take_positions(self, column: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return column[positions[0] : positions[0] + len(positions)]  # the positions are consecutive

    def _locate_row(self, position: int) -> tuple[str, int]:
        return self.reader.locate_row(self.row_in_shard + position)


@dataclass(frozen=True, kw_only=True)
class SegmentPartition(Partition):
    """One segment of a store. Its rows are in runs of equal label, and sorted by hash within each run."""

    segment: Segment

    get_checkpoint_key = ReaderPartition.get_checkpoint_key

    @property
    def _supports_range_reads(self) -> bool:
        """Whether the sampling rate is constant within each run, so that a `HashWindow` selects row ranges."""
        return self.label_codes is None and self.weights is None

    def get_checksum_key(self) -> str:
        return str(self.segment.path)

    def estimate_read_fraction(self, rate: float) -> float:
        run_bounds = np.linspace(0, self.n_rows, self.segment.entry.n_runs + 1).astype(np.int64)
        sampled_rows = np.ceil(rate * np.diff(run_bounds)).astype(np.int64)
        row_ranges = np.column_stack([run_bounds[:-1], run_bounds[:-1] + sampled_rows])
        return rate if self._supports_range_reads and is_cheaper_than_full_read(self.segment.points, row_ranges) else 1

    def read_raw_blocks(self, scan_options: ScanOptions) -> Iterator[RawBlock]:
        array = self.segment.points
        positions = self.segment.positions.read_chunk(0)
        run_bounds, run_codes = self.segment.read_runs()
        if self.label_codes is None:
            run_groups = scan_options.map_codes_to_groups(run_codes)
        else:  # separate labels replace the store's own, whose codes are then meaningless
            run_groups = np.zeros(len(run_codes), np.int32)

        if scan_options.window is not None and self._supports_range_reads:
            row_ranges = self._find_window_ranges(scan_options.window, positions, run_bounds, run_groups)
            if is_cheaper_than_full_read(array, row_ranges):
                for rows, points in read_row_ranges(array, row_ranges):
                    yield points, positions[rows], run_groups[np.searchsorted(run_bounds, rows, "right") - 1]
                return

        block_rows = scan_options.chunking.max_block_rows
        if scan_options.converts_rows:
            value_bytes = scan_options.get_block_dtype(self.segment.dtype).itemsize
            block_rows = scan_options.chunking.get_block_rows(self.n_rows, value_bytes * array.shape[1])
        for chunk_index, chunk in enumerate(array.iter_chunks(scan_options.verify_checksums)):
            for row_in_chunk in range(0, len(chunk), block_rows):
                points = chunk[row_in_chunk : row_in_chunk + block_rows]
                start = chunk_index * array.chunk_rows + row_in_chunk
                groups = np.empty(len(points), np.int32)
                expand_runs(run_bounds, run_groups, start, groups)
                yield points, positions[start : start + len(points)], groups

    def _find_window_ranges(
        self, window: HashWindow, positions: np.ndarray, run_bounds: np.ndarray, run_groups: np.ndarray
    ) -> np.ndarray:
        """Return the non-empty (start, stop) ranges of stored rows in `window`, with shape (n_ranges, 2)."""
        ranges_by_run = np.empty((len(run_groups), 4), np.int64)  # two ranges, since the window can wrap around
        run_rates = window.rates[run_groups]
        find_hash_window_slices(positions, self.first_row_key, window.offset, run_bounds, run_rates, ranges_by_run)
        row_ranges = ranges_by_run.reshape(-1, 2)
        starts, stops = row_ranges.T
        return row_ranges[starts < stops]

"""Save the expensive nodes of each reduction, so that a rerun of the same fit can skip them.

A fit is deterministic, so a rerun requests the same reductions, called steps, in the same order. A step is identified
by its index and by a hash of all inputs of its tasks. If the hash differs, that step and all later ones are recomputed.
"""

import logging
import os
import pickle
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from copy import replace
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from crc32c import crc32c

from lakm_scale.errors import StoreError
from lakm_scale.execution.cancellation import raise_if_cancelled
from lakm_scale.execution.checkpoint.hashing import compute_step_hash
from lakm_scale.execution.checkpoint.serialization import RECORD_TYPES, CheckpointRecord, load_checkpoint_record
from lakm_scale.execution.reduction_tree import ReductionTree, Span
from lakm_scale.io.access_errors import AccessError
from lakm_scale.io.locations import Location, delete_recursively, get_storage, list_names, write_atomically
from lakm_scale.limits import MIB

MIN_CHECKPOINT_SECONDS = 2.0  # of unsaved work in a node, for it to be saved
CRC32C_RESIDUE = 0x48674BC7  # the CRC-32C of any data followed by its own CRC-32C
_ROOT_SECONDS_FRACTION = 1 / 8  # of MIN_CHECKPOINT_SECONDS, for the root of a step
_RECORD_BYTES_PER_SECOND = 8 * MIB  # per second of saved work, so that writing costs under 1% of that work
_SMALL_RECORD_BYTES = MIB  # never too large to save
_MAX_REQUIRED_RECORD_BYTES = 128 * MIB  # for a root that is saved regardless of its work
_FINGERPRINT_BYTES_PER_INTERVAL = 64 * MIB  # reading this much for the fingerprint adds MIN_CHECKPOINT_SECONDS
_RECORD_NAME = re.compile(r"step-(?P<index>\d+)-(?P<hash>\w+)-(?P<start>\d+)-(?P<stop>\d+)")
_DISCARDED_SUFFIX = ".discarded"
_logger = logging.getLogger("lakm_scale")


class FileChecksum(NamedTuple):
    """A file that the state of a node depends on."""

    path: str
    crc32c: int


class _NodeFiles(threading.local):
    files: list[FileChecksum] | None = None  # None unless this thread is computing a checkpointed node


_current_node = _NodeFiles()


def register_task_file(path: str, checksum: int) -> None:
    """Declare that the calling task's state depends on the file `path`, whose CRC-32C is `checksum`.

    Such files are not synced to disk, so a resumed fit verifies them before it restores the state.
    """
    if _current_node.files is not None:
        _current_node.files.append(FileChecksum(path, checksum))


def discard_task_files(directory: Location) -> None:
    """Delete a directory of registered files that are no longer needed, without invalidating their completed step."""
    if not get_storage(directory).has_durable_writes:
        write_atomically(directory.parent / (directory.name + _DISCARDED_SUFFIX))
    delete_recursively(directory)


def is_file_intact(file: FileChecksum) -> bool:
    """Return whether `file` exists and has the recorded checksum."""
    checksum = 0
    with suppress(FileNotFoundError), open(file.path, "rb", buffering=0) as stream:
        while data := stream.read(MIB):
            raise_if_cancelled()
            checksum = crc32c(data, checksum)
        return checksum == file.crc32c
    return False


class CheckpointedResult(NamedTuple):
    """The state of a node, and the records that cover parts of it."""

    state: Any
    files: list[FileChecksum]
    unsaved_seconds: float  # of work that no record contains
    saved_spans: list[Span]
    fallback_spans: list[Span]  # records below `saved_spans`, kept in case a power failure loses those


@dataclass(frozen=True, kw_only=True)
class CheckpointedTree(ReductionTree):
    """A tree whose tasks save and load their own nodes, so that states on a cluster do not pass through the client."""

    directory: Location
    record_prefix: Callable[[], str] | str  # lazy if possible, so that a short fit never computes the step hash
    min_seconds: float
    must_save_root: bool
    restored_spans: frozenset[Span] = frozenset()
    # Pickled with the tree, since a worker does not import the modules that register types.
    record_types: dict[str, type] = field(default_factory=RECORD_TYPES.copy)

    @property
    def restored_partition_count(self) -> int:
        return sum(span.stop - span.start for span in self.restored_spans)

    def get_record_path(self, span: Span) -> Location:
        prefix = self.record_prefix if isinstance(self.record_prefix, str) else self.record_prefix()
        return self.directory / f"{prefix}-{span.start}-{span.stop}"

    def is_restored(self, span: Span) -> bool:
        return span in self.restored_spans

    def load_node(self, span: Span) -> CheckpointedResult:
        """Load the record of `span`. Raises a StoreError if it is corrupt."""
        state, files = load_checkpoint_record(self.get_record_path(span), self.record_types)
        return CheckpointedResult(state, [FileChecksum(*file) for file in files], 0.0, [span], [])

    def compute_node(self, span: Span, child_states: list[CheckpointedResult]) -> CheckpointedResult:
        if self.is_restored(span):
            return self.load_node(span)
        start_time = time.perf_counter()
        files = [file for child in child_states for file in child.files]
        _current_node.files = files
        try:
            state = super().compute_node(span, [child.state for child in child_states])
        finally:
            _current_node.files = None
        node = CheckpointedResult(
            state,
            files,
            unsaved_seconds=time.perf_counter() - start_time + sum(child.unsaved_seconds for child in child_states),
            saved_spans=[saved for child in child_states for saved in child.saved_spans],
            fallback_spans=[fallback for child in child_states for fallback in child.fallback_spans],
        )
        return self._save_if_expensive(span, node)

    def _save_if_expensive(self, span: Span, node: CheckpointedResult) -> CheckpointedResult:
        is_root = span == self.root_span
        # Once any record exists, every root must be saved, since the files that its step read may be discarded next.
        is_required = is_root and (self.must_save_root or bool(node.saved_spans))
        if not is_required and node.unsaved_seconds < self.min_seconds * (_ROOT_SECONDS_FRACTION if is_root else 1):
            return node
        max_bytes = max(
            node.unsaved_seconds * _RECORD_BYTES_PER_SECOND,
            _MAX_REQUIRED_RECORD_BYTES if is_required else _SMALL_RECORD_BYTES,
        )
        with suppress(TypeError, pickle.PicklingError, OSError, AccessError):  # the fit can continue without the record
            record = CheckpointRecord((node.state, list(map(tuple, node.files))), self.record_types)
            if record.n_bytes <= max_bytes:
                record.save(self.get_record_path(span))
                for obsolete_span in node.fallback_spans:
                    delete_recursively(self.get_record_path(obsolete_span))
                return CheckpointedResult(node.state, node.files, 0.0, [span], node.saved_spans)
        return node


class _StoredRecord(NamedTuple):
    """A record that an earlier run saved, as parsed from its file name."""

    name: str
    step_index: int
    step_hash: str
    span: Span


def _list_stored_records(directory: Location) -> list[_StoredRecord]:
    matches = filter(None, map(_RECORD_NAME.fullmatch, list_names(directory)))
    return [
        _StoredRecord(match.string, int(match["index"]), match["hash"], Span(int(match["start"]), int(match["stop"])))
        for match in matches
    ]


class CheckpointJournal:
    """The checkpoint records of one fit.

    Parameters
    ----------
    directory : Location
        Contains the records, including any of an interrupted run.

    Attributes
    ----------
    was_resumed : bool
        Whether `directory` contained records at the start.
    """

    def __init__(self, directory: Location) -> None:
        self.directory = directory
        self.was_resumed = self.has_records()
        self._stored_records = _list_stored_records(directory)
        self._has_saved_nodes = bool(self._stored_records)
        self._step_count = 0
        self._get_input_fingerprint: Callable[[], Any] = tuple
        self._min_seconds = MIN_CHECKPOINT_SECONDS

    def has_records(self) -> bool:
        """Return whether the directory now contains any work that a rerun could reuse."""
        return any(name.startswith("step-") for name in list_names(self.directory))

    def record_external_work(self, name: str, seconds: float) -> None:
        """Mark the fit as worth resuming if the work `name`, which saves its own result, took enough `seconds`."""
        if seconds >= MIN_CHECKPOINT_SECONDS:
            write_atomically(self.directory / f"step-{name}")

    def set_input_fingerprint(self, compute_fingerprint: Callable[[], Any], n_bytes: int) -> None:
        """Include the result of `compute_fingerprint` in every step hash.

        It is called at most once and reads `n_bytes`, so the minimum work for a checkpoint grows with `n_bytes`.
        """
        self._get_input_fingerprint = cache(compute_fingerprint)
        self._min_seconds = MIN_CHECKPOINT_SECONDS * (1 + n_bytes / _FINGERPRINT_BYTES_PER_INTERVAL)

    def begin_step(
        self, tree: ReductionTree, are_files_intact: Callable[[list[FileChecksum]], bool], must_pickle: bool
    ) -> CheckpointedTree:
        """Return a variant of `tree` that saves its nodes, and restores those that an earlier run saved.

        Parameters
        ----------
        tree : ReductionTree
        are_files_intact : callable
            Verifies the files that a record depends on.
        must_pickle : bool
            Whether the returned tree is sent to other processes, which requires the step hash in advance.
        """
        step_index = self._step_count
        self._step_count += 1

        @cache
        def get_step_hash() -> str:
            row_counts = [getattr(partition, "n_rows", partition) for partition in tree.partitions]
            functions = [tree.map_partition, tree.combine, tree.finalize]
            return compute_step_hash([self._get_input_fingerprint(), *functions, tree.partitions[0], row_counts])

        def get_record_prefix() -> str:
            return f"step-{step_index}-{get_step_hash()}"

        step = CheckpointedTree(
            **vars(tree),
            directory=self.directory,
            record_prefix=get_record_prefix() if must_pickle else get_record_prefix,
            min_seconds=self._min_seconds,
            must_save_root=self._has_saved_nodes,
        )
        records = [record for record in self._stored_records if record.step_index == step_index]
        if any(record.step_hash != get_step_hash() for record in records):
            _logger.warning("The input or a parameter differs from that of the interrupted fit; discarding its work.")
            self._delete_records_from(step_index)
            return step
        restored_spans: list[Span] = []
        # Ancestors sort before their descendants, which are tried only if the ancestor is invalid.
        for span in sorted((record.span for record in records), key=lambda span: (span.start, -span.stop)):
            if restored_spans and span.start < restored_spans[-1].stop:
                continue
            if _is_record_valid(step, span, are_files_intact):
                restored_spans.append(span)
            else:
                delete_recursively(step.get_record_path(span))
        return replace(step, restored_spans=frozenset(restored_spans))

    def finish_step(self, root: CheckpointedResult) -> Any:
        """Return the result of a step, given the root node of its `CheckpointedTree`."""
        self._has_saved_nodes |= bool(root.saved_spans)
        return root.state

    def _delete_records_from(self, step_index: int) -> None:
        for record in self._stored_records:
            if record.step_index >= step_index:
                delete_recursively(self.directory / record.name)
        self._stored_records = []


def _is_record_valid(
    step: CheckpointedTree, span: Span, are_files_intact: Callable[[list[FileChecksum]], bool]
) -> bool:
    with suppress(StoreError):
        files = step.load_node(span).files
        if span == step.root_span:
            directories = {os.path.dirname(file.path) for file in files}
            discarded = {directory for directory in directories if os.path.exists(directory + _DISCARDED_SUFFIX)}
            files = [file for file in files if os.path.dirname(file.path) not in discarded]
        return are_files_intact(files)
    return False

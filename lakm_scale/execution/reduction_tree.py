"""The fixed binary tree along which every executor combines the states of a reduction."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lakm_scale.execution.cancellation import raise_if_cancelled


class Span(NamedTuple):
    """A node of the tree, identified by the half-open range of partition indices below it."""

    start: int
    stop: int


def split_span(span: Span) -> tuple[Span, Span]:
    """Return the left and right children of a node.

    The length of the left child is a power of two, so every aligned power-of-two range is a node and can be one task.
    """
    start, stop = span
    middle = start + (1 << ((stop - start - 1).bit_length() - 1))
    return Span(start, middle), Span(middle, stop)


@dataclass(frozen=True)
class ReductionTree:
    """The functions of a `Reduction`, bound to its partitions. The tree's shape depends only on the partition count."""

    map_partition: Callable[[Any], Any]
    partitions: Sequence[Any]
    combine: Callable[[Any, Any], Any]
    finalize: Callable[[Any], Any] | None = None

    @property
    def root_span(self) -> Span:
        return Span(0, len(self.partitions))

    def compute_subtree(self, span: Span, known_states: dict[Span, Any]) -> Any:
        """Compute the state of `span` recursively. Descendants in `known_states` are taken and removed from it."""
        if span in known_states:
            return known_states.pop(span)
        raise_if_cancelled()
        if span.stop - span.start == 1 or self.is_restored(span):
            return self.compute_node(span, [])
        return self.compute_node(span, [self.compute_subtree(child, known_states) for child in split_span(span)])

    def compute_node(self, span: Span, child_states: list[Any]) -> Any:
        """Compute the state of `span` from those of its two children, or from its partition if it is a leaf."""
        state = self.combine(*child_states) if child_states else self.map_partition(self.partitions[span.start])
        return self.finalize_if_root(span, state)

    def finalize_if_root(self, span: Span, state: Any) -> Any:
        """Apply `finalize` to `state` if `span` is the root."""
        return self.finalize(state) if self.finalize is not None and span == self.root_span else state

    def is_restored(self, span: Span) -> bool:
        """Return whether `compute_node` loads the state of `span` from a checkpoint, without its children."""
        return False

    def iter_task_spans(self, get_max_length: Callable[[int], int], span: Span | None = None) -> Iterator[Span]:
        """Cover `span` (by default the root) with nodes of at most `get_max_length(start)` partitions, in order.

        A restored node is never split.
        """
        span = span or self.root_span
        if span.stop - span.start <= max(get_max_length(span.start), 1) or self.is_restored(span):
            yield span
        else:
            for child in split_span(span):
                yield from self.iter_task_spans(get_max_length, child)


class TreeMerger:
    """Accepts the states of nodes in any order and from any thread, and combines siblings as soon as both exist."""

    def __init__(self, tree: ReductionTree) -> None:
        self._tree = tree
        self._root_span = tree.root_span
        self._lock = threading.Lock()
        self._pending_states: dict[Span, Any] = {}

    def add(self, span: Span, state: Any) -> None:
        """Add the state of `span`, and compute every ancestor that it completes on the calling thread."""
        while span != self._root_span:
            sibling = _find_sibling(span, self._root_span.stop)
            with self._lock:
                if sibling not in self._pending_states:
                    self._pending_states[span] = state
                    return
                known_states = {span: state, sibling: self._pending_states.pop(sibling)}
            span = Span(min(span.start, sibling.start), max(span.stop, sibling.stop))
            state = self._tree.compute_subtree(span, known_states)
        self._pending_states[span] = state

    def get_result(self) -> Any:
        """Return the state of the root, after all nodes have been added."""
        return self._pending_states.pop(self._root_span)


def _find_sibling(span: Span, partition_count: int) -> Span:
    """Return the other child of the parent of `span`, which must not be the root.

    A left child has a power-of-two length and starts at an even multiple of it. The left sibling of a right child is
    as long as the lowest set bit of that child's start.
    """
    start, stop = span
    length = stop - start
    if stop < partition_count and start % (2 * length) == 0:
        return Span(stop, min(stop + length, partition_count))
    return Span(start - (start & -start), start)

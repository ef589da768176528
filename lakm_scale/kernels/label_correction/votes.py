"""Sparse label histograms of cells, and the votes that a row collects from its nearest cells."""

from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.jit.compiler import as_kernel_input, inlined_kernel, kernel

NO_CLASS = -1


class LabelHistograms(NamedTuple):
    """The most frequent classes of each cell. Both arrays have shape (n_cells, n_slots).

    Counts are exact until a cell sees more classes than it has slots. Then a new class and the rarest one cancel each
    other, as in the Misra-Gries summary, so counts are lower bounds and the frequent classes stay.
    """

    classes: np.ndarray  # int32; the used slots come first, then NO_CLASS
    weights: np.ndarray  # float32


class Votes(NamedTuple):
    candidates: np.ndarray  # (n_rows, n_candidates) int32 classes; NO_CLASS in unused slots
    weights: np.ndarray  # (n_rows, n_candidates, n_widths) float32


def allocate_histograms(n_cells: int, n_slots: int) -> LabelHistograms:
    return LabelHistograms(np.full((n_cells, n_slots), NO_CLASS, np.int32), np.zeros((n_cells, n_slots), np.float32))


def add_labels(histograms: LabelHistograms, cells: np.ndarray, weights: np.ndarray, classes: np.ndarray) -> None:
    """Add the int32 class of each row to its (n_rows, n_neighbors) int32 `cells`, with the float32 `weights`."""
    _add_labels(*histograms, as_kernel_input(cells), as_kernel_input(weights), as_kernel_input(classes))


def merge_histograms(left: LabelHistograms, right: LabelHistograms) -> LabelHistograms:
    """Return the sum of two histograms of the same cells."""
    merged = LabelHistograms(left.classes.copy(), left.weights.copy())
    _merge_histograms(*merged, *map(as_kernel_input, right))
    return merged


@inlined_kernel
def _add_label(slot_classes: np.ndarray, slot_weights: np.ndarray, cell: int, label: int, weight: float) -> None:
    rarest = 0
    for slot in range(slot_classes.shape[1]):
        if slot_classes[cell, slot] == label or slot_classes[cell, slot] == NO_CLASS:
            slot_classes[cell, slot] = label
            slot_weights[cell, slot] += weight
            return
        if slot_weights[cell, slot] < slot_weights[cell, rarest]:
            rarest = slot
    if weight >= slot_weights[cell, rarest]:
        slot_classes[cell, rarest] = label
    slot_weights[cell, rarest] = abs(slot_weights[cell, rarest] - weight)


@kernel
def _add_labels(
    slot_classes: np.ndarray, slot_weights: np.ndarray, cells: np.ndarray, weights: np.ndarray, classes: np.ndarray
) -> None:
    for row in range(len(cells)):
        for rank in range(cells.shape[1]):
            if weights[row, rank] > 0:
                _add_label(slot_classes, slot_weights, cells[row, rank], classes[row], weights[row, rank])


@kernel
def _merge_histograms(
    slot_classes: np.ndarray, slot_weights: np.ndarray, other_classes: np.ndarray, other_weights: np.ndarray
) -> None:
    for cell in range(len(other_classes)):
        for slot in range(other_classes.shape[1]):
            if other_classes[cell, slot] == NO_CLASS:
                break
            _add_label(slot_classes, slot_weights, cell, other_classes[cell, slot], other_weights[cell, slot])


def collect_votes(
    histograms: LabelHistograms,
    cells: np.ndarray,
    kernel_weights: np.ndarray,
    own_weights: np.ndarray,
    required: np.ndarray,
    appended: np.ndarray,
    n_classes: int,
    n_candidates: int,
) -> Votes:
    """Sum the histograms of each row's cells under several kernels, without the row's own label.

    Parameters
    ----------
    cells : (n_rows, n_neighbors) int32 array
    kernel_weights : (n_rows, n_neighbors, n_widths) float32 array
    own_weights : (n_rows, n_neighbors) float32 array
        With which `add_labels` added the row's class to `cells`.
    required : (n_rows, n_required) int32 array
        Classes that become candidates even without a vote, the row's own class first. `n_classes` means none.
    appended : (n_rows, n_appended) int32 array
        Classes that follow the candidates in the result, whether or not they are among them.
    n_candidates : int
        If it equals `n_classes`, the candidates are all classes in order. Otherwise they are the required classes, and
        then those with the most votes.
    """
    n_rows, _, n_widths = kernel_weights.shape
    candidates = np.hstack([np.full((n_rows, n_candidates), NO_CLASS, np.int32), appended])
    votes = Votes(candidates, np.zeros((*candidates.shape, n_widths), np.float32))
    arrays = map(as_kernel_input, (*histograms, cells, kernel_weights, own_weights, required))
    _collect_votes(*arrays, n_classes, n_candidates, *votes)
    return votes


@kernel
def _collect_votes(
    slot_classes: np.ndarray,
    slot_weights: np.ndarray,
    cells: np.ndarray,
    kernel_weights: np.ndarray,
    own_weights: np.ndarray,
    required: np.ndarray,
    n_classes: int,
    n_candidates: int,
    candidates: np.ndarray,
    votes: np.ndarray,
) -> None:
    n_widths = kernel_weights.shape[2]
    totals = np.zeros((n_classes, n_widths), np.float32)
    is_seen = np.zeros(n_classes + 1, np.bool_)
    is_seen[n_classes] = True
    seen_classes = np.empty(n_classes, np.int32)
    priorities = np.empty(n_classes, np.float32)
    for row in range(len(cells)):
        n_seen = 0
        for index in range(required.shape[1]):
            label = required[row, index]
            if not is_seen[label]:
                is_seen[label] = True
                seen_classes[n_seen] = label
                n_seen += 1
        n_required = n_seen
        for rank in range(cells.shape[1]):
            cell = cells[row, rank]
            for slot in range(slot_classes.shape[1]):
                label = slot_classes[cell, slot]
                if label == NO_CLASS:
                    break
                weight = slot_weights[cell, slot]
                if label == required[row, 0]:
                    weight = max(weight - own_weights[row, rank], np.float32(0))
                if not is_seen[label]:
                    is_seen[label] = True
                    seen_classes[n_seen] = label
                    n_seen += 1
                for width in range(n_widths):
                    totals[label, width] += weight * kernel_weights[row, rank, width]

        if n_candidates == n_classes:
            for label in range(n_classes):
                candidates[row, label] = label
        else:
            for index in range(n_seen):
                priorities[index] = np.inf if index < n_required else totals[seen_classes[index]].sum()
            for slot in range(min(n_candidates, n_seen)):
                best = priorities[:n_seen].argmax()
                candidates[row, slot] = seen_classes[best]
                priorities[best] = -1
        for slot in range(candidates.shape[1]):
            if candidates[row, slot] != NO_CLASS:
                for width in range(n_widths):
                    votes[row, slot, width] = totals[candidates[row, slot], width]
        for index in range(n_seen):
            is_seen[seen_classes[index]] = False
            for width in range(n_widths):
                totals[seen_classes[index], width] = 0

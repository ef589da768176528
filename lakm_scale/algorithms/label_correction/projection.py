"""Map rows to the centered float32 space, of at most a few hundred dimensions, in which labels are predicted."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.label_correction.budget import CorrectionBudget
from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.partitions import Block, HashWindow
from lakm_scale.dataset.passes import run_pass
from lakm_scale.dataset.sampling import draw_sample
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.kernels.assignment.projection import compute_principal_directions
from lakm_scale.kernels.label_correction.linear import multiply_rows
from lakm_scale.kernels.rows.grouping import HASH_RANGE

_MAX_COORDINATE = 1e12  # in standard deviations; keeps squared distances finite in float32
_CONVERSION_VALUES = 2**18  # converted to float64 at once, so that the copy stays in the CPU cache


class ProjectedRows(NamedTuple):
    points: np.ndarray  # (n_rows, n_dimensions) float32
    given: np.ndarray  # (n_rows,) int32 class indices; `n_classes` for a row without a label
    row_numbers: np.ndarray  # (n_rows,) int64 input row indices

    def take(self, rows: np.ndarray | slice) -> ProjectedRows:
        return ProjectedRows(self.points[rows], self.given[rows], self.row_numbers[rows])


@dataclass(frozen=True)
class Projection:
    """A translation, a uniform scaling and, for wide rows, an orthogonal projection."""

    origin: np.ndarray  # (n_features,) float64
    scale: float
    basis: np.ndarray | None  # (n_dimensions, n_features) float32

    @property
    def n_dimensions(self) -> int:
        return len(self.origin if self.basis is None else self.basis)

    def project_block(self, block: Block, first_row: int) -> ProjectedRows:
        points = np.empty((len(block.points), self.n_dimensions), np.float32)
        for rows in split_rows(len(points), max(_CONVERSION_VALUES // len(self.origin), 1)):
            centered = block.points[rows] - self.origin
            centered *= self.scale
            scaled = centered.clip(-_MAX_COORDINATE, _MAX_COORDINATE, out=centered).astype(np.float32)
            points[rows] = scaled if self.basis is None else multiply_rows(scaled, self.basis)
        return ProjectedRows(points, block.groups, block.positions.astype(np.int64) + first_row)


class LabeledSample(NamedTuple):
    """Labeled rows in the order of a uniform random draw. Small classes are oversampled."""

    rows: ProjectedRows
    n_tuning_rows: int  # this prefix of `rows` is a uniform sample


def split_rows(n_rows: int, batch_rows: int) -> list[slice]:
    return [slice(start, start + batch_rows) for start in range(0, n_rows, batch_rows)]


def iter_batches(blocks: BlockIterator, batch_rows: int) -> Iterator[Block]:
    """Yield the rows of `blocks`, at most `batch_rows` at a time."""
    for block in blocks:
        yield from map(block.take, split_rows(len(block.points), batch_rows))


def fit_projection(
    context: JobContext, dataset: Dataset, budget: CorrectionBudget, rng: np.random.Generator
) -> Projection:
    """Estimate the projection from a small sample. It does not depend on the labels."""
    points = draw_sample(context, dataset, budget.projection_rows, 0, rng).points.astype(np.float64)
    origin = points.mean(axis=0)
    points -= origin
    deviation = float(np.sqrt(np.einsum("ij,ij->", points, points) / points.size))
    scale = 1 / deviation if deviation else 1.0
    if dataset.n_features <= budget.max_dimensions:
        return Projection(origin, scale, None)
    points *= scale
    return Projection(origin, scale, compute_principal_directions(points, budget.max_dimensions).astype(np.float32))


def draw_labeled_sample(
    context: JobContext,
    dataset: Dataset,
    projection: Projection,
    class_rates: np.ndarray,
    tuning_rate: float,
    rng: np.random.Generator,
) -> LabeledSample:
    """Project a sample of the labeled rows, in one partial pass.

    Parameters
    ----------
    class_rates : (n_classes,) float64 array
        The probability with which a row of each class is drawn.
    tuning_rate : float
        The probability with which a row is a tuning row. At most the least of `class_rates`.
    """
    window = HashWindow(int(rng.integers(HASH_RANGE)), np.append(class_rates, 0))
    reduction = Reduction(partial(_project_partition, projection), combine_on_client=True)
    with context.profile_phase("sample"):
        parts = run_pass(context, dataset, reduction, window=window)
    draws = np.concatenate([part.draws for part in parts])
    row_numbers = np.concatenate([part.rows.row_numbers for part in parts])
    given = np.concatenate([part.rows.given for part in parts])
    order = np.lexsort((row_numbers, draws))
    points = np.empty((len(order), projection.n_dimensions), np.float32)
    destinations = np.split(order.argsort(), np.cumsum([len(part.draws) for part in parts[:-1]], dtype=np.int64))
    for part, destination in zip(parts, destinations, strict=True):
        points[destination] = part.rows.points
    return LabeledSample(ProjectedRows(points, given[order], row_numbers[order]), int((draws < tuning_rate).sum()))


class _SampledBlock(NamedTuple):
    rows: ProjectedRows
    draws: np.ndarray


def _project_partition(projection: Projection, blocks: BlockIterator) -> list[_SampledBlock]:
    return [
        _SampledBlock(projection.project_block(block, blocks.first_row), np.asarray(block.draws)) for block in blocks
    ]

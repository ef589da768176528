"""Generate predictions of known quality: in each reference cluster of n rows, mislabel floor(alpha * n) rows."""

from functools import partial
from typing import Any

import numpy as np

from lakm_scale.dataset.dataset import BlockIterator
from lakm_scale.dataset.label_output import LabelWriter, open_label_output, to_user_labels
from lakm_scale.dataset.passes import run_pass
from lakm_scale.errors import InputError
from lakm_scale.execution.reduction import Reduction
from lakm_scale.experiments.corruption_ranking import (
    RankedBlock,
    RankThresholds,
    RowRanker,
    estimate_ranking_bytes,
    find_rank_thresholds,
)
from lakm_scale.kernels.assignment.index_selection import make_index
from lakm_scale.kernels.distances.pairwise import compute_pairwise_distances
from lakm_scale.pipeline import validation
from lakm_scale.pipeline.initial_centers import check_centers
from lakm_scale.pipeline.inputs import open_unlabeled_dataset
from lakm_scale.pipeline.job_options import PathLike, split_options
from lakm_scale.store.labels import LabelSlice
from lakm_scale.store.path_overlap import check_no_overlap

CORRUPTION_KINDS = ("closest", "uniform", "confusion", "farthest")
MIN_CLUSTERS = 2  # a wrong label must name another cluster
_SEED_RANGE = 2**63  # all non-negative int64 values
_MAX_DISTANCE_MATRIX_SIZE = 2**18  # float64 entries; bounds the search for the farthest centers to 2 MiB


def corrupt(
    X: Any,
    centers: Any,
    alpha: float,
    kind: str = "closest",
    *,
    random_state: Any = None,
    labels_out: PathLike | None = None,
    **options: Any,
) -> Any:
    """Label each row with the index of its nearest center, except for the fraction `alpha` of every cluster.

    Parameters
    ----------
    X : array of shape (n_samples, n_features), path or store
        Any input of `LearningAugmentedKMeans.fit`. An array and its store get the same labels.
    centers : array of shape (n_clusters, n_features) or path
    alpha : float in [0, 1)
    kind : {"closest", "uniform", "confusion", "farthest"}
        | `kind`    | Mislabeled rows         | Their label               |
        | closest   | nearest their center    | any other, at random      |
        | uniform   | random                  | any other, at random      |
        | confusion | of the smallest margin  | the second nearest center |
        | farthest  | random                  | the farthest center       |
    random_state, labels_out, **options
        As for `reference_clustering`.

    Returns
    -------
    integer array of shape (n_samples,)
        A NumPy array for an input in memory, otherwise a Dask array.
    """
    check_corruption(alpha, kind)
    rng = validation.make_rng(random_state)
    job, read_options = split_options(options)
    check_no_overlap([labels_out], [X, centers], read_options.storage_options)
    with open_unlabeled_dataset(X, job=job, read_options=read_options) as (context, opened_input, dataset):
        centers = check_centers(centers, opened_input.n_features, opened_input.storage_options)
        if centers is None or len(centers) < MIN_CLUSTERS:
            center_count = None if centers is None else len(centers)
            raise InputError(f"A wrong label requires at least {MIN_CLUSTERS} centers, got {center_count}.")
        ranker = RowRanker(kind, make_index(centers, dataset.dtype), int(rng.integers(_SEED_RANGE)))
        with (
            open_label_output(context, opened_input, np.arange(len(centers)), labels_out, overwrite=False) as output,
            context.profile_phase("corrupt"),
        ):
            thresholds = find_rank_thresholds(context, dataset, ranker, alpha, rng)
            label_writer = output.create_writer()
            reduction = Reduction(
                map_partition=partial(_write_partition, ranker, thresholds, label_writer),
                combine=partial(_merge_pending_slices, label_writer),
                work_bytes=estimate_ranking_bytes(dataset),
            )
            run_pass(context, dataset, reduction)
            output.select_writer(label_writer)
    return to_user_labels(output.labels)


def check_corruption(alpha: float, kind: str) -> None:
    """Raise `InputError` unless `corrupt` accepts `alpha` and `kind`."""
    validation.check_choice("kind", kind, CORRUPTION_KINDS)
    if validation.check_number("alpha", alpha, 0, 1) == 1:
        raise InputError(f"alpha must be below 1, so that every cluster keeps a correct label, got {alpha!r}.")


def _write_partition(
    ranker: RowRanker, thresholds: RankThresholds, label_writer: LabelWriter, blocks: BlockIterator
) -> list[LabelSlice]:
    buffer = label_writer.get_buffer(blocks)
    for ranked in ranker.rank_blocks(blocks):
        corrupted_rows = thresholds.select_rows(ranked)
        if ranker.kind == "farthest":
            wrong_labels = _find_farthest_centers(ranked, corrupted_rows, ranker.index.centers)
        else:
            wrong_labels = ranked.wrong_labels[corrupted_rows]
        ranked.labels[corrupted_rows] = wrong_labels
        buffer[ranked.block.positions] = ranked.labels
    return label_writer.write([LabelSlice(blocks.first_row, buffer)])


def _find_farthest_centers(ranked: RankedBlock, rows: np.ndarray, centers: np.ndarray) -> np.ndarray:
    farthest_labels = []
    for batch in np.array_split(rows, 1 + len(rows) * len(centers) // _MAX_DISTANCE_MATRIX_SIZE):
        distances = compute_pairwise_distances(ranked.block.points[batch], centers)
        distances[np.arange(len(batch)), ranked.labels[batch]] = -1  # never the correct label, even on a tie
        farthest_labels.append(distances.argmax(axis=1))
    return np.concatenate(farthest_labels)


def _merge_pending_slices(
    label_writer: LabelWriter, left: list[LabelSlice], right: list[LabelSlice]
) -> list[LabelSlice]:
    return label_writer.write(left + right)

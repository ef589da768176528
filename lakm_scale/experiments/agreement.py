"""Agreement between two label columns: NMI, ARI, accuracy and the realized alpha, from one contingency table."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array

from lakm_scale.algorithms.common.label_matching import match_labels
from lakm_scale.errors import InputError
from lakm_scale.formats.labels.column import MetadataColumn
from lakm_scale.formats.labels.encoding import LabelDictionary
from lakm_scale.limits import MAX_CLUSTERS

_BATCH_ROWS = 2**21  # rows read from each column at a time; bounds the memory to tens of MiB


class AgreementScores(NamedTuple):
    """Scores that do not depend on the names of the labels."""

    row_count: int  # rows that have a label in both columns
    nmi: float  # normalized by the arithmetic mean of the two entropies
    ari: float
    alpha: float  # the minimum for which all matched clusters P and Q have (1 - alpha) * max(|P|, |Q|) common rows
    accuracy: float  # the fraction of rows whose two clusters are matched

    def to_json(self) -> dict[str, Any]:
        """Return the scores under the keys that `evaluate` returns and `corruption.json` stores."""
        return {
            "rows": self.row_count,
            "nmi": self.nmi,
            "ari": self.ari,
            "alpha": self.alpha,
            "accuracy": self.accuracy,
        }


def build_contingency_table(labels: MetadataColumn, reference: MetadataColumn) -> Any:
    """Count the rows of each pair of clusters, in batches. Rows labeled -1 or null in either column are excluded.

    Parameters
    ----------
    labels, reference : MetadataColumn
        The labels of the same rows, in the same order.

    Returns
    -------
    (n_labels, n_reference_labels) sparse int64 array
    """
    if len(labels) != len(reference):
        raise InputError(
            f"{labels.name} has {len(labels):,} labels, but {reference.name} has {len(reference):,}. "
            "Both must label the same rows, in the same order."
        )
    label_dictionary = LabelDictionary()
    reference_dictionary = LabelDictionary()
    table = coo_array((0, 0), dtype=np.int64)
    for start in range(0, len(labels), _BATCH_ROWS):
        label_codes = _read_codes(labels, label_dictionary, start)
        reference_codes = _read_codes(reference, reference_dictionary, start)
        is_labeled = (label_codes >= 0) & (reference_codes >= 0)
        coordinates = (label_codes[is_labeled], reference_codes[is_labeled])
        shape = (len(label_dictionary.values), len(reference_dictionary.values))
        table.resize(shape)
        table = table + coo_array((np.ones(is_labeled.sum(), np.int64), coordinates), shape).tocsr()
    if not table.nnz:
        raise InputError(f"No row has a label in both {labels.name} and {reference.name}.")
    return table


def _read_codes(column: MetadataColumn, dictionary: LabelDictionary, start: int) -> np.ndarray:
    """Read the batch at row `start` as codes in `dictionary`, which is extended. Unlabeled rows get -1."""
    encoded = column.read_encoded(start, min(start + _BATCH_ROWS, len(column)))
    codes = dictionary.add(encoded.values, encoded.counts)
    if len(dictionary.values) > MAX_CLUSTERS:
        raise InputError(f"{column.name} has over {MAX_CLUSTERS:,} distinct labels. Is it a column of ids?")
    codes[:-1][encoded.values.astype(str) == "-1"] = -1
    return codes.take(encoded.codes)


def compute_agreement(table: Any) -> AgreementScores:
    """Score a contingency table. Clusters are matched one to one, for the maximum total overlap.

    Parameters
    ----------
    table : (n_labels, n_reference_labels) dense or sparse array of row counts
    """
    table = coo_array(table)
    overlaps = table.data.astype(np.float64)
    n_clusters = max(table.shape)
    sizes = np.bincount(table.row, overlaps, n_clusters)
    reference_sizes = np.bincount(table.col, overlaps, n_clusters)

    matches = match_labels(table.row, table.col, overlaps, n_clusters)
    matched_counts = np.bincount(table.row, overlaps * (matches[table.row] == table.col), n_clusters)
    max_sizes = np.maximum(sizes, reference_sizes[matches])
    is_nonempty = max_sizes > 0
    return AgreementScores(
        row_count=int(overlaps.sum()),
        nmi=_compute_nmi(overlaps, sizes, reference_sizes),
        ari=_compute_ari(overlaps, sizes, reference_sizes),
        alpha=float(1 - (matched_counts[is_nonempty] / max_sizes[is_nonempty]).min()),
        accuracy=float(matched_counts.sum() / overlaps.sum()),
    )


def _compute_nmi(overlaps: np.ndarray, sizes: np.ndarray, reference_sizes: np.ndarray) -> float:
    entropy_sum = _compute_entropy(sizes) + _compute_entropy(reference_sizes)
    if not entropy_sum:
        return 1.0
    mutual_information = entropy_sum - _compute_entropy(overlaps)
    return float(np.clip(2 * mutual_information / entropy_sum, 0, 1))


def _compute_entropy(counts: np.ndarray) -> float:
    probabilities = counts[counts > 0] / counts.sum()
    return float(-probabilities @ np.log(probabilities))


def _compute_ari(overlaps: np.ndarray, sizes: np.ndarray, reference_sizes: np.ndarray) -> float:
    """Use Python integers: products of pair counts exceed 2**63 from about 10**5 rows."""
    common_pairs = _count_pairs(overlaps)
    label_pairs = _count_pairs(sizes)
    reference_pairs = _count_pairs(reference_sizes)
    all_pairs = _count_pairs(overlaps.sum(keepdims=True))
    denominator = all_pairs * (label_pairs + reference_pairs) - 2 * label_pairs * reference_pairs
    return 2 * (all_pairs * common_pairs - label_pairs * reference_pairs) / denominator if denominator else 1.0


def _count_pairs(counts: np.ndarray) -> int:
    return sum(count * (count - 1) // 2 for count in counts.astype(np.int64).tolist())

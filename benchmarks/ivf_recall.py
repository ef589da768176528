"""The recall of a faiss IVF index on given centers, when every query scans the same number of rows.

Equal numbers of probes would favor centers with large lists.
"""

from collections.abc import Sequence

import faiss
import numpy as np

NEIGHBOR_COUNT = 10
_DISTANCE_RTOL = 1e-4  # of the squared norm: the index and the full search round differently in float32
_PROBE_MARGIN = 8  # lists may be this much shorter than the mean before the probes run out


class RecallMeter:
    """Measures indexes of `points`, for `queries` that are not among them. Both have shape (n_rows, n_features)."""

    def __init__(self, points: np.ndarray, queries: np.ndarray) -> None:
        self._points = np.ascontiguousarray(points, np.float32)
        self._queries = np.ascontiguousarray(queries, np.float32)
        distances, _ = faiss.knn(self._queries, self._points, NEIGHBOR_COUNT)
        # Comparing distances, not ids, accepts any of several equally near rows.
        self._max_distances = distances[:, -1:] + _DISTANCE_RTOL * np.square(self._queries).sum(axis=1, keepdims=True)

    def measure_recalls(
        self, centers: np.ndarray, scanned_row_counts: Sequence[int], labels: np.ndarray | None = None
    ) -> list[float]:
        """Return the fraction of the `NEIGHBOR_COUNT` nearest rows that is found, for each of `scanned_row_counts`.

        `labels` gives the list of each row. By default it is that of the nearest center.
        """
        index = self._build_index(centers, labels)
        recalls = []
        for row_count in scanned_row_counts:
            probe_count = min(len(centers), _PROBE_MARGIN * (1 + row_count * len(centers) // len(self._points)))
            limits = faiss.SearchParametersIVF(nprobe=probe_count, max_codes=row_count)
            distances, _ = index.search(self._queries, NEIGHBOR_COUNT, params=limits)
            recalls.append(float(np.mean(distances <= self._max_distances)))
        return recalls

    def _build_index(self, centers: np.ndarray, labels: np.ndarray | None) -> faiss.Index:
        index = faiss.index_factory(centers.shape[1], f"IVF{len(centers)},Flat")
        index.quantizer.add(np.ascontiguousarray(centers, np.float32))
        index.is_trained = True
        if labels is None:
            index.add(self._points)
        else:
            lists = np.ascontiguousarray(labels, np.int64)
            index.add_core(len(lists), faiss.swig_ptr(self._points), None, faiss.swig_ptr(lists))
        return index

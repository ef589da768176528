"""Nearest-center search with faiss, in the peers' interpreter. Rows are converted to float32 a block at a time."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from timing import time_call

BLOCK_ROW_COUNT = 2**16
EF_SEARCH_VALUES = (4, 6, 8, 11, 16, 22, 32, 45, 64, 90, 128, 180, 256, 360, 512)


class HnswTrial(NamedTuple):
    build_seconds: float
    ef_search: float
    row_seconds: float


def _search_blocks(index, points: np.ndarray, n_centers: int) -> np.ndarray:
    blocks = (points[start : start + BLOCK_ROW_COUNT] for start in range(0, len(points), BLOCK_ROW_COUNT))
    return np.concatenate([index.search(block.astype(np.float32), n_centers)[1] for block in blocks])


def search_flat(centers: np.ndarray, points: np.ndarray, n_centers: int) -> np.ndarray:
    """Return the (n_rows, n_centers) labels of faiss's exact search, which also computes their distances."""
    import faiss

    index = faiss.IndexFlatL2(centers.shape[1])
    index.add(centers.astype(np.float32))
    return _search_blocks(index, points, n_centers)


def try_hnsw(
    centers_path: Path, points: np.ndarray, exact: np.ndarray, recall: float, degree: int, ef_construction: int
) -> HnswTrial | None:
    """Build an HNSW graph of the centers, and interpolate its time per row at `recall` of the `exact` labels.

    Returns None if no `efSearch` reaches that recall.
    """
    import faiss

    centers = np.load(centers_path)
    index = faiss.IndexHNSWFlat(centers.shape[1], degree)
    index.hnsw.efConstruction = ef_construction
    build_seconds = time_call(index.add, centers).seconds
    recalls = []
    row_seconds = []
    for ef_search in EF_SEARCH_VALUES:
        index.hnsw.efSearch = ef_search
        call = time_call(_search_blocks, index, points, 1)
        recalls.append(np.mean(call.value[:, 0] == exact))
        row_seconds.append(call.seconds / len(points))
        if recalls[-1] >= recall:
            ef_search, seconds = (
                np.interp(recall, recalls[-2:], values[-2:])
                for values in (EF_SEARCH_VALUES[: len(recalls)], row_seconds)
            )
            return HnswTrial(build_seconds, ef_search, seconds)
    return None

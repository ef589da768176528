"""The peer of `sizes.py`, which runs in the peers' interpreter."""

import time
from pathlib import Path

import numpy as np


def fit_balanced_emeans(
    points_path: Path, row_count: int, cluster_count: int, size_ratio: float, epoch_count: int
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the seconds, the centers and the labels of faiss's `NumpyEmeansBalanced`.

    `max_cluster_size` has no lower limit, so the size band has the lowest one that suits the revival of centers. The
    labels are those that the last epoch captures, which saves a pass; rows that it omits are assigned with the biases.
    """
    from faiss.contrib.e_means import NumpyEmeansBalanced

    points = np.array(np.load(points_path, mmap_mode="r")[:row_count], np.float32)
    start_time = time.perf_counter()
    model = NumpyEmeansBalanced(
        points.shape[1], cluster_count, nepochs=epoch_count, lower_factor=0.1, upper_factor=size_ratio
    )
    centers, labels = model.train(points)
    is_omitted = labels < 0
    if is_omitted.any():
        labels[is_omitted] = model.assign(points[is_omitted], biased=True)[1]
    return time.perf_counter() - start_time, centers, labels

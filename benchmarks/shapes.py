"""Generated data of any shape: overlapping clusters whose features decrease in scale, as those of embeddings do.

The peers' interpreter imports this module too.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

ERROR_RATE = 0.2  # the fraction of predicted labels that the benchmarks corrupt
# A row's noise is the sum of two rows from a pool of this many values, which is much faster than drawing new values.
NOISE_POOL_SIZE = 2**23


class ShapeFiles(NamedTuple):
    points: Path
    labels: Path
    store: Path


class Shape(NamedTuple):
    row_count: int
    feature_count: int
    dtype: str
    cluster_count: int
    uneven: bool = False  # whether cluster sizes decrease as 1 / rank^1.5
    metric: str = "euclidean"

    def __str__(self) -> str:
        text = f"{self.row_count:,} x {self.feature_count:,} {self.dtype}, k = {self.cluster_count:,}"
        if self.uneven:
            text += ", uneven"
        if self.metric != "euclidean":
            text += f", {self.metric}"
        return text

    @property
    def file_stem(self) -> str:
        return f"shape-{self.row_count}-{self.feature_count}-{self.dtype}-{self.cluster_count}-{self.uneven}"

    @property
    def transform_row_count(self) -> int:
        """The number of rows that `transform` is timed on, which limits its result to 400 MB."""
        return min(self.row_count, 5 * 10**7 // self.cluster_count)

    def _generate_feature_scales(self, decay_exponent: float) -> np.ndarray:
        ranks = 1 + np.random.default_rng(0).permutation(self.feature_count)
        return 25 * ranks**-decay_exponent

    def generate_centers(self) -> np.ndarray:
        offset = 128 if self.dtype == "uint8" else 0
        normal_values = np.random.default_rng(1).standard_normal((self.cluster_count, self.feature_count))
        return offset + self._generate_feature_scales(0.3) * normal_values

    def generate_true_labels(self) -> np.ndarray:
        weights = (1 + np.arange(self.cluster_count)) ** (-1.5 if self.uneven else 0.0)
        extra_row_count = self.row_count - 2 * self.cluster_count
        sizes = 2 + np.random.default_rng(2).multinomial(extra_row_count, weights / weights.sum())
        return np.random.default_rng(3).permutation(np.arange(self.cluster_count, dtype=np.int32).repeat(sizes))

    def generate_rows(self) -> np.ndarray:
        rng = np.random.default_rng(4)
        true_labels = self.generate_true_labels()
        centers = self.generate_centers().astype(np.float32)
        pool_row_count = min(NOISE_POOL_SIZE // self.feature_count, self.row_count)
        noise_pool = rng.standard_normal((pool_row_count, self.feature_count), np.float32)
        noise_pool *= self._generate_feature_scales(0.2) * (0.9 if self.feature_count > 32 else 0.3)
        rows = np.empty((self.row_count, self.feature_count), self.dtype)
        block_rows = max(pool_row_count // 16, 1)
        for start in range(0, self.row_count, block_rows):
            block = centers.take(true_labels[start : start + block_rows], axis=0)
            for noise_indices in rng.integers(pool_row_count, size=(2, len(block))):
                block += noise_pool.take(noise_indices, axis=0)
            if np.issubdtype(rows.dtype, np.integer):
                limits = np.iinfo(rows.dtype)
                block = block.round().clip(limits.min, limits.max)
            rows[start : start + block_rows] = block
        return rows

    def generate_tiled_rows(self) -> np.ndarray:
        """Generate about two million values, and repeat them up to `row_count` rows."""
        tile_row_count = min(self.row_count, max(2**21 // self.feature_count, 2 * self.cluster_count))
        tile = self._replace(row_count=tile_row_count).generate_rows()
        return np.tile(tile, (-(-self.row_count // tile_row_count), 1))[: self.row_count]

    def generate_predicted_labels(self) -> np.ndarray:
        rng = np.random.default_rng(5)
        labels = self.generate_true_labels()
        corrupted_rows = np.flatnonzero(rng.random(self.row_count, np.float32) < ERROR_RATE)
        labels[corrupted_rows] = labels[rng.integers(self.row_count, size=len(corrupted_rows))]
        return labels

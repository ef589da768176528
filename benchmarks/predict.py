"""`predict` on arrays, compared with the fastest peer, for each dtype, feature count and cluster count."""

import argparse
import itertools

import numpy as np
from harness import print_table
from peer_environment import install_peers, measure_peer
from peer_operations import time_peer_predict
from shapes import Shape
from timing import measure_in_subprocess, measure_min_seconds

import lakm_scale

DTYPES = ["uint8", "float16", "float32"]  # `--dtypes` also takes int8 and float64
FEATURE_COUNTS = [3, 18, 100, 768, 3072]
CLUSTER_COUNTS = [2, 20, 300, 4096]


def choose_row_count(feature_count: int, cluster_count: int) -> int:
    """Return the rows that the peer assigns in about 0.1 s, and at least two rows per center."""
    return max(int(2e8 / ((feature_count + 12) * (1 + cluster_count / 40))), 2 * cluster_count)


def time_lakm_predict(shapes: list[Shape]) -> dict[Shape, float]:
    seconds = {}
    for shape in shapes:
        model = lakm_scale.LearningAugmentedKMeans(method="mean", compute_labels=False, progress=False)
        model.fit(shape.generate_centers(), np.arange(shape.cluster_count))
        seconds[shape] = measure_min_seconds(model.predict, shape.generate_tiled_rows())
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--features", type=int, nargs="+", default=FEATURE_COUNTS)
    parser.add_argument("--clusters", type=int, nargs="+", default=CLUSTER_COUNTS)
    arguments = parser.parse_args()
    libraries = install_peers()
    shapes = [
        Shape(choose_row_count(feature_count, cluster_count), feature_count, dtype, cluster_count)
        for feature_count, cluster_count, dtype in itertools.product(
            arguments.features, arguments.clusters, arguments.dtypes
        )
    ]
    lakm_seconds = measure_in_subprocess(time_lakm_predict, shapes).value
    peer_times = measure_peer(time_peer_predict, shapes, libraries).value
    rows = []
    for row_shapes in itertools.batched(shapes, len(arguments.dtypes), strict=True):
        first = row_shapes[0]
        cells = [
            f"{1000 * lakm_seconds[shape]:.0f} ms, {peer_times[shape].seconds / lakm_seconds[shape]:.1f}x"
            for shape in row_shapes
        ]
        peer_names = ", ".join(sorted({peer_times[shape].name for shape in row_shapes}))
        rows.append(
            [f"{first.feature_count:,}", f"{first.cluster_count:,}", f"{first.row_count:,}", *cells, peer_names]
        )
    print_table(["d", "k", "Rows", *arguments.dtypes, "Fastest peer"], rows)


if __name__ == "__main__":
    main()

"""Time the conversion, a direct fit and a direct predict of many tiny shards, to show that each is linear.

python benchmarks/many_shards.py --shards 1000 10000
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import parse_count, print_table
from timing import time_call

import lakm_scale

CLUSTER_COUNT = 10
WARM_UP_SHARDS = 50


def write_shards(directory: Path, suffix: str, shard_count: int, shard_rows: int, n_features: int) -> np.ndarray:
    """Write float32 shards unless `directory` exists, and return their labels. Parquet shards also hold them."""
    rng = np.random.default_rng(0)
    labels = rng.integers(CLUSTER_COUNT, size=(shard_count, shard_rows))
    if directory.exists():
        return labels.ravel()
    directory.mkdir(parents=True)
    for shard, shard_labels in enumerate(labels):
        points = (rng.normal(size=(shard_rows, n_features)) + 3 * shard_labels[:, None]).astype(np.float32)
        path = directory / f"part-{shard:06}.{suffix}"
        if suffix == "npy":
            np.save(path, points)
        else:
            vectors = pa.FixedSizeListArray.from_arrays(points.ravel(), n_features)
            ids = shard * shard_rows + np.arange(shard_rows)
            pq.write_table(pa.table({"id": ids, "embedding": vectors, "label": shard_labels}), path)
    return labels.ravel()


def measure_shards(directory: Path, suffix: str, labels: np.ndarray, output_directory: Path) -> list[str]:
    """Return the seconds of each operation, and the number of files in the store."""
    store = output_directory / f"{directory.name}.zarr"
    options = {"labels": labels} if suffix == "npy" else {"label_column": "label", "id_column": "id"}
    model = lakm_scale.LearningAugmentedKMeans(progress=False, random_state=0)
    calls = [
        time_call(lambda: lakm_scale.convert(directory, store, progress=False, **options)),
        time_call(lambda: model.fit(directory, labels)),
        time_call(lambda: model.predict(directory)),
    ]
    return [*(f"{call.seconds:.1f} s" for call in calls), f"{sum(path.is_file() for path in store.rglob('*')):,}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=parse_count, nargs="+", default=[1000, 10_000])
    parser.add_argument("--rows", type=parse_count, default=100, help="of each shard")
    parser.add_argument("--features", type=int, default=32)
    parser.add_argument("--data", type=Path, help="a directory that keeps the shards between runs")
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        output_directory = Path(name)
        for suffix in ("npy", "parquet"):
            for shard_count in dict.fromkeys([WARM_UP_SHARDS, *arguments.shards]):
                shape = (shard_count, arguments.rows, arguments.features)
                directory = (arguments.data or output_directory) / f"{suffix}-{'x'.join(map(str, shape))}"
                results = measure_shards(directory, suffix, write_shards(directory, suffix, *shape), output_directory)
                if shard_count in arguments.shards:
                    rows.append([suffix, f"{shard_count:,}", *results])
    print_table(["Format", "Shards", "Convert", "Direct fit", "Direct predict", "Files in the store"], rows)


if __name__ == "__main__":
    main()

"""Time `lakm partition` against DuckDB writing the same layout from given labels and distances.

    python benchmarks/partition.py DIRECTORY --bytes 5e9

The input is Parquet shards of an id, a text, a list of tags and 384 float32 values. DuckDB's copy of the work omits the
search: the shards already contain each row's label and distance, which `lakm partition` copies as two more columns.
"lakm-given" omits the search too, through --use-fit-labels, but computes the distances.
Each run is a new process. Its time includes startup, and flushing the output to the disk.
"""

import argparse
import copy
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import parse_count, print_table

N_FEATURES = 384
ROW_BYTES = 1750  # in the shards, on average
SHARD_ROWS = 100_000
ROW_GROUP_ROWS = 10_000
CLUSTER_COUNTS = {"hive": 256, "sorted": 4096}
TOOLS = ["lakm", "lakm-given", "duckdb"]
DUCKDB_PROGRAM = """
import json, os, sys
import duckdb
duckdb.connect(config=json.loads(sys.argv[1])).execute(sys.argv[2])
os.sync()
"""


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    exit_status: int


def write_input(directory: Path, n_bytes: int) -> None:
    """Write the shards, and a model for each layout. The clusters are separated, and their sizes are skewed."""
    from lakm_scale import LearningAugmentedKMeans

    rng = np.random.default_rng(0)
    coarse_count, fine_count = CLUSTER_COUNTS.values()
    coarse_centers = rng.normal(size=(coarse_count, N_FEATURES))
    fine_centers = coarse_centers.repeat(fine_count // coarse_count, axis=0) + rng.normal(size=(fine_count, N_FEATURES))
    centers = {"hive": coarse_centers.astype(np.float32), "sorted": fine_centers.astype(np.float32)}
    weights = rng.lognormal(size=fine_count)
    words = np.array([rng.bytes(3).hex() for _ in range(20_000)])
    texts = pa.array([" ".join(rng.choice(words, rng.integers(5, 60))) for _ in range(SHARD_ROWS)])
    tags = pa.array([rng.choice(words[:50], rng.integers(4)).tolist() for _ in range(SHARD_ROWS)])
    (directory / "shards").mkdir(parents=True)
    total_rows = n_bytes // ROW_BYTES
    for first_row in range(0, total_rows, SHARD_ROWS):
        n_rows = min(SHARD_ROWS, total_rows - first_row)
        fine_labels = rng.choice(fine_count, n_rows, p=weights / weights.sum())
        points = centers["sorted"][fine_labels] + rng.standard_normal((n_rows, N_FEATURES), np.float32)
        columns = {
            "doc_id": np.arange(first_row, first_row + n_rows),
            "text": texts[:n_rows],
            "tags": tags[:n_rows],
            "embedding": pa.FixedSizeListArray.from_arrays(points.ravel(), N_FEATURES).cast(pa.list_(pa.float32())),
        }
        for layout, labels in {"hive": fine_labels // (fine_count // coarse_count), "sorted": fine_labels}.items():
            columns[f"{layout}_label"] = labels
            columns[f"{layout}_distance"] = np.linalg.norm(points - centers[layout][labels], axis=1)
        path = directory / "shards" / f"{first_row // SHARD_ROWS:04}.parquet"
        pq.write_table(pa.table(columns), path, row_group_size=ROW_GROUP_ROWS, use_dictionary=False)
    for layout, layout_centers in centers.items():
        model = LearningAugmentedKMeans(method="mean").fit(layout_centers, np.arange(len(layout_centers)))
        save_labeled_model(directory, layout, model)


def save_labeled_model(directory: Path, layout: str, estimator: Any) -> None:
    """Save `estimator` as if it had been fitted on the shards, and had found the labels that they contain."""
    from lakm_scale.pipeline.model_io import save_model
    from lakm_scale.store.labels import LabelArray

    labels = pq.read_table(directory / "shards", columns=[f"{layout}_label"])[0].to_numpy().astype(np.int16)
    model = copy.replace(estimator.to_fitted_model(), labels=LabelArray(labels, estimator.classes_))
    save_model(model, directory / f"{layout}-model", True)


def make_lakm_command(directory: Path, layout: str) -> list[str]:
    paths = [directory / f"{layout}-model", directory / "shards", "--out", directory / "out"]
    return [sys.executable, "-m", "lakm_scale", "partition", *map(str, paths), "--scratch-dir", str(directory)]


def make_duckdb_command(directory: Path, layout: str, memory_limit: str, copy_options: str) -> list[str]:
    settings = {"memory_limit": memory_limit, "temp_directory": str(directory / "spill")}
    # A partitioned write ignores the order of its query, and has an option of its own.
    query_order = "" if layout == "hive" else "ORDER BY cluster, distance"
    layout_options = "PARTITION_BY (cluster), ORDER BY (distance)" if layout == "hive" else "FILE_SIZE_BYTES '128MB'"
    query = f"""
        COPY (
            SELECT * RENAME ({layout}_label AS cluster, {layout}_distance AS distance)
            FROM '{directory}/shards/*.parquet' {query_order}
        ) TO '{directory}/out' (FORMAT parquet, {layout_options}, {copy_options})
    """
    return [sys.executable, "-c", DUCKDB_PROGRAM, json.dumps(settings), query]


def measure_command(command: list[str]) -> Measurement:
    os.sync()
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    return Measurement(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss, status)


def describe_output(directory: Path) -> str:
    """Return the size of an output, and whether each cluster's rows are in order across its files."""
    paths = sorted(directory.rglob("*.parquet"), key=lambda path: (path.parent, len(path.name), path.name))
    n_rows = 0
    is_sorted = True
    last_distances: dict[str, float] = {}
    for path in paths:
        table = pq.ParquetFile(path).read(["cluster", "distance"])
        n_rows += len(table)
        is_hive = "cluster" not in table.column_names
        clusters = [path.parent.name] * len(table) if is_hive else table["cluster"].to_pylist()
        for cluster, distance in zip(clusters, table["distance"].to_pylist(), strict=True):
            is_sorted &= distance >= last_distances.get(cluster, 0)
            last_distances[cluster] = distance
    n_bytes = sum(path.stat().st_size for path in paths)
    return f"{n_rows:,} rows, {n_bytes / 1e9:.2f} GB, {len(paths):,} files, {'in' if is_sorted else 'out of'} order"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="The input is written here, unless it already was.")
    parser.add_argument("--bytes", type=parse_count, default=5 * 10**9)
    parser.add_argument("--layouts", nargs="*", choices=list(CLUSTER_COUNTS), default=list(CLUSTER_COUNTS))
    parser.add_argument("--tools", nargs="*", choices=TOOLS, default=TOOLS)
    parser.add_argument("--duckdb-memory", default="16GB")
    parser.add_argument(
        "--duckdb-options", default="COMPRESSION uncompressed, ROW_GROUP_SIZE 8192, DICTIONARY_SIZE_LIMIT 0"
    )
    arguments = parser.parse_args()
    directory = arguments.directory.resolve()
    if not (directory / "shards").exists():
        with ProcessPoolExecutor(1) as pool:  # a child inherits the peak memory of this process, so that must stay low
            pool.submit(write_input, directory, arguments.bytes).result()
    rows = []
    for layout in arguments.layouts:
        commands = {
            "lakm": make_lakm_command(directory, layout),
            "lakm-given": [*make_lakm_command(directory, layout), "--use-fit-labels"],
            "duckdb": make_duckdb_command(directory, layout, arguments.duckdb_memory, arguments.duckdb_options),
        }
        for tool in arguments.tools:
            result = measure_command(commands[tool])
            output = "failed" if result.exit_status else describe_output(directory / "out")
            shutil.rmtree(directory / "out", ignore_errors=True)
            figures = [f"{result.seconds:.1f} s", f"{result.cpu_seconds:.1f} s", f"{result.peak_bytes / 1e9:.2f} GB"]
            rows.append([layout, CLUSTER_COUNTS[layout], tool, *figures, output])
            print(*rows[-1], file=sys.stderr, flush=True)
    print_table(["Layout", "k", "Tool", "Time", "CPU time", "Peak memory", "Output"], rows)


if __name__ == "__main__":
    main()

"""The default fit on two worker processes, compared with two threads."""

import argparse
import sys
import tempfile
from pathlib import Path

import data
import numpy as np
from distributed import Client
from file_io import fill_page_cache, map_u8bin
from harness import parse_count, print_table, start_local_cluster
from timing import TimedCall, time_call

import lakm_scale  # the workers import this file too, so names that load scikit-learn are looked up on use

REPEAT_COUNT = 3
SMALL_ROW_COUNT = 10**5


def time_fit(store, **options) -> TimedCall:
    return time_call(lakm_scale.LearningAugmentedKMeans(random_state=0, progress=False, **options).fit, store)


def compare_executors(row_count: int, store, client: Client) -> list[str]:
    """Return a table row with the minimum times of interleaved runs."""
    thread_seconds = []
    worker_seconds = []
    for _ in range(REPEAT_COUNT):
        thread_run = time_fit(store, n_jobs=2)
        worker_run = time_fit(store, client=client)
        np.testing.assert_array_equal(thread_run.value.cluster_centers_, worker_run.value.cluster_centers_)
        thread_seconds.append(thread_run.seconds)
        worker_seconds.append(worker_run.seconds)
    ratio = min(worker_seconds) / min(thread_seconds)
    return [f"{row_count:,}", f"{min(thread_seconds):.3f}", f"{min(worker_seconds):.3f}", f"{ratio:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=parse_count, nargs="*", default=[10**7, 10**8])
    row_counts = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as directory, start_local_cluster() as client:
        points = map_u8bin(data.build_points(min(row_counts)))[:SMALL_ROW_COUNT]
        labels = np.load(data.build_labels(min(row_counts)), mmap_mode="r")[:SMALL_ROW_COUNT]
        small_store = lakm_scale.convert(points, Path(directory, "small"), labels=labels, progress=False)
        time_fit(small_store)
        first_fit_seconds = time_fit(small_store, client=client).seconds
        rows = [compare_executors(len(points), small_store, client)]
        for row_count in row_counts:
            store = data.build_store(row_count)
            fill_page_cache(store)
            rows.append(compare_executors(row_count, store, client))
        print_table(["Rows x 128 uint8, k = 20", "Two threads, s", "Two workers, s", "Ratio"], rows)
        has_sklearn = any(client.run(lambda: "sklearn" in sys.modules).values())
        print(f"The first fit on new workers, at {len(points):,} rows: {first_fit_seconds:.2f} s.")
        print(f"The workers imported scikit-learn: {has_sklearn}.")


if __name__ == "__main__":
    main()

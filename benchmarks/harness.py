"""Utilities that the benchmark scripts share: cost evaluation, a local cluster, arguments and tables."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import lakm_scale

LOOPBACK_OPTIONS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def compute_cost(centers: np.ndarray, store: Path, metric: str = "euclidean") -> float:
    """Return the exact cost of `centers` on `store`, from `score`, which the tests compare with a float64 sum."""
    model = lakm_scale.LearningAugmentedKMeans(method="mean", metric=metric, progress=False)
    return -model.fit(centers, list(range(len(centers)))).score(store)


@contextmanager
def start_local_cluster(set_as_default: bool = False) -> Iterator[Any]:
    """Yield the client of two single-threaded worker processes on loopback."""
    from distributed import Client, LocalCluster

    with (
        tempfile.TemporaryDirectory() as scratch_directory,
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            local_directory=scratch_directory,
            worker_dashboard_address="127.0.0.1:0",
            **LOOPBACK_OPTIONS,
        ) as cluster,
        Client(cluster, set_as_default=set_as_default) as client,
    ):
        yield client


def parse_count(text: str) -> int:
    """Parse an integer argument that may be in scientific notation, such as 1e8."""
    return int(float(text))


def format_phases(report: dict) -> str:
    """Return the name and time of each phase in a fit's `report_`."""
    return ", ".join(f"{phase['name']} {phase['seconds']:.1f} s" for phase in report["phases"])


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    """Print a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)

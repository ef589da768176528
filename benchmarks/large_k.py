"""k-means with 10^3 to 10^6 clusters on distinct real rows, against the peers and an earlier release.

Each fit is recorded in the results directory, and is not repeated unless --rerun names its system. The peers take
about 15 minutes on 2 cores.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from data import DATA_DIRECTORY
from harness import print_table
from large_k_fits import SYSTEMS, Fit, load_centers, load_figures, map_points, run_fit
from large_k_jobs import print_job_times

ROW_COUNT = 1_000_000
DATA_TITLES = {
    "sift": "SIFT, 128 uint8",
    "text": "Text, 384 float16",
    "dense-sift": "Dense SIFT, 128 uint8",
    "text-pairs": "Text pairs, 768 float16",
}
COMPARED_DATA = ("sift", "text")
COMPARED_SYSTEMS = ("approximate", "exact", "superkmeans-f32", "superkmeans-sq8", "qgkmeans", "qgemeans", "release")
RECALL_ROW_COUNT = 250_000  # faiss's k-means takes minutes on more
RECALL_CLUSTER_COUNT = 4096
QUERY_COUNT = 5000
SCANNED_ROW_COUNTS = (250, 1000, 4000)


class Section(NamedTuple):
    title: str
    fits: list[Fit]
    print_results: Callable[[list[Fit], Path], None]


def list_fits(cluster_counts: tuple[int, ...], systems: tuple[str, ...], row_count: int = ROW_COUNT) -> list[Fit]:
    return [Fit(data, row_count, k, system) for data in COMPARED_DATA for k in cluster_counts for system in systems]


def print_fits(fits: list[Fit], results_directory: Path, shows_memory: bool = False) -> None:
    rows = []
    for fit in fits:
        figures = load_figures(fit, results_directory)
        rows.append(
            [
                DATA_TITLES[fit.data],
                f"{fit.row_count:,}",
                f"{fit.cluster_count:,}",
                SYSTEMS[fit.system].title,
                f"{figures['seconds']:.3g}",
                *[f"{figures['peak_gb']:.2f}"] * shows_memory,
                f"{figures['cost']:,.0f}" if figures["cost"] > 1000 else f"{figures['cost']:.4f}",
                f"{figures['agreement']:.1%}",
                figures["invocation"],
            ]
        )
    memory_titles = ["Peak resident GB"] * shows_memory
    print_table(
        ["Data", "Rows", "k", "System", "Seconds", *memory_titles, "Held-out cost", "Exact labels", "Run"], rows
    )


def print_recalls(fits: list[Fit], results_directory: Path) -> None:
    from ivf_recall import RecallMeter

    rows = []
    for data in dict.fromkeys(fit.data for fit in fits):
        points = map_points(data)
        meter = RecallMeter(points[:RECALL_ROW_COUNT], points[-QUERY_COUNT:])
        for fit in (fit for fit in fits if fit.data == data):
            recalls = meter.measure_recalls(load_centers(fit, results_directory), SCANNED_ROW_COUNTS)
            rows.append([DATA_TITLES[data], SYSTEMS[fit.system].title, *(f"{recall:.1%}" for recall in recalls)])
    print_table(["Data", "Centers", *(f"{count:,} rows scanned" for count in SCANNED_ROW_COUNTS)], rows)


SECTIONS = {
    "peers": Section("Centers and all labels", list_fits((4096, 16_384), COMPARED_SYSTEMS), print_fits),
    "growth": Section("Growth with k", list_fits((4096, 65_536), ("approximate",)), print_fits),
    "small-k": Section("Against the release", list_fits((20, 256, 1024, 4096), ("exact", "release")), print_fits),
    "memory": Section(
        "From a file",
        [
            Fit("dense-sift", 10 * ROW_COUNT, 262_144, "file"),
            Fit("text-pairs", ROW_COUNT, 50_000, "file"),
            Fit("dense-sift", 10 * ROW_COUNT, 1_048_576, "file-4gb"),
        ],
        partial(print_fits, shows_memory=True),
    ),
    "recall": Section(  # the size limit is 1.5 times the mean
        f"Recall of the 10 nearest of {RECALL_ROW_COUNT:,} rows, k = {RECALL_CLUSTER_COUNT:,}",
        list_fits((RECALL_CLUSTER_COUNT,), ("approximate", "limited", "faiss"), RECALL_ROW_COUNT),
        print_recalls,
    ),
    "jobs": Section("From a store with stale predictions", [], lambda fits, directory: print_job_times()),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=SECTIONS, help="by default all")
    parser.add_argument("--results", type=Path, default=DATA_DIRECTORY / "large-k", help="the results directory")
    parser.add_argument("--release", type=Path, help="a checkout of the release to compare with")
    parser.add_argument("--rerun", nargs="+", choices=SYSTEMS, default=[], help="repeat the fits of these systems")
    parser.add_argument("--skip", nargs="+", choices=SYSTEMS, default=[], help="start no fit of these systems")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    sections = [SECTIONS[name] for name in arguments.sections or SECTIONS]
    skipped_systems = {*arguments.skip, *["release"] * (arguments.release is None)}

    def is_recorded(fit: Fit) -> bool:
        return fit.get_path(arguments.results, ".json").exists()

    for fit in dict.fromkeys(fit for section in sections for fit in section.fits):
        if fit.system not in skipped_systems and (fit.system in arguments.rerun or not is_recorded(fit)):
            run_fit(fit, arguments.results, arguments.release)
    for section in sections:
        print(f"\n### {section.title}\n")
        section.print_results(list(filter(is_recorded, section.fits)), arguments.results)


if __name__ == "__main__":
    main()

"""Label correction compared with cleanlab: accuracy under several kinds of noise, and speed."""

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import cleanlab_pipelines as peer
import numpy as np
from data import DATA_DIRECTORY, build_once
from harness import format_phases, parse_count, print_table
from label_noise import DATASET_NAMES, INJECTED_KINDS, NOISES, ClassifiedData, Noise, add_noise, load_dataset
from real_data import build_dense_sift
from timing import measure_in_subprocess

import lakm_scale

SEEDS = range(3)
CACHE_DIRECTORY = DATA_DIRECTORY / "label-correction"
# L2 penalties of the logistic pipeline, near the best of three in a trial at 20% uniform noise with another seed.
LOGISTIC_ALPHAS = {"fashion": 300, "fashion-long-tailed": 300, "digits": 30, "higgs": 300, "wordnet": 300}
CALIBRATION_BINS = 10
MAX_CALIBRATION_ERROR = 0.05
MAX_ACCURACY_LOSS = 0.005

SPEED_CLASS_COUNT = 20
SPEED_NOISE_RATE = 0.2
SPEED_WARM_UP_ROWS = 100_000
EXACT_QUERY_COUNT = 8192
MEMORY_LIMIT = "1.5GB"


class Scores(NamedTuple):
    wrong_rate: float  # of the returned labels
    precision: float  # the fraction of the changed rows whose given label was wrong
    auroc: float  # of the error score, as a detector of wrong labels
    calibration_error: float


class Cell(NamedTuple):
    """The scores of one data set under one noise, each with one entry for each seed."""

    dataset_name: str
    noise: Noise
    given_wrong_rate: float
    ours: np.ndarray  # (n_seeds, len(Scores))
    peer_name: str
    peer: np.ndarray

    @property
    def wrong_ratio(self) -> float:
        return self.ours[:, 0].mean() / self.peer[:, 0].mean()

    @property
    def is_lost(self) -> bool:
        """Whether we leave more wrong labels than the peer, by more than the range of either over the seeds."""
        spread = max(np.ptp(self.ours[:, 0]), np.ptp(self.peer[:, 0]))
        return bool(self.ours[:, 0].mean() - self.peer[:, 0].mean() > spread)


def score_relabeling(classes: np.ndarray, given: np.ndarray, relabeling: peer.Relabeling) -> Scores:
    from sklearn.metrics import roc_auc_score

    is_wrong = given != classes
    is_changed = relabeling.labels != given
    bins = np.minimum((relabeling.error_scores * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return Scores(
        wrong_rate=np.mean(relabeling.labels != classes),
        precision=is_wrong[is_changed].mean() if is_changed.any() and is_wrong.any() else np.nan,
        auroc=roc_auc_score(is_wrong, relabeling.error_scores) if is_wrong.any() else np.nan,
        calibration_error=np.abs(np.bincount(bins, relabeling.error_scores - is_wrong)).sum() / len(given),
    )


def load_cached(name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    return np.load(build_once(f"{name}.npy", lambda path: np.save(path, compute()), CACHE_DIRECTORY))


class PeerScorer:
    """Scores cleanlab's two pipelines on one data set. The results are cached on disk."""

    def __init__(self, data: ClassifiedData) -> None:
        self._data = data
        self._key = f"{data.name}-{len(data.points)}"
        self._get_features = cache(partial(peer.prepare_logistic_features, data.points, data.metric))

    def score_pipelines(self, noise: Noise, seed: int, given: np.ndarray) -> np.ndarray:
        """Return the `Scores` of the kNN pipeline stacked on those of the logistic one."""
        return load_cached(f"{self._key}-{noise.kind}-{noise.rate}-{seed}", partial(self._run_pipelines, given))

    def _run_pipelines(self, given: np.ndarray) -> np.ndarray:
        data = self._data
        neighbors = load_cached(f"{self._key}-neighbors", partial(peer.find_exact_neighbors, data.points))
        values, codes = np.unique(given, return_inverse=True)
        scores = []
        for probabilities in (
            peer.predict_from_neighbors(neighbors, codes),
            peer.predict_with_logistic_regression(self._get_features(), codes, LOGISTIC_ALPHAS[data.name]),
        ):
            relabeling = peer.relabel_with_cleanlab(codes, probabilities)
            scores.append(score_relabeling(data.classes, given, relabeling._replace(labels=values[relabeling.labels])))
        return np.array(scores)


def score_correction(data: ClassifiedData, given: np.ndarray, seed: int, method: str) -> Scores:
    result = lakm_scale.correct_labels(
        data.points, given, method=method, metric=data.metric, random_state=seed, progress=False
    )
    return score_relabeling(data.classes, given, peer.Relabeling(result.labels, result.error_probability))


def measure_cell(data: ClassifiedData, scorer: PeerScorer, noise: Noise, method: str, seeds: range) -> Cell:
    seeds = seeds if noise.is_random else seeds[:1]
    labels = {seed: add_noise(data, noise, seed) for seed in seeds}
    peer_scores = np.stack([scorer.score_pipelines(noise, seed, given) for seed, given in labels.items()], axis=1)
    best = peer_scores[:, :, 0].mean(axis=1).argmin()
    ours = np.array([score_correction(data, given, seed, method) for seed, given in labels.items()])
    given_wrong_rate = np.mean([given != data.classes for given in labels.values()])
    return Cell(data.name, noise, given_wrong_rate, ours, ("kNN", "logistic")[best], peer_scores[best])


def format_cell(cell: Cell) -> list[str]:
    def format_mean(values: np.ndarray, digits: int) -> str:
        return "-" if np.isnan(values).all() else f"{np.nanmean(values):.{digits}f}"

    def format_wrong_rate(values: np.ndarray) -> str:
        return f"{100 * values.mean():.1f}" + (f" ± {50 * np.ptp(values):.1f}" if len(values) > 1 else "")

    ours_text = format_wrong_rate(cell.ours[:, 0])
    pairs = [f"{format_mean(cell.ours[:, index], 2)} / {format_mean(cell.peer[:, index], 2)}" for index in (1, 2, 3)]
    return [
        str(cell.noise),
        f"{100 * cell.given_wrong_rate:.1f}",
        f"**{ours_text}**" if cell.is_lost else ours_text,
        f"{format_wrong_rate(cell.peer[:, 0])} ({cell.peer_name})",
        *pairs,
    ]


def print_totals(cells: list[Cell]) -> None:
    def list_cells(selected: list[Cell]) -> str:
        return "; ".join(f"{cell.dataset_name} {cell.noise}" for cell in selected) or "none"

    injected = [cell for cell in cells if cell.noise.kind in INJECTED_KINDS]
    groups = {kind: [cell for cell in injected if cell.noise.kind == kind] for kind in INJECTED_KINDS}
    rows = []
    for name, group in (groups | {"all": injected}).items():
        if group:
            our_mean, peer_mean = np.mean([(cell.ours[:, 0].mean(), cell.peer[:, 0].mean()) for cell in group], axis=0)
            calibrated_count = sum(cell.ours[:, 3].mean() <= MAX_CALIBRATION_ERROR for cell in group)
            ratios = [f"{our_mean / peer_mean:.2f}", f"{np.mean([cell.wrong_ratio for cell in group]):.2f}"]
            rows.append([name, f"{our_mean:.1%}", f"{peer_mean:.1%}", *ratios, f"{calibrated_count} of {len(group)}"])
    print_table(["Noise", "Ours", "cleanlab", "Ratio of means", "Mean ratio", "Calibrated cells"], rows)
    print("More wrong labels than cleanlab:", list_cells([cell for cell in cells if cell.is_lost]))
    losses = [cell.ours[:, 0].mean() - cell.given_wrong_rate for cell in cells]
    harmed = [cell for cell, loss in zip(cells, losses, strict=True) if loss > MAX_ACCURACY_LOSS]
    print(f"Less accurate than the given labels by over half a point: {list_cells(harmed)} (at most {max(losses):.2%})")


def print_accuracy_tables(arguments: argparse.Namespace) -> None:
    header = ["Wrong as given, %", "Ours, %", "cleanlab, %", "Precision", "AUROC", "Calibration error"]
    cells = []
    for name in arguments.datasets:
        data = load_dataset(name, arguments.higgs)
        scorer = PeerScorer(data)
        dataset_cells = [
            measure_cell(data, scorer, noise, arguments.method, SEEDS[: arguments.seeds]) for noise in NOISES
        ]
        print_table([name, *header], [format_cell(cell) for cell in dataset_cells])
        cells += dataset_cells
    print_totals(cells)


def print_logistic_check() -> None:
    """Compare the logistic pipeline on principal components with that on all pixels, in one cell."""
    data = load_dataset("fashion", None)
    given = add_noise(data, Noise("uniform", 0.2), SEEDS[0])
    for reduce in (True, False):
        features = peer.prepare_logistic_features(data.points, data.metric, reduce)
        probabilities = peer.predict_with_logistic_regression(features, given, LOGISTIC_ALPHAS[data.name])
        scores = score_relabeling(data.classes, given, peer.relabel_with_cleanlab(given, probabilities))
        print(f"{features.shape[1]} features: {scores.wrong_rate:.2%} wrong, AUROC {scores.auroc:.3f}", flush=True)


def build_speed_labels(row_count: int) -> Path:
    """Return a file of the true classes of dense SIFT rows, stacked on noisy ones.

    The descriptors have no classes, so each gets that of its nearest of 200 rows: a class has ten separate modes.
    """

    def write_labels(path: Path) -> None:
        rng = np.random.default_rng(0)
        points = np.load(build_dense_sift(), mmap_mode="r")
        modes = points[-10 * SPEED_CLASS_COUNT :]
        model = lakm_scale.LearningAugmentedKMeans(method="mean", progress=False).fit(modes, np.arange(len(modes)))
        classes = np.asarray(model.predict(points[:row_count])) % SPEED_CLASS_COUNT
        other_classes = (classes + rng.integers(1, SPEED_CLASS_COUNT, row_count)) % SPEED_CLASS_COUNT
        given = np.where(rng.random(row_count) < SPEED_NOISE_RATE, other_classes, classes)
        np.save(path, np.stack([classes, given]).astype(np.int8))

    return build_once(f"sift-labels-{row_count}.npy", write_labels, CACHE_DIRECTORY)


def correct_sift_labels(row_count: int, label_path: Path, output_directory: str) -> str:
    """Correct from the file of points to a Parquet file. Return the time of each phase."""
    result = lakm_scale.correct_labels(
        build_dense_sift(),
        np.load(label_path)[1, :row_count],
        max_rows=row_count,
        random_state=0,
        out=Path(output_directory, "labels.parquet"),
        overwrite=True,
        memory_limit=MEMORY_LIMIT,
        progress=False,
    )
    return format_phases(result.report)


def relabel_sift_with_hnsw(row_count: int, label_path: Path) -> tuple[np.ndarray, float]:
    """Return the labels, and the seconds that are not the neighbor search."""
    given = np.load(label_path)[1, :row_count].astype(np.int64)
    neighbors = peer.find_hnsw_neighbors(np.load(build_dense_sift(), mmap_mode="r")[:row_count])
    start_time = time.perf_counter()
    relabeling = peer.relabel_with_cleanlab(given, peer.predict_from_neighbors(neighbors, given))
    return relabeling.labels, time.perf_counter() - start_time


def time_exact_search(row_count: int) -> float:
    """Return the seconds of faiss's exact search of all rows, scaled from EXACT_QUERY_COUNT of them."""
    points = np.load(build_dense_sift(), mmap_mode="r")[:row_count].astype(np.float32)
    start_time = time.perf_counter()
    peer.find_exact_neighbors(points, EXACT_QUERY_COUNT)
    return (time.perf_counter() - start_time) * row_count / EXACT_QUERY_COUNT


def print_speed_table(row_counts: list[int], includes_peers: bool) -> None:
    """The peers run on the first of `row_counts`."""
    import pyarrow.parquet as pq

    label_path = build_speed_labels(max(row_counts))
    classes = np.load(label_path)[0]
    rows = []

    def add_row(name: str, row_count: int, seconds: float, peak_gb: float | None, labels: np.ndarray | None) -> None:
        peak_text = "-" if peak_gb is None else f"{peak_gb:.2f}"
        wrong_text = "-" if labels is None else f"{np.mean(labels != classes[:row_count]):.1%}"
        rows.append(
            [name, f"{row_count:,}", f"{seconds:.1f}", f"{1e6 * seconds / row_count:.1f}", peak_text, wrong_text]
        )

    for row_count in row_counts:
        with tempfile.TemporaryDirectory() as directory:
            warm_up = (SPEED_WARM_UP_ROWS, label_path, directory)
            run = measure_in_subprocess(correct_sift_labels, row_count, label_path, directory, warm_up=warm_up)
            labels = pq.read_table(Path(directory, "labels.parquet"), columns=["label"])["label"].to_numpy()
        print(f"{row_count:,} rows, {run.seconds:.1f} s: {run.value}", flush=True)
        add_row("`correct_labels`", row_count, run.seconds, run.peak_gb, labels)
    if includes_peers:
        row_count = row_counts[0]
        run = measure_in_subprocess(
            relabel_sift_with_hnsw, row_count, label_path, warm_up=(EXACT_QUERY_COUNT, label_path)
        )
        labels, cleanlab_seconds = run.value
        add_row("cleanlab, faiss HNSW", row_count, run.seconds, run.peak_gb, labels)
        add_row(
            "cleanlab, faiss exact (scaled)", row_count, time_exact_search(row_count) + cleanlab_seconds, None, None
        )
    print_table(["Method", "Rows", "Seconds", "Microseconds a row", "Peak GB", "Wrong labels left"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    accuracy = commands.add_parser("accuracy")
    accuracy.add_argument("--higgs", type=Path, help="A text file of HIGGS rows, with the class in the first column.")
    accuracy.add_argument("--datasets", nargs="+", choices=DATASET_NAMES, default=DATASET_NAMES)
    accuracy.add_argument("--method", default="auto", help="Of correct_labels.")
    accuracy.add_argument("--seeds", type=int, choices=range(1, len(SEEDS) + 1), default=len(SEEDS))
    commands.add_parser("logistic-check")
    speed = commands.add_parser("speed")
    speed.add_argument("--rows", nargs="+", type=parse_count, default=[10**6, 10**7])
    speed.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    logging.getLogger("lakm_scale").setLevel(logging.ERROR)  # the notes that nothing was changed
    warnings.filterwarnings("ignore", module="cleanlab|sklearn")  # about classes with few rows
    if arguments.command == "speed":
        print_speed_table(arguments.rows, not arguments.no_peers)
    elif arguments.command == "logistic-check":
        print_logistic_check()
    elif "higgs" in arguments.datasets and arguments.higgs is None:
        parser.error("the data set higgs needs --higgs FILE; or name the others with --datasets")
    else:
        print_accuracy_tables(arguments)


if __name__ == "__main__":
    main()

"""Data sets with true classes, and the kinds of label noise that `label_correction.py` injects into them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from real_data import load_fashion_mnist, load_wordnet_sentences

DATASET_NAMES = ("fashion", "fashion-long-tailed", "digits", "higgs", "wordnet")
INJECTED_KINDS = ("uniform", "pairwise", "boundary")
INJECTED_RATES = (0.05, 0.2, 0.4)
WORDNET_ROW_COUNT = 20_000
TAIL_RATIO = 100  # the largest class of the long-tailed set over its smallest
WEAK_CLASSIFIER_ROWS_PER_CLASS = 100
WEAK_CLASSIFIER_SHRINKAGE = 0.5


class ClassifiedData(NamedTuple):
    name: str
    points: np.ndarray
    classes: np.ndarray  # (n_rows,) the true class indices
    metric: str = "euclidean"


class Noise(NamedTuple):
    kind: str  # one of INJECTED_KINDS, "band", "classifier" or "clean"
    rate: float = 0.0

    def __str__(self) -> str:
        return f"{self.kind} {self.rate:.0%}" if self.rate else self.kind

    @property
    def is_random(self) -> bool:
        return self.kind not in ("band", "clean")


INJECTED_NOISES = [Noise(kind, rate) for kind in INJECTED_KINDS for rate in INJECTED_RATES]
NOISES = [*INJECTED_NOISES, Noise("band", 0.2), Noise("classifier"), Noise("clean")]


def load_dataset(name: str, higgs_path: Path | None) -> ClassifiedData:
    """Load one of DATASET_NAMES. `higgs_path` is a text file with the class in its first column."""
    if name == "digits":
        from sklearn.datasets import load_digits

        return ClassifiedData(name, *load_digits(return_X_y=True))
    if name == "higgs":
        assert higgs_path is not None
        table = np.loadtxt(higgs_path, np.float32, delimiter="," if higgs_path.suffix == ".csv" else None)
        return ClassifiedData(name, np.ascontiguousarray(table[:, 1:]), table[:, 0].astype(np.int64))
    if name == "wordnet":
        points, classes = load_wordnet_sentences()
        return ClassifiedData(name, points[:WORDNET_ROW_COUNT], classes[:WORDNET_ROW_COUNT], "cosine")
    points, classes = load_fashion_mnist()
    if name == "fashion-long-tailed":
        is_kept = np.random.default_rng(1234).random(len(classes)) < TAIL_RATIO ** -(classes / classes.max())
        return ClassifiedData(name, points[is_kept], classes[is_kept])
    return ClassifiedData(name, points, classes)


def compute_class_means(data: ClassifiedData) -> np.ndarray:
    return np.stack([data.points[data.classes == index].mean(axis=0) for index in range(data.classes.max() + 1)])


def add_noise(data: ClassifiedData, noise: Noise, seed: int) -> np.ndarray:
    """Return labels of which about `noise.rate` are wrong.

    | Kind       | Mislabeled rows                                                  | Their label                      |
    | uniform    | random                                                           | any other, at random             |
    | pairwise   | random                                                           | the class most similar to theirs |
    | boundary   | random; the probability falls from 2 * rate to 0 with the margin | the other class nearest the row  |
    | band       | all those of the smallest margin in each class                   | the other class nearest the row  |
    | classifier | the errors of a discriminant trained on up to 100 rows a class   | its prediction                   |
    """
    from sklearn.metrics import euclidean_distances

    rng = np.random.default_rng(seed)
    classes = data.classes
    class_count = classes.max() + 1
    draws = rng.random(len(classes))
    if noise.kind == "clean":
        return classes.copy()
    if noise.kind == "classifier":
        return _predict_with_weak_classifier(data, rng)
    if noise.kind == "uniform":
        other_classes = (classes + rng.integers(1, class_count, len(classes))) % class_count
        return np.where(draws < noise.rate, other_classes, classes)
    means = compute_class_means(data).astype(np.float32)
    if noise.kind == "pairwise":
        mean_distances = euclidean_distances(means)
        np.fill_diagonal(mean_distances, np.inf)
        return np.where(draws < noise.rate, mean_distances.argmin(axis=1)[classes], classes)

    rows = np.arange(len(classes))
    distances = euclidean_distances(data.points.astype(np.float32), means)
    own_distances = distances[rows, classes]
    distances[rows, classes] = np.inf
    margins = distances.min(axis=1) - own_distances
    quantiles = np.empty(len(classes))
    for index in range(class_count):
        members = np.flatnonzero(classes == index)
        quantiles[members[margins[members].argsort()]] = (np.arange(len(members)) + 0.5) / len(members)
    is_flipped = quantiles < noise.rate if noise.kind == "band" else draws < 2 * noise.rate * (1 - quantiles)
    return np.where(is_flipped, distances.argmin(axis=1), classes)


def _predict_with_weak_classifier(data: ClassifiedData, rng: np.random.Generator) -> np.ndarray:
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    row_count = min(WEAK_CLASSIFIER_ROWS_PER_CLASS * (data.classes.max() + 1), len(data.classes) // 10)
    rows = rng.choice(len(data.classes), row_count, replace=False)
    rows = rows[np.bincount(data.classes[rows])[data.classes[rows]] > 1]  # a covariance needs two rows
    classifier = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=WEAK_CLASSIFIER_SHRINKAGE)
    return classifier.fit(data.points[rows].astype(np.float32), data.classes[rows]).predict(data.points)

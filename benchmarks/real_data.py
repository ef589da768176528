"""Real data sets of distinct rows, for the benchmarks that repeated rows would flatter.

Each is built on first use from Debian's packages. The text is the noun definitions of WordNet 3.0 (Princeton
University), and the images are Fashion-MNIST (Zalando Research).
"""

import gzip
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from data import PHOTO_PACKAGES, build_once, extract_packages
from sift import extract_dense_descriptors, load_descriptors
from text_encoder import encode_tokens, normalize_rows, pool_tokens

SIFT_ROW_COUNT = 1_020_000
DENSE_SIFT_ROW_COUNT = 10_020_000
FASHION_DIRECTORY = "usr/share/datasets/fashion-mnist"


class LabeledRows(NamedTuple):
    points: np.ndarray
    labels: np.ndarray


def build_sift() -> Path:
    """Return a `.npy` file of shuffled (SIFT_ROW_COUNT, 128) uint8 descriptors of keypoints."""

    def write_rows(path: Path) -> None:
        with tempfile.TemporaryDirectory() as directory:
            np.save(path, load_descriptors(extract_packages(PHOTO_PACKAGES, Path(directory)), SIFT_ROW_COUNT))

    return build_once("sift.npy", write_rows)


def build_dense_sift() -> Path:
    """Return a `.npy` file of shuffled (DENSE_SIFT_ROW_COUNT, 128) uint8 descriptors of a grid on the same photos."""

    def write_rows(path: Path) -> None:
        with tempfile.TemporaryDirectory() as directory:
            photo_directory = extract_packages(PHOTO_PACKAGES, Path(directory))
            np.save(path, extract_dense_descriptors(photo_directory, DENSE_SIFT_ROW_COUNT))

    return build_once("dense-sift.npy", write_rows)


def build_wordnet() -> Path:
    """Return a directory with the shuffled definitions and their all-MiniLM-L6-v2 vectors, each of length 1.

    `definitions.txt` has one distinct definition per line, `classes.npy` its lexicographer file (26 classes, such as
    animal or artifact), and `sentences.npy` its float32 embedding. `tokens.npy` holds the shuffled float16 vectors of
    all tokens.
    """

    def write_files(path: Path) -> None:
        path.mkdir(exist_ok=True)
        rng = np.random.default_rng(0)
        class_by_definition = _read_noun_definitions()
        definitions = list(class_by_definition)
        rng.shuffle(definitions)
        token_vectors = encode_tokens(definitions)
        (path / "definitions.txt").write_text("\n".join(definitions) + "\n", encoding="utf-8")
        np.save(path / "classes.npy", [class_by_definition[definition] for definition in definitions])
        np.save(path / "sentences.npy", pool_tokens(token_vectors))
        tokens = np.concatenate([normalize_rows(vectors[1:-1]).astype(np.float16) for vectors in token_vectors])
        np.save(path / "tokens.npy", rng.permutation(tokens))

    return build_once("wordnet", write_files)


def load_wordnet_sentences() -> LabeledRows:
    directory = build_wordnet()
    return LabeledRows(np.load(directory / "sentences.npy"), np.load(directory / "classes.npy"))


def load_fashion_mnist() -> LabeledRows:
    """Return the (60,000, 784) uint8 training images and their classes."""

    def write_arrays(path: Path) -> None:
        with tempfile.TemporaryDirectory() as directory:
            source = extract_packages(["dataset-fashion-mnist"], Path(directory)) / FASHION_DIRECTORY
            images = gzip.decompress((source / "train-images-idx3-ubyte.gz").read_bytes())
            labels = gzip.decompress((source / "train-labels-idx1-ubyte.gz").read_bytes())
        points = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784)
        np.savez(path, points=points, labels=np.frombuffer(labels, np.uint8, offset=8).astype(np.int64))

    with np.load(build_once("fashion-mnist.npz", write_arrays)) as arrays:
        return LabeledRows(arrays["points"], arrays["labels"])


def _read_noun_definitions() -> dict[str, int]:
    """Return each definition, without its usage examples, and the index of its lexicographer file."""
    first_noun_file = 3
    with tempfile.TemporaryDirectory() as directory:
        path = extract_packages(["wordnet-base"], Path(directory)) / "usr/share/wordnet/data.noun"
        records = [line for line in path.read_text(encoding="utf-8").splitlines() if not line.startswith(" ")]
    return {
        record.partition("| ")[2].partition('; "')[0].strip(): int(record.split()[1]) - first_noun_file
        for record in records
    }

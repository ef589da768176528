"""Real SIFT descriptors, from a directory of photographs or a `.bvecs` file."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

MAX_IMAGE_SIDE_PIXELS = 2560
GRID_STEP_PIXELS = 4
GRID_KEYPOINT_PIXELS = 3
MIN_GRID_DEVIATION = 1.5  # gray levels; flatter patches give descriptors of compression noise
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png"}


def load_descriptors(source: Path, max_rows: int) -> np.ndarray:
    """Return at most `max_rows` shuffled rows of 128 uint8 values."""
    if source.is_file():
        rows = np.array(np.memmap(source, np.uint8, "r").reshape(-1, 132)[:max_rows, 4:])
    else:
        rows = _extract_descriptors(source)
    return np.random.default_rng(0).permutation(rows)[:max_rows]


def extract_dense_descriptors(directory: Path, row_count: int) -> np.ndarray:
    """Return `row_count` distinct, shuffled descriptors of the textured points of a grid on each photograph."""
    import cv2

    detector = cv2.SIFT_create()
    window = (4 * GRID_STEP_PIXELS, 4 * GRID_STEP_PIXELS)
    batches = []
    for image in _read_images(directory):
        pixels = image.astype(np.float32)
        variances = cv2.blur(pixels**2, window) - cv2.blur(pixels, window) ** 2
        is_textured = variances[::GRID_STEP_PIXELS, ::GRID_STEP_PIXELS] > MIN_GRID_DEVIATION**2
        positions = (np.argwhere(is_textured)[:, ::-1] * GRID_STEP_PIXELS).tolist()
        keypoints = [cv2.KeyPoint(x, y, GRID_KEYPOINT_PIXELS, 0) for x, y in positions]
        if keypoints:
            batches.append(detector.compute(image, keypoints)[1].astype(np.uint8))
    rows = np.unique(np.concatenate(batches).view("V128")).view(np.uint8).reshape(-1, 128)
    if len(rows) < row_count:
        raise SystemExit(f"The photographs in {directory} give {len(rows):,} distinct descriptors, not {row_count:,}.")
    return rows[np.random.default_rng(0).permutation(len(rows))[:row_count]]


def _extract_descriptors(directory: Path) -> np.ndarray:
    import cv2

    detector = cv2.SIFT_create(contrastThreshold=0.01)
    batches = []
    for image in _read_images(directory):
        _, descriptors = detector.detectAndCompute(image, None)
        if descriptors is not None:
            batches.append(descriptors.astype(np.uint8))
    if not batches:
        raise SystemExit(f"{directory} contains no JPEG or PNG image with SIFT keypoints.")
    return np.concatenate(batches)


def _read_images(directory: Path) -> Iterator[np.ndarray]:
    import cv2

    for path in sorted(directory.rglob("*")):
        if path.suffix.lower() not in IMAGE_SUFFIXES or path.is_symlink():
            continue
        image = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        scale = MAX_IMAGE_SIDE_PIXELS / max(image.shape)
        if scale < 1:
            image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        yield image

"""Inspect stores, and encode the binary vector formats with NumPy alone."""

from pathlib import Path

import numpy as np

from lakm_scale import convert
from lakm_scale.io.storage.object_store import ObjectPath


def read_contents(store):
    """Return the points and the labels (None for a null) of a store in input order."""
    points = []
    labels = []
    for segment in store.segments:
        input_order = np.argsort(segment.positions[:])
        bounds, codes = segment.read_runs()
        points.append(segment.points[:][input_order])
        labels += [
            None if code < 0 else store.manifest.label_values[code]
            for code in np.repeat(codes, np.diff(bounds))[input_order]
        ]
    return np.concatenate(points), labels


def convert_to_store(source, directory, **options):
    return convert(source, directory / "converted.zarr", overwrite=True, **options)


def assert_store_contains(store, points, labels=None, ids=None):
    actual_points, actual_labels = read_contents(store)
    np.testing.assert_array_equal(actual_points, points, strict=True)
    assert actual_labels == ([None] * len(points) if labels is None else list(labels))
    assert (store.ids().tolist() if store.has_ids else None) == (None if ids is None else list(ids))


def read_file_tree(root):
    """Return the bytes of every file below a local directory or an `ObjectPath`, by relative name."""
    if isinstance(root, ObjectPath):
        keys = root.filesystem.find(root.key)
        return {key.removeprefix(f"{root.key}/"): root.filesystem.cat_file(key) for key in keys}
    return {str(path.relative_to(root)): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def encode_vecs(points):
    lengths = np.full((len(points), 1), points.shape[1], "<i4")
    return np.hstack([lengths.view(np.uint8), np.ascontiguousarray(points).view(np.uint8)]).tobytes()


def encode_bin(points):
    return np.array(points.shape, "<u4").tobytes() + points.tobytes()

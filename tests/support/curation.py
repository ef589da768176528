"""Inputs and oracles for the outputs that copy source rows."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lakm_scale import LearningAugmentedKMeans


def make_points(sizes=(900, 300, 40, 3), n_features=6):
    """Return shuffled float32 rows of separated clusters, and their labels."""
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    centers = 20 * rng.normal(size=(len(sizes), n_features))
    return (centers[labels] + rng.normal(size=(len(labels), n_features))).astype(np.float32), labels


def fit_means(points, labels, **parameters):
    return LearningAugmentedKMeans(method="mean", progress=False, **parameters).fit(points, labels)


def make_documents(points):
    """Return a table with text, nested, dictionary, binary and temporal columns, some with nulls."""
    rows = range(len(points))
    return pa.table(
        {
            "doc_id": [f"doc-{row}" for row in rows],
            "text": [None if row % 11 == 0 else "é,\n" * (row % 7) for row in rows],
            "tags": [[f"tag{index}" for index in range(row % 3)] for row in rows],
            "origin": [None if row % 13 == 0 else {"host": f"h{row % 5}", "depth": row} for row in rows],
            "language": pa.array([f"language {row // 200}" for row in rows]).dictionary_encode(),
            "digest": [bytes([255, row % 256]) for row in rows],
            "day": [datetime.date(2020, 1, 1) + datetime.timedelta(row) for row in rows],
            "embedding": pa.array(list(points)),
        }
    )


def write_shards(directory, table, n_shards=3, row_group_size=100):
    directory.mkdir()
    for shard, rows in enumerate(np.array_split(np.arange(len(table)), n_shards)):
        pq.write_table(table.take(rows), directory / f"{shard}.parquet", row_group_size=row_group_size)
    return directory


def sort_rows(model, points):
    """Return the rows in output order, and the label and the Euclidean distance of each, from a NumPy oracle."""
    all_distances = np.linalg.norm(points[:, None].astype(np.float64) - model.cluster_centers_, axis=2)
    labels = model.classes_[all_distances.argmin(axis=1)]
    distances = all_distances.min(axis=1)
    rows = np.lexsort([distances, labels])
    return rows, labels[rows], distances[rows]

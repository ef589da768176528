"""`corrupt` and `reference_clustering`."""

import numpy as np
import pytest
from sklearn.cluster import KMeans
from support.oracles import compute_squared_distances

from lakm_scale import InputError, convert
from lakm_scale.experiments.corruption import CORRUPTION_KINDS, corrupt
from lakm_scale.experiments.reference import reference_clustering


def make_tied_rows(n_rows):
    """Return points and centers. There are so few distinct rows that every threshold falls in_cluster a tie."""
    rng = np.random.default_rng(0)
    return rng.integers(0, 6, (n_rows, 3)).astype(np.uint8), rng.uniform(0, 5, (5, 3))


@pytest.mark.parametrize("n_rows", [700, 150_000])
@pytest.mark.parametrize("kind", CORRUPTION_KINDS)
def test_corrupt_mislabels_defined_rows_with_defined_labels(kind, n_rows):
    X, centers = make_tied_rows(n_rows)
    distances = compute_squared_distances(X, centers)
    true_labels, second_labels, *_, farthest_labels = np.argsort(distances, axis=1).T
    sorted_distances = np.sort(distances, axis=1)
    scores = {"closest": sorted_distances[:, 0], "confusion": sorted_distances[:, 1] - sorted_distances[:, 0]}.get(kind)

    labels = corrupt(X, centers, 0.29, kind, random_state=0)

    is_wrong = labels != true_labels
    assert np.bincount(true_labels[is_wrong]).tolist() == (np.bincount(true_labels) * 29 // 100).tolist()
    for in_cluster in true_labels == np.arange(5)[:, None]:
        if scores is not None:
            assert scores[in_cluster & is_wrong].max() <= scores[in_cluster & ~is_wrong].min() + 1e-12
        if kind in ("closest", "uniform") and n_rows > 1000:
            counts = np.unique(labels[in_cluster & is_wrong], return_counts=True)[1]
            assert len(counts) == 4 and counts.min() > 0.8 * counts.max()
    if kind in ("confusion", "farthest"):
        assert (labels == (second_labels if kind == "confusion" else farthest_labels))[is_wrong].all()


def test_corrupt_gives_store_and_array_same_labels(tmp_path):
    X, centers = make_tied_rows(2_000_000)
    store = convert(X, tmp_path / "store", labels=X[:, 0], memory_limit="64MB")
    assert len(store.segments) > 1
    expected = corrupt(X, centers, 0.2, random_state=1)
    assert (np.asarray(corrupt(store, centers, 0.2, random_state=1, memory_limit="64MB")) == expected).all()


def test_corrupt_with_zero_alpha_and_skipped_rows():
    X = np.array([[0.0], [np.nan], [1], [10], [11]])
    assert corrupt(X, [[0], [10]], 0, on_nonfinite="skip").tolist() == [0, -1, 0, 1, 1]
    assert corrupt(X, [[0], [10]], 0.5, on_nonfinite="skip").tolist() == [1, -1, 0, 0, 1]


@pytest.mark.parametrize(
    ("centers", "alpha", "kind", "message"),
    [([[0], [1]], 1, "closest", "below 1"), ([[0], [1]], 0.1, "near", "kind"), ([[0]], 0.1, "closest", "2 centers")],
)
def test_corrupt_rejects_invalid_parameters(centers, alpha, kind, message):
    with pytest.raises(InputError, match=message):
        corrupt(np.zeros((4, 1)), centers, alpha, kind)


@pytest.mark.parametrize("n_rows", [500, 60_000])
def test_reference_clustering_converges(n_rows):
    X = np.random.default_rng(0).normal(size=(n_rows, 4)) * [4, 2, 1, 1]
    centers, labels, cost = reference_clustering(X, 4, random_state=0)
    assert (labels == compute_squared_distances(X, centers).argmin(axis=1)).all()
    assert cost == pytest.approx(compute_squared_distances(X, centers).min(axis=1).sum())
    assert cost < 1.001 * KMeans(4, init=centers, tol=0).fit(X).inertia_

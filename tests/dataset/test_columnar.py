"""Column methods give the same result for every input kind, executor and memory limit, in a fixed number of passes."""

import numpy as np
import pytest
from support import column_oracles, oracles

from lakm_scale import InputError, LearningAugmentedKMeans, convert
from lakm_scale.dataset.columnar import column_tasks, paged_arrays, tiles, transpose

METHODS = ["det", "fast-sampling", "fast-estimation", "ergun"]


def fit_model(method, *data, **options):
    return LearningAugmentedKMeans(method=method, random_state=0, **options).fit(*data)


def get_phases(model):
    return {phase["name"]: phase for phase in model.report_["phases"]}


def assert_models_close(model, expected):
    assert model.alpha_ == expected.alpha_
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("method", [*METHODS, "fast-filtering-guaranteed"])
def test_arrays_files_stores_threads_and_a_cluster_agree(method, dtype, client, tmp_path, request):
    points, labels = column_oracles.make_edge_case_data(dtype, [3, 2000, 18_000])
    points = np.ascontiguousarray(points[:, :4])
    labels[::9] = -1
    weights = 1 + np.arange(len(labels)) % 3
    expected = fit_model(method, points, labels, n_jobs=1)
    expected_weighted = fit_model(method, points, labels, weights, n_jobs=1)
    request.getfixturevalue("small_partitions")
    np.save(tmp_path / "x.npy", points)
    store = convert(points, tmp_path / "store", labels=labels)
    assert len(store.segments) > 1
    assert_models_close(fit_model(method, tmp_path / "x.npy", labels, n_jobs=3), expected)
    assert_models_close(fit_model(method, store), expected)
    assert_models_close(fit_model(method, store, None, weights), expected_weighted)
    assert_models_close(fit_model(method, store, client=client, scratch_dir=tmp_path), expected)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_histograms_equal_the_general_path(method, weighted, monkeypatch):
    points, predicted, _ = oracles.make_blobs(12_000, 35, 2, "int8", spread=20)
    weights = np.random.default_rng(0).random(12_000) if weighted else None
    calls = []
    add_rows = transpose.add_rows_to_histograms
    monkeypatch.setattr(transpose, "add_rows_to_histograms", lambda *args: calls.append(add_rows(*args)))
    assert_models_close(
        fit_model(method, points, predicted, weights), fit_model(method, points.astype("f4"), predicted, weights)
    )
    assert calls


@pytest.mark.parametrize("method", METHODS)
def test_cosine_with_skipped_rows_equals_fit_on_normalized_rows(method):
    points, predicted, _ = oracles.make_blobs(400, 4, 3)
    normalized_model = fit_model(method, points / np.linalg.norm(points, axis=1, keepdims=True), predicted, alpha=0.15)
    points = np.vstack([points, [np.nan] * 4, [0] * 4])
    predicted = np.append(predicted, [0, 1])
    model = fit_model(method, points, predicted, alpha=0.15, metric="cosine", on_nonfinite="skip")
    directions = normalized_model.cluster_centers_ / np.linalg.norm(
        normalized_model.cluster_centers_, axis=1, keepdims=True
    )
    np.testing.assert_allclose(model.cluster_centers_, directions, rtol=1e-9)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_cosine_tiles_keep_the_input_dtype(dtype, weighted, client, tmp_path, small_partitions):
    points, predicted, _ = oracles.make_blobs(9000, 7, 3, dtype, spread=9)
    points[5] = 0
    weights = np.arange(9000) % 3 if weighted else None
    options = {"metric": "cosine", "alpha": 0.15, "on_nonfinite": "skip", "scratch_dir": tmp_path}
    expected = fit_model("det", points.astype(np.float64), predicted, weights, **options)
    assert_models_close(fit_model("det", points, predicted, weights, **options), expected)
    model = fit_model("det", points, predicted, weights, client=client, **options)
    assert_models_close(model, expected)
    assert 0 < get_phases(model)["columns"]["bytes_read"] < points.nbytes
    with pytest.raises(InputError, match="row 5 is all zero"):
        fit_model("det", points, predicted, metric="cosine", compute_labels=False)


@pytest.fixture
def scratch_read_sizes(monkeypatch):
    """The size in bytes of each read from a tile in scratch space."""
    sizes = []
    read = tiles.ColumnTile.read

    def read_and_record(tile, *arguments):
        values = read(tile, *arguments)
        sizes.append(values.nbytes * isinstance(tile.data, str))
        return values

    monkeypatch.setattr(tiles.ColumnTile, "read", read_and_record)
    return sizes


@pytest.mark.parametrize(
    ("dtype", "n_rows", "n_features", "n_clusters", "limit"),
    [("uint8", 200_000, 16, 4, None), ("uint8", 30_000, 128, 300, "40MB"), ("float64", 400_000, 8, 3, "34MB")],
    ids=["histograms", "histograms exceed the limit", "columns in scratch space"],
)
def test_passes_and_bytes_are_constant(dtype, n_rows, n_features, n_clusters, limit, scratch_read_sizes, tmp_path):
    points, predicted, _ = oracles.make_blobs(n_rows, n_features, n_clusters, dtype)
    options = {"compute_labels": False, "scratch_dir": tmp_path}
    model = fit_model("det", points, predicted, memory_limit=limit, **options)
    phases = get_phases(model)
    assert model.report_["passes"] == 1
    assert phases["det"]["bytes_read"] == points.nbytes
    assert phases["columns"]["bytes_read"] <= sum(scratch_read_sizes) <= 1.05 * points.nbytes
    assert (phases["columns"]["bytes_read"] > 0) == (dtype == "float64")
    assert phases["columns"]["tasks"] <= n_clusters * n_features // 4 or dtype == "float64"
    assert not list(tmp_path.iterdir())
    assert_models_close(model, fit_model("det", points, predicted, **options))


@pytest.mark.parametrize("method", METHODS)
def test_column_larger_than_memory_limit_is_paged(method, monkeypatch):
    rng = np.random.default_rng(0)
    calls = []
    points = rng.normal(size=(1_000_000, 1))
    labels = (rng.random(1_000_000) < 0.05).astype(np.int8)
    monkeypatch.setattr(
        column_tasks,
        "open_paged_allocator",
        lambda *args: calls.append(args) or paged_arrays.open_paged_allocator(*args),
    )
    expected = fit_model(method, points, labels)
    assert not calls
    assert_models_close(fit_model(method, points, labels, memory_limit="24MB"), expected)
    assert calls


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_dominant_label_in_data_ten_times_the_memory_limit(method, tmp_path):
    rng = np.random.default_rng(0)
    points = rng.standard_normal((3_000_000, 32), np.float32)
    labels = (rng.random(3_000_000) < 0.05).astype(np.int8)
    np.save(tmp_path / "x.npy", points)
    model = fit_model(method, tmp_path / "x.npy", labels, memory_limit=points.nbytes // 10)
    assert model.report_["bytes_read"] <= 4 * points.nbytes  # to sample, to transpose, to read back, and to label
    assert_models_close(model, fit_model(method, points, labels))

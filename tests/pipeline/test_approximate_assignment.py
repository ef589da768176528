"""`assignment="approximate"` in fit, predict and score, and the seeds that speed it up."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from lakm_scale import LearningAugmentedKMeans, LearningAugmentedKMedian, convert, load_model
from lakm_scale.cli import main
from lakm_scale.errors import InputError
from lakm_scale.kernels.assignment.candidates.searcher import CandidateSearcher
from lakm_scale.pipeline.predict import predict_labels

N_CLUSTERS = 8000
RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(20_000, 12))
CENTERS = RNG.normal(size=(N_CLUSTERS, 12))


def make_model(**parameters):
    return LearningAugmentedKMeans.from_centers(CENTERS, **{"assignment": "approximate"} | parameters)


@pytest.fixture(scope="module")
def exact():
    """The two nearest centers of each row. `test_candidate_search` compares this search with NumPy."""
    return CandidateSearcher(CENTERS, POINTS.dtype).search_all(POINTS, 2).labels


@pytest.fixture
def scanned_pairs(monkeypatch):
    """The (row, center) pairs of each grouped search."""
    counts = []
    update_nearest = CandidateSearcher.update_nearest

    def count_pairs(self, points, groups, nearest):
        counts.append(np.diff(groups.row_offsets) @ (groups.candidate_stops - groups.candidate_starts))
        return update_nearest(self, points, groups, nearest)

    monkeypatch.setattr(CandidateSearcher, "update_nearest", count_pairs)
    return counts


@pytest.mark.parametrize("target_recall", [0.8, 0.97])
def test_recall_reaches_the_target_and_is_measured(exact, target_recall):
    prediction = predict_labels(make_model(target_recall=target_recall).to_fitted_model(), POINTS)
    recall = (prediction.labels[:] == exact[:, 0]).mean()
    assert target_recall <= recall < (1 + target_recall) / 2 + 0.005
    assert prediction.recall == pytest.approx(recall, abs=3.5 * np.sqrt(recall * (1 - recall) / 450))


def test_right_seeds_save_work_and_wrong_seeds_keep_the_recall(exact, scanned_pairs):
    rng = np.random.default_rng(1)
    is_stale = rng.random(len(POINTS)) < 0.1
    all_seeds = {
        "none": None,
        "stale": np.where(is_stale, exact[:, 1], exact[:, 0]),
        "random": rng.integers(-1, 2 * N_CLUSTERS, len(POINTS)),
        "second nearest": exact[:, 1],
    }
    work = {}
    for name, seeds in all_seeds.items():
        scanned_pairs.clear()
        assert (make_model().predict(POINTS, seeds=seeds) == exact[:, 0]).mean() >= 0.97, name
        work[name] = sum(scanned_pairs)
    assert work["none"] < 0.35 * len(POINTS) * N_CLUSTERS
    assert work["stale"] < 0.85 * work["none"]
    assert max(work.values()) < 1.1 * work["none"]


def test_rows_without_a_seed_keep_the_recall_among_rows_with_one(exact):
    is_new = np.arange(len(POINTS)) >= 16_000
    labels = make_model().predict(POINTS, seeds=np.where(is_new, -1, exact[:, 0]))
    np.testing.assert_array_equal(labels[is_new], make_model().predict(POINTS)[is_new])


@pytest.mark.slow
def test_labels_do_not_depend_on_threads_batches_workers_or_storage(client, tmp_path):
    expected = make_model(n_jobs=1).predict(POINTS)
    np.testing.assert_array_equal(make_model(n_jobs=2, memory_limit="16MB").predict(POINTS), expected)
    convert(POINTS, tmp_path / "store")
    np.testing.assert_array_equal(make_model(client=client).predict(tmp_path / "store").compute(), expected)


def test_score_is_the_exact_cost_of_the_approximate_labels():
    weights = np.random.default_rng(0).uniform(0, 1000, len(POINTS))
    model = make_model(target_recall=0.8)
    cost = weights @ ((POINTS - CENTERS[model.predict(POINTS)]) ** 2).sum(axis=1)
    assert -model.score(POINTS, sample_weight=weights) == pytest.approx(cost, rel=1e-12)
    assert cost > -1.001 * make_model(assignment="exact").score(POINTS, sample_weight=weights)


def test_cosine_search_ignores_row_lengths_and_skips_invalid_rows():
    points = POINTS * np.random.default_rng(0).lognormal(0, 3, (len(POINTS), 1))
    points[5] = 0
    points[7, 2] = np.nan
    labels = make_model(metric="cosine", on_nonfinite="skip").predict(points)
    expected = make_model(metric="cosine", on_nonfinite="skip", assignment="exact").predict(points)
    assert labels[5] == labels[7] == -1
    assert 0.97 <= (labels == expected).mean() < 1
    with pytest.raises(InputError, match="NaN"):
        make_model().predict(points)


def test_two_nearest_centers_reach_the_target(exact):
    labels, distances = make_model(target_recall=0.9).find_nearest_centers(POINTS, 2)
    assert 0.9 <= (labels[:, :, None] == exact[:, None]).any(axis=1).mean() < 1
    np.testing.assert_allclose(distances, np.linalg.norm(POINTS[:, None] - CENTERS[labels], axis=2))


@pytest.mark.parametrize(("n_rows", "target_recall"), [(2500, 0.97), (20_000, 0.9999), (20_000, 1)])
def test_search_is_exact_where_that_is_as_fast(exact, n_rows, target_recall):
    prediction = predict_labels(make_model(target_recall=target_recall).to_fitted_model(), POINTS[:n_rows])
    assert prediction.recall is None
    np.testing.assert_array_equal(prediction.labels[:], exact[:n_rows, 0])


@pytest.mark.slow
def test_fit_reports_its_recall_and_the_cost_of_its_labels(tmp_path):
    model = LearningAugmentedKMeans(N_CLUSTERS, assignment="approximate", target_recall=0.9, random_state=0).fit(POINTS)
    assert model.inertia_ == pytest.approx(((POINTS - model.cluster_centers_[model.labels_]) ** 2).sum(), rel=1e-12)
    recall = (
        model.labels_ == CandidateSearcher(model.cluster_centers_, np.float64).search_all(POINTS).labels[:, 0]
    ).mean()
    assert recall >= 0.9
    assert model.report_["assignment"] == {
        "target_recall": 0.9,
        "is_approximate": True,
        "recall": pytest.approx(recall, abs=0.04),
    }
    assert "exact in a sample" in str(model.report_)
    model.save(tmp_path / "model")
    assert load_model(tmp_path / "model").get_params()["target_recall"] == 0.9


@pytest.mark.slow
def test_a_stores_own_labels_are_seeds_in_fit_and_predict(exact, scanned_pairs, tmp_path):
    store = convert(POINTS.astype(np.float16), tmp_path / "store", labels=exact[:, 0])
    model = make_model()
    model.predict(POINTS.astype(np.float16))
    unseeded_pairs = sum(scanned_pairs)
    scanned_pairs.clear()
    assert (model.predict(store).compute() == exact[:, 0]).mean() > 0.99
    assert sum(scanned_pairs) < 0.8 * unseeded_pairs
    fitted = LearningAugmentedKMeans(N_CLUSTERS, method="mean", metric="cosine", init=CENTERS, assignment="approximate")
    fitted.fit(store, labels_out=tmp_path / "labels")
    assert fitted.report_["assignment"]["is_approximate"]
    assert (fitted.labels_ == fitted.set_params(assignment="exact").predict(store)).mean().compute() >= 0.97


def test_plan_advises_approximation_only_for_a_long_exact_search(tmp_path):
    points = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (400_000, 128))

    def get_notes(n_clusters, **parameters):
        return " ".join(LearningAugmentedKMeans(n_clusters, **parameters).plan(points)["notes"])

    assert "--assignment approximate" in get_notes(65_536)
    assert "approximate" not in get_notes(65_536, assignment="approximate") + get_notes(4096)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_model(assignment="fast"), "assignment must be one of 'exact', 'approximate'"),
        (lambda: make_model(target_recall=97), "target_recall must be a number from 0.1 to 1"),
        (lambda: make_model(assignment="exact").predict(POINTS, seeds=np.zeros(20_000, int)), "only speed up"),
        (lambda: LearningAugmentedKMedian.from_centers(CENTERS).predict(POINTS, seeds=[0]), "only speed up"),
        (lambda: make_model().predict(POINTS, seeds=[0, 1]), "20,000"),
    ],
)
def test_invalid_options_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_command_takes_earlier_text_labels_as_seeds(exact, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classes = np.array([f"cell {index}" for index in range(N_CLUSTERS)])
    np.save("x.npy", POINTS)
    make_model(classes=classes, assignment="exact").save("model")

    def run_predict(arguments):
        return CliRunner().invoke(main, f"predict model x.npy {arguments}".split(), catch_exceptions=False)

    assert "recall" not in json.loads(run_predict("--out old.zarr --json").stdout)
    assert (
        json.loads(run_predict("--out new.npy --assignment approximate --seeds old.zarr --json").stdout)["recall"] == 1
    )
    np.testing.assert_array_equal(np.load("new.npy"), classes[exact[:, 0]])
    assert "requires --assignment approximate" in run_predict("--out other.npy --target-recall 0.9").output

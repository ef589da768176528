"""Plotted values, read from the figures and compared with NumPy oracles."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist
from support import oracles

from lakm_scale import (
    InputError,
    LearningAugmentedKMeans,
    LearningAugmentedKMedian,
    Plots,
    ThresholdedKMeans,
    convert,
    regroup,
)
from lakm_scale.plotting import plot_data

PLOT_METHODS = ("alphas", "agreement", "projection", "neighbours", "window", "sizes")


@pytest.fixture(scope="module")
def fit_with_plots():
    points, predicted, _ = oracles.make_blobs(900, 6, 3, "float32")
    model = LearningAugmentedKMeans(method="det", random_state=0).fit(points, predicted)
    return points, predicted, model, Plots(model, points, predicted)


def find_legend_artist(figure, label):
    """Return the artist whose legend entry starts with `label`."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    return next(handle for handle, text in zip(handles, labels, strict=True) if text.startswith(label))


def get_heatmap_values(figure):
    return np.asarray(figure.axes[0].collections[0].get_array())


def test_alphas_and_sizes_show_the_report(fit_with_plots):
    points, predicted, model, plots = fit_with_plots
    alphas, costs = find_legend_artist(figure := plots.alphas(), "det").get_data()
    first = LearningAugmentedKMeans(method="det", alpha=alphas[0]).fit(points, predicted)
    assert costs[0] == pytest.approx(first.inertia_)
    assert np.ravel(find_legend_artist(figure, "chosen").get_data()) == pytest.approx([model.alpha_, model.inertia_])
    for label, labels in (("predicted", predicted), ("final", model.labels_)):
        assert list(find_legend_artist(plots.sizes(), label).datavalues) == np.bincount(labels).tolist()


def test_agreement_is_the_contingency_table(fit_with_plots):
    _, predicted, model, plots = fit_with_plots
    np.testing.assert_allclose(
        get_heatmap_values(plots.agreement()), pd.crosstab(predicted, model.labels_, normalize="index")
    )


def test_agreement_selects_clusters_with_most_changes():
    points = np.repeat(100.0 * np.arange(60), 10)[:, None]
    predicted = np.repeat(np.arange(60), 10)
    predicted[570:573] = 41
    predicted[0] = -1
    model = LearningAugmentedKMeans(method="det", alpha=0.3).fit(points, predicted)
    figure = Plots(model, points, predicted).agreement()
    rows, columns = (
        [tick.get_text() for tick in axis.get_ticklabels()] for axis in (figure.axes[0].yaxis, figure.axes[0].xaxis)
    )
    assert (len(rows), rows[-1], columns[-1]) == (21, "(none)", "others")
    assert get_heatmap_values(figure)[rows.index("41"), columns.index("57")] == pytest.approx(3 / 13)
    np.testing.assert_allclose(get_heatmap_values(figure).sum(axis=1), 1)


def test_projection_preserves_center_distances_and_marks_changed_rows(fit_with_plots):
    _, predicted, model, plots = fit_with_plots
    axes = plots.projection(ax=(figure := Figure()).subplots()).axes[0]
    assert axes is figure.axes[0]
    positions = [text.get_position() for text in axes.texts[:3]]
    np.testing.assert_allclose(pdist(positions), pdist(model.cluster_centers_), rtol=1e-4)
    n_changed = (predicted != model.labels_).sum()
    assert [len(collection.get_offsets()) for collection in axes.collections[:4:2]] == [900 - n_changed, n_changed]


def test_projection_lists_long_labels_in_key(fit_with_plots):
    names = np.array([f"a long name, {number}" for number in range(3)])[fit_with_plots[1]]
    model = LearningAugmentedKMeans(method="mean").fit(fit_with_plots[0], names)
    texts = [text.get_text() for text in Plots(model, fit_with_plots[0], names).projection().axes[0].texts]
    assert texts[:4] == ["A", "B", "C", "A: a long name, 0\nB: a long name, 1\nC: a long name, 2"]


def test_projection_limits_exclude_outliers(fit_with_plots):
    points = np.concatenate([fit_with_plots[0], np.full((3, 6), 1e7)])
    axes = Plots(ThresholdedKMeans(3, n_outliers=3, random_state=0).fit(points), points).projection().axes[0]
    assert np.abs([axes.get_xlim(), axes.get_ylim()]).max() < 1e4
    assert len(axes.collections[2].get_offsets()) == 3


@pytest.mark.parametrize(
    ("model", "n_kept", "statistic"),
    [
        (LearningAugmentedKMeans(method="det", alpha=0.2), 160, np.mean),
        (LearningAugmentedKMeans(method="fast-estimation", alpha=0.2), 108, np.mean),
        pytest.param(LearningAugmentedKMeans(method="fast-sampling", alpha=0.2), 160, np.mean, marks=pytest.mark.slow),
        (LearningAugmentedKMedian(method="fast-sampling", alpha=0.205), 159, np.median),
    ],
)
def test_window_statistic_equals_center(model, n_kept, statistic):
    values = np.random.default_rng(0).gamma(2, size=(200, 1)).astype("float32")
    model.set_params(random_state=0).fit(values, labels := np.zeros(200, int))
    figure = Plots(model, values, labels).window(0, 0)
    span = find_legend_artist(figure, "kept window").get_bbox()
    kept = values[(values >= span.x0 - 1e-6) & (values <= span.x1 + 1e-6)]
    assert len(kept) == n_kept
    assert statistic(kept) == pytest.approx(model.cluster_centers_[0, 0], rel=1e-6)
    assert find_legend_artist(figure, "label kept").get_data().values.sum() == 200


def test_weighted_window_contains_weight_fraction():
    values = np.array([0.0, 1, 2, 3, 50])
    weights = np.array([1.0, 1, 1, 1, 16])
    model = LearningAugmentedKMeans(method="det", alpha=0.25).fit(values[:, None], [0] * 5, weights)
    window = plot_data.find_retained_window(model.to_fitted_model(), values, weights, model.cluster_centers_[0, 0])
    assert window == (50, 50, 0.75, True)


def test_saved_model_is_plotted_from_store_sample(tmp_path, monkeypatch):
    points, predicted, truth = oracles.make_blobs(300_000, 32, 3, "float32")
    store = convert(points, tmp_path / "store", labels=predicted)
    LearningAugmentedKMeans(random_state=0).fit(store).save(tmp_path / "model")
    monkeypatch.setattr("lakm_scale.store.chunked_array.ChunkedArray.iter_chunks", None)  # no pass
    plots = Plots(tmp_path / "model")
    np.testing.assert_allclose(
        get_heatmap_values(plots.agreement()), pd.crosstab(predicted, truth, normalize="index"), atol=0.02
    )
    assert len(plots._plot_sample.points) < 40_000


def test_input_that_differs_from_fit_is_rejected(fit_with_plots, tmp_path):
    points, predicted, _, _ = fit_with_plots
    store = convert(points, tmp_path / "store", labels=predicted)
    model = LearningAugmentedKMeans(method="mean")
    for arguments, message in (({"y": predicted[::-1]}, "predictions from outside"), ({"sample_weight": 2}, "weights")):
        with pytest.raises(InputError, match=message):
            Plots(model.fit(store, **arguments)).agreement()
        assert Plots(model, **arguments).agreement().axes
    stale = Plots(model.fit(store))
    regroup(store, np.arange(900) // 500)
    with pytest.raises(InputError, match="has changed since the fit"):
        stale.agreement()
    (stale := Plots(model, points, predicted)).projection()
    model.fit(points, predicted)
    with pytest.raises(InputError, match="fitted again"):
        stale.projection()


def test_unknown_cluster_or_feature_is_rejected(fit_with_plots):
    with pytest.raises(InputError, match="no cluster 7"):
        fit_with_plots[-1].projection([0, 7])
    with pytest.raises(InputError, match="no feature 6"):
        fit_with_plots[-1].window(0, 6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "points",
    [
        np.full((40, 3), 0.5),
        np.zeros((40, 3), "uint8"),
        np.arange(40.0)[:, None],
        np.random.default_rng(0).normal(size=(40, 2)).astype("float16"),
        np.random.default_rng(0).normal(size=(40, 5)) * 1e60,
        np.random.default_rng(0).normal(size=(40, 5)) * 1e-120,
        np.random.default_rng(0).normal(size=(40, 5)) + 1e12,
        np.random.default_rng(0).normal(size=(2, 4000)),
    ],
    ids=["constant", "zeros", "one feature", "two features", "huge", "tiny", "far", "wide"],
)
def test_edge_case_data_is_plotted_without_warnings(points):
    frame = pd.DataFrame(points).rename(columns=lambda column: f"$x^^{column}$")
    labels = np.resize([r"$\no$", "_" + "long" * 50], len(points))
    plots = Plots(LearningAugmentedKMeans(random_state=0).fit(frame, labels), frame, labels)
    for name in PLOT_METHODS:
        assert getattr(plots, name)()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.slow
def test_distributed_sample_matches_threaded_sample(fit_with_plots, client, tmp_path):
    points, predicted, _, threaded_plots = fit_with_plots
    model = LearningAugmentedKMeans(method="det", client=client, random_state=0)
    model.fit(convert(points, tmp_path / "store", labels=predicted))
    np.testing.assert_allclose(
        get_heatmap_values(Plots(model).agreement()), get_heatmap_values(threaded_plots.agreement())
    )

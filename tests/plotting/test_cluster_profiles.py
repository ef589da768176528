"""The cluster profiles of the report page, against NumPy."""

import numpy as np
import pandas as pd
import pytest
from support.fits import make_model

from lakm_scale import Plots, convert
from lakm_scale.plotting.cluster_profiles import build_cluster_profiles


def make_table(n_clusters):
    """Cluster i differs in feature i modulo 4. The features have very different units."""
    rng = np.random.default_rng(0)
    labels = rng.integers(n_clusters, size=900)
    points = (rng.normal(size=(900, 4)) + 20 * np.eye(4)[labels % 4] * (1 + labels // 4)[:, None]) * [1, 1e4, 0.01, 5]
    return pd.DataFrame(points, columns=["<b>", "income", "rate", "age"]), labels


def build_profiles(model, X):
    plots = Plots(model, X)
    return build_cluster_profiles(model.to_fitted_model(), plots._plot_sample, plots._feature_names)


def test_profiles_match_the_oracle_in_the_units_of_the_input():
    table, labels = make_table(4)
    model = make_model("mean", standardize=True).fit(table, labels)
    distances = model.transform(table)
    for profile in build_profiles(model, table).clusters:
        cluster = int(profile.label)
        column = table.iloc[:, cluster]
        center = model.cluster_centers_[cluster, cluster]
        nearest = np.argsort(distances[:, cluster])[:3]
        feature = profile.features[0]
        assert (profile.size, feature.name) == ((labels == cluster).sum(), column.name)
        assert (feature.center, feature.mean) == pytest.approx((center, column.mean()))
        assert feature.score == pytest.approx((center - column.mean()) / column.std(ddof=0))
        assert profile.row_names == [f"row {row}" for row in nearest]
        assert feature.row_values == pytest.approx(column[nearest].tolist())


def test_page_lists_the_largest_clusters_with_ids_and_escaped_names(tmp_path):
    table, labels = make_table(30)
    table["key"] = [f"<i>{row}" for row in range(len(table))]
    store = convert(table, tmp_path / "store", labels=labels, id_column="key")
    model = make_model("mean", standardize=True).fit(store)
    sizes = [profile.size for profile in build_profiles(model, store).clusters]
    assert sizes == sorted(model.report_["clusters"]["size"], reverse=True)[:24]
    Plots(model).save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count("<h3>Cluster") == 24
    assert "6 more are left out" in page
    assert "id &lt;i&gt;" in page
    assert "<b>" not in page

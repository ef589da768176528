"""The recipe for near-duplicates in docs/curating.md, against a loop over all pairs."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.curation import fit_means, make_points

from lakm_scale import partition_rows

GUIDE = Path(__file__).parents[3] / "docs" / "curating.md"


@pytest.fixture(scope="module")
def recipe():
    (source,) = re.findall(r"^import pyarrow\.dataset.*?(?=^drop_duplicates\()", GUIDE.read_text(), re.S | re.M)
    namespace = {"np": np, "pq": pq, "Path": Path}
    exec(source, namespace)
    return namespace


def is_similar(first, second, threshold):
    return first @ second > threshold * np.linalg.norm(first) * np.linalg.norm(second)


@pytest.mark.parametrize("block_rows", [1, 7, 1024])
def test_a_row_is_a_duplicate_of_any_similar_earlier_row(recipe, block_rows):
    vectors = np.random.default_rng(0).normal(size=(60, 3))
    expected = [any(is_similar(vectors[row], other, 0.95) for other in vectors[:row]) for row in range(60)]
    assert 10 < sum(expected) < 50
    assert recipe["find_duplicates"](vectors, 0.95, block_rows).tolist() == expected


@pytest.mark.parametrize("layout", ["hive", "sorted"])
def test_the_farthest_row_of_each_group_is_kept(recipe, tmp_path, layout):
    points, labels = make_points([40, 30, 5], 32)
    model = fit_means(points, labels, metric="cosine")
    copies = points[:20] + 0.01 * np.random.default_rng(1).normal(size=(20, 32)).astype(np.float32)
    rows = np.concatenate([points, copies])
    table = pa.table({"key": np.arange(len(rows)), "embedding": list(rows)})
    recipe["drop_duplicates"](
        partition_rows(model, table, tmp_path / "out", layout=layout), tmp_path / "unique", 0.99999
    )
    distances = model.transform(rows).min(axis=1)
    dropped = np.where(distances[:20] < distances[75:], np.arange(20), np.arange(75, 95))
    assert sorted(pd.read_parquet(tmp_path / "unique")["key"]) == np.delete(np.arange(95), dropped).tolist()

"""`shard_order`, and the detection of pairings that depend on it."""

import tarfile
import zipfile

import numpy as np
import pytest

from lakm_scale import InputError
from lakm_scale.formats.discovery.shard_order import check_shard_order, is_pairing_ambiguous, order_paths, sort_shards
from lakm_scale.formats.opening import open_readers
from lakm_scale.formats.reader import ReadOptions

NATURAL = list(range(12))
LEXICOGRAPHIC = sorted(NATURAL, key=str)
LOCALE = [0, 10, 11, *range(1, 10)]


def make_names(indices, template="part_{}.npy"):
    return [template.format(index) for index in indices]


def read_shard_indices(readers):
    return [int(next(reader.iter_batches(1)).points[0, 0]) for reader in readers]


@pytest.fixture(autouse=True)
def write_shards(tmp_path, monkeypatch):
    (tmp_path / "shards").mkdir()
    monkeypatch.chdir(tmp_path / "shards")
    with zipfile.ZipFile("../shards.zip", "w") as zip_archive, tarfile.open("../shards.tar", "w") as tar_archive:
        for index, name in enumerate(make_names(NATURAL)):
            np.save(name, np.full((1, 2), index, "u1"))
            zip_archive.write(name)
            tar_archive.add(name)


@pytest.mark.parametrize(
    "source", [".", "part_*.npy", "../shards.zip", "../shards.tar", make_names(LEXICOGRAPHIC), make_names(LOCALE)]
)
def test_shard_order_sorts_every_source_and_resolves_the_ambiguity(source):
    with pytest.raises(InputError, match=r"weights.*part_\d+\.npy.*--shard-order natural"):
        check_shard_order(open_readers(source, ReadOptions()), role="weights")
    for shard_order, expected in (("natural", NATURAL), ("lexicographic", LEXICOGRAPHIC)):
        readers = open_readers(source, ReadOptions(shard_order=shard_order))
        assert read_shard_indices(readers) == expected
        assert not is_pairing_ambiguous(readers)


@pytest.mark.parametrize("indices", [NATURAL, NATURAL[::-1], [3, 11, 2], list(range(10))])
def test_deliberately_ordered_list_is_unambiguous(indices):
    readers = open_readers(make_names(indices), ReadOptions())
    assert read_shard_indices(readers) == indices
    assert not is_pairing_ambiguous(readers)


def test_shard_order_sorts_each_expanded_glob_and_keeps_their_sequence():
    paths = [*make_names(LEXICOGRAPHIC, "train_{}.npy"), *make_names(LEXICOGRAPHIC, "extra_{}.npy")]
    assert is_pairing_ambiguous(order_paths(paths, None))
    expected = [*make_names(NATURAL, "train_{}.npy"), *make_names(NATURAL, "extra_{}.npy")]
    assert [shard.name for shard in order_paths(paths, "natural")] == expected


@pytest.mark.parametrize(("max_rows", "expected"), [(2, False), (3, True)])
def test_ambiguity_check_ignores_shards_after_max_rows(max_rows, expected):
    assert is_pairing_ambiguous(open_readers(".", ReadOptions(max_rows=max_rows))) == expected


@pytest.mark.parametrize(
    ("source", "label_names", "expected"),
    [
        (".", make_names(NATURAL, "run7/labels{}.csv"), False),
        (".", make_names(NATURAL, "labels{:03}.csv"), False),
        (".", make_names(range(1, 13), "labels{}.csv"), True),
        (".", ["labels.csv"], True),
        (make_names(LEXICOGRAPHIC), make_names(NATURAL, "labels{}.csv"), True),
        ("part_0.npy", make_names(NATURAL, "labels{}.csv"), True),
        ("part_0.npy", make_names(NATURAL, "labels{:03}.csv"), False),
    ],
)
def test_label_files_with_the_shard_numbers_are_unambiguous(source, label_names, expected):
    assert is_pairing_ambiguous(open_readers(source, ReadOptions()), sort_shards(label_names, None)) == expected


def test_unknown_shard_order_is_refused():
    with pytest.raises(InputError, match="shard_order must be 'natural' or 'lexicographic', got 'numeric'"):
        ReadOptions(shard_order="numeric")

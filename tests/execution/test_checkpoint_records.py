"""The checkpoint file format."""

from typing import NamedTuple

import numpy as np
import pytest

from lakm_scale import StoreError
from lakm_scale.execution.checkpoint.serialization import CheckpointRecord, load_checkpoint_record
from lakm_scale.io.memory_map import FileArray
from lakm_scale.kernels.accumulators.sums import ClusterSums

TYPES = {"cluster_sums": ClusterSums, "file_array": FileArray}


def test_record_round_trip_preserves_types(tmp_path):
    value = [ClusterSums(np.eye(2, order="F"), np.arange(2), np.float64(0.1)), (None, 2**100, np.inf, "é")]
    file_array = FileArray("x", 0, (1, 2), np.dtype("<f4"))
    CheckpointRecord([value, file_array], TYPES).save(tmp_path / "record")
    loaded_value, loaded_file_array = load_checkpoint_record(tmp_path / "record", TYPES)
    assert repr(loaded_value) == repr(value)
    assert loaded_file_array == file_array


def test_record_rejects_object_arrays():
    with pytest.raises(TypeError):
        CheckpointRecord(np.array([print]))


def test_load_rejects_unregistered_tag(tmp_path):
    CheckpointRecord(ClusterSums(1, 2, 3), {"contextlib:ExitStack": ClusterSums}).save(tmp_path / "record")
    with pytest.raises(StoreError, match="unknown to this release"):
        load_checkpoint_record(tmp_path / "record")


def test_record_loads_after_its_class_and_fields_are_renamed(tmp_path):
    class Renamed(NamedTuple):
        first: np.ndarray
        second: np.ndarray
        third: float

    CheckpointRecord(ClusterSums(np.eye(2), np.arange(2), 0.5), TYPES).save(tmp_path / "record")
    assert b"lakm_scale" not in (tmp_path / "record").read_bytes()
    loaded = load_checkpoint_record(tmp_path / "record", {"cluster_sums": Renamed})
    assert (type(loaded), loaded.second.tolist(), loaded.third) == (Renamed, [0, 1], 0.5)
    with pytest.raises(TypeError):
        CheckpointRecord(loaded)

"""The sizes of chunks and blocks."""

import pytest

from lakm_scale.chunking import ChunkingConfig, get_chunking, get_even_chunk_rows, use_chunking
from lakm_scale.limits import MIB


@pytest.mark.parametrize(("partition_mib", "expected_mib"), [(1, 4), (16, 4), (24, 6), (32, 8), (128, 8)])
def test_chunks_grow_with_the_partition_up_to_a_limit(partition_mib, expected_mib):
    assert ChunkingConfig().get_chunk_bytes(partition_mib * MIB) == expected_mib * MIB


@pytest.mark.parametrize(("row_bytes", "expected"), [(1, 50), (20, 50), (21, 47), (1000, 1), (5000, 1)])
def test_block_rows_are_limited_by_bytes_and_by_rows(row_bytes, expected):
    assert ChunkingConfig(chunk_bytes=1000, max_block_rows=50).get_block_rows(100, row_bytes) == expected


@pytest.mark.parametrize(("n_rows", "expected"), [(0, 1), (10, 10), (11, 6), (21, 7)])
def test_even_chunks_minimize_padding(n_rows, expected):
    assert get_even_chunk_rows(n_rows, 10, 100) == expected


def test_use_chunking_restores_the_config_after_an_error():
    config = ChunkingConfig(chunk_bytes=1)
    with pytest.raises(KeyError), use_chunking(config):
        assert get_chunking() is config
        raise KeyError
    assert get_chunking() == ChunkingConfig()

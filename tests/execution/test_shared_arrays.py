"""Large arrays reach each worker once."""

from functools import partial

import dask.array as da
import numpy as np
import pytest
from support import clusters

from lakm_scale.execution.executors.shared_arrays import MIN_SHARED_BYTES, pickle_content, unpickle_content
from lakm_scale.execution.job import open_job
from lakm_scale.execution.reduction import DaskChunks, Reduction

TABLE = np.random.default_rng(0).random(4 * MIN_SHARED_BYTES // 8)


def add_entries(first_table, second_table, index):
    return first_table[index] + second_table[index]


def count_received_bytes(client):
    """Return the bytes that all workers have received in messages since the first call."""

    def get_byte_count():
        from distributed.comm import tcp

        if not hasattr(tcp.from_frames, "sizes"):
            from_frames = tcp.from_frames

            def count_and_deserialize(frames, *arguments, **options):
                count_and_deserialize.sizes.append(sum(memoryview(frame).nbytes for frame in frames))
                return from_frames(frames, *arguments, **options)

            count_and_deserialize.sizes = []
            tcp.from_frames = count_and_deserialize
        return sum(tcp.from_frames.sizes)

    return np.array([count for _, count in sorted(client.run(get_byte_count).items())])


def test_only_large_contiguous_arrays_are_extracted_and_equal_ones_once():
    small = TABLE[: MIN_SHARED_BYTES // 8 - 1]
    content = [TABLE, TABLE.copy(), TABLE.reshape(2, -1), TABLE.view(np.int64), TABLE[::2], small]
    data, arrays = pickle_content(content)
    assert len(arrays) == 3
    restored = unpickle_content(data, arrays)
    for actual, expected in zip(restored, content, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    assert [array.flags.writeable for array in restored] == [False] * 4 + [True] * 2


def test_each_worker_receives_an_array_once_for_all_tasks_and_runs(client):
    initial_counts = count_received_bytes(client)
    client.amm.stop()  # it deletes idle replicas every few seconds
    try:
        with open_job(client=client) as context:
            for _ in range(3):
                sums = clusters.map_on_executor(context, partial(add_entries, TABLE, TABLE.view()), range(32))
                assert sums == list(2 * TABLE[:32])
    finally:
        client.amm.start()
    assert TABLE.nbytes < max(count_received_bytes(client) - initial_counts) < 1.2 * TABLE.nbytes
    clusters.wait_until(lambda: not any(str(key).startswith("array-") for key in client.who_has()))


def test_array_that_changes_in_place_is_sent_again(client):
    table = TABLE.copy()
    with open_job(client=client) as context:
        for _ in range(2):
            table += 1
            assert clusters.map_on_executor(context, partial(add_entries, table, table), [0]) == [2 * table[0]]


def test_tasks_on_dask_chunks_receive_shared_arrays(client):
    with open_job(client=client) as context:
        reduction = Reduction(lambda chunk, table=TABLE: table[chunk.values].sum())
        assert context.run(reduction, DaskChunks(da.arange(6, chunks=2))) == pytest.approx(TABLE[:6].sum())


@pytest.mark.slow
def test_shared_array_survives_the_loss_of_every_worker(tmp_path):
    with clusters.start_cluster(tmp_path, 1) as client, open_job(client=client) as context:
        for _ in range(2):
            assert clusters.map_on_executor(context, partial(add_entries, TABLE, TABLE), [1]) == [2 * TABLE[1]]
            client.restart_workers(list(client.nthreads()))

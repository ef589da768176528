import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llvmlite import binding, ir
from support import oracles

from lakm_scale.kernels.accumulators.sums import SumAccumulator
from lakm_scale.kernels.assignment.grid_index import GridIndex
from lakm_scale.kernels.assignment.index_selection import make_index
from lakm_scale.kernels.assignment.int8_index import Int8Index
from lakm_scale.kernels.assignment.pruned_index import PrunedIndex
from lakm_scale.kernels.assignment.reranking import RerankEmitter
from lakm_scale.kernels.assignment.small_k_index import SmallKEmitter, SmallKIndex
from lakm_scale.kernels.assignment.tiles.dense import TileEmitter
from lakm_scale.kernels.assignment.tiles.int8 import Int8Emitter
from lakm_scale.kernels.assignment.tiles.layout import make_tile_layout
from lakm_scale.kernels.jit.compiler import as_kernel_input
from lakm_scale.kernels.jit.instruction_set import ISA, select_instruction_set


def build_index(build, centers, dtype, **tuning):
    """Build an index of one strategy, whether or not the cost model would choose it."""
    return build(as_kernel_input(centers), make_tile_layout(centers, dtype), **tuning)


def assert_matches_float64(points, centers):
    """Compare labels, second labels, sums and cost with a float64 oracle."""
    distances = oracles.compute_squared_distances(points, centers)
    order = distances.argsort(axis=1, kind="stable")
    result = make_index(centers, points.dtype).search(points, n_centers=2)
    np.testing.assert_array_equal(result.labels, order[:, 0])
    np.testing.assert_array_equal(make_index(centers, points.dtype).search(points).labels, order[:, 0])
    small_k_index = build_index(SmallKIndex.build, centers, points.dtype)
    np.testing.assert_array_equal(small_k_index.search(points).labels, order[:, 0])
    if ISA.int8_dot_instruction:
        assert_int8_matches_float64(points, centers, distances)
    if len(centers) > 1:
        np.testing.assert_array_equal(result.second_labels, order[:, 1])
    accumulator = SumAccumulator(centers)
    accumulator.add(points, result.labels, None)
    totals = accumulator.get_totals()
    members = result.labels == np.arange(len(centers))[:, None]
    np.testing.assert_allclose(totals.cost, distances.min(axis=1).sum(), rtol=1e-12)
    np.testing.assert_array_equal(totals.total_weights, members.sum(axis=1))
    np.testing.assert_allclose(totals.sums, members @ points.astype(np.float64), rtol=1e-10, atol=1e-9)


def assert_int8_matches_float64(points, centers, distances):
    """The int8 search gives exact labels, with or without falling back to the dense index."""
    for max_reranks in (np.inf, 0.1):
        index = build_index(Int8Index.build, centers, points.dtype, max_reranks=max_reranks)
        result = index.search(points)
        np.testing.assert_array_equal(result.labels, distances.argmin(axis=1))
        if isinstance(index, Int8Index) and max_reranks == np.inf:
            assert not (
                result.approximate_distances < 0.999 * distances.min(axis=1) - 1e-5 * distances.max(axis=1)
            ).any()


def make_random_case(dtype, n_rows, n_features, n_centers, seed):
    rng = np.random.default_rng(seed)
    low = 0 if dtype == "uint8" else -128
    points = rng.uniform(low, low + 256, (n_rows, n_features)).astype(dtype)
    centers = rng.uniform(low, low + 255, (n_centers, n_features))
    centers[n_centers // 2 :] = centers[: n_centers - n_centers // 2] + rng.normal(
        0, 1e-4, (n_centers - n_centers // 2, n_features)
    )  # near ties need reranking
    return points, centers


@pytest.mark.parametrize("dtype", oracles.DTYPES)
@given(n_rows=st.integers(1, 150), n_features=st.integers(1, 70), n_centers=st.integers(1, 23), seed=st.integers(0, 99))
def test_assign_matches_float64_for_any_shape(dtype, n_rows, n_features, n_centers, seed):
    assert_matches_float64(*make_random_case(dtype, n_rows, n_features, n_centers, seed))


@pytest.mark.parametrize("dtype", oracles.DTYPES)
def test_exact_ties_select_the_lowest_center_index(dtype):
    rng = np.random.default_rng(0)
    assert_matches_float64(rng.integers(0, 4, (2000, 3)).astype(dtype), rng.integers(0, 4, (12, 3)).astype(float))


@pytest.mark.parametrize(
    ("dtype", "offset", "scale"),
    [("f4", 1e6, 1), ("f8", 1e12, 1), ("f4", 0, 1e-30), ("f4", 0, 1e30), ("f8", 0, 1e100), ("f2", 0, 1e-6)],
)
def test_assign_matches_float64_at_extreme_offsets_and_scales(dtype, offset, scale):
    rng = np.random.default_rng(0)
    assert_matches_float64(
        (offset + scale * rng.normal(size=(500, 9))).astype(dtype), offset + scale * rng.normal(size=(7, 9))
    )


@pytest.mark.parametrize("dtype", oracles.DTYPES)
@pytest.mark.parametrize("outlier", [1e4, 1e12, 1e30])
def test_assign_with_distant_center(dtype, outlier):
    points, centers = make_random_case(dtype, 300, 20, 6, 0)
    centers[2] = outlier
    assert_matches_float64(points, centers)


@pytest.mark.parametrize(("dtype", "ends"), [("uint8", (0, 255)), ("int8", (-128, 127))])
def test_assign_with_65536_features_does_not_overflow(dtype, ends):
    points = np.array(ends, dtype).repeat(150)[:, None].repeat(65_536, axis=1)
    assert_matches_float64(points, np.array([ends[0], ends[0] + 0.5, ends[1]])[:, None].repeat(65_536, axis=1))


@pytest.mark.parametrize("dtype", oracles.DTYPES)
@pytest.mark.parametrize(("n_features", "n_centers"), [(33, 32), (100, 33), (200, 97)])
def test_int8_search_with_rows_between_many_centers(dtype, n_features, n_centers):
    rng = np.random.default_rng(n_features)
    centers = rng.uniform(0, 120, (n_centers, n_features)) * (
        rng.random((n_centers, n_features)) < rng.random((n_centers, 1))
    )  # some sparse, some dense
    points = centers[rng.integers(n_centers, size=(300, 2))].mean(axis=1) + rng.uniform(0, 1, (300, n_features))
    points[::9] = rng.choice([0, 127], (34, n_features))
    assert_matches_float64(points.astype(dtype), centers)


@pytest.mark.parametrize("scale", [1e-42, 1e-20, 1e10, 1e19, 1e37])
def test_int8_search_with_outlier_rows(scale):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(200, 40))
    centers = rng.normal(size=(9, 40))
    points[::3] *= scale
    assert_matches_float64(points.astype("f4"), centers)


@pytest.mark.skipif(not ISA.int8_dot_instruction, reason="this CPU has no 8-bit products")
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_int8_search_falls_back_only_for_duplicate_centers(dtype):
    def count_int8_rows(points, centers):
        index = make_index(centers, points.dtype, 10**9).packed
        assert isinstance(index, Int8Index)
        fallback_rows = []
        index.dense.assign_from = lambda first_row, *_: fallback_rows.append(first_row)
        index.search(points)
        return fallback_rows[0]

    rng = np.random.default_rng(0)
    centers = rng.uniform(100, 140, (20, 128))
    points = rng.normal(centers[rng.integers(20, size=1000)], 25).clip(0, 255).astype(dtype)
    assert count_int8_rows(points, centers) == 1000
    assert count_int8_rows(points, np.repeat(centers[:2], 10, axis=0)) < 100


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_small_k_index_computes_distances_and_detects_nonfinite_rows(dtype):
    points, centers = make_random_case(dtype, 100, 77, 3, 0)
    index = make_index(centers, points.dtype, 100)
    expected = oracles.compute_squared_distances(points, centers).min(axis=1)
    assert isinstance(index.packed, SmallKIndex)
    points[40, -1] = np.nan
    points[70, 0] = np.inf
    approximate_distances = index.search(points).approximate_distances
    is_finite = np.isfinite(points).all(axis=1)
    np.testing.assert_allclose(approximate_distances[is_finite], expected[is_finite], rtol=1e-4)
    assert not (index.detects_nonfinite and np.isfinite(approximate_distances[~is_finite]).any())


def assert_pruned_matches_float64(points, centers, width):
    """Pruning along any directions gives the general path's labels."""
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(
        np.cov(points.T.astype(float) / np.abs(centers).max()) @ rng.normal(size=(points.shape[1], width - 1))
    )[0].T
    pruned = build_index(PrunedIndex.build, centers, points.dtype, basis=basis.copy())
    expected = oracles.compute_squared_distances(points, centers).argmin(axis=1).astype(np.int32)
    np.testing.assert_array_equal(pruned.search(points).labels, expected)


def make_low_rank_case(dtype, n_rows, n_features, n_centers, seed):
    """Return rows near a subspace of 5 dimensions, where projected bounds are tight, and nearly tied centers."""
    rng = np.random.default_rng(seed)
    rows = (rng.normal(0, 12, (n_rows + n_centers, 5)) @ rng.normal(size=(5, n_features))).clip(-127, 126) + 128 * (
        dtype == "uint8"
    )
    centers = rows[n_rows:]
    centers[n_centers // 2 :] = centers[: n_centers - n_centers // 2] + rng.normal(
        0, 1e-5, (n_centers - n_centers // 2, n_features)
    ) * (seed % 2)
    return rows[:n_rows].astype(dtype), centers


@pytest.mark.parametrize("dtype", oracles.DTYPES)
@given(
    n_rows=st.integers(2, 150),
    n_features=st.integers(16, 70),
    n_centers=st.integers(1, 90),
    width=st.sampled_from([8, 16]),
    seed=st.integers(0, 99),
)
def test_pruning_changes_no_label(dtype, n_rows, n_features, n_centers, width, seed):
    assert_pruned_matches_float64(*make_low_rank_case(dtype, n_rows, n_features, n_centers, seed), width)


@pytest.mark.parametrize(
    ("offset", "scale", "outlier"), [(1e6, 1, 0), (0, 1e-11, 0), (0, 1e9, 0), (0, 1, 1e5), (0, 1, 1e30)]
)
def test_pruning_with_large_offsets_and_outlier_rows(offset, scale, outlier):
    points, centers = make_low_rank_case("float64", 400, 32, 120, 1)
    points[::7] += outlier
    assert_pruned_matches_float64((offset + scale * points).astype("f4"), offset + scale * centers, 8)


@pytest.mark.parametrize("dtype", oracles.DTYPES)
@given(
    n_features=st.integers(1, 4), n_centers=st.integers(1, 200), n_halvings=st.integers(0, 12), seed=st.integers(0, 99)
)
def test_grid_index_changes_no_label(dtype, n_features, n_centers, n_halvings, seed):
    """Integers give ties, and rows on the edges of cells. Some rows and centers lie outside the box."""
    rng = np.random.default_rng(seed)
    offset = 1e12 * (dtype == "float64" and seed % 3 == 0)
    points = offset + rng.uniform(0, 66, (400, n_features)).round(seed % 2 * 6)
    centers = offset + rng.uniform(0, 66, (n_centers, n_features)).round(seed % 2 * 6)
    points = points.astype(dtype)
    box = offset + np.array([[1] * n_features, [65] * n_features])
    result = build_index(GridIndex, centers, points.dtype, box=box, n_halvings=n_halvings).search(points)
    np.testing.assert_array_equal(result.labels, oracles.compute_squared_distances(points, centers).argmin(axis=1))


def test_grid_is_selected_for_few_features_and_has_short_lists():
    points, centers = make_random_case("float32", 500, 3, 1000, 1)
    grid = make_index(centers, points.dtype, 10**7, lambda: points).packed.grid
    assert np.diff(grid.offsets).mean() < 8


def test_grid_size_is_bounded_with_duplicate_centers():
    points, centers = make_random_case("float32", 500, 2, 5000, 1)
    centers[10:] = centers[0]
    index = make_index(centers, points.dtype, 10**9, lambda: points)
    assert len(index.packed.grid.candidates) <= 2**22
    np.testing.assert_array_equal(
        index.search(points).labels, oracles.compute_squared_distances(points, centers).argmin(1)
    )


def test_pruning_is_selected_only_for_low_rank_data():
    points, centers = make_low_rank_case("uint8", 500, 128, 1000, 1)
    assert make_index(centers, points.dtype, 2**20, lambda: points).packed.projection.width <= 16
    points, centers = make_random_case("uint8", 500, 128, 1000, 1)
    assert not isinstance(make_index(centers, points.dtype, 2**20, lambda: points).packed, PrunedIndex)


def test_approximate_distances_are_within_a_thousandth():
    points, _, _ = oracles.make_blobs(1000, 128, 20, "uint8")
    centers = points[:20] + 0.3
    index = make_index(centers, points.dtype)
    expected = oracles.compute_squared_distances(points, centers).min(axis=1)
    assert np.abs(index.search(points).approximate_distances - expected).max() < 1e-3 * expected.mean()


MASKED_CPU_SCRIPT = """
import test_assign_kernel as t
for dtype in "uint8", "float16", "float64":
    for n_rows, n_features, n_centers in (1, 1, 1), (150, 37, 11), (70, 128, 20):
        t.assert_matches_float64(*t.make_random_case(dtype, n_rows, n_features, n_centers, 0))
for dtype in "uint8", "float32":
    t.assert_pruned_matches_float64(*t.make_low_rank_case(dtype, 150, 37, 61, 1), 8)
import test_manhattan
test_manhattan.test_manhattan_search_matches_float64_for_any_shape_with_ties(t.np.int8)
print(t.ISA.name)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="masks x86 features")
@pytest.mark.parametrize(
    ("cpu", "features", "name"),
    [("x86-64", "+sse2", "sse2"), ("core2", "+sse2,+ssse3", "sse2"), ("haswell", "+avx2,+fma,+f16c", "avx2")],
)
@pytest.mark.slow
def test_masked_cpu_features_select_a_narrower_instruction_set(cpu, features, name):
    if ISA.name == name or ISA.name == "sse2":
        pytest.skip("the other tests run this path, or the CPU lacks it")
    cpu_environment = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-c", MASKED_CPU_SCRIPT], env=os.environ | cpu_environment, capture_output=True, text=True
    )
    assert result.stdout.strip() == name, result.stderr


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "dtype", "instructions"),
    [
        ("x86_64-linux-gnu", "znver4", "+avx512bw,+avx512vnni", "uint8", "vpdpwssd\t%zmm vpdpbusd\t%zmm"),
        ("x86_64-linux-gnu", "alderlake", "+avx2,+avxvnni", "uint8", "vpdpwssd\t%ymm vpdpbusd\t%ymm"),
        ("x86_64-linux-gnu", "skylake-avx512", "+avx512bw", "int8", "vpmaddwd\t%zmm vpmaddubsw\t%zmm"),
        ("x86_64-linux-gnu", "skylake-avx512", "+avx512bw", "float16", "vfmadd231ps\t%zmm vpackuswb\t%zmm"),
        ("aarch64-linux-gnu", "neoverse-n1", "+neon,+dotprod", "uint8", "sdot\t"),
        ("aarch64-linux-gnu", "neoverse-n1", "+neon,+dotprod", "float32", "sdot\t fmla\t"),
        ("aarch64-linux-gnu", "cortex-a72", "+neon", "uint8", "fmla\t"),
        ("aarch64-linux-gnu", "cortex-a72", "+neon", "float64", "fmla\t"),
    ],
)
def test_paths_for_other_cpus_compile_to_their_vector_instructions(triple, cpu, features, dtype, instructions):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module = ir.Module()
    int64 = ir.IntType(64)
    isa = select_instruction_set(triple, features)
    stages = {
        TileEmitter: "pack compute_bounds filter_candidates",
        RerankEmitter: "subtract_origin compute_distance",
        SmallKEmitter: "compute_distances",
    }
    for emitter, names in (
        stages | ({Int8Emitter: "quantize compute_bounds_with_prefetch"} if isa.int8_dot_instruction else {})
    ).items():
        for name in names.split():
            stage = getattr(emitter, name)
            function = ir.Function(module, ir.FunctionType(int64, [int64] * (stage.__code__.co_argcount - 1)), name)
            builder = ir.IRBuilder(function.append_basic_block())
            builder.ret(stage(emitter(builder, isa, np.dtype(dtype)), *function.args) or int64(0))
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, features, opt=2)
    assembly = machine.emit_assembly(binding.parse_assembly(str(module)))
    assert all(instruction in assembly for instruction in instructions.split(" "))

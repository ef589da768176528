"""Manhattan assignment against a float64 arg-min."""

import numpy as np
import pytest
from llvmlite import binding, ir

from lakm_scale.kernels.assignment.tiles.manhattan import ManhattanEmitter
from lakm_scale.kernels.distances.metrics import MANHATTAN, narrow_centers
from lakm_scale.kernels.jit.instruction_set import select_instruction_set

DTYPES = [np.uint8, np.int8, np.float16, np.float32, np.float64]


def assert_matches_float64(points, centers):
    distances = np.abs(points[:, None].astype(np.float64) - centers).sum(axis=2)
    result = MANHATTAN.make_index(centers, points.dtype).search(points, min(len(centers), 2))
    order = np.argsort(distances, axis=1, kind="stable")
    np.testing.assert_array_equal(result.labels, order[:, 0])
    if len(centers) > 1:
        np.testing.assert_array_equal(result.second_labels, order[:, 1])
    for center_variant in (centers, narrow_centers(centers, points.dtype)):
        np.testing.assert_allclose(
            MANHATTAN.compute_costs(points, center_variant, result.labels), distances.min(axis=1), rtol=1e-13
        )
    np.testing.assert_allclose(MANHATTAN.compute_pairwise_costs(points, centers), distances, rtol=1e-13)


@pytest.mark.parametrize("dtype", DTYPES)
def test_manhattan_search_matches_float64_for_any_shape_with_ties(dtype):
    """Values are multiples of 1/8, so the oracle's sums are exact and its ties are real."""
    rng = np.random.default_rng(0)
    low = 0 if dtype == np.uint8 else -128
    for n_rows, n_features, n_centers in [
        (1, 1, 1),
        (5, 3, 2),
        (33, 7, 5),
        (200, 8, 20),
        (131, 17, 7),
        (300, 128, 21),
        (70, 301, 40),
    ]:
        for value_range in (3, 256):
            points = rng.integers(low, low + value_range, (n_rows, n_features)).astype(dtype)
            integer_centers = rng.integers(low, low + value_range, (n_centers, n_features)).astype(np.float64)
            assert_matches_float64(points, integer_centers)
            assert_matches_float64(points, integer_centers + rng.integers(-4, 5, (n_centers, n_features)) / 8)
            assert_matches_float64(points, integer_centers * rng.choice([1, -3, 1000], (n_centers, 1)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("offset", "scale"), [(1e6, 1), (0, 1e-30), (0, 1e12), (0, 5e37)])
def test_manhattan_search_resolves_near_ties_at_any_scale(dtype, offset, scale):
    rng = np.random.default_rng(1)
    points = (offset + scale * rng.uniform(-1, 1, (500, 19))).astype(dtype)
    centers = offset + scale * rng.uniform(-1, 1, (4, 19))
    assert_matches_float64(points, np.concatenate([centers, centers + scale * 1e-8 * rng.normal(size=centers.shape)]))


def test_manhattan_search_is_exact_beyond_the_float32_range():
    rng = np.random.default_rng(2)
    centers = rng.normal(size=(6, 5)) * np.array([1, 1, 1, 1e100, 1e100, 1e200])[:, None]
    assert_matches_float64(np.repeat(centers, 20, axis=0) * rng.uniform(0.9, 1.1, (120, 5)), centers)


def test_manhattan_search_is_exact_for_8_bit_rows_of_max_width():
    points = np.full((2, 65_536), 255, np.uint8)
    centers = np.zeros((2, 65_536))
    centers[1, -1] = 1
    result = MANHATTAN.make_index(centers, points.dtype).search(points)
    assert result.labels.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "dtype", "instructions"),
    [
        ("x86_64-linux-gnu", "x86-64", "+sse2", "uint8", ["psadbw"]),
        ("x86_64-linux-gnu", "znver4", "+avx512bw", "uint8", ["vpsadbw\t%zmm"]),
        ("x86_64-linux-gnu", "znver4", "+avx512bw", "float32", ["vsubps\t%zmm"]),
        ("aarch64-linux-gnu", "neoverse-n1", "+neon,+dotprod", "uint8", ["uabd\t", "udot\t"]),
        ("aarch64-linux-gnu", "cortex-a72", "+neon", "int8", ["uabd\t", "uadalp\t"]),
        ("aarch64-linux-gnu", "cortex-a72", "+neon", "float16", ["fabd\t"]),
    ],
)
def test_paths_for_other_cpus_compile_to_their_vector_instructions(triple, cpu, features, dtype, instructions):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 7), "score")
    builder = ir.IRBuilder(function.append_basic_block())
    ManhattanEmitter(builder, select_instruction_set(triple, features), np.dtype(dtype)).compute_bounds(*function.args)
    builder.ret_void()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, features, opt=2)
    assembly = machine.emit_assembly(binding.parse_assembly(str(module)))
    assert all(instruction in assembly for instruction in instructions)

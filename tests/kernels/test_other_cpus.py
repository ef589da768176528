"""Run the code paths of other CPUs on this one, by emulating their intrinsics with portable instructions."""

import os
import platform
import re
import subprocess
import sys

import pytest
from llvmlite import ir

SSE_EQUIVALENTS = {  # these operate on each 128-bit lane independently
    "avx512.pmaddw.d.512": "sse2.pmadd.wd",
    "avx512.pmaddubs.w.512": "ssse3.pmadd.ub.sw.128",
    "avx512.packssdw.512": "sse2.packssdw.128",
    "avx512.packuswb.512": "sse2.packuswb.128",
    "avx512.psad.bw.512": "sse2.psad.bw",
}
DOT_PRODUCTS = {  # the bits of each factor's elements, and how each factor is extended
    "vpdpbusd": (8, "zext", "sext"),
    "vpdpwssd": (16, "sext", "sext"),
    "sdot": (8, "sext", "sext"),
    "udot": (8, "zext", "zext"),
}


def emulate_intrinsics(call):
    def emit(self, name, result, arguments):
        if narrow := SSE_EQUIVALENTS.get(name.removeprefix("llvm.x86.")):
            lane_type = ir.VectorType(result.element, result.count // 4)
            size = arguments[0].type.count // 4
            lane_operands = [
                [self._shuffle(operand, operand, range(i * size, (i + 1) * size)) for operand in arguments]
                for i in range(4)
            ]
            return self._concatenate(
                [call(self, f"llvm.x86.{narrow}", lane_type, operand) for operand in lane_operands]
            )
        if not (match := re.search("|".join(DOT_PRODUCTS), name)):
            return call(self, name, result, arguments)
        bits, *extensions = DOT_PRODUCTS[match[0]]
        total, *factors = arguments
        count = 32 // bits * result.count
        narrow = ir.VectorType(ir.IntType(bits), count)
        wide = ir.VectorType(result.element, count)
        operands = zip(extensions, factors, strict=True)
        products = self.builder.mul(
            *(
                getattr(self.builder, extension)(self.builder.bitcast(factor, narrow), wide)
                for extension, factor in operands
            )
        )
        for i in range(32 // bits):
            total = self.builder.add(total, self._shuffle(products, products, range(i, count, 32 // bits)))
        return total

    return emit


def run_with_instruction_set(triple, features):
    from lakm_scale.kernels.jit import instruction_set

    instruction_set.ISA = instruction_set.select_instruction_set(triple, features)._replace(
        has_float16=instruction_set.ISA.has_float16
    )
    from lakm_scale.kernels.jit.vector_ir import VectorEmitter

    VectorEmitter._call_intrinsic = emulate_intrinsics(VectorEmitter._call_intrinsic)
    import test_assign_kernel
    import test_candidate_search
    import test_manhattan

    for dtype in "int8", "float16":
        for n_rows, n_features, n_centers in (1, 1, 1), (150, 37, 11), (70, 300, 45):
            test_assign_kernel.assert_matches_float64(
                *test_assign_kernel.make_random_case(dtype, n_rows, n_features, n_centers, 0)
            )
        test_candidate_search.assert_groups_match_oracle(*test_candidate_search.make_case(dtype, 90, 150, 70), 3)
    test_assign_kernel.assert_pruned_matches_float64(*test_assign_kernel.make_low_rank_case("int8", 150, 37, 61, 1), 8)
    if instruction_set.ISA.int8_dot_instruction:
        test_assign_kernel.test_int8_search_falls_back_only_for_duplicate_centers("uint8")
    test_manhattan.test_manhattan_search_matches_float64_for_any_shape_with_ties(test_assign_kernel.np.int8)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
@pytest.mark.parametrize(
    ("triple", "features"),
    [("x86_64", "+avx512bw"), ("x86_64", "+avx512bw,+avx512vnni"), ("aarch64", "+dotprod"), ("riscv64", "")],
)
def test_emulated_instruction_sets_give_exact_labels(triple, features, tmp_path):
    env = os.environ | {"LAKM_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__, triple, features], env=env, check=True)


if __name__ == "__main__":
    run_with_instruction_set(*sys.argv[1:])

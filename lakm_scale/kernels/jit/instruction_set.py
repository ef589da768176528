"""Which vector instructions the kernels use in this process. Nothing derived from `ISA` may be sent to a worker."""

from typing import Literal, NamedTuple

import numba
from llvmlite import binding

CACHE_LINE_BYTES = 64


class InstructionSet(NamedTuple):
    """The properties of an instruction set that determine the kernels' code and memory layout."""

    name: str
    lanes: int  # 32-bit values in a vector register
    vectors_per_tile: int  # registers of rows in one tile
    centers_per_block: int  # centers scored together; their sums for one tile must all fit in registers
    is_x86: bool  # x86 has a dot product of int16 pairs
    int8_dot_instruction: Literal["pmaddubsw", "vpdpbusd", "sdot"] | None  # the dot product of four bytes in a lane
    has_float16: bool  # float16 converts in hardware

    @property
    def tile_rows(self) -> int:
        return self.lanes * self.vectors_per_tile


def select_instruction_set(triple: str, features: str) -> InstructionSet:
    """Choose from an LLVM target triple and feature list such as "+avx2,-avx512f"."""
    enabled = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if triple.startswith("x86_64"):
        if "avx512bw" in enabled:
            return InstructionSet(
                "avx512",
                lanes=16,
                vectors_per_tile=4,
                centers_per_block=5,
                is_x86=True,
                int8_dot_instruction="vpdpbusd" if "avx512vnni" in enabled else "pmaddubsw",
                has_float16=True,
            )
        if "avx2" in enabled:
            return InstructionSet(
                "avx2",
                lanes=8,
                vectors_per_tile=4,
                centers_per_block=2,
                is_x86=True,
                int8_dot_instruction="vpdpbusd" if "avxvnni" in enabled else "pmaddubsw",
                has_float16="f16c" in enabled,
            )
        return InstructionSet(
            "sse2",
            lanes=4,
            vectors_per_tile=4,
            centers_per_block=2,
            is_x86=True,
            int8_dot_instruction="pmaddubsw" if "ssse3" in enabled else None,
            has_float16="f16c" in enabled,
        )
    if triple.startswith(("aarch64", "arm64")):
        return InstructionSet(
            "neon",
            lanes=4,
            vectors_per_tile=4,
            centers_per_block=5,
            is_x86=False,
            int8_dot_instruction="sdot" if "dotprod" in enabled else None,
            has_float16=True,
        )
    return InstructionSet(
        "portable",
        lanes=4,
        vectors_per_tile=4,
        centers_per_block=2,
        is_x86=False,
        int8_dot_instruction=None,
        has_float16=False,
    )


def _get_target_features() -> str:
    """The features that numba compiles for: the host's, unless NUMBA_CPU_FEATURES or NUMBA_ENABLE_AVX masks them."""
    if numba.config.CPU_FEATURES is not None:
        return str(numba.config.CPU_FEATURES)
    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot detect them on this platform
        return ""
    enabled = [name for name, is_enabled in features.items() if is_enabled]
    return ",".join(f"+{name}" for name in enabled if numba.config.ENABLE_AVX or not name.startswith("avx"))


ISA = select_instruction_set(binding.get_process_triple(), _get_target_features())

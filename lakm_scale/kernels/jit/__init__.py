"""The numba compilation policy, CPU detection and LLVM IR helpers."""

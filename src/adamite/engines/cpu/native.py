"""Describes the CPU that kernels are compiled for.

It is this machine's, unless the variables that Numba reads for the purpose name a plainer one.
"""

import functools
import os

from llvmlite import binding

TRIPLE: str = binding.get_process_triple()
# This asks about the process. `platform.machine()` says Arm where Windows emulates x86 on one.
X86 = TRIPLE.startswith("x86_64")
_MXCSR_DEFAULT = 0x1F80  # round to nearest, no traps
_MXCSR_FLUSH = 0x8040  # denormal inputs and results count as zero


def fpu_mode(flush: bool) -> int:
    """Return the MXCSR for a step, which with `flush` takes denormals for zero."""
    return _MXCSR_DEFAULT | (_MXCSR_FLUSH if flush else 0)


@functools.cache
def cpu_name() -> str:
    return os.environ.get("NUMBA_CPU_NAME") or str(binding.get_host_cpu_name())


@functools.cache
def cpu_features() -> str:
    """List the features as LLVM does, such as "+avx2,-avx512f"."""
    if (given := os.environ.get("NUMBA_CPU_FEATURES")) is not None:
        return given
    # LLVM also says "generic" of a CPU that it does not know, whose features it still can read.
    if os.environ.get("NUMBA_CPU_NAME") == "generic":
        return ""
    try:
        features = str(binding.get_host_cpu_features().flatten())
    except RuntimeError:  # on some systems LLVM knows only the CPU's name, which implies them
        return ""
    without_avx = os.environ.get("NUMBA_ENABLE_AVX") == "0"
    return features.replace("+avx", "-avx") if without_avx else features


def has_feature(name: str) -> bool:
    return f"+{name}" in cpu_features().split(",")


def has_float16() -> bool:
    """Tell whether the CPU converts float16. No routine is linked to do it otherwise."""
    return not X86 or (has_feature("f16c") and "-avx" not in cpu_features().split(","))

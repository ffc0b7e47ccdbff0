"""What this processor can do, by LLVM's names, and where a system reports each feature.

On x86-64 LLVM asks the processor itself. On AArch64 only the kernel may ask, and LLVM passes on
little of its answer; NumPy lacks i8mm, and the other libraries parse /proc/cpuinfo, which need not
describe the processor that a process runs on. So the C library is asked, as compiled models do.
"""

from __future__ import annotations

import ctypes
import platform
import sys
from typing import NamedTuple

_AT_HWCAP, _AT_HWCAP2 = 16, 26


class ArmFeature(NamedTuple):
    entry: int  # of the auxiliary vector, on Linux and Android
    bit: int
    sysctl: str  # on macOS


ARM_FEATURES = {
    "neon": ArmFeature(_AT_HWCAP, 1, "hw.optional.neon"),
    "lse": ArmFeature(_AT_HWCAP, 8, "hw.optional.arm.FEAT_LSE"),
    "fullfp16": ArmFeature(_AT_HWCAP, 10, "hw.optional.arm.FEAT_FP16"),
    "rdm": ArmFeature(_AT_HWCAP, 12, "hw.optional.arm.FEAT_RDM"),
    "dotprod": ArmFeature(_AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd"),
    "i8mm": ArmFeature(_AT_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM"),
    "bf16": ArmFeature(_AT_HWCAP2, 14, "hw.optional.arm.FEAT_BF16"),
}


class CpuidBit(NamedTuple):
    leaf: int
    subleaf: int
    register: int  # 0 to 3 for EAX to EDX
    bit: int


X86_FEATURES = {
    name: CpuidBit(*register, bit)
    for register, bits in {
        (1, 0, 2): {
            "sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "movbe": 22,
            "popcnt": 23, "osxsave": 27, "avx": 28, "f16c": 29,
        },
        (7, 0, 1): {
            "bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28,
            "avx512bw": 30, "avx512vl": 31,
        },
        (7, 0, 2): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11},
        (7, 1, 0): {"avxvnni": 4, "avx512bf16": 5},
        (0x80000001, 0, 2): {"sahf": 0, "lzcnt": 5},
    }.items()
    for name, bit in bits.items()
}  # fmt: skip

_X86_64_V3 = (
    "sse3", "ssse3", "sse4.1", "sse4.2", "cx16", "popcnt", "sahf", "osxsave", "avx", "avx2", "bmi",
    "bmi2", "f16c", "fma", "lzcnt", "movbe",
)  # fmt: skip
# What LLVM may use, without being told, in code for a target's `cpu`.
IMPLIED_FEATURES = {
    "generic": (),
    "x86-64-v3": _X86_64_V3,
    "x86-64-v4": (*_X86_64_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
}


def architecture() -> str:
    return {"arm64": "aarch64"}.get(platform.machine(), platform.machine())


def features() -> set[str]:
    if architecture() == "aarch64":
        return {name for name, feature in ARM_FEATURES.items() if _is_reported(feature)}
    from llvmlite import binding

    try:
        return {name for name, is_present in binding.get_host_cpu_features().items() if is_present}
    except RuntimeError:  # an architecture of which LLVM knows nothing
        return set()


def _is_reported(feature: ArmFeature) -> bool:
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        value, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
        name, no_size = feature.sysctl.encode(), ctypes.c_size_t(0)
        libc.sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), None, no_size)
        return bool(value.value)  # an unknown name leaves it at zero
    libc.getauxval.restype = ctypes.c_ulong
    return bool(libc.getauxval(ctypes.c_ulong(feature.entry)) >> feature.bit & 1)

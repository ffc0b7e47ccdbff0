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

"""The instruction sets that kernels are generated for."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from litelower_lowering.backends.jit import processor


class Shuffle(NamedTuple):
    """An instruction that picks bytes from a table of 16."""

    name: str
    bytes: int
    span: int  # it gives zero for indices from 16 times this on


_SHUFFLES = {
    "x86_64": Shuffle("llvm.x86.avx2.pshuf.b", 32, 8),
    "aarch64": Shuffle("llvm.aarch64.neon.tbl1.v16i8", 16, 1),
}


@dataclass(frozen=True)
class Costs:
    """Cycles of one core, from which kernels rank their choices. Only their ratios matter.

    The first two are Zen 3's documented figures. The others were fitted by timing the corpus with
    `benchmarks/suite.py` on that core, with AVX2. A row that has not been fitted uses these.
    """

    products_per_cycle: float = 2  # vector multiply-adds
    product_latency: float = 4.5  # with half a cycle for the loop
    load_cycles: float = 0.55  # for a vector from the level 1 cache
    weight_cycles: float = 1.3  # for a vector from the level 2 cache, where weights are
    unpack_cycles: float = 0.4  # for a vector of weights below a byte
    decode_cycles: float = 1 / 16  # what each load takes from the other instructions
    far_bytes_per_cycle: float = 12  # from beyond the level 2 cache
    tile_cycles: float = 8  # to begin and end a register tile
    store_cycles: float = 0.6  # to finish a vector of sums
    fold_cycles: float = 1  # to add up its lanes as well
    address_cycles: float = 3  # to find a row of a scattered tile
    into_tiles_cycles: float = 1.2  # for a vector at one point of a Winograd tile
    from_tiles_cycles: float = 2
    direct_convolution_share: float = 0.9  # of its estimate, as its longer sums run better
    # How much quicker than vpmaddwd a step of vpmaddubsw is, with one quad and with two.
    byte_step_gains: tuple[float, float] = (1.19, 1.42)
    sparse_products: float = 2  # of a dense layer that one of a sparse layer costs as much as
    transposed_products: float = 12  # and that transposing a vector does
    hand_off_cycles: float = 375  # for each thread that shares a kernel, fitted on Zen 4


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    cpu: str
    features: tuple[str, ...]  # what the processor must have, by LLVM's names
    lanes: int  # 32-bit lanes in a vector register
    registers: int
    # Instructions that add products to 32-bit lanes, by the type of their activations. Where the
    # name is empty, LLVM finds instructions for the arithmetic written out.
    dots: tuple[tuple[str, str], ...]
    # Whether the project's benchmarks have shown it ahead of XNNPACK on real hardware.
    measured: bool = False
    cache_bytes: int = 2**19  # of one core's own level 2 cache
    costs: Costs = Costs()
    # Cores for which it is the best row, by LLVM's names. `compile --cpu` takes these too.
    cores: tuple[str, ...] = ()

    def dot(self, activations: str) -> str | None:
        return dict(self.dots).get(activations)

    @property
    def shuffle(self) -> Shuffle:
        return _SHUFFLES[self.architecture]

    @property
    def has_separate_add(self) -> bool:
        return "pmadd" in self.dots[0][1]

    @property
    def has_wide_bytes(self) -> bool:
        """Whether it packs and shuffles 64 bytes at once."""
        return "avx512bw" in self.features and self.lanes == 16

    @property
    def optional_features(self) -> tuple[str, ...]:
        """Those that it uses where this processor has them. They change no result."""
        return ("avx512vbmi",) if "avx512bw" in self.features else ()

    @property
    def by_lane(self) -> bool:
        """Whether a multiplication can take one lane of a register for all of its own."""
        return self.architecture == "aarch64"

    def pairs_rows(self, activations: str) -> bool:
        """Whether one instruction multiplies two rows by two channels."""
        return "i8mm" in self.features and activations == "int8"

    def has_short_sums(self, activations: str) -> bool:
        """Whether products of these go into 16 bits, which only small weights cannot overflow."""
        if self.architecture == "aarch64":
            return activations == "int8" and not self.dot(activations)
        return self.has_separate_add and activations == "uint8"

    @property
    def byte_activations(self) -> str:
        """How 8-bit activations are stored between kernels.

        Without a byte dot product they are widened, as the 16-bit sums of vpmaddubsw saturate.
        """
        return self.dots[0][0]


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
_AVX512_DOTS = (
    ("uint8", "llvm.x86.avx512.vpdpbusd.512"),
    ("int16", "llvm.x86.avx512.vpdpwssd.512"),
)

_NEON_DOTS = (("int8", "llvm.aarch64.neon.sdot.v4i32.v16i8"), ("int16", ""))
# The rates of LLVM's models of these cores, which `benchmarks/estimates.py` reads. None was timed.
_CORTEX_A76 = Costs(load_cycles=0.5, weight_cycles=1, unpack_cycles=0.75, decode_cycles=1 / 8)
_CORTEX_A72 = Costs(1, 7, load_cycles=1, weight_cycles=2, unpack_cycles=0.75, decode_cycles=1 / 4)

# The best comes first.
TARGETS = (
    Target(
        "avx512-bf16", "x86_64", "x86-64-v4", (*_AVX512, "avx512bf16"), 16, 32,
        (*_AVX512_DOTS, ("bfloat16", "llvm.x86.avx512bf16.dpbf16ps.512")), measured=True,
        cores=("znver4", "znver5", "cooperlake", "sapphirerapids", "graniterapids"),
    ),
    Target(
        "avx512-vnni", "x86_64", "x86-64-v4", _AVX512, 16, 32, _AVX512_DOTS, measured=True,
        cores=("cascadelake", "icelake-client", "icelake-server", "tigerlake"),
    ),
    Target(
        "avx2-vnni", "x86_64", "x86-64-v3", (*_AVX2, "avxvnni"), 8, 16,
        (("uint8", "llvm.x86.avx512.vpdpbusd.256"), ("int16", "llvm.x86.avx512.vpdpwssd.256")),
        cores=("alderlake", "raptorlake", "meteorlake", "arrowlake"),
    ),
    Target(
        "avx2", "x86_64", "x86-64-v3", _AVX2, 8, 16, (("int16", "llvm.x86.avx2.pmadd.wd"),),
        measured=True,
        cores=(
            "x86-64-v3", "haswell", "broadwell", "skylake", "skylake-avx512", "x86-64-v4", "znver1",
            "znver2", "znver3",
        ),
    ),
    Target(
        "neon-i8mm", "aarch64", "generic", ("neon", "dotprod", "i8mm"), 4, 32, _NEON_DOTS,
        costs=_CORTEX_A76,
        cores=(
            "cortex-a510", "cortex-a520", "cortex-a710", "cortex-a715", "cortex-a720", "cortex-x2",
            "cortex-x3", "cortex-x4", "neoverse-v1", "neoverse-n2", "neoverse-v2", "apple-m2",
            "apple-m3", "apple-m4",
        ),
    ),
    Target(
        "neon-dot", "aarch64", "generic", ("neon", "dotprod"), 4, 32, _NEON_DOTS,
        costs=_CORTEX_A76,
        cores=(
            "cortex-a55", "cortex-a75", "cortex-a76", "cortex-a77", "cortex-a78", "cortex-a78ae",
            "cortex-a78c", "cortex-x1", "neoverse-n1", "apple-m1",
        ),
    ),
    Target(
        "neon", "aarch64", "generic", ("neon",), 4, 32, (("int8", ""), ("int16", "")),
        costs=_CORTEX_A72,
        cores=("armv8-a", "cortex-a35", "cortex-a53", "cortex-a57", "cortex-a72", "cortex-a73"),
    ),
)  # fmt: skip


@cache
def runnable_targets() -> tuple[Target, ...]:
    """The targets that this processor can run, the best first."""
    from llvmlite import binding

    if sys.platform == "win32":  # the workers and the cache's permissions rely on POSIX
        return ()
    # A child would wait for ever for a lock that another thread held, so a fork takes it first.
    lock = binding.ffi.lib._lock
    os.register_at_fork(
        before=lock.__enter__, after_in_parent=lock.__exit__, after_in_child=lock.__exit__
    )
    architecture, present = processor.architecture(), processor.features()
    return tuple(
        replace(
            target,
            features=(*target.features, *filter(present.__contains__, target.optional_features)),
            cache_bytes=_private_cache_bytes() or target.cache_bytes,
        )
        for target in TARGETS
        if target.architecture == architecture and present.issuperset(target.features)
    )


def host_target() -> Target | None:
    targets = runnable_targets()
    return targets[0] if targets and _may_execute_memory() else None


def _may_execute_memory() -> bool:
    """A policy such as systemd's MemoryDenyWriteExecute forbids it, and LLVM would not notice."""
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        size, rights = ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_EXEC
        return not ctypes.pythonapi.mprotect(address, size, rights)


def _private_cache_bytes() -> int | None:
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return min(max(int(size.strip().removesuffix("K")), 256), 2048) * 1024
    except (OSError, ValueError):
        return None

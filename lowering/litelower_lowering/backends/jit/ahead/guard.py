"""The check that a processor has the kernels' instructions. It uses none of them itself."""

from __future__ import annotations

from collections import defaultdict
from functools import reduce

from litelower_lowering.backends.jit import processor
from litelower_lowering.backends.jit.ahead.native_code import GlueFunction, GlueModule
from litelower_lowering.backends.jit.codegen.ir import Vec
from litelower_lowering.backends.jit.targets import Target

IS_SUPPORTED = "glue.is_supported"

# cpuid(leaf, subleaf, registers), as bytes because llvmlite assembles only for its own host.
_CPUID = bytes.fromhex(
    "53 4989d0 89f8 89f1 0fa2"  # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid
    "418900 41895804 41894808 4189500c"  # store eax, ebx, ecx and edx from r8 on
    "5b c3"  # pop rbx; ret
)
_EXTENDED_LEAVES = 0x80000000
_SAVES_AVX, _SAVES_AVX512 = 0x06, 0xE6  # bits of XCR0: the registers that the system keeps


def define_guard(module: GlueModule, target: Target) -> None:
    code = GlueFunction(module, IS_SUPPORTED, returns="i1")
    needed = {*target.features, *processor.IMPLIED_FEATURES[target.cpu]}
    ask = _ask_cpuid if target.architecture == "x86_64" else _ask_kernel
    code.finish(ask(code, needed))


def _ask_kernel(code: GlueFunction, needed: set[str]) -> Vec:
    masks: defaultdict[int, int] = defaultdict(int)
    for feature in map(processor.ARM_FEATURES.__getitem__, sorted(needed)):
        masks[feature.entry] |= 1 << feature.bit
    return _all(
        [
            _has(code.invoke("getauxval", code.number(entry), returns="i64"), mask)
            for entry, mask in masks.items()
        ]
    )


def _ask_cpuid(code: GlueFunction, needed: set[str]) -> Vec:
    body = "".join(f"\\{byte:02X}" for byte in _CPUID)
    code.module.defined.add("glue.cpuid")
    code.module.functions.append(
        f'define void @glue.cpuid(i32, i32, ptr) naked #1 prologue [{len(_CPUID)} x i8] c"{body}"'
        "{ unreachable }"
    )
    registers = code.reserve(16)

    def cpuid(leaf: int, subleaf: int, register: int) -> Vec:
        code.invoke("glue.cpuid", code.number(leaf, "i32"), code.number(subleaf, "i32"), registers)
        return code.load(code.after(registers, 4 * register), "i32", changes=True)

    masks: defaultdict[tuple[int, int, int], int] = defaultdict(int)
    for feature in map(processor.X86_FEATURES.__getitem__, sorted(needed)):
        masks[feature[:3]] |= 1 << feature.bit
    tests = []
    for (leaf, subleaf, register), mask in masks.items():
        highest = cpuid(leaf & _EXTENDED_LEAVES, 0, 0)  # one beyond it repeats another's answer
        tests += [highest.compare("uge", leaf), _has(cpuid(leaf, subleaf, register), mask)]
    # The instruction faults unless OSXSAVE, which is among the tests, is set.
    with code.when(_all(tests), [code.number(0, "i1")]) as answer:
        saved = code.invoke("llvm.x86.xgetbv", code.number(0, "i32"), returns="i64")
        answer[0] = _has(saved, _SAVES_AVX512 if "avx512f" in needed else _SAVES_AVX)
    return answer[0]


def _has(bits: Vec, mask: int) -> Vec:
    return bits.binary("and", mask).compare("eq", mask)


def _all(tests: list[Vec]) -> Vec:
    return reduce(lambda a, b: a.binary("and", b), tests)

"""Operations across a vector's lanes: masks as bits, and gathers."""

from __future__ import annotations

from litelower_lowering.backends.jit.codegen.ir import Function, Index, Vec, join
from litelower_lowering.backends.jit.targets import Target


def as_bits(mask: Vec) -> Vec:
    """An i64 whose lowest bit is the first lane."""
    packed = mask.code.pure(f"bitcast {mask} to i{mask.lanes}", f"i{mask.lanes}", 1)
    return packed.resize("i64", signed=False)


def lowest_bit(bits: Vec) -> Vec:
    """Its position. One must be set."""
    return bits.intrinsic("cttz", bits.code.constant(1, "i1"))


def numbered(code: Function, start: Vec, lanes: int) -> Vec:
    """`start` and the numbers after it, as i32."""
    return start.resize("i32").repeat(lanes) + code.constants(range(lanes), "i32")


def gather(target: Target, base: Vec, offsets: Vec, element: str) -> Vec:
    """The elements that lie `offsets` elements from `base`."""
    code, lanes = base.code, offsets.lanes
    if not has_quick_gather(target, element, lanes):
        places = (Index(offsets.pick([lane]).resize("i64")) for lane in range(lanes))
        return join([code.load(code.address(base, place, element), element) for place in places])
    addresses = code.pure(f"getelementptr {element}, {base}, {offsets}", "ptr", lanes)
    every, zeros = code.constant(1, "i1", lanes), code.constant(0, element, lanes)
    name = f"llvm.masked.gather.v{lanes}{'f32' if element == 'float' else element}.v{lanes}p0"
    return code.call(name, [addresses, code.constant(1, "i32"), every, zeros], element, lanes)


def has_quick_gather(target: Target, element: str, lanes: int) -> bool:
    """Before Zen 4, and on the Intel cores whose microcode guards gathers, loads are quicker."""
    return "avx512bf16" in target.features and element in ("float", "i32") and lanes >= 8

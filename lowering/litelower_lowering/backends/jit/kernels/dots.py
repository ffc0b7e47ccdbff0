"""The multiplications of a register tile, in each arithmetic and on each instruction set.

A step multiplies what one 32-bit lane holds: a float, two 16-bit values or four bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from litelower_lowering.backends.jit.codegen.frame import ELEMENTS, from_bfloat
from litelower_lowering.backends.jit.codegen.ir import Index, Vec
from litelower_lowering.backends.jit.targets import Target

# Gives the address of each row's inputs for a step.
Inputs = Callable[[Index], Iterator[Vec]]
# Gives a vector of weights for each vector of channels.
Factors = Callable[[Index], list[Vec]]

# Two products of a byte and a 4-bit weight in each of this many steps fit a 16-bit sum.
MOST_SHORT_STEPS = 8


def add_products(
    target: Target,
    storage: str,
    fold: int,
    sums: Sequence[Vec],
    steps: Sequence[Index],
    inputs: Inputs,
    factors: Factors,
) -> list[Vec]:
    """`sums` has each row's vectors in turn. `fold` neighbouring lanes belong to one channel."""
    code, lanes, is_short = sums[0].code, sums[0].lanes, target.has_short_sums(storage)
    totals = [code.constant(0, "i16", 2 * lanes)] * len(sums) if is_short else list(sums)
    for step in steps:
        weights, updated = factors(step), list[Vec]()
        for address in inputs(step):
            row = code.load(address, "float" if storage == "float32" else "i32", fold).repeat(lanes)
            for factor in weights:
                updated.append(_multiply_add(target, storage, totals[len(updated)], row, factor))
        totals = updated
    if not is_short:
        return totals
    return [
        total + code.call("llvm.x86.avx2.pmadd.wd", [short, short.like(1)], "i32", lanes)
        for total, short in zip(sums, totals, strict=True)
    ]


def _multiply_add(target: Target, storage: str, total: Vec, row: Vec, factor: Vec) -> Vec:
    """Add to each lane the products of what that lane holds in two other vectors."""
    if storage == "float32":
        return row.fma(factor, total)
    code, name = row.code, target.dot(storage)
    element = "bfloat" if name and storage == "bfloat16" else ELEMENTS[storage]
    row = row.bits_as(element)
    if target.has_short_sums(storage):
        return total + code.call("llvm.x86.avx2.pmadd.ub.sw", [row, factor], "i16", total.lanes)
    if not name:
        return _written_out(storage, total, row, factor)
    if target.has_separate_add:
        return total + code.call(name, [row, factor], "i32", total.lanes)
    return code.call(name, [total, row, factor.bits_as(element)], total.element, total.lanes)


def _written_out(storage: str, total: Vec, inputs: Vec, factor: Vec) -> Vec:
    if storage == "bfloat16":
        products = from_bfloat(inputs) * from_bfloat(factor)
    else:
        products = inputs.resize("i32", signed=storage != "uint8") * factor.resize("i32")
    unit = products.lanes // total.lanes
    for part in range(unit):
        total += products.pick(range(part, products.lanes, unit))
    return total

"""The multiplications of a register tile, in each arithmetic and on each instruction set.

A step multiplies what one 32-bit lane holds: a float, two 16-bit values or four bytes. A tile's
sums are a list with each row's vectors in turn, where `fold` neighbouring lanes are one channel's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import ClassVar

from litelower_lowering.backends.jit.codegen.frame import ELEMENTS, from_bfloat
from litelower_lowering.backends.jit.codegen.ir import BYTES, Index, Vec, add_neighbours, join
from litelower_lowering.backends.jit.targets import Target

# Gives the address of each row's inputs for a step.
Inputs = Callable[[Index], Iterator[Vec]]
# Gives a vector of weights for each vector of channels.
Factors = Callable[[Index], list[Vec]]


@dataclass(frozen=True)
class Dots:
    """One instruction, or a fixed few, for each sum and step."""

    REGISTERS: ClassVar[float] = 1  # for each vector of sums
    BY_LANE: ClassVar[bool] = True  # where the target can

    target: Target
    storage: str
    fold: int
    rows: int
    is_contiguous: bool  # whether each step's inputs follow those of the last

    @property
    def together(self) -> int:
        """How many steps it likes to be given at once."""
        return self._loaded_steps

    @property
    def _loaded_steps(self) -> int:
        """A multiplication by one lane lets a single load serve several steps."""
        return (
            max(self.target.lanes // self.fold, 1)
            if self.target.by_lane and self.BY_LANE and self.is_contiguous
            else 1
        )

    def begin(self, sums: Sequence[Vec]) -> list[Vec]:
        """What the registers hold while products are added."""
        return list(sums)

    def end(self, registers: Sequence[Vec], sums: Sequence[Vec]) -> list[Vec]:
        """`sums`, which `begin` was given, with the products."""
        return list(registers)

    def add(
        self, registers: list[Vec], steps: Sequence[Index], inputs: Inputs, factors: Factors
    ) -> list[Vec]:
        for step, rows in zip(steps, self._inputs(steps, inputs), strict=True):
            weights, totals, registers = factors(step), iter(registers), []
            for row in rows:
                made = self._add_row(totals, row, weights)
                registers += (pinned(self.target, each) for each in made) if self._pins else made
        return registers

    @property
    def _pins(self) -> bool:
        """Whether LLVM would spill if it could reorder the steps."""
        return self.target.by_lane

    def _add_row(self, totals: Iterator[Vec], row: Vec, weights: Sequence[Vec]) -> list[Vec]:
        return [self.multiply_add(next(totals), row, factor) for factor in weights]

    def _inputs(self, steps: Sequence[Index], inputs: Inputs) -> Iterator[Iterator[Vec]]:
        """For each step, each row's inputs. They are loaded as late as they can be."""
        element, done = "float" if self.storage == "float32" else "i32", 0
        while done < len(steps):
            count = min(self._loaded_steps, 1 << (len(steps) - done).bit_length() - 1)
            for start in range(0, count * self.fold, self.fold):
                loads = (a.code.load(a, element, count * self.fold) for a in inputs(steps[done]))
                yield self._spread(loads, range(start, start + self.fold))
            done += count

    def _spread(self, loads: Iterator[Vec], lanes: range) -> Iterator[Vec]:
        return (each.pick([*lanes] * (self.target.lanes // self.fold)) for each in loads)

    def multiply_add(self, total: Vec, row: Vec, factor: Vec) -> Vec:
        """Add to each lane the products of what that lane holds in two other vectors."""
        storage, name = self.storage, self.target.dot(self.storage)
        if storage == "float32":
            return row.pick(range(total.lanes)).fma(factor, total)
        element = "bfloat" if name and storage == "bfloat16" else ELEMENTS[storage]
        code, row = row.code, row.bits_as(element)
        if not name:
            return _written_out(storage, total, row, factor)
        if self.target.has_separate_add:
            return total + code.call(name, [row, factor], "i32", total.lanes)
        # The operand that may be one lane is the last.
        pair = (factor, row) if self.target.by_lane else (row, factor.bits_as(element))
        return code.call(name, [total, *pair], total.element, total.lanes)


class Chains(Dots):
    """For a tile of one sum. Steps take turns among several registers, so that none waits."""

    _COUNT = 4

    @property
    def together(self) -> int:
        return self._COUNT

    def begin(self, sums: Sequence[Vec]) -> list[Vec]:
        return [*sums, *[sums[0].like(0)] * (self._COUNT - 1)]

    def end(self, registers: Sequence[Vec], sums: Sequence[Vec]) -> list[Vec]:
        return [reduce(Vec.__add__, registers)]

    def add(
        self, registers: list[Vec], steps: Sequence[Index], inputs: Inputs, factors: Factors
    ) -> list[Vec]:
        turns = list(registers)
        for number, (step, (row,)) in enumerate(
            zip(steps, self._inputs(steps, inputs), strict=True)
        ):
            (factor,), turn = factors(step), number % self._COUNT
            turns[turn] = self.multiply_add(turns[turn], row, factor)
        return turns


class ShortSums(Dots):
    """AVX2's bytes, by weights of at most 4 bits: the products of eight steps fit 16-bit sums."""

    SHORTS: ClassVar[int] = 1  # registers of them for each vector of sums

    @property
    def together(self) -> int:
        return 8

    @property
    def _pins(self) -> bool:
        return True

    def add(
        self, registers: list[Vec], steps: Sequence[Index], inputs: Inputs, factors: Factors
    ) -> list[Vec]:
        count, zeros = self.SHORTS, registers[0].code.constant(0, "i16", 2 * self.target.lanes)
        shorts = super().add([zeros] * len(registers) * count, steps, inputs, factors)
        return [t + self._widened(shorts[i * count :][:count]) for i, t in enumerate(registers)]

    def multiply_add(self, total: Vec, row: Vec, factor: Vec) -> Vec:
        operands = [row.bits_as("i8"), factor]
        return total + row.code.call("llvm.x86.avx2.pmadd.ub.sw", operands, "i16", total.lanes)

    def _widened(self, shorts: Sequence[Vec]) -> Vec:
        (short,) = shorts
        return short.code.call("llvm.x86.avx2.pmadd.wd", [short, short.like(1)], "i32", 8)


class NeonShortSums(ShortSums):
    """The same without a dot product on NEON, where each product has a lane of its own."""

    SHORTS, REGISTERS, BY_LANE = 2, 3.5, False

    def _add_row(self, totals: Iterator[Vec], row: Vec, weights: Sequence[Vec]) -> list[Vec]:
        return [next(totals) + products for products in _long_products(row, weights)]

    def _widened(self, shorts: Sequence[Vec]) -> Vec:
        return _pairs(add_neighbours(join(shorts), 2))


class LongMultiplies(Dots):
    """NEON's bytes without a dot product: 16-bit products, added in pairs to two registers."""

    REGISTERS, BY_LANE = 2, False

    @property
    def together(self) -> int:
        return 2

    def begin(self, sums: Sequence[Vec]) -> list[Vec]:
        return [total.like(0) for total in sums for _ in range(2)]

    def end(self, registers: Sequence[Vec], sums: Sequence[Vec]) -> list[Vec]:
        halves = zip(registers[::2], registers[1::2], strict=True)
        return [t + add_neighbours(join(pair), 2) for pair, t in zip(halves, sums, strict=True)]

    def _add_row(self, totals: Iterator[Vec], row: Vec, weights: Sequence[Vec]) -> list[Vec]:
        return [next(totals) + _pairs(products) for products in _long_products(row, weights)]


class HalfwordLanes(Dots):
    """NEON's 16-bit values: each of a step's two inputs is one lane of a long multiplication."""

    def _spread(self, loads: Iterator[Vec], lanes: range) -> Iterator[Vec]:
        return (
            join([each.bits_as("i16").pick([2 * lanes[0] + i]) for i in (0, 1)]) for each in loads
        )

    def multiply_add(self, total: Vec, row: Vec, factor: Vec) -> Vec:
        for half in (0, 1):
            operands = [factor.pick(range(half, 8, 2)), row.pick([half]).repeat(4)]
            total += row.code.call("llvm.aarch64.neon.smull.v4i32", operands, "i32", 4)
        return total


class MatrixMultiplies(Dots):
    """Arm's i8mm: two rows by two channels of eight bytes. The fold is 2, and the rows are even."""

    REGISTERS = 0.5

    def begin(self, sums: Sequence[Vec]) -> list[Vec]:
        return [total.like(0) for total in sums[::2]]

    def end(self, registers: Sequence[Vec], sums: Sequence[Vec]) -> list[Vec]:
        count = len(sums) // self.rows
        parts = (
            square.pick([2 * row, 4, 2 * row + 1, 4], square.like(0))
            for pair in range(0, len(registers), count)
            for row in (0, 1)
            for square in registers[pair : pair + count]
        )
        return [total + part for total, part in zip(sums, parts, strict=True)]

    def _spread(self, loads: Iterator[Vec], lanes: range) -> Iterator[Vec]:
        for upper, lower in zip(loads, loads, strict=True):
            yield upper.pick([*lanes, *(lane + upper.lanes for lane in lanes)], lower)

    def multiply_add(self, total: Vec, row: Vec, factor: Vec) -> Vec:
        name = "llvm.aarch64.neon.smmla.v4i32.v16i8"
        return row.code.call(name, [total, row.bits_as("i8"), factor], "i32", 4)


def _long_products(row: Vec, weights: Sequence[Vec]) -> Iterator[Vec]:
    for factor, half in product(weights, (range(8), range(8, 16))):
        operands = [each.pick(half) for each in (row.bits_as("i8"), factor)]
        yield row.code.call("llvm.aarch64.neon.smull.v8i16", operands, "i16", 8)


def _pairs(shorts: Vec) -> Vec:
    return shorts.code.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", [shorts], "i32", 4)


def pinned(target: Target, value: Vec) -> Vec:
    """The same value, which LLVM must have in a register by this point."""
    if value.lanes * BYTES[value.element] < 16:
        return value
    return value.opaque("w" if target.architecture == "aarch64" else "v")


def kind_of_dots(target: Target, storage: str, fold: int, rows: int, is_packed: bool) -> type[Dots]:
    if target.has_short_sums(storage):
        if target.architecture == "x86_64":
            return ShortSums
        return NeonShortSums if is_packed else LongMultiplies
    if (storage, fold) == ("int16", 1) and target.architecture == "aarch64":
        return HalfwordLanes
    return MatrixMultiplies if target.pairs_rows(storage) and (fold, rows % 2) == (2, 0) else Dots


def _written_out(storage: str, total: Vec, inputs: Vec, factor: Vec) -> Vec:
    def wide(part: Vec, signed: bool) -> Vec:
        return from_bfloat(part) if storage == "bfloat16" else part.resize("i32", signed=signed)

    unit = inputs.lanes // total.lanes
    for first in range(unit):
        row, weights = (each.pick(range(first, each.lanes, unit)) for each in (inputs, factor))
        total += wide(row, storage != "uint8") * wide(weights, True)
    return total

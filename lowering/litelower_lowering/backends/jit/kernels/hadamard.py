"""The Walsh-Hadamard transform, with as many stages in each pass as the registers hold."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from litelower_lowering.backends.jit.codegen.frame import Frame, Place
from litelower_lowering.backends.jit.codegen.ir import Vec
from litelower_lowering.backends.jit.codegen.memory import Cells
from litelower_lowering.backends.jit.ir.views import View
from litelower_lowering.backends.jit.kernels.base import JitKernel
from litelower_lowering.backends.jit.targets import Target
from litelower_models.graph import Shape


class Butterflies(NamedTuple):
    width: int
    vectors: int  # that a pass holds at once


@dataclass(eq=False)
class Hadamard(JitKernel):
    """`source` is like `out`: rows whose length is a power of two, each with whole transforms."""

    source: View
    size: int
    choice: Butterflies = field(init=False, repr=False)

    @property
    def tiles(self) -> Shape:
        return (1,)

    def inputs(self) -> list[View]:
        return [self.source]

    def change_views(self, change: Callable[[View], View]) -> None:
        super().change_views(change)
        self.source = change(self.source)

    def parameters(self) -> Hashable:
        return self.size

    def operations(self) -> int:
        return super().operations() + self.out.size * self.size.bit_length()

    def candidates(self, target: Target) -> list[Butterflies]:
        return [Butterflies(min(target.lanes, self.out.shape[1]), target.registers // 2)]

    def emit(self, frame: Frame) -> None:
        code, length, (width, most) = frame.code, self.out.shape[1], self.choice
        passes = max(-(-((length // width).bit_length() - 1) // (most.bit_length() - 1)), 1)
        between = Cells(code.reserve(4 * length), "float")
        with self.each_row(frame) as row:
            gap = width  # between the vectors that a pass combines
            for _ in range(passes):
                count = min(most, length // gap)
                with code.loop(0, length, gap * count) as block, code.loop(0, gap, width) as lane:
                    starts = [block.index + lane.index + i * gap for i in range(count)]
                    places = [Place((row, start), 1, width) for start in starts]
                    if gap == width:
                        given = (frame.value(self.source, place).repeat(width) for place in places)
                        vectors = self._across(list(map(self._within, given)), gap)
                    else:
                        kept = [between.vector(start.value(code), width) for start in starts]
                        vectors = self._across(kept, gap)
                    if gap * count == length:
                        frame.write_all(self.out, self.expr, zip(places, vectors, strict=True))
                    else:
                        for start, vector in zip(starts, vectors, strict=True):
                            between[start.value(code)] = vector
                gap *= count

    def _within(self, vector: Vec) -> Vec:
        lanes = range(vector.lanes)
        for stage in range(min(self.size, vector.lanes).bit_length() - 1):
            signs = vector.code.constants([-1 if i >> stage & 1 else 1 for i in lanes], "float")
            vector = vector.fma(signs, vector.pick([i ^ 1 << stage for i in lanes]))
        return vector

    def _across(self, vectors: list[Vec], gap: int) -> list[Vec]:
        for stage in range(min(len(vectors), max(self.size // gap, 1)).bit_length() - 1):
            bit = 1 << stage
            vectors = [
                vectors[i ^ bit] - each if i & bit else each + vectors[i ^ bit]
                for i, each in enumerate(vectors)
            ]
        return vectors

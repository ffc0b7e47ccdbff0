"""Combine slices into places that indices choose, one slice after another."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from litelower_lowering.backends.jit.codegen.frame import Frame, Place
from litelower_lowering.backends.jit.codegen.ir import Index
from litelower_lowering.backends.jit.codegen.memory import Cells
from litelower_lowering.backends.jit.ir.expressions import Expr
from litelower_lowering.backends.jit.ir.views import Buffer, View
from litelower_lowering.backends.jit.kernels.base import JitKernel
from litelower_lowering.backends.jit.kernels.reduction import COMBINE, Combine
from litelower_models.graph import Shape


@dataclass(eq=False)
class Scatter(JitKernel):
    """`out` is [slices, length], moved for each slice by `displacement`. It has one row."""

    displacement: Expr
    combine: Combine

    def expressions(self) -> list[Expr]:
        return [self.expr, self.displacement]

    def change_views(self, change: Callable[[View], View]) -> None:
        super().change_views(change)
        self.displacement = self.displacement.with_views(change)

    def looked_up(self) -> set[Buffer]:
        return {self.out.buffer, *(view.buffer for view in self.reads())}

    @property
    def tiles(self) -> Shape:
        return self.out.shape[:1]

    def parameters(self) -> Hashable:
        return self.combine

    def emit(self, frame: Frame) -> None:
        code, (count, length), start = frame.code, self.out.shape, 0
        with code.loop(0, count) as row:
            moved = frame.evaluate(self.displacement, Place((row.index, Index()), 1, 1))
            # No element may be combined twice, so the tail takes narrower vectors.
            for width in (4 * frame.target.lanes, frame.target.lanes, 4, 1):
                stop = length - (length - start) % width
                if start == stop:
                    continue
                with code.loop(start, stop, width) as column:
                    place = Place((row.index, column.index), 1, width)
                    news = frame.evaluate(self.expr, place)
                    address = frame.address(self.out, place.coordinates, Index(moved.resize("i64")))
                    before = Cells(address, news.element).to_update(0, width)
                    code.store(address, COMBINE[self.combine](before, news))
                start = stop

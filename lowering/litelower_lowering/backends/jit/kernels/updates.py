"""The two kernels of an update in place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from litelower_lowering.backends.jit.codegen.frame import Frame
from litelower_lowering.backends.jit.codegen.ir import Index
from litelower_lowering.backends.jit.ir.views import View
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise


@dataclass(eq=False)
class PlacedWrite(Elementwise):
    """Writes `distance` elements further on than `out` says. That is one int32, broadcast."""

    distance: View

    def inputs(self) -> list[View]:
        return [self.distance]

    def change_views(self, change: Callable[[View], View]) -> None:
        super().change_views(change)
        self.distance = change(self.distance)

    def emit(self, frame: Frame) -> None:
        distance = frame.code.load(frame.address(self.distance, []), "i32")
        frame.move(self.out, Index(distance.resize("i64")))
        super().emit(frame)


class CopyUnlessSame(Elementwise):
    """From an input to an output, for which the caller may have given the same memory."""

    def emit(self, frame: Frame) -> None:
        source, target = (frame.address(view, []) for view in (self.expr.detail, self.out))
        with frame.code.when(source.compare("ne", target)):
            super().emit(frame)

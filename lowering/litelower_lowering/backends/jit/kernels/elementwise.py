"""Elementwise chains, which are also all the data movement that views cannot make free."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from litelower_lowering.backends.jit.codegen.frame import Frame, Place
from litelower_lowering.backends.jit.codegen.ir import Index, Vec, transpose
from litelower_lowering.backends.jit.ir.views import View, dense
from litelower_lowering.backends.jit.kernels.base import (
    JitKernel,
    balanced,
    each_tile,
    floor_power_of_two,
)
from litelower_lowering.backends.jit.targets import Target
from litelower_models.graph import Shape

_ROW_ELEMENTS = 2048  # enough to hide the cost of finding a row's coordinates
_LONGEST_TRANSPOSED_CHAIN = 24


class Vectors(NamedTuple):
    width: int  # along the last axis
    # An axis along which some input is contiguous while the output is not. Square tiles of that
    # axis and the last one are transposed in registers.
    crossing: int | None = None


@dataclass(eq=False)
class Elementwise(JitKernel):
    choice: Vectors = field(init=False, repr=False)
    _tiles: Shape = field(default=(), init=False)

    @property
    def is_copy(self) -> bool:
        return self.expr.op == "load" and not self.expr.args

    @property
    def tiles(self) -> Shape:
        return self._tiles

    def apply(self, choice: Vectors, target: Target) -> Self:
        kernel = super().apply(choice, target)
        shape, (width, crossing) = self.out.shape, choice
        steps = [width if axis in (crossing, len(shape) - 1) else 1 for axis in range(len(shape))]
        axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= _ROW_ELEMENTS)
        most = max(_ROW_ELEMENTS // math.prod(shape[axis + 1 :]) // steps[axis], 1)
        tile = balanced(-(-shape[axis] // steps[axis]), most) * steps[axis]
        kernel._tiles = (*steps[:axis], min(tile, shape[axis]))
        return kernel

    def parameters(self) -> Hashable:
        return self._tiles

    def open_axes(self, view: View) -> tuple[Collection[int], Collection[int]]:
        return range(len(view.shape)), range(len(view.shape))

    def opened(self, stand_in: Callable[[int, int], int]) -> Self:
        kernel = super().opened(stand_in)
        kernel._tiles = (*self._tiles[:-1], stand_in(self._tiles[-1], 1))
        return kernel

    def simplify(self, target: Target) -> None:
        order = self.out.order()
        self.change_views(lambda view: view.permute(order) if order else view.insert(0))
        self.merge(self.views(), 0, len(self.out.shape))
        self._lengthen_rows(target)

    def candidates(self, target: Target) -> list[Vectors]:
        shape = self.out.shape
        if self.looked_up():
            return [Vectors(floor_power_of_two(min(shape[-1], target.lanes)))]
        squares = [
            Vectors(floor_power_of_two(min(shape[axis], shape[-1], target.lanes, 8)), axis)
            for view in self.expr.views()
            for axis, stride in enumerate(view.strides[:-1])
            if stride == 1 and abs(view.strides[-1]) > 1
        ]
        widest = floor_power_of_two(min(shape[-1], 4 * target.lanes))
        # The last vector of a row moves back, and so does some elements again.
        widths = [width for width in (widest, widest // 2, widest // 4) if width >= target.lanes]
        widths.sort(key=lambda width: -(-shape[-1] // width) * (width + target.lanes / 2))
        plain = [Vectors(width) for width in widths or [widest]]
        is_short = len(self.expr.nodes()) <= _LONGEST_TRANSPOSED_CHAIN
        return squares + plain if is_short else plain

    def steady_choice(self, target: Target) -> Vectors:
        best = self.candidates(target)[0]
        widest = floor_power_of_two(min(self.out.shape[-1], 4 * target.lanes))
        return best if best.crossing is not None or self.looked_up() else Vectors(widest)

    def _lengthen_rows(self, target: Target) -> None:
        """Few channels would leave lanes idle, so repeat their constants over several pixels."""
        *_, pixels, channels = (1, *self.out.shape)
        if channels >= 4 * target.lanes or channels % target.lanes == 0 or self.looked_up():
            return
        repeated = [
            v for v in self.views() if pixels > 1 and v.strides[-2] != v.strides[-1] * channels
        ]
        if not repeated or any(
            v.buffer.kind != "constant" or any(v.strides[:-1]) for v in repeated
        ):
            return
        counts = range(min(pixels, _ROW_ELEMENTS // channels), 0, -1)
        count = next(count for count in counts if pixels % count == 0)

        def lengthened(view: View) -> View:
            shape = (*view.shape[:-2], pixels // count, count * channels)
            if view not in repeated:
                return view.slice(-2, 0, pixels // count, count)._replace(shape=shape)
            assert view.buffer.content is not None
            places = view.offset + np.arange(count * channels) % channels * view.strides[-1]
            row = view.buffer.content().reshape(-1).view(view.buffer.storage)[places]
            buffer = replace(view.buffer, size=row.size, content=lambda: row)
            return dense(buffer, row.shape).broadcast(shape)

        self.change_views(lengthened)

    def emit(self, frame: Frame) -> None:
        shape, tiles, (width, crossing) = self.out.shape, self.tiles, self.choice
        last = len(shape) - 1
        with self.each_row(frame) as row, ExitStack() as loops:
            coordinates = [*self.corner(row), *[Index()] * (len(shape) - len(tiles))]
            for axis, extent in enumerate((*tiles, *shape[len(tiles) :])):
                step = width if axis in (last, crossing) else 1
                coordinates[axis] += loops.enter_context(each_tile(frame, extent, step))[1]
            if crossing is None:
                frame.write(self.out, self.expr, Place(coordinates, last, width))
            else:
                self._emit_square(frame, coordinates, crossing)

    def _emit_square(self, frame: Frame, corner: Sequence[Index], crossing: int) -> None:
        last, side = len(corner) - 1, self.choice.width

        def moved(axis: int, by: int) -> list[Index]:
            return [at + by * (each == axis) for each, at in enumerate(corner)]

        def square(view: View) -> list[Vec]:
            places = (Place(moved(last, i), crossing, side) for i in range(side))
            return transpose([frame.read(view, place) for place in places])

        squares = {
            view: square(view)
            for view in self.expr.views()
            if view.strides[crossing] == 1 and view.strides[last] not in (-1, 0, 1)
        }
        for i in range(side):
            frame.preloaded = {view: rows[i] for view, rows in squares.items()}
            frame.write(self.out, self.expr, Place(moved(crossing, i), last, side))

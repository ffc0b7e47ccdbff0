"""The one window kernel: depthwise convolution and pooling.

It works in float32 for every type, so the rules give it only integer sums that float32 can hold.
Taps outside the image are left out, so its input needs no border.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple, Self

import numpy as np

from litelower_lowering.backends.jit.codegen.frame import Frame, Place
from litelower_lowering.backends.jit.codegen.ir import Function, Index, Vec, is_open
from litelower_lowering.backends.jit.ir.views import View
from litelower_lowering.backends.jit.kernels.base import (
    JitKernel,
    balanced,
    box_reach,
    each_tile,
    floor_power_of_two,
    packed_view,
    tile_ranges,
)
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.execution.weights import Shelf
from litelower_models.graph import Array, Shape

_TAPS_AT_ONCE = 5


class WindowAxis(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int
    dilation: int
    before: int  # padding

    def source(self, position: int, tap: int) -> int:
        return position * self.stride + tap * self.dilation - self.before


class WindowTile(NamedTuple):
    channels: int
    pixels: int


@dataclass(eq=False)
class WindowKernel(JitKernel):
    """`out` and `source` are [batch, height, width, channels]; each row has a tap in the image."""

    source: View
    down: WindowAxis
    across: WindowAxis
    combine: Literal["weighted", "sum", "max"]
    weights: Callable[[], Array] | None = None  # the bias and then each tap, by channel
    shelf: Shelf = field(default_factory=Shelf)
    packed: View | None = field(default=None, init=False)
    choice: WindowTile = field(init=False, repr=False)

    @property
    def tiles(self) -> Shape:
        return 1, 1

    def inputs(self) -> list[View]:
        return [self.source, self.packed] if self.packed else [self.source]

    def change_views(self, change: Callable[[View], View]) -> None:
        super().change_views(change)
        self.source = change(self.source)

    def operations(self) -> int:
        return 2 * self.out.size * self.down.size * self.across.size

    def candidates(self, target: Target) -> list[WindowTile]:
        _, _, length, channels = self.out.shape
        held = min(self.across.size, _TAPS_AT_ONCE)
        pixels = balanced(
            length, min(target.registers - held - 2, 8 if self.across.size < 16 else 6)
        )
        # Where rows are short, more channels at once keep as many sums in flight.
        registers = (2, 1) if 2 * (length + held + 1) <= target.registers else (1,)
        return [
            WindowTile(floor_power_of_two(min(channels, n * target.lanes)), pixels)
            for n in registers
        ]

    def steady_choice(self, target: Target) -> WindowTile:
        channels, pixels = self.out.shape[-1], floor_power_of_two(min(self.out.shape[2], 4))
        return WindowTile(floor_power_of_two(min(channels, 2 * target.lanes)), pixels)

    def open_axes(self, view: View) -> tuple[Collection[int], Collection[int]]:
        return (range(3), range(2)) if len(view.shape) == 4 else ((), ())

    def opened(self, stand_in: Callable[[int, int], int]) -> Self:
        kernel = super().opened(stand_in)
        kernel.down, kernel.across = (
            axis._replace(before=stand_in(axis.before, 0)) for axis in (self.down, self.across)
        )
        return kernel

    def apply(self, choice: WindowTile, target: Target) -> Self:
        kernel = super().apply(choice, target)
        if self.weights:
            kernel.packed = self.shelf.get(choice.channels, kernel._packed)
        return kernel

    def _packed(self) -> View:
        assert self.weights is not None
        width = self.choice.channels
        chosen = tile_ranges(self.out.shape[-1], width)[0][:, None] + np.arange(width)
        return packed_view(self.weights()[:, chosen].swapaxes(0, 1))

    def parameters(self) -> Hashable:
        return self.down, self.across, self.combine

    def reach(self, view: View) -> tuple[Array, Array]:
        low, high = super().reach(view) if view.shape == self.out.shape else (None, None)
        if view != self.source:
            assert low is not None and high is not None
            return low, high
        down, (batch, height, *_) = self.down, self.out.shape
        tops, bottoms = tile_ranges(height, self.tiles[1])
        first = tops * down.stride - down.before
        last = bottoms * down.stride - down.before + (down.size - 1) * down.dilation
        lines = (first.clip(0, view.shape[1] - 1), last.clip(0, view.shape[1] - 1))
        near, far = box_reach(view, [tile_ranges(batch, 1), lines])
        if low is None or high is None:
            return near, far
        return np.minimum(low, near), np.maximum(high, far)

    def emit(self, frame: Frame) -> None:
        code, down = frame.code, self.down
        with self.each_row(frame) as row:
            batch, y = self.corner(row)
            top = y * down.stride + -down.before
            taps = self._taps_inside(top.value(code))
            if is_open(self.out.shape[2]):
                self._emit_open_row(frame, (batch, y), top, taps)
                return
            starts = tile_ranges(self.out.shape[2], self.choice.pixels)[0].tolist()
            for is_plain, group in groupby(starts, self._is_plain):
                stretch = list(group)
                if is_plain:
                    with code.loop(stretch[0], stretch[-1] + 1, self.choice.pixels) as loop:
                        self._emit_tile(frame, (batch, y, loop.index), top, taps)
                else:
                    for start in stretch:
                        self._emit_tile(frame, (batch, y, Index(None, start)), top, taps)

    def _emit_open_row(
        self, frame: Frame, row: Sequence[Index], top: Index, taps: tuple[Vec | int, Vec | int]
    ) -> None:
        code, across, pixels = frame.code, self.across, self.choice.pixels
        with each_tile(frame, self.out.shape[2], pixels) as (_, x):
            left, right = (
                x * across.stride + across.source(*end)
                for end in ((0, 0), (pixels - 1, across.size - 1))
            )
            is_inside = self._is_inside(code, left).binary("and", self._is_inside(code, right))
            for is_at_edge in (False, True):
                with code.when(is_inside.binary("xor", is_at_edge)):
                    self._emit_tile(frame, (*row, x), top, taps, is_at_edge)

    def _is_inside(self, code: Function, column: Index) -> Vec:
        return column.value(code).compare("ult", code.i64(self.source.shape[2]))

    def _is_plain(self, start: int) -> bool:
        """Whether a tile is in its regular place, with every tap inside the image."""
        right = self.across.source(start + self.choice.pixels - 1, self.across.size - 1)
        is_inside = self.across.source(start, 0) >= 0 and right < self.source.shape[2]
        return is_inside and start % self.choice.pixels == 0

    def _taps_inside(self, top: Vec) -> tuple[Vec | int, Vec | int]:
        down, height = self.down, self.source.shape[1]
        if (
            not is_open(height)
            and down.before == 0
            and down.source(self.out.shape[1] - 1, down.size - 1) < height
        ):
            return 0, down.size
        first = ((-top).at_least(0) + (down.dilation - 1)) / down.dilation
        stop = (-top + top.code.i64(height + down.dilation - 1)) / down.dilation
        return first, stop.at_most(down.size)

    def _emit_tile(
        self,
        frame: Frame,
        corner: Sequence[Index],
        top: Index,
        taps: tuple[Vec | int, Vec | int],
        checks_columns: bool = False,
    ) -> None:
        code, across, width = frame.code, self.across, self.choice.channels
        batch, y, x = corner
        with each_tile(frame, self.out.shape[3], width) as (vector, channel):

            def weight(tap: Index) -> Vec:
                assert self.packed is not None
                position = (vector * (self.down.size * across.size + 1) + tap + 1) * width
                return code.load(frame.address(self.packed, [position]), "float", width)

            neutral = code.constant(-math.inf if self.combine == "max" else 0, "float", width)

            def read(line: Index, column: Index) -> Vec:
                is_inside = self._is_inside(code, column) if checks_columns else None
                column = Index(is_inside.select(column.value(code), 0)) if is_inside else column
                place = Place((batch, line, column, channel), 3, width)
                value = frame.value(self.source, place).repeat(width)
                return is_inside.select(value, neutral) if is_inside else value

            initial = weight(Index(None, -1)) if self.packed else neutral
            with code.loop(*taps, 1, [initial] * self.choice.pixels) as loop:
                line, sums = top + loop.index * self.down.dilation, loop.carried
                for first in range(0, across.size, _TAPS_AT_ONCE):
                    # In the order of the input, so that each element is loaded once.
                    uses = sorted(
                        (pixel * across.stride + tap * across.dilation, pixel, tap)
                        for tap in range(first, min(first + _TAPS_AT_ONCE, across.size))
                        for pixel in range(self.choice.pixels)
                    )
                    with code.scope():
                        for offset, pixel, tap in uses:
                            at = x * across.stride + (offset - across.before)
                            if at.variable is None and not 0 <= at.constant < self.source.shape[2]:
                                continue
                            value = read(line, at)
                            if self.combine == "weighted":
                                factor = weight(loop.index * across.size + tap)
                                sums[pixel] = value.fma(factor, sums[pixel])
                            elif self.combine == "sum":
                                sums[pixel] += value
                            else:
                                sums[pixel] = sums[pixel].at_least(value)
            places = (
                Place((batch, y, x + i, channel), 3, width) for i in range(self.choice.pixels)
            )
            frame.write_all(self.out, self.expr, zip(places, loop.carried, strict=True))

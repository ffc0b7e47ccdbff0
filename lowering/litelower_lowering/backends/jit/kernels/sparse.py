"""A float dense layer that skips the zeros among its weights.

Each lane is a pixel, so the tensors lie channel by channel, and a weight is one multiplication of
a row of pixels. A zero times infinity is NaN, so a tile whose inputs are not finite skips nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np

from litelower_lowering.backends.jit.codegen.frame import COLUMNS, Frame, Place
from litelower_lowering.backends.jit.codegen.ir import Index, Vec
from litelower_lowering.backends.jit.ir.views import View, table
from litelower_lowering.backends.jit.kernels.base import JitKernel, constant_view
from litelower_lowering.backends.jit.targets import Target
from litelower_models.graph import Array, Shape

_CHANNELS_IN_A_COLUMN = 16


class SparseWeights(NamedTuple):
    dense: View  # [channels, depth]
    # Where each channel's entries begin, and then the entries: a place in the depth, and a weight.
    entries: View

    @classmethod
    def of(cls, matrix: Array) -> SparseWeights:
        channels, places = np.nonzero(matrix)
        starts = len(matrix) + 1 + 2 * np.searchsorted(channels, np.arange(len(matrix) + 1))
        entries = np.stack([places.astype(np.int32), matrix[channels, places].view(np.int32)], 1)
        return cls(table(matrix), constant_view(np.append(starts.astype(np.int32), entries)))


class PixelTile(NamedTuple):
    pixels: int


@dataclass(eq=False)
class SparseProduct(JitKernel):
    """`out` is [pixels, channels] and `source` is [pixels, depth], with neighbouring pixels."""

    source: View
    weights: SparseWeights
    choice: PixelTile = field(init=False, repr=False)

    @property
    def tiles(self) -> Shape:
        return (self.choice.pixels,)

    def inputs(self) -> list[View]:
        return [self.source, *self.weights]

    def change_views(self, change: Callable[[View], View]) -> None:
        super().change_views(change)
        self.source = change(self.source)

    def operations(self) -> int:
        return self.out.shape[0] * self.weights.entries.size

    def columns(self) -> int:
        return -(-self.out.shape[1] // _CHANNELS_IN_A_COLUMN)

    def candidates(self, target: Target) -> list[PixelTile]:
        pixels, lanes = self.out.shape[0], target.lanes
        tiles = {min(vectors * lanes, pixels) for vectors in range(4, 9)}
        return [
            PixelTile(n)
            for n in sorted(tiles, key=lambda n: -(-pixels // n) * (-(-n // lanes) + 1))
        ]

    def steady_choice(self, target: Target) -> PixelTile:
        return PixelTile(min(self.out.shape[0] // target.lanes, 4) * target.lanes)

    def open_axes(self, view: View) -> tuple[Collection[int], Collection[int]]:
        return ((), ()) if view in self.weights else ((0,), (1,))

    def emit(self, frame: Frame) -> None:
        code, lanes, (channels, depth) = frame.code, frame.target.lanes, self.weights.dense.shape
        starts = [
            min(start, self.choice.pixels - lanes) for start in range(0, self.choice.pixels, lanes)
        ]
        zeros = [code.constant(0, "float", lanes)] * len(starts)
        first, stop = (end * _CHANNELS_IN_A_COLUMN for end in frame.range(COLUMNS))

        def places(channel: Index) -> list[Place]:
            return [Place((pixel + start, channel), 0, lanes) for start in starts]

        def added(sums: Sequence[Vec], place: Index, weight: Vec) -> list[Vec]:
            inputs = (frame.value(self.source, each) for each in places(place))
            return [
                x.fma(weight.repeat(lanes), total) for x, total in zip(inputs, sums, strict=True)
            ]

        def entry(at: Index, element: str = "i32") -> Vec:
            return code.load(frame.address(self.weights.entries, [at]), element)

        with self.each_row(frame) as row:
            (pixel,) = self.corner(row)
            with code.loop(0, depth, 1, zeros) as scan:
                scan.carried = added(scan.carried, scan.index, code.constant(0, "float"))
            is_odd = reduce(Vec.__add__, scan.carried).compare("ne", 0).any()
            with code.loop(first, stop.at_most(channels)) as channel:
                begin, end = (entry(channel.index + i).resize("i64") for i in (0, 1))
                with code.when(begin.compare("slt", end), zeros) as sums:
                    with code.loop(begin, end, 2, zeros) as loop:
                        place = Index(entry(loop.index).resize("i64"))
                        loop.carried = added(loop.carried, place, entry(loop.index + 1, "float"))
                    sums[:] = loop.carried
                with code.when(is_odd, sums) as sums:
                    with code.loop(0, depth, 1, zeros) as loop:
                        weight = frame.value(
                            self.weights.dense, Place((channel.index, loop.index), 1, 1)
                        )
                        loop.carried = added(loop.carried, loop.index, weight)
                    sums[:] = loop.carried
                frame.write_all(self.out, self.expr, zip(places(channel.index), sums, strict=True))

"""Depthwise convolution of 8-bit values by the dot product, which takes several taps at once.

The rows that a tile reads are first interleaved on the stack, so that a lane holds one channel of
up to four rows. One instruction then does a column of taps, and two rows of outputs share the work
of interleaving. The padding is written there too, so the second phase has no edges.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from litelower_lowering.backends.jit.codegen.frame import ELEMENTS, Frame, Place
from litelower_lowering.backends.jit.codegen.ir import Index, Vec, join
from litelower_lowering.backends.jit.ir.views import View, table
from litelower_lowering.backends.jit.kernels import dots
from litelower_lowering.backends.jit.kernels.base import (
    balanced,
    each_tile,
    floor_power_of_two,
    packed_view,
    tile_ranges,
)
from litelower_lowering.backends.jit.kernels.window import WindowKernel
from litelower_lowering.backends.jit.targets import Target
from litelower_models.graph import Array, Shape

_STACK_BYTES = 20 * 1024  # within any level 1 cache
_FEWEST_COLUMNS = (
    8  # of outputs between two interleavings, or the shared columns are much of the work
)
_LARGEST_BYTE = 127


class DotTile(NamedTuple):
    rows: int
    pixels: int
    vectors: int
    channels: int  # that are interleaved together
    width: int  # of a vector of stored values, as they are interleaved
    columns: int  # the most outputs of a row that the stack has room for


class _Term(NamedTuple):
    """One dot product for each output: a column of taps, in one bundle of rows."""

    row: int
    bundle: int
    tap: int
    part: int  # of weights that one byte cannot hold


@dataclass(eq=False)
class DotWindow(WindowKernel):
    """`weights` gives integers, and `expr` is given int32 sums."""

    choice: DotTile = field(init=False, repr=False)  # type: ignore[assignment]
    terms: tuple[_Term, ...] = field(default=(), init=False)
    padding: View | None = field(default=None, init=False)  # stands for a row outside the image
    columns_at_once: int = field(default=0, init=False)

    @property
    def tiles(self) -> Shape:
        return 1, self.choice.rows

    def inputs(self) -> list[View]:
        return [*super().inputs(), *filter(None, [self.padding])]

    def weight_bytes(self) -> int:
        return self.packed.buffer.nbytes if self.packed else 0

    def cycles(self, target: Target) -> float:
        return super().cycles(target) / 2

    def _bundles(self, rows: int) -> list[list[int]]:
        """The rows that a tile reads, counted from its first, as lanes hold them."""
        down, size = self.down, 4 // self.source.buffer.item_bytes
        used = sorted(
            {r * down.stride + t * down.dilation for r in range(rows) for t in range(down.size)}
        )
        return [used[start : start + size] for start in range(0, len(used), size)]

    def _read_columns(self, outputs: int) -> int:
        return (
            (outputs - 1) * self.across.stride + (self.across.size - 1) * self.across.dilation + 1
        )

    def candidates(self, target: Target) -> list[DotTile]:  # type: ignore[override]
        _, height, length, channels = self.out.shape
        rows = 2 if height > 1 and (self.down.stride, self.down.dilation) == (1, 1) else 1
        column_bytes, widest = (
            4 * len(self._bundles(rows)),
            4 * target.lanes // self.source.buffer.item_bytes,
        )
        products = rows * self.across.size * len(self._bundles(1))
        counts = [
            n
            for n in (2, 3, 1)
            if n * target.lanes <= channels and (n < 3 or products * n <= target.registers // 2 + 2)
        ]
        vectors = min(counts, key=lambda n: -(-channels // (n * target.lanes)) * (n + 0.3))
        unit = vectors * target.lanes
        most = max(
            _STACK_BYTES // (column_bytes * self._read_columns(min(length, _FEWEST_COLUMNS))),
            widest,
            unit,
        )
        together = (
            channels if channels <= most else balanced(-(-channels // unit), most // unit) * unit
        )
        room = _STACK_BYTES // (column_bytes * together) - self._read_columns(1)
        columns = max(room // self.across.stride + 1, 4)
        # The fewest columns of the image that a stretch of outputs sees, at either end of a row.
        chunk, before = balanced(length, columns), self.across.before
        ends = (
            self._read_columns(chunk) - before,
            self.source.shape[2] + before - (length - chunk) * self.across.stride,
        )
        seen = min(*ends, self.source.shape[2]) if self._is_flat(together) else 1
        width = floor_power_of_two(min(widest, seen * together))
        is_held = products * vectors <= target.registers // 2 + 2  # the weights, in registers
        pixels = 1 if is_held else floor_power_of_two(min(chunk, target.registers // 8))
        return [DotTile(rows, pixels, vectors, together, width, columns)]

    def steady_choice(self, target: Target) -> DotTile:  # type: ignore[override]
        return self.candidates(target)[0]

    def _is_flat(self, together: int) -> bool:
        """Whether a stretch of a row is one run of memory."""
        return together == self.out.shape[-1] and self.source.strides[2] in (0, together)

    def apply(self, choice: DotTile, target: Target) -> Self:  # type: ignore[override]
        kernel, source = super(WindowKernel, self).apply(choice, target), self.source
        key = (
            choice.rows,
            choice.vectors,
            choice.channels,
            source.buffer.storage,
            source.buffer.zero,
            target.lanes,
        )
        kernel.terms, kernel.packed = self.shelf.get(key, lambda: kernel._pack(target))
        kernel.columns_at_once = max(balanced(self.out.shape[2], choice.columns), choice.pixels)
        length = (source.shape[2] - 1) * source.strides[2] + source.shape[3]
        kernel.padding = table(np.full(length, source.buffer.zero, source.buffer.storage))
        return kernel

    def opened(self, stand_in: Callable[[int, int], int]) -> Self:
        kernel = super().opened(stand_in)
        kernel.columns_at_once = stand_in(self.columns_at_once, 1)
        kernel.padding = self.padding and self.padding._replace(shape=(1,))
        return kernel

    def parameters(self) -> Hashable:
        return super().parameters(), self.terms, self.columns_at_once

    def _pack(self, target: Target) -> tuple[tuple[_Term, ...], View]:
        """For each tile of channels: its biases, and then a vector of weights for each term."""
        assert self.weights is not None
        buffer, down, (bias, *taps) = self.source.buffer, self.down, self.weights()
        left = np.array(taps).reshape(down.size, self.across.size, -1)
        bias, size = bias - buffer.zero * left.sum(axis=(0, 1)), 4 // buffer.item_bytes
        parts: list[Array] = []
        while not parts or left.any():
            parts.append(left.clip(-_LARGEST_BYTE - 1, _LARGEST_BYTE) if size == 4 else left)
            left = left - parts[-1]
        lanes: dict[_Term, Array] = {}
        for bundle, rows in enumerate(self._bundles(self.choice.rows)):
            for row, line, tap, part in np.ndindex(
                self.choice.rows, down.size, self.across.size, len(parts)
            ):
                is_used = not part or parts[part][line, tap].any()
                if is_used and (read := row * down.stride + line * down.dilation) in rows:
                    empty = np.zeros((bias.size, size), f"i{buffer.item_bytes}")
                    lane = lanes.setdefault(_Term(row, bundle, tap, part), empty)
                    lane[:, rows.index(read)] = parts[part][line, tap]
        words = np.array(
            [bias.astype(np.int32), *(lane.view(np.int32)[:, 0] for lane in lanes.values())]
        )
        width = self.choice.vectors * target.lanes
        starts = [
            chunk + start
            for chunk in tile_ranges(bias.size, self.choice.channels)[0]
            for start in tile_ranges(self.choice.channels, width)[0]
        ]
        ordered = words[:, np.add.outer(starts, np.arange(width))].swapaxes(0, 1)
        return tuple(lanes), packed_view(ordered)

    def emit(self, frame: Frame) -> None:
        writer = _DotWriter(self, frame)
        with (
            self.each_row(frame) as row,
            each_tile(frame, self.out.shape[2], self.columns_at_once) as (_, x),
            each_tile(frame, self.out.shape[3], self.choice.channels) as (chunk, channel),
        ):
            corner = (*self.corner(row), x, channel)
            writer.interleave(corner)
            writer.multiply(corner, chunk)


class _DotWriter:
    def __init__(self, kernel: DotWindow, frame: Frame) -> None:
        self._kernel, self._frame, self._code, self._tile = kernel, frame, frame.code, kernel.choice
        self._bundles = kernel._bundles(self._tile.rows)
        words = kernel._read_columns(self._tile.columns) * self._tile.channels
        self._stacks = [frame.code.reserve(4 * words) for _ in self._bundles]
        self._element = ELEMENTS[kernel.source.buffer.storage]

    def interleave(self, corner: Sequence[Index]) -> None:
        kernel, code, (batch, y, x, channel) = self._kernel, self._code, corner
        source, channels, width = kernel.source, self._tile.channels, self._tile.width
        left = (x * kernel.across.stride + -kernel.across.before).value(code)
        count = code.i64(kernel._read_columns(kernel.columns_at_once))
        first, stop = (-left).at_least(0), (code.i64(source.shape[2]) - left).at_most(count)
        for start, end in ((count.like(0), first), (stop, count)):
            self._fill(start, end)
        for stack, rows in zip(self._stacks, self._bundles, strict=True):
            lines = (y * kernel.down.stride + (row - kernel.down.before) for row in rows)
            starts = [self._row(batch, line, Index(left + first), channel) for line in lines]
            to = code.address(stack, Index(first) * channels, "i32")
            if kernel._is_flat(channels):
                self._weave(starts, to, (stop - first) * channels, width)
                continue
            with code.loop(0, stop - first) as column:
                moved = [
                    code.address(at, column.index * source.strides[2], self._element)
                    for at in starts
                ]
                self._weave(
                    moved, code.address(to, column.index * channels, "i32"), channels, width
                )

    def _row(self, batch: Index, line: Index, column: Index, channel: Index) -> Vec:
        kernel, frame = self._kernel, self._frame
        assert kernel.padding is not None
        is_inside = line.value(self._code).compare("ult", self._code.i64(kernel.source.shape[1]))
        inside = frame.address(kernel.source, [batch, line, column, channel])
        return is_inside.select(inside, frame.address(kernel.padding, []))

    def _fill(self, start: Vec, stop: Vec) -> None:
        code, buffer, lanes = self._code, self._kernel.source.buffer, self._frame.target.lanes
        zero = int(np.full(4 // buffer.item_bytes, buffer.zero, buffer.storage).view(np.int32)[0])
        with (
            code.when_before(start, stop),
            code.loop(start, stop) as column,
            each_tile(self._frame, self._tile.channels, lanes) as (_, channel),
        ):
            for stack in self._stacks:
                at = code.address(stack, column.index * self._tile.channels + channel, "i32")
                code.store(at, code.constant(zero, "i32", lanes))

    def _weave(self, rows: Sequence[Vec], to: Vec, count: Vec | int, width: int) -> None:
        """`count` values of each row, which are at least `width`."""
        code, size = self._code, 4 // self._kernel.source.buffer.item_bytes
        with code.loop(0, count, width) as loop:
            at = Index(loop.index.value(code).at_most(code.i64(count) - width))
            loaded = [
                code.load(code.address(row, at, self._element), self._element, width)
                for row in rows
            ]
            woven = _woven(self._frame.target, loaded + loaded[-1:] * (size - len(loaded)))
            for number, vector in enumerate(woven):
                code.store(code.address(to, at + number * (width // size), "i32"), vector)

    def multiply(self, corner: Sequence[Index], chunk: Index) -> None:
        kernel, frame, code, tile = self._kernel, self._frame, self._code, self._tile
        (batch, y, x, first), lanes, across = corner, frame.target.lanes, kernel.across
        width, vectors = tile.vectors * lanes, range(tile.vectors)
        storage = kernel.source.buffer.storage
        multiplier = dots.Dots(frame.target, storage, 1, tile.rows, False)
        with each_tile(frame, tile.channels, width) as (number, channel):
            start = (chunk * -(-tile.channels // width) + number) * (
                width * (len(kernel.terms) + 1)
            )

            def packed(place: int, vector: int) -> Vec:
                assert kernel.packed is not None
                address = frame.address(kernel.packed, [start + (place * width + vector * lanes)])
                return code.load(address, "i32", lanes)

            if tile.pixels == 1:  # they stay in registers
                for place, vector in np.ndindex(len(kernel.terms) + 1, tile.vectors):
                    packed(place, vector)
            with each_tile(frame, kernel.columns_at_once, tile.pixels) as (_, pixel):
                keys = list(np.ndindex(tile.rows, tile.pixels))
                sums = {key: [packed(0, vector) for vector in vectors] for key in keys}
                for vector in vectors:
                    for place, term in sorted(enumerate(kernel.terms, 1), key=lambda t: t[1][1:3]):
                        weights = packed(place, vector).bits_as(self._element)
                        for i in range(tile.pixels):
                            column = (pixel + i) * across.stride + term.tap * across.dilation
                            at = column * tile.channels + channel + vector * lanes
                            inputs = code.load(
                                code.address(self._stacks[term.bundle], at, "i32"), "i32", lanes
                            )
                            own = sums[term.row, i]
                            own[vector] = multiplier.multiply_add(own[vector], inputs, weights)
                results = (
                    (
                        Place(
                            (batch, y + row, x + pixel + i, first + channel + start * lanes),
                            3,
                            count * lanes,
                        ),
                        join(own[start : start + count]),
                    )
                    for (row, i), own in sums.items()
                    for start, count in (
                        [(0, 2), (2, 1)] if tile.vectors == 3 else [(0, tile.vectors)]
                    )
                )
                frame.write_all(kernel.out, kernel.expr, results)


def _woven(target: Target, rows: Sequence[Vec]) -> list[Vec]:
    """The rows' first elements, then their second ones and so on, in as many vectors as rows.

    x86 interleaves only within each 16 bytes, so each row's words are first moved to suit that.
    """
    count, pieces = len(rows), max(rows[0].lanes * 4 // len(rows) // 16, 1)
    words = [row.bits_as("i32") for row in rows]
    each = words[0].lanes // (pieces * count)  # words of a row in one piece of the result
    if pieces > 1:
        order = [
            (v * pieces + piece) * each + w
            for piece in range(pieces)
            for v in range(count)
            for w in range(each)
        ]
        words = [dots.pinned(target, row.pick(order)) for row in words]

    def unpack(first: Vec, second: Vec, element: str) -> list[Vec]:
        first, second = first.bits_as(element), second.bits_as(element)
        span = first.lanes // pieces
        return [
            first.pick(
                [
                    start + half + i + side
                    for start in range(0, first.lanes, span)
                    for i in range(span // 2)
                    for side in (0, first.lanes)
                ],
                second,
            )
            for half in (0, span // 2)
        ]

    if count == 2:
        return unpack(words[0], words[1], "i16")
    upper, lower = unpack(words[0], words[1], "i8"), unpack(words[2], words[3], "i8")
    return [*unpack(upper[0], lower[0], "i16"), *unpack(upper[1], lower[1], "i16")]

"""Attention for many queries, as in an encoder or a prefill.

Each lane is a query. Keys and values are then read one number at a time, so they may lie in any
order and are never copied, and the softmax needs no sum across lanes.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from litelower_lowering.backends.jit.codegen.frame import Frame, Place
from litelower_lowering.backends.jit.codegen.ir import Index, Vec, is_open, transpose
from litelower_lowering.backends.jit.ir.views import View
from litelower_lowering.backends.jit.kernels.attention import BLOCK, LOWEST_PEAK, Attention, Floats
from litelower_lowering.backends.jit.kernels.base import floor_power_of_two
from litelower_lowering.backends.jit.targets import Target
from litelower_models.graph import Shape

_LARGEST_STACK_BYTES = 2**16
_PEAKS, _TOTALS, _SKIPPED, _DECAYS = range(4)


class QueryTile(NamedTuple):
    vectors: int  # of queries
    lanes: int
    scalars: int  # keys, or elements of a value, whose sums are in registers together
    keys: int  # between two scalings of the sums


@dataclass(eq=False)
class TiledAttention(Attention):
    choice: QueryTile = field(init=False, repr=False)

    @property
    def tiles(self) -> Shape:
        return (*[1] * (len(self.out.shape) - 2), self.choice.vectors * self.choice.lanes)

    def candidates(self, target: Target) -> list[QueryTile]:
        rows, lanes, costs = self.out.shape[-2], target.lanes, target.costs
        fitting = _LARGEST_STACK_BYTES // (4 * lanes * (self.keys.shape[-1] + self.out.shape[-1]))
        # A taller tile skips fewer blocks.
        most = min(max(BLOCK // lanes, 2), 4) if self.ceilings else 4

        def tile(vectors: int) -> QueryTile:
            scalars = floor_power_of_two(
                min((target.registers - vectors - 1) // (vectors + target.by_lane), 8)
            )
            return QueryTile(vectors, lanes, scalars, BLOCK if self.ceilings else 2 * BLOCK)

        def cycles(tile: QueryTile) -> float:
            loads = tile.vectors + tile.scalars
            products = tile.vectors * tile.scalars / costs.products_per_cycle
            step = max(products + loads * costs.decode_cycles, costs.product_latency)
            return step / tile.scalars * -(-rows // (tile.vectors * lanes))

        return sorted(
            map(tile, range(1, max(min(rows // lanes, fitting, most), 1) + 1)), key=cycles
        )

    def steady_choice(self, target: Target) -> QueryTile:
        return max(tile for tile in self.candidates(target) if tile.vectors <= 2)

    def open_axes(self, view: View) -> tuple[Collection[int], Collection[int]]:
        is_by_key = view not in (self.queries, self.out, *self.expr.views())
        return range(len(self.out.shape) - 1 + is_by_key), range(len(view.shape))

    def emit(self, frame: Frame) -> None:
        writer = _Writer(self, frame)
        with self.each_row(frame) as row:
            writer.write(self.corner(row))


class _Writer:
    def __init__(self, kernel: TiledAttention, frame: Frame) -> None:
        self._kernel, self._frame, self._code, self._tile = kernel, frame, frame.code, kernel.choice
        width = kernel.tiles[-1]
        self._queries, self._sums, self._scores, self._state = (
            Floats(frame.code, rows, width)
            for rows in (kernel.keys.shape[-1], kernel.out.shape[-1], self._tile.keys, 4)
        )
        self._corner: Sequence[Index] = ()

    def write(self, corner: Sequence[Index]) -> None:
        kernel, code, state, size = self._kernel, self._code, self._state, self._tile.keys
        self._corner = corner
        for query, column, side in self._squares(kernel.queries.shape[-1]):
            places = (self._place(query + i, column, -1, side) for i in range(side))
            rows = [self._frame.value(kernel.queries, place).repeat(side) for place in places]
            for i, vector in enumerate(transpose(rows)):
                self._queries.put(column + i, query, vector)
        with kernel.attempts(self._frame) as attempt:
            for row, start in ((_PEAKS, LOWEST_PEAK), (_TOTALS, 0), (_SKIPPED, -math.inf)):
                state.put_row(row, self._filled(start))
            with code.loop(0, kernel.out.shape[-1]) as loop:
                self._sums.put_row(loop.index, self._filled(0))
            if whole := kernel.length // size:
                with (
                    code.when_before(0, whole),
                    code.loop(0, whole) as block,
                    code.when(self._is_seen(block.index, attempt[0])),
                ):
                    self._attend(block.index * size, size)
            if rest := kernel.length % size:
                with code.when_before(0, rest):
                    self._attend(Index(None, whole * size), rest)
            harms = map(kernel.has_weight, self._row(_SKIPPED), self._row(_PEAKS))
            attempt.append(reduce(lambda a, b: a.binary("or", b), harms).any())
        state.put_row(_TOTALS, [total.like(1) / total for total in self._row(_TOTALS)])
        for query, column, side in self._squares(kernel.out.shape[-1]):
            inverse = state.get(_TOTALS, query, side)
            rows = transpose(
                [self._sums.get(column + i, query, side) * inverse for i in range(side)]
            )
            places = (self._place(query + i, column, -1, side) for i in range(side))
            self._frame.write_all(kernel.out, kernel.expr, zip(places, rows, strict=True))

    def _squares(self, length: int) -> Iterator[tuple[Index, Index, int]]:
        """Inside loops over squares of a tile's rows: the first query and column, and the side."""
        side = math.gcd(length, self._tile.lanes)
        with (
            self._code.loop(0, self._kernel.tiles[-1], side) as queries,
            self._code.loop(0, length, side) as columns,
        ):
            yield queries.index, columns.index, side

    def _place(self, query: Index | int, column: Index, axis: int, width: int) -> Place:
        return Place([*self._corner[:-1], self._corner[-1] + query, column], axis, width)

    def _across(self, column: Index) -> list[Place]:
        """One column of all the tile's queries."""
        lanes = self._tile.lanes
        return [self._place(v * lanes, column, -2, lanes) for v in range(self._tile.vectors)]

    def _filled(self, number: float) -> list[Vec]:
        return [self._code.constant(number, "float", self._tile.lanes)] * self._tile.vectors

    def _row(self, number: int) -> list[Vec]:
        return self._state.get_row(number, self._tile.lanes)

    def _is_seen(self, block: Index, level: Vec) -> Vec:
        if (view := self._kernel.ceilings) is None:
            return self._code.constant(True, "i1")
        lanes = self._tile.lanes
        ceilings = [self._frame.value(view, place).repeat(lanes) for place in self._across(block)]
        is_seen = reduce(Vec.at_least, ceilings).compare("sge", level.repeat(lanes)).any()
        with self._code.when(is_seen.binary("xor", True)):
            self._state.put_row(_SKIPPED, list(map(Vec.at_least, self._row(_SKIPPED), ceilings)))
        return is_seen

    def _attend(self, first: Index, count: int) -> None:
        kernel, code, state, lanes = self._kernel, self._code, self._state, self._tile.lanes
        state.put_row(_DECAYS, self._row(_PEAKS))
        for start, size in self._groups(count):
            sums = self._products(
                self._filled(0) * size,
                self._queries,
                kernel.keys,
                -1,
                (first + start, Index()),
                kernel.keys.shape[-1],
            )
            peaks = self._row(_PEAKS)
            for i in range(size):
                scores = [
                    self._frame.evaluate(kernel.score, place, produced=sums.pop(0))
                    for place in self._across(first + start + i)
                ]
                self._scores.put_row(start + i, scores)
                peaks = list(map(Vec.at_least, peaks, scores))
            state.put_row(_PEAKS, peaks)
        peaks = self._row(_PEAKS)
        decays = list(map(kernel.weight, self._row(_DECAYS), peaks))
        state.put_row(_DECAYS, decays)
        with code.loop(0, count, 1, self._filled(0)) as loop:
            weights = list(map(kernel.weight, self._scores.get_row(loop.index, lanes), peaks))
            self._scores.put_row(loop.index, weights)
            loop.carried = list(map(Vec.__add__, loop.carried, weights))
        state.put_row(_TOTALS, list(map(Vec.fma, self._row(_TOTALS), decays, loop.carried)))
        for start, size in self._groups(kernel.out.shape[-1]):
            decays = self._row(_DECAYS)
            before = [
                total * decay
                for i in range(size)
                for total, decay in zip(self._sums.get_row(start + i, lanes), decays, strict=True)
            ]
            sums = self._products(before, self._scores, kernel.values, -2, (first, start), count)
            for i in range(size):
                self._sums.put_row(start + i, sums[i * len(decays) :][: len(decays)])

    def _groups(self, count: int) -> Iterator[tuple[Index, int]]:
        """The start and size of the register tiles that cover `count`, inside their loop."""
        size = self._tile.scalars
        if whole := count - count % size:
            with self._code.when_before(0, whole), self._code.loop(0, whole, size) as loop:
                yield loop.index, size
        if is_open(count):
            with self._code.when_before(whole, count), self._code.loop(whole, count) as loop:
                yield loop.index, 1
        elif whole < count:
            yield Index(None, whole), count - whole

    def _products(
        self,
        sums: list[Vec],
        rows: Floats,
        matrix: View,
        axis: int,
        corner: Sequence[Index],
        count: int,
    ) -> list[Vec]:
        """Add `count` rows, each times a matrix's elements. The matrix's `axis` is summed over."""

        code, lanes, other = self._code, self._tile.lanes, -3 - axis
        size = len(sums) // self._tile.vectors
        unroll = 1 if is_open(count) else math.gcd(count, 4 if self._frame.target.by_lane else 2)

        def scalar(start: Index, step: int, across: int) -> Vec:
            """Where a multiplication takes one lane, a load brings several."""
            offsets, width, lane = {axis: step, other: across}, 1, 0
            for each, extent in ((axis, unroll), (other, math.gcd(size, lanes))):
                if self._frame.target.by_lane and matrix.strides[each] == 1 and width == 1:
                    width, lane = extent, offsets[each] % extent
                    offsets[each] -= lane
            at = list(corner)
            at[axis], at[other] = at[axis] + start + offsets[axis], at[other] + offsets[other]
            address = self._frame.address(matrix, [*self._corner, *at])
            return code.load(address, "float", width).pick([lane] * lanes)

        with code.loop(0, count, unroll, sums) as loop:
            for step in range(unroll):
                vectors, totals = rows.get_row(loop.index + step, lanes), iter(loop.carried)
                loop.carried = [
                    scalar(loop.index, step, i).fma(vector, next(totals))
                    for i in range(size)
                    for vector in vectors
                ]
        return loop.carried

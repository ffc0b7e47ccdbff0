"""Attention for a few queries, as in a step of decoding, where reading the cache is the cost.

Vectors lie along whichever axis of the keys and the values is contiguous. The queries that share
them take turns over a span of keys, so that it is fetched from memory once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from litelower_lowering.backends.jit.codegen.frame import Frame, Place
from litelower_lowering.backends.jit.codegen.ir import Index, Vec, add_neighbours, join
from litelower_lowering.backends.jit.ir.views import View
from litelower_lowering.backends.jit.kernels.attention import BLOCK, LOWEST_PEAK, Attention, Floats
from litelower_lowering.execution.alignment import ALIGNMENT
from litelower_models.graph import Shape

_SPAN_BLOCKS = 8
_LINE = ALIGNMENT // 4
_PEAK, _TOTAL, _SKIPPED = range(3)


@dataclass(eq=False)
class RowAttention(Attention):
    @property
    def tiles(self) -> Shape:
        return (*[1] * (len(self.out.shape) - 2), self.out.shape[-2])

    def emit(self, frame: Frame) -> None:
        writer = _RowWriter(self, frame)
        with self.each_row(frame) as row:
            writer.write(self.corner(row)[:-1])


class _RowWriter:
    def __init__(self, kernel: RowAttention, frame: Frame) -> None:
        self._kernel, self._frame, self._code = kernel, frame, frame.code
        self._rows, self._width = kernel.out.shape[-2:]
        self._sums = Floats(frame.code, self._rows, self._width)
        self._state = Floats(frame.code, self._rows, 3)
        self._scores = Floats(frame.code, 1, _SPAN_BLOCKS * BLOCK)

    def write(self, batch: Sequence[Index]) -> None:
        kernel, code, state, lanes = self._kernel, self._code, self._state, self._frame.target.lanes
        (blocks, rest), step = divmod(kernel.length, BLOCK), math.gcd(self._width, lanes)
        with kernel.attempts(self._frame) as attempt:
            with code.loop(0, self._rows) as row:
                starts = (code.constant(n, "float") for n in (LOWEST_PEAK, 0, -math.inf))
                state.put_row(row.index, list(starts))
                with code.loop(0, self._width, step) as column:
                    self._sums.put(row.index, column.index, code.constant(0, "float", step))
            if blocks:
                with code.loop(0, blocks, _SPAN_BLOCKS) as span, code.loop(0, self._rows) as row:
                    at = [*batch, row.index]
                    ends = (
                        span.index.value(code),
                        (span.index + _SPAN_BLOCKS).at_most(blocks).value(code),
                    )
                    first, stop = self._seen(at, *ends, attempt[0])
                    with code.when(first.compare("slt", stop)):
                        self._attend(at, Index(first * BLOCK), (stop - first) * BLOCK, BLOCK)
            with code.loop(0, self._rows, 1, [code.constant(False, "i1")]) as row:
                if rest:
                    self._attend([*batch, row.index], Index(None, blocks * BLOCK), rest, rest)
                peak, _, skipped = state.get_row(row.index, 1)
                row.carried = [row.carried[0].binary("or", kernel.has_weight(skipped, peak))]
            attempt += row.carried
        with code.loop(0, self._rows) as row:
            total = state.get(row.index, _TOTAL, 1)
            inverse = (total.like(1) / total).repeat(step)
            with code.loop(0, self._width, step) as column:
                result = self._sums.get(row.index, column.index, step) * inverse
                place = Place([*batch, row.index, column.index], -1, step)
                self._frame.write(kernel.out, kernel.expr, place, result)

    def _seen(self, at: Sequence[Index], start: Vec, stop: Vec, level: Vec) -> tuple[Vec, Vec]:
        """The range of a span's blocks that holds all those which a query may see."""
        if (view := self._kernel.ceilings) is None:
            return start, stop
        skipped = self._state.get(at[-1], _SKIPPED, 1)
        with self._code.loop(start, stop, 1, [stop, start, skipped]) as loop:
            (first, end, skipped), block = loop.carried, loop.index.value(self._code)
            ceiling = self._frame.value(view, Place([*at, loop.index], -1, 1))
            is_seen = ceiling.compare("sge", level)
            loop.carried = [
                is_seen.select(first.at_most(block), first),
                is_seen.select(block + 1, end),
                is_seen.select(skipped, skipped.at_least(ceiling)),
            ]
        self._state.put(at[-1], _SKIPPED, loop.carried[2])
        return loop.carried[0], loop.carried[1]

    def _attend(self, at: Sequence[Index], first: Index, count: Vec | int, unit: int) -> None:
        """For one query and `count` keys, which is a multiple of `unit`."""
        kernel, frame, code, row = self._kernel, self._frame, self._code, at[-1]
        depth, step = kernel.queries.shape[-1], math.gcd(unit, frame.target.lanes)
        before = self._state.get(row, _PEAK, 1)

        def query(start: Index, lanes: int) -> Vec:
            return frame.value(kernel.queries, Place([*at, start], -1, lanes)).repeat(lanes)

        with code.loop(0, count, step, [before.repeat(step)]) as keys:
            key = first + keys.index
            with code.when(row.value(code).compare("eq", 0)):
                self._fetch(kernel.values, at, key, step)
            products = self._product(
                kernel.keys, [*at, key, Index()], -1, (depth, depth), query, step
            )
            scores = frame.evaluate(kernel.score, Place([*at, key], -1, step), produced=products)
            self._scores.put(0, keys.index, scores)
            keys.carried = [keys.carried[0].at_least(scores)]
        peak = keys.carried[0].fold(Vec.at_least)
        decay = kernel.weight(before, peak)
        with code.loop(0, count, step, [code.constant(0, "float", step)]) as keys:
            weights = kernel.weight(self._scores.get(0, keys.index, step), peak.repeat(step))
            self._scores.put(0, keys.index, weights)
            keys.carried = [keys.carried[0] + weights]
        total = self._state.get(row, _TOTAL, 1).fma(decay, keys.carried[0].fold(Vec.__add__))
        self._state.put_row(row, [peak, total])
        registers = 1 if kernel.values.strides[-2] == 1 else 4
        lanes = math.gcd(self._width, registers * frame.target.lanes)
        with code.loop(0, self._width, lanes) as column:
            more = self._product(
                kernel.values, [*at, first, column.index], -2, (count, unit),
                lambda start, lanes: self._scores.get(0, start, lanes), lanes,
            )  # fmt: skip
            kept = self._sums.get(row, column.index, lanes)
            self._sums.put(row, column.index, kept.fma(decay.repeat(lanes), more))

    def _product(
        self,
        matrix: View,
        corner: Sequence[Index],
        axis: int,
        length: tuple[Vec | int, int],
        factors: Callable[[Index, int], Vec],
        lanes: int,
    ) -> Vec:
        """A vector times a matrix, summed along `axis`, for `lanes` places along the other one.

        `length` has the number of terms, and a number that divides it.
        """
        frame, code, other, (count, unit) = self._frame, self._code, -3 - axis, length

        def read(along: Index, across: int, direction: int, width: int) -> Vec:
            at = list(corner)
            at[axis], at[other] = at[axis] + along, at[other] + across
            return frame.value(matrix, Place(at, direction, width)).repeat(width)

        if matrix.strides[axis] == 1:
            step = math.gcd(unit, frame.target.lanes)
            with code.loop(0, count, step, [code.constant(0, "float", step)] * lanes) as loop:
                vector = factors(loop.index, step)
                loop.carried = [
                    read(loop.index, i, axis, step).fma(vector, total)
                    for i, total in enumerate(loop.carried)
                ]
            return add_neighbours(join(loop.carried), step)
        step = math.gcd(unit, 2 if lanes > frame.target.lanes else 4)  # sums that hide latency
        with code.loop(0, count, step, [code.constant(0, "float", lanes)] * step) as loop:
            loop.carried = [
                read(loop.index + i, 0, other, lanes).fma(
                    factors(loop.index + i, 1).repeat(lanes), total
                )
                for i, total in enumerate(loop.carried)
            ]
        return reduce(Vec.__add__, loop.carried)

    def _fetch(self, matrix: View, at: Sequence[Index], first: Index, count: int) -> None:
        """Ask for what some keys have in a matrix."""
        by_key, by_column = (_LINE if stride == 1 else 1 for stride in matrix.strides[-2:])
        with self._code.loop(0, matrix.shape[-1], 4 * by_column) as loop:
            for key in range(0, count, by_key):
                for column in range(0, min(4 * by_column, matrix.shape[-1]), by_column):
                    place = [*at, first + key, loop.index + column]
                    self._code.prefetch(self._frame.address(matrix, place))

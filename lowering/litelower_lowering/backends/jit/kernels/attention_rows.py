"""Attention for a few queries, as in a step of decoding, where reading the cache is the cost.

Vectors lie along whichever axis of the keys and the values is contiguous. Each is loaded once for
all of a tile's queries, so the arithmetic hides behind the stream from memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce

from litelower_lowering.backends.jit.codegen.frame import Frame, Place
from litelower_lowering.backends.jit.codegen.ir import Index, Vec, add_neighbours, join
from litelower_lowering.backends.jit.ir.views import View
from litelower_lowering.backends.jit.kernels.attention import BLOCK, LOWEST_PEAK, Attention, Floats
from litelower_lowering.backends.jit.kernels.base import balanced, floor_power_of_two
from litelower_lowering.backends.jit.targets import Target
from litelower_models.graph import Shape

_SPAN_BLOCKS = 32  # whose scores are on the stack together
_MOST_QUERIES = 4
_MOST_STREAMS = 4
_LEAD = 8  # how many lines of a matrix ahead it is asked for
_PEAK, _TOTAL, _SKIPPED = range(3)

# Gives each query's factors, from a place in the sum on, in so many lanes.
_Factors = Callable[[Index, int], list[Vec]]


@dataclass(eq=False)
class RowAttention(Attention):
    choice: int = field(init=False, repr=False)  # how many queries a tile has

    @property
    def tiles(self) -> Shape:
        return (*[1] * (len(self.out.shape) - 2), self.choice)

    def candidates(self, target: Target) -> list[int]:
        return [balanced(self.out.shape[-2], _MOST_QUERIES)]

    def emit(self, frame: Frame) -> None:
        with self.each_row(frame) as row:
            _RowWriter(self, frame, self.corner(row)).write()


class _RowWriter:
    def __init__(self, kernel: RowAttention, frame: Frame, corner: Sequence[Index]) -> None:
        self._kernel, self._frame, self._code = kernel, frame, frame.code
        self._queries = [[*corner[:-1], corner[-1] + row] for row in range(kernel.choice)]
        self._rows, self._width = range(kernel.choice), kernel.out.shape[-1]
        self._sums, self._state, self._scores = (
            Floats(frame.code, kernel.choice, width)
            for width in (self._width, 3, _SPAN_BLOCKS * BLOCK)
        )
        # How many vectors of sums each query may have in registers.
        spare = (frame.target.registers - 1) // kernel.choice - 1
        self._vectors = floor_power_of_two(min(spare, _MOST_STREAMS))

    def write(self) -> None:
        kernel, code, state, lanes = self._kernel, self._code, self._state, self._frame.target.lanes
        (blocks, rest), step = divmod(kernel.length, BLOCK), math.gcd(self._width, lanes)
        with kernel.attempts(self._frame) as attempt:
            starts = [code.constant(n, "float") for n in (LOWEST_PEAK, 0, -math.inf)]
            for row in self._rows:
                state.put_row(row, starts)
                with code.loop(0, self._width, step) as column:
                    self._sums.put(row, column.index, code.constant(0, "float", step))
            if blocks:
                with code.loop(0, blocks, _SPAN_BLOCKS) as span:
                    end = (span.index + _SPAN_BLOCKS).at_most(blocks).value(code)
                    first, stop = self._seen(span.index.value(code), end, attempt[0])
                    with code.when_before(first, stop):
                        self._attend(Index(first * BLOCK), (stop - first) * BLOCK, BLOCK)
            if rest:
                self._attend(Index(None, blocks * BLOCK), rest, rest)
            harms = map(kernel.has_weight, self._each(_SKIPPED), self._each(_PEAK))
            attempt.append(reduce(lambda a, b: a.binary("or", b), harms))
        inverses = [(total.like(1) / total).repeat(step) for total in self._each(_TOTAL)]
        with code.loop(0, self._width, step) as column:
            for row, at, inverse in zip(self._rows, self._queries, inverses, strict=True):
                result = self._sums.get(row, column.index, step) * inverse
                place = Place([*at, column.index], -1, step)
                self._frame.write(kernel.out, kernel.expr, place, result)

    def _each(self, number: int) -> list[Vec]:
        """That number of each query's state."""
        return [self._state.get(row, number, 1) for row in self._rows]

    def _seen(self, start: Vec, stop: Vec, level: Vec) -> tuple[Vec, Vec]:
        """The range of a span's blocks that holds all those which some query may see."""
        if (view := self._kernel.ceilings) is None:
            return start, stop
        with self._code.loop(start, stop, 1, [stop, start, *self._each(_SKIPPED)]) as loop:
            (first, end, *skipped), block = loop.carried, loop.index.value(self._code)
            places = (Place([*at, loop.index], -1, 1) for at in self._queries)
            ceilings = [self._frame.value(view, place) for place in places]
            is_seen = reduce(Vec.at_least, ceilings).compare("sge", level)
            loop.carried = [
                is_seen.select(first.at_most(block), first),
                is_seen.select(block + 1, end),
                *map(is_seen.select, skipped, map(Vec.at_least, skipped, ceilings)),
            ]
        for row, highest in enumerate(loop.carried[2:]):
            self._state.put(row, _SKIPPED, highest)
        return loop.carried[0], loop.carried[1]

    def _attend(self, first: Index, count: Vec | int, unit: int) -> None:
        """For `count` keys, which is a multiple of `unit`."""
        kernel, frame, code, before = self._kernel, self._frame, self._code, self._each(_PEAK)
        depth, step = kernel.queries.shape[-1], math.gcd(unit, frame.target.lanes)

        def queries(start: Index, lanes: int) -> list[Vec]:
            places = (Place([*at, start], -1, lanes) for at in self._queries)
            return [frame.value(kernel.queries, place).repeat(lanes) for place in places]

        def weights(start: Index, lanes: int) -> list[Vec]:
            return [self._scores.get(row, start, lanes) for row in self._rows]

        with code.loop(0, count, step, [peak.repeat(step) for peak in before]) as keys:
            key = first + keys.index
            products = self._product(kernel.keys, (key, Index()), -1, (depth, depth), queries, step)
            for row, at, product in zip(self._rows, self._queries, products, strict=True):
                scores = frame.evaluate(kernel.score, Place([*at, key], -1, step), produced=product)
                self._scores.put(row, keys.index, scores)
                keys.carried[row] = keys.carried[row].at_least(scores)
        peaks = [highest.fold(Vec.at_least) for highest in keys.carried]
        decays = list(map(kernel.weight, before, peaks))
        with code.loop(0, count, step, [code.constant(0, "float", step)] * len(peaks)) as keys:
            for row, scores in enumerate(weights(keys.index, step)):
                powers = kernel.weight(scores, peaks[row].repeat(step))
                self._scores.put(row, keys.index, powers)
                keys.carried[row] += powers
        for row, total in enumerate(self._each(_TOTAL)):
            added = keys.carried[row].fold(Vec.__add__)
            self._state.put_row(row, [peaks[row], total.fma(decays[row], added)])
        is_along = kernel.values.strides[-2] == 1
        lanes = math.gcd(self._width, self._vectors * (1 if is_along else frame.target.lanes))
        with code.loop(0, self._width, lanes) as column:
            corner = first, column.index
            more = self._product(kernel.values, corner, -2, (count, unit), weights, lanes)
            for row, decay in enumerate(decays):
                kept = self._sums.get(row, column.index, lanes)
                self._sums.put(row, column.index, kept.fma(decay.repeat(lanes), more[row]))

    def _product(
        self,
        matrix: View,
        corner: Sequence[Index],
        axis: int,
        length: tuple[Vec | int, int],
        factors: _Factors,
        lanes: int,
    ) -> list[Vec]:
        """Vectors times a matrix, summed along `axis`, for `lanes` places along the other one.

        `length` has the number of terms, and a number that divides it.
        """
        frame, code, other, (count, unit) = self._frame, self._code, -3 - axis, length
        is_along = matrix.strides[axis] == 1
        ahead = (_LEAD if is_along else 2 * lanes) * matrix.strides[other]

        def read(along: Index, across: int, width: int) -> Vec:
            at = [*self._queries[0], *corner]
            at[axis], at[other] = at[axis] + along, at[other] + across
            code.prefetch(frame.address(matrix, at, ahead))
            return frame.value(matrix, Place(at, axis if is_along else other, width)).repeat(width)

        if not is_along:
            # Several sums for each query hide the latency of adding.
            step = math.gcd(unit, max(self._vectors * frame.target.lanes // lanes // 2, 1), 4)
            zeros = [code.constant(0, "float", lanes)] * (step * len(self._rows))
            with code.loop(0, count, step, zeros) as loop:
                for turn in range(step):
                    loaded = read(loop.index + turn, 0, lanes)
                    for row, factor in enumerate(factors(loop.index + turn, 1)):
                        at = row * step + turn
                        loop.carried[at] = loaded.fma(factor.repeat(lanes), loop.carried[at])
            return [reduce(Vec.__add__, loop.carried[row * step :][:step]) for row in self._rows]
        step, streams = math.gcd(unit, frame.target.lanes), min(self._vectors, lanes)
        early = min(streams, step)  # lanes that are added up at once, to free their registers
        parts: list[list[Vec]] = [[] for _ in self._rows]
        for start in range(0, lanes, streams):
            zeros = [code.constant(0, "float", step)] * (streams * len(self._rows))
            with code.loop(0, count, step, zeros) as loop:
                vectors = factors(loop.index, step)
                for stream in range(streams):
                    loaded = read(loop.index, start + stream, step)
                    for row, vector in enumerate(vectors):
                        at = row * streams + stream
                        loop.carried[at] = loaded.fma(vector, loop.carried[at])
            for row, own in enumerate(parts):
                own.append(add_neighbours(join(loop.carried[row * streams :][:streams]), early))
        return [add_neighbours(join(own), step // early) for own in parts]

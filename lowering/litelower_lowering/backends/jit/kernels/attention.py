"""Attention as one kernel: softmax(score(Q K')) V, without the scores ever reaching memory.

Keys are taken a few at a time, and the running sums are scaled down whenever a higher score comes.
A block of keys that the mask hides from all of a tile's queries is never read. If a query then
turns out to see nothing else, so that hidden keys would have had weight, the tile is done again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from litelower_lowering.backends.jit.codegen import elementary
from litelower_lowering.backends.jit.codegen.frame import Frame
from litelower_lowering.backends.jit.codegen.ir import Function, Index, Vec
from litelower_lowering.backends.jit.ir.expressions import Expr
from litelower_lowering.backends.jit.ir.views import View
from litelower_lowering.backends.jit.kernels.base import JitKernel

BLOCK = 32  # keys that are skipped together
HIDDEN = -1000.0  # a block whose scores cannot pass this is skipped
LOWEST_PEAK = float(np.finfo(np.float32).min)  # not -inf, which could not be subtracted from itself
_WEIGHTLESS = 104.0  # so far below the peak, a score's exponential is zero


@dataclass(eq=False)
class Attention(JitKernel):
    """All views begin with [batch..., rows]. A row is a query; rows share their keys and values.

    `queries` goes on with [depth], `keys` with [keys, depth], `values` with [keys, width] and `out`
    with [width]. `score` turns a product into what the softmax sees, by views that go on with
    [keys]. `ceilings` goes on with [whole blocks], and has the most that a score there can be.
    """

    queries: View
    keys: View
    values: View
    score: Expr
    factor: float
    ceilings: View | None

    def inputs(self) -> list[View]:
        ceilings = [self.ceilings] if self.ceilings else []
        return [self.queries, self.keys, self.values, *ceilings, *self.score.views()]

    def expressions(self) -> list[Expr]:
        return [self.expr, self.score]

    def change_views(self, change: Callable[[View], View]) -> None:
        super().change_views(change)
        self.queries, self.keys, self.values = map(change, (self.queries, self.keys, self.values))
        self.score, self.ceilings = (
            self.score.with_views(change),
            self.ceilings and change(self.ceilings),
        )

    def parameters(self) -> Hashable:
        return self.factor

    def operations(self) -> int:
        return 2 * (self.keys.size + self.values.size)

    @property
    def length(self) -> int:
        return self.keys.shape[-2]

    def weight(self, score: Vec, peak: Vec) -> Vec:
        below = score - peak
        return elementary.exp_of_negative(below if self.factor == 1 else below * self.factor)

    def has_weight(self, ceiling: Vec, peak: Vec) -> Vec:
        """Whether a skipped score could have counted beside this peak."""
        return ((peak - ceiling) * self.factor).compare("sgt", _WEIGHTLESS).binary("xor", True)

    @contextmanager
    def attempts(self, frame: Frame) -> Iterator[list[Vec]]:
        """Gives the level below which blocks are skipped. Append whether that did any harm."""
        level = frame.code.constant(HIDDEN, "float")
        if self.ceilings is None:
            yield [level]
            return
        with frame.code.repeat([level]) as state:
            yield state
            is_first = state[0].compare("eq", HIDDEN)
            state[:] = [level.like(-math.inf), state[1].binary("and", is_first)]


class Floats:
    """An array on the stack, of rows that are `width` long."""

    def __init__(self, code: Function, rows: int, width: int) -> None:
        self._code, self._width, self._start = code, width, code.reserve(4 * rows * width)

    def get(self, row: Index | int, column: Index | int, lanes: int) -> Vec:
        return self._code.load(self._address(row, column), "float", lanes, changes=True)

    def put(self, row: Index | int, column: Index | int, value: Vec) -> None:
        self._code.store(self._address(row, column), value)

    def get_row(self, row: Index | int, lanes: int) -> list[Vec]:
        return [self.get(row, column, lanes) for column in range(0, self._width, lanes)]

    def put_row(self, row: Index | int, vectors: Sequence[Vec]) -> None:
        for number, vector in enumerate(vectors):
            self.put(row, number * vector.lanes, vector)

    def _address(self, row: Index | int, column: Index | int) -> Vec:
        start = self._code.address(self._start, (Index() + row) * self._width, "float")
        return self._code.address(start, Index() + column, "float")

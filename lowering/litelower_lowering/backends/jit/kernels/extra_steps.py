"""Products that a contraction's packed weights have no room for, listed for each block of channels.

The list begins with where each block's entries begin. An entry has a vector's room for the step's
place in the source and its number, and then its weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from litelower_lowering.backends.jit.codegen.frame import Frame
from litelower_lowering.backends.jit.codegen.ir import Index, Vec
from litelower_lowering.backends.jit.ir.views import View
from litelower_lowering.backends.jit.kernels.base import constant_view
from litelower_lowering.execution.alignment import aligned_zeros
from litelower_models.graph import Array, Shape

# Takes the sums, the step's place in the source, its number and its vectors of weights.
_AddStep = Callable[[list[Vec], Index, Index, list[Vec]], list[Vec]]


class ExtraSteps(NamedTuple):
    block_count: int
    blocks: Array
    numbers: Array
    weights: Array  # int32 [entries, vectors, lanes]

    def listed(self, counts: Shape, strides: Shape) -> View:
        """For a source in which steps lie so. Its shape is no part of the code."""
        order, (entries, vectors, lanes) = (
            np.argsort(self.blocks, kind="stable"),
            self.weights.shape,
        )
        firsts = np.searchsorted(self.blocks[order], np.arange(self.block_count + 1))
        head, entry_words = firsts.size + -firsts.size % lanes, (1 + vectors) * lanes
        packed = aligned_zeros(4 * (head + entries * entry_words)).view(np.int32)
        packed[: firsts.size] = head + firsts * entry_words
        rows = packed[head:].reshape(entries, 1 + vectors, lanes)
        rows[:, 0, 0] = np.dot(strides, np.unravel_index(self.numbers[order], counts))
        rows[:, 0, 1], rows[:, 1:] = self.numbers[order], self.weights[order]
        return constant_view(packed)._replace(shape=(1,))


def add_extra_steps(
    frame: Frame, listed: View, block: Index, vectors: int, sums: list[Vec], add: _AddStep
) -> list[Vec]:
    code, lanes = frame.code, frame.target.lanes

    def number(at: Index) -> Vec:
        return code.load(frame.address(listed, [at]), "i32").resize("i64")

    start, stop = number(block), number(block + 1)
    with code.when(start.compare("slt", stop), sums) as result:
        with code.loop(start, stop, (1 + vectors) * lanes, result) as entry:
            places = (
                frame.address(listed, [entry.index + (1 + v) * lanes]) for v in range(vectors)
            )
            weights = [code.load(place, "i8", 4 * lanes) for place in places]
            place, step = (Index(number(entry.index + word)) for word in (0, 1))
            entry.carried = add(entry.carried, place, step, weights)
        result[:] = entry.carried
    return result

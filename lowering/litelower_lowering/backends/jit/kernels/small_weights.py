"""A quicker contraction of bytes for AVX2, where the weights are mostly small.

vpmaddubsw multiplies twice as many values as vpmaddwd, but its 16-bit sums saturate. They cannot if
the positive weights that meet in one sum add up to at most 127, and the negative ones likewise. So
weights are cut down until they do, and what was cut off is added in extra steps. The result is
exact for any weights. It pays where few steps are extra, as with one scale for a whole filter.

A step is one or two quads of inputs. The first two products of each quad meet in one 16-bit sum,
and the last two in another.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from litelower_lowering.backends.jit.frame import Frame
from litelower_lowering.backends.jit.ir import Index, Vec
from litelower_lowering.backends.jit.kernels.base import balanced, constant_view
from litelower_lowering.backends.jit.kernels.contraction import Contraction
from litelower_lowering.backends.jit.kernels.packing import Filter, aligned_zeros
from litelower_lowering.backends.jit.kernels.tiling import Tile
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.backends.jit.views import View
from litelower_models.graph import Array

_LANES, _VECTORS = 8, 2
_WIDTH = _LANES * _VECTORS
_LARGEST_SUM = 127
_SAMPLED_BLOCKS = 4
# By the quads in a step: the rows of a tile, and how much quicker than vpmaddwd a step is.
_ROWS, _GAINS = {1: 5, 2: 4}, {1: 1.2, 2: 1.42}
_SETUP_DEPTH = 4  # what looking for extra steps costs, in inputs


def best_quads(target: Target, weights: Array, zero_point: int) -> int:
    """For int8 weights of [channels, depth], judged by a few blocks. 0 where it does not pay."""
    blocks, depth = len(weights) // _WIDTH, weights.shape[1]
    if not target.has_separate_add or not blocks:
        return 0
    sample = weights[: blocks * _WIDTH].reshape(blocks, _WIDTH, -1)[
        :: -(-blocks // _SAMPLED_BLOCKS)
    ]
    costs = {0: float(depth)}
    for quads, gain in _GAINS.items():
        is_extra = _is_too_large(_in_steps(sample, zero_point, quads)).any(axis=1)
        costs[quads] = 4 * quads * is_extra.shape[1] * (1 + is_extra.mean()) / gain + _SETUP_DEPTH
    return min(costs, key=costs.__getitem__)


@dataclass(eq=False)
class SmallWeights(Contraction):
    """For one group, with the depth in one run."""

    quads: int = field(kw_only=True)
    # For each block of channels, where its extra steps begin. Each of those is its place in the
    # source, in a vector's room, and its weights.
    extras: View | None = field(default=None, init=False)

    def inputs(self) -> list[View]:
        return [*super().inputs(), *([self.extras] if self.extras else [])]

    def parameters(self) -> Hashable:
        return super().parameters(), self.quads, self.extras is None

    def prepare(self, target: Target) -> None:
        weights, buffer = self.weights, self.source.buffer
        assert isinstance(weights, Filter)
        channels, depth = self.out.shape[-1], self.source.shape[-1]
        steps = _in_steps(weights.values().reshape(channels, depth), weights.zero_point, self.quads)
        rest = _cut_off(steps)
        # Packing takes from the bias only the zero point's products with the weights that are left.
        bias = -buffer.zero * rest.reshape(channels, -1).sum(axis=1, dtype=np.int64)
        bias += 0 if weights.bias is None else weights.bias[0]
        self.weights = Filter(lambda: steps.astype(np.int8).reshape(1, channels, -1), bias[None])
        buffer.slack = max(buffer.slack, steps[0].size - depth)
        super().prepare(target)
        self.extras = _pack_extras(rest)

    def packed_run(self) -> int:
        return self.source.shape[-1] + -self.source.shape[-1] % (4 * self.quads)

    def choose_tile(self, target: Target, pixels: Sequence[int]) -> Tile:
        return Tile(balanced(pixels[-1], _ROWS[self.quads]), _VECTORS, 1, False)

    def emit_sums(
        self,
        frame: Frame,
        pixels: Sequence[Sequence[Index]],
        column: tuple[Index, Index],
        sums: list[Vec],
        factors: Callable[[Index], Iterator[Vec]],
    ) -> list[Vec]:
        code, extras, quads = frame.code, self.extras, range(self.quads)
        vectors = range(len(sums) // len(pixels))

        def add_step(sums: list[Vec], start: Index, weights: Sequence[Sequence[Vec]]) -> list[Vec]:
            updated: list[Vec] = []
            for pixel in pixels:
                places = (frame.address(self.source, pixel, start + 4 * quad) for quad in quads)
                inputs = [code.load(place, "i32").repeat(_LANES).bits_as("i8") for place in places]
                for vector in vectors:
                    pairs = ((inputs[quad], weights[quad][vector]) for quad in quads)
                    products = (code.call("llvm.x86.avx2.pmadd.ub.sw", p, "i16", 16) for p in pairs)
                    short = reduce(Vec.__add__, products)
                    wide = code.call(
                        "llvm.x86.avx2.pmadd.wd", [short, short.like(1)], "i32", _LANES
                    )
                    updated.append(sums[len(updated)] + wide)
            return updated

        with code.loop(0, self.packed_run() // 4, self.quads, sums) as loop:
            weights = [list(factors(loop.index + quad)) for quad in quads]
            loop.carried = add_step(loop.carried, loop.index * 4, weights)
        if extras is None:
            return loop.carried

        def number(at: Index) -> Vec:
            return code.load(frame.address(extras, [at]), "i32").resize("i64")

        def vector(at: Index) -> Vec:
            return code.load(frame.address(extras, [at]), "i8", 4 * _LANES)

        start, stop = number(column[1]), number(column[1] + 1)
        with code.when(start.compare("slt", stop), loop.carried) as result:
            with code.loop(start, stop, _LANES + self.quads * _WIDTH, result) as extra:
                first = extra.index + _LANES
                weights = [
                    [vector(first + q * _WIDTH + v * _LANES) for v in vectors] for q in quads
                ]
                extra.carried = add_step(extra.carried, Index(number(extra.index)), weights)
            result[:] = extra.carried
        return result


def _in_steps(weights: Array, zero_point: int, quads: int) -> Array:
    """[channels..., steps, quads, 4], less the zero point."""
    *channels, depth = weights.shape
    steps = np.zeros((*channels, depth + -depth % (4 * quads)), np.int16)
    np.subtract(weights, np.int16(zero_point), out=steps[..., :depth], dtype=np.int16)
    return steps.reshape(*channels, -1, quads, 4)


def _is_too_large(steps: Array) -> Array:
    """For each step."""

    def sums(terms: Array) -> Array:
        pairs = terms.reshape(-1)[0::2] + terms.reshape(-1)[1::2]
        return np.stack(
            [sum(pairs[i + 2 * q :: stride] for q in range(stride // 2)) for i in (0, 1)]
        )

    stride = 2 * steps.shape[-2]
    doubled = sums(np.abs(steps)) + np.abs(sums(steps))  # the greater of the two signs' sums
    return np.asarray((doubled > 2 * _LARGEST_SUM).any(axis=0).reshape(steps.shape[:-2]))


def _fitting(steps: Array) -> Array:
    """As much of each weight as fits."""
    quads = steps.shape[-2]
    terms = steps.reshape(-1, quads, 2, 2).swapaxes(1, 2).reshape(-1, 2 * quads)
    above, below = (
        np.diff((sign * terms).clip(0).cumsum(axis=1).clip(max=_LARGEST_SUM), prepend=0)
        for sign in (1, -1)
    )
    return np.asarray((above - below).reshape(-1, 2, quads, 2).swapaxes(1, 2).reshape(steps.shape))


def _cut_off(steps: Array) -> Array:
    """Leave in `steps` what fits, and give the rest."""
    where, rest = np.nonzero(_is_too_large(steps)), np.zeros_like(steps)
    rest[where] = steps[where] - _fitting(steps[where])
    steps[where] -= rest[where]
    return rest


def _pack_extras(rest: Array) -> View | None:
    count, quads = len(rest), rest.shape[-2]
    # As in the panels, the last vector moves back to end at the last channel.
    starts = np.arange(0, count + -count % _WIDTH, _LANES).clip(max=count - _LANES)
    channels = (starts[:, None] + np.arange(_LANES)).reshape(-1, _WIDTH)
    is_cut = reduce(np.logical_or, np.moveaxis(rest.view(np.int64)[..., 0] != 0, 2, 0))
    blocks, numbers = np.nonzero(is_cut[channels].any(axis=1))
    left, found = rest[channels[blocks], numbers[:, None]], []
    while blocks.size:
        more = _cut_off(left)
        found.append((blocks, numbers, left))
        goes_on = more.any(axis=(1, 2, 3))
        blocks, numbers, left = blocks[goes_on], numbers[goes_on], more[goes_on]
    if not found:
        return None
    blocks, numbers, parts = map(np.concatenate, zip(*found, strict=True))
    order, entry_words = np.argsort(blocks, kind="stable"), _LANES + quads * _WIDTH
    head = (len(channels) // _LANES + 1) * _LANES
    packed = aligned_zeros(4 * (head + order.size * entry_words)).view(np.int32)
    firsts = np.searchsorted(blocks[order], np.arange(len(channels) + 1))
    packed[: firsts.size] = head + firsts * entry_words
    entries = packed[head:].reshape(-1, entry_words)
    entries[:, 0] = numbers[order] * 4 * quads
    words = parts[order].astype(np.int8).view(np.int32)
    entries[:, _LANES:] = words.swapaxes(1, 2).reshape(order.size, -1)
    return constant_view(packed)

"""A quicker contraction of bytes for AVX2, on weights that `byte_steps` has made safe."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from litelower_lowering.backends.jit.codegen.frame import Frame
from litelower_lowering.backends.jit.codegen.ir import Index, Vec
from litelower_lowering.backends.jit.ir.views import View
from litelower_lowering.backends.jit.kernels import byte_steps
from litelower_lowering.backends.jit.kernels.base import balanced, constant_view
from litelower_lowering.backends.jit.kernels.byte_steps import LANES, VECTORS, WIDTH
from litelower_lowering.backends.jit.kernels.contraction import ContractionKernel, TileCode
from litelower_lowering.backends.jit.kernels.extra_steps import ExtraSteps, add_extra_steps
from litelower_lowering.backends.jit.kernels.packing import Filter, PanelLayout, vector_channels
from litelower_lowering.backends.jit.kernels.tiling import RegisterTile
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.execution.alignment import aligned_zeros
from litelower_lowering.execution.weights import Shelf
from litelower_models.graph import Array

_ROWS = {1: 5, 2: 4}  # of a tile, by the quads in a step. Only a step of one quad has flips.
_SETUP_DEPTH = 4  # what looking for extra steps costs, in inputs
_SAMPLED_BLOCKS, _SAMPLED_DEPTH = 2, 512


def best_quads(target: Target, weights: Array, zero_point: int, pixels: int) -> int:
    """For int8 weights of [channels, depth], judged by a sample. 0 where it does not pay."""
    blocks, depth = len(weights) // WIDTH, weights.shape[1]
    if not target.has_separate_add or not blocks:
        return 0
    sample = weights[: blocks * WIDTH].reshape(blocks, WIDTH, -1)[:: -(-blocks // _SAMPLED_BLOCKS)]
    sample = sample.reshape(-1, 1, depth)[..., :_SAMPLED_DEPTH]
    costs = {0: float(depth)}
    for quads in (1, 2) if pixels >= _ROWS[2] else (2,):  # few pixels do not repay reading flips
        steps = byte_steps.in_steps(sample, zero_point, quads)
        if quads == 1:
            byte_steps.flip(steps)
        extra = byte_steps.is_too_large(steps).reshape(-1, WIDTH, steps.shape[1]).any(axis=1).mean()
        costs[quads] = (depth + -depth % (4 * quads)) * (1 + extra) / target.costs.byte_step_gains[
            quads - 1
        ] + _SETUP_DEPTH
    return min(costs, key=costs.__getitem__)


@dataclass(eq=False)
class ByteContraction(ContractionKernel):
    """For one group."""

    quads: int = field(kw_only=True)
    flips: View | None = field(default=None, init=False)  # a mask for each block and step
    extras: View | None = field(default=None, init=False)

    def inputs(self) -> list[View]:
        return [*super().inputs(), *filter(None, (self.flips, self.extras))]

    def parameters(self) -> Hashable:
        return super().parameters(), self.quads, self.extras is None

    def packed_run(self) -> int:
        return self.source.shape[-1] + -self.source.shape[-1] % (4 * self.quads)

    def candidates(self, target: Target) -> list[RegisterTile]:
        pixels, most = self.out.shape[:-2], _ROWS[self.quads]
        plain = RegisterTile(balanced(pixels[-1], most), VECTORS, 1, False)
        if len(pixels) > 1 and (plain.rows < 4 or -pixels[-1] % plain.rows > pixels[-1] // 16):
            return [RegisterTile(balanced(math.prod(pixels), most), VECTORS, 1, True), plain]
        return [plain]

    def steady_choice(self, target: Target) -> RegisterTile:
        pixels = self.out.shape[:-2]
        rows = min(math.prod(pixels), _ROWS[self.quads])
        return RegisterTile(rows, VECTORS, 1, len(pixels) > 1)

    def pack(self, target: Target, weights: Filter) -> tuple[PanelLayout, View]:
        depth = slice(len(self.out.shape) - 1, None)  # extra steps know their place in the source
        key = (
            self.quads,
            self.source.buffer.zero,
            self.source.shape[depth],
            self.source.strides[depth],
        )
        packed, self.flips, self.extras = weights.shelf.get(
            key, lambda: self._pack(target, weights)
        )
        return packed

    def _pack(
        self, target: Target, weights: Filter
    ) -> tuple[tuple[PanelLayout, View], View | None, View | None]:
        channels, run, buffer = self.out.shape[-1], self.source.shape[-1], self.source.buffer
        # A channel that two vectors share may be flipped in only one, so it is there twice.
        order = vector_channels(channels, LANES).ravel() if channels % LANES else slice(None)
        values = weights.values().reshape(channels, -1, run)[order]
        steps = byte_steps.in_steps(values, weights.zero_point, self.quads)

        def totals() -> Array:
            return np.asarray(steps.reshape(len(steps), -1).sum(axis=1, dtype=np.int32), np.int64)

        given = totals()
        bias = -buffer.zero * given
        if self.quads == 1:
            flips = byte_steps.flip(steps).view(np.uint16)  # both pairs of a lane at once
            masks = aligned_zeros(4 * flips.size).view(np.uint16)
            masks[:] = np.ascontiguousarray(flips.swapaxes(1, 2)).view(np.uint8).ravel()
            masks *= 0xFF00
            self.flips = constant_view(masks)
            bias += 255 * (given - totals()) // 2
        self.extras = self._pack_extras(steps)
        bias += buffer.zero * totals()  # which packing takes away again
        bias = bias[: len(values)] + (0 if weights.bias is None else weights.bias[0][order])
        safe = steps[None, : len(values)].astype(np.int8)
        shelf = Shelf(weights.shelf.store)
        packed = super().pack(target, Filter(lambda: safe, bias[None], shelf=shelf))
        return packed, self.flips, self.extras

    def _pack_extras(self, steps: Array) -> View | None:
        if not (found := list(byte_steps.cut_off(steps))):
            return None
        blocks, numbers, parts = map(np.concatenate, zip(*found, strict=True))
        words, first_axis = parts.astype(np.int8).view(np.int32), len(self.out.shape) - 1
        weights = words.reshape(-1, WIDTH, self.quads).swapaxes(1, 2).reshape(len(words), -1, LANES)
        return ExtraSteps(len(steps) // WIDTH, blocks, numbers, weights).listed(
            (*self.source.shape[first_axis:-1], self.packed_run() // (4 * self.quads)),
            (*self.source.strides[first_axis:-1], 4 * self.quads),
        )

    def emit_sums(self, frame: Frame, tile: TileCode, sums: list[Vec]) -> list[Vec]:
        pixels, block = tile.pixels, tile.block
        code, extras, flips, quads = frame.code, self.extras, self.flips, range(self.quads)
        vectors, steps = range(len(sums) // len(pixels)), self.packed_run() // (4 * self.quads)
        per_block = steps * math.prod(self.source.shape[len(self.out.shape) - 1 : -1])

        def vector(view: View, at: Index) -> Vec:
            return code.load(frame.address(view, [at]), "i8", 4 * LANES)

        def add_step(
            sums: list[Vec],
            at: Sequence[Index],
            start: Index,
            step: Index,
            weights: Sequence[Sequence[Vec]],
        ) -> list[Vec]:
            updated: list[Vec] = []
            mask = flips and vector(flips, (block * per_block + step) * LANES)
            for pixel in pixels:
                places = (
                    frame.address(self.source, [*pixel, Index(), *at], start + 4 * q) for q in quads
                )
                inputs = [code.load(place, "i32").repeat(LANES).bits_as("i8") for place in places]
                inputs = [inputs[0].binary("xor", mask)] if mask else inputs
                for number in vectors:
                    pairs = ((inputs[quad], weights[quad][number]) for quad in quads)
                    products = (code.call("llvm.x86.avx2.pmadd.ub.sw", p, "i16", 16) for p in pairs)
                    short = reduce(Vec.__add__, products)
                    wide = code.call("llvm.x86.avx2.pmadd.wd", [short, short.like(1)], "i32", LANES)
                    updated.append(sums[len(updated)] + wide)
            return updated

        with self.each_run(frame, sums) as (at, run, sums), code.loop(0, steps, 1, sums) as loop:
            step = run * steps + loop.index
            own = [step * self.quads + quad for quad in quads]
            weights = list(map(tile.factors, own))
            self.fetch_next(tile, own)
            loop.carried = add_step(loop.carried, at, loop.index * (4 * self.quads), step, weights)
            sums[:] = loop.carried
        if extras is None:
            return sums

        def add_extra(sums: list[Vec], place: Index, step: Index, weights: list[Vec]) -> list[Vec]:
            return add_step(sums, (), place, step, [weights[q * VECTORS :] for q in quads])

        return add_extra_steps(frame, extras, block, self.quads * VECTORS, sums, add_extra)

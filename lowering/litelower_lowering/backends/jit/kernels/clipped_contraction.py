"""A contraction of bytes by weights that have a zero point.

Less that, a weight needs nine bits. Trained weights lie near zero, so nearly all still fit a byte,
and what is clipped off the others is added in a few extra steps.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from litelower_lowering.backends.jit.codegen.frame import Frame
from litelower_lowering.backends.jit.codegen.ir import Index, Vec
from litelower_lowering.backends.jit.ir.views import View
from litelower_lowering.backends.jit.kernels.contraction import ContractionKernel, TileCode
from litelower_lowering.backends.jit.kernels.extra_steps import ExtraSteps, add_extra_steps
from litelower_lowering.backends.jit.kernels.packing import Filter, PanelLayout, vector_channels
from litelower_lowering.backends.jit.targets import Target
from litelower_models.graph import Array

_USUAL_VECTORS = 4  # of a tile
_EXTRA_STEP_COST = 1.5  # in ordinary ones


def with_clipped_weights(kernel: ContractionKernel, target: Target) -> ContractionKernel | None:
    """For one group. None where summing the zero point's products is quicker."""
    weights, channels = kernel.weights, kernel.out.shape[-1]
    assert isinstance(weights, Filter)
    point = weights.zero_point
    low, high = max(point - 128, -128), min(point + 127, 127)

    def find_excess() -> tuple[Array, Array]:
        values = weights.values().reshape(-1)
        places = np.flatnonzero(values < low if point > 0 else values > high)
        return places, values[places].astype(np.int64) - (low if point > 0 else high)

    places, amounts = weights.shelf.get("excess", find_excess)
    depth = math.prod(kernel.source.shape[len(kernel.out.shape) - 1 :])
    width, (rows, columns) = _USUAL_VECTORS * target.lanes, np.divmod(places, depth)
    extra_steps = np.unique(rows // width * depth + columns // 4).size / -(-channels // width)
    # The other way has one more vector in each tile, which is then subtracted from all the rest.
    offset_steps = depth / 4 / min(-(-channels // target.lanes), 2 * _USUAL_VECTORS) + 1
    if extra_steps * _EXTRA_STEP_COST >= offset_steps:
        return None
    # Packing takes the stored zero's products away only for the weights that it is given.
    bias = -kernel.source.buffer.zero * np.bincount(rows, amounts, channels).astype(np.int64)
    clipped = replace(
        weights,
        values=lambda: weights.values().clip(low, high) - np.int8(point),
        bias=bias[None] + (0 if weights.bias is None else weights.bias),
        zero_point=0,
        shelf=weights.shelf.part("clipped", kernel.source.buffer.zero),
    )
    if not places.size:
        return replace(kernel, weights=clipped)
    return ClippedContraction(kernel.out, kernel.expr, kernel.source, clipped, (places, amounts))


@dataclass(eq=False)
class ClippedContraction(ContractionKernel):
    excess: tuple[Array, Array]  # its places among the weights, and how much it is
    extras: View | None = field(default=None, init=False)

    def inputs(self) -> list[View]:
        return [*super().inputs(), *filter(None, [self.extras])]

    def pack(self, target: Target, weights: Filter) -> tuple[PanelLayout, View]:
        first_axis = len(self.out.shape) - 1
        *runs, run = self.source.shape[first_axis:]
        key: Hashable = self.choice.vectors, self.choice.fold, run, target.lanes
        steps = weights.shelf.get(key, lambda: self._extra_steps(target, math.prod(runs), run))
        self.extras = steps.listed(
            (*runs, -(-run // self.advance)), (*self.source.strides[first_axis:-1], self.advance)
        )
        return super().pack(target, weights)

    def _extra_steps(self, target: Target, runs: int, run: int) -> ExtraSteps:
        (places, amounts), size, per_run = self.excess, self.choice.vectors, -(-run // self.advance)
        channels, own_runs, inputs = np.unravel_index(places, (self.out.shape[-1], runs, run))
        held = vector_channels(self.out.shape[-1], target.lanes // self.choice.fold)
        # A channel may be in two vectors, so each lane looks its own excess up.
        first, stop = (np.searchsorted(channels, held.ravel(), side) for side in ("left", "right"))
        lanes = np.repeat(np.arange(held.size), stop - first)
        chosen = np.arange(lanes.size) + np.repeat(stop - np.cumsum(stop - first), stop - first)
        vectors, lanes = np.divmod(lanes, held.shape[1])
        steps, bytes_in = np.divmod(inputs[chosen], self.advance)
        keys = (vectors // size * runs + own_runs[chosen]) * per_run + steps
        keys, entries = np.unique(keys, return_inverse=True)
        weights = np.zeros((keys.size, size, 4 * target.lanes), np.int8)
        weights[entries, vectors % size, lanes * self.advance + bytes_in] = amounts[chosen]
        blocks, numbers = np.divmod(keys, runs * per_run)
        return ExtraSteps(-(-len(held) // size), blocks, numbers, weights.view(np.int32))

    def emit_sums(self, frame: Frame, tile: TileCode, sums: list[Vec]) -> list[Vec]:
        assert self.extras is not None
        dots, count = tile.multiplier, len(sums) // len(tile.pixels)

        def add(sums: list[Vec], place: Index, _: Index, weights: list[Vec]) -> list[Vec]:
            def inputs(_: Index) -> Iterator[Vec]:
                return (frame.address(self.source, pixel, place) for pixel in tile.pixels)

            added = dots.add(dots.begin(sums), [Index()], inputs, lambda _: weights[:count])
            return dots.end(added, sums)

        sums = super().emit_sums(frame, tile, sums)
        return add_extra_steps(frame, self.extras, tile.block, self.choice.vectors, sums, add)

"""The one contraction: convolutions, dense layers and matrix products in every arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from litelower_lowering.backends.jit.codegen.frame import COLUMNS, Frame, Place
from litelower_lowering.backends.jit.codegen.ir import Index, Vec, add_neighbours, join
from litelower_lowering.backends.jit.ir.views import Buffer, View, merge_axes
from litelower_lowering.backends.jit.kernels import dots
from litelower_lowering.backends.jit.kernels.base import (
    JitKernel,
    box_reach,
    floor_power_of_two,
    tile_ranges,
)
from litelower_lowering.backends.jit.kernels.packing import (
    PACKED_BITS,
    Filter,
    PanelLayout,
    Panels,
    pack,
)
from litelower_lowering.backends.jit.kernels.tiling import (
    Problem,
    RegisterTile,
    ranked_tiles,
    steady_tile,
)
from litelower_lowering.backends.jit.targets import Target
from litelower_models.graph import Array, Shape

_FETCHING_ROWS = 8
_STREAMED_STEPS = 8
_UNROLLED_PRODUCTS = 32


class TileCode(NamedTuple):
    """Where the register tile that is being written lies, and how it reads its other factor."""

    row: Index
    pixels: Sequence[Sequence[Index]]
    group: Index
    block: Index  # of channels
    factors: dots.Factors
    multiplier: dots.Dots
    panels: Panels | None = None


class Run(NamedTuple):
    """Neighbouring steps: their coordinates in the source, and how many steps precede them."""

    at: Sequence[Index]
    inputs_before: Index
    factors_before: Index
    steps_before: Index  # in the whole sum


@dataclass(eq=False)
class ContractionKernel(JitKernel):
    """Sums of products, which `expr` then finishes.

    `out` is [pixels..., groups, channels] and `source` is [pixels..., groups, depth...]. The other
    factor is a constant `Filter`, or a view [pixels..., groups, depth, channels]. The source's
    storage decides the arithmetic.
    """

    source: View
    weights: Filter | View
    layout: PanelLayout | None = field(default=None, init=False)  # of packed weights
    choice: RegisterTile = field(init=False, repr=False)
    is_weights_outer: bool = field(default=False, init=False)
    fetching_rows: int = field(default=0, init=False)  # those that ask for the next weights

    sum_registers: ClassVar[int] = 1

    @property
    def tiles(self) -> Shape:
        return (*[1] * (len(self.out.shape) - 3), self.choice.rows)

    def inputs(self) -> list[View]:
        return [self.source, self.weights] if isinstance(self.weights, View) else [self.source]

    def change_views(self, change: Callable[[View], View]) -> None:
        super().change_views(change)
        self.source = change(self.source)
        if isinstance(self.weights, View):
            self.weights = change(self.weights)

    def operations(self) -> int:
        return 2 * self.source.size * self.out.shape[-1]

    def cycles(self, target: Target) -> float:
        return self.operations() * self.source.buffer.item_bytes / 16 / target.lanes

    def simplify(self, target: Target) -> None:
        self.merge(self.views(), 0, len(self.out.shape) - 2)
        pixel_axes = len(self.out.shape) - 2
        (self.source,) = merge_axes([self.source], pixel_axes + 1, len(self.source.shape))
        if self.source.buffer.storage != "float32" and self.source.strides[-1] != 1:
            # Taps of one channel, which are not side by side as a dot product needs them.
            self.source = self.source.insert(len(self.source.shape))
        if isinstance(self.weights, View) and self.weights.strides[pixel_axes - 1]:
            self.change_views(lambda view: view.insert(pixel_axes))  # a batch axis is no tile's

    def candidates(self, target: Target) -> Sequence[RegisterTile]:
        return ranked_tiles(self._problem(target), target)

    def steady_choice(self, target: Target) -> RegisterTile:
        return steady_tile(self._problem(target), target)

    def open_axes(self, view: View) -> tuple[Collection[int], Collection[int]]:
        if self.layout is None or len(view.shape) == 1:
            return (), ()
        pixels = len(self.out.shape) - 2
        taps = range(pixels + 1, len(view.shape) - 1)
        return range(pixels), [*range(pixels - 1), *taps]

    def _problem(self, target: Target) -> Problem:
        weights, buffer, pixels = self.weights, self.source.buffer, self.out.shape[:-2]
        *runs, run = self.source.shape[len(pixels) + 1 :]
        unit = 4 // buffer.item_bytes
        return Problem(
            lines=math.prod(pixels[:-1]),
            length=pixels[-1],
            channels=self.out.shape[-1],
            runs=math.prod(runs),
            run=-(-run // unit),
            folds=tuple(self._folds(target, run, unit)),
            may_scatter=isinstance(weights, Filter),
            storage=buffer.storage,
            has_offset=isinstance(weights, Filter) and weights.needs_offset(buffer.storage),
            is_packed=isinstance(weights, Filter) and weights.narrow in PACKED_BITS,
            sum_registers=self.sum_registers,
            is_far=isinstance(weights, Filter) and weights.is_far,
        )

    def apply(self, choice: RegisterTile, target: Target) -> Self:
        kernel = super().apply(choice, target)
        if isinstance(self.weights, Filter):
            kernel.layout, kernel.weights = kernel.pack(target, self.weights)
            nbytes, rows = kernel.weights.buffer.nbytes, kernel.rows()
            kernel.is_weights_outer = nbytes > target.cache_bytes // 8 or rows < 4
            is_far = self.weights.is_far or (nbytes > target.cache_bytes and rows > 1)
            if is_far and kernel.is_weights_outer:
                kernel.fetching_rows = floor_power_of_two(min(rows, _FETCHING_ROWS))
        return kernel

    def pack(self, target: Target, weights: Filter) -> tuple[PanelLayout, View]:
        # Where each weight is used so few times, reading it is the cost.
        is_streamed = math.prod(self.out.shape[:-2]) <= 2 * self.choice.rows <= 8
        if is_streamed and weights.is_int8 and self.source.buffer.storage in ("int16", "float32"):
            weights = replace(weights, narrow=weights.narrow or "int8")
        return pack(weights, self.source.buffer, self.packed_run(), self.choice.fold, target)

    def packed_run(self) -> int:
        """How many weights each channel has for one run of neighbouring inputs."""
        return self.source.shape[-1]

    def overreach(self) -> dict[Buffer, int]:
        run, buffer = self.packed_run(), self.source.buffer
        return {buffer: run + -run % self.advance - self.source.shape[-1]}

    def _folds(self, target: Target, run: int, unit: int) -> Iterator[int]:
        """The first is the one for layers with many channels."""
        may_fold = isinstance(self.weights, Filter) and self.source.strides[-1] == 1
        if not (may_fold and target.pairs_rows(self.source.buffer.storage) and run > 4 * unit):
            yield 1
        if may_fold:
            for fold in (2, 4, 8, 16):
                # Integers may read past the run, but a float there could be NaN.
                is_safe = "float" not in self.source.buffer.storage or run % (unit * fold) == 0
                if fold <= target.lanes and fold * unit <= run + unit and is_safe:
                    yield fold

    def parameters(self) -> Hashable:
        return self.layout, self.is_weights_outer, self.fetching_rows

    def grid(self) -> list[tuple[int, int]]:
        if self.choice.is_scattered:
            return [(math.prod(self.out.shape[:-2]), self.choice.rows)]
        return super().grid()

    def reach(self, view: View) -> tuple[Array, Array]:
        if not self.choice.is_scattered:
            return super().reach(view)
        low, high = box_reach(view, [tile_ranges(extent, 1) for extent in self.out.shape[:-2]])
        pixels = tile_ranges(*self.grid()[0])[0][:, None] + np.arange(self.choice.rows)
        return low[pixels].min(axis=1), high[pixels].max(axis=1)

    def columns(self) -> int:
        if self.layout is None or not self.is_weights_outer:
            return 1
        return self.out.shape[-2] * -(-self.layout.vectors // self.choice.vectors)

    def emit(self, frame: Frame) -> None:
        code, (groups, channels) = frame.code, self.out.shape[-2:]
        per_vector = frame.target.lanes // self.choice.fold
        size = self.choice.vectors
        starts = [max(min(s, channels - per_vector), 0) for s in range(0, channels, per_vector)]
        blocks = -(-len(starts) // size)
        regular = channels // (size * per_vector)  # the last block may be short, or moved back

        def regular_block(row: Index, group: Index, block: Index) -> None:
            first = block * (size * per_vector)
            self._emit_tile(frame, row, group, block, [first + s for s in starts[:size]])

        def last_block(row: Index, group: Index, _: Index) -> None:
            firsts = [Index(None, start) for start in starts[regular * size :]]
            self._emit_tile(frame, row, group, Index(None, regular), firsts)

        if self.columns() == 1:
            with self.each_row(frame) as row, code.loop(0, groups) as group:
                if regular:
                    with code.loop(0, regular) as block:
                        regular_block(row, group.index, block.index)
                if regular < blocks:
                    last_block(row, group.index, Index())
            return
        with code.loop(*frame.range(COLUMNS)) as column:
            at = divmod(column.index, blocks) if groups > 1 else (Index(), column.index)
            for emit, test, exists in (
                (regular_block, "slt", regular > 0),
                (last_block, "eq", regular < blocks),
            ):
                if exists:
                    is_this = at[1].value(code).compare(test, regular)
                    with code.when(is_this), self.each_row(frame) as row:
                        emit(row, *at)

    def _pixels(self, row: Index) -> list[list[Index]]:
        """The coordinates of each of a tile's rows."""
        *outer, first = self.corner(row)
        pixels = [[*outer, first + i] for i in range(self.choice.rows)]
        if self.choice.is_scattered:
            for extent in reversed(self.out.shape[1:-2]):
                pixels = [[*divmod(pixel[0], extent), *pixel[1:]] for pixel in pixels]
        return pixels

    def _emit_tile(
        self,
        frame: Frame,
        row: Index,
        group: Index,
        block: Index,
        firsts: Sequence[Index],
    ) -> None:
        """One register tile. `firsts` has the first channel of each of its vectors."""
        code, layout, weights, pixels = frame.code, self.layout, self.weights, self._pixels(row)
        assert isinstance(weights, View)
        lanes = frame.target.lanes
        per_vector = min(lanes // self.choice.fold, self.out.shape[-1])
        is_float = "float" in self.source.buffer.storage or (layout and layout.scale)
        summed = "float" if is_float else "i32"

        def factors(step: Index) -> list[Vec]:
            places = (Place([*pixels[0], group, step, first], -1, per_vector) for first in firsts)
            return [frame.value(weights, place).repeat(per_vector) for place in places]

        storage, (rows, _, fold, _) = self.source.buffer.storage, self.choice
        kind = dots.kind_of_dots(frame.target, storage, fold, rows, bool(layout and layout.bits))
        if (
            kind is dots.Dots
            and rows == self.choice.vectors == self.sum_registers == 1
            and self.fetching_rows
            and layout
            and not layout.has_offset
        ):
            kind = dots.Chains
        multiplier = kind(frame.target, storage, fold, rows, self.source.strides[-1] == 1)
        tile = TileCode(row, pixels, group, block, factors, multiplier)
        initial = [code.constant(0, summed, lanes if layout else per_vector)] * len(firsts)
        if layout:
            base, panel = frame.address(weights, []), block * self.choice.vectors
            panels = Panels(code, layout, base, group, panel, len(firsts))
            tile = tile._replace(factors=panels.weights, panels=panels)
            initial = initial if layout.shift else panels.biases(summed)
        sums, factor_count = self.emit_sums(frame, tile, initial * len(pixels)), len(initial)
        if layout and layout.shift:
            biases, shift = panels.biases(summed) * len(pixels), layout.shift
            sums = [
                total * 0.5**shift if is_float else total.binary("ashr", shift) for total in sums
            ]
            if layout.has_bias:
                sums = [total + bias for total, bias in zip(sums, biases, strict=True)]
        widest = max(4 // self.out.buffer.item_bytes, 2) * lanes
        results = []
        for number, pixel in enumerate(pixels):
            line = sums[number * factor_count : (number + 1) * factor_count]
            if factor_count > len(firsts):
                line = [total - line[-1] for total in line[:-1]]
            for first, count in _stretches(firsts, per_vector, widest // per_vector):
                total = add_neighbours(join(line[first : first + count]), self.choice.fold)
                total = total.pick(range(count * per_vector))
                place = Place([*pixel, group, firsts[first]], -1, total.lanes)
                results.append((place, total))
        frame.write_all(self.out, self.expr, results)

    def emit_sums(self, frame: Frame, tile: TileCode, sums: list[Vec]) -> list[Vec]:
        """Add a tile's products to `sums`."""
        steps = -(-self.source.shape[-1] // self.advance)
        with self.each_run(frame, tile.multiplier.begin(sums)) as (at, run, registers):
            before = run * (self.layout.steps if self.layout else steps)
            registers[:] = self.add_steps(
                frame, tile, registers, Run(at, Index(), before, before), steps
            )
        return tile.multiplier.end(registers, sums)

    @property
    def advance(self) -> int:
        """How many inputs a step takes."""
        return self.choice.fold * 4 // self.source.buffer.item_bytes

    def add_steps(
        self, frame: Frame, tile: TileCode, sums: list[Vec], run: Run, count: int
    ) -> list[Vec]:
        code, source, layout = frame.code, self.source, self.layout

        def inputs(step: Index) -> Iterator[Vec]:
            place = (run.inputs_before + step) * self.advance
            return (
                frame.address(source, [*pixel, tile.group, *run.at, place]) for pixel in tile.pixels
            )

        def add(sums: list[Vec], steps: Sequence[Index]) -> list[Vec]:
            with code.scope():
                self.fetch_next(tile, [run.steps_before + step for step in steps])
                return tile.multiplier.add(
                    sums, steps, inputs, lambda step: tile.factors(run.factors_before + step)
                )

        most = max(_UNROLLED_PRODUCTS // len(sums), 1)
        unroll = count if count <= 2 * most else floor_power_of_two(most)
        if len(sums) == len(tile.pixels) > 6:  # LLVM spills the sums of a tall, unrolled tile
            unroll = 1
        unroll = min(unroll, _STREAMED_STEPS) if self.fetching_rows else unroll
        together = max(tile.multiplier.together, layout.fields if layout else 1)
        unroll = together if together > 4 else unroll + -unroll % together
        if whole := count - count % unroll:
            with code.loop(0, whole, unroll, sums) as loop:
                loop.carried = add(loop.carried, [loop.index + i for i in range(unroll)])
            sums = loop.carried
        return add(sums, [Index(None, i) for i in range(whole, count)]) if whole < count else sums

    def fetch_next(self, tile: TileCode, steps: Sequence[Index]) -> None:
        """The first few tiles that use some weights each ask for a part of the next ones."""
        if (parts := self.fetching_rows) and self.layout and tile.panels:
            total = self.layout.steps * math.prod(self.source.shape[len(self.out.shape) - 1 : -1])
            tile.panels.fetch_next(steps, total, divmod(tile.row, parts)[1], parts)

    @contextmanager
    def each_run(
        self, frame: Frame, sums: list[Vec]
    ) -> Iterator[tuple[list[Index], Index, list[Vec]]]:
        """Loop over the runs of inputs, giving each one's coordinates, number and sums."""
        with ExitStack() as stack:
            loops, number = [], Index()
            for extent in self.source.shape[len(self.out.shape) - 1 : -1]:
                loops.append(stack.enter_context(frame.code.loop(0, extent, 1, sums)))
                sums, number = loops[-1].carried, number * extent + loops[-1].index
            yield [loop.index for loop in loops], number, sums
            for loop in loops:
                loop.carried = sums


class BlockContraction(ContractionKernel):
    """For a dense layer whose weights have a scale for each block of the depth. It gives floats."""

    sum_registers = 2

    def _folds(self, target: Target, run: int, unit: int) -> Iterator[int]:
        yield 1

    def emit_sums(self, frame: Frame, tile: TileCode, sums: list[Vec]) -> list[Vec]:
        code, layout = frame.code, self.layout
        assert layout is not None and tile.panels is not None
        element, steps = (
            "float" if layout.element == "float" else "i32",
            layout.steps // layout.blocks,
        )
        with code.loop(0, layout.blocks, 1, sums) as block:
            zeros = [code.constant(0, element, layout.lanes)] * len(sums)
            scales, panels = tile.panels.in_block(block.index)
            own = tile._replace(factors=panels.weights)
            parts = self.add_steps(
                frame,
                own,
                tile.multiplier.begin(zeros),
                Run((), block.index * steps, Index(), block.index * steps),
                steps,
            )
            parts = tile.multiplier.end(parts, zeros)
            block.carried = [
                part.cast("sitofp", "float").fma(scale, total)
                for part, scale, total in zip(
                    parts, scales * len(tile.pixels), block.carried, strict=True
                )
            ]
        return block.carried


def _stretches(firsts: Sequence[Index], per_vector: int, most: int) -> Iterator[tuple[int, int]]:
    """Runs of vectors whose channels follow one another, as a first vector and a count."""
    first = 0
    while first < len(firsts):
        count = floor_power_of_two(min(max(most, 1), len(firsts) - first))
        while firsts[first + count - 1] != firsts[first] + (count - 1) * per_vector:
            count //= 2
        yield first, count
        first += count

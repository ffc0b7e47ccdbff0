"""The one contraction: convolutions, dense layers and matrix products in every arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from litelower_lowering.backends.jit.codegen.frame import (
    COLUMNS,
    ELEMENTS,
    Frame,
    Place,
    from_bfloat,
)
from litelower_lowering.backends.jit.codegen.ir import Index, Vec, join
from litelower_lowering.backends.jit.ir.views import Buffer, View, merge_axes
from litelower_lowering.backends.jit.kernels.base import (
    JitKernel,
    box_reach,
    constant_view,
    floor_power_of_two,
    tile_ranges,
)
from litelower_lowering.backends.jit.kernels.packing import Filter, Layout, pack
from litelower_lowering.backends.jit.kernels.tiling import Problem, RegisterTile, ranked_tiles
from litelower_lowering.backends.jit.targets import Target
from litelower_models.graph import Array, Shape

_FETCHING_ROWS = 8
_UNROLLED_PRODUCTS = 32


@dataclass(eq=False)
class ContractionKernel(JitKernel):
    """Sums of products, which `expr` then finishes.

    `out` is [pixels..., groups, channels] and `source` is [pixels..., groups, depth...]. The other
    factor is a constant `Filter`, or a view [pixels..., groups, depth, channels]. The source's
    storage decides the arithmetic.
    """

    source: View
    weights: Filter | View
    layout: Layout | None = field(default=None, init=False)  # of packed weights
    choice: RegisterTile = field(init=False, repr=False)
    is_weights_outer: bool = field(default=False, init=False)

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
        weights, buffer, pixels = self.weights, self.source.buffer, self.out.shape[:-2]
        *runs, run = self.source.shape[len(pixels) + 1 :]
        unit = 4 // buffer.item_bytes
        problem = Problem(
            lines=math.prod(pixels[:-1]),
            length=pixels[-1],
            channels=self.out.shape[-1],
            runs=math.prod(runs),
            run=-(-run // unit),
            folds=tuple(self._folds(target, run, unit)),
            may_scatter=isinstance(weights, Filter),
            has_separate_add=target.has_separate_add and buffer.storage != "float32",
            has_offset=isinstance(weights, Filter) and weights.needs_offset(buffer.storage),
        )
        return ranked_tiles(problem, target)

    def apply(self, choice: RegisterTile, target: Target) -> Self:
        kernel = super().apply(choice, target)
        if isinstance(self.weights, Filter):
            kernel.pack(target, self.weights)
        return kernel

    def pack(self, target: Target, weights: Filter) -> None:
        run, buffer, tile = self.packed_run(), self.source.buffer, self.choice
        is_streamed = math.prod(self.out.shape[:-2]) <= 2 * tile.rows <= 8
        key = buffer.storage, buffer.zero, run, tile, is_streamed
        if key not in weights.packings:
            layout, packed = pack(weights, buffer, run, tile, target.lanes, is_streamed)
            weights.packings[key] = layout, constant_view(packed)
        self.layout, self.weights = weights.packings[key]
        self.is_weights_outer = (
            self.weights.buffer.nbytes > target.cache_bytes // 8 or self.rows() < 4
        )

    def packed_run(self) -> int:
        """How many weights each channel has for one run of neighbouring inputs."""
        return self.source.shape[-1]

    def overreach(self) -> dict[Buffer, int]:
        run, buffer = self.packed_run(), self.source.buffer
        step = self.choice.fold * 4 // buffer.item_bytes
        return {buffer: run + -run % step - self.source.shape[-1]}

    def _folds(self, target: Target, run: int, unit: int) -> Iterator[int]:
        yield 1
        if isinstance(self.weights, Filter) and self.source.strides[-1] == 1:
            for fold in (2, 4, 8, 16):
                # Integers may read past the run, but a float there could be NaN.
                is_safe = "float" not in self.source.buffer.storage or run % (unit * fold) == 0
                if fold <= target.lanes and fold * unit <= run + unit and is_safe:
                    yield fold

    def parameters(self) -> Hashable:
        return self.layout, self.is_weights_outer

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

    def _fetches_ahead(self, target: Target) -> bool:
        """Whether the weights are so large that they may be far away, and there is time to ask."""
        nbytes = self.inputs()[1].buffer.nbytes
        return self.columns() > 1 and self.rows() > 1 and nbytes > target.cache_bytes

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
        storage, lanes = self.source.buffer.storage, frame.target.lanes
        per_vector = min(lanes // self.choice.fold, self.out.shape[-1])
        summed = "float" if "float" in storage else "i32"
        if layout is None:
            factor_count = len(firsts)
            initial = [code.constant(0, summed, per_vector)] * factor_count
        else:
            factor_count = len(firsts) + layout.has_offset
            panel = frame.address(weights, [layout.panel_start(group, block)])
            biases = (
                code.address(panel, Index(None, i * lanes), "i32") for i in range(factor_count)
            )
            initial = [code.load(bias, summed, lanes, changes=True) for bias in biases]

        def factors(step: Index) -> Iterator[Vec]:
            for i in range(factor_count):
                if layout is None:
                    place = Place([*pixels[0], group, step, firsts[i]], -1, per_vector)
                    yield frame.value(weights, place).repeat(per_vector)
                else:
                    yield layout.read(code, panel, factor_count, step, i)
            if layout and self._fetches_ahead(frame.target) and step.constant % 2 == 0:
                rows = min(self.rows(), _FETCHING_ROWS)
                layout.fetch_next(code, panel, factor_count, step, divmod(row, rows)[1], rows)

        sums = self.emit_sums(frame, pixels, (group, block), initial * len(pixels), factors)
        widest = 2 * lanes
        results = []
        for number, pixel in enumerate(pixels):
            line = sums[number * factor_count : (number + 1) * factor_count]
            if factor_count > len(firsts):
                line = [total - line[-1] for total in line[:-1]]
            for first, count in _stretches(firsts, per_vector, widest // per_vector):
                total = join(line[first : first + count])
                for _ in range(self.choice.fold.bit_length() - 1):
                    total = total.pick(range(0, total.lanes, 2)) + total.pick(
                        range(1, total.lanes, 2)
                    )
                total = total.pick(range(count * per_vector))
                place = Place([*pixel, group, firsts[first]], -1, total.lanes)
                results.append((place, total))
        frame.write_all(self.out, self.expr, results)

    def emit_sums(
        self,
        frame: Frame,
        pixels: Sequence[Sequence[Index]],
        column: tuple[Index, Index],
        sums: list[Vec],
        factors: Callable[[Index], Iterator[Vec]],
    ) -> list[Vec]:
        """Add a tile's products to `sums`. `column` is its group and its block of channels."""
        code, source, fold, group = frame.code, self.source, self.choice.fold, column[0]
        run, storage = source.shape[-1], source.buffer.storage
        advance = fold * 4 // source.buffer.item_bytes
        steps, lanes = -(-run // advance), sums[0].lanes

        def accumulate(
            sums: list[Vec], at: Sequence[Index], before: Index, step: Index
        ) -> list[Vec]:
            with code.scope():
                row_factors = list(factors(before * steps + step))
                updated: list[Vec] = []
                for pixel in pixels:
                    address = frame.address(source, [*pixel, group, *at, step * advance])
                    element = "float" if storage == "float32" else "i32"
                    inputs = code.load(address, element, fold).repeat(lanes)
                    row = sums[len(updated) : len(updated) + len(row_factors)]
                    updated += _accumulate(frame.target, storage, row, inputs, row_factors)
            return updated

        most = max(_UNROLLED_PRODUCTS // len(sums), 1)
        unroll = steps if steps <= 2 * most else floor_power_of_two(most)
        if len(sums) == len(pixels) > 6:  # LLVM spills the sums of a tall tile that is unrolled
            unroll = 1
        with self.each_run(frame, sums) as (at, before, sums):
            with code.loop(0, steps - steps % unroll, unroll, sums) as inner:
                for i in range(unroll):
                    inner.carried = accumulate(inner.carried, at, before, inner.index + i)
            sums[:] = inner.carried
            for step in range(steps - steps % unroll, steps):
                sums[:] = accumulate(sums, at, before, Index(None, step))
        return sums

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


def _stretches(firsts: Sequence[Index], per_vector: int, most: int) -> Iterator[tuple[int, int]]:
    """Runs of vectors whose channels follow one another, as a first vector and a count."""
    first = 0
    while first < len(firsts):
        count = floor_power_of_two(min(max(most, 1), len(firsts) - first))
        while firsts[first + count - 1] != firsts[first] + (count - 1) * per_vector:
            count //= 2
        yield first, count
        first += count


def _accumulate(
    target: Target, storage: str, sums: Sequence[Vec], inputs: Vec, factors: Sequence[Vec]
) -> list[Vec]:
    """Add to each lane of each sum the products of what that lane holds in two other vectors."""
    pairs, name = list(zip(sums, factors, strict=True)), target.dot(storage)
    if name is None:
        return [inputs.fma(factor, total) for total, factor in pairs]
    element = "bfloat" if name and storage == "bfloat16" else ELEMENTS[storage]
    code, lanes, inputs = inputs.code, inputs.lanes, inputs.bits_as(element)
    if target.has_separate_add:
        return [total + code.call(name, [inputs, factor], "i32", lanes) for total, factor in pairs]
    if name:
        return [
            code.call(name, [t, inputs, f.bits_as(element)], t.element, lanes) for t, f in pairs
        ]
    return [_written_out(storage, total, inputs, factor) for total, factor in pairs]


def _written_out(storage: str, total: Vec, inputs: Vec, factor: Vec) -> Vec:
    if storage == "bfloat16":
        products = from_bfloat(inputs) * from_bfloat(factor)
    else:
        products = inputs.resize("i32", signed=storage != "uint8") * factor.resize("i32")
    unit = products.lanes // total.lanes
    for part in range(unit):
        total += products.pick(range(part, products.lanes, unit))
    return total

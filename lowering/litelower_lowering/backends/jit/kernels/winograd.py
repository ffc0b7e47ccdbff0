"""Winograd's 3x3 convolution: two transforms around a contraction with fewer products.

For a tile of m x m outputs, Y = A ((G w G') * (B x B')) A'. On widened 8-bit activations the small
tile is exact in integers.

In floats the transforms spread each input's rounding error, and any NaN, over its whole tile. So a
tile whose inputs are not finite, or of very different sizes, is marked with a NaN and computed
directly. And a convolution stays direct if an error near zero would be magnified by what reads it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from typing import NamedTuple

import numpy as np

from litelower_lowering.backends.jit.codegen.frame import Frame, Place
from litelower_lowering.backends.jit.codegen.ir import Index, Vec
from litelower_lowering.backends.jit.ir.expressions import Expr, load, produced
from litelower_lowering.backends.jit.ir.views import Buffer, View, dense, table
from litelower_lowering.backends.jit.kernels.base import (
    JitKernel,
    box_reach,
    each_tile,
    floor_power_of_two,
    tile_ranges,
    tile_start,
)
from litelower_lowering.backends.jit.kernels.contraction import ContractionKernel
from litelower_lowering.backends.jit.kernels.packing import Filter
from litelower_lowering.backends.jit.kernels.sequence import Item, kernels_in
from litelower_lowering.backends.jit.targets import Target
from litelower_models.graph import Array, Shape

_Matrix = tuple[tuple[float, ...], ...]


class _Scheme(NamedTuple):
    size: int
    inputs: _Matrix
    weights: _Matrix
    outputs: _Matrix
    gain: int  # by which the outputs are too large, so that the weights stay whole


_SMALL = _Scheme(
    2,
    ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
    ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)),
    ((1, 1, 1, 0), (0, 1, -1, -1)),
    4,
)


def _interpolating(points: Sequence[float]) -> _Scheme:
    """The scheme that evaluates at `points` and at infinity."""

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    size = len(points) - 1
    inputs = np.linalg.inv(powers(size + 2)).T.round(12)
    leading = np.array([row[row != 0][-1] for row in inputs])[:, None]
    matrices = (inputs / leading).round(9), powers(3) * leading, powers(size).T
    first, second, third = (tuple(map(tuple, matrix.tolist())) for matrix in matrices)
    return _Scheme(size, first, second, third, 1)


# These points lose about a third as much precision as the usual 1 and 2.
_LARGE = _interpolating((0, 0.625, -0.625, 1.5, -1.5))
_MOST_LARGE_WEIGHTS = 2**15  # for each tap; they grow fourfold, and the error with the depth
# A large tile's sum of squares, over that of the weakest pixel that one of its windows relies on.
_MOST_UNEVEN = 2048
# Operations that turn an error at zero, or at a tie, into a large one.
_MAGNIFYING = frozenset({
    "sqrt", "inverse_root", "log", "pow", "floor", "ceil", "rint", "cast",
    "slt", "sle", "sgt", "sge", "eq", "ne",
})  # fmt: skip
_SKEW = 16  # elements between tiles, which keeps them from sharing cache sets


@dataclass(eq=False)
class _Transform(JitKernel):
    source: View
    scheme: _Scheme
    choice: int = field(init=False, repr=False)  # how many channels a vector has

    def inputs(self) -> list[View]:
        return [self.source]

    def change_views(self, change: Callable[[View], View]) -> None:
        super().change_views(change)
        self.source = change(self.source)

    def open_axes(self, view: View) -> tuple[Collection[int], Collection[int]]:
        return range(3), range(2)

    def parameters(self) -> Hashable:
        return self.scheme.size

    def operations(self) -> int:
        return 8 * max(self.out.size, self.source.size)

    def _widths(self, target: Target, tiles: Buffer) -> list[int]:
        return [floor_power_of_two(min(self.out.shape[-1], target.lanes * 4 // tiles.item_bytes))]


class _IntoTiles(_Transform):
    """From a padded image to [batch, tiles down, tiles across, points, channels]."""

    @property
    def tiles(self) -> Shape:
        return 1, 1, 1

    def candidates(self, target: Target) -> list[int]:
        return self._widths(target, self.out.buffer)

    def reach(self, view: View) -> tuple[Array, Array]:
        return _patch_reach(view, self.scheme.size) if view == self.source else super().reach(view)

    def emit(self, frame: Frame) -> None:
        code, size, width = frame.code, self.scheme.size, self.choice
        depth, is_float = self.out.shape[-1], self.out.buffer.limits is None
        # Every window of a large tile has one of its four middle pixels.
        middle = [(i, j) for i in (2, 3) for j in (2, 3)] if size > 2 else []
        zeros = [code.constant(0, "float", width)] * (len(middle) + 2) * is_float
        with self.each_row(frame) as row:
            batch, *numbers = self.corner(row)
            y, x = (
                tile_start(n, length - 2, size)
                for n, length in zip(numbers, self.source.shape[1:], strict=False)
            )
            with code.loop(0, -(-depth // width), 1, zeros) as loop:
                channel, squares = tile_start(loop.index, depth, width), loop.carried

                def read(i: int, j: int) -> Vec:
                    place = Place((batch, y + i, x + j, channel), -1, width)
                    value = frame.read(self.source, place)
                    if is_float:
                        at = middle.index((i, j)) if (i, j) in middle else -1 - i % 2
                        squares[at] = value.fma(value, squares[at])
                    return value

                values = chain.from_iterable(_transform(self.scheme.inputs, read))
                for point, value in enumerate(values):
                    place = Place((batch, *numbers, Index(None, point), channel), -1, width)
                    frame.store(self.out, place, value)
            if is_float:
                is_even = _is_even(squares[:-2], squares[-2] + squares[-1])
                with code.when(is_even.binary("xor", True)):
                    mark = code.constant(math.nan, "float")
                    code.store(frame.address(self.out, (batch, *numbers)), mark)


def _is_even(middle: Sequence[Vec], others: Vec) -> Vec:
    """Whether no pixel and no channel dwarfs the rest, by the squares of a tile's pixels."""
    *pixels, rest = (squares.fold(Vec.__add__, 2) for squares in (*middle, others))
    both = reduce(Vec.__add__, pixels, rest)  # of the even channels, and of the odd ones
    total, weaker = both.fold(Vec.__add__), both.fold(Vec.at_most)
    bounds = [pixel.fold(Vec.__add__) * _MOST_UNEVEN for pixel in pixels]
    bound = reduce(Vec.at_most, bounds, weaker * _MOST_UNEVEN**2)
    return total.compare("slt", math.inf).binary("and", total.compare("sle", bound))


@dataclass(eq=False)
class _FromTiles(_Transform):
    """The contraction has carried a tile's mark into its first point's every channel."""

    # For marked tiles: the padded image, and the weights as [3, 3, depth, channels].
    image: View | None = None
    filter: View | None = None

    def inputs(self) -> list[View]:
        return [self.source, *filter(None, (self.image, self.filter))]

    def change_views(self, change: Callable[[View], View]) -> None:
        super().change_views(change)
        self.image = self.image and change(self.image)

    def open_axes(self, view: View) -> tuple[Collection[int], Collection[int]]:
        return ((), ()) if view == self.filter else super().open_axes(view)

    def weight_bytes(self) -> int:
        return 0  # marked tiles are rare

    @property
    def tiles(self) -> Shape:
        return 1, self.scheme.size, self.scheme.size

    def candidates(self, target: Target) -> list[int]:
        return self._widths(target, self.source.buffer)

    def reach(self, view: View) -> tuple[Array, Array]:
        if view == self.image:
            return _patch_reach(view, self.scheme.size)
        if view != self.source:
            return super().reach(view)
        return box_reach(view, [tile_ranges(length, 1) for length in view.shape[:3]])

    def emit(self, frame: Frame) -> None:
        with self.each_row(frame) as row:
            numbers, corner = self.tile_numbers(row), self.corner(row)
            if self.image is None:
                self._emit_transform(frame, numbers, corner)
                return
            mark = frame.code.load(frame.address(self.source, numbers), "float")
            with frame.code.when(mark.compare("eq", mark)):
                self._emit_transform(frame, numbers, corner)
            with frame.code.when(mark.compare("ne", mark)):
                self._emit_direct(frame, numbers, corner)

    def _emit_transform(self, frame: Frame, numbers: list[Index], corner: list[Index]) -> None:
        batch, y, x = corner
        with each_tile(frame, self.out.shape[-1], self.choice) as (_, channel):

            def read(i: int, j: int) -> Vec:
                point = Index(None, i * (self.scheme.size + 2) + j)
                return frame.read(self.source, Place((*numbers, point, channel), -1, self.choice))

            for i, line in enumerate(_transform(self.scheme.outputs, read)):
                self._finish(frame, numbers, (batch, y + i, x, channel), line)

    def _emit_direct(self, frame: Frame, numbers: list[Index], corner: list[Index]) -> None:
        assert self.image is not None and self.filter is not None
        code, (batch, y, x), size, width = frame.code, corner, self.scheme.size, self.choice
        zeros = [code.constant(0, "float", width)] * size
        with (
            code.loop(0, size) as line,
            each_tile(frame, self.out.shape[-1], width) as (_, channel),
        ):
            with code.loop(0, 3, 1, zeros) as down:
                with code.loop(0, self.image.shape[-1], 1, down.carried) as deep:
                    for across, pixel in np.ndindex(3, size):
                        tap = (down.index, Index(None, across), deep.index, channel)
                        at = (batch, y + line.index + down.index, x + pixel + across, deep.index)
                        value = frame.read(self.image, Place(at, -1, 1)).repeat(width)
                        weight = frame.read(self.filter, Place(tap, -1, width))
                        deep.carried[pixel] = value.fma(weight, deep.carried[pixel])
                down.carried = deep.carried
            self._finish(frame, numbers, (batch, y + line.index, x, channel), down.carried)

    def _finish(
        self, frame: Frame, numbers: Sequence[Index], start: Sequence[Index], line: Sequence[Vec]
    ) -> None:
        (batch, y, x, channel), code, size = start, frame.code, self.scheme.size

        def own(at: Index, axis: int) -> Index:
            """A tile that moved back rounds its neighbour's pixels differently.

            Those go to its own first pixel, which is written after them.
            """
            if self.image is None or not self.out.shape[axis] % size:
                return at
            return Index(at.value(code).at_least((numbers[axis] * size).value(code)))

        pixels = ((batch, own(y, 1), own(x + j, 2), channel) for j in range(len(line)))
        places = (Place(pixel, -1, self.choice) for pixel in pixels)
        frame.write_all(self.out, self.expr, zip(places, line, strict=True))


def _patch_reach(image: View, size: int) -> tuple[Array, Array]:
    spans = [tile_ranges(length - 2, size) for length in image.shape[1:3]]
    return box_reach(image, [tile_ranges(image.shape[0], 1), *((a, b + 2) for a, b in spans)])


def _transform(matrix: _Matrix, read: Callable[[int, int], Vec]) -> Iterator[list[Vec]]:
    side = range(len(matrix[0]))
    columns = [_times(matrix, [read(i, j) for i in side]) for j in side]
    for i in range(len(matrix)):
        yield _times(matrix, [column[i] for column in columns])


def _times(matrix: _Matrix, values: Sequence[Vec]) -> list[Vec]:
    """Rows for opposite points differ only in signs, so their sums of halves are shared."""

    def add(total: Vec, term: tuple[float, Vec]) -> Vec:
        factor, value = term
        return (
            total + value
            if factor == 1
            else total - value
            if factor == -1
            else value.fma(factor, total)
        )

    def combine(terms: Sequence[tuple[float, Vec]]) -> Vec:
        (factor, first), *rest = sorted(terms, key=lambda term: term[0] != 1)
        return reduce(add, rest, first if factor == 1 else first * factor)

    def shared(terms: list[tuple[float, Vec]]) -> Iterator[tuple[float, Vec]]:
        while terms:
            factor, value = terms.pop(0)
            if terms and abs(terms[0][0]) == abs(factor):
                other, neighbour = terms.pop(0)
                value = add(value, (other / factor, neighbour))
            yield factor, value

    results = []
    for row in matrix:
        terms = [(factor, value) for factor, value in zip(row, values, strict=True) if factor]
        if len(row) > len(matrix) > 2:
            terms = list(shared(terms))
        elif len(terms) == 4:
            halves = terms[0::2], terms[1::2]
            terms = [(h[1][0], combine([(f / h[1][0], v) for f, v in h])) for h in halves]
        results.append(combine(terms))
    return results


def with_winograd(items: Sequence[Item], target: Target) -> list[Item]:
    """Replace each 3x3 convolution for which that is quicker, and safe."""
    result: list[Item] = []
    delicate: set[Buffer] = set()  # those whose errors are magnified before the next sum hides them
    for item in reversed(items):
        scheme = _choose(item, target) if isinstance(item, ContractionKernel) else None
        for kernel in kernels_in([item]):
            nodes = _magnified(kernel, kernel.out.buffer in delicate)
            delicate |= {node.detail.buffer for node in nodes if node.op == "load"}
            if any(node.op == "produced" and node.type == "float32" for node in nodes):
                scheme = None
                if not isinstance(kernel, ContractionKernel):
                    delicate |= {view.buffer for view in kernel.reads()}
        result += (
            _replace(item, scheme)[::-1]
            if isinstance(item, ContractionKernel) and scheme
            else [item]
        )
    return result[::-1]


def _magnified(kernel: JitKernel, is_delicate: bool) -> set[Expr]:
    """The parts of a kernel's expression whose small errors would become large ones."""
    nodes = kernel.expr.nodes()
    sources = [a for n in nodes if n.op in _MAGNIFYING for a in n.args if a.type == "float32"]
    sources += [n.args[1] for n in nodes if n.op == "div" and n.args[1].op != "logistic_divisor"]
    return set(nodes) if is_delicate else {node for source in sources for node in source.nodes()}


def _is_dense(weights: Array) -> bool:
    """Whether every window's result owes something to most of its inputs, or else to none."""
    shares = np.count_nonzero(weights.reshape(len(weights), -1), axis=1) / weights[0].size
    return bool(((shares == 0) | (shares > 0.5)).all() and np.isfinite(weights).all())


def _choose(conv: ContractionKernel, target: Target) -> _Scheme | None:
    source, buffer = conv.source, conv.source.buffer
    if not isinstance(conv.weights, Filter) or source.shape[3:-1] != (1, 3, 3):
        return None
    if source.strides[1:3] != source.strides[4:6] or conv.out.strides[-1] != 1:
        return None
    (batch, height, width, _, channels), depth = conv.out.shape, source.shape[-1]
    if buffer.storage == "float32" and not buffer.limits:
        schemes = [_SMALL, _LARGE] if depth * channels <= _MOST_LARGE_WEIGHTS else [_SMALL]
    elif buffer.storage == "int16" and buffer.limits and buffer.limits[1] - buffer.limits[0] < 256:
        schemes = [_SMALL] if 9 * depth * 255**2 * _SMALL.gain < 2**31 else []
    else:
        return None
    if min(depth, channels) < target.lanes or min(height, width) < 4:
        return None

    costs, nbytes = target.costs, buffer.item_bytes
    # For one point of one tile; the weights of a point are fetched once for all tiles.
    products = depth * channels * nbytes / (4 * target.lanes * costs.products_per_cycle)
    transforms = costs.into_tiles_cycles * depth * nbytes / 4 + costs.from_tiles_cycles * channels
    fetch = depth * channels * nbytes / costs.far_bytes_per_cycle

    def cost(scheme: _Scheme | None) -> float:
        if scheme is None:
            return costs.direct_convolution_share * 9 * (batch * height * width * products + fetch)
        tiles = batch * math.ceil(height / scheme.size) * math.ceil(width / scheme.size)
        return (scheme.size + 2) ** 2 * (tiles * (products + transforms / target.lanes) + fetch)

    best = min([None, *schemes], key=cost)
    weights = conv.weights
    if best is None or buffer.limits:
        return best
    return best if weights.shelf.get("is dense", lambda: _is_dense(weights.values()[0])) else None


def _replace(conv: ContractionKernel, scheme: _Scheme) -> list[Item]:
    weights, patches, out = conv.weights, conv.source, conv.out.at(3, 0)
    assert isinstance(weights, Filter)
    (batch, height, width, channels), depth = out.shape, patches.shape[-1]
    is_integer, points = patches.buffer.storage == "int16", (scheme.size + 2) ** 2
    grid = (batch, math.ceil(height / scheme.size), math.ceil(width / scheme.size))

    def tiles(length: int, storage: str) -> View:
        limits = (-(2**15), 2**15 - 1) if storage == "int16" else None
        step = points * length + _SKEW
        rows = dense(Buffer(math.prod(grid) * step, storage, limits=limits), (*grid, step))
        return rows.slice(3, 0, points * length).split(3, length)

    def transformed() -> Array:
        taps = weights.values()[0].transpose(1, 2, 0, 3).astype(np.float32, order="C")
        both = np.kron(scheme.weights, scheme.weights).astype(np.float32)
        values = both @ (taps.reshape(9, -1) - np.float32(weights.zero_point))
        values = values if is_integer else values / np.float32(scheme.gain)
        return np.asarray(values.reshape(points, channels, depth), patches.buffer.storage)

    def by_tap() -> Array:
        return np.ascontiguousarray(weights.values()[0].transpose(1, 2, 3, 0), np.float32)

    before, after = (
        tiles(depth, patches.buffer.storage),
        tiles(channels, "int32" if is_integer else "float32"),
    )
    total = produced(after.buffer.type)
    total = total.apply("ashr", 2) if is_integer else total
    if weights.bias is not None:
        total += load(table(weights.bias[0].astype(total.type)).broadcast(out.shape))
    result = conv.expr.with_views(lambda view: view.at(3, 0)).with_produced(total)
    image = View(
        patches.buffer,
        (batch, height + 2, width + 2, depth),
        (*patches.strides[:3], 1),
        patches.offset,
    )
    nothing: Expr = produced(after.buffer.type)
    finish = _FromTiles(out, result, after, scheme, nodes=conv.nodes)
    if not is_integer:
        finish.image, finish.filter = image, table(weights.shelf.get("by tap", by_tap))
    factor = Filter(transformed, shelf=weights.shelf.part(scheme.size), is_far=weights.is_far)
    return [
        _IntoTiles(before, nothing, image, scheme, nodes=conv.nodes),
        ContractionKernel(after, nothing, before, factor, nodes=conv.nodes),
        finish,
    ]

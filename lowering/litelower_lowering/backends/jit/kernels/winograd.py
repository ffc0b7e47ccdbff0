"""Winograd's 3x3 convolution: two transforms around a contraction with fewer products.

For a tile of m x m outputs, Y = A ((G w G') * (B x B')) A'. On widened 8-bit activations the small
tile is exact in integers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import NamedTuple

import numpy as np

from litelower_lowering.backends.jit.expressions import Expr, load, produced
from litelower_lowering.backends.jit.frame import Frame, Place
from litelower_lowering.backends.jit.ir import Index, Vec
from litelower_lowering.backends.jit.kernels.base import (
    Kernel,
    box_reach,
    each_tile,
    floor_power_of_two,
    tile_ranges,
    tile_start,
)
from litelower_lowering.backends.jit.kernels.contraction import Contraction
from litelower_lowering.backends.jit.kernels.packing import Filter
from litelower_lowering.backends.jit.sequence import Item
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.backends.jit.views import Buffer, View, dense, table
from litelower_models.graph import Array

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
_SKEW = 16  # elements between tiles, which keeps them from sharing cache sets


@dataclass(eq=False)
class _Transform(Kernel):
    source: View
    scheme: _Scheme
    width: int = 1

    def inputs(self) -> list[View]:
        return [self.source]

    def parameters(self) -> Hashable:
        return self.scheme.size, self.width

    def operations(self) -> int:
        return 8 * max(self.out.size, self.source.size)

    def _prepare(self, target: Target, side: int, storage: Buffer) -> None:
        self.tiles = (1, side, side)
        most = target.lanes * 4 // storage.item_bytes
        self.width = floor_power_of_two(min(self.out.shape[-1], most))


class _IntoTiles(_Transform):
    """From a padded image to [batch, tiles down, tiles across, points, channels]."""

    def prepare(self, target: Target) -> None:
        self._prepare(target, 1, self.out.buffer)

    def reach(self, view: View) -> tuple[Array, Array]:
        if view != self.source:
            return super().reach(view)
        spans = [tile_ranges(length - 2, self.scheme.size) for length in view.shape[1:3]]
        return box_reach(view, [tile_ranges(view.shape[0], 1), *((a, b + 2) for a, b in spans)])

    def emit(self, frame: Frame) -> None:
        size = self.scheme.size
        with (
            self.each_row(frame) as row,
            each_tile(frame, self.out.shape[-1], self.width) as (_, channel),
        ):
            batch, *numbers = self.corner(row)
            y, x = (
                tile_start(n, length - 2, size)
                for n, length in zip(numbers, self.source.shape[1:], strict=False)
            )

            def read(i: int, j: int) -> Vec:
                return frame.read(
                    self.source, Place((batch, y + i, x + j, channel), -1, self.width)
                )

            for point, value in enumerate(
                chain.from_iterable(_transform(self.scheme.inputs, read))
            ):
                place = Place((batch, *numbers, Index(None, point), channel), -1, self.width)
                frame.store(self.out, place, value)


class _FromTiles(_Transform):
    def prepare(self, target: Target) -> None:
        self._prepare(target, self.scheme.size, self.source.buffer)

    def reach(self, view: View) -> tuple[Array, Array]:
        if view != self.source:
            return super().reach(view)
        return box_reach(view, [tile_ranges(length, 1) for length in view.shape[:3]])

    def emit(self, frame: Frame) -> None:
        with (
            self.each_row(frame) as row,
            each_tile(frame, self.out.shape[-1], self.width) as (_, channel),
        ):
            numbers, (batch, y, x) = self.tile_numbers(row), self.corner(row)

            def read(i: int, j: int) -> Vec:
                point = Index(None, i * (self.scheme.size + 2) + j)
                return frame.read(self.source, Place((*numbers, point, channel), -1, self.width))

            for i, line in enumerate(_transform(self.scheme.outputs, read)):
                places = (
                    Place((batch, y + i, x + j, channel), -1, self.width) for j in range(len(line))
                )
                frame.write_all(self.out, self.expr, zip(places, line, strict=True))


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
    """Replace each 3x3 convolution for which that is quicker."""
    result: list[Item] = []
    for item in items:
        scheme = _choose(item, target) if isinstance(item, Contraction) else None
        result += _replace(item, scheme) if isinstance(item, Contraction) and scheme else [item]
    return result


def _choose(conv: Contraction, target: Target) -> _Scheme | None:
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

    def cycles(points: int, tiles: int, transformed: bool) -> float:
        products = depth * channels * buffer.item_bytes / (8 * target.lanes)
        fetch = depth * channels * buffer.item_bytes / 12
        overhead = transformed * (1.2 * depth * buffer.item_bytes / 4 + 2 * channels) / target.lanes
        return points * (tiles * (products + overhead) + fetch)

    def cost(scheme: _Scheme | None) -> float:
        if scheme is None:
            return 0.9 * cycles(9, batch * height * width, False)
        tiles = batch * math.ceil(height / scheme.size) * math.ceil(width / scheme.size)
        return cycles((scheme.size + 2) ** 2, tiles, True)

    return min([None, *schemes], key=cost)


def _replace(conv: Contraction, scheme: _Scheme) -> list[Item]:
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
        return np.asarray(values.reshape(points, channels, depth), patches.buffer.storage)

    before, after = (
        tiles(depth, patches.buffer.storage),
        tiles(channels, "int32" if is_integer else "float32"),
    )
    total = produced(after.buffer.type)
    total = total.apply("ashr", 2) if is_integer else total * (1 / scheme.gain)
    if weights.bias is not None:
        total += load(table(weights.bias[0].astype(total.type)).broadcast(out.shape))
    result = conv.expr.with_views(lambda view: view.at(3, 0))
    result = result.rewrite(lambda node: total if node.op == "produced" else node)
    image = View(
        patches.buffer,
        (batch, height + 2, width + 2, depth),
        (*patches.strides[:3], 1),
        patches.offset,
    )
    nothing: Expr = produced(after.buffer.type)
    return [
        _IntoTiles(before, nothing, image, scheme, nodes=conv.nodes),
        Contraction(after, nothing, before, Filter(transformed), nodes=conv.nodes),
        _FromTiles(out, result, after, scheme, nodes=conv.nodes),
    ]

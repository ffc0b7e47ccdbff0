"""The Fourier transform of real rows, in float64 as LiteRT's is.

In float32 its rounding noise would swamp the quiet bins, which a log spectrum then magnifies.
A row of n reals is transformed as n / 2 complex numbers, by Stockham's method, and then untangled.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from litelower_lowering.backends.jit.codegen.frame import Frame, Place
from litelower_lowering.backends.jit.codegen.ir import Index, Vec
from litelower_lowering.backends.jit.ir.views import View
from litelower_lowering.backends.jit.kernels.base import JitKernel, constant_view, each_tile
from litelower_lowering.backends.jit.targets import Target
from litelower_models.graph import Shape

_Complex = tuple[Vec, Vec]  # real and imaginary parts, or the addresses of arrays of them


@dataclass(eq=False)
class RealFourier(JitKernel):
    """`source` is [rows, n], and `out` has n / 2 + 1 pairs of floats in each row."""

    source: View
    twiddles: View | None = field(default=None, init=False)
    choice: int = field(init=False, repr=False)  # how many points a vector has

    @property
    def tiles(self) -> Shape:
        return (1,)

    @property
    def points(self) -> int:
        return self.source.shape[1] // 2

    def inputs(self) -> list[View]:
        return [self.source, self.twiddles] if self.twiddles else [self.source]

    def change_views(self, change: Callable[[View], View]) -> None:
        super().change_views(change)
        self.source = change(self.source)

    def operations(self) -> int:
        return 5 * self.source.size * self.points.bit_length() // 2

    def candidates(self, target: Target) -> list[int]:
        return [min(target.lanes, self.points) // 2]

    def apply(self, choice: int, target: Target) -> Self:
        kernel, numbers = super().apply(choice, target), np.arange(self.points + 1)
        # Table 0 untangles. Table 1 + k is for the stage whose blocks have 2^k points.
        turns = [numbers / 2, *(numbers >> k << k for k in range(choice.bit_length()))]
        waves = np.exp(-2j * np.pi * np.array(turns) / self.points)
        kernel.twiddles = constant_view(np.stack([waves.real, waves.imag], axis=1))
        return kernel

    def emit(self, frame: Frame) -> None:
        code, points, width = frame.code, self.points, self.choice
        here, there = ((code.reserve(8 * points + 8), code.reserve(8 * points + 8)) for _ in "ab")
        with self.each_row(frame) as row:
            with each_tile(frame, points, width) as (_, at):
                pairs = frame.value(self.source, Place((row, at * 2), 1, 2 * width))
                real, imaginary = (pairs.pick(range(i, 2 * width, 2)) for i in (0, 1))
                _store(here, at, (real.cast("fpext", "double"), imaginary.cast("fpext", "double")))
            for stage in range(points.bit_length() - 1):
                self._butterflies(frame, stage, here, there)
                here, there = there, here
            _store(here, Index(None, points), _load(here, Index(), 1))
            with each_tile(frame, points + 1, width) as (_, at):
                real, imaginary = self._untangled(frame, here, at)
                pairs = _interleaved(real, imaginary, 1).cast("fptrunc", "float")
                frame.write(self.out, self.expr, Place((row, at * 2), 1, 2 * width), pairs)

    def _butterflies(self, frame: Frame, stage: int, source: _Complex, target: _Complex) -> None:
        half, width, block = self.points // 2, self.choice, 2**stage
        with frame.code.loop(0, half, width) as loop:
            at = loop.index
            (ar, ai), (br, bi) = _load(source, at, width), _load(source, at + half, width)
            if block < width:
                turned = _times((ar - br, ai - bi), self._twiddle(frame, 1 + stage, at, width))
                real, imaginary = map(_interleaved, (ar + br, ai + bi), turned, (block, block))
                _store(target, at * 2, (real, imaginary))
                return
            start = divmod(at, block)[0] * block
            wr, wi = self._twiddle(frame, 1, start, 1)
            turned = _times((ar - br, ai - bi), (wr.repeat(width), wi.repeat(width)))
            _store(target, at + start, (ar + br, ai + bi))
            _store(target, at + start + block, turned)

    def _untangled(self, frame: Frame, spectrum: _Complex, at: Index) -> _Complex:
        """Bins k and n / 2 - k together hold those of the even and of the odd samples."""
        width = self.choice
        ar, ai = _load(spectrum, at, width)
        mirrored = _load(spectrum, at * -1 + (self.points + 1 - width), width)
        br, bi = (part.pick(range(width)[::-1]) for part in mirrored)
        real, imaginary = _times((ai + bi, br - ar), self._twiddle(frame, 0, at, width))
        return (ar + br + real) * 0.5, (ai - bi + imaginary) * 0.5

    def _twiddle(self, frame: Frame, table: int, at: Index, width: int) -> _Complex:
        assert self.twiddles is not None
        starts = (Index(None, 2 * (2 * table + part) * (self.points + 1)) for part in (0, 1))
        real, imaginary = (frame.address(self.twiddles, [start]) for start in starts)
        return _load((real, imaginary), at, width)


def _load(arrays: _Complex, at: Index, width: int) -> _Complex:
    code = arrays[0].code
    real, imaginary = (
        code.load(code.address(array, at, "double"), "double", width, changes=True)
        for array in arrays
    )
    return real, imaginary


def _store(arrays: _Complex, at: Index, numbers: _Complex) -> None:
    for array, part in zip(arrays, numbers, strict=True):
        array.code.store(array.code.address(array, at, "double"), part)


def _times(a: _Complex, b: _Complex) -> _Complex:
    return a[0].fma(b[0], -(a[1] * b[1])), a[0].fma(b[1], a[1] * b[0])


def _interleaved(first: Vec, second: Vec, block: int) -> Vec:
    """Blocks of lanes from the two in turn."""
    starts = (at + side for at in range(0, first.lanes, block) for side in (0, first.lanes))
    return first.pick([start + lane for start in starts for lane in range(block)], second)

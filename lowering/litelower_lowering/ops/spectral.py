"""The Fourier transform."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from litelower_lowering.ir.definition import (
    FLOAT,
    INDEX,
    Kernel,
    Op,
    Operand,
    Result,
    at_least,
    operator,
)
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.common.checks import (
    bad_value,
    expect_shape,
    ints_from,
)
from litelower_lowering.runtime import Runtime
from litelower_models.graph import Array


@operator(
    "RFFT2D",
    Operand("input", FLOAT, rank=at_least(2)),
    Operand("FFT length", INDEX, rank=1, static=True),
)
@dataclass(frozen=True)
class Rfft2d(Op):
    """Over the last two axes, which are first cut or padded with zeros to `lengths`."""

    lengths: tuple[int, ...]

    @classmethod
    def parse(cls, step: Step) -> Self:
        tensor = step.input(1)
        expect_shape(tensor, "FFT length", (2,))
        lengths = ints_from(tensor, "FFT length", 1)
        if any(length.bit_count() != 1 for length in lengths):
            raise bad_value(tensor, "FFT length", "but both must be powers of two")
        return cls(lengths)

    def infer(self, step: Step) -> Sequence[Result]:
        height, width = self.lengths
        return [Result((*step.input().shape[:-2], height, width // 2 + 1), "complex64")]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        def run(data: Array, _: Array) -> Array:
            return np.fft.rfft2(data.astype(np.float64), self.lengths).astype(np.complex64)

        return run

"""The Fourier transform of real rows, and the parts of its result."""

from __future__ import annotations

import math

from litelower_lowering.backends.jit.ir.expressions import load, produced
from litelower_lowering.backends.jit.kernels.fourier import RealFourier
from litelower_lowering.backends.jit.rules.base import require, rule
from litelower_lowering.backends.jit.rules.lowering import Emit, Lowering
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.spectral import Rfft2d
from litelower_lowering.ops.unary import ComplexPart

_SHORTEST, _LONGEST = 16, 4096


@rule(Rfft2d, takes=("complex64",))
def _transform(step: Step, op: Rfft2d) -> Emit:
    (height, length), source = op.lengths, step.input()
    is_usual = height == 1 and _SHORTEST <= length <= _LONGEST and length.bit_count() == 1
    require(is_usual, f"it transforms single rows of {_SHORTEST} to {_LONGEST} elements")

    def emit(b: Lowering) -> None:
        count, given = math.prod(source.shape[:-2]), min(source.shape[-1], length)
        rows = b.reshape(b.view(source).at(-2, 0), (count, source.shape[-1])).slice(1, 0, given)
        rows = b.stored_as(rows, "float32", ((0, 0), (0, length - given)))
        b.add(RealFourier(b.fresh(step.output, (count, length + 2)), produced(), rows))

    return emit


@rule(ComplexPart, takes=("complex64",))
def _part(step: Step, op: ComplexPart) -> Emit:
    def emit(b: Lowering) -> None:
        real, imaginary = (b.view(step.input()).at(-1, part) for part in (0, 1))
        if step.name == "COMPLEX_ABS":
            b.compute(step.output, load(real).apply("hypot", load(imaginary)))
        else:
            b.bind(step.output, real if step.name == "REAL" else imaginary)

    return emit

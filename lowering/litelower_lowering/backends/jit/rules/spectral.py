"""The Fourier and Hadamard transforms of real rows, and the parts of complex numbers."""

from __future__ import annotations

import math

from litelower_lowering.backends.jit.ir.expressions import load, produced
from litelower_lowering.backends.jit.kernels.fourier import RealFourier
from litelower_lowering.backends.jit.kernels.hadamard import Hadamard
from litelower_lowering.backends.jit.rules.base import require, rule
from litelower_lowering.backends.jit.rules.lowering import Emit, Lowering
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.spectral import Rfft2d
from litelower_lowering.ops.unary import ComplexPart
from litelower_lowering.ops.vendor.hadamard import HadamardRotation

_SHORTEST, _LONGEST = 16, 4096
_LONGEST_ROTATION = 2**15  # a row is on the stack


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


@rule(HadamardRotation)
def _rotation(step: Step, op: HadamardRotation) -> Emit:
    require(op.size <= _LONGEST_ROTATION, f"it rotates up to {_LONGEST_ROTATION} elements at once")

    def emit(b: Lowering) -> None:
        length = max(op.size, math.gcd(step.output.size, 4 * b.target.lanes))
        rows = b.reshape(b.view(step.input()), (step.output.size // length, length))
        b.add(Hadamard(b.fresh(step.output, rows.shape), produced() * op.factor, rows, op.size))

    return emit

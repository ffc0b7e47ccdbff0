"""The Fourier transform of real rows, as two small contractions, and the parts of its result."""

from __future__ import annotations

import math

import numpy as np

from litelower_lowering.backends.jit.expressions import load, produced
from litelower_lowering.backends.jit.kernels.contraction import Contraction
from litelower_lowering.backends.jit.kernels.packing import Filter
from litelower_lowering.backends.jit.lowering import Emit, Lowering
from litelower_lowering.backends.jit.rules.base import require, rule
from litelower_lowering.backends.jit.views import temporary
from litelower_lowering.ops.spectral import Rfft2d
from litelower_lowering.ops.unary import ComplexPart
from litelower_lowering.steps import Step
from litelower_models.graph import Array

_SHORTEST, _LONGEST = 16, 4096


@rule(Rfft2d, takes=("complex64",))
def _transform(step: Step, op: Rfft2d) -> Emit:
    """With n = a * inner + b and k = j * outer + i, sum over a for each i, and then over b."""
    (height, length), source = op.lengths, step.input()
    is_usual = height == 1 and _SHORTEST <= length <= _LONGEST and length.bit_count() == 1
    require(is_usual, f"it transforms single rows of {_SHORTEST} to {_LONGEST} elements")
    outer = 1 << length.bit_length() // 2
    inner = length // outer
    kept = inner // 2 + 1  # the upper half of the spectrum mirrors the lower one

    def waves(frequencies: Array, times: Array) -> Array:
        return np.asarray(np.exp(-2j * np.pi * (frequencies * times % length) / length))

    def first() -> Array:
        turns = waves(np.arange(outer)[:, None], np.arange(outer) * inner)
        return np.stack([turns.real, turns.imag], 1).reshape(1, 2 * outer, outer)

    def second() -> Array:
        frequencies = np.arange(outer)[:, None] + np.arange(kept) * outer
        turns = waves(frequencies[..., None], np.arange(inner))
        rows = [
            np.stack(pair, -1) for pair in ((turns.real, -turns.imag), (turns.imag, turns.real))
        ]
        return np.stack(rows, 2).reshape(outer, 2 * kept, inner, 2)

    def emit(b: Lowering) -> None:
        count, given = math.prod(source.shape[:-2]), min(source.shape[-1], length)
        rows = b.reshape(b.view(source).at(-2, 0), (count, source.shape[-1])).slice(1, 0, given)
        rows = b.stored_as(rows, "float32", ((0, 0), (0, length - given)))
        partial = temporary((count, inner, 1, 2 * outer))
        columns = rows.split(1, inner).permute([0, 2, 1]).insert(2)
        b.add(Contraction(partial, produced(), columns, Filter(first)))
        spectrum = temporary((count, outer, 2 * kept))
        pairs = partial.at(2, 0).split(2, 2).permute([0, 2, 1, 3])
        b.add(Contraction(spectrum, produced(), pairs, Filter(second)))
        ordered = b.reshape(spectrum.split(2, 2).permute([0, 2, 1, 3]), (count, outer * kept, 2))
        b.bind(step.output, ordered.slice(1, 0, length // 2 + 1))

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

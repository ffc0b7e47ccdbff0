"""Nodes that sort numbers into levels."""

from __future__ import annotations

import numpy as np

from litelower_lowering.backends.jit.ir.expressions import constant, load
from litelower_lowering.backends.jit.ir.views import table
from litelower_lowering.backends.jit.rules.base import rule
from litelower_lowering.backends.jit.rules.lowering import Emit, Lowering
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.casting import FakeQuant
from litelower_lowering.ops.searching import Bucketize

_MOST_COMPARED = 32  # boundaries; beyond that, halving with look-ups is quicker


@rule(Bucketize)
def _bucketize(step: Step, op: Bucketize) -> Emit:
    count = len(op.boundaries)
    run = 1 << max((count // _MOST_COMPARED).bit_length(), 0)  # what the comparisons leave open

    def emit(b: Lowering) -> None:
        view = b.view(step.input())
        x, compared = load(view).cast("float32"), op.boundaries[run - 1 :: run]
        found = constant(len(compared) * run, "int32")
        for boundary in compared:
            found = x.apply("slt", boundary).select(found - run, found)
        edges = np.array([*op.boundaries, *[np.inf] * run], np.float32)
        for half in (run >> i for i in range(1, run.bit_length())):
            edge = load(table(edges).at(0, half - 1).broadcast(view.shape), found)
            found = x.apply("slt", edge).select(found, found + half)
        b.compute(step.output, found.apply("min", count))

    return emit


@rule(FakeQuant)
def _fake_quant(step: Step, op: FakeQuant) -> Emit:
    low, high, unit = op.nudged()

    def emit(b: Lowering) -> None:
        x = load(b.view(step.input()))
        inside = x.apply("sgt", low).select(x, low).apply("min", high)
        # The absolute value keeps the product apart from the sum, so that ties stay ties.
        steps = ((inside - low) * float(1 / np.float32(unit))).apply("fabs")
        b.compute(step.output, (steps + (0.5 - 2.0**-25)).apply("floor") * unit + low)

    return emit

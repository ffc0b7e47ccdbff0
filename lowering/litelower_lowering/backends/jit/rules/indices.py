"""What rules share that read or write at places which are known only at run time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litelower_lowering.backends.jit.ir.expressions import Expr, load
from litelower_lowering.backends.jit.ir.views import (
    View,
    table,
)
from litelower_lowering.backends.jit.rules.lowering import Lowering, zero_point
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.checks import stray_index
from litelower_models.graph import Shape


def checked_positions(b: Lowering, step: Step, source: Value, view: View, count: int) -> Expr:
    """Indices as int32. Those outside [0, count) are clamped, and then fail the call."""
    indices = load(view) + zero_point(source)
    if not source.is_constant:
        is_bad = indices.apply("slt", 0).apply("or", indices.apply("sge", count))
        b.check(step, indices, is_bad, lambda stray: stray_index(stray, count, source))
    return indices.clamp(0, count - 1).cast("int32")


def picked_along(data: View, first: int, last: int, shape: Shape) -> View:
    """`data` with the axes from `first` up to `last` replaced by ones that indices walk along."""
    return View(
        data.buffer,
        (*data.shape[:first], *shape, *data.shape[last:]),
        (*data.strides[:first], *[0] * len(shape), *data.strides[last:]),
        data.offset,
    )


def spread(indices: View, axes: Sequence[int], shape: Shape) -> View:
    """`indices` along `axes` of `shape`."""
    strides = dict(zip(axes, indices.strides, strict=True))
    return View(
        indices.buffer, shape, tuple(strides.get(a, 0) for a in range(len(shape))), indices.offset
    )


def counting(shape: Shape, axis: int) -> Expr:
    """Each element's position along an axis."""
    return load(spread(table(np.arange(shape[axis], dtype=np.int32)), [axis], shape))

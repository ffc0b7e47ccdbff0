"""Depthwise convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np

from litelower_lowering.backends.jit.ir.expressions import Expr, constant, load, produced
from litelower_lowering.backends.jit.ir.views import (
    LARGEST_EXACT_FLOAT,
    LOWEST,
    View,
    table,
    temporary,
)
from litelower_lowering.backends.jit.kernels.dot_window import DotWindow
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise
from litelower_lowering.backends.jit.kernels.window import WindowAxis, WindowKernel
from litelower_lowering.backends.jit.rules.arithmetic import Summation, numbered
from litelower_lowering.backends.jit.rules.base import activated, require, require_activation, rule
from litelower_lowering.backends.jit.rules.lowering import (
    Emit,
    Lowering,
    buffer_for,
    rounded,
    zero_point,
)
from litelower_lowering.backends.jit.rules.reductions import as_lines, reduction_of
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.execution.weights import Shelf
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.common.fused_activation import Activation
from litelower_lowering.ops.common.window import Window
from litelower_lowering.ops.convolution import Conv
from litelower_lowering.ops.pooling import Pool
from litelower_models.graph import Array, Shape

_WIDEST_WINDOW = 64  # its taps are unrolled
_WIDEST_SPAN = 256  # each tile that reaches over an edge has code of its own
_WIDEST_DOT_WINDOW = 10
_TRANSPOSED = (0, 2, 1, 3)
_AVERAGE_AWAY = 1 + 2.0**-20  # an average is often a tie, which must go away from zero


def is_depthwise(step: Step, op: Conv) -> bool:
    data = step.input()
    if data.rank != 4 or op.groups != data.shape[-1]:
        return False
    is_narrow = op.groups > 1 and step.output.shape[-1] // op.groups < 8
    return is_narrow and (op.arithmetic != "quantized" or _floats_suffice(step, op))


def _floats_suffice(step: Step, op: Conv) -> bool:
    """Whether, for any input, the window kernel's float32 sums are exact to a quarter of a step."""
    data, weights, bias = op.operands(step)
    taps = math.prod(op.window.size)
    largest = taps * buffer_for(data).largest * 2 ** (8 * weights.dtype.itemsize - 1)
    largest *= 2 if zero_point(weights) or weights.type == "uint8" else 1
    if bias is not None and data.type != "int16":
        largest += np.abs(bias.array.astype(np.int64))
    error = (largest > LARGEST_EXACT_FLOAT) * largest * taps / (2 * LARGEST_EXACT_FLOAT)
    return bool(np.max(error * op.factors(step)) <= 0.25)


def _slides(window: Window) -> list[WindowAxis]:
    require(max(window.size) <= _WIDEST_WINDOW, f"it takes windows up to {_WIDEST_WINDOW} wide")
    require(max(window.span) <= _WIDEST_SPAN, f"it takes windows that span up to {_WIDEST_SPAN}")
    before = (pair[0] for pair in window.padding)
    return [
        WindowAxis(*each)
        for each in zip(window.size, window.strides, window.dilation, before, strict=True)
    ]


def _counts(slide: WindowAxis, length: int, positions: int) -> Array:
    """How many taps fall inside the image, at each position."""
    starts = np.arange(positions)[:, None] * slide.stride - slide.before
    seen = starts + np.arange(slide.size) * slide.dilation
    return np.asarray(((seen >= 0) & (seen < length)).sum(axis=1))


def _sees_image(slides: Sequence[WindowAxis], image: Shape, output: Shape) -> bool:
    """Whether every position has a tap inside the image."""
    return all(
        (s.dilation == 1 and s.before < s.size and s.source(positions - 1, 0) < length)
        or _counts(s, length, positions).all()
        for s, length, positions in zip(slides, image[1:], output[1:], strict=False)
    )


def _slide(
    b: Lowering,
    out: View,
    result: Expr,
    source: View,
    slides: Sequence[WindowAxis],
    combine: Literal["weighted", "sum", "max"],
    weights: Callable[[Sequence[int]], Array] | None = None,
    shelf: Shelf | None = None,
) -> None:
    """`weights` takes the order of the image's axes."""
    if source.strides[-1] != 1 and source.shape[-1] > 1:
        source = b.copy(source)
    # Tiles lie across the image, so a tall, narrow one is turned.
    axes = _TRANSPOSED if out.shape[2] < min(out.shape[1], 4) else (0, 1, 2, 3)
    result = result.with_views(lambda view: view.permute(axes))
    down, across = slides[axes[1] - 1], slides[axes[2] - 1]
    taps = partial(weights, axes) if weights else None
    is_dotted = any(node.op == "produced" and node.type == "int32" for node in result.nodes())
    make = DotWindow if is_dotted else WindowKernel
    shelf = shelf.part(axes, down[:3], across[:3]) if shelf else Shelf()
    b.add(make(out.permute(axes), result, source.permute(axes), down, across, combine, taps, shelf))


def _suits_dots(target: Target, step: Step, op: Conv) -> bool:
    is_wide = step.output.shape[-1] == op.groups >= target.lanes
    is_short = max(op.window.size) <= _WIDEST_DOT_WINDOW and max(op.window.span) <= _WIDEST_WINDOW
    has_dots = bool(target.dot(target.byte_activations)) and not target.has_separate_add
    return step.input().type in ("int8", "uint8") and is_wide and is_short and has_dots


def depthwise(step: Step, op: Conv) -> Emit:
    data, output, own = step.input(), step.output, _slides(op.window)
    channels = output.shape[-1]
    require(_sees_image(own, data.shape, output.shape), "some of its windows see only padding")

    def emit(b: Lowering) -> None:
        arithmetic = Summation(b, step, op, 1, 1, in_floats=True)
        view, pending = b.padded(data)
        slides = [
            s._replace(before=s.before + p[0]) for s, p in zip(own, pending[1:], strict=False)
        ]
        if (
            not pending
            or any((*pending[0], *pending[3]))
            or max(map(max, pending)) > 16
            or not _sees_image(slides, view.shape, output.shape)
        ):
            view, slides = b.view(data), own
        view = b.reshape(view.insert(4, channels // op.groups), (*view.shape[:3], channels))
        if is_dotted := _suits_dots(b.target, step, op):
            arithmetic.storage = b.target.byte_activations
            view = b.stored_as(view, arithmetic.storage)

        def weights(axes: Sequence[int]) -> Array:
            (values, point), bias = arithmetic.values(), arithmetic.initial()
            taps = values().transpose(op.filter_axes).transpose(axes).reshape(channels, -1)
            rows = np.zeros((1 + taps.shape[1], channels), np.int64 if is_dotted else np.float32)
            rows[0], rows[1:] = 0 if bias is None else bias, taps.T
            rows[1:] -= point
            return rows

        result = arithmetic.finish(output.shape, numbered(channels))
        _slide(b, b.fresh(output), result, view, slides, "weighted", weights, arithmetic.shelf())

    return emit


@rule("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def _pool(step: Step, op: Pool) -> Emit:
    source, output, window = step.input(), step.output, op.window
    require_activation(op.activation, output)
    is_global = output.shape[1:3] == (1, 1)
    slides = [] if is_global else _slides(window)
    require(_sees_image(slides, source.shape, output.shape), "some windows see only padding")
    if source.type in LOWEST and op.kind != "max" and not is_global:
        most = LARGEST_EXACT_FLOAT // buffer_for(source).largest
        require(math.prod(window.size) <= most, f"it averages up to {most} {source.type} values")

    def finish(count: Expr) -> Expr:
        result = produced() if op.kind == "max" else produced() / count
        result = result.apply("sqrt") if op.kind == "l2" else result
        if source.type not in LOWEST:
            return activated(result, op.activation, output)
        if op.kind == "max":
            result += zero_point(source) - zero_point(output)
        else:
            result = (result + zero_point(source)) * _AVERAGE_AWAY - zero_point(output)
        is_free = op.activation is Activation.NONE
        return rounded(result, output) if is_free else activated(result, op.activation, output)

    def image(b: Lowering) -> View:
        view = b.view(source)
        if op.kind != "l2":
            return view
        b.add(Elementwise(squares := temporary(view.shape), load(view) * load(view)))
        return squares

    def emit_global(b: Lowering) -> None:
        view = image(b)
        for axis, (size, (before, _)) in enumerate(
            zip(window.size, window.padding, strict=True), 1
        ):
            view = view.slice(axis, 0, min(size - before, view.shape[axis]))
        lines, out = as_lines(b, view, (1, 2), output)
        result = finish(constant(view.shape[1] * view.shape[2]))
        b.add(reduction_of(out, result, load(lines), "max" if op.kind == "max" else "add"))

    def emit(b: Lowering) -> None:
        counts = np.outer(*map(_counts, slides, source.shape[1:], output.shape[1:]))
        count = load(table(counts.astype(np.float32)[..., None]).broadcast(output.shape))
        result = finish(constant(counts.max()) if counts.min() == counts.max() else count)
        _slide(b, b.fresh(output), result, image(b), slides, "max" if op.kind == "max" else "sum")

    return emit_global if is_global else emit

"""Dense layers, matrix products and convolutions, all as the one contraction."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from litelower_lowering.backends.jit.ir.expressions import load
from litelower_lowering.backends.jit.ir.views import View
from litelower_lowering.backends.jit.kernels.contraction import ContractionKernel
from litelower_lowering.backends.jit.kernels.reduction import Reduction
from litelower_lowering.backends.jit.rules.arithmetic import (
    Summation,
    numbered,
    require_finishable,
)
from litelower_lowering.backends.jit.rules.base import require, rule
from litelower_lowering.backends.jit.rules.lowering import Emit, Lowering
from litelower_lowering.backends.jit.rules.sparse import add_if_sparse
from litelower_lowering.backends.jit.rules.windows import depthwise, is_depthwise
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.convolution import Conv, TransposeConv
from litelower_lowering.ops.dense import BatchMatmul, FullyConnected
from litelower_lowering.ops.padding import Widths
from litelower_models.graph import Array, Shape

_MOST_UNTRANSPOSED_ROWS = 4  # with more, it pays to transpose weights that come at run time
_MOST_PHASES = 64
_MOST_PADDING = 64  # times the size of the input and the output


@rule(FullyConnected, BatchMatmul)
def _matrix_product(step: Step, op: FullyConnected | BatchMatmul) -> Emit:
    require_finishable(step, op)
    data, weights, _ = op.operands(step)
    output, channels = step.output, step.output.shape[-1]
    is_transposed = isinstance(op, FullyConnected) or op.transpose_second
    depth = weights.shape[-1 if is_transposed else -2]
    is_filter = weights.is_constant
    if not is_filter:
        require(op.arithmetic in ("float", "quantized"), "it takes these weights as a constant")
        require(weights.type == data.type, "it multiplies two tensors of one type")

    def rows(b: Lowering) -> View:
        view = b.view(data)
        if isinstance(op, BatchMatmul):
            return _swapped(view) if op.transpose_first else view
        return b.reshape(view, (*output.shape[:-1], depth)).insert(0)

    def by_filter(b: Lowering) -> None:
        """Each matrix of a batch of weights is a group."""
        if isinstance(op, FullyConnected) and add_if_sparse(b, step, op):
            return
        arithmetic, view = Summation(b, step, op, depth, channels), rows(b)
        numbers = np.tile(numbered(channels), (weights.size // (depth * channels), 1))

        def arrange(values: Array) -> Array:
            matrices = values.reshape(-1, *values.shape[-2:])
            return matrices if is_transposed else matrices.swapaxes(1, 2)

        if len(numbers) == 1:
            kernel, source = arithmetic.dense_kernel(arrange), arithmetic.source(view)
            source, out = (
                each.insert(len(view.shape) - 1)
                for each in (source, b.fresh(output, (*view.shape[:-1], channels)))
            )
        else:
            own = (1,) * (output.rank - weights.rank) + weights.shape[:-2]
            order = [
                *sorted(range(output.rank - 1), key=lambda a: (*own, 1)[a] > 1),
                output.rank - 1,
            ]
            pixels = [output.shape[axis] for axis in order[:-1] if (*own, 1)[axis] == 1]
            view = view.broadcast((*output.shape[:-1], depth)).permute(order)
            kernel = ContractionKernel
            source = arithmetic.source(b.reshape(view, (*pixels, len(numbers), depth)))
            out = b.reshape(b.fresh(output, order=order).permute(order), (*pixels, *numbers.shape))
        factor = arithmetic.filter(arrange, numbers)
        arithmetic.add(kernel(out, arithmetic.finish(out.shape, numbers), source, factor))

    def by_tensor(b: Lowering) -> None:
        arithmetic = Summation(b, step, op, depth, channels, in_floats=True, has_late_bias=True)
        source, factor = rows(b), b.view(weights)
        factor = _swapped(factor) if is_transposed else factor
        pixels = (*np.broadcast_shapes(source.shape[:-2], factor.shape[:-2]), source.shape[-2])
        out = b.fresh(output, (*pixels, 1, channels))
        result = arithmetic.finish(out.shape, numbered(channels))

        def spread(source: View, factor: View) -> tuple[View, View]:
            factor = factor.broadcast((*pixels[:-1], depth, channels))
            return (
                source.broadcast((*pixels, depth)).insert(len(pixels)),
                factor.insert(len(pixels) - 1, pixels[-1]).insert(len(pixels)),
            )

        is_along_depth = source.strides[-1] == factor.strides[-2] == 1 and depth >= b.target.lanes
        is_dense = isinstance(op, FullyConnected) and op.arithmetic == "float"
        if is_dense and is_along_depth and math.prod(pixels) <= _MOST_UNTRANSPOSED_ROWS:
            source, factor = spread(source, factor)
            products = load(source.insert(len(pixels) + 1, channels)) * load(_swapped(factor))
            b.add(Reduction(out, result, products, len(out.shape), "add"))
            return
        if source.buffer.limits or source.buffer.storage != "float32":  # floats may have any stride
            source = arithmetic.source(source)
        source, factor = spread(source, b.stored_as(factor, "float32"))
        arithmetic.add(ContractionKernel(out, result, source, factor))

    return by_filter if is_filter else by_tensor


def _swapped(view: View) -> View:
    rank = len(view.shape)
    return view.permute([*range(rank - 2), rank - 1, rank - 2])


def _patches(
    image: View, counts: Shape, strides: Shape, taps: Shape, dilation: Shape, groups: int
) -> View:
    """[batch, positions..., groups, taps..., channels of a group], of a padded image."""
    batch, *spatial, channel = image.strides
    depth = image.shape[-1] // groups
    steps = (
        batch,
        *(a * b for a, b in zip(spatial, strides, strict=True)),
        channel * depth,
        *(a * b for a, b in zip(spatial, dilation, strict=True)),
        channel,
    )
    shape = (image.shape[0], *counts, groups, *taps, depth)
    kept = tuple(stride if size > 1 else 0 for size, stride in zip(shape, steps, strict=True))
    return View(image.buffer, shape, kept, image.offset)


def _suits_winograd(op: Conv) -> bool:
    return op.window.span == op.window.size == (3, 3) and max(*op.window.strides, op.groups) == 1


def _splits_pairs(data: Value, op: Conv) -> bool:
    """Whether a pair of bfloat16 inputs, which one product takes, would lie in two groups."""
    return op.arithmetic == "float" and op.groups > 1 and data.shape[-1] // op.groups % 2 == 1


def _has_long_runs(data: Value, op: Conv) -> bool:
    """Whether it is as good as a dense layer, for a kernel that takes eight inputs at a time."""
    is_whole_steps = data.shape[-1] % 8 == 0 and not _suits_winograd(op)
    return op.groups == 1 and (max(op.window.size) == 1 or is_whole_steps)


def _unpadded(b: Lowering, data: Value, op: Conv) -> tuple[View, Widths]:
    """The image, and the zeros to put around it: the node's own, and those of a PAD before it."""
    own = ((0, 0), *op.window.padding, (0, 0))
    view, pending = b.padded(data)
    # Ranges are found before padding, so an image or a pixel that is only padding would have none.
    has_pixel_ranges = op.arithmetic == "dynamic-range" and max(op.window.size) == 1
    if not pending or any(pending[0]) or has_pixel_ranges:
        return b.view(data), own
    return view, tuple((p[0] + q[0], p[1] + q[1]) for p, q in zip(own, pending, strict=True))


@rule(Conv)
def _convolution(step: Step, op: Conv) -> Emit:
    require_finishable(step, op)
    data, weights, _ = op.operands(step)
    output, window, groups = step.output, op.window, op.groups
    require(weights.is_constant, "it takes constant weights")
    if is_depthwise(step, op):
        return depthwise(step, op)
    padded = (n + sum(pair) for n, pair in zip(data.shape[1:], window.padding, strict=False))
    require(
        math.prod(padded) * data.shape[0] <= _MOST_PADDING * (data.size + output.size + 1024),
        "its padding is far larger than its input",
    )
    channels = numbered(groups, output.shape[-1] // groups)
    is_pointwise = max(*window.size, *window.strides, groups) == 1 and op.filter_axes[0] == 0

    def arrange(values: Array) -> Array:
        ordered = values.transpose(op.filter_axes)
        return ordered.reshape(*channels.shape, *ordered.shape[1:])

    def emit(b: Lowering) -> None:
        if is_pointwise and add_if_sparse(b, step, op):
            return
        depth = weights.size // channels.size
        # In floats, Winograd's method saves more than 16-bit activations would.
        stays_float = _suits_winograd(op) and b.target.byte_activations == "int16"
        uses = 0 if stays_float else output.size * depth // data.size
        arithmetic = Summation(b, step, op, depth, uses, in_floats=_splits_pairs(data, op))
        kernel = arithmetic.dense_kernel(arrange) if _has_long_runs(data, op) else ContractionKernel
        # A pointwise layer may quantize each pixel by itself; any other takes the whole image.
        shared_axes = 1 if max(*window.size, *window.strides) == 1 else data.rank - 1
        image = arithmetic.source(*_unpadded(b, data, op), shared_axes=shared_axes)
        source = _patches(
            image, output.shape[1:-1], window.strides, window.size, window.dilation, groups
        )
        out = b.fresh(output, (*output.shape[:-1], *channels.shape))
        factor = arithmetic.filter(arrange, channels)
        arithmetic.add(kernel(out, arithmetic.finish(out.shape, channels), source, factor))

    return emit


@rule(TransposeConv)
def _transposed_convolution(step: Step, op: TransposeConv) -> Emit:
    """Outputs that are a stride apart see the same taps, so each such phase is a convolution."""
    require_finishable(step, op)
    data, weights, _ = op.operands(step)
    output, window = step.output, op.window
    require(weights.is_constant, "it takes constant weights")
    require(max(window.dilation) == 1, "it has no dilated transposed convolution")
    require(math.prod(window.strides) <= _MOST_PHASES, f"it takes at most {_MOST_PHASES} phases")
    sizes = list(zip(window.size, window.strides, strict=True))
    require(all(size >= stride for size, stride in sizes), "its window is smaller than its stride")
    extents, channels = output.shape[1:-1], output.shape[-1]
    phases = [
        [_Phase(start, extent, *size, before) for start in range(min(size[1], extent))]
        for extent, size, (before, _) in zip(extents, sizes, window.padding, strict=True)
    ]
    spatial = [
        (max(0, *(-p.first for p in axis)), max(0, *(p.stop - length for p in axis)))
        for axis, length in zip(phases, data.shape[1:], strict=False)
    ]
    ones = (1,) * len(extents)

    def emit(b: Lowering) -> None:
        arithmetic = Summation(b, step, op, weights.size // channels, 0)
        widths = ((0, 0), *spatial, (0, 0))
        image = arithmetic.source(b.view(data), widths, shared_axes=data.rank - 1)
        whole = b.fresh(output)
        is_tiled = window.size == window.strides and not any(map(any, (*widths, *window.padding)))
        if (
            is_tiled
            and data.rank == 4
            and output.size == data.size // data.shape[-1] * weights.size // data.shape[-1]
        ):
            # Each input pixel makes one block of outputs, so the block's rows are the groups.
            (height, width), depth = window.size, data.shape[-1]
            out = b.reshape(whole, (*data.shape[:2], height, data.shape[2], width * channels))
            out = out.permute([0, 1, 3, 2, 4])
            numbers = np.tile(numbered(channels), (height, width))
            factor = arithmetic.filter(
                lambda values: values.transpose(1, 2, 0, 3).reshape(height, -1, depth), numbers
            )
            arithmetic.add(
                ContractionKernel(
                    out, arithmetic.finish(out.shape, numbers), image.insert(3, height), factor
                )
            )
            return
        for phase in itertools.product(*phases):
            out, seen = whole, image
            for axis, (each, (before, _)) in enumerate(zip(phase, spatial, strict=True), 1):
                out = out.slice(axis, each.start, each.count, each.stride)
                seen = seen._replace(
                    offset=seen.offset + (each.first + before) * seen.strides[axis]
                )
            out, taps = out.insert(data.rank - 1), tuple(len(each.taps) for each in phase)

            def arrange(values: Array, phase: Sequence[_Phase] = phase) -> Array:
                chosen = np.ix_(range(channels), *(each.taps for each in phase))
                return np.asarray(values.transpose(op.filter_axes)[chosen][None])

            factor = arithmetic.filter(
                arrange, numbered(1, channels), tuple(map(str, (p.taps for p in phase)))
            )
            source = _patches(seen, out.shape[1:-2], ones, taps, ones, 1)
            arithmetic.add(
                ContractionKernel(
                    out, arithmetic.finish(out.shape, numbered(channels)), source, factor
                )
            )

    return emit


class _Phase:
    """Along one axis: the outputs from `start` on, the taps that reach them, and their inputs."""

    def __init__(self, start: int, extent: int, size: int, stride: int, before: int) -> None:
        self.start, self.stride, self.count = start, stride, len(range(start, extent, stride))
        self.taps = range((start + before) % stride, size, stride)[::-1]
        self.first = (start + before) // stride - (len(self.taps) - 1)
        self.stop = self.first + self.count + len(self.taps) - 1

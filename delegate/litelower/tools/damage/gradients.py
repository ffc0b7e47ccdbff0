"""How a change in a float node's inputs shows in its outputs, read backwards.

One backward pass tells how much every tensor matters to the model's outputs, where a run for each
layer would take hundreds. The results only rank layers, so they may be approximate.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from litelower.tools.damage.running import MOVES
from litelower_lowering.execution.evaluation import static_kernel
from litelower_lowering.ir.steps import Step
from litelower_lowering.runtime import Runtime
from litelower_models.graph import Array, Shape

# Gradients have one more axis than their tensor, the first, with an entry for each probe.
_Rule = Callable[[Step, Sequence[Any], Array, Array, int], Array]

_ACTIVATION_LIMITS = {1: (0, math.inf), 2: (-1, 1), 3: (0, 6)}  # by the schema's number
_POINTWISE = frozenset({
    "ABS", "CAST", "COS", "ELU", "EXP", "GELU", "HARD_SWISH", "LEAKY_RELU", "LOG", "LOGISTIC",
    "MAXIMUM", "MINIMUM", "NEG", "POW", "PRELU", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1",
    "RSQRT", "SIN", "SQRT", "SQUARE", "TANH",
})  # fmt: skip
_EXACT_INTEGERS = 2**24  # in float32


def pull_back(
    step: Step,
    inputs: Sequence[Array | None],
    outputs: Sequence[Array],
    gradients: Sequence[Array | None],
    rng: np.random.Generator,
) -> Iterator[tuple[int, Array]]:
    """The gradient of each computed float input by tensor index, from those of the outputs."""
    for position, (value, x) in enumerate(zip(step.inputs, inputs, strict=True)):
        if value is None or x is None or value.is_constant or x.dtype.kind != "f" or not x.size:
            continue
        for which, (y, g) in enumerate(zip(outputs, gradients, strict=True)):
            if g is None:
                continue
            if limits := _ACTIVATION_LIMITS.get(option(step, "fused_activation_function")):
                g = g * ((y > limits[0]) & (y < limits[1]))
            is_known = step.verdict == "ready" and not step.node.is_custom
            if is_known and step.name in _RULES and _is_data(step, position):
                found = _RULES[step.name](step, inputs, y, g, position)
            elif is_known and step.name in MOVES and x.size < _EXACT_INTEGERS:
                found = _moved(step, inputs, which, g, position)
            else:
                found = _of_equal_weight(x, y, g, rng)
            yield value.index, found.reshape(len(g), *x.shape).astype(np.float32, copy=False)


def option(step: Step, name: str, default: Any = 0) -> Any:
    return step.node.options.fields.get(name, default) if step.node.options else default


def _is_data(step: Step, position: int) -> bool:
    """The rules for layers cover their data, and not computed weights."""
    if step.name == "TRANSPOSE_CONV":
        return position == 2
    return position == 0 or _RULES[step.name] not in (_dense, _convolution)


def _of_equal_weight(x: Array, y: Array, g: Array, rng: np.random.Generator) -> Array:
    """For a node without a rule: a relative error passes through it unchanged."""
    gain = np.linalg.norm(g) * _rms(y) / (_rms(x) or 1) / math.sqrt(len(g) * x.size)
    return np.asarray(rng.standard_normal((len(g), *x.shape), np.float32) * gain)


def _rms(x: Array) -> float:
    return math.sqrt(np.square(x, dtype=np.float64).mean()) if x.size else 0.0


def _summed_to(g: Array, shape: Shape) -> Array:
    """Undo broadcasting."""
    padded = (*[1] * (g.ndim - 1 - len(shape)), *shape)
    axes = tuple(axis for axis, size in enumerate(padded, 1) if size == 1 != g.shape[axis])
    return g.sum(axes) if axes else g


def _moved(step: Step, inputs: Sequence[Any], which: int, g: Array, position: int) -> Array:
    """The node's own kernel tells where each element goes, if it is given their numbers."""
    x = inputs[position]
    marked = [np.zeros_like(a) if a is not None and a.dtype.kind == "f" else a for a in inputs]
    marked[position] = np.arange(1, x.size + 1, dtype=np.float32).reshape(x.shape)
    origins = static_kernel(step, Runtime())(*marked)[which].ravel()
    places = np.where((origins >= 1) & (origins <= x.size), origins, 0).astype(np.intp)
    return np.stack([np.bincount(places, each.ravel(), x.size + 1)[1:] for each in g])


def _transpose(step: Step, inputs: Sequence[Any], y: Array, g: Array, position: int) -> Array:
    return g.transpose(0, *np.argsort(inputs[1] % y.ndim) + 1)


def _arithmetic(step: Step, inputs: Sequence[Any], y: Array, g: Array, position: int) -> Array:
    x, other = inputs[position], inputs[1 - position]
    match step.name:
        case "SUB" if position:
            g = -g
        case "MUL":
            g = g * other
        case "DIV":
            g = g * (-y / x if position else 1 / other)
        case "SQUARED_DIFFERENCE":
            g = g * (2 * (x - other))
    return _summed_to(g, x.shape)


def _pointwise(step: Step, inputs: Sequence[Any], y: Array, g: Array, position: int) -> Array:
    x, nudged = inputs[position], list(inputs)
    nudged[position] = x + np.float32(0.01) * np.abs(x) + np.float32(1e-4 * np.abs(x).mean() or 1)
    slope = (static_kernel(step, Runtime())(*nudged)[0] - y) / (nudged[position] - x)
    return _summed_to(g * np.nan_to_num(slope, posinf=0, neginf=0), x.shape)


def _reduction(step: Step, inputs: Sequence[Any], y: Array, g: Array, position: int) -> Array:
    x = inputs[0]
    axes = set((inputs[1].ravel() % max(x.ndim, 1)).tolist())
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    g = g.reshape(len(g), *kept) * (y.size / x.size if step.name == "MEAN" else 1)
    if step.name in ("REDUCE_MAX", "REDUCE_MIN"):
        return np.asarray(g * (x == y.reshape(kept)))
    return np.broadcast_to(g, (len(g), *x.shape))


def _normalisation(step: Step, inputs: Sequence[Any], y: Array, g: Array, position: int) -> Array:
    if step.name == "LOG_SOFTMAX":
        return np.asarray(g - np.exp(y) * g.sum(-1, keepdims=True))
    along = (g * y).sum(-1, keepdims=True)
    if step.name == "SOFTMAX":
        return np.asarray((g - along) * (y * option(step, "beta", 1.0)))
    return np.asarray((g - along * y) / np.linalg.norm(inputs[0], axis=-1, keepdims=True))


def _dense(step: Step, inputs: Sequence[Any], y: Array, g: Array, position: int) -> Array:
    return np.asarray(g.reshape(-1, len(inputs[1])) @ inputs[1])


def _product(step: Step, inputs: Sequence[Any], y: Array, g: Array, position: int) -> Array:
    flips = option(step, "adj_x"), option(step, "adj_y")
    a, b = (x.swapaxes(-1, -2) if flip else x for x, flip in zip(inputs, flips, strict=True))
    found = a.swapaxes(-1, -2) @ g if position else g @ b.swapaxes(-1, -2)
    return _summed_to(found.swapaxes(-1, -2) if flips[position] else found, inputs[position].shape)


def _taps(
    step: Step, window: Sequence[int], wide: Shape, narrow: Shape
) -> Iterator[tuple[int, int, tuple[Any, ...], tuple[Any, ...]]]:
    """For each place in the window, the pixels that it links in the wide and the narrow tensor."""
    axes = []
    for letter, taps, long, short in zip("hw", window, wide[1:3], narrow[1:3], strict=True):
        stride = option(step, f"stride_{letter}", 1)
        gap = option(step, f"dilation_{letter}_factor", 1)
        before = max((short - 1) * stride + (taps - 1) * gap + 1 - long, 0) // 2
        links = []
        for tap in range(taps):
            offset = tap * gap - before
            first, end = max(-(offset // stride), 0), min((long - 1 - offset) // stride + 1, short)
            if first < end:
                reach = slice(first * stride + offset, (end - 1) * stride + offset + 1, stride)
                links.append((tap, reach, slice(first, end)))
        axes.append(links)
    for row, wide_rows, narrow_rows in axes[0]:
        for column, wide_columns, narrow_columns in axes[1]:
            here = (..., wide_rows, wide_columns, slice(None))
            yield row, column, here, (..., narrow_rows, narrow_columns, slice(None))


def _convolution(step: Step, inputs: Sequence[Any], y: Array, g: Array, position: int) -> Array:
    x, weights = inputs[position], inputs[1]
    found = np.zeros((len(g), *x.shape), np.float32)
    if step.name == "TRANSPOSE_CONV":
        for row, column, wide, narrow in _taps(step, weights.shape[1:3], y.shape, x.shape):
            found[narrow] += g[wide] @ weights[:, row, column]
        return found
    for row, column, wide, narrow in _taps(step, weights.shape[1:3], x.shape, y.shape):
        part, tap = g[narrow], weights[:, row, column]
        if step.name == "DEPTHWISE_CONV_2D":
            found[wide] += (part * tap[0]).reshape(*part.shape[:-1], x.shape[-1], -1).sum(-1)
        else:
            groups = x.shape[-1] // tap.shape[-1]
            rows = part.reshape(-1, groups, len(tap) // groups).swapaxes(0, 1)
            sums = rows @ tap.reshape(groups, -1, tap.shape[-1])
            found[wide] += sums.swapaxes(0, 1).reshape(*part.shape[:-1], -1)
    return found


def _pool(step: Step, inputs: Sequence[Any], y: Array, g: Array, position: int) -> Array:
    x, window = inputs[0], (option(step, "filter_height"), option(step, "filter_width"))
    found = np.zeros((len(g), *x.shape), np.float32)
    for _, _, wide, narrow in _taps(step, window, x.shape, y.shape):
        share = x[wide] == y[narrow] if step.name == "MAX_POOL_2D" else 1 / math.prod(window)
        found[wide] += g[narrow] * share
    return found


def _resize(step: Step, inputs: Sequence[Any], y: Array, g: Array, position: int) -> Array:
    """As if each pixel came from its nearest neighbour."""
    for axis in (1, 2):
        old, new = inputs[0].shape[axis], y.shape[axis]
        nearest = np.eye(old, dtype=np.float32)[np.arange(new) * old // new]
        g = np.moveaxis(np.moveaxis(g, axis + 1, -1) @ nearest, -1, axis + 1)
    return g


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(_POINTWISE, _pointwise),
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "CAST"), lambda s, x, y, g, p: g),
    **dict.fromkeys(("ADD", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE"), _arithmetic),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), _reduction),
    **dict.fromkeys(("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION"), _normalisation),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"), _convolution),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), _pool),
    "TRANSPOSE": _transpose,
    "FULLY_CONNECTED": _dense,
    "BATCH_MATMUL": _product,
    "RESIZE_BILINEAR": _resize,
}

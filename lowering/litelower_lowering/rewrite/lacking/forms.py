"""Other ways to write a node, in older and plainer operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from litelower_lowering.analysis.export import Spec, canonical, indices, new_value, reshape
from litelower_lowering.backends.xnnpack.rewrites import rewrite
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.checks import with_size
from litelower_lowering.ops.quant.fixed_point import dequantize
from litelower_lowering.ops.slicing import Slice
from litelower_lowering.rewrite.repairs import reshape_to
from litelower_lowering.rewrite.sizing import ShapeInvariants
from litelower_models.format.schema import make_options
from litelower_models.graph import Shape

_Form = Callable[[Step], list[Spec]]

_FORMS: dict[str, list[_Form]] = {}
_FOR_ANY_SIZE: set[_Form] = set()  # those that write no size into the file
_INDEXED = (
    "ARG_MAX ARG_MIN CUMSUM DYNAMIC_UPDATE_SLICE GATHER GATHER_ND MEAN MIRROR_PAD PAD PADV2 "
    "REDUCE_ALL REDUCE_MAX REDUCE_MIN REVERSE_V2 SUM"
)
_LAYERS = "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV BATCH_MATMUL SVDF"
_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"


def other_forms(step: Step, known: ShapeInvariants | None) -> Iterator[list[Spec]]:
    """The best first. `known` is None where no size is open."""
    if step.node.is_custom:
        return
    is_settled = known is None or known.is_settled(step)

    def sized(specs: list[Spec]) -> list[Spec]:
        for spec in () if is_settled else specs[:-1]:
            spec.outputs[0].dynamic = "an open size"  # so that it is declared as open
        return specs

    if step.name == "FULLY_CONNECTED":
        yield sized(_as_convolution(step, known.shape(step.output) if known else step.output.shape))
    is_fixed = known is None or all(known.is_fixed(v) for v in step.operands if v.is_constant)
    for form in _FORMS.get(step.name, ()):
        if is_settled or (is_fixed and form in _FOR_ANY_SIZE):
            yield sized(form(step))
    if is_settled and step.verdict == "ready":
        yield rewrite(step)


def _form(ops: str, *, any_size: bool = False) -> Callable[[_Form], _Form]:
    def register(form: _Form) -> _Form:
        for op in ops.split():
            _FORMS.setdefault(op, []).append(form)
        _FOR_ANY_SIZE.update([form] * any_size)
        return form

    return register


def _like(value: Value, shape: Shape | None = None) -> Value:
    return new_value(value.shape if shape is None else shape, value.type, value.quant)


def _floats(values: object) -> Value:
    array = np.asarray(values, np.float32)
    return new_value(array.shape, "float32", source=array)


def _as_convolution(step: Step, shape: Shape | None) -> list[Spec]:
    """Dynamic-range CONV_2D took a scale for each channel years before FULLY_CONNECTED did.

    It quantizes each picture of its batch by itself, so each row becomes one.
    """
    data, weights, bias = step.input(), step.input(1), step.inputs[2]
    is_hybrid = (data.type, weights.type) == ("float32", "int8") and weights.is_constant
    if not is_hybrid or not weights.quant or weights.quant.axis != 0 or not data.size:
        return []
    if shape is None or shape.count(-1) > 1:
        return []
    units, depth = weights.shape
    rows = data.size // depth
    pictures, result = _like(data, (rows, 1, 1, depth)), _like(step.output, (rows, 1, 1, units))
    filter_ = new_value(
        (units, 1, 1, depth), "int8", weights.quant, lambda: weights.array[:, None, None]
    )
    activation = step.options["fused_activation_function"]
    options = make_options(
        "Conv2DOptions", stride_w=1, stride_h=1, fused_activation_function=activation
    )
    operands = (pictures, filter_, bias or _floats(np.zeros(units)))
    return [
        reshape_to(data, (-1, 1, 1, depth), pictures),
        Spec("CONV_2D", operands, (result,), options),
        reshape_to(result, shape, step.output) if shape else reshape(result, step.output),
    ]


@_form(f"{_LAYERS} {_LSTM} EMBEDDING_LOOKUP", any_size=True)
def _with_float_weights(step: Step) -> list[Spec]:
    """The layer that dynamic-range arithmetic stands for. Sparse weights become dense too."""

    def plain(value: Value | None) -> Value | None:
        if value is None or not value.is_constant:
            return value
        if step.output.type == "float32" and (value.quant or value.type == "float16"):
            return new_value(value.shape, "float32", source=lambda: dequantize(value.array, value))
        dense = new_value(value.shape, value.type, value.quant, value.source)
        return dense if value.tensor.sparsity else value

    spec = canonical(step)
    inputs = tuple(map(plain, step.inputs if step.name == _LSTM else spec.inputs))
    if step.name == "SVDF" and inputs[3] is None and step.output.type == "float32":
        inputs = (*inputs[:3], _floats(np.zeros(step.output.shape[1])), inputs[4])
    return [replace(spec, inputs=inputs)]


@_form(_INDEXED, any_size=True)
def _with_int32_indices(step: Step) -> list[Spec]:
    spec = canonical(step)
    position = 2 if step.name == "DYNAMIC_UPDATE_SLICE" else 1
    given = step.input(position)
    if not given.is_constant or np.abs(given.array).max(initial=0) >= 2**31:
        return []
    inputs = (*spec.inputs[:position], indices(given.array), *spec.inputs[position + 1 :])
    return [replace(spec, inputs=inputs)]


@_form("TRANSPOSE", any_size=True)
def _with_plain_permutation(step: Step) -> list[Spec]:
    data, order = step.operands
    axes = indices(order.array % max(data.rank, 1)) if order.is_constant else order
    return [Spec(step.name, (data, axes), step.outputs)]


@_form("REVERSE_V2", any_size=True)
def _axis_by_axis(step: Step) -> list[Spec]:
    data, axes = step.operands
    specs: list[Spec] = []
    for count, axis in enumerate(axes.ints() if axes.is_constant else (), 1):
        result = step.output if count == axes.size else _like(data)
        specs.append(Spec(step.name, (data, indices([axis % data.rank])), (result,)))
        data = result
    return specs


@_form("SELECT")
def _as_broadcasting_select(step: Step) -> list[Spec]:
    """A vector condition chooses along the first axis, where broadcasting would take the last."""
    condition, *branches = step.operands
    if condition.rank in (0, step.output.rank):
        return [Spec("SELECT_V2", step.inputs, step.outputs)]
    column = _like(condition, condition.shape + (1,) * (step.output.rank - 1))
    return [reshape(condition, column), Spec("SELECT_V2", (column, *branches), step.outputs)]


@_form("RELU_N1_TO_1 RELU_0_TO_1", any_size=True)
def _as_two_limits(step: Step) -> list[Spec]:
    if step.output.type != "float32":
        return []
    raised, lowest = _like(step.output), _floats(-1 if step.name == "RELU_N1_TO_1" else 0)
    return [
        Spec("MAXIMUM", (step.input(), lowest), (raised,)),
        Spec("MINIMUM", (raised, _floats(1)), step.outputs),
    ]


@_form("POW", any_size=True)
def _as_square(step: Step) -> list[Spec]:
    base, power = step.operands
    if not power.is_constant or power.size != 1 or power.rank > base.rank or power.array != 2:
        return []
    return [Spec("MUL", (base, base), step.outputs, make_options("MulOptions"))]


@_form("REDUCE_ANY", any_size=True)
def _as_not_all_not(step: Step) -> list[Spec]:
    unset, none = _like(step.input()), _like(step.output)
    return [
        Spec("LOGICAL_NOT", (step.input(),), (unset,)),
        replace(canonical(step), op="REDUCE_ALL", inputs=(unset, step.input(1)), outputs=(none,)),
        Spec("LOGICAL_NOT", (none,), step.outputs),
    ]


@_form("TILE")
def _as_broadcasts(step: Step) -> list[Spec]:
    """Along each axis in turn: everything from that axis on is one block, which is repeated."""
    data, specs = step.input(), list[Spec]()
    for axis, size in enumerate(step.output.shape if step.output.size else ()):
        if (times := size // data.shape[axis]) > 1:
            outer = int(np.prod(data.shape[:axis]))
            blocks = _like(data, (outer, 1, data.size // outer))
            copies = _like(data, with_size(blocks.shape, 1, times))
            specs += [reshape(data, blocks)]
            specs += [Spec("BROADCAST_TO", (blocks, indices(copies.shape)), (copies,))]
            data = _like(data, with_size(data.shape, axis, size))
            specs.append(reshape(copies, data))
    return [*specs[:-1], reshape(specs[-1].input() if specs else data, step.output)]


@_form("STRIDED_SLICE")
def _with_plain_bounds(step: Step) -> list[Spec]:
    op = step.op
    if not isinstance(op, Slice) or not step.output.size:
        return []
    # An end before the first element can only be written by its mask.
    ends = [window.stop for window in op.window()]
    mask = sum(1 << axis for axis, end in enumerate(ends) if end is None)
    bounds = map(indices, (op.starts, [end or 0 for end in ends], op.steps))
    options = make_options("StridedSliceOptions", end_mask=mask)
    result = step.output if op.counts == step.output.shape else _like(step.output, op.counts)
    cut = Spec(step.name, (step.input(), *bounds), (result,), options)
    return [cut] if result is step.output else [cut, reshape(result, step.output)]

"""The nodes that LiteRT's GPU delegate takes, as rules that give a reason when it does not."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, fields

from litelower_lowering.analysis.export import Spec
from litelower_lowering.ir.values import Value
from litelower_lowering.targets.base import Breach, Constraints
from litelower_lowering.targets.gpu import operators as known
from litelower_models.diagnostics import brackets
from litelower_models.format import schema

HIGHEST_RANK = 4

_FLOAT = ("float32", "float16")
_WEIGHTS = (*_FLOAT, "int4", "int8", "uint8", "int32")  # the constants that it can read as floats
_CONSTANT_DATA = (*_FLOAT, "int8", "uint8", "int32", "bool")  # and those that it can work on
_SYMMETRIC = 1
_TANH = 4


@dataclass(frozen=True, eq=False)
class Offer(Spec):
    """A node as the delegate is shown it."""

    # Tensors that LiteRT works out as it allocates. Their types are never looked at.
    early: Container[int] = ()

    @property
    def computed(self) -> list[Value]:
        return [value for value in self.operands if not value.is_constant]


CONSTRAINTS = Constraints[Offer]()
_rule = CONSTRAINTS.rule


def refusal(spec: Spec, early: Container[int] = ()) -> Breach | None:
    stated = {field.name: getattr(spec, field.name) for field in fields(Spec)}
    return CONSTRAINTS.breach(Offer(**stated, early=early))


def _computed(node: Offer, position: int = 0, role: str = "input") -> Iterator[str]:
    if node.input(position).is_constant:
        yield f"the GPU takes no {node.op} of a constant {role}"


def _stored(value: Value, role: str, *types: str) -> Iterator[str]:
    if not value.is_constant:
        yield f"the GPU needs a constant {role}, but tensor {value.index} is computed"
    if types and value.type not in types:
        yield f"the GPU takes the {role} as {' or '.join(types)}, not {value.type}"
    if value.tensor.sparsity:
        yield f"the GPU takes no sparse {role}"


def _one_scale(*values: Value) -> Iterator[str]:
    for value in values:
        if value.type in ("int8", "uint8") and value.quant and value.quant.axis is not None:
            yield f"the GPU needs one scale for {value}"


def _ranks(node: Offer, value: Value, lowest: int) -> Iterator[str]:
    if value.rank < lowest and not value.dynamic:  # which may only lack a declared shape
        yield f"the GPU takes {node.op} at ranks {lowest} to {HIGHEST_RANK}, not on {value}"


def _is_row(value: Value) -> bool:
    return value.rank > 0 and value.size == value.shape[-1]


@_rule(fix="build the model without this operator, or move it to the model's start or end")
def _operator(node: Offer) -> Iterator[str]:
    """The operator is one of those on this page."""
    if node.op not in (known.CUSTOM if node.is_custom else known.BUILTIN):
        yield f"the GPU has no {node.op}"
    if node.op == "STABLEHLO_COMPOSITE" and node.option("name") not in known.COMPOSITES:
        yield f"the GPU has no composite {node.option('name')}"


@_rule(fix="reshape it to 4 dimensions or fewer, by merging neighbouring axes")
def _rank(node: Offer) -> Iterator[str]:
    """Every tensor has at most 4 dimensions."""
    for value in (*node.operands, *node.outputs):
        if value.rank > HIGHEST_RANK:
            yield f"the GPU takes ranks up to {HIGHEST_RANK}, not {value}"


@_rule(fix="compute this node in float; a model with 16-bit activations cannot use the GPU")
def _tensor_type(node: Offer) -> Iterator[str]:
    """Computed tensors are float or 8-bit. Arithmetic also takes int16 and int32, and operators
    that only move data take bool and all integers up to 32 bits. None takes int64."""
    is_composite = node.op == "STABLEHLO_COMPOSITE"
    read, written = known.tensor_types(node.option("name") if is_composite else node.op)
    for values, types, verb in ((node.computed, read, "read"), (node.outputs, written, "write")):
        for value in values:
            if value.type not in types and value.index not in node.early:
                yield f"the GPU's {node.op} does not {verb} {value.type}"


@_rule(fix="use the types and ranks that an older version of the operator has")
def _version(node: Offer) -> Iterator[str]:
    """The operator's version is one that the delegate knows."""
    if node.version > (newest := known.NEWEST_VERSIONS.get(node.op, node.version)):
        yield f"the GPU takes {node.op} up to version {newest}, not {node.version}"


@_rule(fix="quantize it with one scale")
def _activation_scale(node: Offer) -> Iterator[str]:
    """A computed 8-bit tensor has one scale."""
    yield from _one_scale(*node.computed, *node.outputs)


@_rule()
def _fused_activation(node: Offer) -> Iterator[str]:
    """A fused activation is not SIGN_BIT."""
    names = schema.enum_names("ActivationFunctionType")
    if names.get(node.option("fused_activation_function")) == "SIGN_BIT":
        yield "the GPU cannot fuse the activation SIGN_BIT"


@_rule(
    *known.UNARY, *known.RELUS, "AVERAGE_POOL_2D", "CAST", "HARD_SWISH", "MAX_POOL_2D", "QUANTIZE",
    "SOFTMAX", "BITCAST", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "STABLEHLO_CBRT",
)  # fmt: skip
def _computed_input(node: Offer) -> Iterator[str]:
    """The input is not a constant."""
    yield from _computed(node)


@_rule(
    *known.REDUCTIONS, *known.PADS, "ARG_MAX", "RESHAPE", "RESIZE_BILINEAR",
    "RESIZE_NEAREST_NEIGHBOR", "REVERSE_V2", "SPLIT_V", "STABLEHLO_BROADCAST_IN_DIM", "TILE",
    "TOPK_V2", "TRANSPOSE", fix="make them constants when you export the model",
)  # fmt: skip
def _constant_settings(node: Offer) -> Iterator[str]:
    """All inputs but the first are constants. The first is computed, unless it is reduced or
    padded."""
    if node.op not in (*known.REDUCTIONS, *known.PADS):
        yield from _computed(node)
    for value in node.operands[1:]:
        if not value.is_constant:
            yield f"the GPU needs the settings of {node.op} constant, but {value} is computed"


@_rule(*known.BINARY)
def _binary(node: Offer) -> Iterator[str]:
    """Two inputs, and the same one twice only in ADD and MUL. A scalar meets
    only a constant or another scalar. A constant of one element is float, 8-bit or int32."""
    if len(node.operands) != 2:
        yield f"the GPU takes {node.op} of 2 inputs, not {len(node.operands)}"
    left, right = node.operands
    if left is right and node.op not in ("ADD", "ADD_N", "MUL"):
        yield f"the GPU takes no {node.op} of a tensor with itself"
    if len(node.computed) == 2:
        if left.rank != right.rank and not min(left.rank, right.rank):
            yield f"the GPU cannot broadcast a computed scalar in {node.op}"
        return
    for constant in (value for value in node.operands if value.is_constant):
        yield from _stored(constant, "operand")
        is_real = constant.type in _FLOAT or (constant.type in _WEIGHTS and constant.quant)
        if node.computed and constant.size == 1 and not is_real and constant.type != "int32":
            yield f"the GPU takes no single {constant.type} constant in {node.op}"


@_rule(*known.BINARY, *known.REDUCTIONS, *known.PADS, fix="compute it before you export the model")
def _only_constants(node: Offer) -> Iterator[str]:
    """Where no input is computed, the data is float, 8-bit, int32 or bool, and two operands have
    one rank."""
    data = node.operands if node.op in known.BINARY else node.operands[:1]
    for value in () if node.computed else data:
        yield from _stored(value, "constant input", *_CONSTANT_DATA)
        if value.rank != data[0].rank:
            yield f"the GPU takes no {node.op} of two constants of different ranks"


@_rule("CONCATENATION")
def _concatenated_constant(node: Offer) -> Iterator[str]:
    """A constant input is float, 8-bit, int32 or bool."""
    for value in (value for value in node.operands if value.is_constant):
        yield from _stored(value, "constant input", *_CONSTANT_DATA)


@_rule(*known.REDUCTIONS, "REVERSE_V2", "ARG_MAX")
def _axes(node: Offer) -> Iterator[str]:
    """The axes are int32, and the input is no scalar."""
    yield from _stored(node.input(1), "axes", "int32")
    yield from _ranks(node, node.input(), 1)


@_rule("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
def _layer(node: Offer) -> Iterator[str]:
    """The input is computed, and the weights or the bias are constant. Quantized weights of a dense
    layer are signed and not shuffled. A depthwise layer states its true depth multiplier."""
    data, weights = node.input(), node.input(1)
    yield from _computed(node)
    if len(node.computed) > 2:
        yield f"the GPU needs constant weights or a constant bias in {node.op}"
    if node.option("weights_format"):
        yield "the GPU takes no shuffled weights"
    is_affine = weights.quant is not None and not weights.quant.block
    if node.op == "FULLY_CONNECTED" and is_affine and weights.type not in ("int8", "int4", "int2"):
        yield f"the GPU takes a dense layer's quantized weights up to int8, not {weights.type}"
    if node.op == "DEPTHWISE_CONV_2D":
        multiplier = node.option("depth_multiplier")
        if data.rank and data.shape[3] * multiplier != weights.shape[3]:
            yield f"the depth multiplier {multiplier} does not fit {weights}"
        if len(node.computed) == 1:
            yield from _stored(weights, "filter", *_WEIGHTS)
        else:
            yield from _one_scale(weights)


@_rule("TRANSPOSE_CONV")
def _transposed_convolution(node: Offer) -> Iterator[str]:
    """At most two inputs are computed."""
    if not 1 <= len(node.computed) <= 2:
        yield f"the GPU takes 1 or 2 computed inputs in {node.op}, not {len(node.computed)}"
    if len(node.computed) == 1:
        yield from _stored(node.input(1), "filter", *_WEIGHTS)
    else:
        yield from _one_scale(node.input(1))


@_rule("BATCH_MATMUL", fix="put a constant on the right, and tile a batch that is broadcast")
def _matrix_product(node: Offer) -> Iterator[str]:
    """The left operand is computed. Both have the same batch axes, unless the right one is a
    constant matrix."""
    yield from _computed(node, role="left operand")
    if node.input(1).is_constant:
        yield from _stored(node.input(1), "right operand", *_WEIGHTS)
    left, right = node.operands
    batches = {(1, 1, *value.shape[:-2])[-2:] for value in (left, right)}
    is_shared = right.is_constant and right.rank == 2
    if len(batches) > 1 and not is_shared and not (left.dynamic or right.dynamic):
        yield f"the GPU does not broadcast the batches of {left} and {right}"


@_rule("DEQUANTIZE")
def _dequantize(node: Offer) -> Iterator[str]:
    """The input is not int16. A constant has 2 to 4 dimensions, and a computed input has a scale.
    Constant float16 weights count as part of the nodes that read them."""
    data = node.input()
    if data.type == "int16":
        yield "the GPU does not dequantize int16"
    if data.is_constant:
        yield from _ranks(node, data, 2)
        yield from _stored(data, "input", *_WEIGHTS)
    elif data.quant is None:
        yield f"the GPU does not dequantize the computed {data}, which has no scale"


@_rule("EMBEDDING_LOOKUP")
def _embedding(node: Offer) -> Iterator[str]:
    """The table is a float32 constant, or a quantized matrix of int8, int4 or int2."""
    table = node.input(1)
    if table.type == "float32":
        yield from _stored(table, "table")
    elif table.type not in ("int8", "int4", "int2") or table.quant is None:
        yield f"the GPU takes a table of float32 or of quantized signed integers, not {table}"
    elif table.rank != 2 and table.shape[1:] != (1, 1, table.shape[-1]):
        yield f"the GPU takes a quantized table as a matrix, not {table}"


@_rule("GATHER", fix="flatten the indices to a list of int32, and reshape the result")
def _gather(node: Offer) -> Iterator[str]:
    """The indices are a list of int32, and the inputs are not both constant."""
    positions = node.input(1)
    if not node.computed:
        yield "the GPU takes no GATHER of two constants"
    if positions.rank != 1 or positions.type != "int32":
        yield f"the GPU takes indices as a list of int32, not {positions}"
    yield from _one_scale(node.input())


@_rule("SLICE", "STRIDED_SLICE")
def _slice(node: Offer) -> Iterator[str]:
    """The ranges are constant int32. SLICE's input is computed and no scalar."""
    if node.op == "SLICE":
        yield from _computed(node)
        yield from _ranks(node, node.input(), 1)
    for value in node.operands[1:]:
        yield from _stored(value, "range", "int32")


@_rule("STRIDED_SLICE", fix="use SLICE and RESHAPE")
def _strided_slice(node: Offer) -> Iterator[str]:
    """A range inside each axis, positive strides, and no axis added or removed."""
    data = node.input()
    for mask in ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask"):
        if node.option(mask):
            yield f"the GPU takes no {mask}"
    yield from _ranks(node, data, 1)
    begins, ends, strides = (value.ints() for value in node.operands[1:])
    if len(strides) != data.rank:
        yield "the GPU needs a range for each axis"
    if min(strides) <= 0:
        yield f"the GPU takes positive strides, not {brackets(strides)}"
    for axis, size in enumerate(data.shape):
        begin = 0 if node.option("begin_mask") >> axis & 1 else begins[axis]
        end = size if node.option("end_mask") >> axis & 1 else ends[axis]
        span = end + size * (end < 0) - begin - size * (begin < 0)
        if int((span + strides[axis] - 1) / strides[axis]) != node.outputs[0].shape[axis]:
            yield f"the GPU does not clamp the range {begin}:{end} to an axis of {size}"


@_rule(*known.PADS, fix="reshape it to 4 dimensions")
def _padding(node: Offer) -> Iterator[str]:
    """Rank 3 or 4, with int32 widths. MIRROR_PAD reflects."""
    if node.op == "MIRROR_PAD" and node.option("mode") == _SYMMETRIC:
        yield "the GPU mirrors only in the mode REFLECT"
    yield from _ranks(node, node.input(), 3)
    yield from _stored(node.input(1), "padding", "int32")
    if len(node.operands) > 2:
        yield from _stored(node.input(2), "value", *_WEIGHTS)


@_rule("TRANSPOSE")
def _transpose(node: Offer) -> Iterator[str]:
    """Rank 2 to 4, with an int32 permutation."""
    yield from _ranks(node, node.input(), 2)
    yield from _stored(node.input(1), "permutation", "int32")


@_rule("SELECT", "SELECT_V2", fix="tile the choices to the output's shape")
def _select(node: Offer) -> Iterator[str]:
    """Each choice has the output's shape or is a scalar."""
    for value in node.operands[1:]:
        if value.shape not in ((), (1,), node.outputs[0].shape):
            yield f"the GPU does not broadcast the choice {value}"


@_rule("PRELU")
def _prelu(node: Offer) -> Iterator[str]:
    """The slope is a constant with a value for each channel, or for each element of a picture."""
    shape, slope = node.input().shape, node.input(1)
    yield from _stored(slope, "slope", *_WEIGHTS)
    picture = (1, 1, 1, *shape[1:])[-3:]  # the first axis is always the batch
    if slope.size != picture[-1] if _is_row(slope) else slope.shape not in (picture, (1, *picture)):
        yield f"the GPU needs a slope for each channel or element of {node.input()}, not {slope}"


@_rule("SOFTMAX", fix="multiply by beta first")
def _softmax(node: Offer) -> Iterator[str]:
    """Beta is 1."""
    if node.option("beta") != 1:
        yield f"the GPU needs a beta of 1, not {node.option('beta'):g}"


@_rule("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _blocks(node: Offer) -> Iterator[str]:
    """Blocks of 2 or more."""
    if node.option("block_size") < 2:
        yield "the GPU needs blocks of 2 or more"


@_rule("CUMSUM")
def _cumulative_sum(node: Offer) -> Iterator[str]:
    """Float, along a constant axis."""
    if node.input().type not in _FLOAT:
        yield f"the GPU's CUMSUM does not read {node.input().type}"
    yield from _stored(node.input(1), "axis", "int32")


@_rule("DYNAMIC_UPDATE_SLICE")
def _update_slice(node: Offer) -> Iterator[str]:
    """The start is computed int32, and the operand is no scalar."""
    yield from _computed(node, 2, "start")
    if node.input(2).type != "int32":
        yield f"the GPU takes the start as int32, not {node.input(2).type}"
    yield from _ranks(node, node.input(), 1)


@_rule("ONE_HOT")
def _one_hot(node: Offer) -> Iterator[str]:
    """The new axis is -1."""
    shape = node.input().shape
    if node.option("axis") not in (-1, *shape[-1:]):
        yield f"the GPU needs the axis -1, not {node.option('axis')}"


@_rule("LSTM")
def _lstm(node: Offer) -> Iterator[str]:
    """The basic kernel with TANH, no clipping, and constant weights."""
    if node.option("fused_activation_function") != _TANH:
        yield "the GPU's LSTM needs the activation TANH"
    if node.option("kernel_type") and (node.option("cell_clip") or node.option("proj_clip")):
        yield "the GPU's basic LSTM does not clip"
    if node.option("kernel_type") and len(node.computed) != 3:
        yield "the GPU's basic LSTM needs constant weights"

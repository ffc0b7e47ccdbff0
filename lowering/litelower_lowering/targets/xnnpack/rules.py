"""The nodes that LiteRT's XNNPACK delegate claims, as rules that give a reason when it does not."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from litelower_lowering.analysis.export import Spec
from litelower_lowering.ir.values import Value
from litelower_lowering.targets.base import Constraints
from litelower_models.diagnostics import Code, brackets
from litelower_models.format import schema

XNNPACK_LIMIT = Code(
    "xnnpack-limit",
    "note",
    "The node is well-formed, but XNNPACK has no kernel for its operator, types or options. The "
    "next back end or the host runs it.",
)

CONSTRAINTS = Constraints[Spec]()
RULES = CONSTRAINTS.ops  # the operators that it has
CUSTOM = frozenset({"Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D"})
HIGHEST_RANK = 6
MOST_CONCATENATED = 5
MOST_SPLITS = 4
FLOAT = ("float32", "float16")
EIGHT_BIT = ("int8", "uint8")
DATA = (*FLOAT, *EIGHT_BIT)

_CLAMPS = ("NONE", "RELU", "RELU_N1_TO_1", "RELU6")
_SHAPED = CUSTOM | {"CONV_2D", "DEPTHWISE_CONV_2D", "PAD", "RESIZE_BILINEAR", "TRANSPOSE_CONV"}
_SAME, _VALID = 0, 1
_SPARSE_DENSE_LAYER_VERSION = 8


def declined(spec: Spec) -> str | None:
    """Why XNNPACK would leave a well-formed node to LiteRT's own kernels."""
    breach = CONSTRAINTS.breach(spec)
    return breach.reason if breach else None


_rule = CONSTRAINTS.rule


@_rule()
def _operator(spec: Spec) -> Iterator[str]:
    """The operator is one of those on this page."""
    if spec.op not in RULES or spec.is_custom != (spec.op in CUSTOM):
        yield f"XNNPACK has no {spec.op}"


@_rule(*sorted(_SHAPED))
def _declared_shape(spec: Spec) -> Iterator[str]:
    """The output is declared with its shape."""
    if not all(output.shape for output in spec.outputs):
        yield f"XNNPACK needs the output of {spec.op} to be declared with its shape"


def typed(spec: Spec, types: Collection[str], *values: Value) -> Iterator[str]:
    for value in values:
        if value.type not in types:
            yield f"XNNPACK takes {spec.op} in {', '.join(types)}, not {value.type}"
        if value.type in EIGHT_BIT and (value.quant is None or value.quant.scales.size != 1):
            yield f"XNNPACK needs one scale for {value}"


def _data(spec: Spec, types: Collection[str] = DATA, position: int = 0) -> Iterator[str]:
    return typed(spec, types, spec.input(position), *spec.outputs)


def _ranked(spec: Spec, *values: Value, lowest: int = 0) -> Iterator[str]:
    for value in values:
        if not lowest <= value.rank <= HIGHEST_RANK:
            yield f"XNNPACK takes {spec.op} at ranks {lowest} to {HIGHEST_RANK}, not {value.rank}"
        if not value.size:
            yield f"XNNPACK takes no {spec.op} on the empty {value}"


def _constant(value: Value, role: str, types: Collection[str] = ()) -> Iterator[str]:
    if not value.is_constant:
        yield f"XNNPACK needs a constant {role}, but tensor {value.index} is computed"
    if not value.size:
        yield f"XNNPACK takes no empty {role}"
    if types and value.type not in types:
        yield f"XNNPACK takes the {role} as {' or '.join(types)}, not {value.type}"


def _clamp(spec: Spec) -> Iterator[str]:
    name = schema.enum_names("ActivationFunctionType").get(spec.option("fused_activation_function"))
    if name not in _CLAMPS:
        yield f"XNNPACK cannot fuse the activation {name}"


def _ratio(what: str, ratio: float, lowest: float, highest: float) -> Iterator[str]:
    if not lowest <= np.float32(ratio) < highest:
        yield f"XNNPACK needs {what} from {lowest:g} to {highest:g}, not {ratio:g}"


def scale_of(value: Value) -> float:
    return value.quant.scale if value.quant else 1.0


def is_requantized(source: Value, target: Value) -> bool:
    return source.type in EIGHT_BIT and not (source.quant and source.quant.same_as(target.quant))


@_rule(
    "ABS", "CEIL", "COS", "EXP", "FLOOR", "GELU", "HARD_SWISH", "LOG", "NEG", "RELU", "RELU6",
    "RELU_N1_TO_1", "ROUND", "RSQRT", "SIN", "SQRT", "SQUARE",
)  # fmt: skip
def _float_unary(spec: Spec) -> Iterator[str]:
    """Float, not empty, and of rank 6 at most."""
    yield from _data(spec, FLOAT)
    yield from _ranked(spec, spec.input())


@_rule("LOGISTIC", "TANH", "ELU")
def _table_unary(spec: Spec) -> Iterator[str]:
    """Float or 8-bit (no uint8 ELU), not empty, and of rank 6 at most."""
    yield from _data(spec, (*FLOAT, "int8") if spec.op == "ELU" else DATA)
    yield from _ranked(spec, spec.input())


@_rule("LEAKY_RELU")
def _leaky_relu(spec: Spec) -> Iterator[str]:
    """Float or 8-bit, with a normal slope. Scales differ by a factor from 1/256 to 128."""
    yield from _table_unary(spec)
    slope = spec.option("alpha")
    if not np.finfo(np.float32).tiny <= abs(slope) < np.inf:
        yield f"XNNPACK takes no slope of {slope:g}"
    if spec.input().type in EIGHT_BIT:
        ratio = scale_of(spec.input()) / scale_of(spec.outputs[0])
        yield from _ratio("the input's scale over the output's", ratio, 2**-8, 128)
        yield from _ratio("the slope times that ratio", abs(ratio * slope), 2**-8, 127.996)


@_rule("DEQUANTIZE")
def _dequantize(spec: Spec) -> Iterator[str]:
    """From 8 bits with one scale to float."""
    yield from typed(spec, EIGHT_BIT, spec.input())
    yield from typed(spec, FLOAT, spec.outputs[0])
    yield from _ranked(spec, spec.input())


@_rule("QUANTIZE")
def _quantize(spec: Spec) -> Iterator[str]:
    """From float, or within one 8-bit type by a factor from 1/256 to 128."""
    yield from _table_unary(spec)
    data, output = spec.input(), spec.outputs[0]
    if data.type in EIGHT_BIT:
        if data.type != output.type:
            yield f"XNNPACK does not requantize {data.type} to {output.type}"
        ratio = scale_of(data) / scale_of(output)
        yield from _ratio("the input's scale over the output's", ratio, 2**-8, 128.00001)


@_rule("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "PRELU", "SQUARED_DIFFERENCE")
def _binary(spec: Spec) -> Iterator[str]:
    """Float, or 8-bit for ADD, SUB and MUL with scales near the output's. The activation only
    clamps. PRELU's slope is constant."""
    left, right, output = spec.input(), spec.input(1), spec.outputs[0]
    yield from typed(spec, DATA if spec.op in ("ADD", "SUB", "MUL") else FLOAT, left, right, output)
    yield from _ranked(spec, left, right)
    yield from _clamp(spec)
    if spec.op == "PRELU":
        yield from _constant(right, "slope")
    if output.type in EIGHT_BIT and spec.op == "MUL":
        ratio = scale_of(left) * scale_of(right) / scale_of(output)
        yield from _ratio("the inputs' scales over the output's", ratio, 2**-16, 256)
    elif output.type in EIGHT_BIT:
        for value in (left, right):
            ratio = scale_of(value) / scale_of(output)
            yield from _ratio("an input's scale over the output's", ratio, 2**-10, 256)


def layer_operands(spec: Spec) -> tuple[Value, Value, Value | None]:
    """The input, the filter and the bias of a convolution, a dense layer or a matrix product."""
    data, weights, *rest = spec.inputs
    if spec.op == "TRANSPOSE_CONV":
        data, *rest = rest
    assert data is not None and weights is not None
    return data, weights, rest[0] if rest else None


def _layer(spec: Spec, narrow: Collection[str]) -> Iterator[str]:
    """`narrow` holds the filter types that may meet a float32 or an int8 input."""
    data, weights, bias = layer_operands(spec)
    yield from typed(spec, DATA, data, spec.outputs[0])
    wide = ("float32", "int8", *["float16"] * (spec.op == "FULLY_CONNECTED"))
    is_mixed = weights.type in narrow and data.type in wide
    if data.type != spec.outputs[0].type or not (weights.type == data.type or is_mixed):
        types = f"{data.type} input, {weights.type} weights and {spec.outputs[0].type} output"
        yield f"XNNPACK has no {spec.op} with {types}"
    if weights.type not in FLOAT and weights.quant is None:
        yield "XNNPACK needs scales for integer weights"
    if weights.quant and weights.type == "uint8" and weights.quant.scales.size > 1:
        yield "XNNPACK takes uint8 weights with one scale only"
    yield from _constant(weights, "filter")
    if bias is not None:
        yield from _constant(bias, "bias", (*FLOAT, "int32"))
        if bias.type == "int32" and bias.quant is None:
            yield "XNNPACK needs a scale for an int32 bias"
    yield from _clamp(spec)


@_rule("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolution(spec: Spec) -> Iterator[str]:
    """A constant filter and bias, types that go together, and an activation that only clamps."""
    yield from _layer(spec, ("int8",) if spec.op == "CONV_2D" else ())
    yield from _ranked(spec, spec.input())
    if layer_operands(spec)[2] is None:
        yield f"XNNPACK takes no {spec.op} without a bias"
    multiplier = spec.option("depth_multiplier", 1)
    if multiplier <= 0 or spec.input(1).shape[-1] % multiplier:
        yield f"XNNPACK takes no depth multiplier of {multiplier}"


@_rule("FULLY_CONNECTED")
def _dense(spec: Spec) -> Iterator[str]:
    """Constant, unshuffled weights and bias. Blocks are a multiple of 32, and int8 weights have the
    zero point 0."""
    if spec.option("weights_format") or spec.version == _SPARSE_DENSE_LAYER_VERSION:
        yield "XNNPACK takes no shuffled or directly sparse weights"
    data, weights, _ = layer_operands(spec)
    yield from _layer(spec, ("int8", "int4", "int2"))
    quant = weights.quant
    if quant and quant.block % 32:
        yield f"XNNPACK needs blocks that are a multiple of 32, not {quant.block}"
    if quant and data.type == weights.type == "int8" and quant.axis is None and quant.zero_point:
        yield "XNNPACK needs int8 weights with the zero point 0"
    if weights.shape[-1] % {"int4": 2, "int2": 4}.get(weights.type, 1):
        yield f"XNNPACK needs rows of {weights.type} weights to end on a whole byte"
    if quant and weights.type == "int2" and quant.scales.size != weights.shape[0]:
        yield "XNNPACK needs a scale for each row of int2 weights"


def _transposed_window(spec: Spec, strides: tuple[int, int], padding: int) -> Iterator[str]:
    data, weights, _ = layer_operands(spec)
    sizes = (value.shape[1:3] for value in (data, weights, spec.outputs[0]))
    for size, window, output, stride in zip(*sizes, strides, strict=True):
        if padding == _VALID and window > output:
            yield f"XNNPACK takes no window of {window} for an output of {output}"
        if padding == _SAME and (window < stride or -(-output // stride) != size):
            yield f"XNNPACK cannot spread {size} to {output} by window {window} and stride {stride}"


def transposed_geometry(spec: Spec) -> tuple[tuple[int, int], int]:
    """The strides and the schema's padding."""
    if not spec.is_custom:
        return (spec.option("stride_h"), spec.option("stride_w")), spec.option("padding")
    padding, stride_w, stride_h = _c_struct(spec, 3)
    return (stride_h, stride_w), padding - 1


def _c_struct(spec: Spec, count: int) -> list[int]:
    """MediaPipe stores options as LiteRT's C structs."""
    fields: list[int] = np.frombuffer(
        spec.custom_options.ljust(4 * count, b"\0"), "<i4", count
    ).tolist()
    return fields


@_rule("TRANSPOSE_CONV", "Convolution2DTransposeBias")
def _transposed_convolution(spec: Spec) -> Iterator[str]:
    """A constant filter, bias and output shape, which the window and the strides cover."""
    if spec.is_custom:
        yield from typed(spec, ("float32",), *spec.operands)
    else:
        yield from _constant(spec.input(), "output shape", ("int32",))
    yield from _layer(spec, ("int8",))
    yield from _transposed_window(spec, *transposed_geometry(spec))


@_rule("MaxPoolingWithArgmax2D", "MaxUnpooling2D")
def _indexed_pool(spec: Spec) -> Iterator[str]:
    """float32, with strides that equal the window."""
    yield from typed(spec, ("float32",), spec.input(), spec.outputs[0])
    _, *sizes = _c_struct(spec, 5)
    if sizes[:2] != sizes[2:]:
        yield f"XNNPACK needs the strides of {spec.op} to equal its window"


def pool_activation(spec: Spec) -> int:
    return _c_struct(spec, 6)[-1]


@_rule("BATCH_MATMUL")
def _matrix_product(spec: Spec) -> Iterator[str]:
    """One type, or float32 by int8 with a scale for the tensor or for each column."""
    left, right = spec.input(), spec.input(1)
    yield from _data(spec)
    if right.type != left.type and (left.type, right.type) != ("float32", "int8"):
        yield f"XNNPACK does not multiply {left.type} by {right.type}"
    if right.type in EIGHT_BIT:
        columns = right.rank - 1 - spec.option("adj_y")
        if right.quant is None or right.quant.axis not in (None, columns):
            yield "XNNPACK needs the right operand scaled per tensor or per column"
        elif left.type in EIGHT_BIT and right.quant.axis is not None:
            yield "XNNPACK needs one scale for the right operand"
        elif left.type == "int8" and right.quant.zero_point:
            yield "XNNPACK needs the right operand to have the zero point 0"


@_rule("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _pool(spec: Spec) -> Iterator[str]:
    """Strides within the window. AVERAGE_POOL_2D is float."""
    yield from _data(spec, FLOAT if spec.op == "AVERAGE_POOL_2D" else ("float32", *EIGHT_BIT))
    window = spec.option("filter_height"), spec.option("filter_width")
    strides = spec.option("stride_h"), spec.option("stride_w")
    if strides[0] > window[0] or strides[1] > window[1]:
        yield f"XNNPACK takes no strides {brackets(strides)} beyond the window {brackets(window)}"
    yield from _clamp(spec)


@_rule("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
def _reduction(spec: Spec) -> Iterator[str]:
    """Float or 8-bit, with a constant list of int32 axes."""
    yield from _data(spec)
    axes = spec.input(1)
    yield from _constant(axes, "list of axes", ("int32",))
    if axes.rank > 1 or axes.size > HIGHEST_RANK or not spec.input().rank:
        yield f"XNNPACK takes no axes of the shape {brackets(axes.shape)} for {spec.input()}"


@_rule("SOFTMAX")
def _softmax(spec: Spec) -> Iterator[str]:
    """Float, with a beta of 1."""
    yield from _data(spec, FLOAT)
    if spec.option("beta") != 1:
        yield f"XNNPACK needs a beta of 1, not {spec.option('beta'):g}"


@_rule("CONCATENATION")
def _concatenation(spec: Spec) -> Iterator[str]:
    """2 to 5 float or 8-bit inputs. uint8 ones are quantized like the output."""
    output = spec.outputs[0]
    yield from typed(spec, DATA, *spec.operands, output)
    if not 2 <= len(spec.inputs) <= MOST_CONCATENATED:
        yield f"XNNPACK concatenates 2 to {MOST_CONCATENATED} inputs, not {len(spec.inputs)}"
    if output.type == "uint8" and any(is_requantized(value, output) for value in spec.operands):
        yield "XNNPACK does not requantize the inputs of a uint8 CONCATENATION"


@_rule("SPLIT")
def _split(spec: Spec) -> Iterator[str]:
    """2 to 4 float or 8-bit parts, along a constant axis."""
    yield from _data(spec, position=1)
    yield from _constant(spec.input(), "axis", ("int32",))
    if not 2 <= len(spec.outputs) <= MOST_SPLITS:
        yield f"XNNPACK splits into 2 to {MOST_SPLITS} parts, not {len(spec.outputs)}"


@_rule("RESHAPE")
def _reshape(spec: Spec) -> Iterator[str]:
    """Float or 8-bit, with a constant int32 shape other than [-1], and unchanged quantization."""
    data, output = spec.input(), spec.outputs[0]
    yield from _data(spec)
    yield from _ranked(spec, data, output)
    if is_requantized(data, output):
        yield "XNNPACK needs the same quantization before and after a RESHAPE"
    target = spec.option("new_shape", None) or ()
    if len(spec.operands) == 2:
        yield from _constant(spec.input(1), "shape", ("int32",))
        target = spec.input(1).ints()
    if target in ((-1,), (0,)):
        yield f"XNNPACK takes no target of {brackets(target)}"


@_rule("PAD", "TRANSPOSE")
def _padding_or_permutation(spec: Spec) -> Iterator[str]:
    """Float or 8-bit, of rank 1 to 6, with a constant second input."""
    yield from _data(spec)
    yield from _ranked(spec, spec.input(), lowest=1)
    if spec.op == "PAD":
        yield from _constant(spec.input(1), "padding", ("int32",))
    yield from _constant(spec.input(1), "permutation")


@_rule("SLICE")
def _slice(spec: Spec) -> Iterator[str]:
    """Float or 8-bit, constant in its begin and size, and not empty."""
    yield from _data(spec)
    yield from _constant(spec.input(1), "begin")
    yield from _constant(spec.input(2), "size")
    if 0 in spec.input(2).ints():
        yield f"XNNPACK takes no empty slice of {brackets(spec.input(2).ints())}"


@_rule("STRIDED_SLICE")
def _strided_slice(spec: Spec) -> Iterator[str]:
    """Constant int32 ranges for each axis, strides of 1, and no axis added or removed."""
    yield from _data(spec)
    for position, role in enumerate(("begin", "end", "list of strides"), 1):
        yield from _constant(spec.input(position), role, ("int32",))
    if set(strides := spec.input(3).ints()) != {1}:
        yield f"XNNPACK needs strides of 1, not {brackets(strides)}"
    for mask in ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask"):
        if spec.option(mask):
            yield f"XNNPACK takes no {mask}"
    if len(strides) != spec.input().rank:
        yield "XNNPACK needs a range for each axis"


@_rule("RESIZE_BILINEAR")
def _resize(spec: Spec) -> Iterator[str]:
    """float32 or 8-bit, with a constant size."""
    yield from _data(spec, ("float32", *EIGHT_BIT))
    yield from _constant(spec.input(1), "size", ("int32",))


@_rule("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _blocks(spec: Spec) -> Iterator[str]:
    """Float or 8-bit, in blocks of 2 or more."""
    yield from _data(spec, DATA if spec.op == "DEPTH_TO_SPACE" else ("float32", *EIGHT_BIT))
    if spec.option("block_size") < 2:
        yield "XNNPACK needs blocks of 2 or more"

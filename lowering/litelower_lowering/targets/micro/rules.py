"""What TFLite Micro's reference kernels ask of a node, in the order in which they find out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from litelower_lowering.analysis.export import Spec
from litelower_lowering.ir.values import Value
from litelower_lowering.targets.base import Breach, Constraints
from litelower_lowering.targets.micro import kernels
from litelower_lowering.targets.micro.memory import SIZED
from litelower_models.diagnostics import brackets

MOST_CONCATENATED = 10

AT_LOAD = Constraints[Spec]()  # `AllocateTensors` fails
AT_INVOKE = Constraints[Spec]()  # it loads, and `Invoke` fails
SILENT = Constraints[Spec]()  # it runs

_REQUANTIZE = "quantize the whole model to int8, with int8 inputs and outputs, or keep it float32"
_DROP_SOFTMAX = "end the model before its SOFTMAX; such scores are usual in an untrained one"
_MOST_EXPONENTIALS = 512
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV", "BATCH_MATMUL")
_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL")
_INT32_OPERANDS = {
    **dict.fromkeys(("CUMSUM", "EXPAND_DIMS", "GATHER", "GATHER_ND", "REVERSE_V2"), (1,)),
    **dict.fromkeys((*_REDUCTIONS, "PAD", "PADV2"), (1,)),
    "EMBEDDING_LOOKUP": (0,),
    "STRIDED_SLICE": (1, 2, 3),
}
CONSTANT_OPERANDS = {
    **dict.fromkeys(("BROADCAST_TO", "EXPAND_DIMS", "PAD", "PADV2", "TRANSPOSE"), (1,)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), (1,)),
    **dict.fromkeys(("FILL", "SPLIT"), (0,)),
    "SPLIT_V": (2,),
    "STRIDED_SLICE": (1, 2, 3),
}
_HIGHEST_RANKS = {
    **dict.fromkeys(("L2_NORMALIZATION", "STRIDED_SLICE"), 4),
    **dict.fromkeys(("BATCH_MATMUL", "BROADCAST_TO", "PAD", "PADV2", "SLICE", "TRANSPOSE"), 5),
    **dict.fromkeys(("CONCATENATION", "REVERSE_V2"), 6),
}
_IMAGE_RANKS = {
    **dict.fromkeys(("BATCH_TO_SPACE_ND", "SPACE_TO_BATCH_ND"), (3, 4)),
    **dict.fromkeys(("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "L2_POOL_2D"), (4,)),
}
_RESULTS = {
    "ARG_MAX": "int32",
    "ARG_MIN": "int32",
    "SHAPE": "int32",
    "CAST": "float32 int8 int16 int32 uint32",
}
_REQUANTIZATIONS = {
    "float32": "int8 int16",
    "int32": "int8 int16",
    "int16": "int8 int16 int32",
    "int8": "int8 uint8 int16 int32",
    "uint8": "int8",
}


def breach(spec: Spec) -> Breach | None:
    """The first thing that goes wrong with the node."""
    return AT_LOAD.breach(spec) or AT_INVOKE.breach(spec) or SILENT.breach(spec)


def _data(spec: Spec) -> Value:
    return spec.input(kernels.DATA_INPUT.get(spec.op, 0))


def _listed(types: Sequence[str]) -> str:
    return " or ".join(filter(None, (", ".join(types[:-1]), types[-1])))


def _typed(spec: Spec, types: Sequence[str]) -> Iterator[str]:
    if types and _data(spec).type not in types:
        yield f"Micro's {spec.op} takes {_listed(types)}, not {_data(spec).type}"


@AT_LOAD.rule(
    kernels.ETHOS_U,
    effect="fails",
    fix="build Micro with the Ethos-U's driver, or use the file that was given to Vela",
)
def _no_npu(spec: Spec) -> Iterator[str]:
    """The model was not compiled for an Ethos-U."""
    yield "it was compiled by Vela, and runs only in a build of Micro for an Ethos-U"


@AT_LOAD.rule(
    effect="fails",
    fix="replace the operator in the source model, or write a kernel and add it to the resolver",
)
def _kernel(spec: Spec) -> Iterator[str]:
    """Micro has a kernel for the operator, of whatever version."""
    if spec.op.startswith("Flex") and spec.is_custom:
        yield "it is a TensorFlow (Flex) operator, and Micro runs none"
    elif not kernels.has_kernel(spec.op, spec.is_custom):
        yield f"Micro has no kernel for {'the custom operator ' * spec.is_custom}{spec.op}"


@AT_LOAD.rule(effect="fails")
def _tensor_type(spec: Spec) -> Iterator[str]:
    """No operand is a string, a variant, or narrower than int4."""
    for value in (*spec.operands, *spec.outputs):
        if value.type not in SIZED:
            yield f"Micro has no {value.type} tensors"


@AT_LOAD.rule(*_LAYERS, "SVDF", effect="fails", fix=_REQUANTIZE)
def _weights_type(spec: Spec) -> Iterator[str]:
    """Weights have the data's type, or are int8 for int16 data. Convolutions and dense layers
    also take int4 weights for int8 data. So there is no dynamic-range arithmetic."""
    data, weights, result = _data(spec).type, spec.input(1).type, spec.outputs[0].type
    allowed = {"int16": ["int8"], "int8": ["int8", "int4"]}.get(data, [data])
    if spec.op in ("BATCH_MATMUL", "SVDF"):
        allowed = [data]
    if data == "float32" and weights != data:
        yield f"Micro has no dynamic-range arithmetic: float32 data with {weights} weights"
    if weights not in allowed or (weights == "int4" and spec.op == "TRANSPOSE_CONV"):
        yield f"Micro's {spec.op} takes no {weights} weights for {data} data"
    if result != data:
        yield f"Micro's {spec.op} makes no {result} from {data}"
    quant = spec.input(1).quant
    if spec.op == "FULLY_CONNECTED" and weights == "int4" and quant and quant.scales.size > 1:
        yield "Micro's FULLY_CONNECTED takes int4 weights only with one scale"


@AT_LOAD.rule(*kernels.CHECKED_AT_LOAD, effect="fails", fix=_REQUANTIZE)
def _data_type(spec: Spec) -> Iterator[str]:
    """The kernel takes the data's type: see the table above."""
    return _typed(spec, kernels.CHECKED_AT_LOAD[spec.op])


@AT_LOAD.rule(*_INT32_OPERANDS, effect="fails", fix="make the indices int32 in the source model")
def _int32_indices(spec: Spec) -> Iterator[str]:
    """Indices, axes and paddings are int32."""
    for value in map(spec.input, _INT32_OPERANDS[spec.op]):
        if value.type != "int32":
            yield f"Micro's {spec.op} takes int32 indices and sizes, not {value.type}"


@AT_LOAD.rule(*CONSTANT_OPERANDS, effect="fails", fix="give the inputs fixed shapes")
def _constant_operands(spec: Spec) -> Iterator[str]:
    """Shapes, axes, paddings and bounds are stored in the file."""
    for position in CONSTANT_OPERANDS[spec.op]:
        if not spec.input(position).is_constant:
            yield f"Micro's {spec.op} needs input {position} to be a constant, and it is computed"


@AT_LOAD.rule(*_HIGHEST_RANKS, effect="fails")
def _rank(spec: Spec) -> Iterator[str]:
    """At most 4 dimensions for L2_NORMALIZATION and STRIDED_SLICE, 6 for CONCATENATION and
    REVERSE_V2, and 5 for the others."""
    rank = max(value.rank for value in (*spec.operands, *spec.outputs))
    if rank > _HIGHEST_RANKS[spec.op]:
        yield f"Micro's {spec.op} takes {_HIGHEST_RANKS[spec.op]} dimensions, not {rank}"


@AT_LOAD.rule(effect="fails", fix="remove the empty branch from the source model")
def _not_empty(spec: Spec) -> Iterator[str]:
    """No output has a size of 0, unless its shape is [0]."""
    for value in spec.outputs:
        if not value.size and value.rank > 1:
            yield f"Micro takes its empty output {brackets(value.shape)} for a dynamic tensor"


@AT_LOAD.rule("CONCATENATION", effect="fails")
def _concatenation(spec: Spec) -> Iterator[str]:
    """At most 10 inputs, and no fused activation. int8 inputs share the output's quantization."""
    result = spec.outputs[0]
    if len(spec.operands) > MOST_CONCATENATED:
        yield f"Micro joins {MOST_CONCATENATED} tensors at most, not {len(spec.operands)}"
    if spec.option("fused_activation_function"):
        yield "Micro's CONCATENATION takes no fused activation"
    if result.type == "int8" and any(_encoding(v) != _encoding(result) for v in spec.operands):
        yield "Micro joins only int8 tensors with the output's scale and zero point"


def _encoding(value: Value) -> tuple[float, int]:
    return (value.quant.scale, value.quant.zero_point) if value.quant else (0, 0)


@AT_LOAD.rule("ADD", "SUB", "MUL", "DIV", effect="fails", fix=_REQUANTIZE)
def _arithmetic_quantization(spec: Spec) -> Iterator[str]:
    """int8 and int16 results are quantized, and int32 operands are not."""
    result = spec.outputs[0]
    is_narrow = result.type == "int8" or (result.type == "int16" and spec.op in ("ADD", "SUB"))
    if is_narrow and (result.quant is None or result.quant.block):
        yield f"Micro's {spec.op} needs one scale for its {result.type} output"
    if result.type == "int32" and spec.op != "MUL" and any(v.quant for v in spec.operands):
        yield f"Micro's {spec.op} takes int32 only without a scale"


@AT_LOAD.rule("AVERAGE_POOL_2D", "MAX_POOL_2D", "ADD_N", effect="fails", fix=_REQUANTIZE)
def _same_quantization(spec: Spec) -> Iterator[str]:
    """A pool's output, and every term of a sum, has the first input's scale and zero point."""
    scale, point = _encoding(spec.input())
    for value in spec.operands if spec.op == "ADD_N" else spec.outputs:
        if abs(_encoding(value)[0] - scale) > 1e-6 or _encoding(value)[1] != point:
            yield f"Micro's {spec.op} needs {value} to be quantized as its first input is"


@AT_LOAD.rule("SVDF", effect="fails")
def _svdf_bias(spec: Spec) -> Iterator[str]:
    """It has a bias."""
    if spec.inputs[3] is None:
        yield "Micro's SVDF crashes without a bias"


@AT_LOAD.rule(*_IMAGE_RANKS, effect="fails", fix="run `litelower convert --target micro`")
def _image_rank(spec: Spec) -> Iterator[str]:
    """The input and the output are declared with 4 dimensions, or 3 to and from a batch."""
    for value in (spec.input(), spec.outputs[0]):
        if value.rank not in _IMAGE_RANKS[spec.op]:
            yield f"Micro's {spec.op} does not take the {value.rank} dimensions of {value}"


@AT_LOAD.rule("QUANTIZE", effect="fails")
def _one_scale(spec: Spec) -> Iterator[str]:
    """The output has one scale, and at least 8 bits."""
    result = spec.outputs[0]
    if result.quant is None or result.quant.scales.size > 1 or result.type == "int4":
        yield "Micro's QUANTIZE makes 8 bits or more, with one scale"


@AT_LOAD.rule("DEQUANTIZE", effect="fails")
def _float32_result(spec: Spec) -> Iterator[str]:
    """The output is float32."""
    if spec.outputs[0].type != "float32":
        yield f"Micro's DEQUANTIZE makes float32, not {spec.outputs[0].type}"


@AT_LOAD.rule("PRELU", effect="fails")
def _slope_type(spec: Spec) -> Iterator[str]:
    """Slopes for int16 data are int8."""
    if spec.input().type == "int16" and spec.input(1).type != "int8":
        yield f"Micro's PRELU takes int8 slopes for int16 data, not {spec.input(1).type}"


@AT_LOAD.rule("TRANSPOSE", effect="fails")
def _permutation(spec: Spec) -> Iterator[str]:
    """No axis is negative."""
    if min(spec.input(1).ints(), default=0) < 0:
        yield "Micro's TRANSPOSE takes no negative axis"


@AT_LOAD.rule("STRIDED_SLICE", effect="fails")
def _plain_slice(spec: Spec) -> Iterator[str]:
    """There is one bound for each axis, and no ellipsis, new axis or offset."""
    for field in ("ellipsis_mask", "new_axis_mask", "offset"):
        if spec.option(field):
            yield f"Micro's STRIDED_SLICE does not read {field}"
    if spec.input(1).size != spec.input().rank:
        yield "Micro's STRIDED_SLICE needs bounds for every axis"


@AT_LOAD.rule(_LSTM, effect="fails", fix="use a plain LSTM layer, in float32 or fully quantized")
def _plain_lstm(spec: Spec) -> Iterator[str]:
    """All 24 inputs are listed, with four gates, and no peephole, projection or layer norm."""
    if len(spec.inputs) != 24:
        yield f"Micro's LSTM needs 24 inputs listed, not {len(spec.inputs)}"
    if None in spec.inputs[1:9]:
        yield "Micro's LSTM needs an input gate of its own"
    for name, start, end in (("peephole", 9, 12), ("projection", 16, 18), ("layer norm", 20, 24)):
        if any(spec.inputs[start:end]):
            yield f"Micro's LSTM has no {name}"
    if spec.input(5).rank != 2:
        yield "Micro's LSTM takes no diagonal recurrent weights"


@AT_INVOKE.rule(*kernels.CHECKED_AT_INVOKE, effect="fails", fix=_REQUANTIZE)
def _data_type_at_invoke(spec: Spec) -> Iterator[str]:
    """The kernel takes the data's type: see the table above. Only `Invoke` checks."""
    if types := kernels.CHECKED_AT_INVOKE[spec.op]:
        yield from _typed(spec, types)


def _overflows_softmax(spec: Spec, steps: int) -> bool:
    """If all of a row's other inputs lie that many steps below its largest."""
    data = spec.input()
    if data.type != "int8" or data.quant is None or not data.rank:
        return False
    share = np.exp(-abs(spec.option("beta")) * data.quant.scale * steps)
    return bool(1 + (data.shape[-1] - 1) * share >= _MOST_EXPONENTIALS)


@AT_INVOKE.rule("SOFTMAX", effect="fails", fix=_DROP_SOFTMAX)
def _softmax_sum(spec: Spec) -> Iterator[str]:
    """Some int8 input makes a row's exponentials sum to under 512 times the largest."""
    if _overflows_softmax(spec, 255):
        yield f"Micro aborts, as the {spec.input().shape[-1]} scores are too close to each other"


@SILENT.rule("SOFTMAX", effect="wrong", fix=_DROP_SOFTMAX)
def _usual_softmax_sum(spec: Spec) -> Iterator[str]:
    """So does one whose largest value stands a quarter of the range above the others."""
    if _overflows_softmax(spec, 64):
        yield f"Micro aborts where no one of the {spec.input().shape[-1]} close scores stands out"


@AT_INVOKE.rule(*_RESULTS, "QUANTIZE", effect="fails", fix="choose another type in the source")
def _result_type(spec: Spec) -> Iterator[str]:
    """Indices and shapes are int32, a CAST makes no bool, uint8 or 64 bits, and uint8 is made only
    from int8, and the reverse. Only `Invoke` checks."""
    data, result = spec.input().type, spec.outputs[0].type
    if result not in (types := (_RESULTS.get(spec.op) or _REQUANTIZATIONS[data]).split()):
        yield f"Micro's {spec.op} makes {_listed(types)} from {data}, not {result}"


@AT_INVOKE.rule("ARG_MAX", "ARG_MIN", effect="fails")
def _int32_axis(spec: Spec) -> Iterator[str]:
    """The axis is int32. Only `Invoke` checks."""
    if spec.input(1).type != "int32":
        yield f"Micro's {spec.op} takes an int32 axis, not {spec.input(1).type}"


@AT_INVOKE.rule("TFLite_Detection_PostProcess", effect="fails")
def _float_scores(spec: Spec) -> Iterator[str]:
    """The scores are float32, as the boxes are. Only `Invoke` checks."""
    if spec.input(1).type != "float32":
        yield f"Micro's post-processing takes float32 scores, not {spec.input(1).type}"


@AT_INVOKE.rule("REDUCE_MAX", "REDUCE_MIN", effect="fails", fix=_REQUANTIZE)
def _extreme_quantization(spec: Spec) -> Iterator[str]:
    """The output has the input's scale and zero point. Only `Invoke` checks."""
    if _encoding(spec.input()) != _encoding(spec.outputs[0]):
        yield f"Micro's {spec.op} cannot change the scale or the zero point"


@AT_INVOKE.rule("REVERSE_V2", effect="fails")
def _adjacent_axes(spec: Spec) -> Iterator[str]:
    """The axes are neighbours. Only `Invoke` checks."""
    if spec.input(1).is_constant:
        axes = [axis % spec.input().rank for axis in spec.input(1).ints()]
        if axes and max(axes) - min(axes) >= len(axes):
            yield f"Micro reverses only neighbouring axes, not {brackets(axes)}"


@SILENT.rule(effect="wrong")
def _dense_storage(spec: Spec) -> Iterator[str]:
    """No weights are sparse."""
    if any(value.tensor.sparsity for value in spec.operands):
        yield "Micro reads sparse weights as if they were dense"


@SILENT.rule("DEQUANTIZE", "EMBEDDING_LOOKUP", "BATCH_MATMUL", effect="wrong")
def _first_scale(spec: Spec) -> Iterator[str]:
    """Each operand has one scale."""
    if any(value.quant and value.quant.scales.size > 1 for value in spec.operands):
        yield f"Micro's {spec.op} uses one scale for all channels"


@SILENT.rule("RELU6", effect="wrong", fix="fuse it into the layer before")
def _relu6_quantization(spec: Spec) -> Iterator[str]:
    """The output is quantized as the input is, over a range that reaches 6."""
    data, (scale, point) = spec.input(), _encoding(spec.input())
    if (scale, point) != _encoding(spec.outputs[0]):
        yield "Micro's RELU6 ignores its output's scale and zero point"
    if scale and round(6 / scale) + point > np.iinfo(data.dtype).max:
        yield f"6 is beyond the range of its {data.type} input, and Micro's limit overflows"


@SILENT.rule("SPACE_TO_BATCH_ND", effect="wrong")
def _padding_value(spec: Spec) -> Iterator[str]:
    """It pads nothing, or the zero point is 0."""
    paddings = spec.input(2)
    if _encoding(spec.input())[1] and (not paddings.is_constant or paddings.array.any()):
        yield "Micro pads with 0, and not with the zero point"


@SILENT.rule("ADD", "GREATER", "MEAN", effect="wrong")
def _integer_arithmetic(spec: Spec) -> Iterator[str]:
    """An int32 ADD has no fused activation, GREATER is not of int16, and a MEAN of integers is
    quantized."""
    data = spec.input()
    if spec.op == "ADD" and data.type == "int32" and spec.option("fused_activation_function"):
        yield "Micro's int32 ADD ignores its fused activation"
    if spec.op == "GREATER" and data.type == "int16":
        yield "Micro's GREATER does not prepare the scales of int16 operands"
    if spec.op == "MEAN" and data.type != "float32" and not data.quant:
        yield f"Micro's MEAN of {data.type} needs a scale"


@SILENT.rule(_LSTM, effect="wrong", fix=_REQUANTIZE)
def _float_lstm_weights(spec: Spec) -> Iterator[str]:
    """Weights for float32 data are float32."""
    if spec.input().type == "float32" != spec.input(2).type:
        yield f"Micro reads the {spec.input(2).type} weights as if they were float32"

"""Nodes that the GPU delegate claims, and then fails on or gets wrong."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from litelower_lowering.analysis.export import Spec, has_block_shape
from litelower_lowering.ir.values import Value
from litelower_lowering.targets.base import Constraints
from litelower_lowering.targets.gpu.operators import BINARY, PADS, RELUS, UNARY
from litelower_models.graph import Node, Subgraph

CONSTRAINTS = Constraints[Spec]()

_CRASHES = "the GPU delegate claims the node and then crashes"
_WRONG = "the GPU gives wrong values"
_DATA = {
    **{op: [0] for op in ("CUMSUM", "EMBEDDING_LOOKUP", "PRELU", "UNPACK")},
    "DYNAMIC_UPDATE_SLICE": [0, 1],
    "SPLIT": [1],
}
_BROKEN_COMPOSITES = ("odml.group_norm", "odml.rms_norm", "odml.scaled_dot_product_attention")
_SPLITS = ("SPLIT", "SPLIT_V", "UNPACK")
_ELEMENTWISE = (*UNARY, *RELUS, *BINARY, "HARD_SWISH")
_SAME = 0
MOST_CHANNELS = 4 * 8192  # four to a pixel, in the widest texture that WebGPU promises


def _is_plain_integer(value: Value) -> bool:
    """To the GPU, which applies no scale to int16."""
    return value.type == "int16" or (value.quant is None and value.dtype.kind in "biu")


@CONSTRAINTS.rule("STABLEHLO_COMPOSITE", effect="fails", fix="use its decomposition")
def _composite(node: Spec) -> Iterator[str]:
    """It is no norm or attention, which the accelerator in the Python wheel crashes on."""
    if node.option("name") in _BROKEN_COMPOSITES:
        yield f"{_CRASHES} on the composite {node.option('name')}"


@CONSTRAINTS.rule(*BINARY, "PACK", "PADV2", effect="fails", fix="use float or int32 arithmetic")
def _readable_constant(node: Spec) -> Iterator[str]:
    """A constant operand is float, quantized to 8 bits, int32 or bool. A padding value is float or
    quantized."""
    plain = ("float32", "float16", *(() if node.op == "PADV2" else ("int32", "bool")))
    for value in node.operands[2:] if node.op == "PADV2" else node.operands:
        is_quantized = value.quant is not None and value.type in ("int4", "int8", "uint8")
        if value.is_constant and value.type not in plain and not is_quantized:
            yield f"{_CRASHES} on the constant {value}"


@CONSTRAINTS.rule(*_DATA, effect="fails", fix="compute it before you export the model")
def _computed_data(node: Spec) -> Iterator[str]:
    """The data that it works on is not a constant, and neither are a lookup's indices."""
    for value in map(node.input, _DATA[node.op]):
        if value.is_constant:
            yield f"{_CRASHES} on the constant {value}"


@CONSTRAINTS.rule("CUMSUM", "TRANSPOSE", effect="fails", fix="count the axis from the front")
def _negative_axis(node: Spec) -> Iterator[str]:
    """No axis is negative, at rank 3 or 4."""
    if (axis := min(node.input(1).ints())) < 0 and node.input().rank > 2:
        yield f"{_CRASHES} on the axis {axis}"


@CONSTRAINTS.rule("DEPTHWISE_CONV_2D", effect="fails", fix="make the filter a constant")
def _computed_filter(node: Spec) -> Iterator[str]:
    """With a computed filter, the depth multiplier is 1."""
    if not node.input(1).is_constant and node.option("depth_multiplier") != 1:
        yield f"{_CRASHES} on a computed filter with a depth multiplier"


@CONSTRAINTS.rule("EMBEDDING_LOOKUP", effect="fails", fix="reshape the table to a matrix")
def _table_rank(node: Spec) -> Iterator[str]:
    """The table is a matrix."""
    if node.input(1).rank != 2:
        yield f"{_CRASHES} on the table {node.input(1)}, which is no matrix"


@CONSTRAINTS.rule("FULLY_CONNECTED", effect="fails", fix="state the blocks by their size alone")
def _block_shape(node: Spec) -> Iterator[str]:
    """Weights in blocks have a `block_size`, and no `block_shape`."""
    if has_block_shape(node.input(1)):
        yield f"{_CRASHES} on the block shape of {node.input(1)}"


@CONSTRAINTS.rule("TOPK_V2", effect="fails")
def _top_count(node: Spec) -> Iterator[str]:
    """k is int32, and there is more than one element to choose from."""
    if node.input(1).type != "int32":
        yield f"{_CRASHES} on a k of {node.input(1).type}"
    if node.input().shape[-1:] == (1,) and not node.input().dynamic:
        yield f"{_CRASHES} on a last axis of size 1"


@CONSTRAINTS.rule("TOPK_V2", effect="wrong", fix="pad the last axis with the lowest value")
def _top_axis(node: Spec) -> Iterator[str]:
    """The last axis is a multiple of 4."""
    if (data := node.input()).rank and not data.dynamic and data.shape[-1] % 4:
        yield f"{_WRONG} along a last axis of {data.shape[-1]}, which is no multiple of 4"


@CONSTRAINTS.rule(*BINARY, "ABS", "REDUCE_PROD", "SUM", effect="wrong", fix="use int8 or float")
def _int16_scales(node: Spec) -> Iterator[str]:
    """Arithmetic on int16 is right without its scales: they are equal, and it forms no product."""
    values = (*node.operands, *node.outputs)
    scales = {value.quant.scale for value in values if value.quant and value.type == "int16"}
    if len(scales) > (node.op not in ("DIV", "MUL", "REDUCE_PROD")):
        yield "the GPU ignores the scales of int16 tensors"


@CONSTRAINTS.rule("EMBEDDING_LOOKUP", effect="wrong", fix="quantize the table by rows")
def _table_scales(node: Spec) -> Iterator[str]:
    """A quantized table has a scale for each row, and the output is float."""
    table = node.input(1)
    if table.quant and node.outputs[0].type == table.type:
        yield f"{_WRONG} where the rows stay {table.type}"
    if table.quant and table.quant.scales.size < table.shape[0]:
        yield f"{_WRONG} from a table with one scale"


@CONSTRAINTS.rule(
    "ADD", "DIV", "MUL", "SUB", "TRANSPOSE_CONV", effect="wrong", fix="give it a node of its own"
)
def _working_activation(node: Spec) -> Iterator[str]:
    """No activation is fused into TRANSPOSE_CONV, or into arithmetic on int16 or on integers
    without a scale."""
    if node.option("fused_activation_function"):
        if node.op == "TRANSPOSE_CONV":
            yield "the GPU ignores the fused activation of TRANSPOSE_CONV"
        if _is_plain_integer(node.outputs[0]):
            yield f"{_WRONG} for a fused activation on {node.outputs[0].type}"


@CONSTRAINTS.rule("TRANSPOSE_CONV", effect="wrong", fix="use the padding VALID, and crop after it")
def _same_padding(node: Spec) -> Iterator[str]:
    """The padding SAME crops the same whether it is reckoned from the output's size, or from the
    input's as the GPU does. A 3x3 window with stride 2 over an odd size is not so."""
    yield from (f"the GPU shifts the picture along axis {axis}" for axis in miscropped_axes(node))


def miscropped_axes(node: Spec) -> Iterator[int]:
    data, weights, result = node.input(2), node.input(1), node.outputs[0]
    if node.option("padding") != _SAME or data.dynamic or result.dynamic:
        return
    for axis, stride in ((1, node.option("stride_h", 1)), (2, node.option("stride_w", 1))):
        right, reckoned = (
            same_crop(each.shape[axis], weights.shape[axis], stride) for each in (result, data)
        )
        if right != reckoned:
            yield axis


def same_crop(size: int, window: int, stride: int) -> int:
    """What the padding SAME takes off the start of a transposed convolution's output."""
    return max(window - 1 - (size - 1) % stride, 0) // 2


@CONSTRAINTS.rule("CONV_2D", effect="wrong", fix="slice the input, and use a stride of 1")
def _pointwise_stride(node: Spec) -> Iterator[str]:
    """A 1x1 filter of int8 or int4 has no stride. The shortcuts of a ResNet have one."""
    weights, stride = node.input(1), max(node.option("stride_h"), node.option("stride_w"))
    if weights.type in ("int8", "int4") and weights.shape[1:3] == (1, 1) and stride > 1:
        yield "the GPU ignores the stride of a quantized 1x1 filter"


@CONSTRAINTS.rule("PADV2", effect="wrong", fix="pad with the lowest or highest finite value")
def _finite_padding(node: Spec) -> Iterator[str]:
    """The value is finite. PyTorch's padded max pools are exported with minus infinity."""
    if len(node.operands) > 2 and is_infinite(node.input(2)):
        yield "the GPU writes none of the model's outputs if it has to pad with an infinity"


def is_infinite(value: Value) -> bool:
    return value.is_constant and not np.isfinite(value.array).all()


@CONSTRAINTS.rule("LEAKY_RELU", effect="wrong", fix="use PRELU")
def _gentle_slope(node: Spec) -> Iterator[str]:
    """The slope is from 0 to 1."""
    if not 0 <= node.option("alpha") <= 1:
        yield f"{_WRONG} for the slope {node.option('alpha'):g}, outside 0 to 1"


@CONSTRAINTS.rule("SELECT_V2", effect="wrong", fix="reshape the condition to the output's rank")
def _condition_rank(node: Spec) -> Iterator[str]:
    """The condition has the output's rank, or its first axis is of size 1."""
    condition = node.input()
    if 0 < condition.rank < node.outputs[0].rank and condition.shape[0] > 1:
        yield f"the GPU takes the first axis of the condition {condition} for the batch"


@CONSTRAINTS.rule(*PADS, effect="wrong", fix="reshape it to 4 dimensions")
def _padded_axis(node: Spec) -> Iterator[str]:
    """At rank 3, the first axis is not padded."""
    if node.input().rank == 3 and any(node.input(1).ints()[:2]):
        yield f"{_WRONG} when it pads the first of 3 axes"


@CONSTRAINTS.rule("BITCAST", "DEQUANTIZE", "LSTM", "ONE_HOT", effect="wrong")
def _sound_kernel(node: Spec) -> Iterator[str]:
    """BITCAST keeps the width. DEQUANTIZE of a computed tensor gives float32. LSTM is not of the
    basic kind. ONE_HOT is of no scalar, and gives floats."""
    if node.op == "BITCAST" and node.input().dtype.itemsize != node.outputs[0].dtype.itemsize:
        yield f"{_WRONG} for a BITCAST to another width"
    if node.op == "ONE_HOT" and (not node.input().rank or node.outputs[0].dtype.kind != "f"):
        yield f"{_WRONG} for a ONE_HOT of {node.input()} to {node.outputs[0].type}"
    if node.op == "LSTM" and node.option("kernel_type"):
        yield f"{_WRONG} in a basic LSTM"
    if (
        node.op == "DEQUANTIZE"
        and node.outputs[0].type == "float16"
        and not node.input().is_constant
    ):
        yield f"{_WRONG} when it dequantizes to float16"


@CONSTRAINTS.rule("FULLY_CONNECTED", effect="wrong", fix="reshape the input to a matrix")
def _dense_rows(node: Spec) -> Iterator[str]:
    """The weights are not sparse, the input has 2 dimensions or more, and its last axis is one
    whole row. With quantized weights, the output keeps the input's other axes."""
    data, weights = node.input(), node.input(1)
    if weights.tensor.sparsity:
        yield f"{_WRONG} from sparse weights"
    if data.rank == 1 and data.size > 1:
        yield f"{_WRONG} at rank 1, where it takes each element for a batch"
    if data.rank > 1 and data.shape[-1] != weights.shape[-1]:
        yield f"{_WRONG} when it has to flatten {data}"
    if weights.quant and data.rank != node.outputs[0].rank and math.prod(data.shape[1:-1]) > 1:
        yield f"{_WRONG} when it has to merge the rows of {data}"


@CONSTRAINTS.rule("FULLY_CONNECTED", effect="wrong", fix="split the layer into narrower ones")
def _dense_width(node: Spec) -> Iterator[str]:
    """With more than 8 rows, it has at most 32,768 inputs and outputs. A GPU whose textures may be
    wider than 8,192 pixels takes more."""
    if is_too_wide(node.input(), weights := node.input(1)):
        yield f"a GPU whose textures end at 8,192 pixels gives wrong values from {weights}"


def is_too_wide(data: Value, weights: Value) -> bool:
    return max(weights.shape) > MOST_CHANNELS and data.size > 8 * weights.shape[-1]


@CONSTRAINTS.rule("FULLY_CONNECTED", effect="wrong", fix="add the bias in a node of its own")
def _dense_bias(node: Spec) -> Iterator[str]:
    """Computed weights come without a constant bias."""
    bias = node.inputs[2] if len(node.inputs) > 2 else None
    if not node.input(1).is_constant and bias and bias.is_constant and bias.array.any():
        yield "the GPU drops a constant bias where the weights are computed"


@CONSTRAINTS.rule("CUMSUM", effect="wrong")
def _plain_cumulative_sum(node: Spec) -> Iterator[str]:
    """Neither exclusive nor reversed, along a positive axis."""
    if node.option("exclusive") or node.option("reverse"):
        yield "the GPU ignores the options exclusive and reverse"
    if (axis := node.input(1).ints()[0]) <= 0:
        yield f"{_WRONG} along the axis {axis}"


@CONSTRAINTS.rule("ARG_MAX", "REVERSE_V2", "SOFTMAX", effect="wrong")
def _awkward_axis(node: Spec) -> Iterator[str]:
    """ARG_MAX has more than one element to choose from. A reversed last axis is a multiple of 4.
    SOFTMAX's input is not of rank 1."""
    data = node.input()
    if data.dynamic:
        return
    axes = [axis % data.rank for axis in node.input(1).ints()] if node.op != "SOFTMAX" else []
    if node.op == "ARG_MAX" and data.shape[axes[0]] == 1:
        yield f"{_WRONG} along an axis of size 1"
    if node.op == "REVERSE_V2" and data.rank - 1 in axes and data.rank > 1 and data.shape[-1] % 4:
        yield f"{_WRONG} along a last axis of {data.shape[-1]}, which is no multiple of 4"
    if node.op == "SOFTMAX" and data.rank == 1:
        yield f"{_WRONG} at rank 1, where it takes each element for a batch"


@CONSTRAINTS.rule("GATHER", effect="wrong")
def _gather_batch(node: Spec) -> Iterator[str]:
    """No batch_dims."""
    if node.option("batch_dims") > 0:
        yield "the GPU ignores the option batch_dims"


@CONSTRAINTS.rule("ARG_MAX", "MEAN", "MIRROR_PAD", "PAD", "PADV2", effect="wrong")
def _plain_integers(node: Spec) -> Iterator[str]:
    """int16 and integers without a scale are not padded with a constant, and 8-bit ones are not
    mirrored or averaged. ARG_MAX does not read bool."""
    data = node.input()
    is_wrong = {
        "ARG_MAX": data.type == "bool",
        "MEAN": data.dtype.itemsize == 1,
        "MIRROR_PAD": data.dtype.itemsize == 1,
    }.get(node.op, True)
    if is_wrong and _is_plain_integer(data):
        yield f"{_WRONG} for {node.op} of {data.type}{'' if data.quant else ' without a scale'}"


@CONSTRAINTS.rule(*BINARY, effect="wrong", fix="give the constant the other operand's rank")
def _integer_broadcast(node: Spec) -> Iterator[str]:
    """An integer or bool constant has one element, or the output's rank."""
    for value in node.operands:
        is_plain = value.is_constant and _is_plain_integer(value)
        if is_plain and value.size > 1 and value.rank < node.outputs[0].rank:
            yield f"{_WRONG} when it broadcasts the constant {value} to a higher rank"


@CONSTRAINTS.rule(*BINARY, effect="wrong", fix="reshape both operands to the output's rank")
def _quantized_broadcast(node: Spec) -> Iterator[str]:
    """Two computed operands that are quantized to 8 bits have the same rank."""
    computed = [value for value in node.operands if not value.is_constant]
    computed = [value for value in computed if value.quant and value.type != "int16"]
    if len({value.rank for value in computed}) > 1:
        yield f"{_WRONG} for quantized operands of different ranks"


GATE = CONSTRAINTS.state(
    "split-gate",
    "No chain of elementwise nodes leads from the first output to a node that reads another "
    "output, as in a gate. The GPU fuses such a chain into the split that it depends on.",
    *_SPLITS,
    effect="wrong",
    fix="take the parts with SLICE",
)


def gated_splits(graph: Subgraph) -> Iterator[int]:
    """The positions of the nodes that break `GATE`."""
    readers: defaultdict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for index in set(node.inputs):
            readers[index].append(node)
    for position, node in enumerate(graph.nodes):
        if node.op in _SPLITS and node.outputs:
            tensor, *others = node.outputs
            chain: list[Node] = []
            while len(readers[tensor]) == 1 and tensor not in graph.outputs:
                (reader,) = readers[tensor]
                if reader.op not in _ELEMENTWISE or not reader.outputs or reader in chain:
                    break
                if chain and not set(others).isdisjoint(reader.inputs):
                    yield position
                    break
                chain.append(reader)
                tensor = reader.outputs[0]

"""Nodes that XNNPACK claims, and then fails on or gets wrong."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from litelower_lowering.analysis.export import Spec
from litelower_lowering.analysis.producers import Producers
from litelower_lowering.targets.xnnpack import rules
from litelower_lowering.targets.xnnpack.rules import EIGHT_BIT, is_requantized, scale_of
from litelower_models.diagnostics import Code

XNNPACK_HAZARD = Code(
    "xnnpack-hazard",
    "note",
    "XNNPACK would claim this well-formed node, and then fail to load the model or give a wrong "
    "result. litelower keeps the node away from it.",
)

FAILS = "XNNPACK claims the node and then fails"
REFUSES = "LiteRT refuses the whole file"
_LAYERS = frozenset(
    {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV", "BATCH_MATMUL"}
)
_MOVES = frozenset(
    {
        "CONCATENATION", "DEPTH_TO_SPACE", "MAX_POOL_2D", "PAD", "REDUCE_MAX", "REDUCE_MIN",
        "RESIZE_BILINEAR", "SLICE", "SPACE_TO_DEPTH", "SPLIT", "STRIDED_SLICE", "TRANSPOSE",
    }
)  # fmt: skip
_NEUTRAL = {"ADD": 0, "SUB": 0, "MUL": 1, "DIV": 1}
_VIEWS = frozenset({"RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE"})
_LARGEST_REQUANTIZATION = 256
_MOST_OPTION_DIMENSIONS = 8
_RESIZE_GRID = 1024  # the reference rounds its stride to ten fractional bits
_SMALLEST_NORMAL = np.finfo(np.float32).tiny


def hazard(spec: Spec, producers: Producers) -> str | None:
    """What goes wrong with a node that the rules let XNNPACK claim."""
    return next(_hazards(spec, producers), None)


def doubt(spec: Spec) -> str | None:
    """Where XNNPACK may serve a device well enough, but not within the bounds that we promise."""
    if not all(value.size for value in spec.operands):
        return "XNNPACK is not relied on for empty tensors"
    if spec.op != "RESIZE_BILINEAR" or spec.input().type != "int8":
        return None
    for given, wanted in zip(spec.input().shape[1:3], spec.outputs[0].shape[1:3], strict=True):
        ends = int(spec.option("align_corners") and wanted > 1)
        if given > 1 and (given - ends) * _RESIZE_GRID % (wanted - ends):
            return f"XNNPACK samples {given} to {wanted} at other places than LiteRT's int8 kernel"
    return None


def misreading(spec: Spec) -> str | None:
    """What goes wrong in stock LiteRT itself, with a node as the file has it."""
    target = spec.inputs[1] if spec.op == "RESHAPE" and len(spec.inputs) == 2 else None
    if target is not None and len(spec.option("new_shape", None) or ()) > _MOST_OPTION_DIMENSIONS:
        return f"{REFUSES}, as the unused options have over 8 dimensions"
    if target is not None and (target.type != "int32" or target.rank != 1) and target.size:
        return f"LiteRT's own kernel ignores the shape {target} and reads the options"
    if spec.op == "BATCH_MATMUL" and spec.input().quant and len(spec.operands) == 2:
        quant = spec.input(1).quant
        if quant and quant.axis is not None:
            return "LiteRT's own kernel reads per-channel scales as 0, and gives only zeros"
    is_float_lstm = spec.op.endswith("LSTM") and spec.input().type == "float32"
    if is_float_lstm and not spec.option("fused_activation_function"):
        return "LiteRT's own kernel gives wrong values with the activation NONE"
    for value in spec.operands:
        declared = value.tensor.quantization
        if declared and declared.scales.size and declared.axis >= max(value.rank, 1):
            return f"{REFUSES}, as {value} is scaled along axis {declared.axis}"
    return None


def _hazards(spec: Spec, producers: Producers) -> Iterator[str]:
    for value in (*spec.operands, *spec.outputs):
        if value.rank > rules.HIGHEST_RANK:
            yield f"{FAILS} on {value}, of rank above {rules.HIGHEST_RANK}"
        if not value.size and "POOL" in spec.op.upper():
            yield f"XNNPACK gives a wrong shape when it pools the empty {value}"
        if value.quant and not value.quant.block and value.quant.scales.min() < _SMALLEST_NORMAL:
            yield f"{FAILS} on the scale {value.quant.scales.min():g} of {value}"
    if spec.op in _LAYERS:
        yield from _layer(spec)
    if spec.op in _MOVES and any(
        is_requantized(value, output) for value in spec.operands for output in spec.outputs
    ):
        yield f"{FAILS}, as its input and its output are quantized differently"
    if spec.op in ("MaxPoolingWithArgmax2D", "MaxUnpooling2D") and rules.pool_activation(spec):
        yield f"XNNPACK ignores the activation of {spec.op}"
    if spec.op == "TRANSPOSE" and spec.input(1).type != "int32":
        yield f"XNNPACK reads the {spec.input(1).type} permutation as int32"
    if spec.op in _NEUTRAL:
        data, other = sorted(spec.operands, key=lambda value: value.rank)
        is_scalar = other.is_constant and other.size == 1 and other.type == "float32"
        if data.rank < other.rank and is_scalar and other.array.item() == _NEUTRAL[spec.op]:
            yield f"XNNPACK drops the node as a no-op, and so loses the axes that {other} adds"
    if spec.op == "BATCH_MATMUL":
        left, right = (_transposes(value.index, producers) for value in spec.operands)
        if left & right:
            yield "XNNPACK gives wrong values when one TRANSPOSE feeds both operands"


def _layer(spec: Spec) -> Iterator[str]:
    data, weights, _ = rules.layer_operands(spec)
    quant = weights.quant
    if quant is None:
        return
    if weights.type != "uint8" and quant.zero_points.any():
        yield f"XNNPACK ignores or fails on the zero point of {weights}"
    if data.type in EIGHT_BIT:
        ratio = scale_of(data) * float(quant.scales.max()) / scale_of(spec.outputs[0])
        if np.float32(ratio) >= _LARGEST_REQUANTIZATION:
            yield f"{FAILS} on the requantization scale {ratio:g}, which is 256 or more"


def _transposes(tensor: int, producers: Producers) -> set[int]:
    """The outputs of TRANSPOSE nodes that reach a tensor through nodes which XNNPACK may drop."""
    found, seen = set(), set()
    while (
        (node := producers.of(tensor)) and node.op in _VIEWS and node.inputs and tensor not in seen
    ):
        seen.add(tensor)
        if node.op == "TRANSPOSE":
            found.add(tensor)
        tensor = node.inputs[0]
    return found

"""The first release of the runtime that has what a node declares, and what it really uses.

Figures from 2.12 to 2.21 were read off those runtimes. The others are the converter's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from flatbuffers import flexbuffers

from litelower_lowering.analysis.export import Spec
from litelower_lowering.ir.values import Value
from litelower_lowering.targets.versions import Release, first_release, parse_release, versions_used
from litelower_models.format.schema import OLDEST_VERSIONS
from litelower_models.graph import ABSENT, Node, Quantization, Tensor

NEWEST: Release = (2, 23, 0)
NEVER: Release = (99, 0, 0)  # no release that is known


@dataclass(frozen=True)
class Need:
    release: Release
    what: str
    is_silent: bool = False  # an older runtime runs the node, and gets it wrong


def _each(table: dict[str, str]) -> dict[tuple[str, int], Release]:
    entries = ((entry.split(":"), text) for text, line in table.items() for entry in line.split())
    return {(op, int(version)): parse_release(text) for (op, version), text in entries}


# Where the runtime got a version in another release than the converter's table says.
_ARRIVALS = _each({
    "2.12": "TRANSPOSE_CONV:4",
    "2.13": "DEPTHWISE_CONV_2D:7 FULLY_CONNECTED:10 BATCH_TO_SPACE_ND:4 SPACE_TO_BATCH_ND:4 EXP:2 "
            "CAST:5 MIRROR_PAD:3",
    "2.14": "PACK:4 SELECT:4 SELECT_V2:2",
    "2.18": "DYNAMIC_UPDATE_SLICE:2 STABLEHLO_AND:1 STABLEHLO_COMPOSITE:1 STABLEHLO_SHIFT_LEFT:1",
    "2.19": "CAST:7 STABLEHLO_CASE:1",
    "2.20": "TRANSPOSE:7",
    "2.22": "QUANTIZE:5 QUANTIZE:6 STABLEHLO_CBRT:1",
})  # fmt: skip
# These versions only put a number on what the kernel did before: an option that repeats the
# bias's type, and int16, which version 4 of EQUAL has.
_ONLY_DECLARED = {("CONV_2D", 8), ("FULLY_CONNECTED", 11), ("TRANSPOSE_CONV", 5), ("EQUAL", 5)}
_MISREAD = {("FULLY_CONNECTED", 12), ("FULLY_CONNECTED", 13), ("EMBEDDING_LOOKUP", 4)}
_TYPES = {
    "float64": "2.3", "complex128": "2.4", "uint32": "2.5", "uint64": "2.5", "resource": "2.5",
    "variant": "2.5", "uint16": "2.9", "int4": "2.11", "bfloat16": "2.17", "int2": "2.21",
    "uint4": "2.22", "float8_e4m3fn": "2.23", "float8_e5m2": "2.23",
}  # fmt: skip
# By release and type of data, the kernels that took it on without a new version. No release up to
# 2.21 has those under 2.23, where the newest LiteRT is counted, and none at all has the last.
_UNNUMBERED = {
    ("2.20", "float16"): "ABS ATAN2 CEIL COS EXP FLOOR HARD_SWISH LESS LOGISTIC MAXIMUM MINIMUM "
                         "NEG RELU RELU6 RELU_N1_TO_1 ROUND RSQRT SQRT SQUARE TANH",
    ("2.20", "int8"): "DIV NEG",
    ("2.20", "int16"): "GELU NEG",
    ("2.21", "float16"): "EQUAL GREATER GREATER_EQUAL LESS_EQUAL NOT_EQUAL SELECT SELECT_V2",
    ("2.21", "int16"): "DIV GREATER LESS_EQUAL PRELU",
    ("2.21", "int32"): "EMBEDDING_LOOKUP",
    ("2.23", "float16"): "AVERAGE_POOL_2D BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D DIV ELU "
                         "FULLY_CONNECTED LEAKY_RELU LOG MAX_POOL_2D MEAN PRELU QUANTIZE "
                         "REDUCE_MAX REDUCE_MIN SQUARED_DIFFERENCE SUB SUM TRANSPOSE_CONV",
    ("2.23", "uint8"): "DYNAMIC_UPDATE_SLICE",
    ("99.0", "bool"): "REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM",
}  # fmt: skip
_TYPED = {
    (op, type): parse_release(text)
    for (text, type), ops in _UNNUMBERED.items()
    for op in ops.split()
}
_DATA_INPUT = {"SELECT": 1, "SELECT_V2": 1, "EMBEDDING_LOOKUP": 1, "TRANSPOSE_CONV": 2}


def arrival(op: str, version: int) -> Release:
    """The first runtime that registers this version of a builtin operator."""
    if version < OLDEST_VERSIONS.get(op, 1):
        return NEVER
    return _ARRIVALS.get((op, version)) or first_release(op, version) or NEVER


def type_arrival(type: str) -> Release:
    return parse_release(_TYPES.get(type, "1.5"))


def newest_version(op: str, release: Release) -> int | None:
    return max((v for v in range(1, 32) if arrival(op, v) <= release), default=None)


def lowest_version(node: Node, tensors: list[Tensor]) -> int:
    """The lowest that is true of the node."""
    return max(_true_versions(node, tensors), key=lambda v: (arrival(node.op, v), v))


def _true_versions(node: Node, tensors: list[Tensor]) -> set[int]:
    used = {v for v in versions_used(node, tensors) if (node.op, v) not in _ONLY_DECLARED}
    if node.op == "FULLY_CONNECTED" and 12 in used and tensors[node.inputs[1]].shape[0] == 1:
        used.remove(12)  # one scale for its one channel
    return used


def _declaration(value: Value) -> Tensor:
    quant = value.quant
    scales = Quantization(quant.scales, quant.zero_points) if quant and not quant.block else None
    return replace(value.tensor, shape=value.shape, quantization=scales)


def needs(spec: Spec) -> Iterator[Need]:
    """What the node's types, ranks and options ask of a runtime. Its declared version aside."""
    values = (*spec.operands, *spec.outputs)
    for value in values:
        if value.type in _TYPES:
            yield Need(type_arrival(value.type), f"{value.type} tensors")
        if value.quant and value.quant.block:
            is_weights = spec.op in ("FULLY_CONNECTED", "EMBEDDING_LOOKUP")
            release = (2, 20, 0) if is_weights else NEVER
            yield Need(release, f"{spec.op} with scales in blocks", spec.op == "DEQUANTIZE")
    if spec.op == "AudioSpectrogram" and spec.input().shape[1] > 1:
        # Samples of one channel were left for the next, which adds rows where windows overlap.
        options = flexbuffers.Loads(spec.custom_options)
        is_silent = options["stride"] >= options["window_size"]
        yield Need((2, 16, 0), "AudioSpectrogram of several channels", is_silent)
    if spec.is_custom:
        return
    places = {value: index for index, value in enumerate(values)}
    inputs = tuple(ABSENT if value is None else places[value] for value in spec.inputs)
    node = Node(spec.op, inputs, tuple(places[value] for value in spec.outputs), spec.options)
    for version in _true_versions(node, list(map(_declaration, values))):
        is_silent = (spec.op, version) in _MISREAD and not _is_checked(spec)
        yield Need(arrival(spec.op, version), _described(spec, version), is_silent)
    data = spec.input(_DATA_INPUT.get(spec.op, 0)).type if spec.operands else ""
    if since := _TYPED.get((spec.op, data)):
        yield Need(since, f"{spec.op} of {data}")
    for op, applies, need in _FORMS:
        if op == spec.op and applies(spec):
            yield need


def _is_checked(spec: Spec) -> bool:
    return spec.op == "EMBEDDING_LOOKUP" and spec.input(1).type == "int4"


def _described(spec: Spec, version: int) -> str:
    if (spec.op, version) == ("FULLY_CONNECTED", 12):
        return "dynamic-range FULLY_CONNECTED with a scale for each channel (version 12)"
    if version == OLDEST_VERSIONS.get(spec.op, 1):
        return spec.op
    types = ", ".join(dict.fromkeys(value.type for value in (*spec.operands, *spec.outputs)))
    return f"what version {version} of {spec.op} brought (here on {types})"


def _types(*types: str) -> Callable[[Spec], bool]:
    """Of the first operands, and then of the outputs."""
    return lambda s: tuple(v.type for v in (*s.operands, *s.outputs)[: len(types)]) == types


def _has_int4_channels(spec: Spec) -> bool:
    weights = spec.input(1)
    is_integer = spec.input().type != "float32" and weights.type == "int4"
    return is_integer and weights.quant is not None and weights.quant.axis is not None


def _broadcasts_in_5d(spec: Spec) -> bool:
    is_for_xnnpack = spec.input().type in ("float32", "int8", "uint8")
    differs = spec.input().shape != spec.input(1).shape
    return differs and spec.outputs[0].rank > 4 and not is_for_xnnpack


def _rescales_int16(spec: Spec) -> bool:
    quant = spec.input().quant
    return spec.input().type == "int16" and bool(quant and not quant.same_as(spec.outputs[0].quant))


def _slices_in_6d(spec: Spec) -> bool:
    return spec.input().rank + int(spec.option("new_axis_mask")).bit_count() > 5


def _reverses_several(spec: Spec) -> bool:
    return spec.input(1).size > 1


_FORMS: list[tuple[str, Callable[[Spec], bool], Need]] = [
    ("MUL", _broadcasts_in_5d, Need((2, 15, 0), "MUL that broadcasts in more than 4 dimensions")),
    ("REVERSE_V2", _reverses_several, Need((2, 15, 0), "REVERSE_V2 of several axes", True)),
    (
        "TRANSPOSE_CONV",
        _types("int32", "int8", "float32"),
        Need((2, 17, 0), "dynamic-range TRANSPOSE_CONV"),
    ),
    ("FULLY_CONNECTED", _has_int4_channels, Need((2, 19, 0), "int4 weights with several scales")),
    (
        "FULLY_CONNECTED",  # XNNPACK takes the stored values for the whole matrix
        lambda spec: spec.input().type == "float32" and bool(spec.input(1).tensor.sparsity),
        Need(NEWEST, "sparse weights without a DENSIFY", True),
    ),
    ("SUM", _rescales_int16, Need((2, 20, 0), "an int16 SUM that changes the scale")),
    ("BATCH_MATMUL", _types("int16", "int8"), Need(NEVER, "BATCH_MATMUL of int16 and int8")),
    ("QUANTIZE", _types("float32", "float16"), Need(NEWEST, "QUANTIZE to float16")),
    ("QUANTIZE", _types("int8", "int16"), Need(NEVER, "QUANTIZE from int8 to int16")),
    ("QUANTIZE", _types("uint8", "int16"), Need(NEVER, "QUANTIZE from uint8 to int16")),
    ("STRIDED_SLICE", _slices_in_6d, Need(NEVER, "STRIDED_SLICE in more than 5 dimensions")),
    (
        "SOFTMAX",
        lambda spec: spec.input().type == "int16" and spec.input().rank > 4,
        Need(NEVER, "an int16 SOFTMAX in more than 4 dimensions"),
    ),
    (
        "SPARSE_TO_DENSE",
        lambda spec: not spec.input(2).rank and spec.input().shape[:1] > (1,),
        Need(NEVER, "SPARSE_TO_DENSE of one value to several places"),
    ),
]


def release_name(release: Release) -> str:
    return ".".join(map(str, release if release[2] else release[:2]))

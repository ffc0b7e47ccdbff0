"""Operator versions, and the TensorFlow Lite release that first ran each.

A runtime refuses a node whose version it does not know, so the version must cover the types,
ranks and options that the node uses. The numbers are those of LiteRT's converter.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from litelower_models.format.schema import OLDEST_VERSIONS
from litelower_models.graph import Model, Node, Tensor

Release = tuple[int, int, int]
_Entry = TypeVar("_Entry")

_NO_TENSOR = Tensor("", "none", ())


def needed_version(node: Node, tensors: Sequence[Tensor]) -> int:
    """The version that a converter would declare for a node with these tensors."""
    if node.is_custom:
        return node.version
    use = _Use(node, tensors)
    met = (version for version, applies in _RULES.get(node.op, {}).items() if applies(use))
    return next(met, OLDEST_VERSIONS.get(node.op, 1))


def versions_used(node: Node, tensors: Sequence[Tensor]) -> set[int]:
    """Every version that brought something which the node uses, whatever the file declares."""
    use = _Use(node, tensors)
    met = {version for version, applies in _RULES.get(node.op, {}).items() if applies(use)}
    return met | {OLDEST_VERSIONS.get(node.op, 1)}


def first_release(op: str, version: int) -> Release | None:
    """The first release with this version of a builtin operator, or None if none is known."""
    releases = _RELEASES.get(op, "").split()
    return parse_release(releases[version - 1]) if 0 < version <= len(releases) else None


def minimum_release(model: Model) -> Release | None:
    """The first release that has every declared version, among those for which one is known."""
    used = {(n.op, n.version) for graph in model.subgraphs for n in graph.nodes if not n.is_custom}
    return max(filter(None, (first_release(*each) for each in used)), default=None)


def parse_release(text: str) -> Release:
    """From "2.14" or "2.14.0". Raises ValueError for other text."""
    major, minor, patch = map(int, f"{text}.0".split(".")[:3])
    return major, minor, patch


@dataclass(frozen=True)
class _Use:
    node: Node
    tensors: Sequence[Tensor]

    def input(self, position: int = 0) -> Tensor:
        return self._tensor(self.node.inputs, position)

    def output(self, position: int = 0) -> Tensor:
        return self._tensor(self.node.outputs, position)

    def _tensor(self, indices: Sequence[int], position: int) -> Tensor:
        index = indices[position] if position < len(indices) else -1
        return self.tensors[index] if 0 <= index < len(self.tensors) else _NO_TENSOR


_Condition = Callable[[_Use], object]


def _input(types: str, at: int = 0) -> _Condition:
    return lambda use: use.input(at).type in types.split()


def _output(types: str, at: int = 0) -> _Condition:
    return lambda use: use.output(at).type in types.split()


def _either_side(types: str) -> _Condition:
    return _any(_input(types), _output(types))


def _layer(data: str, weights: str, at: int = 1) -> _Condition:
    return _all(_input(data), _input(weights, at), _output(data))


def _rank_above(rank: int, at: int = 0) -> _Condition:
    return lambda use: len(use.input(at).shape) > rank


def _option(*names: str, default: int = 0) -> _Condition:
    """Whether one of these options is not at `default`."""
    return lambda use: (
        use.node.options and any(use.node.options.fields.get(n, default) != default for n in names)
    )


def _all(*conditions: _Condition) -> _Condition:
    return lambda use: all(condition(use) for condition in conditions)


def _any(*conditions: _Condition) -> _Condition:
    return lambda use: any(condition(use) for condition in conditions)


def _scales(tensor: Tensor) -> Sequence[float]:
    return tensor.quantization.scales.tolist() if tensor.quantization else ()


def _scale_for_each(axis: int) -> _Condition:
    return lambda use: use.input(1).shape[axis : axis + 1] == (len(_scales(use.input(1))),)


def _is_plain_int16(use: _Use) -> bool:
    return use.input().type == "int16" and not _scales(use.input())


def _is_grouped(use: _Use) -> bool:
    return use.input().shape[3:4] not in ((), use.input(1).shape[3:4])


def _broadcasts_in_5d(use: _Use) -> bool:
    first, second = use.input().shape, use.input(1).shape
    return first != second and max(len(first), len(second)) > 4


def _magnifies(use: _Use) -> bool:
    first, second, result = map(_scales, (use.input(), use.input(1), use.output()))
    return bool(first and second and result) and first[0] * second[0] >= result[0] > 0


def _each(table: dict[str, _Entry]) -> dict[str, _Entry]:
    return {op: entry for ops, entry in table.items() for op in ops.split()}


_FLOAT8_TYPES = "float8_e4m3fn float8_e5m2"
_INT4, _INT8, _INT16, _INT32, _INT64 = (_input(f"int{bits}") for bits in (4, 8, 16, 32, 64))
_BOOL, _STRING, _UINT32, _FLOAT16 = map(_input, ("bool", "string", "uint32", "float16"))
_FLOAT8, _BYTES, _NARROW = map(_input, (_FLOAT8_TYPES, "int8 uint8", "int8 int16"))
_HYBRID, _HYBRID_LSTM = _layer("float32", "int8"), _layer("float32", "int8", 2)
_ASYMMETRIC = _option("asymmetric_quantize_inputs")
_BIAS_TYPE = _option("quantized_bias_type")
_ANY_INT16_SCALE = _all(_INT16, _option("pot_scale_int16", default=True))

# The first condition that holds gives the version, so the order matters.
_RULES: dict[str, dict[int, _Condition]] = _each({
    "ABS": {5: _INT32, 4: _is_plain_int16, 3: _INT16, 2: _BYTES},
    "ADD": {6: _FLOAT16, 5: _is_plain_int16, 4: _INT64, 3: _ANY_INT16_SCALE, 2: _INT8},
    "ARG_MAX ARG_MIN": {3: _BOOL, 2: _INT8},
    "AVERAGE_POOL_2D MAX_POOL_2D LOGISTIC TANH RELU6 RSQRT MEAN REDUCE_MAX REDUCE_MIN "
    "MIRROR_PAD LESS GREATER_EQUAL": {3: _INT16, 2: _INT8},
    "BATCH_MATMUL": {4: _all(_HYBRID, _ASYMMETRIC), 3: _INT16, 2: _INT8},
    "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND": {
        4: _INT16, 3: lambda use: len(use.input().shape) != 4, 2: _INT8,
    },
    "BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN RNN UNIDIRECTIONAL_SEQUENCE_RNN": {
        3: _all(_HYBRID, _ASYMMETRIC), 2: _HYBRID,
    },
    "BROADCAST_TO": {4: _FLOAT8, 3: _NARROW},
    "CAST": {
        9: _either_side(_FLOAT8_TYPES), 8: _either_side("int2 uint4"), 7: _either_side("bfloat16"),
        6: _all(_INT4, _output("float32")), 5: _either_side("float64 float16"),
        4: _either_side("uint16"), 3: _either_side("int8"), 2: _either_side("uint32"),
    },
    "CONCATENATION": {7: _FLOAT8, 6: _FLOAT16, 5: _INT4, 4: _UINT32, 3: _INT16, 2: _INT8},
    "CONV_2D": {
        8: _all(_layer("int16", "int8"), _BIAS_TYPE), 6: _is_grouped, 7: _layer("int8", "int4"),
        5: _all(_HYBRID, _scale_for_each(0)), 4: _layer("int16", "int16"),
        3: _layer("int8", "int8"), 2: _HYBRID,
    },
    "COS SIN": {2: _FLOAT16},
    "DEPTH_TO_SPACE SPACE_TO_DEPTH GREATER LESS_EQUAL LOG_SOFTMAX SQUARED_DIFFERENCE SUM "
    "L2_NORMALIZATION": {2: _INT8},
    "DEPTHWISE_CONV_2D": {
        7: _layer("int8", "int4"), 6: _all(_HYBRID, _scale_for_each(3)),
        5: _layer("int16", "int16"), 4: _HYBRID, 3: _layer("int8", "int8"),
        2: _option("dilation_w_factor", "dilation_h_factor", default=1),
    },
    "DEQUANTIZE": {
        9: _FLOAT8, 8: _input("uint4"), 7: _input("int2"), 6: _INT4,
        5: _all(_INT8, lambda use: len(_scales(use.input())) > 1),
        3: _input("int16 float16"), 2: _INT8,
    },
    "DIV": {2: _broadcasts_in_5d},
    "DYNAMIC_UPDATE_SLICE": {
        6: _input("bfloat16"), 5: _INT4, 4: _INT16, 3: _FLOAT16, 2: _input("int64", 2),
    },
    "EMBEDDING_LOOKUP": {
        4: _any(_input("int4", 1), lambda use: len(_scales(use.input(1))) > 1),
        5: _input("int2", 1),
    },
    "EQUAL": {5: _INT16, 3: _STRING, 2: _INT8},
    "EXP LOG SQRT REDUCE_PROD FLOOR_MOD": {2: _NARROW},
    "FAKE_QUANT": {2: _option("narrow_range")},
    "FILL": {
        5: _input(_FLOAT8_TYPES, 1), 4: _input("float16", 1), 3: _input("int8 int16", 1),
        2: _input("bool string", 1),
    },
    "FLOOR_DIV": {3: _NARROW, 2: _input("float32")},
    "FULLY_CONNECTED": {
        14: _input("int2", 1), 13: _layer("int16", "int4"), 12: _all(_HYBRID, _scale_for_each(0)),
        11: _all(_layer("int16", "int8"), _BIAS_TYPE), 8: lambda use: use.input(1).sparsity,
        7: _layer("int16", "int16"), 6: lambda use: len(use.node.inputs) == 2,
        5: _option("keep_num_dims"), 4: _layer("int8", "int8"), 10: _layer("int8", "int4"),
        9: _all(_HYBRID, _ASYMMETRIC), 3: _HYBRID, 2: _option("weights_format"),
    },
    "GATHER": {
        8: _FLOAT8, 7: _INT4, 6: _input("int16", 1), 5: _option("batch_dims"), 4: _INT16,
        3: _BOOL, 2: _INT8,
    },
    "GATHER_ND": {6: _FLOAT8, 5: _BOOL, 4: _input("int16", 1), 3: _INT16, 2: _STRING},
    "GELU": {3: _FLOAT16, 2: _BYTES},
    "LEAKY_RELU": {2: _INT16},
    "LSTM": {
        2: _option("kernel_type"), 5: _layer("int16", "int8", 2),
        4: _all(_HYBRID_LSTM, _ASYMMETRIC), 3: _HYBRID_LSTM,
    },
    "MAXIMUM MINIMUM": {4: _INT16, 3: _broadcasts_in_5d, 2: _INT8},
    "MUL": {
        8: _FLOAT16, 7: _any(_is_plain_int16, _UINT32), 6: _input("complex64"), 5: _INT64,
        4: _INT16, 3: _magnifies, 2: _INT8,
    },
    "NOT_EQUAL": {4: _INT16, 3: _STRING, 2: _INT8},
    "PACK": {5: _FLOAT8, 4: _UINT32, 3: _INT16, 2: _INT8},
    "PAD PADV2": {6: _FLOAT8, 5: _BOOL, 4: _rank_above(4), 3: _INT16, 2: _INT8},
    "QUANTIZE": {
        5: _either_side("uint4"), 4: _either_side("int4"),
        3: lambda use: len(_scales(use.output())) > 1, 2: _output("int16"),
    },
    "RANGE": {2: _INT64},
    "RELU": {3: _INT16, 2: _BYTES},
    "RESIZE_BILINEAR": {4: _INT16, 3: _option("half_pixel_centers"), 2: _INT8},
    "RESIZE_NEAREST_NEIGHBOR": {
        4: _INT16, 3: _option("half_pixel_centers", "align_corners"), 2: _INT8,
    },
    "REVERSE_V2": {4: _FLOAT8, 3: _INT8, 2: _BOOL},
    "SELECT": {3: _any(*(_rank_above(4, at) for at in range(3)))},
    "SIGN": {2: _INT32},
    "SLICE": {
        8: _FLOAT16, 7: _INT4, 6: _UINT32, 5: _rank_above(4), 4: _INT16, 3: _STRING, 2: _INT8,
    },
    "SOFTMAX": {4: _FLOAT16, 3: _INT16, 2: _INT8},
    "SPARSE_TO_DENSE": {3: _input("int8 uint8", 2), 2: _input("int64", 2)},
    "SPLIT": {
        5: _input(_FLOAT8_TYPES, 1), 4: _input("int16", 1), 3: _input("int32", 1),
        2: _input("int8", 1),
    },
    "SPLIT_V": {3: _FLOAT8, 2: _INT8},
    "SQUEEZE": {2: _STRING},
    "STRIDED_SLICE": {
        8: _option("offset"), 7: _UINT32, 6: _option("ellipsis_mask", "new_axis_mask"),
        5: _STRING, 4: _rank_above(4), 3: _BOOL, 2: _INT8,
    },
    "SUB": {5: _ANY_INT16_SCALE, 4: _INT64, 3: _broadcasts_in_5d, 2: _INT8},
    "SVDF": {4: _all(_HYBRID, _ASYMMETRIC), 3: _INT8, 2: _HYBRID},
    "TILE": {3: _INT8, 2: _STRING},
    "TOPK_V2": {3: _any(_INT16, _input("int16", 1), _output("int16", 1)), 2: _INT8},
    "TRANSPOSE": {
        9: _FLOAT16, 8: _any(_rank_above(6), _input("bfloat16")), 7: _INT4, 6: _rank_above(5),
        5: _INT16, 4: _rank_above(4), 3: _BOOL, 2: _INT8,
    },
    "TRANSPOSE_CONV": {
        5: _all(_input("int16", 2), _BIAS_TYPE), 4: _option("fused_activation_function"),
        3: lambda use: use.input(3) is not _NO_TENSOR, 2: _input("int8", 1),
    },
    "UNIDIRECTIONAL_SEQUENCE_LSTM": {
        5: _layer("int16", "int8", 2), 4: _option("diagonal_recurrent_tensors"),
        3: _all(_HYBRID_LSTM, _ASYMMETRIC), 2: _HYBRID_LSTM,
    },
    "UNPACK": {6: _FLOAT8, 5: _input("float16 bfloat16"), 4: _INT16, 3: _BOOL, 2: _BYTES},
    "WHERE": {2: lambda use: use.input().type != "bool"},
})  # fmt: skip

# The release of version 1, then that of version 2, and so on.
_RELEASES = _each({
    "ABS": "1.13 2.4 2.5 2.6 2.12",
    "ADD": "1.5 1.14 2.4 2.6 2.13 2.23",
    "ADD_N CEIL ELU MATRIX_DIAG MATRIX_SET_DIAG RANK REVERSE_SEQUENCE ROUND UNIQUE": "1.14",
    "ARG_MAX ARG_MIN": "1.9 1.14 2.9",
    "ASSIGN_VARIABLE BROADCAST_ARGS CONV_3D_TRANSPOSE READ_VARIABLE REDUCE_ALL VAR_HANDLE": "2.6",
    "ATAN2 RELU_0_TO_1 UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM": "2.10",
    "AVERAGE_POOL_2D MAX_POOL_2D RNN": "1.5 1.14 2.3",
    "BATCH_MATMUL": "2.3 2.3 2.4 2.5",
    "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND": "1.6 1.14 2.3 2.12",
    "BIDIRECTIONAL_SEQUENCE_LSTM": "1.14 1.14 1.14",
    "BIDIRECTIONAL_SEQUENCE_RNN LOGISTIC TANH UNIDIRECTIONAL_SEQUENCE_RNN": "1.14 1.14 2.3",
    "BITCAST BITWISE_XOR RIGHT_SHIFT": "2.13",
    "BROADCAST_TO": "2.5 2.5 2.5 2.23",
    "BUCKETIZE MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM": "2.8",
    "CALL_ONCE COMPLEX_ABS CONV_3D HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT": "2.5",
    "HASHTABLE_SIZE IMAG REAL RFFT2D": "2.5",
    "CAST": "1.5 2.7 2.8 2.9 2.12 2.15 2.17 2.21 2.23",
    "CONCATENATION": "1.5 1.14 2.3 2.14 2.21 2.23 2.23",
    "CONV_2D": "1.5 1.14 1.14 2.3 2.4 2.9 2.11 2.15",
    "COS": "1.14 2.23",
    "CUMSUM": "2.4",
    "DENSIFY SEGMENT_SUM": "2.2",
    "DEPTHWISE_CONV_2D": "1.5 1.12 1.14 2.2 2.3 2.3 2.11",
    "DEPTH_TO_SPACE": "2.1 2.5",
    "DEQUANTIZE": "1.13.1 1.14 1.15 2.2 2.7 2.18 2.21 2.22 2.23",
    "DILATE REDUCE_WINDOW STABLEHLO_RNG_BIT_GENERATOR STABLEHLO_SCATTER": "2.15",
    "DIV": "1.6 2.3",
    "DYNAMIC_UPDATE_SLICE": "2.9 2.17 2.19 2.20 2.21 2.22",
    "EMBEDDING_LOOKUP": "1.13 1.14 1.14 2.18 2.21",
    "EMBEDDING_LOOKUP_SPARSE HASHTABLE_LOOKUP L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION": "1.5",
    "LSH_PROJECTION RELU_N1_TO_1 RESHAPE SKIP_GRAM": "1.5",
    "EQUAL": "1.14 1.14 2.3 2.13 2.21",
    "EXP": "1.7 2.12",
    "EXPAND_DIMS POW SHAPE": "1.10",
    "FAKE_QUANT": "1.5 1.10",
    "FILL": "1.13 2.3 2.5 2.12 2.23",
    "FLOOR NEG": "1.9",
    "FLOOR_DIV GREATER_EQUAL LESS": "1.14 1.14 2.13",
    "FLOOR_MOD": "1.13 2.13",
    "FULLY_CONNECTED": "1.5 1.10 1.14 1.14 2.0 2.1 2.3 2.3 2.3 2.11 2.15 2.17 2.18 2.21",
    "GATHER": "1.6 1.14 1.15 2.4 2.5 2.13 2.15 2.23",
    "GATHER_ND": "1.14 2.3 2.5 2.13 2.16 2.23",
    "GELU": "2.9 2.9 2.23",
    "GREATER LESS_EQUAL LOG_SOFTMAX": "1.14 1.14",
    "HARD_SWISH IF WHILE": "1.15",
    "L2_NORMALIZATION SPACE_TO_DEPTH": "1.5 1.14",
    "LEAKY_RELU": "1.13.1 2.3",
    "LOG": "1.14 2.15",
    "LOGICAL_AND LOGICAL_NOT LOGICAL_OR ONE_HOT REDUCE_ANY": "1.11",
    "LSTM": "1.7 1.10 1.14 2.3",
    "MAXIMUM MINIMUM": "1.14 1.14 2.3 2.3",
    "MEAN": "1.6 1.14 2.4",
    "MIRROR_PAD": "1.13.1 2.3 2.12",
    "MUL": "1.5 1.14 1.15 2.3 2.6 2.11 2.13 2.23",
    "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND": "2.1",
    "NOT_EQUAL": "1.14 1.14 2.3 2.21",
    "PACK": "1.11 1.14 2.3 2.13 2.23",
    "PAD": "1.5 1.14 2.4 2.6 2.20 2.23",
    "PADV2": "1.9 1.14 2.4 2.6 2.20 2.23",
    "PRELU": "1.8",
    "QUANTIZE": "1.14 1.15 2.7 2.21 2.21 2.21",
    "RANGE": "1.13 2.14",
    "REDUCE_MAX REDUCE_MIN": "1.11 1.14 2.5",
    "REDUCE_PROD": "1.11 2.6",
    "RELU": "1.5 2.1 2.5",
    "RELU6": "1.5 1.14 2.5",
    "RESIZE_BILINEAR": "1.7 1.14 2.2 2.5",
    "RESIZE_NEAREST_NEIGHBOR": "1.13.1 1.14 2.3 2.4",
    "REVERSE_V2": "1.14 2.2 2.5 2.23",
    "RSQRT": "1.10 2.5 2.15",
    "SELECT": "1.14 1.14 2.12 2.12",
    "SELECT_V2": "2.2 2.12",
    "SIGN": "2.11 2.12",
    "SIN": "1.9 2.23",
    "SLICE": "1.14 1.14 1.14 2.4 2.5 2.14 2.21 2.23",
    "SOFTMAX": "1.5 1.14 2.3 2.23",
    "SPARSE_TO_DENSE": "1.9 1.14 1.15",
    "SPLIT": "1.5 1.14 1.14 2.3 2.23",
    "SPLIT_V": "1.13.1 2.3 2.23",
    "SQRT": "1.10 2.21",
    "SQUARE ZEROS_LIKE": "1.12",
    "SQUARED_DIFFERENCE": "1.13.1 2.5",
    "SQUEEZE": "1.6 2.5",
    "STABLEHLO_ADD STABLEHLO_GATHER STABLEHLO_MAXIMUM STABLEHLO_MINIMUM": "2.16",
    "STABLEHLO_MULTIPLY STABLEHLO_PAD STABLEHLO_REDUCE_WINDOW": "2.16",
    "STABLEHLO_AND STABLEHLO_CASE STABLEHLO_CBRT STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT": "2.17",
    "STRIDED_SLICE": "1.6 1.14 2.1 2.2 2.5 2.6 2.14 2.14",
    "SUB": "1.6 1.14 2.3 2.4 2.4",
    "SUM": "1.10 1.15",
    "SVDF": "1.5 1.14 2.2 2.3",
    "TILE": "1.10.1 2.2 2.8",
    "TOPK_V2": "1.7 1.14 2.13",
    "TRANSPOSE": "1.6 1.14 1.15 2.3 2.4 2.12 2.14.4 2.22 2.23",
    "TRANSPOSE_CONV": "1.9 2.2 2.3 2.13 2.15",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "1.13.1 1.14 2.3 2.12",
    "UNPACK": "1.11 1.14 2.2 2.3 2.22 2.23",
    "UNSORTED_SEGMENT_MIN": "2.11",
    "WHERE": "1.14 2.8",
})  # fmt: skip

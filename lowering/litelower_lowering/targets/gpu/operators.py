"""The GPU delegate's operators, with the newest version and the tensor types of each."""

from __future__ import annotations

from functools import cache


def names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


UNARY = names(
    "ABS CEIL COS ELU EXP FLOOR GELU LOG LOGICAL_NOT LOGISTIC NEG ROUND RSQRT SIGN SIN SQRT SQUARE "
    "TANH"
)
COMPARISONS = names("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL")
BINARY = COMPARISONS + names(
    "ADD ADD_N ATAN2 DIV FLOOR_DIV FLOOR_MOD LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM MUL POW "
    "RIGHT_SHIFT SQUARED_DIFFERENCE STABLEHLO_SHIFT_LEFT SUB"
)
REDUCTIONS = names("MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM")
RELUS = names("LEAKY_RELU RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1")
PADS = names("MIRROR_PAD PAD PADV2")
# Those that only move elements about, and so take every narrow type.
MOVES = names(
    "BITCAST CAST CONCATENATION DYNAMIC_UPDATE_SLICE GATHER PACK PAD PADV2 RESHAPE REVERSE_V2 "
    "SELECT SELECT_V2 SLICE STABLEHLO_BROADCAST_IN_DIM STRIDED_SLICE TRANSPOSE"
)
BUILTIN = frozenset(
    UNARY
    + BINARY
    + REDUCTIONS
    + RELUS
    + PADS
    + MOVES
    + names(
        "ARG_MAX AVERAGE_POOL_2D BATCH_MATMUL CONV_2D CUMSUM DEPTHWISE_CONV_2D DEPTH_TO_SPACE "
        "DEQUANTIZE EMBEDDING_LOOKUP FULLY_CONNECTED HARD_SWISH LSTM MAX_POOL_2D ONE_HOT PRELU "
        "QUANTIZE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SOFTMAX SPACE_TO_DEPTH SPLIT SPLIT_V "
        "STABLEHLO_CBRT STABLEHLO_CLAMP STABLEHLO_COMPOSITE STABLEHLO_REMAINDER TILE TOPK_V2 "
        "TRANSPOSE_CONV UNPACK"
    )
)
CUSTOM = names(
    "Convolution2DTransposeBias MaxPoolingWithArgmax2D MaxUnpooling2D Resampler moe "
    "custom_call.GroupNorm custom_call.LayerNorm custom_call.PixelShuffle custom_call.RmsNorm"
)
# These also read int32 and bool tensors.
TRANSFORMER_COMPOSITES = names(
    "moe odml.cache_update odml.rope odml.runtime_bmm odml.sdpa_transposed"
)
COMPOSITES = TRANSFORMER_COMPOSITES + names(
    "custom_call.rotary_positional_embedding odml.group_norm odml.rms_norm "
    "odml.scaled_dot_product_attention"
)

NEWEST_VERSIONS = {
    **dict.fromkeys((*UNARY, *BINARY, *RELUS), 2),
    **dict.fromkeys(names("CUMSUM ONE_HOT PRELU RESHAPE SELECT SELECT_V2 TOPK_V2"), 1),
    **dict.fromkeys(names("AVERAGE_POOL_2D MAX_POOL_2D SPACE_TO_DEPTH STRIDED_SLICE"), 2),
    **dict.fromkeys(names("FLOOR_DIV GELU GREATER TRANSPOSE_CONV"), 3),
    **dict.fromkeys(names("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR"), 3),
    **dict.fromkeys(names("LSTM MAXIMUM MINIMUM QUANTIZE SOFTMAX"), 4),
    **dict.fromkeys(("ABS", *PADS), 5),
    **dict.fromkeys(names("ADD ADD_N CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEQUANTIZE"), 6),
    **dict.fromkeys(("MUL", "SLICE"), 8),
    "TRANSPOSE": 9,
    "FULLY_CONNECTED": 17,
}

_SIGNED = {"int8", "int16", "int32"}
_INTEGERS = _SIGNED | {"uint8", "uint16", "uint32"}
_ON_INTEGERS = names(
    "ABS ADD ATAN2 COS DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM MUL NEG REDUCE_MAX REDUCE_MIN "
    "REDUCE_PROD RIGHT_SHIFT SIGN SIN STABLEHLO_CLAMP STABLEHLO_REMAINDER STABLEHLO_SHIFT_LEFT SUB "
    "SUM TILE"
)
_ON_BFLOAT16 = names(
    "ABS ADD ATAN2 CEIL CONV_2D COS DIV EXP FLOOR LOG LOGISTIC MAXIMUM MINIMUM MUL NEG POW ROUND "
    "RSQRT SIGN SIN SQRT STABLEHLO_CBRT STABLEHLO_CLAMP SUB TANH"
)


@cache
def tensor_types(op: str) -> tuple[frozenset[str], frozenset[str]]:
    """What computed inputs and outputs may be. A composite goes by its name."""
    written = {"float32", "float16", "int8", "uint8"}
    read = written | {"bool", "int4", "int2"}
    if op in MOVES:
        read, written = (types | _INTEGERS | {"bool", "bfloat16"} for types in (read, written))
    elif op in COMPARISONS:
        read, written = read | _INTEGERS, written | {"bool"}
    elif op.startswith("LOGICAL_"):
        read = written = _SIGNED | {"bool"}
    elif op in ("REDUCE_ALL", "REDUCE_ANY"):
        read = written = {"bool"}
    elif op == "ARG_MAX":
        read, written = read | {"int32"}, {"int32"}
    elif op == "TOPK_V2":
        written |= {"int32"}
    elif op in ("EMBEDDING_LOOKUP", "ONE_HOT", *TRANSFORMER_COMPOSITES):
        read |= {"int32"}
    more = (_SIGNED if op in _ON_INTEGERS else set()) | (
        {"bfloat16"} if op in _ON_BFLOAT16 else set()
    )
    return frozenset(read | more), frozenset(written | more)

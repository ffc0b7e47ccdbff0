"""The kernels that TFLite Micro has, the types that each takes, and how a program adds it."""

from __future__ import annotations

from collections.abc import Iterable

_F, _FQ, _FQQ = "float32", "float32 int8", "float32 int8 int16"
_WITH_INT32 = f"{_FQQ} int32"
_ANY = ""


def _by_op(table: dict[str, str]) -> dict[str, tuple[str, ...]]:
    return {op: tuple(types.split()) for ops, types in table.items() for op in ops.split()}


# The types of the data, for kernels that check them in `AllocateTensors`.
CHECKED_AT_LOAD = _by_op({
    "CEIL EXP L2_POOL_2D ROUND": _F,
    "ADD_N CUMSUM DEPTH_TO_SPACE EMBEDDING_LOOKUP GATHER GATHER_ND L2_NORMALIZATION "
    "SPACE_TO_DEPTH SVDF": _FQ,
    "AVERAGE_POOL_2D BATCH_MATMUL CONV_2D MAX_POOL_2D SOFTMAX": _FQQ,
    "BROADCAST_ARGS": "int32 int64",
    "CONCATENATION": f"{_WITH_INT32} int64 bool",
    "DEQUANTIZE": "int8 uint8 int16",
    "QUANTIZE": f"{_WITH_INT32} uint8",
    "REDUCE_ALL": "bool",
    "REVERSE_V2": f"{_WITH_INT32} uint8 int64 bool",
    "CIRCULAR_BUFFER": "int8",
})  # fmt: skip
# These load with any type, and refuse it only when they are called.
CHECKED_AT_INVOKE = _by_op({
    "COS FLOOR FLOOR_DIV FLOOR_MOD LOG NEG SIN SQRT SQUARE TFLite_Detection_PostProcess": _F,
    "ARG_MAX ARG_MIN BATCH_TO_SPACE_ND ELU HARD_SWISH LOG_SOFTMAX MIRROR_PAD REDUCE_MAX "
    "REDUCE_MIN RESIZE_BILINEAR SPACE_TO_BATCH_ND": _FQ,
    "ABS DEPTHWISE_CONV_2D EXPAND_DIMS FULLY_CONNECTED LEAKY_RELU LOGISTIC MEAN PRELU RELU RELU6 "
    "RESIZE_NEAREST_NEIGHBOR RSQRT SELECT_V2 SUM TANH TRANSPOSE TRANSPOSE_CONV "
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _FQQ,
    "ADD DYNAMIC_UPDATE_SLICE MUL PAD PADV2 SPLIT SPLIT_V SQUARED_DIFFERENCE SUB UNPACK":
        _WITH_INT32,
    "DIV FILL": f"{_FQ} int32",
    "MAXIMUM MINIMUM PACK GREATER": f"{_WITH_INT32} int64",
    "GREATER_EQUAL LESS LESS_EQUAL ZEROS_LIKE": f"{_FQ} int32 int64",
    "EQUAL NOT_EQUAL": f"{_FQ} int32 int64 bool",
    "SLICE STRIDED_SLICE": f"{_WITH_INT32} bool",
    "CAST": f"{_WITH_INT32} uint32 bool",
    "LOGICAL_AND LOGICAL_NOT LOGICAL_OR": "bool",
    "ASSIGN_VARIABLE BROADCAST_TO CALL_ONCE IF READ_VARIABLE RESHAPE SHAPE SQUEEZE VAR_HANDLE "
    "WHILE": _ANY,
})  # fmt: skip
# Where the data is not the first input.
DATA_INPUT = {"EMBEDDING_LOOKUP": 1, "FILL": 1, "SELECT_V2": 1, "SPLIT": 1, "TRANSPOSE_CONV": 2}

_SIGNAL = (
    "Delay Energy FftAutoScale FilterBank FilterBankLog FilterBankSpectralSubtraction "
    "FilterBankSquareRoot Framer Irfft OverlapAdd PCAN Rfft Stacker Window"
)
# By operator, what follows `Add` in the name of the resolver's method.
CUSTOM = {
    "CIRCULAR_BUFFER": "CircularBuffer",
    "TFLM_DECODE": "Decode",
    "TFLite_Detection_PostProcess": "DetectionPostprocess",
    **{f"Signal{name}": name for name in _SIGNAL.split()},
}
BUILTIN = frozenset({*CHECKED_AT_LOAD, *CHECKED_AT_INVOKE} - CUSTOM.keys())
ETHOS_U = "ethos-u"
_IRREGULAR = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    ETHOS_U: "EthosU",
}


def has_kernel(op: str, is_custom: bool) -> bool:
    return op in (CUSTOM if is_custom else BUILTIN)


def resolver_call(op: str) -> str | None:
    """The call of `MicroMutableOpResolver` that adds the operator, if Micro has one."""
    name = _IRREGULAR.get(op) or CUSTOM.get(op) or (op in BUILTIN and op.title().replace("_", ""))
    return f"Add{name}()" if name else None


def resolver_lines(ops: Iterable[str]) -> list[str]:
    calls = sorted(filter(None, map(resolver_call, set(ops))))
    lines = [f"static tflite::MicroMutableOpResolver<{max(len(calls), 1)}> resolver;"]
    return lines + [f"resolver.{call};" for call in calls]

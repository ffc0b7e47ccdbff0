"""What each of TFLite Micro's reference kernels takes from the arena."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ai_edge_litert import schema_py_generated as generated
from flatbuffers import flexbuffers

from litelower_models.format import storage
from litelower_models.graph import Model, Node, Tensor

SIZED = frozenset({
    "bool", "int4", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128", "resource",
})  # fmt: skip

_NO_TENSOR = Tensor("", "none", ())
_SOFTMAX_TABLE_BYTES = 2 * 513
_RING_BYTES, _TRANSFORM_BYTES = 64, 288

# A node's options and its kernel's own record, as measured.
_RECORD_BYTES = {
    op: size
    for size, ops in {
        8: "SPLIT_V",
        16: "CAST L2_NORMALIZATION PACK RELU6 SELECT_V2 SHAPE UNPACK GATHER SPACE_TO_BATCH_ND",
        32: "DIV EQUAL GREATER GREATER_EQUAL HARD_SWISH LESS LESS_EQUAL LOGISTIC MIRROR_PAD "
            "NOT_EQUAL PRELU TANH VAR_HANDLE CALL_ONCE IF WHILE EMBEDDING_LOOKUP",
        40: "RESHAPE",
        48: "ABS DEQUANTIZE L2_POOL_2D LEAKY_RELU MEAN MUL QUANTIZE REDUCE_ALL REDUCE_MAX "
            "REDUCE_MIN RELU RSQRT SQUEEZE SUM",
        64: "BATCH_MATMUL SUB SVDF PAD PADV2",
        80: "ADD AVERAGE_POOL_2D MAX_POOL_2D",
        96: "CONCATENATION SOFTMAX",
        108: "CONV_2D DEPTHWISE_CONV_2D",
        112: "FULLY_CONNECTED SQUARED_DIFFERENCE STRIDED_SLICE TRANSPOSE_CONV",
        128: "TFLite_Detection_PostProcess",
        272: "ELU",
        720: "UNIDIRECTIONAL_SEQUENCE_LSTM",
    }.items()
    for op in ops.split()
}  # fmt: skip


def aligned(size: int, alignment: int = 16) -> int:
    return -(-size // alignment) * alignment


def _count(tensor: Tensor) -> int:
    return max(math.prod(tensor.shape), 0)


def tensor_bytes(tensor: Tensor) -> int:
    """Micro gives a whole byte to each element of a packed type."""
    if tensor.type == "resource":
        return 4 * _count(tensor)
    return _count(tensor) * storage.dtype_of(tensor.type).itemsize if tensor.type in SIZED else 0


def appended_constants(model: Model) -> set[tuple[int, int]]:
    """By subgraph and tensor, those whose bytes the flatbuffer itself does not hold."""
    content = model.source or (model.file if model.weight_files else None)
    if content is None:
        return set()
    root = generated.Model.GetRootAs(content)
    outside = {i for i in range(root.BuffersLength()) if root.Buffers(i).Offset() > 1}
    if not outside and not model.weight_files:
        return set()
    return {
        (number, index)
        for number, graph in enumerate(model.subgraphs)
        for index, tensor in enumerate(graph.tensors)
        if tensor.data is not None
        and not root.Buffers(root.Subgraphs(number).Tensors(index).Buffer()).DataLength()
    }


def kernel_memory(node: Node, tensors: Sequence[Tensor]) -> tuple[int, list[int]]:
    """The bytes that a node keeps, and the scratch spaces that it has while it runs."""

    def at(indices: Sequence[int]) -> list[Tensor]:
        return [tensors[i] if 0 <= i < len(tensors) else _NO_TENSOR for i in indices]

    try:
        kept, scratch = _requests(node, at(node.inputs), at(node.outputs))
    except (LookupError, ValueError, TypeError):  # an ill-formed node, which is told elsewhere
        kept, scratch = [], []
    return _RECORD_BYTES.get(node.op, 0) + sum(map(aligned, kept)), [max(s, 0) for s in scratch]


def _requests(node: Node, ins: list[Tensor], outs: list[Tensor]) -> tuple[list[int], list[int]]:
    options = node.options.fields if node.options else {}
    is_integer = bool(ins) and ins[0].type in ("int8", "int16")
    match node.op:
        case "CONV_2D" | "DEPTHWISE_CONV_2D":
            channels = ins[1].shape[0 if node.op == "CONV_2D" else 3]
            return [4 * channels] * 2, _unpacked(ins[1])
        case "FULLY_CONNECTED":
            scales = ins[1].quantization.scales.size if ins[1].quantization else 0
            return [4 * scales] * (2 if is_integer and scales > 1 else 0), _unpacked(ins[1])
        case "TRANSPOSE_CONV":
            sums = {"int8": [4 * _count(outs[0])], "int16": [8 * _count(outs[0])]}
            biases = [8 * _count(bias) for bias in ins[3:] if bias.type == "int16"]
            return [4 * ins[1].shape[0]] * 2, sums.get(ins[2].type, []) + biases
        case "BATCH_MATMUL":
            kept = [_dimensions(outs[0]), *[16] * is_integer]
            turned = (options.get("adj_x"), not options.get("adj_y"))
            for operand, is_turned in zip(ins, turned, strict=True):
                kept += [24, _dimensions(operand), tensor_bytes(operand)] if is_turned else []
            return kept, []
        case "MEAN" | "SUM":
            sums_ = [4 * _count(outs[0])] * is_integer
            return [], [*sums_, 4 * len(ins[0].shape), 4 * _count(ins[1])]
        case "REDUCE_MAX" | "REDUCE_MIN" | "REDUCE_ALL":
            return [], [4 * len(ins[0].shape), 4 * _count(ins[1])]
        case "SOFTMAX":
            return [_SOFTMAX_TABLE_BYTES] * (2 if ins[0].type == "int16" else 0), []
        case "ADD_N":
            return [48] * is_integer, [8 * len(ins)]
        case "CUMSUM" | "LOG_SOFTMAX":
            return [32] * is_integer, []
        case "MIRROR_PAD":
            return [], [4 * len(ins[0].shape)] * 2
        case "SVDF":
            batch = ins[0].shape[0]
            return [], [4 * batch * ins[1].shape[0], *[4 * _count(outs[0])] * is_integer]
        case "UNIDIRECTIONAL_SEQUENCE_LSTM":
            return [], [tensor_bytes(ins[19])] * 4
        case "TFLite_Detection_PostProcess":
            return [], _detection_scratch(node, ins)
        case "GATHER" | "GATHER_ND" | "EMBEDDING_LOOKUP" | "L2_POOL_2D":
            return [_dimensions(outs[0])], []
        case "DEPTH_TO_SPACE" | "SPACE_TO_DEPTH":
            return [_dimensions(outs[0])], []
    return _signal_requests(node, ins[0]) if node.op.startswith("Signal") else ([], [])


def _signal_requests(node: Node, data: Tensor) -> tuple[list[int], list[int]]:
    options = flexbuffers.Loads(node.custom_options) if node.custom_options else {}
    last = data.shape[-1] if data.shape else 1
    width, rows = tensor_bytes(data) // max(_count(data), 1), _count(data) // max(last, 1)

    def rings(samples: int, count: int = rows) -> list[int]:
        return [count * aligned(_RING_BYTES + 4 * samples), 16 * count]

    kept, scratch = [], []
    match node.op.removeprefix("Signal"):
        case "Rfft" | "Irfft":
            kept = [_TRANSFORM_BYTES + 5 * options["fft_length"] * width // 2]
            scratch = [options["fft_length"] * width] * (node.op == "SignalRfft")
        case "FilterBank":
            kept = [8 * (options["num_channels"] + 1)]
        case "FilterBankSpectralSubtraction":
            kept = [4 * options["num_channels"]]
        case "Framer":
            kept = rings(aligned(options["frame_size"], max(options["frame_step"], 1)))
        case "Delay":
            kept = rings(last + options["delay_length"])
        case "Stacker":
            frames = options["stacker_left_context"] + options["stacker_right_context"] + 1
            kept = rings(options["num_channels"] * frames, 1)
        case "OverlapAdd":
            kept = [tensor_bytes(data) // max(data.shape[-2], 1)]
    return [32, *kept], scratch


def _dimensions(tensor: Tensor) -> int:
    return 4 + 4 * len(tensor.shape)


def _unpacked(weights: Tensor) -> list[int]:
    return [_count(weights)] if weights.type == "int4" else []


def _detection_scratch(node: Node, ins: list[Tensor]) -> list[int]:
    options = flexbuffers.Loads(node.custom_options)
    boxes, most = ins[0].shape[1], int(options["max_detections"])
    wider = max(int(options["num_classes"]), most)
    per_box = [1, 16, 4 * ins[1].shape[2], 4, 4, 4, *[4 * most] * 3, 4 * wider]
    return [boxes * size for size in (*per_box, 4 * min(boxes, most))]

"""Which validated nodes LiteRT's own kernels may have. The others run by their definitions.

The definitions take more than those kernels do. Beyond its own range a kernel may refuse the node,
abort the process or give wrong values, so it gets only what it is known to compute.
"""

from __future__ import annotations

from collections.abc import Callable

from litelower_lowering.analysis.validation import paired
from litelower_lowering.ir.definition import FLOAT, INDEX, QUANTIZED
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.operands import QUANTIZATION_IGNORED
from litelower_lowering.ops.slicing import Slice
from litelower_models.format.storage import integer_range

CUSTOM_KERNELS = frozenset(
    {
        "AudioSpectrogram",
        "Mfcc",
        "NumericVerify",
        "TFLite_Detection_PostProcess",
        "aeq.hadamard_rotation",
    }
)
# Many kernels abort the process above rank 4. These are known to go further.
_HIGHEST_RANKS = {
    **dict.fromkeys(("ADD", "MUL", "SUB", "TRANSPOSE", "RESHAPE", "CONCATENATION", "CAST"), 6),
    **dict.fromkeys(("BATCH_MATMUL", "SLICE", "STRIDED_SLICE", "PAD"), 5),
}
_ORDINARY_RANK = 4

_TYPES = (*FLOAT, *QUANTIZED, *INDEX, "bool")
_COMPARISONS = "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL"
_SEGMENTS = " ".join(f"UNSORTED_SEGMENT_{kind}" for kind in ("MAX", "MIN", "PROD", "SUM"))
# Operators, and the types of their first input or output that the host may not have.
_UNTRUSTED_TYPES = {
    name: types
    for names, types in [
        # They index memory by run-time data without checking all of it, or abort on bad data.
        (f"BROADCAST_ARGS REVERSE_SEQUENCE SCATTER_ND SEGMENT_SUM {_SEGMENTS}", _TYPES),
        ("SPARSE_TO_DENSE", _TYPES),
        # They lose or spread NaN and infinity, unlike the reference, or misread large values.
        ("ADD_N CONV_3D DEPTHWISE_CONV_2D FLOOR_DIV LOCAL_RESPONSE_NORMALIZATION", FLOAT),
        ("MAXIMUM MINIMUM QUANTIZE RESIZE_BILINEAR TRANSPOSE_CONV UNIQUE", FLOAT),
        ("REDUCE_MAX REDUCE_MIN", (*FLOAT, "bool")),
        ("POW", INDEX),
        # They are further from the reference than a back end may be, or ignore some scales.
        (_COMPARISONS, QUANTIZED),
        ("REDUCE_PROD", (*QUANTIZED, "bool")),
        ("LOGISTIC TANH", ("int16",)),
        # They have no kernel.
        ("MATRIX_DIAG MATRIX_SET_DIAG PACK SPLIT SPLIT_V SUM TOPK_V2", ("bool",)),
        ("DEPTH_TO_SPACE SPACE_TO_DEPTH", ("bool", "int16")),
        ("ONE_HOT", ("int16",)),
        ("ARG_MAX ARG_MIN", ("int16", "int64")),
        ("RESIZE_NEAREST_NEIGHBOR UNPACK", ("int64",)),
    ]
    for name in names.split()
}
# They never look at a scale, or only to apply it.
_SCALE_BLIND = frozenset({"CAST", "RESHAPE", "TRANSPOSE", "GATHER"})
_FILTERED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
_LAYER_TYPES = {
    ("float32", "float32", "float32"),
    ("int8", "int8", "int8"),
    ("uint8", "uint8", "uint8"),
    ("int16", "int8", "int16"),
}


def is_trusted(step: Step) -> bool:
    """Whether the host would neither crash on the node nor get it wrong, nor split its state."""
    values = [*step.operands, *step.outputs]
    highest_rank = _HIGHEST_RANKS.get(step.name, _ORDINARY_RANK)
    untrusted = _UNTRUSTED_TYPES.get(step.name, ())
    return (
        not (step.state or step.bodies or (step.definition and step.definition.stateful))
        and (not step.node.is_custom or _is_stock_custom(step))
        and all(v.type in _TYPES and v.size and v.rank <= highest_rank for v in values)
        and not any(value.type in untrusted for value in (*step.operands[:1], *step.outputs[:1]))
        and _is_quantized_as_usual(step)
        and not _has_wide_parameters(step)
        and _FORMS.get(step.name, bool)(step)
    )


def _is_stock_custom(step: Step) -> bool:
    """A user's definition of the same name may mean something else."""
    is_ours = type(step.op).__module__.startswith("litelower_lowering.")
    return is_ours and step.name in CUSTOM_KERNELS


def _is_quantized_as_usual(step: Step) -> bool:
    """Kernels take 8-bit and 16-bit tensors to have one scale, and read any other as 0."""
    if step.name in _SCALE_BLIND:
        return not any(value.quant and value.quant.block for value in step.operands)
    has_channels = step.name in _FILTERED and step.input(1).type == "int8"
    for value in (*step.operands, *step.outputs):
        quant = value.quant
        if value.type in QUANTIZED and (
            quant is None
            or quant.block
            or (quant.axis is not None and not (has_channels and value is step.input(1)))
            or (value.type == "int16" and quant.zero_point)
        ):
            return False
    return all(finding.code != QUANTIZATION_IGNORED.name for finding in step.diagnostics)


def _has_wide_parameters(step: Step) -> bool:
    """Several kernels read axes, sizes and indices as int32 without looking at their type."""
    return step.name != "RESHAPE" and any(  # its target is always written as int32
        value is not None and value.type == "int64" and (operand.static or operand.types == INDEX)
        for operand, value in paired(step)
    )


def _is_usual_layer(step: Step) -> bool:
    """Dynamic-range layers are not: the host quantizes their input more coarsely."""
    is_transposed = step.name == "TRANSPOSE_CONV"
    data, bias = step.input(2 if is_transposed else 0), step.inputs[-1]
    if (data.type, step.input(1).type, step.output.type) not in _LAYER_TYPES:
        return False
    if step.name == "BATCH_MATMUL":
        return not (data.type == "int16" and step.input(1).per_tensor().zero_point)
    if data.type == "int16" and step.options.get("quantized_bias_type"):
        return False
    if bias is None:
        return is_transposed or step.name == "FULLY_CONNECTED"
    return bias.rank == 1 and (data.type != "int16" or bias.type == "int64")


def _is_safe_division(step: Step) -> bool:
    """Dividing the lowest integer by -1 kills the process."""
    divisor = step.input(1)
    return step.output.type == "float32" or (divisor.is_constant and -1 not in divisor.array)


def _is_simple_slice(step: Step) -> bool:
    """The kernel miscounts axes beside the other masks, and does not check a run-time place."""
    unusual = ("ellipsis_mask", "new_axis_mask", "offset")
    return (
        isinstance(step.op, Slice)
        and min(step.input(3).ints()) > 0
        and not any(step.options[field] for field in unusual)
    )


def _spans_its_type(step: Step) -> bool:
    """For results in [0, 1], which the kernel may store without looking at their quantization."""
    output = step.output
    if output.type == "float32" or step.input().type == "int16":
        return True
    quant, steps = output.per_tensor(), 256**output.dtype.itemsize
    return quant.scale * steps == 1 and quant.zero_point == integer_range(output.type)[0]


def _types(*values: Value) -> set[str]:
    return {value.type for value in values}


# What else must hold of a node.
_FORMS: dict[str, Callable[[Step], bool]] = {
    "aeq.hadamard_rotation": lambda step: step.input().rank in (2, 3),  # it misreads other shapes
    **dict.fromkeys((*_FILTERED, "BATCH_MATMUL"), _is_usual_layer),
    **dict.fromkeys(("DIV", "FLOOR_DIV", "FLOOR_MOD"), _is_safe_division),
    "ATAN2": lambda step: step.input().shape == step.input(1).shape,
    "EMBEDDING_LOOKUP": lambda step: step.input(1).quant is None,
    "FAKE_QUANT": lambda step: not step.options["narrow_range"],
    "FILL": lambda step: not step.input(1).rank,
    "LOGISTIC": _spans_its_type,
    "MUL": lambda step: step.output.type == step.input().type,
    "REDUCE_PROD": lambda step: step.input().quant is None,
    "SOFTMAX": lambda step: _spans_its_type(step) and step.options["beta"] >= 0,
    "STRIDED_SLICE": _is_simple_slice,
    "TFLite_Detection_PostProcess": lambda step: _types(*step.operands) in ({"float32"}, {"uint8"}),
    "TOPK_V2": lambda step: step.outputs[1].type != "int64",
}

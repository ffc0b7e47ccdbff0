"""Which validated nodes LiteRT's own kernels may have. The others run by their definitions."""

from __future__ import annotations

from litelower_lowering.definition import COMMON
from litelower_lowering.steps import Step
from litelower_lowering.validation import paired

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
    **dict.fromkeys(("BATCH_MATMUL", "CONV_3D", "SLICE", "STRIDED_SLICE", "PAD"), 5),
}
_ORDINARY_RANK = 4
# They index memory by run-time data without checking all of it.
_UNCHECKED = frozenset(
    {
        "SCATTER_ND",
        "SEGMENT_SUM",
        "SPARSE_TO_DENSE",
        "REVERSE_SEQUENCE",
        "UNSORTED_SEGMENT_MAX",
        "UNSORTED_SEGMENT_MIN",
        "UNSORTED_SEGMENT_PROD",
        "UNSORTED_SEGMENT_SUM",
    }
)
_LAYERS = frozenset({"BATCH_MATMUL", "CONV_2D", "FULLY_CONNECTED"})
_DIVISIONS = frozenset({"DIV", "FLOOR_DIV", "FLOOR_MOD"})
_TYPES = frozenset(COMMON)


def is_trusted(step: Step) -> bool:
    """Whether the host would neither crash on the node nor get it wrong, nor split its state."""
    values = [*step.operands, *step.outputs]
    highest_rank = _HIGHEST_RANKS.get(step.name, _ORDINARY_RANK)
    return (
        not (step.state or step.bodies or (step.definition and step.definition.stateful))
        and (not step.node.is_custom or _is_stock_custom(step))
        and step.name not in _UNCHECKED
        and all(v.type in _TYPES and v.size and v.rank <= highest_rank for v in values)
        and not any(value.quant and value.quant.block for value in values)
        and not _may_trap(step)
        and not _has_wide_parameters(step)
        and not _strays(step)
    )


def _is_stock_custom(step: Step) -> bool:
    """A user's definition of the same name may mean something else."""
    is_ours = type(step.op).__module__.startswith("litelower_lowering.")
    return is_ours and step.name in CUSTOM_KERNELS


def _strays(step: Step) -> bool:
    """Whether the optimised kernel is further from the reference than a back end may be."""
    if step.name == "BATCH_MATMUL" and any(
        v.quant and v.quant.axis is not None for v in step.operands
    ):
        return True  # it reads per-channel scales as 0
    if step.name in _LAYERS:  # dynamic-range ones quantize their input more coarsely
        return step.input().type == "float32" and step.input(1).type != "float32"
    if step.name in ("LOGISTIC", "TANH"):
        return step.output.type == "int16"
    return step.name == "REDUCE_PROD" and step.output.quant is not None


def _has_wide_parameters(step: Step) -> bool:
    """Several kernels read axes and sizes as int32 without looking at their type."""
    return step.name != "RESHAPE" and any(  # its target is always written as int32
        value is not None and value.type == "int64" and operand.static
        for operand, value in paired(step)
    )


def _may_trap(step: Step) -> bool:
    """Dividing the lowest integer by -1 kills the process."""
    if step.name not in _DIVISIONS or step.output.type == "float32":
        return False
    divisor = step.input(1)
    return not divisor.is_constant or bool((divisor.array == -1).any())

"""Where the default plan passes over a back end that could take a node, because that is faster."""

from __future__ import annotations

from collections.abc import Sequence

from litelower_lowering.backends.base import Refusal
from litelower_lowering.backends.host import is_trusted
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.contraction import Contraction, count_operations
from litelower_models.diagnostics import Code

FASTER_ELSEWHERE = Code(
    "faster-elsewhere",
    "note",
    "The back end could take this node, but the default plan gives it to another back end or to "
    "LiteRT's own kernel, which is faster here. An explicit list of back ends, `fallback=False`, "
    "`--strict` and baselines plan without this preference.",
)

# Where benchmarks/sweep.py finds NumPy behind LiteRT's kernel on large inputs as well as small.
_QUICKER_ON_THE_HOST = frozenset(
    {
        "BUCKETIZE",
        "CUMSUM",
        "FAKE_QUANT",
        "MATRIX_DIAG",
        "NON_MAX_SUPPRESSION_V4",
        "NON_MAX_SUPPRESSION_V5",
        "TFLite_Detection_PostProcess",
        "TOPK_V2",
    }
)
_FEWEST_NUMPY_ELEMENTS = 2**12  # below this, NumPy's cost for each call is the larger part
_MOST_BLOCKWISE_ROWS = 16

# Rough costs in seconds, which only have to tell a sliver from a real share of the work.
_BOUNDARY, _BYTE_COPIED = 1e-5, 1e-10
_SAVED_ON_AN_OPERATION, _SAVED_ON_AN_ELEMENT = 4e-12, 2e-10


def slower(backend: str, step: Step) -> Refusal | None:
    """Why a back end should leave a node to those after it."""
    op = step.op
    if backend == "jit" and isinstance(op, Contraction) and op.arithmetic == "blockwise":
        rows = step.output.size // step.output.shape[-1]
        if rows <= _MOST_BLOCKWISE_ROWS:
            reason = "reading the weights is the cost, and XNNPACK keeps them at 4 bits"
            return Refusal(FASTER_ELSEWHERE, reason)
    if backend == "numpy" and is_trusted(step):
        elements = sum(value.size for value in (*step.operands, *step.outputs))
        if step.name in _QUICKER_ON_THE_HOST or elements < _FEWEST_NUMPY_ELEMENTS:
            return Refusal(FASTER_ELSEWHERE, f"LiteRT's own kernel is faster for this {step.name}")
    return None


def sliver(steps: Sequence[Step], crossing: Sequence[Value]) -> Refusal | None:
    """Why jit should leave these nodes to the XNNPACK partitions on both sides of them."""
    saved = sum(
        count_operations(step) * _SAVED_ON_AN_OPERATION
        + sum(output.size for output in step.outputs) * _SAVED_ON_AN_ELEMENT
        for step in steps
    )
    if saved > _BOUNDARY + sum(value.nbytes for value in crossing) * _BYTE_COPIED:
        return None
    reason = "its neighbours run on XNNPACK, and a partition of its own costs more than it saves"
    return Refusal(FASTER_ELSEWHERE, reason)

"""Nodes that the GPU delegate claims, and then fails on or gets wrong."""

from __future__ import annotations

from collections.abc import Iterator

from litelower_lowering.analysis.export import Spec
from litelower_lowering.targets.base import Constraints
from litelower_lowering.targets.gpu.operators import BINARY

CONSTRAINTS = Constraints[Spec]()

_CRASHES = "the GPU delegate claims the node and then crashes"
_DATA = {"CUMSUM": [0], "DYNAMIC_UPDATE_SLICE": [0, 1], "PRELU": [0], "SPLIT": [1], "UNPACK": [0]}
_BROKEN_COMPOSITES = ("odml.group_norm", "odml.rms_norm", "odml.scaled_dot_product_attention")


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
    """The data that it works on is not a constant."""
    for value in map(node.input, _DATA[node.op]):
        if value.is_constant:
            yield f"{_CRASHES} on the constant {value}"


@CONSTRAINTS.rule("EMBEDDING_LOOKUP", effect="fails", fix="quantize the table by rows")
def _table_blocks(node: Spec) -> Iterator[str]:
    """The table is not quantized in blocks."""
    quant = node.input(1).quant
    if quant and quant.block:
        yield f"{_CRASHES} on a table that is quantized in blocks"


@CONSTRAINTS.rule("DEPTHWISE_CONV_2D", effect="fails", fix="make the filter a constant")
def _computed_filter(node: Spec) -> Iterator[str]:
    """With a computed filter, the depth multiplier is 1."""
    if not node.input(1).is_constant and node.option("depth_multiplier") != 1:
        yield f"{_CRASHES} on a computed filter with a depth multiplier"

"""What LiteRT does with a file before the GPU delegate sees it.

It allocates every tensor first, and gives up on the delegate if one cannot be sized by then.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.targets.base import Breach, Constraints
from litelower_lowering.targets.declared import DeclaredGraph, Site
from litelower_lowering.targets.gpu.operators import CUSTOM, REDUCTIONS, names
from litelower_lowering.targets.xnnpack.hazards import REFUSES, misreading

CONSTRAINTS = Constraints[Site]()
_WELL_FORMED = CONSTRAINTS.state(
    "well-formed",
    "The node passes litelower's validation.",
    effect="fails",
    fix="see what `litelower inspect` says of it",
)
_STATIC = CONSTRAINTS.state(
    "static-shapes",
    "LiteRT can size every tensor before the first call: no tensor holds strings, no loop changes "
    "a shape, and shapes come from constants, or from SHAPE through the few operators that LiteRT "
    "works out early.",
    effect="fails",
    fix="export the model with fixed shapes, or move this node into the app",
)

_BUILT_IN_CUSTOM = names(
    "AudioSpectrogram Mfcc NumericVerify TFLite_Detection_PostProcess aeq.hadamard_rotation"
)
_WITHOUT_FLOAT16 = names(
    "ABS BATCH_MATMUL CEIL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED LOG MEAN REDUCE_MAX "
    "REDUCE_MIN REDUCE_PROD RSQRT SQRT SQUARE"
)
# The inputs that a kernel must know to size its outputs.
_SIZING: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(
        names("CONV_3D_TRANSPOSE FILL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM SPLIT WHERE"), (0,)
    ),
    **dict.fromkeys(
        names(
            "ARG_MAX ARG_MIN BROADCAST_TO EXPAND_DIMS MIRROR_PAD ONE_HOT PAD PADV2 RESHAPE "
            "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RFFT2D SPARSE_TO_DENSE TILE TOPK_V2 "
            "TRANSPOSE"
        ),
        (1,),
    ),
    **dict.fromkeys(REDUCTIONS, (1,)),
    **dict.fromkeys(names("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND"), (2,)),
    **dict.fromkeys(names("BATCH_TO_SPACE_ND DILATE SLICE SPACE_TO_BATCH_ND SPLIT_V"), (1, 2)),
    **{f"UNSORTED_SEGMENT_{kind}": (1, 2) for kind in ("MAX", "MIN", "PROD", "SUM")},
    **dict.fromkeys(("MULTINOMIAL", "SEGMENT_SUM"), (0, 1)),
    "RANGE": (0, 1, 2),
    "STRIDED_SLICE": (1, 2, 3),
}
_EVALUATED_EARLY = frozenset(
    names("BROADCAST_ARGS CONCATENATION GATHER MUL RANGE REDUCE_PROD RESHAPE STRIDED_SLICE TILE")
)


@CONSTRAINTS.rule(effect="fails")
def _readable_file(site: Site) -> Iterator[str]:
    """Unused RESHAPE options have at most 8 dimensions, and scales lie along an axis that their
    tensor has."""
    if (reason := misreading(site)) and reason.startswith(REFUSES):
        yield reason


@CONSTRAINTS.rule(effect="fails", fix="pass the state in and out as ordinary tensors")
def _no_variable_tensors(site: Site) -> Iterator[str]:
    """No tensor is a variable, such as an LSTM's state. Only `Interpreter` loads such files."""
    for value in site.operands:
        if value.is_variable:
            yield f"CompiledModel loads no file with a variable tensor, such as {value}"


@CONSTRAINTS.rule(effect="fails", fix="register its kernel in the app, or use builtin operators")
def _registered_operator(site: Site) -> Iterator[str]:
    """A custom operator is one that LiteRT or the delegate has."""
    if site.is_custom and site.op not in (*_BUILT_IN_CUSTOM, *CUSTOM):
        yield f"LiteRT has no kernel for the custom operator {site.op}"


@CONSTRAINTS.rule(*_WITHOUT_FLOAT16, "QUANTIZE", effect="fails", fix="compute it in float32")
def _cpu_kernel(site: Site) -> Iterator[str]:
    """LiteRT's own kernel can prepare the node, which it does first: the input is not float16, and
    QUANTIZE has a scale for its output."""
    if site.op == "QUANTIZE" and site.outputs[0].quant is None:
        yield f"LiteRT's own kernel needs a scale for {site.outputs[0]}"
    if site.op != "QUANTIZE" and site.input().type == "float16":
        yield f"LiteRT's own kernel for {site.op}, which it prepares first, has no float16"


@CONSTRAINTS.rule("EMBEDDING_LOOKUP", effect="fails", fix="quantize the table by rows")
def _table_blocks(site: Site) -> Iterator[str]:
    """The table is not quantized in blocks."""
    quant = site.input(1).quant
    if quant and quant.block:
        yield "the GPU delegate crashes as it looks at a table that is quantized in blocks"


def prepare(graph: DeclaredGraph) -> set[int]:
    """Size the graph's values, and put what stops LiteRT into its `left_out`.

    Returns the tensors whose values LiteRT knows by then, though they are not stored.
    """
    early: set[int] = set()
    is_sized = True
    for position in range(len(graph.nodes)):
        step = graph.owner.steps.get((graph.index, position))
        with graph.reading(position):
            site = graph.site(position)
            _resolve(site)
            if breach := CONSTRAINTS.breach(site):
                graph.left_out[position] = breach
            elif is_sized and (reason := next(_unsized(site, early), None)):
                graph.left_out[position] = Breach(_STATIC, reason)
                is_sized = step is None or step.verdict != "dynamic"  # the rest only follows
            if site.op in ("SHAPE", "RANK") or (
                site.op in _EVALUATED_EARLY and all(_is_known(v, early) for v in site.operands)
            ):
                early.update(site.node.outputs)
        if step is not None and step.verdict == "invalid":
            reason = "it is ill-formed, so LiteRT may refuse the model, crash or run it anyway"
            graph.left_out[position] = Breach(_WELL_FORMED, reason)
    return early


def _resolve(site: Site) -> None:
    """Give the node's values the shapes that its kernel would."""
    step, graph = site.step, site.graph
    for value in site.operands if site.op == "RESHAPE" else ():  # a scalar's shape has no bytes
        is_given = graph.producers.of(value.index) or value.index in graph.subgraph.inputs
        if not value.size and not is_given:
            value.source = np.empty(value.shape, value.dtype)
    if step is None or step.verdict == "invalid" or site.op in CUSTOM:
        return
    for values, resolved in ((site.inputs, step.inputs), (site.outputs, step.outputs)):
        for stated, found in zip(values, resolved, strict=False):
            if stated is not None and found is not None:
                stated.shape, stated.dynamic = found.shape, found.dynamic


def _is_known(value: Value, early: set[int]) -> bool:
    return value.is_constant or value.index in early


def _is_open(value: Value) -> bool:
    return -1 in (value.tensor.shape_signature or ())


def _unsized(site: Site, early: set[int]) -> Iterator[str]:
    op, outputs = site.op, site.outputs
    if site.is_custom or not outputs:
        return
    late = "LiteRT sizes its output only at run time"
    if any(value.type == "string" for value in outputs):
        yield f"{late}, as it holds strings"
    if op == "SLICE" and outputs[0].tensor.shape and not _is_open(outputs[0]):
        return
    if op in ("SLICE", "TOPK_V2") and _is_open(site.input()):
        yield f"{late}, as {site.input()} has an open dimension"
    positions = (3,) if op == "STRIDED_SLICE" and site.option("offset") else _SIZING.get(op, ())
    for value in (site.inputs[i] for i in positions if i < len(site.inputs)):
        if value is not None and not _is_known(value, early):
            yield f"{late}, from the computed {value}"
    if op == "TRANSPOSE_CONV" and not site.input().is_constant:
        yield f"{late}, from the computed {site.input()}"
    is_scalar = not (outputs[0] if op == "READ_VARIABLE" else (site.operands or outputs)[0]).rank
    if op in ("HASHTABLE", "UNIQUE") or (is_scalar and op in ("PAD", "PADV2", "READ_VARIABLE")):
        yield late
    if op == "WHILE" and any(value.type == "resource" for value in outputs):
        yield f"{late}, as it passes a variable's handle on"
    if op in ("IF", "WHILE") and site.step is not None and _changes_shapes(site.step):
        yield f"{late}, as its subgraphs change a shape"


def _changes_shapes(call: Step) -> bool:
    """A loop may do so though its trip count, and so its last shapes, are known."""
    looped = call.options.get("body_subgraph_index")
    return call.verdict == "dynamic" or any(
        before.shape != after.shape and {before.shape, after.shape} != {(), (1,)}
        for body in call.bodies
        if body.index == looped
        for before, after in zip(body.inputs, body.outputs, strict=False)
    )

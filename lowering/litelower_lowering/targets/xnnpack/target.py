"""Predict what stock LiteRT's XNNPACK delegate does with a file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from litelower_lowering.litert.release import is_litert_since
from litelower_lowering.targets.base import Breach, Constraints, Target
from litelower_lowering.targets.declared import DeclaredGraph, DeclaredModel, Site
from litelower_lowering.targets.report import StockReport
from litelower_lowering.targets.xnnpack import rules
from litelower_lowering.targets.xnnpack.hazards import FAILS, REFUSES, hazard, misreading
from litelower_models.graph import Model

EXAMPLE = "xnnpack"

_ACCESSES = ("READ_VARIABLE", "ASSIGN_VARIABLE")
_ATTENTION = "odml.scaled_dot_product_attention"

# What the delegate asks of a file, beside the rules that our own back end shares with it.
_FILE = Constraints[Site]()
_WEIGHTS = _FILE.state(
    "weights",
    "It expands constant float16, int8 or sparse weights, and XNNPACK takes all their readers.",
    "DEQUANTIZE",
    "DENSIFY",
)
_VARIABLE = _FILE.state(
    "variable",
    "The handle comes from a VAR_HANDLE, and the variable keeps its type and shape.",
    "VAR_HANDLE",
    *_ACCESSES,
)
# What goes wrong in LiteRT, whichever of its kernels gets the node.
RUNTIME = Constraints[Site]()
ILL_FORMED = Breach(
    RUNTIME.state("well-formed", "The node passes litelower's validation.", effect="fails"),
    "it is ill-formed, so stock LiteRT may refuse the model, crash or run it anyway",
)
_CLAIMED = Constraints[Site]()
_UNWRITTEN = _CLAIMED.state(
    "weights-as-output",
    "Expanded weights are not an output of the model, which XNNPACK would never write.",
    "DEQUANTIZE",
    "DENSIFY",
    effect="wrong",
)


@_FILE.rule("FULLY_CONNECTED")
def _dense_weights(site: Site) -> Iterator[str]:
    """Sparse weights come through a DENSIFY node."""
    if site.input(1).tensor.sparsity and is_litert_since(2, 4):
        yield "XNNPACK takes sparse weights only through a DENSIFY node"


@_FILE.rule()
def _quantized_dimension(site: Site) -> Iterator[str]:
    """A computed tensor declares the quantized dimension 0."""
    for value in (*site.operands, *site.outputs):
        declared = value.tensor.quantization
        if value.quant and not value.is_constant and declared and declared.axis:
            yield f"XNNPACK needs the quantized dimension 0 on {value}, not {declared.axis}"


@_FILE.rule("CAST")
def _cast(site: Site) -> Iterator[str]:
    """Between float32 and float16, from LiteRT 2.5 on."""
    if not is_litert_since(2, 5):
        yield "XNNPACK has no CAST"
    yield from rules.typed(site, rules.FLOAT, site.input(), *site.outputs)


@_FILE.rule(*_ACCESSES)
def _variable_content(site: Site) -> Iterator[str]:
    """Float or 8-bit values. What is read is declared with a shape."""
    content = site.outputs[0] if site.op == "READ_VARIABLE" else site.input(1)
    if site.op == "READ_VARIABLE" and not content.rank:
        yield "XNNPACK reads no variable that is declared without a shape"
    yield from rules.typed(site, rules.DATA, content)


@RUNTIME.rule(effect="fails")
def _file_refused(site: Site) -> Iterator[str]:
    """Unused RESHAPE options have at most 8 dimensions, and scales lie along an axis that their
    tensor has."""
    if (reason := misreading(site)) and reason.startswith(REFUSES):
        yield reason


@RUNTIME.rule(effect="wrong")
def _misread(site: Site) -> Iterator[str]:
    """A RESHAPE's shape tensor is a list of int32. A quantized BATCH_MATMUL has no per-channel
    weights. A float LSTM has an activation."""
    if reason := misreading(site):
        yield reason


@RUNTIME.rule("RESHAPE", effect="wrong")
def _stale_shape(site: Site) -> Iterator[str]:
    """A target that other nodes depend on cannot change between calls."""
    step = site.step
    if step is not None and step.verdict == "dynamic" and site.graph.readers[step.output.index]:
        yield "its target is known only at run time, and later nodes may keep stale sizes or fail"


@_CLAIMED.rule("FULLY_CONNECTED", effect="wrong")
def _sparse_as_dense(site: Site) -> Iterator[str]:
    """Before LiteRT 2.4, which leaves the node out, the weights are not sparse."""
    if site.input(1).tensor.sparsity:
        yield "XNNPACK reads the sparse weights as dense ones"


def _hazard(site: Site) -> str | None:
    step = site.step
    if step is None or site.op not in rules.RULES:
        return None
    if step.verdict in ("ready", "folded"):  # placeholder sizes are real by the time it runs
        site = replace(site, inputs=step.inputs[: len(site.inputs)], outputs=step.outputs)
    return hazard(site, site.graph.producers)


@_CLAIMED.rule(effect="fails")
def _claimed_then_fails(site: Site) -> Iterator[str]:
    """A claimed node has ranks up to 6, no subnormal scale and a requantization scale below 256.
    One that only moves data keeps its quantization."""
    if (reason := _hazard(site)) and reason.startswith(FAILS):
        yield reason


@_CLAIMED.rule(effect="wrong")
def _claimed_then_wrong(site: Site) -> Iterator[str]:
    """No TRANSPOSE feeds both operands of a BATCH_MATMUL or has an int64 permutation. No empty
    batch is pooled. No constant 0 or 1 adds axes. int8 weights have the zero point 0."""
    if reason := _hazard(site):
        yield reason


class Xnnpack(Target[StockReport]):
    name = family = "xnnpack"
    title = "Stock LiteRT's XNNPACK delegate"
    about = (
        "LiteRT applies XNNPACK by default on every CPU. A node that it leaves out runs on slower "
        "kernels, and splits the model into more partitions. These are the rules of the installed "
        "ai-edge-litert with default flags on x86-64. Older runtimes take fewer nodes, and some "
        "device builds turn quantized kernels off."
    )
    left_out_title = "Left to LiteRT's own kernels"
    warnings_title = "Stock LiteRT fails or is wrong"
    constraints = (rules.CONSTRAINTS, _FILE, RUNTIME, _CLAIMED)

    def predict(self, model: Model) -> StockReport:
        declared = DeclaredModel(model)
        unplanned = {
            node.options.fields.get("decomposition_subgraph_index")
            for graph in model.subgraphs
            for node in graph.nodes
            if node.options
            and node.options.fields.get("name") == _ATTENTION
            and is_litert_since(2, 5)  # which skips the body of the attention that it takes
        }
        planned = (g for g in declared.graphs if g.index not in unplanned or not g.index)
        partitions = sum(map(_plan, planned))
        return StockReport(
            declared.node_count,
            partitions,
            declared.left_out(),
            declared.warnings(),
            loads=declared.loads,
        )

    def headline(self, report: StockReport) -> str:
        nodes = f"{report.nodes:,} node{'s' * (report.nodes != 1)}"
        partitions = f"{report.partitions:,} partition{'s' * (report.partitions != 1)}"
        taken = report.nodes - len(report.left_out)
        return f"{self.title} takes {taken:,} of {nodes}, in {partitions}."

    def cost(self, report: StockReport) -> tuple[float, ...]:
        """Keeping a node from XNNPACK is worth it where XNNPACK would get it wrong."""
        return not report.loads, len(report.warnings), len(report.left_out)


def find(name: str) -> Xnnpack | None:
    return Xnnpack() if name == EXAMPLE else None


def _plan(graph: DeclaredGraph) -> int:
    """Fill in the graph's findings, and count its partitions."""
    expanded: dict[int, int] = {}  # weights that XNNPACK expands itself, to their nodes
    for position, node in enumerate(graph.nodes):
        step = graph.owner.steps.get((graph.index, position))
        with graph.reading(position):
            site = graph.site(position)
            if breach := RUNTIME.breach(site):
                graph.warnings[position] = breach
            if _expands_weights(site):
                expanded[node.outputs[0]] = position
                site.outputs[0].source = site.input().source
                if node.outputs[0] in graph.subgraph.outputs:
                    reason = "XNNPACK takes it for weights, and never writes the output"
                    graph.warnings[position] = Breach(_UNWRITTEN, reason)
            elif breach := _declined(site):
                graph.left_out[position] = breach
                for producer in (expanded[i] for i in node.inputs if i in expanded):
                    reason = f"it makes weights for node {position}, which is left out"
                    graph.left_out[producer] = Breach(_WEIGHTS, reason)
            elif breach := _CLAIMED.breach(site):
                graph.warnings.setdefault(position, breach)
        if step is not None and step.verdict == "invalid":
            graph.warnings[position] = ILL_FORMED
    _settle_variables(graph)
    return len(graph.partitions([i not in graph.left_out for i in range(len(graph.nodes))]))


def _expands_weights(site: Site) -> bool:
    if site.op not in ("DEQUANTIZE", "DENSIFY") or not site.input().is_constant:
        return False
    stored = site.input()
    if site.op == "DENSIFY":
        return stored.type in ("float32", "float16", "int8")
    is_plain = stored.tensor.sparsity is None and site.outputs[0].type == "float32"
    return is_plain and stored.type in ("float16", "int8")


def _declined(site: Site) -> Breach | None:
    if site.op == "VAR_HANDLE" or _ATTENTION in (site.op, site.option("name")):
        return None
    breach = _FILE.breach(site)
    return breach if breach or site.op in ("CAST", *_ACCESSES) else rules.CONSTRAINTS.breach(site)


def _settle_variables(graph: DeclaredGraph) -> None:
    """XNNPACK takes a variable's accesses while they agree, and its handle along with them."""
    contents: defaultdict[int, list[Hashable]] = defaultdict(list)
    nodes = [(i, node) for i, node in enumerate(graph.nodes) if i not in graph.warnings]

    def refuse(position: int, reason: str) -> None:
        graph.left_out[position] = Breach(_VARIABLE, reason)

    for position, node in nodes:
        if node.op in _ACCESSES and position not in graph.left_out:
            content = graph.tensors[(node.outputs or node.inputs)[-1]]
            seen, maker = contents[node.inputs[0]], graph.producers.of(node.inputs[0])
            if maker is None or maker.op != "VAR_HANDLE":
                refuse(position, "XNNPACK needs the handle to come from a VAR_HANDLE")
            elif seen and seen[0] != (content.type, content.shape):
                refuse(position, "XNNPACK needs a variable to keep its type and shape")
            else:
                seen.append((content.type, content.shape))
    for position, node in nodes:
        if node.op == "VAR_HANDLE" and not contents[node.outputs[0]]:
            refuse(position, "XNNPACK takes no node that uses this variable")

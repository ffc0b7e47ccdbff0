"""Predict what stock LiteRT's XNNPACK delegate does with a file, without running it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module

from litelower.planning.partitioner import find_successors, schedule
from litelower.planning.plan import Plan
from litelower_lowering.analysis.export import Spec
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value, declare
from litelower_lowering.targets.xnnpack import rules
from litelower_lowering.targets.xnnpack.hazards import hazard, misreading
from litelower_lowering.targets.xnnpack.weights import Producers
from litelower_models.diagnostics import Fault, ModelError
from litelower_models.format.reader import ModelSource, read_model
from litelower_models.graph import ABSENT, Model, Node

_ILL_FORMED = "it is ill-formed, so stock LiteRT may refuse the model, crash or run it anyway"
_STALE_SHAPE = "its target is known only at run time, and later nodes may keep stale sizes or fail"
_CALLS = frozenset({"IF", "WHILE", "CALL_ONCE"})
_ACCESSES = frozenset({"READ_VARIABLE", "ASSIGN_VARIABLE"})
_ATTENTION = "odml.scaled_dot_product_attention"


@dataclass(frozen=True)
class StockFinding:
    subgraph: int
    node: int
    op: str
    name: str
    reason: str
    convert_cures: bool = False


@dataclass(frozen=True)
class StockReport:
    nodes: int
    partitions: int  # XNNPACK's, over all subgraphs
    left_out: tuple[StockFinding, ...]  # the nodes that LiteRT's own kernels run
    warnings: tuple[StockFinding, ...]  # the nodes that stock LiteRT fails on or gets wrong
    # After `litelower convert`; None where it cannot convert the model, or was not tried.
    converted_partitions: int | None = None
    converted_left_out: int | None = None


def predict_stock(model: ModelSource, *, try_convert: bool = True) -> StockReport:
    """Which nodes of the unmodified file XNNPACK leaves out and why, and what `convert` cures."""
    parsed = read_model(model, mapped=True)
    report = _predict(parsed)
    if not try_convert:
        return report
    from litelower_lowering.rewrite import rewrite_model

    try:
        converted = rewrite_model(parsed).model
    except ModelError:
        return report
    after = _predict(converted)

    def judged(
        findings: tuple[StockFinding, ...], remaining: tuple[StockFinding, ...]
    ) -> tuple[StockFinding, ...]:
        stay = {_identity(converted, finding) for finding in remaining}
        return tuple(replace(f, convert_cures=_identity(parsed, f) not in stay) for f in findings)

    return replace(
        report,
        left_out=judged(report.left_out, after.left_out),
        warnings=judged(report.warnings, after.warnings),
        converted_partitions=after.partitions,
        converted_left_out=len(after.left_out),
    )


def _identity(model: Model, finding: StockFinding) -> Hashable:
    """Conversion renumbers nodes, but tensors keep their indices."""
    node = model.subgraphs[finding.subgraph].nodes[finding.node]
    return finding.subgraph, node.outputs or (node.op, node.inputs)


@cache
def _is_since_2_5() -> bool:
    """That LiteRT's XNNPACK takes casts between floats, and skips the body of its attention."""
    return tuple(map(int, import_module("ai_edge_litert").__version__.split(".")[:2])) >= (2, 5)


def _predict(model: Model) -> StockReport:
    steps: dict[tuple[int, int], Step] = {}
    for graph in Plan(model, [], has_own_host=False).graphs:
        for step in graph.steps:
            if (place := (step.subgraph, step.index)) not in steps or step.verdict == "invalid":
                steps[place] = step
    unplanned = {
        node.options.fields.get("decomposition_subgraph_index")
        for graph in model.subgraphs
        for node in graph.nodes
        if node.options and node.options.fields.get("name") == _ATTENTION and _is_since_2_5()
    }
    planned = (
        index for index in range(len(model.subgraphs)) if index not in unplanned or not index
    )
    subgraphs = [_Subgraph(model, index, steps) for index in planned]
    return StockReport(
        nodes=sum(len(graph.nodes) for graph in model.subgraphs),
        partitions=sum(subgraph.count_partitions() for subgraph in subgraphs),
        left_out=tuple(f for each in subgraphs for f in each.findings(each.reasons)),
        warnings=tuple(f for each in subgraphs for f in each.findings(each.warnings)),
    )


class _Subgraph:
    """The delegate sees each node as declared: nothing is inferred, and little is folded."""

    def __init__(self, model: Model, index: int, steps: dict[tuple[int, int], Step]) -> None:
        self._index, self._graph = index, model.subgraphs[index]
        self._producers = Producers(model, index)
        self._read = {tensor for node in self._graph.nodes for tensor in node.inputs}
        self._values: dict[int, Value] = {}
        self._expanded: dict[int, int] = {}  # weights that XNNPACK expands itself, to their nodes
        self.reasons: dict[int, str] = {}
        self.warnings: dict[int, str] = {}
        for position in range(len(self._graph.nodes)):
            step = steps.get((index, position))
            try:
                if step is not None and step.verdict == "invalid":
                    self.warnings[position] = _ILL_FORMED
                self._visit(position, step)
            except (Fault, LookupError, AssertionError, ValueError, TypeError, ZeroDivisionError):
                # The rules are for well-formed nodes, and these declarations were not validated.
                self.reasons[position] = "XNNPACK cannot read its operands as they are declared"
        self._settle_variables()

    def findings(self, reasons: dict[int, str]) -> list[StockFinding]:
        tensors, found = self._graph.tensors, []
        for position, reason in sorted(reasons.items()):
            node = self._graph.nodes[position]
            names = (tensors[i].name for i in node.outputs if 0 <= i < len(tensors))
            found.append(StockFinding(self._index, position, node.op, next(names, ""), reason))
        return found

    def count_partitions(self) -> int:
        nodes = self._graph.nodes
        is_taken = [position not in self.reasons for position in range(len(nodes))]
        order = [("effects",) if self._has_effects(node) else () for node in nodes]
        successors = find_successors(
            ((*node.inputs, *key), (*node.outputs, *key))
            for node, key in zip(nodes, order, strict=True)
        )
        return sum(is_taken[group[0]] for group in schedule(is_taken, successors, None))

    def _has_effects(self, node: Node) -> bool:
        tensors = self._graph.tensors
        used = (tensors[i] for i in (*node.inputs, *node.outputs) if 0 <= i < len(tensors))
        return node.op in _CALLS or any(tensor.type == "resource" for tensor in used)

    def _value(self, index: int) -> Value:
        if index not in self._values:
            self._values[index] = declare(self._index, index, self._graph.tensors)
        return self._values[index]

    def _visit(self, position: int, step: Step | None) -> None:
        node = self._graph.nodes[position]
        spec = Spec(
            node.op,
            tuple(None if index == ABSENT else self._value(index) for index in node.inputs),
            tuple(map(self._value, node.outputs)),
            node.options,
            node.is_custom,
            node.custom_options,
            version=node.version,
        )
        if misread := misreading(spec):
            self.warnings.setdefault(position, misread)
        if step is not None and step.name == "RESHAPE" and _changes_under_readers(step, self._read):
            self.warnings.setdefault(position, _STALE_SHAPE)
        if self._expands_weights(spec):
            self._expanded[node.outputs[0]] = position
            spec.outputs[0].source = spec.input().source
            if node.outputs[0] in self._graph.outputs:
                self.warnings[position] = (
                    "XNNPACK takes it for weights, and never writes the output"
                )
        elif reason := self._declined(spec):
            self.reasons[position] = reason
            for producer in (self._expanded[i] for i in node.inputs if i in self._expanded):
                self.reasons[producer] = f"it makes weights for node {position}, which is left out"
        elif step and node.op in rules.RULES and (danger := self._hazard(spec, step)):
            self.warnings.setdefault(position, danger)

    def _hazard(self, spec: Spec, step: Step) -> str | None:
        if step.verdict in ("ready", "folded"):  # placeholder sizes are real by the time it runs
            spec = replace(spec, inputs=step.inputs[: len(spec.inputs)], outputs=step.outputs)
        return hazard(spec, self._producers)

    def _expands_weights(self, spec: Spec) -> bool:
        if spec.op not in ("DEQUANTIZE", "DENSIFY") or not spec.input().is_constant:
            return False
        stored = spec.input()
        if spec.op == "DENSIFY":
            return stored.type in ("float32", "float16", "int8")
        is_plain = stored.tensor.sparsity is None and spec.outputs[0].type == "float32"
        return is_plain and stored.type in ("float16", "int8")

    def _declined(self, spec: Spec) -> str | None:
        if spec.op == "VAR_HANDLE" or _ATTENTION in (spec.op, spec.option("name")):
            return None
        if spec.op == "FULLY_CONNECTED" and spec.input(1).tensor.sparsity:
            return "XNNPACK takes sparse weights only through a DENSIFY node"
        for value in (*spec.operands, *spec.outputs):
            declared = value.tensor.quantization
            if value.quant and not value.is_constant and declared and declared.axis:
                return f"XNNPACK needs the quantized dimension 0 on {value}, not {declared.axis}"
        if spec.op == "CAST" and _is_since_2_5():
            return next(rules.typed(spec, rules.FLOAT, spec.input(), *spec.outputs), None)
        if spec.op not in _ACCESSES:
            return rules.declined(spec)
        content = spec.outputs[0] if spec.op == "READ_VARIABLE" else spec.input(1)
        if spec.op == "READ_VARIABLE" and not content.rank:
            return "XNNPACK reads no variable that is declared without a shape"
        return next(rules.typed(spec, rules.DATA, content), None)

    def _settle_variables(self) -> None:
        """XNNPACK takes a variable's accesses while they agree, and its handle along with them."""
        contents: defaultdict[int, list[Hashable]] = defaultdict(list)
        nodes = [(i, node) for i, node in enumerate(self._graph.nodes) if i not in self.warnings]
        for position, node in nodes:
            if node.op in _ACCESSES and position not in self.reasons:
                content = self._graph.tensors[(node.outputs or node.inputs)[-1]]
                seen, maker = contents[node.inputs[0]], self._producers.of(node.inputs[0])
                if maker is None or maker.op != "VAR_HANDLE":
                    self.reasons[position] = "XNNPACK needs the handle to come from a VAR_HANDLE"
                elif seen and seen[0] != (content.type, content.shape):
                    self.reasons[position] = "XNNPACK needs a variable to keep its type and shape"
                else:
                    seen.append((content.type, content.shape))
        for position, node in nodes:
            if node.op == "VAR_HANDLE" and not contents[node.outputs[0]]:
                self.reasons[position] = "XNNPACK takes no node that uses this variable"


def _changes_under_readers(reshape: Step, read: set[int]) -> bool:
    """Whether the target can change between calls without the input being resized."""
    return reshape.verdict == "dynamic" and reshape.output.index in read

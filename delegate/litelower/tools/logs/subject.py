"""The model that a log is about, and what the targets predict for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from litelower.planning.report import inspect
from litelower.stock import StockFinding, StockReport, predict_stock
from litelower_lowering.targets.declared import DeclaredModel
from litelower_models.diagnostics import Diagnostic, ModelError
from litelower_models.graph import Model, Node

Place = tuple[int, int]  # a subgraph, and a node of it


class OtherModel(Exception):
    """The message cannot be about this model. The text says what the model has instead."""


@dataclass(frozen=True)
class Reading:
    """What one message means."""

    cause: str
    fix: str
    places: Sequence[Place] = ()


def place_of(finding: StockFinding) -> Place:
    return finding.subgraph, finding.node


def is_flex(node: Node) -> bool:
    return node.is_custom and node.op.startswith("Flex")


class Subject:
    """Each prediction is made once, and only if a message asks for it."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.sizes = [len(graph.nodes) for graph in model.subgraphs]
        self.by_op: defaultdict[str, list[Place]] = defaultdict(list)
        for number, graph in enumerate(model.subgraphs):
            for position, node in enumerate(graph.nodes):
                self.by_op[node.op].append((number, position))
                if node.is_custom:
                    self.by_op["CUSTOM"].append((number, position))
        # The nodes that a second delegate may count: what the first left, and that one's own.
        self.later_totals: set[int] = set()
        self._reports: dict[str, StockReport] = {}
        self._findings: dict[str, dict[Place, StockFinding]] = {}

    def node(self, place: Place) -> Node:
        return self.model.subgraphs[place[0]].nodes[place[1]]

    def all_of(self, op: str, test: Callable[[Node], bool] = lambda _: True) -> list[Place]:
        if not self.by_op.get(op):
            raise OtherModel(f"the model has no {op} node")
        return [place for place in self.by_op[op] if test(self.node(place))]

    def where(self, test: Callable[[Node], object]) -> list[Place]:
        places = ((number, i) for number, size in enumerate(self.sizes) for i in range(size))
        return [place for place in places if test(self.node(place))]

    def numbered(self, position: int, op: str | None) -> list[Place]:
        """Runtimes number the nodes of each subgraph from 0, and seldom say which they mean."""
        places = [(number, position) for number, size in enumerate(self.sizes) if position < size]
        if not places:
            raise OtherModel(f"the model has no node {position}: it has {self.counts()}")
        found = [
            place
            for place in places
            if op in (None, self.node(place).op) or (op == "CUSTOM" and self.node(place).is_custom)
        ]
        if not found:
            raise OtherModel(f"the model's node {position} is {self.node(places[0]).op}, not {op}")
        return found

    def counts(self) -> str:
        more = f" in the first of {len(self.sizes)} subgraphs" if len(self.sizes) > 1 else ""
        return f"{self.sizes[0]} node{'s' * (self.sizes[0] != 1)}{more}"

    def report(self, target: str) -> StockReport:
        if target not in self._reports:
            self._reports[target] = predict_stock(self.model, target=target)
        return self._reports[target]

    def findings(self, target: str, places: Iterable[Place]) -> list[StockFinding]:
        if target not in self._findings:
            report = self.report(target)
            self._findings[target] = {place_of(f): f for f in (*report.warnings, *report.left_out)}
        return [found for place in places if (found := self._findings[target].get(place))]

    @cached_property
    def diagnostics(self) -> dict[Place, Diagnostic]:
        """Each node's gravest error or warning from our own validation."""
        try:
            found = inspect(self.model, ["numpy"]).diagnostics
        except ModelError as error:
            found = error.diagnostics
        ranked = [
            each for level in ("warning", "error") for each in found if each.severity == level
        ]
        return {(each.subgraph or 0, each.node): each for each in ranked if each.node is not None}

    @cached_property
    def _declared(self) -> DeclaredModel:
        return DeclaredModel(self.model)

    def partitions(self, subgraph: int, is_taken: Callable[[Place], bool]) -> list[list[Place]]:
        """The nodes that each of a delegate's own nodes stands for."""
        taken = [is_taken((subgraph, position)) for position in range(self.sizes[subgraph])]
        groups = self._declared.graphs[subgraph].partitions(taken)
        return [[(subgraph, position) for position in group] for group in groups]


def reasons(findings: Sequence[StockFinding], most: int = 3) -> str:
    texts = list(dict.fromkeys(finding.reason for finding in findings))
    more = f"; and {len(texts) - most} more" if len(texts) > most else ""
    return "; ".join(texts[:most]) + more


def cure(findings: Sequence[StockFinding], target: str, otherwise: str) -> str:
    """`convert`, as far as its rewrite was seen to cure these nodes, and else their own fix."""
    sized = " --input-shape ..." * any(finding.needs_input_shape for finding in findings)
    command = f"run `litelower convert MODEL -o OUT --target {target}{sized}`"
    left = [finding for finding in findings if not finding.convert_cures]
    if findings and not left:
        return f"{command}, which cures it"
    fix = next((finding.fix for finding in left if finding.fix), otherwise)
    cured = len(findings) - len(left)
    return (
        f"{command}, which cures {cured} of {len(findings)}; for the rest, {fix}" if cured else fix
    )

"""A model as other runtimes see it: each node as declared, with nothing inferred or folded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from litelower_lowering.analysis.entries import analyse
from litelower_lowering.analysis.export import Spec
from litelower_lowering.analysis.producers import Producers
from litelower_lowering.analysis.scheduling import find_successors, schedule
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value, declare
from litelower_lowering.targets.base import Breach, Constraint, Constraints
from litelower_lowering.targets.report import StockFinding
from litelower_models.diagnostics import Fault
from litelower_models.graph import ABSENT, Model, Node

UNREADABLE = Constraint("unreadable", "The node's operands can be read as they are declared.")

_CALLS = frozenset({"IF", "WHILE", "CALL_ONCE"})


@dataclass(frozen=True, eq=False)
class Site(Spec):
    """A node of the file. Its values have their declared shapes, and only stored ones are known."""

    graph: DeclaredGraph = field(kw_only=True)
    position: int = field(kw_only=True)

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.position]

    @property
    def step(self) -> Step | None:
        """What our own validation makes of it, with inferred shapes."""
        return self.graph.owner.steps.get((self.graph.index, self.position))


class DeclaredModel:
    """Holds the findings of one prediction."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.graphs = [DeclaredGraph(self, index) for index in range(len(model.subgraphs))]
        self.node_count = sum(len(graph.nodes) for graph in model.subgraphs)

    @cached_property
    def steps(self) -> dict[tuple[int, int], Step]:
        """By subgraph and node. Of a node that is analysed several times, a fault comes first."""
        indices = range(len(self.graphs))
        signed = (each.subgraph for each in self.model.signatures if each.subgraph in indices)
        analysis = analyse(self.model, {0, *signed})
        reached = [graph for entry in analysis.entries.values() for graph in entry.walk()]
        unreached = sorted(set(indices) - {graph.index for graph in reached})
        reached += [graph for index in unreached for graph in analysis.entry(index).walk()]
        steps: dict[tuple[int, int], Step] = {}
        for step in (step for graph in reached for step in graph.steps):
            if (place := (step.subgraph, step.index)) not in steps or step.verdict == "invalid":
                steps[place] = step
        return steps

    def left_out(self) -> tuple[StockFinding, ...]:
        return tuple(found for graph in self.graphs for found in graph.findings(graph.left_out))

    def warnings(self) -> tuple[StockFinding, ...]:
        return tuple(found for graph in self.graphs for found in graph.findings(graph.warnings))

    @property
    def loads(self) -> bool:
        found = (b for g in self.graphs for b in (*g.left_out.values(), *g.warnings.values()))
        return not any(breach.constraint.effect == "fails" for breach in found)


class DeclaredGraph:
    def __init__(self, owner: DeclaredModel, index: int) -> None:
        self.owner, self.index, self.subgraph = owner, index, owner.model.subgraphs[index]
        self.nodes, self.tensors = self.subgraph.nodes, self.subgraph.tensors
        self.producers = Producers(owner.model, index)
        self.left_out: dict[int, Breach] = {}  # by position
        self.warnings: dict[int, Breach] = {}
        self._values: dict[int, Value] = {}

    @cached_property
    def readers(self) -> dict[int, list[int]]:
        """For each tensor, the positions of the nodes that read it."""
        readers: defaultdict[int, list[int]] = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for tensor in node.inputs:
                readers[tensor].append(position)
        return readers

    def value(self, index: int) -> Value:
        if index not in self._values:
            self._values[index] = declare(self.index, index, self.tensors)
        return self._values[index]

    def site(self, position: int) -> Site:
        """Call it under `reading`."""
        node = self.nodes[position]
        return Site(
            node.op,
            tuple(None if index == ABSENT else self.value(index) for index in node.inputs),
            tuple(map(self.value, node.outputs)),
            node.options,
            node.is_custom,
            node.custom_options,
            version=node.version,
            graph=self,
            position=position,
        )

    @contextmanager
    def reading(self, position: int) -> Iterator[None]:
        """Constraints are written for well-formed nodes, and declarations are not validated."""
        try:
            yield
        except (Fault, LookupError, AssertionError, ValueError, TypeError, ZeroDivisionError):
            reason = "its operands cannot be read as they are declared"
            self.left_out[position] = Breach(UNREADABLE, reason)

    def check(
        self, constraints: Constraints[Site] | Constraints[Spec], found: dict[int, Breach]
    ) -> None:
        """Put each node's first breach into `found`, which is `left_out` or `warnings`."""
        for position in range(len(self.nodes)):
            if position not in self.left_out and position not in found:
                with self.reading(position):
                    if breach := constraints.breach(self.site(position)):
                        found[position] = breach

    def findings(self, breaches: dict[int, Breach]) -> Iterator[StockFinding]:
        for position, breach in sorted(breaches.items()):
            node, rule = self.nodes[position], breach.constraint
            names = (self.tensors[i].name for i in node.outputs if 0 <= i < len(self.tensors))
            yield StockFinding(
                self.index,
                position,
                node.op,
                next(names, ""),
                breach.reason,
                effect=rule.effect,
                constraint=rule.name,
                fix=rule.fix,
                behind=breach.behind,
            )

    def partitions(self, is_taken: Sequence[bool]) -> list[list[int]]:
        """The runs of taken nodes, as LiteRT groups them for a delegate."""
        groups = schedule(is_taken, self.successors, None)
        return [group for group in groups if is_taken[group[0]]]

    @cached_property
    def successors(self) -> list[list[int]]:
        """For each node, the later ones that must wait for it."""
        order = [("effects",) if self._has_effects(node) else () for node in self.nodes]
        return find_successors(
            (
                (*(i for i in node.inputs if i != ABSENT), *key),
                (*(i for i in node.outputs if i != ABSENT), *key),
            )
            for node, key in zip(self.nodes, order, strict=True)
        )

    def _has_effects(self, node: Node) -> bool:
        used = (
            self.tensors[i] for i in (*node.inputs, *node.outputs) if 0 <= i < len(self.tensors)
        )
        return node.op in _CALLS or any(tensor.type == "resource" for tensor in used)

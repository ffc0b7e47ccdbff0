"""Nodes and subgraphs as validation resolves them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol

from litelower_lowering.ir.values import Value
from litelower_lowering.ir.variables import Variables
from litelower_models.diagnostics import Diagnostic
from litelower_models.graph import Model, Node

if TYPE_CHECKING:
    from litelower_lowering.ir.definition import Op, Operator

# "ready" is valid and static, so that back ends can be asked. "foreign" is beyond the definitions.
Verdict = Literal["ready", "folded", "dynamic", "foreign", "invalid"]


class Analyser(Protocol):
    """What a definition may ask of the analysis that is resolving its node."""

    model: Model
    variables: Variables
    steps_made: int
    unrolling_budget: int

    def call(self, index: int, arguments: Sequence[Value]) -> Graph: ...

    def attempt(self) -> AbstractContextManager[None]: ...


class Consumer:
    """A node's inputs, of which the optional ones may be absent."""

    inputs: tuple[Value | None, ...]

    @property
    def operands(self) -> list[Value]:
        """The inputs that are present."""
        return [value for value in self.inputs if value is not None]

    def input(self, position: int = 0) -> Value:
        """An input that is known to be present."""
        value = self.inputs[position]
        assert value is not None
        return value


@dataclass(slots=True, eq=False)
class Step(Consumer):
    """One node in one analysis of a subgraph. It keeps the node's place in the user's file."""

    subgraph: int
    index: int
    node: Node
    analysis: Analyser
    inputs: tuple[Value | None, ...] = ()  # one for each operand of the definition
    outputs: tuple[Value, ...] = ()
    intermediates: tuple[Value, ...] = ()
    definition: Operator | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # for `Op.parse` alone
    op: Op | None = None
    verdict: Verdict = "ready"
    diagnostics: list[Diagnostic] = field(default_factory=list)
    bodies: tuple[Graph, ...] = ()  # the subgraphs that it calls
    state: tuple[Hashable, ...] = ()  # the variables and tables that it reads or writes

    @property
    def name(self) -> str:
        return self.node.op

    @property
    def label(self) -> str:
        """Nodes have no names, so each goes by its first output's."""
        return self.outputs[0].tensor.name if self.outputs else ""

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def locate(self, finding: Diagnostic) -> Diagnostic:
        return replace(
            finding, subgraph=self.subgraph, node=self.index, op=self.name, node_name=self.label
        )

    def report(self, finding: Diagnostic) -> None:
        self.diagnostics.append(self.locate(finding))


@dataclass(slots=True, eq=False)
class Graph:
    """A subgraph analysed for particular inputs."""

    index: int
    inputs: tuple[Value, ...] = ()
    outputs: tuple[Value, ...] = ()
    steps: list[Step] = field(default_factory=list)
    values: dict[int, Value] = field(default_factory=dict)  # by tensor index
    diagnostics: list[Diagnostic] = field(default_factory=list)  # those that belong to no node
    is_sound: bool = True  # neither it nor a graph that it calls has an error

    @property
    def state(self) -> tuple[Hashable, ...]:
        """All the state that running it touches."""
        return tuple(dict.fromkeys(key for step in self.steps for key in step.state))

    @property
    def variable_tensors(self) -> list[Value]:
        """Its own, which start afresh each time that a node calls it. Arguments are not."""
        return [v for v in self.values.values() if v.is_variable and v not in self.inputs]

    def walk(self) -> Iterator[Graph]:
        """This graph and every graph that it calls."""
        yield self
        for step in self.steps:
            for body in step.bodies:
                yield from body.walk()

    def all_steps(self) -> Iterator[Step]:
        return (step for graph in self.walk() for step in graph.steps)

    def errors(self) -> list[Diagnostic]:
        found = (
            finding
            for graph in self.walk()
            for findings in (graph.diagnostics, *(step.diagnostics for step in graph.steps))
            for finding in findings
        )
        return list(dict.fromkeys(finding for finding in found if finding.severity == "error"))

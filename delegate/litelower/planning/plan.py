"""Plan a whole model: analyse its subgraphs, place their nodes and partition them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from litelower.planning import policy
from litelower.planning.partitioner import Stage, partition
from litelower.planning.placement import Placement, Placer
from litelower.planning.registry import Backends
from litelower.planning.stretches import Stretch
from litelower_lowering.analysis.entries import Resizes, analyse
from litelower_lowering.analysis.memory import check_planned_memory
from litelower_lowering.backends.base import Refusal
from litelower_lowering.ir.steps import Graph, Step
from litelower_models.diagnostics import Code, Diagnostic, ModelError, brackets
from litelower_models.graph import Model, Signature

# By input name or position, or one shape for each input.
InputShapes = Mapping[str, Sequence[int]] | Mapping[int, Sequence[int]] | Sequence[Sequence[int]]

BAD_SIGNATURE = Code(
    "bad-signature",
    "error",
    "A signature names a subgraph that does not exist, or a tensor that is not among that "
    "subgraph's inputs or outputs. It fails when it is asked for, and the rest of the model runs.",
)
NOT_DELEGATED = Code(
    "not-delegated",
    "error",
    "Fallback is off, and no back end took this node. The node's notes say why each one refused.",
)


@dataclass(frozen=True, eq=False)
class GraphPlan:
    graph: Graph
    placements: list[Placement]
    stages: list[Stage]


class Plan:
    """Where every node of a model runs. Making one compiles nothing and reads no weights."""

    def __init__(
        self,
        model: Model,
        backends: Backends | None = None,
        resizes: Resizes | None = None,
        *,
        fallback: bool = True,
        preserve_all: bool = False,
        has_own_host: bool = True,
    ) -> None:
        """With `preserve_all`, every computed tensor of an entry follows that entry's outputs.

        Without `has_own_host`, nodes beyond the definitions are left to a host that may have more
        kernels than ours, so none of them is an error.
        """
        self.model, self.backends, self.resizes = model, backends, resizes or {}
        self.fallback = fallback
        self.placer = Placer(backends, prefers_speed=backends is None and fallback)
        sound = (s for s in model.signatures if not check_signature_names(model, s))
        analysis = analyse(model, {0, *(signature.subgraph for signature in sound)}, self.resizes)
        self.entries = analysis.entries  # the subgraphs that a user can call, by index
        self._oversized = {i: check_planned_memory([entry]) for i, entry in self.entries.items()}
        self.diagnostics = [  # those that belong to no subgraph
            *(error for each in model.signatures for error in check_signature_names(model, each)),
            *(error for errors in self._oversized.values() for error in errors),
        ]
        for entry in self.entries.values() if preserve_all else ():
            computed = (value for step in entry.steps for value in step.outputs)
            entry.outputs += tuple(
                v for v in computed if not v.is_constant and v.type != "resource"
            )
        reached = [graph for entry in self.entries.values() for graph in entry.walk()]
        unreached = set(range(len(model.subgraphs))) - {graph.index for graph in reached}
        reached += [graph for i in sorted(unreached) for graph in analysis.entry(i).walk()]
        if has_own_host:
            self.placer.foreign.examine([step for graph in reached for step in graph.steps])
        self.graphs = {graph: self.plan_graph(graph) for graph in reached}
        self.initialisers = [g for g in analysis.initialisers if not self._errors_in(g.walk())]

    def plan_graph(self, graph: Graph) -> GraphPlan:
        too_costly = graph.too_costly if isinstance(graph, Stretch) else {}
        placements = self.placer.place_all(graph.steps, too_costly)
        stages = partition(placements, graph.outputs)
        if self.placer.prefers_speed and (moved := self._absorb_slivers(stages)):
            placements = [moved.get(placement, placement) for placement in placements]
            stages = partition(placements, graph.outputs)
        return GraphPlan(graph, placements, stages)

    def place_again(self, stage: Stage, refusals: Mapping[Step, Refusal]) -> None:
        """Take nodes from an engine that refused them only as it compiled. May raise ModelError."""
        refused = [placement for placement in stage.placements if placement.step in refusals]
        if not refused:  # it would be given the same partition for ever
            raise ValueError("a LateRefusal must name a step of the partition being compiled")
        for placement in refused:
            self.placer.note_late_refusal(placement, refusals[placement.step])
        for graph in self.graphs:
            if not refusals.keys().isdisjoint(graph.steps):
                self.graphs[graph] = self.plan_graph(graph)
        if errors := self._not_delegated(map(self.placer.place, refusals)):
            raise ModelError(errors)

    def _absorb_slivers(self, stages: Sequence[Stage]) -> dict[Placement, Placement]:
        """New places for the nodes of small partitions that lie between two of another engine."""
        moved: dict[Placement, Placement] = {}
        for before, stage, after in zip(stages, stages[1:], stages[2:], strict=False):
            owner, neighbour = stage.engine, before.engine
            if owner is None or neighbour is None or neighbour is not after.engine:
                continue
            if refusal := policy.sliver(stage.partition, owner, neighbour):
                passed_over = {owner.name: refusal}
                places = {p: self.placer.place(p.step, passed_over) for p in stage.placements}
                if all(place.engine is neighbour for place in places.values()):
                    moved |= places
        return moved

    @property
    def is_stateful(self) -> bool:
        """Whether one call can affect the next. Of a node beyond the definitions, nobody knows."""
        return any(
            step.state
            or step.verdict == "foreign"
            or (step.definition and step.definition.stateful)
            for graph in self.graphs
            for step in graph.steps
        )

    def errors(self, entry: int | None = None) -> list[Diagnostic]:
        """Why the model is ill-formed, or else which nodes need a fallback that is turned off.

        With `entry`, only what a call of that subgraph reaches.
        """
        if entry is None:
            return self._errors_in(self.graphs, self.diagnostics)
        return self._errors_in(self.entries[entry].walk(), self._oversized[entry])

    def raise_for_errors(self, entry: int | None = None) -> None:
        if errors := self.errors(entry):
            raise ModelError(errors)

    def raise_if_nothing_runs(self) -> None:
        if all(map(self.errors, self.entries)):
            self.raise_for_errors()

    def _errors_in(
        self, graphs: Iterable[Graph], known: Sequence[Diagnostic] = ()
    ) -> list[Diagnostic]:
        plans = [self.graphs[graph] for graph in graphs]
        errors = [*known, *(error for plan in plans for error in plan.graph.errors())]
        errors = errors or self._not_delegated(p for plan in plans for p in plan.placements)
        return list(dict.fromkeys(errors))

    def _not_delegated(self, placements: Iterable[Placement]) -> list[Diagnostic]:
        refused = () if self.fallback else ("unsupported", "dynamic")
        return [_why_not_delegated(each) for each in placements if each.status in refused]


def input_names(model: Model, subgraph: int = 0) -> dict[str, int]:
    """Tensor indices of a subgraph's inputs, by tensor name and by signature name."""
    graph = model.subgraphs[subgraph]
    names = {graph.tensors[i].name: i for i in graph.inputs if 0 <= i < len(graph.tensors)}
    for signature in model.signatures:
        if signature.subgraph == subgraph:
            names |= {name: i for name, i in signature.inputs.items() if i in graph.inputs}
    return names


def resolve_shapes(model: Model, shapes: InputShapes | None, subgraph: int = 0) -> Resizes:
    """Key a user's input shapes by tensor index. Raises ValueError for an unknown input."""
    known: dict[str | int, int] = dict(enumerate(model.subgraphs[subgraph].inputs))
    known.update(input_names(model, subgraph).items())
    resolved = {}
    for key, shape in shapes.items() if isinstance(shapes, Mapping) else enumerate(shapes or ()):
        if key not in known:
            raise ValueError(f"the model has no input {key!r}; it has {list(known)}")
        resolved[known[key]] = sizes = tuple(map(operator.index, shape))
        if any(size < 0 for size in sizes):
            raise ValueError(f"the shape {brackets(sizes)} for input {key!r} has a negative size")
    return {subgraph: resolved}


def check_signature_names(model: Model, signature: Signature) -> list[Diagnostic]:
    names = f'the signature "{signature.key}" names'
    if signature.subgraph >= len(model.subgraphs):
        return [BAD_SIGNATURE(f"{names} subgraph {signature.subgraph} of {len(model.subgraphs)}")]
    graph = model.subgraphs[signature.subgraph]
    strays = set(signature.inputs.values()) - set(graph.inputs)
    strays |= set(signature.outputs.values()) - set(graph.outputs)
    return [
        BAD_SIGNATURE(f"{names} tensor {tensor}, which its subgraph does not expose", tensor=tensor)
        for tensor in sorted(strays)
    ]


def _why_not_delegated(placement: Placement) -> Diagnostic:
    reasons = [f"{name}: {refusal.reason}" for name, refusal in placement.refusals.items()]
    reasons += [finding.message for finding in placement.step.diagnostics]
    message = f"it is {placement.status}: {'; '.join(reasons) or 'no back end was chosen'}"
    return placement.step.locate(NOT_DELEGATED(message, fix="allow fallback, or add a back end"))

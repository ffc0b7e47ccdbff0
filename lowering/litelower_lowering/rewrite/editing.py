"""Replace the nodes of one subgraph, and keep a list of what was done."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from litelower_lowering.analysis.export import Spec, add_tensor
from litelower_lowering.analysis.producers import Producers
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.values import Value
from litelower_lowering.targets.versions import needed_version
from litelower_models.diagnostics import brackets
from litelower_models.format import storage
from litelower_models.graph import ABSENT, Model, Node, Shape, Subgraph, Tensor

Place = tuple[int, int]  # a subgraph and a node in it
ChangeKind = Literal["shape", "rebatch", "fold", "repair", "rewrite", "remove", "metadata"]


@dataclass(frozen=True)
class Change:
    kind: ChangeKind
    message: str
    subgraph: int = 0
    node: int | None = None  # None for a change to a tensor
    op: str | None = None


def change_at(step: Step, kind: ChangeKind, message: str) -> Change:
    return Change(kind, message, step.subgraph, step.index, step.name)


def copy_model(model: Model) -> Model:
    """A copy whose tensors and nodes can be edited. Weights are shared."""
    subgraphs = [
        replace(g, tensors=[replace(t) for t in g.tensors], nodes=[replace(n) for n in g.nodes])
        for g in model.subgraphs
    ]
    return replace(model, subgraphs=subgraphs, metadata=dict(model.metadata), source=None)


def add_named(subgraph: Subgraph, value: Value, stem: str) -> int:
    index = add_tensor(subgraph, value)
    subgraph.tensors[index].name = f"{stem}/{index}"
    return index


class Editor:
    """Writes into `model`, a copy of the one that `graph` was analysed from."""

    def __init__(self, model: Model, graph: Graph, changes: list[Change]) -> None:
        self.graph, self.subgraph, self._changes = graph, model.subgraphs[graph.index], changes
        self.producers = Producers(model, graph.index)
        self.writers = {value: step for step in graph.steps for value in step.outputs}
        self.origins: dict[Node, Place] = {}  # of the nodes that it wrote
        self._replacements: dict[Step, list[Node]] = {}
        self._added: dict[Value, int] = {}
        self._folded: dict[int, Value] = {}

    def has_replaced(self, step: Step) -> bool:
        return step in self._replacements

    def is_stored(self, value: Value) -> bool:
        """Whether the value will be a constant in the file."""
        is_given = value in self.writers or value in self.graph.inputs
        return value.index in self._folded or (value.is_constant and not is_given)

    def replace(
        self,
        step: Step,
        specs: Sequence[Spec],
        kind: ChangeKind,
        message: str,
        *,
        keeps_version: bool = True,
    ) -> None:
        """Without `keeps_version`, a node of the step's own operator may get a lower one."""
        self._replacements[step] = [self._node(spec, step, keeps_version) for spec in specs]
        self._changes.append(change_at(step, kind, message))

    def fold(self, step: Step) -> None:
        self._folded.update((value.index, value) for value in step.outputs)
        self.replace(step, [], "fold", "computed once, and stored if it is needed")

    def declare_shapes(self, shapes: Iterable[tuple[Value, Shape, Shape | None]]) -> None:
        """Give each value's tensor a shape and a signature."""
        corrected = 0
        for value, shape, signature in shapes:
            tensor = self.subgraph.tensors[value.index]
            old, new = tensor.shape_signature or tensor.shape, signature or shape
            if value in self.graph.inputs and old != new:
                message = f'input "{tensor.name}" {brackets(old)} became {brackets(new)}'
                self._changes.append(Change("shape", message, self.graph.index))
            else:
                corrected += old != new
            tensor.shape, tensor.shape_signature, tensor.has_rank = shape, signature, True
        if corrected:
            message = f"declared the inferred shapes of {corrected} tensors"
            self._changes.append(Change("shape", message, self.graph.index))

    def finish(self) -> None:
        """Write the nodes, less those that the edits left without a reader, and their weights."""
        subgraph, steps = self.subgraph, self.graph.steps
        was_read = {*subgraph.outputs, *(i for node in subgraph.nodes for i in node.inputs)}
        is_read, kept = set(subgraph.outputs), list[Node]()
        for step in reversed(steps):
            nodes = self._replacements.get(step, [subgraph.nodes[step.index]])
            written = {value.index for value in step.outputs}
            is_pure = step.definition is not None and not step.state and not step.bodies
            if is_pure and written & was_read:
                needed = []
                for node in reversed(nodes):  # a later step may read what lies between them
                    if is_read.intersection(node.outputs):
                        needed.append(node)
                        is_read.update(node.inputs)
                if nodes and not needed:
                    self._changes.append(change_at(step, "remove", "no longer needed"))
                nodes = needed[::-1]
            kept += reversed(nodes)
            self.origins.update(dict.fromkeys(nodes, (step.subgraph, step.index)))
            is_read.update(index for node in nodes for index in node.inputs)
        subgraph.nodes = kept[::-1]
        for index in is_read & self._folded.keys():
            value = self._folded[index]
            subgraph.tensors[index].data = storage.encode(value.array, value.type)
        for index in was_read - is_read - {ABSENT}:
            if (tensor := subgraph.tensors[index]).data is not None:
                subgraph.tensors[index] = Tensor(tensor.name, tensor.type, (0,), has_rank=True)

    def _node(self, spec: Spec, origin: Step, keeps_version: bool) -> Node:
        def index(value: Value | None) -> int:
            if value is None or value.index != ABSENT:
                return ABSENT if value is None else value.index
            if value not in self._added:
                self._added[value] = add_named(self.subgraph, value, origin.label)
            return self._added[value]

        inputs, outputs = tuple(map(index, spec.inputs)), tuple(map(index, spec.outputs))
        node = Node(spec.op, inputs, outputs, spec.options, debug_index=origin.node.debug_index)
        if spec.op == origin.name:
            node.version = origin.node.version if keeps_version else 1
            node.intermediates = origin.node.intermediates
            if len(inputs) == len(origin.node.inputs):
                node.mutating_inputs = origin.node.mutating_inputs
        node.version = max(node.version, needed_version(node, self.subgraph.tensors))
        return node

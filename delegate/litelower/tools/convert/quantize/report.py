"""What was done to keep a quantized model accurate, and what that costs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from litelower.stock import predict_stock
from litelower.tools.convert.quantize.mechanics import Place
from litelower.tools.convert.quantize.precisions import STATIC, Layers
from litelower.tools.convert.quantize.widening import Attempt
from litelower.tools.damage.running import CONVERSIONS, WEIGHTED
from litelower_lowering.ir.steps import Step
from litelower_models.graph import ABSENT, Model, Node

_KINDS = {"weights": "float-activations", "dynamic": "int8-weights"}


@dataclass(frozen=True)
class Mend:
    """One change, under the node that made it necessary."""

    kind: str
    subgraph: int
    node: int | None  # in the source; None if a rewrite added it
    op: str
    name: str
    message: str
    layers: int = 0  # how many got more bits, without those that only move data
    added_bytes: int = 0
    added_outside_xnnpack: int = 0  # nodes that stock LiteRT no longer delegates


def mend_at(step: Step, source: Model, kind: str, message: str, *costs: int) -> Mend:
    nodes = source.subgraphs[step.subgraph].nodes
    index = next((i for i, node in enumerate(nodes) if step.output.index in node.outputs), None)
    return Mend(kind, step.subgraph, index, step.name, step.label, message, *costs)


class _Costs:
    """Of each node of the float model in one attempt. A conversion counts for its first reader."""

    def __init__(self, layers: Layers, model: Model) -> None:
        self.bytes, self.outside = Counter[Place](), Counter[Place]()
        left_out = {(f.subgraph, f.node) for f in predict_stock(model, try_convert=False).left_out}
        for number, graph in enumerate(model.subgraphs):
            readers: dict[int, Place | None] = {}
            for index, node in reversed(list(enumerate(graph.nodes))):
                at_edge = {*node.inputs, *node.outputs} & {*graph.inputs, *graph.outputs}
                if node.op in CONVERSIONS and at_edge:
                    continue  # the interface takes its place
                if owner := self._owner(layers, number, node, readers):
                    stored = (graph.tensors[i].data for i in node.inputs if i != ABSENT)
                    self.bytes[owner] += sum(data.size for data in stored if data is not None)
                    self.outside[owner] += (number, index) in left_out
                readers |= dict.fromkeys(node.inputs, owner)

    @staticmethod
    def _owner(
        layers: Layers, number: int, node: Node, readers: dict[int, Place | None]
    ) -> Place | None:
        if node.op in CONVERSIONS:
            return readers.get(node.outputs[0]) or layers.writer((number, node.inputs[0]))
        return layers.writer((number, node.outputs[0])) if node.outputs else None


def describe(
    layers: Layers, first: Attempt, last: Attempt, kept: Collection[Place], source: Model
) -> Iterator[Mend]:
    """Each widening from `first` to `last`, and each layer that was never quantized."""
    is_unmended = [p for p in layers.computing(layers.steps) if p not in kept]
    lacking = [p for p in is_unmended if first.precisions[p] not in STATIC]
    lacking = lacking if layers.mode in STATIC else []
    if not (last.widenings or kept or lacking):
        return
    before, after = _Costs(layers, first.model), _Costs(layers, last.model)
    counted: set[Place] = set()
    widened = {place for widening in last.widenings for place in widening.changes}
    for widening in last.widenings:
        places = widening.changes.keys() - counted
        # The conversions around them are theirs too.
        paying = places | (layers.neighbours(places) - widened - counted)
        counted |= paying
        kinds = {_kind(layers, place, last) for place in widening.changes}
        yield mend_at(
            layers.steps[widening.subject],
            source,
            "float" if "float" in kinds else min(kinds),
            widening.reason,
            len(layers.computing(places)),
            sum(after.bytes[place] - before.bytes[place] for place in paying),
            sum(after.outside[place] - before.outside[place] for place in paying),
        )
    for place in sorted(kept):
        step = layers.steps[place]
        stored = sum(v.nbytes for v in step.operands if v.is_constant and v.type == "float32")
        saved = {"float16": 1 / 2, "int4": 7 / 8}.get(layers.mode, 3 / 4) * (step.name in WEIGHTED)
        yield mend_at(step, source, "kept", "in float, as asked", 1, int(stored * saved))
    for place in lacking:
        has_weights = first.precisions[place] != "float"
        message = f"it has no usable {layers.mode} form, so it computes in float"
        message += " from int8 weights" * has_weights
        yield mend_at(layers.steps[place], source, "left", message, 1)


def _kind(layers: Layers, place: Place, attempt: Attempt) -> str:
    precision = attempt.precisions[place]
    if precision == "float" and layers.steps[place].name not in WEIGHTED:
        return _KINDS["weights"]
    if precision == "float" and not layers.steps[place].input(1).is_constant:
        return _KINDS["weights"]
    return _KINDS.get(precision, precision)

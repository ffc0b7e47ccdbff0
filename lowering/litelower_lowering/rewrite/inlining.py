"""Put a composite's decomposition in its place, for runtimes that have no composites."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from litelower_lowering.analysis.export import Spec, canonical, new_value, reshape
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.rewrite.editing import Change
from litelower_models.format.calls import reached_subgraphs
from litelower_models.graph import Model, Subgraph

_EXPANDERS = ("DEQUANTIZE", "DENSIFY")


def inlined(step: Step, restate: Callable[[Step], list[Spec] | None]) -> list[Spec] | None:
    """The nodes of a composite with fixed shapes, each as `restate` gives it, if that gives any.

    None if one of them is custom, dynamic or has state.
    """
    body = step.bodies[0]
    moved = dict(zip(body.inputs, step.operands, strict=True))
    computed = [s for s in body.steps if s.verdict != "folded" or not _is_stored(s)]
    written = {value for inner in computed for value in inner.outputs}
    for inside, outside in zip(body.outputs, step.outputs, strict=True):
        if inside in written:
            moved.setdefault(inside, outside)

    def move(value: Value) -> Value:
        if value not in moved:
            source = None if value in written else value.source
            moved[value] = new_value(value.shape, value.type, value.quant, source)
        return moved[value]

    specs = []
    for inner in computed:
        is_plain = inner.verdict in ("ready", "folded") and not inner.node.is_custom
        if not is_plain or inner.state or inner.intermediates:
            return None
        if not inner.bodies:
            parts: list[Spec] | None = restate(inner) or [canonical(inner)]
        else:
            parts = inlined(inner, restate) if inner.name == step.name else None
        if parts is None:
            return None
        for part in parts:
            inputs = tuple(value and move(value) for value in part.inputs)
            specs.append(replace(part, inputs=inputs, outputs=tuple(map(move, part.outputs))))
    ends = zip(map(move, body.outputs), step.outputs, strict=True)
    return specs + [reshape(result, output) for result, output in ends if result is not output]


def _is_stored(step: Step) -> bool:
    """Whether a folded node's results go into the file. Expanded weights would make it larger."""
    is_expanded = step.name in _EXPANDERS and not step.input().tensor.sparsity
    return not is_expanded and all(value.is_constant for value in step.outputs)


def empty_uncalled_subgraphs(model: Model, changes: list[Change]) -> None:
    """Once composites are gone: runtimes want kernels for their bodies, called or not.

    The other subgraphs keep their numbers. LiteRT finds those for validation by their names.
    """
    if not any(change.op == "STABLEHLO_COMPOSITE" for change in changes):
        return
    named = (i for i, graph in enumerate(model.subgraphs) if graph.name.startswith("VALIDATION:"))
    kept = reached_subgraphs(model, [0, *(each.subgraph for each in model.signatures), *named])
    for index, graph in enumerate(model.subgraphs):
        if index not in kept and graph.tensors:
            model.subgraphs[index] = Subgraph(name=graph.name)
            changes.append(Change("remove", "emptied this subgraph, which nothing calls", index))

"""A detector without its non-maximum suppression, where a near tie reorders every result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from litelower.tools.tolerances import Difference
from litelower_models.format.calls import called_subgraphs
from litelower_models.graph import ABSENT, Model, Node

_SUPPRESSIONS = ("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "TFLite_Detection_PostProcess")


def suppression_nodes(model: Model) -> list[int]:
    """The nodes of a valid model's main subgraph that suppress, or that depend on one that does."""
    found, ranked = [], set[int]()
    for index, node in enumerate(model.subgraphs[0].nodes):
        if not ranked.isdisjoint(node.inputs) or _suppresses(model, node):
            found.append(index)
            ranked.update(node.outputs)
    return found


def before_suppression(model: Model) -> Model:
    """`model` with the boxes and scores that suppression reads in place of what it gives.

    Its nodes keep their indices. A model that is no detector is returned as it is.
    """
    main = model.subgraphs[0]
    late = [main.nodes[index] for index in suppression_nodes(model)]
    early = {i for node in main.nodes for i in node.outputs} | set(main.inputs)
    early -= {ABSENT, *(i for node in late for i in node.outputs)}
    read = [i for node in late for i in node.inputs if main.tensors[i].type != "resource"]
    outputs = tuple(dict.fromkeys(i for i in (*read, *main.outputs) if i in early))
    if not late or not outputs:
        return model
    signatures = [replace(s, outputs={}) if s.subgraph == 0 else s for s in model.signatures]
    subgraphs = [replace(main, outputs=outputs), *model.subgraphs[1:]]
    return replace(model, subgraphs=subgraphs, signatures=signatures, source=None)


def suppression_note(early: Sequence[Difference]) -> str:
    worst = max((each.error for each in early), default=0.0)
    return (
        f"Before suppression, the boxes and scores are {worst:.2g} apart, and those were judged: a "
        "near tie reorders the detections."
    )


def _suppresses(model: Model, node: Node) -> bool:
    pending, seen = [node], set[int]()
    while pending:
        if (node := pending.pop()).op in _SUPPRESSIONS:
            return True
        for called in called_subgraphs(node.options).values():
            for index in set(called if isinstance(called, tuple) else [called]) - seen:
                seen.add(index)
                pending += model.subgraphs[index].nodes if index < len(model.subgraphs) else []
    return False

"""Rewrite a model into one with the same outputs that stock LiteRT loads and XNNPACK takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from litelower_lowering.analysis.entries import Resizes
from litelower_lowering.ir.steps import Graph
from litelower_lowering.ops.control_flow import While
from litelower_lowering.rewrite.declarations import repair_declarations
from litelower_lowering.rewrite.editing import Change, Editor, copy_model
from litelower_lowering.rewrite.metadata import refresh_metadata
from litelower_lowering.rewrite.rebatching import rebatch
from litelower_lowering.rewrite.recipes import Rule, rules_for
from litelower_lowering.rewrite.repairs import repair_reshape, repair_tensors
from litelower_lowering.rewrite.sizing import InputSizes, ShapeInvariants
from litelower_lowering.targets.catalogue import find_target
from litelower_models.diagnostics import ModelError
from litelower_models.graph import Model

__all__ = ["Change", "Rewritten", "rewrite_model"]


@dataclass(frozen=True)
class Rewritten:
    source: Model  # with its declared shapes repaired, so that it runs
    model: Model
    changes: tuple[Change, ...]  # under the node indices of the source
    # Input shapes at which `model` is well-formed. There are several if dimensions stay open.
    sample_shapes: tuple[Resizes, ...]
    unbatched: Callable[[Resizes], Resizes]  # from one of those to the shapes for the source


def rewrite_model(
    model: Model, resizes: Resizes | None = None, batch: int | None = None, target: str = "xnnpack"
) -> Rewritten:
    """Leaves `model` as it is, and runs nothing. Tensors keep their indices and names.

    Raises ModelError if the model is ill-formed, with the new shapes if any are given. A declared
    shape that is its only fault is repaired.
    """
    rules = rules_for(find_target(target))
    sizing = InputSizes(model, resizes or {}, batch)
    try:
        return _rewrite_model(model, model, sizing, rules, [])
    except ModelError as refusal:
        changes: list[Change] = []
        declared = sizing.unbatched(sizing.candidates()[0])
        repaired = repair_declarations(model, declared, refusal, changes)
    return _rewrite_model(model, repaired, sizing, rules, changes)


def _rewrite_model(
    original: Model, source: Model, sizing: InputSizes, rules: Sequence[Rule], changes: list[Change]
) -> Rewritten:
    model = source if sizing.batch is None else rebatch(source, sizing, changes)
    sample_shapes, analyses = zip(*sizing.analyses(model), strict=True)
    result = copy_model(model)
    entries = analyses[-1].entries
    uses = Counter(graph.index for entry in entries.values() for graph in entry.walk())
    edited = set()
    for index, entry in entries.items():
        views = [analysis.entries[index] for analysis in analyses]
        is_open = sizing.is_open(index)
        for graph in [entry] if is_open else _with_plain_bodies(entry):
            if uses[graph.index] == 1:
                known = ShapeInvariants(views if graph is entry else [graph], sizing)
                _rewrite(Editor(result, graph, changes), known, rules)
                edited.add(graph.index)
    # The other subgraphs serve several shapes, so only what the file itself states is touched.
    others = {g.index: g for e in entries.values() for g in e.walk() if g.index not in edited}
    for graph in others.values():
        editor = Editor(result, graph, changes)
        for step in graph.steps:
            repair_reshape(editor, step, None)
        editor.finish()
    repair_tensors(result, changes)
    changes += refresh_metadata(original, result)
    return Rewritten(source, result, tuple(changes), sample_shapes, sizing.unbatched)


def _with_plain_bodies(graph: Graph) -> Iterator[Graph]:
    """All but those under an unrolled loop, which stand for single iterations."""
    yield graph
    for step in graph.steps:
        if not (isinstance(step.op, While) and step.op.chain is not None):
            for body in step.bodies:
                yield from _with_plain_bodies(body)


def _rewrite(editor: Editor, known: ShapeInvariants, rules: Sequence[Rule]) -> None:
    editor.declare_shapes(known.declarations())
    for step in editor.graph.steps:
        for rule in rules:
            if step.op is not None or rule is repair_reshape:
                rule(editor, step, known)
            if editor.has_replaced(step):
                break
    editor.finish()

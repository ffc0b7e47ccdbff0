"""Rewrite a model into one with the same outputs that stock LiteRT loads and a target takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from litelower_lowering.analysis.entries import Resizes
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ops.common.checks import INDEX_RANGE
from litelower_lowering.ops.control_flow import While
from litelower_lowering.rewrite.declarations import repair_declarations, wrap_indices
from litelower_lowering.rewrite.editing import Change, Editor, Place, copy_model
from litelower_lowering.rewrite.metadata import refresh_metadata
from litelower_lowering.rewrite.rebatching import rebatch
from litelower_lowering.rewrite.recipes import REPAIRS, Rule, finish_for, rules_for
from litelower_lowering.rewrite.repairs import repair_reshape, repair_tensors
from litelower_lowering.rewrite.sizing import InputSizes, ShapeInvariants
from litelower_lowering.targets.base import Target
from litelower_lowering.targets.catalogue import find_target
from litelower_lowering.targets.report import StockReport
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
    origins: Mapping[
        Place, Place
    ]  # for a node of `model`, the node of the source that it came from
    prediction: StockReport  # of what the target does with `model`


def rewrite_model(
    model: Model, resizes: Resizes | None = None, batch: int | None = None, target: str = "xnnpack"
) -> Rewritten:
    """Leaves `model` as it is, and runs nothing. Tensors keep their indices and names.

    Raises ModelError if the model is ill-formed, with the new shapes if any are given. A wrong
    declared shape and a constant negative index are repaired.
    """
    runtime, sizing = find_target(target), InputSizes(model, resizes or {}, batch)
    source, changes = model, list[Change]()
    declared = sizing.unbatched(sizing.candidates()[0])
    try:
        return _best_of(_Job(model, source, sizing, runtime, changes))
    except ModelError as error:
        refusal = error
    if any(finding.code == INDEX_RANGE.name for finding in refusal.diagnostics):
        source = wrap_indices(model, declared, sizing.is_open, changes)
        try:
            return _best_of(_Job(model, source, sizing, runtime, changes))
        except ModelError as error:
            refusal = error
    source = repair_declarations(source, declared, refusal, changes)
    return _best_of(_Job(model, source, sizing, runtime, changes))


def _best_of(job: _Job) -> Rewritten:
    """A rewrite is kept only where the plan is no worse for it."""

    def cost(attempt: Rewritten) -> tuple[float, ...]:
        return job.target.cost(attempt.prediction)

    best = job.attempt()
    if idle := _idle_rewrites(best):
        best = min(job.attempt(lambda step: (step.subgraph, step.index) in idle), best, key=cost)
    if not best.prediction.is_whole and cost(best) > job.target.cost(job.target.predict(job.model)):
        best = min(best, job.attempt(lambda step: True), key=cost)
    return best


def _idle_rewrites(result: Rewritten) -> set[Place]:
    """The nodes that were restated, only for the target to leave out all that replaces them."""
    left = {(found.subgraph, found.node) for found in result.prediction.left_out}
    restated = {(c.subgraph, c.node) for c in result.changes if c.kind == "rewrite"}
    taken = {origin for place, origin in result.origins.items() if place not in left}
    return {origin for origin in result.origins.values() if origin in restated} - taken


class _Job:
    """One analysis of a model, for several attempts at rewriting it."""

    def __init__(
        self,
        original: Model,
        source: Model,
        sizing: InputSizes,
        target: Target[Any],
        changes: Sequence[Change],
    ) -> None:
        self._original, self._source, self._sizing, self.target = original, source, sizing, target
        self._changes = list(changes)
        self.model = source if sizing.batch is None else rebatch(source, sizing, self._changes)
        self._sample_shapes, self._analyses = zip(*sizing.analyses(self.model), strict=True)

    def attempt(self, only_repairs: Callable[[Step], bool] = lambda step: False) -> Rewritten:
        result, changes, sizing = copy_model(self.model), list(self._changes), self._sizing
        entries, rules = self._analyses[-1].entries, rules_for(self.target)
        uses = Counter(graph.index for entry in entries.values() for graph in entry.walk())
        editors: dict[int, Editor] = {}
        for index, entry in entries.items():
            views = [analysis.entries[index] for analysis in self._analyses]
            for graph in [entry] if sizing.is_open(index) else _with_plain_bodies(entry):
                if uses[graph.index] == 1:
                    known = ShapeInvariants(views if graph is entry else [graph], sizing)
                    editor = editors[graph.index] = Editor(result, graph, changes)
                    editor.declare_shapes(known.declarations())
                    for step in graph.steps:
                        _apply(REPAIRS if only_repairs(step) else rules, editor, step, known)
                    editor.finish()
        # The other subgraphs serve several shapes, so only what the file itself states is touched.
        others = {g.index: g for e in entries.values() for g in e.walk() if g.index not in editors}
        for graph in others.values():
            editor = editors[graph.index] = Editor(result, graph, changes)
            for step in graph.steps:
                repair_reshape(editor, step, None)
            editor.finish()
        repair_tensors(result, changes)
        finish_for(self.target, result, changes)
        changes += refresh_metadata(self._original, result)
        made = {node: at for editor in editors.values() for node, at in editor.origins.items()}
        origins = {
            (index, position): made.get(node, (index, position))
            for index, subgraph in enumerate(result.subgraphs)
            for position, node in enumerate(subgraph.nodes)
            if node in made or index not in editors
        }
        return Rewritten(
            self._source,
            result,
            tuple(changes),
            self._sample_shapes,
            sizing.unbatched,
            origins,
            self.target.predict(result),
        )


def _with_plain_bodies(graph: Graph) -> Iterator[Graph]:
    """All but those under an unrolled loop, which stand for single iterations."""
    yield graph
    for step in graph.steps:
        if not (isinstance(step.op, While) and step.op.chain is not None):
            for body in step.bodies:
                yield from _with_plain_bodies(body)


def _apply(rules: Sequence[Rule], editor: Editor, step: Step, known: ShapeInvariants) -> None:
    for rule in rules:
        if step.op is not None or rule is repair_reshape:
            rule(editor, step, known)
        if editor.has_replaced(step):
            return

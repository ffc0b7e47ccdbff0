"""Decide what became of a model after one change.

The whole model is validated again. If it is still valid, only the changed node is run: it is cut
out as a model of its own, written, read back, and run on each back end that takes it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from litelower.planning.plan import Plan
from litelower.planning.registry import Backends, make_backends
from litelower.tools.regress.agreement import REFERENCE, ReferenceRun
from litelower.tools.regress.mutations import Mutation
from litelower_lowering.analysis.export import export_steps
from litelower_lowering.backends.base import Backend, Refusal
from litelower_lowering.ir.steps import Step
from litelower_models.diagnostics import Diagnostic, ModelError
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from litelower_models.graph import Model

Outcome = Literal[
    "ignored", "rejected", "different", "exception", "crash", "hang", "disagreement", "misplaced"
]
GOOD_OUTCOMES: tuple[Outcome, ...] = ("ignored", "rejected", "different")

_MOST_GROWTH_BYTES = 2**24  # a valid node that has grown by more than this is not run


class Judgement(NamedTuple):
    outcome: Outcome
    detail: str = ""


class _Original(NamedTuple):
    is_cut: bool  # False for a node that cannot run alone, such as one that uses a variable
    content: bytes | None
    reference: ReferenceRun | None  # None where it cannot run here at all


def plan_for_judging(model: Model) -> Plan:
    # Whether the host has a kernel does not depend on options, so it is not asked.
    return Plan(model, [REFERENCE], has_own_host=False)


class Judge:
    def __init__(self, model: Model, backends: Backends, seed: int) -> None:
        self._model, self._seed = model, seed
        self._plan, self._backends = plan_for_judging(model), list(make_backends(backends).values())
        self._original = lru_cache(1)(self._run_original)
        self._whole = lru_cache(1)(lambda: self._attempt(model))

    def judge(self, mutation: Mutation) -> Judgement:
        variant = mutation.apply(self._model)
        try:
            plan = plan_for_judging(variant)
            if errors := plan.errors():
                return self._rejection(plan, mutation, errors)
            return self._run(plan, mutation)
        except ModelError as error:  # a limit of the whole model, or a check at run time
            return Judgement("rejected", _summary(error.diagnostics[0]))

    def _rejection(self, plan: Plan, mutation: Mutation, errors: Sequence[Diagnostic]) -> Judgement:
        """Only a loop or shared state can carry a fault back to an earlier node."""
        entry = plan.entries.get(mutation.subgraph)
        is_early = entry is not None and all(
            error.subgraph == mutation.subgraph
            and error.node is not None
            and error.node < mutation.node
            and not entry.steps[error.node].state
            for error in errors
        )
        return Judgement("misplaced" if is_early else "rejected", _summary(errors[0]))

    def _run(self, plan: Plan, mutation: Mutation) -> Judgement:
        step, before = (
            _find(each, mutation.subgraph, mutation.node) for each in (plan, self._plan)
        )
        original = self._original(mutation.subgraph, mutation.node)
        if step is None or before is None or original.reference is None:
            return Judgement("different", "valid; it cannot be run here, nor can the original")
        takers = self._takers(step)
        if _bytes_touched(step) > 2 * _bytes_touched(before) + _MOST_GROWTH_BYTES:
            return Judgement("different", "valid; too large to be worth running")
        model = plan.model
        if original.is_cut:
            if (content := _cut_out(step)) == original.content and step.op == before.op is not None:
                return Judgement("ignored")
            model = read_model(content)
        reference = ReferenceRun.run(model, self._seed)
        is_alone = original.is_cut and not step.bodies
        for backend in takers if is_alone else self._backends:
            if backend.name != REFERENCE and (problem := _compare(reference, backend)):
                return Judgement("disagreement", f"{backend.name} against numpy: {problem}")
        return Judgement("ignored" if reference.has_outputs_of(original.reference) else "different")

    def _takers(self, step: Step) -> list[Backend]:
        backends = self._backends if step.verdict == "ready" else ()
        return [each for each in backends if not isinstance(each.lower(step), Refusal)]

    def _run_original(self, subgraph: int, node: int) -> _Original:
        step = _find(self._plan, subgraph, node)
        if step is not None and _stands_alone(step):
            content = _cut_out(step)
            if reference := self._attempt(read_model(content)):
                return _Original(True, content, reference)
        return _Original(False, None, self._whole())

    def _attempt(self, model: Model) -> ReferenceRun | None:
        try:
            return ReferenceRun.run(model, self._seed)
        except ModelError:
            return None


def _compare(reference: ReferenceRun, backend: Backend) -> str | None:
    try:
        return reference.disagreement(backend)
    except ModelError as error:
        return f"it is refused with {_summary(error.diagnostics[0])}"


def _find(plan: Plan, subgraph: int, node: int) -> Step | None:
    """A subgraph is analysed once for each caller. Prefer a call in which the node runs."""
    steps = (graph.steps[node] for graph in plan.graphs if graph.index == subgraph)
    return min(steps, key=lambda step: step.verdict == "folded", default=None)


def _stands_alone(step: Step) -> bool:
    values = (*step.operands, *step.outputs)
    return bool(step.outputs) and all(value.type not in ("resource", "variant") for value in values)


def _cut_out(step: Step) -> bytes:
    return write_model(export_steps([step], outputs=step.outputs))


def _bytes_touched(step: Step) -> int:
    return sum(value.nbytes for value in (*step.operands, *step.outputs))


def _summary(finding: Diagnostic) -> str:
    return " ".join(filter(None, [finding.code, finding.location and f"at {finding.location}"]))

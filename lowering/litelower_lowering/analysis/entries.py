"""Analyse the subgraphs that a user can call, and settle the state that they share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from litelower_lowering.analysis.cautions import check_tables, check_variables
from litelower_lowering.analysis.walk import Analysis
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.variables import Access, Variables
from litelower_models.graph import Model, Shape

Resizes = Mapping[int, Mapping[int, Shape]]  # input shapes by subgraph, then by tensor index

_MOST_GUESSES = 4


def analyse(
    model: Model,
    entries: Iterable[int],
    resizes: Resizes | None = None,
) -> Analysis:
    """Fill `Analysis.entries` and `Analysis.initialisers`. Nearly every model takes one round."""
    indices, variables = sorted(entries), Variables()

    def once() -> Analysis:
        analysis = Analysis(model, variables)
        analysis.entries = {i: analysis.entry(i, (resizes or {}).get(i)) for i in indices}
        return analysis

    for _ in range(_MOST_GUESSES):
        analysis = once()
        accesses = [
            (step.op, step)
            for graph in analysis.entries.values()
            for step in graph.all_steps()
            if isinstance(step.op, Access)
        ]
        if any(op.variable is None for op, _ in accesses):
            break  # a handle that is chosen at run time may name any variable
        if not variables.correct(
            (op.variable.key, step.input(1)) for op, step in accesses if op.variable and op.is_write
        ):
            _hoist_initialisers(analysis)
            check_variables(model, analysis.entries)
            check_tables(analysis.entries)
            return analysis
    variables.give_up()
    return once()


def _hoist_initialisers(analysis: Analysis) -> None:
    """Take each CALL_ONCE out of the calls if no one can tell that it ran before the first."""
    entries = analysis.entries.values()
    calls: dict[int, list[Step]] = {}
    for step in (step for graph in entries for step in graph.steps):
        if step.name == "CALL_ONCE" and step.op is not None:
            calls.setdefault(step.bodies[0].index, []).append(step)
    for steps in calls.values():
        graph, state = steps[0].bodies[0], set(steps[0].state)
        firsts = (next((s for s in e.steps if state.intersection(s.state)), None) for e in entries)
        if any(first and first not in steps for first in firsts):
            continue
        analysis.initialisers.append(graph)
        _mark_initialised(graph)
        for step in steps:
            step.verdict = "folded"


def _mark_initialised(initialiser: Graph) -> None:
    touched = set[object]()
    for step in initialiser.steps:
        op = step.op
        if (
            isinstance(op, Access)
            and op.is_write
            and op.variable
            and op.variable.key not in touched
        ):
            op.variable.is_initialised = True
        touched.update(step.state)

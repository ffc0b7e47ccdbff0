"""`compare`: two engines on one model, or two models, down to the first node that diverges."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from litelower.planning.plan import InputShapes, Plan, input_names, resolve_shapes
from litelower.runtime.random_inputs import random_inputs
from litelower.tools.compare.cuts import Cut, Cutter
from litelower.tools.compare.engines import (
    DESCRIPTIONS,
    EngineError,
    backends_of,
    run_engine,
)
from litelower.tools.compare.files import compare_files
from litelower.tools.compare.result import Comparison, Divergence
from litelower.tools.compare.search import Judge, first_lone_node, smallest_group
from litelower.tools.media.finding import find_files
from litelower.tools.media.samples import Calls, Preprocessing, Samples
from litelower.tools.tolerances import LARGEST_TOLERANCE, differences, is_quantized
from litelower_lowering.analysis.export import export_steps
from litelower_models.format.metadata import read_metadata
from litelower_models.format.reader import ModelSource, read_model

__all__ = ["Comparison", "Divergence", "compare"]

_RANDOM_CALLS = 2  # the second one sees the state that the first has left


def compare(
    model: ModelSource,
    other: ModelSource | None = None,
    *,
    engines: Sequence[str] | None = None,
    files: Iterable[str | os.PathLike[str]] = (),
    preprocessing: Preprocessing | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    input_shapes: InputShapes | None = None,
    num_threads: int = 1,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Comparison:
    """Run both sides on `files`, or on seeded random inputs, and find where they part.

    One model runs on "litelower" and on "litert" unless `engines` names two others. Two models both
    run on "litelower" unless it names one or two. `tolerance` bounds each output's relative RMS
    error in place of the rules for its type. Raises ModelError for an ill-formed model.
    """
    judge = Judge(_two_engines(engines, other is not None), num_threads, tolerance)
    plan = _plan(model, input_shapes)
    calls = _calls(plan, files, preprocessing or Preprocessing(), seed)
    plans = (plan, plan if other is None else _plan(other, input_shapes))
    try:
        if other is None:
            result = _compare_engines(plan, calls, judge, progress)
        else:
            result = compare_files(*plans, calls, judge)
    except EngineError as error:
        result = Comparison(judge.engines, False, (), notes=[f"A model cannot be run: {error}"])
    notes = [*result.notes, *filter(None, map(_coverage, plans, judge.engines))]
    if result.agree and result.outputs and all(found.is_flat for found in result.outputs):
        notes.append("Each output is one number throughout, which proves little; try a real input.")
    return replace(result, notes=list(dict.fromkeys(notes)))


def _two_engines(names: Sequence[str] | None, has_two_models: bool) -> tuple[str, str]:
    names = names or (["litelower"] if has_two_models else ["litelower", "litert"])
    for name in names:
        if name not in DESCRIPTIONS:
            raise ValueError(f"unknown engine {name!r}; choose from {', '.join(DESCRIPTIONS)}")
    if len(names) > 2 or (not has_two_models and len(set(names)) != 2):
        raise ValueError("name two different engines, such as jit,litert, or give two models")
    return names[0], names[-1]


def _plan(model: ModelSource, input_shapes: InputShapes | None) -> Plan:
    """Validated first: stock LiteRT may crash on an ill-formed model."""
    parsed = read_model(model)
    plan = Plan(parsed, ["numpy"], resolve_shapes(parsed, input_shapes))
    plan.raise_for_errors()
    return plan


def _calls(
    plan: Plan, paths: Iterable[str | os.PathLike[str]], preprocessing: Preprocessing, seed: int
) -> Calls:
    graph = plan.entries[0]
    if not (found := find_files(paths)).files:
        return [random_inputs(graph, seed + call) for call in range(_RANDOM_CALLS)]
    names = {index: name for name, index in input_names(plan.model).items()}
    inputs = {names.get(v.index, f"input{i}"): v for i, v in enumerate(graph.inputs)}
    samples = Samples(found, inputs, read_metadata(plan.model), preprocessing, graph)
    calls = []
    for group in samples.groups:
        try:
            calls += samples.read(group)
        except ValueError as error:
            raise ValueError(f"{' '.join(map(str, group))}: {error}") from None
    return calls


def _coverage(plan: Plan, engine: str) -> str | None:
    """Agreement says nothing about the nodes that a back end left to the host."""
    if (backends := backends_of(engine)) is None:
        return None
    graphs = Plan(plan.model, backends, plan.resizes).graphs.values()
    taken = [p.backend == engine for g in graphs for p in g.placements if p.status != "folded"]
    return None if all(taken) else f"{engine} takes {sum(taken)} of the {len(taken)} nodes."


def _compare_engines(
    plan: Plan, calls: Calls, judge: Judge, progress: Callable[[int, int], None]
) -> Comparison:
    graph, results, notes = plan.entries[0], {}, []
    for engine in judge.engines:
        try:
            results[engine] = run_engine(engine, plan.model, calls, judge.threads)
        except EngineError as error:
            notes.append(f"{engine} cannot run the model: {error}")
    if not results:
        return Comparison(judge.engines, False, (), notes=notes)
    first, second = judge.engines
    found = [] if notes else differences(results[first], results[second], graph.outputs)
    if not notes and all(map(judge.is_close, found, graph.outputs)):
        return Comparison(judge.engines, True, found)

    # Any engine that runs the model will do, as both get the same inputs for each cut.
    cutter = Cutter(graph, calls, next(iter(results)))
    is_rounded = is_quantized(cutter.steps) and judge.tolerance is None and not notes
    cut = first_lone_node(cutter, judge, progress) if is_rounded else None
    if cut is None and is_rounded:
        model = export_steps(cutter.steps, graph.inputs, graph.outputs)
        whole = Cut(cutter.steps, model, calls, graph.outputs)
        if judge.agree(whole, *results.values()):
            note = "Each node agrees by itself, and the network amplifies their rounding."
            agree = not any(each.beyond(LARGEST_TOLERANCE) for each in found)
            return Comparison(judge.engines, agree, found, notes=[note])
    cut = cut or smallest_group(cutter, judge)
    if cut is None:
        notes.append(
            "They agree once the nodes are written out afresh, so the cause is in how this file "
            "states them; `litelower convert` writes such a file."
        )
    place = _divergence(cut, judge) if cut else None
    return Comparison(judge.engines, False, found, place, notes)


def _divergence(cut: Cut, judge: Judge) -> Divergence:
    first, second = (judge.run(engine, cut) for engine in judge.engines)
    found = differences(first, second, cut.outputs) if first and second else []
    last, nodes = cut.steps[-1], tuple(step.index for step in cut.steps)
    blamed, referee = judge.blame(cut) or (None, None)
    return Divergence(last.index, last.name, last.label, nodes, found, blamed, referee, cut)

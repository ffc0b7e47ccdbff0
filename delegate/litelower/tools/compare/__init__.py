"""`compare`: two engines on one model, or two models, down to the first node that diverges."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from litelower.planning.plan import InputShapes, Plan, resolve_shapes
from litelower.planning.registry import name_of
from litelower.runtime.random_inputs import random_inputs
from litelower.tools.calibration import entry_calls
from litelower.tools.compare.cuts import Cut, Cutter
from litelower.tools.compare.detectors import (
    before_suppression,
    suppression_nodes,
    suppression_note,
)
from litelower.tools.compare.engines import (
    EngineChoice,
    EngineError,
    backends_of,
    check_installed,
    engine_names,
    run_engine,
)
from litelower.tools.compare.files import clipped_inputs, compare_files, shared_random_inputs
from litelower.tools.compare.quantized import quantized_side
from litelower.tools.compare.result import Comparison, Divergence
from litelower.tools.compare.search import EnginePair, first_lone_node, smallest_group
from litelower.tools.damage import LayerDamage
from litelower.tools.media.encoding import to_real, to_stored
from litelower.tools.media.finding import kind_of
from litelower.tools.media.samples import Calls, Preprocessing
from litelower.tools.signatures import as_main, read_calls
from litelower.tools.tolerances import LARGEST_TOLERANCE, Difference, differences, is_quantized
from litelower_lowering.analysis.export import export_steps
from litelower_models.format.reader import ModelSource, read_model

__all__ = ["Comparison", "Divergence", "LayerDamage", "compare"]

_RANDOM_CALLS = 2  # the second one sees the state that the first has left
_RANKING_CALLS = 8


def compare(
    model: ModelSource,
    other: ModelSource | None = None,
    *,
    engines: Sequence[EngineChoice] | None = None,
    files: Iterable[str | os.PathLike[str]] = (),
    preprocessing: Preprocessing | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    input_shapes: InputShapes | None = None,
    signature: str | None = None,
    num_threads: int = 1,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Comparison:
    """Run both sides on `files`, or on seeded random inputs, and find where they part.

    One model runs on "litelower" and on "litert" unless `engines` names two others. Two models both
    run on "litelower" unless it names one or two. `tolerance` bounds each output's relative RMS
    error in place of the rules for its type. A quantized model against a float one also gets its
    layers ranked by their damage. Raises ModelError for an ill-formed model.
    """
    pair = EnginePair(_two_engines(engines, other is not None), num_threads, tolerance)
    plan = _plan(model, input_shapes, signature)
    plans = (plan, plan if other is None else _plan(other, input_shapes, signature))
    calls = _read_calls(plan, list(files), preprocessing or Preprocessing())
    seeds = range(seed, seed + _RANDOM_CALLS)
    try:
        if other is None:
            calls = calls or [random_inputs(plan.entries[0], each) for each in seeds]
            result = _compare_engines(plan, calls, pair, progress)
        else:
            calls = [list(map(to_real, call, plan.entries[0].inputs)) for call in calls]
            is_real_data = bool(calls)
            if quantized_side(*plans) is not None:
                seeds = range(seed, seed + _RANKING_CALLS)
            calls = calls or [shared_random_inputs(*plans, each) for each in seeds]
            result = compare_files(*plans, calls, pair, is_real_data=is_real_data)
            result = replace(result, notes=[*result.notes, *clipped_inputs(*plans, calls)])
    except EngineError as error:
        result = Comparison(pair.names, False, (), notes=[f"A model cannot be run: {error}"])
    notes = [*result.notes, *filter(None, map(_coverage, plans, pair.engines))]
    if result.agree and result.outputs and all(found.is_flat for found in result.outputs):
        notes.append("Each output is one number throughout, which proves little; try a real input.")
    return replace(result, notes=list(dict.fromkeys(notes)))


def _two_engines(
    engines: Sequence[EngineChoice] | None, has_two_models: bool
) -> tuple[EngineChoice, EngineChoice]:
    engines = engines or (["litelower"] if has_two_models else ["litelower", "litert"])
    for name in engines:
        if isinstance(name, str) and name not in engine_names():
            raise ValueError(f"unknown engine {name!r}; choose from {', '.join(engine_names())}")
        check_installed(name_of(name))
    if len(engines) > 2 or (not has_two_models and len(set(map(name_of, engines))) != 2):
        raise ValueError("name two different engines, such as jit,litert, or give two models")
    return engines[0], engines[-1]


def _plan(model: ModelSource, input_shapes: InputShapes | None, signature: str | None) -> Plan:
    """Validated first: stock LiteRT may crash on an ill-formed model."""
    parsed = as_main(read_model(model), signature)
    plan = Plan(parsed, ["numpy"], resolve_shapes(parsed, input_shapes))
    plan.raise_for_errors()
    return plan


def _read_calls(
    plan: Plan, paths: Sequence[str | os.PathLike[str]], preprocessing: Preprocessing
) -> Calls:
    """One array file may also stack many samples of real numbers, as calibration data does."""
    try:
        return read_calls(plan, paths, preprocessing)
    except ValueError:
        if len(paths) == 1 and kind_of(Path(paths[0])) == "array":
            with suppress(ValueError):
                stacked = entry_calls(plan.model, plan.resizes, paths[0], preprocessing, [0])[0]
                calls = [list(map(to_stored, call, plan.entries[0].inputs)) for call in stacked]
                if [x.shape for x in calls[0]] == [v.shape for v in plan.entries[0].inputs]:
                    return calls
        raise


def _coverage(plan: Plan, engine: EngineChoice) -> str | None:
    """Agreement says nothing about the nodes that a back end left to the host."""
    if (backends := backends_of(engine)) is None:
        return None
    graphs = Plan(plan.model, backends, plan.resizes).graphs.values()
    name = name_of(engine)
    taken = [p.backend == name for g in graphs for p in g.placements if p.status != "folded"]
    return None if all(taken) else f"{name} takes {sum(taken)} of the {len(taken)} nodes."


def _compare_engines(
    plan: Plan, calls: Calls, pair: EnginePair, progress: Callable[[int, int], None]
) -> Comparison:
    graph, running, results, notes = plan.entries[0], [], [], []
    for engine in pair.engines:
        try:
            results.append(run_engine(engine, plan.model, calls, pair.threads))
            running.append(engine)
        except EngineError as error:
            notes.append(f"{name_of(engine)} cannot run the model: {error}")
    if not results:
        return Comparison(pair.names, False, (), notes=notes)
    found = [] if notes else differences(results[0], results[1], graph.outputs)
    if not notes and all(map(pair.is_close, found, graph.outputs)):
        return Comparison(pair.names, True, found)

    # Any engine that runs the model will do, as both get the same inputs for each cut.
    cutter = Cutter(graph, calls, running[0])
    if not notes and (early := _without_sound_suppression(plan, cutter, pair)):
        result = _compare_engines(early, calls, pair, progress)
        note = suppression_note(result.outputs)
        return replace(result, outputs=found, notes=[note, *result.notes], by_node=result.agree)
    is_rounded = is_quantized(cutter.steps) and pair.tolerance is None and not notes
    cut = first_lone_node(cutter, pair, progress) if is_rounded else None
    if cut is None and is_rounded:
        model = export_steps(cutter.steps, graph.inputs, graph.outputs)
        if pair.agree(Cut(cutter.steps, model, calls, graph.outputs), *results):
            agree = not any(each.beyond(LARGEST_TOLERANCE) for each in found)
            return Comparison(pair.names, agree, found, notes=[_amplified(found)], by_node=agree)
    cut = cut or smallest_group(cutter, pair)
    if cut is None:
        notes.append(
            "They agree once the nodes are written out afresh, so the cause is in how this file "
            "states them; `litelower convert` writes such a file."
        )
    place = _divergence(cut, pair) if cut else None
    return Comparison(pair.names, False, found, place, notes)


def _without_sound_suppression(plan: Plan, cutter: Cutter, pair: EnginePair) -> Plan | None:
    """Of a detector whose suppression gives both engines the same from the same inputs."""
    early, late = before_suppression(plan.model), set(suppression_nodes(plan.model))
    if early.subgraphs[0].outputs == plan.model.subgraphs[0].outputs:
        return None
    if pair.diverges(cutter.cut(step for step in cutter.steps if step.index in late)):
        return None
    return Plan(early, ["numpy"], plan.resizes)


def _worst(found: Sequence[Difference]) -> float:
    return max((each.error for each in found), default=math.inf)


def _amplified(found: Sequence[Difference]) -> str:
    return (
        "Each node agrees by itself, so neither engine is at fault. But this model amplifies their "
        f"rounding to {_worst(found):.0%} of an output on these inputs: expect its scores, and "
        "its answers in close cases, to change with the runtime and the device. Measure its "
        "accuracy on the engine that you ship, with real inputs. If it varies too much, keep its "
        "activations in float or int16."
    )


def _divergence(cut: Cut, pair: EnginePair) -> Divergence:
    first, second = (pair.run(engine, cut) for engine in pair.engines)
    found = differences(first, second, cut.outputs) if first and second else []
    last, nodes = cut.steps[-1], tuple(step.index for step in cut.steps)
    blamed, referee = pair.blame(cut) or (None, None)
    return Divergence(last.index, last.name, last.label, nodes, found, blamed, referee, cut)

"""How much memory an analysed model needs, and whether it may have that much."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from functools import cache

from litelower_lowering.analysis.folding import ORDINARY_GROWTH
from litelower_lowering.ir import limits
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import Diagnostic
from litelower_models.graph import Model


def check_planned_memory(
    entries: Iterable[Graph], available: int | None = None
) -> list[Diagnostic]:
    """An error for the first of `entries` that is over the limit, or over `available` bytes."""
    limit = min(limits.LARGEST_PLANNED_BYTES, available or limits.LARGEST_PLANNED_BYTES)
    stored = cache(Model.stored_bytes)
    for graph in entries:
        if not graph.is_sound:
            continue
        peak, step = _peak(graph)
        if (needed := peak + _resident(graph, stored)) > limit:
            bound = "the limit is" if limit != available else "this process can have"
            message = f"the model needs {needed} bytes of tensors at once, and {bound} {limit}"
            finding = limits.LIMIT_EXCEEDED(message, fix="use smaller inputs or a smaller batch")
            return [step.locate(finding) if step else finding]
    return []


def available_memory() -> int | None:
    """The machine's memory, or less where this process has a cap."""
    if sys.platform == "win32":
        return None
    import resource

    caps = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(cap for cap in caps if cap != resource.RLIM_INFINITY)])


def _size(value: Value) -> int:
    """Of a tensor that lives only during a call. A dynamic one is checked when it is sized."""
    return 0 if value.is_constant or value.is_variable or value.dynamic else value.nbytes


def peak_bytes(graph: Graph) -> int:
    return _peak(graph)[0]


def _peak(graph: Graph) -> tuple[int, Step | None]:
    """The most bytes that are alive at once, and the node that runs then."""
    last_use = {value: step for step in graph.steps for value in (*step.outputs, *step.operands)}
    kept = {*graph.inputs, *graph.outputs}
    alive = peak = sum(map(_size, graph.inputs))
    fullest = None
    for step in graph.steps:
        alive += sum(map(_size, step.outputs))
        needed = alive + max((_peak(body)[0] for body in step.bodies), default=0)
        if needed > peak:
            peak, fullest = needed, step
        touched = {*step.outputs, *step.operands} - kept
        alive -= sum(_size(value) for value in touched if last_use[value] is step)
    return peak, fullest


def _resident(graph: Graph, stored: Callable[[Model], int]) -> int:
    """The bytes of state, and of constants beyond what the file's own weights account for."""
    running = [step for step in graph.all_steps() if step.verdict != "folded"]
    used = {value for step in running for value in step.operands}.union(graph.outputs)
    # A constant that is passed to a subgraph has another value there, but the same source.
    constants = {id(value.source): value.nbytes for value in used if value.is_constant}
    weights = ORDINARY_GROWTH * stored(graph.steps[0].analysis.model) if graph.steps else 0
    excess = max(sum(constants.values()) - weights, 0)
    return excess + sum(value.nbytes for value in used if value.is_variable)

"""Group placed nodes into few, large partitions that can run one after another."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from litelower.placement import Placement
from litelower_lowering.backends.base import Backend, Partition
from litelower_lowering.values import Value


@dataclass(frozen=True, eq=False)
class Stage:
    """A partition with the engine that runs it."""

    engine: Backend | None
    placements: tuple[Placement, ...]
    partition: Partition[Any]


def partition(placements: Sequence[Placement], outputs: Sequence[Value]) -> list[Stage]:
    """Stages in execution order. Each takes every node that its engine can run by then."""
    running = [p for p in placements if p.status not in ("folded", "invalid")]
    successors = _successors(running)
    engines = dict.fromkeys(placement.engine for placement in running)
    schedules = (_schedule(running, successors, first) for first in engines)
    groups = min(schedules, key=len, default=[])

    stage_of = {v: i for i, group in enumerate(groups) for p in group for v in p.step.outputs}
    inputs = [
        dict.fromkeys(
            value
            for placement in group
            for value in placement.step.operands
            if stage_of.get(value) != index
            and not value.is_constant
            and (value in stage_of or not value.is_variable)
        )
        for index, group in enumerate(groups)
    ]
    shared = set(outputs).union(*inputs)
    return [
        Stage(
            group[0].engine,
            tuple(group),
            Partition(
                steps=tuple(placement.step for placement in group),
                recipes=tuple(placement.recipe for placement in group),
                inputs=tuple(read),
                outputs=tuple(v for p in group for v in p.step.outputs if v in shared),
            ),
        )
        for group, read in zip(groups, inputs, strict=True)
    ]


def _successors(placements: Sequence[Placement]) -> list[list[int]]:
    """For each node, the later ones that read its outputs or touch the same state."""
    successors: list[list[int]] = [[] for _ in placements]
    last: dict[Hashable, int] = {}
    for position, placement in enumerate(placements):
        step = placement.step
        for earlier in {last[key] for key in (*step.operands, *step.state) if key in last}:
            successors[earlier].append(position)
        last.update(dict.fromkeys((*step.outputs, *step.state), position))
    return successors


def _schedule(
    placements: Sequence[Placement], successors: list[list[int]], first: Backend | None
) -> list[list[Placement]]:
    waiting = [0] * len(placements)
    for later in successors:
        for position in later:
            waiting[position] += 1
    ready: defaultdict[Backend | None, list[int]] = defaultdict(list)
    for position, count in enumerate(waiting):
        if not count:
            ready[placements[position].engine].append(position)
    groups, engine = [], first
    while any(ready.values()):
        if not ready[engine]:
            engine = placements[min(queue[0] for queue in ready.values() if queue)].engine
        group = []
        while ready[engine]:
            position = heapq.heappop(ready[engine])
            group.append(placements[position])
            for successor in successors[position]:
                waiting[successor] -= 1
                if not waiting[successor]:
                    heapq.heappush(ready[placements[successor].engine], successor)
        groups.append(group)
    return groups

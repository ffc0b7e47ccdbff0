"""Group placed nodes into few, large partitions that can run one after another."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from litelower.planning.placement import Placement
from litelower_lowering.backends.base import Backend
from litelower_lowering.execution.programs import Partition
from litelower_lowering.ir.values import Value


@dataclass(frozen=True, eq=False)
class Stage:
    """A partition with the engine that runs it."""

    engine: Backend | None
    placements: tuple[Placement, ...]
    partition: Partition[Any]


def partition(placements: Sequence[Placement], outputs: Sequence[Value]) -> list[Stage]:
    """Stages in execution order. Each takes every node that its engine can run by then."""
    running = [p for p in placements if p.status not in ("folded", "invalid")]
    successors = find_successors(
        ((*p.step.operands, *p.step.state), (*p.step.outputs, *p.step.state)) for p in running
    )
    engines = [placement.engine for placement in running]
    schedules = (schedule(engines, successors, first) for first in dict.fromkeys(engines))
    groups = [[running[i] for i in group] for group in min(schedules, key=len, default=[])]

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


def find_successors(
    nodes: Iterable[tuple[Iterable[Hashable], Iterable[Hashable]]],
) -> list[list[int]]:
    """Given what each node reads and writes, the later nodes that must wait for it."""
    successors: list[list[int]] = []
    last: dict[Hashable, int] = {}
    for position, (read, written) in enumerate(nodes):
        for earlier in {last[key] for key in read if key in last}:
            successors[earlier].append(position)
        successors.append([])
        last.update(dict.fromkeys(written, position))
    return successors


def schedule(
    engines: Sequence[object], successors: list[list[int]], first: object
) -> list[list[int]]:
    """Group node positions by engine, starting with `first` if it has a node that can run."""
    waiting = [0] * len(engines)
    for later in successors:
        for position in later:
            waiting[position] += 1
    ready: defaultdict[object, list[int]] = defaultdict(list)
    for position, count in enumerate(waiting):
        if not count:
            ready[engines[position]].append(position)
    groups, engine = [], first
    while any(ready.values()):
        if not ready[engine]:
            engine = engines[min(queue[0] for queue in ready.values() if queue)]
        group = []
        while ready[engine]:
            group.append(position := heapq.heappop(ready[engine]))
            for successor in successors[position]:
                waiting[successor] -= 1
                if not waiting[successor]:
                    heapq.heappush(ready[engines[successor]], successor)
        groups.append(group)
    return groups

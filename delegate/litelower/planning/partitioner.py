"""Group placed nodes into few, large partitions that can run one after another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from litelower.planning.placement import Placement
from litelower_lowering.analysis.scheduling import find_successors, schedule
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

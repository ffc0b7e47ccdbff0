"""Where the default plan passes over a back end that could take a node, because that is faster."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from litelower_lowering.backends.base import Backend, Refusal
from litelower_lowering.backends.host import is_trusted
from litelower_lowering.execution.programs import Partition
from litelower_lowering.ir.steps import Step
from litelower_models.diagnostics import Code

FASTER_ELSEWHERE = Code(
    "faster-elsewhere",
    "note",
    "The back end could take this node, but the default plan gives it to another back end or to "
    "LiteRT's own kernel, which is faster here. An explicit list of back ends, `fallback=False`, "
    "`--strict` and baselines plan without this preference.",
)

# Rough costs in seconds, which only have to tell a sliver from a real share of the work.
_BOUNDARY, _BYTE_COPIED = 1e-5, 1e-10


def slower(backend: Backend, step: Step) -> Refusal | None:
    """Why a back end should leave a node to the host."""
    if backend.is_slower_than_host(step) and is_trusted(step):
        return Refusal(FASTER_ELSEWHERE, f"LiteRT's own kernel is faster for this {step.name}")
    return None


def outrun(backend: Backend, steps: Sequence[Step]) -> Refusal | None:
    """Why a back end should leave the next one all that it takes of a subgraph."""
    return Refusal(FASTER_ELSEWHERE, reason) if (reason := backend.why_slower(steps)) else None


def sliver(partition: Partition[Any], owner: Backend, neighbour: Backend) -> Refusal | None:
    """Why a faster back end should leave its partition to the one on both sides of it."""
    saved = 0.0
    for step in partition.steps:
        here, there = owner.seconds(step), neighbour.seconds(step)
        if here is None or there is None:
            return None
        saved += there - here
    crossing = sum(value.nbytes for value in (*partition.inputs, *partition.outputs))
    if not 0 < saved <= _BOUNDARY + crossing * _BYTE_COPIED:
        return None
    return Refusal(
        FASTER_ELSEWHERE,
        f"its neighbours run on {neighbour.name}, and a partition of its own costs more than it "
        "saves",
    )

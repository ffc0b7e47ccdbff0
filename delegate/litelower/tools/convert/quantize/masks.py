"""Attention masks hide a score by adding a huge negative number, which takes all of its range."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from litelower.tools.convert.quantize.baseline import MASKED, Entry
from litelower.tools.damage.gradients import option
from litelower.tools.damage.running import MOVES
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_models.format import storage
from litelower_models.graph import Subgraph

_VANISHING = 16  # a score this far below the best gets about 1e-7 of its weight


def soften_masks(entry: Entry, subgraph: Subgraph, judged: set[int]) -> Iterator[tuple[Step, str]]:
    """Raise each mask in `subgraph` as far as it still hides every score that was seen."""
    readers = _readers(entry)
    for step in (step for step in entry.graph.steps if step.verdict == "ready"):
        for position, value in enumerate(step.inputs):
            if not (value and value.is_constant and value.type == "float32" and value.size):
                continue
            if not _passes_masks(step) or (lowest := value.array.min()) >= MASKED:
                continue
            if not (softmaxes := _softmaxes_after(step, readers, judged)):
                continue
            seen = [entry.scores[softmax.input().index] for softmax in softmaxes]
            spread = max(max(s.high, 0) - min(s.lowest_winner, 0) for s in seen)
            fill = -(1.25 * spread + max(map(_margin, softmaxes)))
            data = storage.encode(np.where(value.array < MASKED, fill, value.array), "float32")
            subgraph.tensors.append(replace(value.tensor, data=data))
            node, new = subgraph.nodes[step.index], len(subgraph.tensors) - 1
            node.inputs = (*node.inputs[:position], new, *node.inputs[position + 1 :])
            yield step, f"the mask's {lowest:.3g} became {fill:.3g}, which hides scores as well"


def score_floors(entry: Entry, judged: set[int]) -> dict[int, float]:
    """For each tensor that only a SOFTMAX reads, the number below which all are alike to it."""
    return {
        value.index: scores.lowest_winner - _margin(steps[0])
        for value, steps in _readers(entry).items()
        if len(steps) == 1 and value.index not in judged
        if (scores := entry.scores.get(value.index)) and np.isfinite(scores.lowest_winner)
    }


def _margin(softmax: Step) -> float:
    return float(_VANISHING / max(option(softmax, "beta", 1.0), 1e-6))


def _readers(entry: Entry) -> dict[Value, list[Step]]:
    readers: dict[Value, list[Step]] = {}
    for step in entry.graph.steps:
        for value in step.operands:
            readers.setdefault(value, []).append(step)
    return readers


def _passes_masks(step: Step) -> bool:
    return step.name in MOVES or step.name in ("ADD", "MUL")


def _softmaxes_after(first: Step, readers: dict[Value, list[Step]], judged: set[int]) -> set[Step]:
    """Empty if the node's result reaches anything else."""
    found, seen, pending = set(), {first}, [first]
    while pending:
        for value in pending.pop().outputs:
            if value.index in judged:
                return set()
            for step in set(readers.get(value, ())) - seen:
                seen.add(step)
                if step.name == "SOFTMAX" and step.verdict == "ready":
                    found.add(step)
                elif _passes_masks(step):
                    pending.append(step)
                else:
                    return set()
    return found

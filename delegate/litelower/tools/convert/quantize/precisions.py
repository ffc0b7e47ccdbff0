"""The precision that each node starts with, and the ones that it can be widened to."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

import numpy as np

from litelower.planning.plan import Plan
from litelower.tools.compare.detectors import suppression_nodes
from litelower.tools.convert.quantize.baseline import Baseline
from litelower.tools.convert.quantize.mechanics import BLOCK, Place, Precision, Precisions, supports
from litelower.tools.damage.running import MOVES, WEIGHTED
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value

STATIC = ("int8", "int16")
_FAINTEST_BLOCK = 1e-6  # its scale is a float16

# LiteRT's quantized kernels for these are coarse, and DIV's fails on a divisor that rounds to 0.
_BETTER_IN_FLOAT: dict[str, Sequence[str]] = {"int8": ["DIV"], "int16": ["DIV", "RSQRT", "SQRT"]}
_SELECTS = MOVES | {"MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR"}  # and keep their scale


def _suits_blocks(weights: Value) -> bool:
    """A block of zeros gets the scale 0, for which XNNPACK refuses the whole model."""
    if not weights.is_constant or weights.rank != 2 or weights.shape[-1] % BLOCK:
        return False
    return bool((np.abs(weights.array).reshape(-1, BLOCK).max(1) > _FAINTEST_BLOCK).all())


class Layers:
    """The nodes of a float model that compute floats."""

    def __init__(self, baseline: Baseline, mode: str, integers_only: bool) -> None:
        self.mode, self.integers_only, model = mode, integers_only, baseline.model
        self.steps: dict[Place, Step] = {}
        entries = [entry.graph for entry in baseline.entries.values()]
        for graph in (*entries, *Plan(model, [], has_own_host=False).graphs):
            for step in graph.steps:
                if step.outputs and any(
                    v.type == "float32" for v in (*step.operands, *step.outputs)
                ):
                    self.steps.setdefault((step.subgraph, step.index), step)
        late = {(0, index) for index in suppression_nodes(model)}
        self._calibrated = {
            place
            for place, step in self.steps.items()
            if place[0] in baseline.entries and place not in late and not step.bodies
        }
        self._writers = {
            (place[0], value.index): place
            for place, step in self.steps.items()
            for value in step.outputs
        }
        self._groups = self._find_groups()

    def matching(self, pattern: str) -> list[Place]:
        """By operator, a part of the name or wildcards, or else as a regular expression."""
        found = [
            place
            for place, step in self.steps.items()
            if pattern == step.name or pattern in step.label or fnmatchcase(step.label, pattern)
        ]
        with suppress(re.error):
            loose = re.compile(pattern, re.IGNORECASE)
            found = found or [
                place
                for place, step in self.steps.items()
                if loose.fullmatch(step.name) or loose.search(step.label)
            ]
        return found

    def writer(self, tensor: Place) -> Place | None:
        return self._writers.get(tensor)

    def sharing_scale(self, tensor: Place) -> frozenset[Place]:
        """The nodes that write, move or read a tensor. It has the fewest bits that one has."""
        return self._groups.get(tensor, frozenset())

    def neighbours(self, places: Iterable[Place]) -> set[Place]:
        steps = [self.steps[place] for place in places]
        tensors = {(s.subgraph, v.index) for s in steps for v in (*s.operands, *s.outputs)}
        return {place for tensor in tensors for place in self.sharing_scale(tensor)}

    def first(self, place: Place) -> Precision:
        step = self.steps[place]
        if self.mode == "float16":
            return self._first_of(place, ["float16"])
        if self.mode in STATIC:
            static: Precision = "int8" if self.mode == "int8" else "int16"
            return self._first_of(place, [static, *self._unrounded(step)])
        choices: list[Precision] = []
        if self.mode == "int4" and step.name in ("FULLY_CONNECTED", "EMBEDDING_LOOKUP"):
            choices += ["int4-blocks"] if _suits_blocks(step.input(1)) else []
        choices += ["int4"] if self.mode == "int4" else []
        return self._first_of(place, [*choices, *self._on_the_fly(step), "weights"])

    def with_wider_activations(self, place: Place, now: Precision, in_floats: bool) -> Precision:
        if now not in STATIC:
            return now
        choices: list[Precision] = ["int16"] if now == "int8" and not in_floats else []
        wider = self._first_of(place, [*choices, *self._unrounded(self.steps[place])])
        return now if self.integers_only and wider != "int16" else wider

    def with_wider_weights(self, place: Place, now: Precision) -> Precision:
        step = self.steps[place]
        if self.integers_only:
            return now
        if now in ("int4", "int4-blocks"):
            return self._first_of(place, [*self._on_the_fly(step), "weights"])
        rounds_input = now == "dynamic" and step.name != "EMBEDDING_LOOKUP"
        return self._first_of(place, ["weights"] if rounds_input else [])

    def settled(self, precisions: Precisions) -> dict[Place, Precision]:
        """Without rounding that is only for the sake of moving a tensor between float nodes."""
        result = dict(precisions)
        for group in set(self._groups.values()):
            ends = [precisions[place] for place in group if self.steps[place].name not in _SELECTS]
            if ends and not any(precision in STATIC for precision in ends):
                result.update((p, "float") for p in group if precisions[p] in STATIC)
        return result

    def computing(self, places: Iterable[Place]) -> list[Place]:
        """Those that do more than move their input."""
        return [place for place in places if self.steps[place].name not in MOVES]

    def _on_the_fly(self, step: Step) -> list[Precision]:
        """The other layers gain no speed from quantizing their input on the fly."""
        return ["dynamic"] * (step.name in ("FULLY_CONNECTED", "CONV_2D", "EMBEDDING_LOOKUP"))

    def _unrounded(self, step: Step) -> list[Precision]:
        """A lookup expands only the rows that it reads."""
        return ["dynamic" if step.name == "EMBEDDING_LOOKUP" else "weights"]

    def _first_of(self, place: Place, choices: Iterable[Precision]) -> Precision:
        return next(self._possible(place, choices), "float")

    def _possible(self, place: Place, choices: Iterable[Precision]) -> Iterator[Precision]:
        step = self.steps[place]
        for precision in choices:
            if precision in STATIC:
                is_avoided = step.name in _BETTER_IN_FLOAT[precision] and not self.integers_only
                is_possible = place in self._calibrated and not is_avoided
            else:
                is_possible = step.name in WEIGHTED and step.input(1).tensor.data is not None
            if is_possible and not step.node.is_custom and supports(step.name, precision):
                yield precision

    def _find_groups(self) -> dict[Place, frozenset[Place]]:
        tensors_of = {
            place: [
                (place[0], value.index)
                for value in (*step.operands, *step.outputs)
                if value.type == "float32" and value.tensor.data is None
            ]
            for place, step in self.steps.items()
        }
        users: dict[Place, list[Place]] = {}
        for place, tensors in tensors_of.items():
            for tensor in tensors:
                users.setdefault(tensor, []).append(place)
        groups: dict[Place, frozenset[Place]] = {}
        for start in (tensor for tensor in users if tensor not in groups):
            members, nodes, pending = {start}, set(), [start]
            while pending:
                for place in users[pending.pop()]:
                    nodes.add(place)
                    if self.steps[place].name in _SELECTS:
                        pending += set(tensors_of[place]) - members
                        members.update(tensors_of[place])
            groups.update(dict.fromkeys(members, frozenset(nodes)))
        return groups

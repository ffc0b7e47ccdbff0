"""Chain the buffered runners of a graph's partitions into one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from litelower.runtime.binding import address
from litelower_lowering.execution.programs import BufferedRunner
from litelower_lowering.execution.tape import Task
from litelower_lowering.ir.steps import Graph
from litelower_lowering.ir.values import Value
from litelower_models.graph import Array

_Action = Callable[[], object]


class JoinedRunner(BufferedRunner):
    """Works in the partitions' own arrays, and copies only between partitions."""

    __slots__ = ("_graph", "_homes", "_last_read", "_tasks", "_written")

    def __init__(self, tasks: Sequence[Task], graph: Graph) -> None:
        homes: dict[Value | None, Array] = {}
        actions: list[_Action] = []
        for run, inputs, outputs in tasks:
            assert isinstance(run, BufferedRunner)
            for value, buffer in zip(inputs, run.inputs, strict=True):
                if (home := homes.setdefault(value, buffer)) is not buffer:
                    actions.append(_copy(buffer, home))
            actions.append(run.invoke)
            homes.update(zip(outputs, run.outputs, strict=True))
        for port in (*graph.inputs, *graph.outputs):
            if port not in homes:
                homes[port] = port.array if port.is_constant else blank(port)
        self._tasks, self._graph, self._homes = tasks, graph, homes
        self._last_read = {value: turn for turn, task in enumerate(tasks) for value in task.inputs}
        self._written = {value: turn for turn, task in enumerate(tasks) for value in task.outputs}
        super().__init__(
            [homes[value] for value in graph.inputs],
            [homes[value] for value in graph.outputs],
            _in_turn(actions),
        )

    def bound(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> _Action:
        given: dict[Value | None, Array] = dict(zip(self._graph.inputs, inputs, strict=True))
        needed_until: dict[int, int] = {}
        for value, array in given.items():
            place = address(array)
            needed_until[place] = max(needed_until.get(place, -1), self._last_read.get(value, -1))
        overwritten = set(map(address, outputs))
        before, after, places = [], [], dict(given)
        for value, array in zip(self._graph.outputs, outputs, strict=True):
            home, place = self._homes[value], address(array)
            if value in given:  # handed on as it is
                source = given[value]
                if address(source) == place:
                    continue
                if address(source) in overwritten:
                    before.append(_copy(source := np.empty_like(source), given[value]))
                after.append(_copy(array, source))
            elif value in places or needed_until.get(place, -1) > self._written.get(value, -2):
                after.append(_copy(array, places.get(value, home)))
            else:
                places[value] = array
        runs: list[_Action] = []
        for run, read, written in self._tasks:
            assert isinstance(run, BufferedRunner)
            ports = [[places.get(v, self._homes[v]) for v in side] for side in (read, written)]
            runs.append(run.bound(*ports))
        return _in_turn([*before, *runs, *after])


def _copy(target: Array, source: Array) -> _Action:
    return partial(target.__setitem__, ..., source)


def _in_turn(actions: Sequence[_Action]) -> _Action:
    def invoke() -> None:
        for action in actions:
            action()

    return actions[0] if len(actions) == 1 else invoke


def blank(value: Value) -> Array:
    """What a tensor holds before anything is written to it."""
    if value.type == "string":
        return np.full(value.shape, b"", object)
    return np.zeros(value.shape, value.dtype)

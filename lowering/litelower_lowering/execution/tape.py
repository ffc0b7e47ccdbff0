"""Chain runners over numbered slots, so that a call walks no graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from litelower_lowering.ir.values import Value
from litelower_lowering.runtime import Runner, Runtime
from litelower_models.graph import Array


class Task(NamedTuple):
    run: Runner
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]


def record(
    tasks: Sequence[Task], inputs: Sequence[Value], outputs: Sequence[Value], runtime: Runtime
) -> Runner:
    """A runner for `tasks` in order. It supplies constants and variable tensors itself."""
    slots: dict[Value | None, int] = {value: slot for slot, value in enumerate(inputs)}
    initial: list[Any] = [None] * len(inputs)

    def slot(value: Value | None, *, is_written: bool = False) -> int:
        if value not in slots:
            slots[value] = len(initial)
            initial.append(None if value is None or is_written else _preset(value, runtime))
        return slots[value]

    wired = [
        ([slot(value) for value in task.inputs], [slot(v, is_written=True) for v in task.outputs])
        for task in tasks
    ]
    results = [slot(value) for value in outputs]
    pick_results = _picker(results)
    last_use = {used: turn for turn, (read, written) in enumerate(wired) for used in read + written}
    released: list[list[int]] = [[] for _ in tasks]
    for used in last_use.keys() - set(results):
        released[last_use[used]].append(used)
    program = [
        (task.run, _picker(read), written, dead)
        for task, (read, written), dead in zip(tasks, wired, released, strict=True)
    ]
    presets = initial[len(inputs) :]
    # An input that is also a variable tensor sets that state, which nodes then update in place.
    settable = [(i, runtime.variable_tensor(v)) for i, v in enumerate(inputs) if v.is_variable]

    def run(*arrays: Array) -> Sequence[Array]:
        live: list[Any] = [*arrays, *presets]
        for target, state in settable:
            state[...] = live[target]
            live[target] = state
        for runner, pick, written, dead in program:
            for target, array in zip(written, runner(*pick(live)), strict=True):
                live[target] = array
            for target in dead:
                live[target] = None
        return pick_results(live)

    return run


def _picker(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Array]]:
    """`itemgetter` gives a lone item bare, and takes no empty list."""
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _preset(value: Value, runtime: Runtime) -> Array:
    return runtime.variable_tensor(value) if value.is_variable else value.array

"""One group of claimed nodes, run between the host's tensors."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Collection, Sequence
from ctypes import c_void_p
from functools import partial
from typing import Any

import numpy as np

from litelower.plugin import c_api
from litelower.runtime.executor import Executor
from litelower_lowering.execution.programs import BufferedRunner
from litelower_lowering.ir.steps import Graph
from litelower_lowering.ir.values import Value
from litelower_lowering.runtime import Runner
from litelower_models.diagnostics import brackets
from litelower_models.graph import Array

_Invoke = Callable[[], object]


class NodeGroup:
    def __init__(self, context: c_api.Context, nodes: Collection[int], outputs: Sequence[int]):
        """`outputs` are the tensors that the rest of the graph reads."""
        self._context, self._nodes, self._outputs = context, sorted(nodes), outputs
        self._entry: Graph | None = None
        self.run: _Invoke = _unprepared

    def prepare(self, executor: Executor, entry: Graph, read_by_host: Collection[int]) -> None:
        """Compile the nodes as `entry` resolves them, and size their outputs in the host."""
        if entry is not self._entry:
            self._compile(executor, entry, read_by_host)
            self._entry = entry
        context = self._context
        for value in self._graph.inputs:
            if not value.dynamic and (shape := context.shape(value.index)) != value.shape:
                raise RuntimeError(f"the host gives {value} the shape {brackets(shape)}")
        for value in map(entry.values.__getitem__, self._outputs):
            tensor = context.tensors[value.index]
            if not value.dynamic:
                context.resize(value.index, value.shape)
            elif tensor.allocation_type != c_api.DYNAMIC_ALLOCATION:
                tensor.allocation_type, tensor.data = c_api.DYNAMIC_ALLOCATION, None

    def _compile(self, executor: Executor, entry: Graph, read_by_host: Collection[int]) -> None:
        steps = [entry.steps[index] for index in self._nodes]
        written = {value for step in steps for value in step.outputs}
        running = [step for step in steps if step.verdict != "folded"]
        read = dict.fromkeys(value for step in running for value in step.operands)
        variables = [value for value in (*read, *written) if value.is_variable]
        inputs = [v for v in read if v not in written and not v.is_constant and not v.is_variable]
        # Our other kernels know the folded values, so only the host needs a copy of them.
        outputs = [
            value
            for value in map(entry.values.__getitem__, self._outputs)
            if not value.is_constant or value.index in read_by_host
        ]
        self._graph = graph = Graph(entry.index, tuple(inputs), tuple(outputs), steps)
        runner = executor.runner(graph, is_entry=True)
        context, ports = self._context, [*inputs, *outputs]
        if not isinstance(runner, BufferedRunner):
            self.run = _on_host_tensors(context, runner, graph)
        else:
            self.run = _in_host_memory(context, ports, partial(_bound, runner))
        if variables:
            # They are copied both ways, so the host can still read, set and reset them.
            state = list(map(executor.runtime.variable_tensor, variables))
            self.run = _in_host_memory(context, variables, partial(_with_state, self.run, state))


def _unprepared() -> None:
    raise RuntimeError("the host ran a kernel that it had not prepared")


def _view(context: c_api.Context, value: Value, shape: Sequence[int]) -> Array:
    tensor, size = context.tensors[value.index], math.prod(shape) * value.dtype.itemsize
    if not size:
        return np.empty(shape, value.dtype)
    if not tensor.data or tensor.bytes < size:
        raise RuntimeError(f"the host has not allocated {value}")
    memory = memoryview((ctypes.c_char * size).from_address(tensor.data))
    return np.ndarray(shape, value.dtype, memory)


def _in_host_memory(
    context: c_api.Context, values: Sequence[Value], bind: Callable[[list[Array]], _Invoke]
) -> _Invoke:
    """Run what `bind` makes of the values' views, and ask again only when the host moves memory."""
    tensors = c_void_p.from_address(context.address + c_api.Context.tensors.offset)
    # Pointers in the host with the addresses that they had. The first holds all the others.
    watched: list[tuple[c_void_p, Any]] = [(tensors, None)]
    invoke: _Invoke = _unprepared

    def rebind() -> None:
        nonlocal invoke
        invoke = bind([_view(context, value, value.shape) for value in values])
        fields = (
            ctypes.addressof(context.tensors[value.index]) + c_api.NativeTensor.data.offset
            for value in values
        )
        watched[:] = [(p, p.value) for p in (tensors, *map(c_void_p.from_address, fields))]

    def run() -> None:
        for pointer, address in watched:
            if pointer.value != address:
                rebind()
                break
        invoke()

    return run


def _bound(runner: BufferedRunner, views: list[Array]) -> _Invoke:
    count, is_aligned = len(runner.inputs), all(view.flags.aligned for view in views)
    bind = runner.bound if is_aligned else partial(BufferedRunner.bound, runner)  # which copies
    return bind(views[:count], views[count:])


def _with_state(invoke: _Invoke, ours: Sequence[Array], views: list[Array]) -> _Invoke:
    pairs = list(zip(ours, views, strict=True))

    def run() -> None:
        for own, view in pairs:
            own[...] = view
        invoke()
        for own, view in pairs:
            view[...] = own

    return run


def _on_host_tensors(context: c_api.Context, runner: Runner, graph: Graph) -> Callable[[], None]:
    """For a runner that takes any arrays, whose shapes may change from call to call."""

    def run() -> None:
        inputs = [
            _view(context, value, context.shape(value.index) if value.dynamic else value.shape)
            for value in graph.inputs
        ]
        for value, result in zip(graph.outputs, runner(*inputs), strict=True):
            if value.dynamic:
                context.resize(value.index, result.shape)
            _view(context, value, result.shape)[...] = result

    return run

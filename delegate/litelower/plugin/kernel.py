"""One group of claimed nodes, run between the host's tensors."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Collection, Sequence
from ctypes import c_void_p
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


class NodeGroup:
    def __init__(self, context: c_api.Context, nodes: Collection[int], outputs: Sequence[int]):
        """`outputs` are the tensors that the rest of the graph reads."""
        self._context, self._nodes, self._outputs = context, sorted(nodes), outputs
        self._entry: Graph | None = None
        self.run: Callable[[], object] = _unprepared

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
        # Variable tensors are copied both ways, so the host can still read, set and reset them.
        state = [(value, executor.runtime.variable_tensor(value)) for value in variables]
        if isinstance(runner, BufferedRunner):
            loads = [*zip(inputs, runner.inputs, strict=True), *state]
            stores = [*zip(outputs, runner.outputs, strict=True), *state]
            self.run = _between(self._context, loads, runner.invoke, stores)
        else:
            invoke = _on_host_tensors(self._context, runner, graph)
            self.run = _between(self._context, state, invoke, state) if state else invoke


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


def _between(
    context: c_api.Context,
    loads: Sequence[tuple[Value, Array]],
    invoke: Callable[[], object],
    stores: Sequence[tuple[Value, Array]],
) -> Callable[[], None]:
    """Copy in, run and copy out, through views that are rebuilt only when the host moves memory."""
    tensors = c_void_p.from_address(context.address + c_api.Context.tensors.offset)
    # Pointers in the host with the addresses that they had. The first holds all the others.
    watched: list[tuple[c_void_p, Any]] = [(tensors, None)]
    before: list[tuple[Array, Array]] = []
    after: list[tuple[Array, Array]] = []

    def rebind() -> None:
        before[:] = [(ours, _view(context, value, value.shape)) for value, ours in loads]
        after[:] = [(_view(context, value, value.shape), ours) for value, ours in stores]
        fields = (
            ctypes.addressof(context.tensors[value.index]) + c_api.NativeTensor.data.offset
            for value, _ in (*loads, *stores)
        )
        watched[:] = [(p, p.value) for p in (tensors, *map(c_void_p.from_address, fields))]

    def run() -> None:
        for pointer, address in watched:
            if pointer.value != address:
                rebind()
                break
        for target, source in before:
            target[...] = source
        invoke()
        for target, source in after:
            target[...] = source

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

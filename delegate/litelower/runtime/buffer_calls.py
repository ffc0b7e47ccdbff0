"""Run one subgraph on tensor buffers, in their own memory wherever that is sound."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

import numpy as np

from litelower.runtime.binding import is_worth_binding
from litelower.runtime.executor import Executor
from litelower.runtime.tensor_buffer import TensorBuffer, nbytes_of
from litelower_lowering.execution.programs import BufferedRunner
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import brackets, printable
from litelower_models.graph import Array

Call = Callable[[], object]

FAILED_TO_INVOKE = "Failed to invoke the compiled model"  # LiteRT's words


class BufferFunction:
    """Its calls refer to the buffers' memory, and leave the buffers free to be collected."""

    def __init__(self, executor: Executor, subgraph: int) -> None:
        self.graph = graph = executor.plan.entries[subgraph]
        self._runner = runner = executor.runner(graph)
        self._sizes = {v: nbytes_of(v.type, v.shape) for v in (*graph.inputs, *graph.outputs)}
        self._is_dynamic = any(value.dynamic for value in graph.outputs)
        self.is_large = isinstance(runner, BufferedRunner) and is_worth_binding(runner)

    def call(
        self, inputs: Sequence[TensorBuffer], outputs: Sequence[TensorBuffer], *, binds: bool
    ) -> Call:
        """With `binds` it takes longer to make, and then copies nothing."""
        graph, runner = self.graph, self._runner
        for value, buffer in zip(graph.inputs, inputs, strict=True):
            if buffer._type not in (value.type, "int8", "uint8"):  # bytes can stand for anything
                raise _refusal(value, f"is {value.type}, but its buffer holds {buffer._type}")
        for value, buffer in zip(graph.outputs, outputs, strict=True):
            if not buffer.capsule.flags.writeable:
                raise _refusal(value, "is an output, but its buffer's array is read-only")
        sources = list(map(self._view, graph.inputs, inputs))
        if self._is_dynamic:
            return self._resizing_call(sources, outputs)
        targets = list(map(self._view, graph.outputs, outputs))
        if not isinstance(runner, BufferedRunner):
            return self._plain_call(sources, targets)
        if binds and all(array.flags.aligned for array in (*sources, *targets)):
            read = [(b._address, x.nbytes, False) for b, x in zip(inputs, sources, strict=True)]
            written = [(b._address, x.nbytes, True) for b, x in zip(outputs, targets, strict=True)]
            if _are_apart(read + written):
                return runner.bound(sources, targets)
        return BufferedRunner.bound(runner, sources, targets)  # which copies

    def _view(self, value: Value, buffer: TensorBuffer) -> Array:
        if (memory := buffer.capsule).size < self._sizes[value]:
            raise _too_small(value, value.shape, self._sizes[value], buffer)
        return np.ndarray(value.shape, value.dtype, memory)

    def _results(self, sources: Sequence[Array]) -> list[Array]:
        # A result may be a view of an input, whose memory another output is about to take.
        results = self._runner(*(x if x.flags.aligned else x.copy() for x in sources))
        return [np.array(result) for result in results] if len(results) > 1 else list(results)

    def _plain_call(self, sources: Sequence[Array], targets: Sequence[Array]) -> Call:
        def call() -> None:
            for target, result in zip(targets, self._results(sources), strict=True):
                target[...] = result

        return call

    def _resizing_call(self, sources: Sequence[Array], outputs: Sequence[TensorBuffer]) -> Call:
        targets = list(zip(self.graph.outputs, map(weakref.proxy, outputs), strict=True))

        def call() -> None:
            for (value, buffer), result in zip(targets, self._results(sources), strict=True):
                if not buffer._receive(result, value.type):
                    raise _too_small(value, result.shape, result.nbytes, buffer)

        return call


def _are_apart(spans: list[tuple[int, int, bool]]) -> bool:
    """Whether each stretch that is written overlaps none, but for inputs that are just the same."""
    written = [(start, size) for start, size, is_written in spans if size and is_written]
    if len(unique := set(written)) < len(written):
        return False
    end = written_end = 0
    for start, size in sorted({(start, size) for start, size, _ in spans if size}):
        is_written = (start, size) in unique
        if start < (end if is_written else written_end):
            return False
        end = max(end, start + size)
        written_end = start + size if is_written else written_end
    return True


def _too_small(value: Value, shape: Sequence[int], size: int, buffer: TensorBuffer) -> RuntimeError:
    needs = f"needs {size} bytes as {value.type} {brackets(shape)}"
    return _refusal(value, f"{needs}, but its buffer has {buffer.capsule.size}")


def _refusal(value: Value, problem: str) -> RuntimeError:
    subject = f'tensor {value.index} "{printable(value.tensor.name)}"'
    return RuntimeError(f"{FAILED_TO_INVOKE}: {subject} {problem}")

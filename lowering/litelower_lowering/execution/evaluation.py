"""Run a node by its definition: for the numpy back end, for folding and for dynamic nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from litelower_lowering.ir import limits
from litelower_lowering.ir.definition import Kernel
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.values import Value
from litelower_lowering.runtime import Runner, Runtime, initial_fill
from litelower_models.diagnostics import Fault, ModelError
from litelower_models.graph import Array, Shape


def is_no_op(step: Step) -> bool:
    """Whether a resolved node has nothing to compute, as all of its outputs are empty."""
    return (
        bool(step.outputs)
        and not step.state
        and all(not output.dynamic and 0 in output.shape for output in step.outputs)
    )


def static_kernel(step: Step, runtime: Runtime) -> Runner:
    """The kernel of a resolved node. It takes an array or None for each of the step's inputs."""
    assert step.op is not None
    if is_no_op(step):
        empty = [np.empty(output.shape, output.dtype) for output in step.outputs]
        return lambda *inputs: empty
    try:
        with np.errstate(all="ignore"):
            restarts = any(body.variable_tensors for body in step.bodies)
            kernel = (_restarting_kernel if restarts else step.op.kernel)(step, runtime)
    except (Fault, MemoryError) as error:
        raise located(error, step) from None

    def run(*inputs: Array | None) -> Sequence[Array]:
        try:
            with np.errstate(all="ignore"):
                results = kernel(*inputs)
        except (Fault, MemoryError) as error:
            raise located(error, step) from None
        if isinstance(results, tuple | list):
            return [np.asarray(result) for result in results]
        return (np.asarray(results),)

    if any(value.is_variable for value in (*step.operands, *step.outputs)):
        return _beside_variable_tensors(run, step, runtime)
    return run


def _restarting_kernel(step: Step, runtime: Runtime) -> Kernel:
    """The kernel of a node whose subgraphs have variable tensors.

    LiteRT resets those whenever it allocates the subgraph: each time that the node runs, and at
    each turn of a loop whose arguments change shape.
    """
    assert step.op is not None
    allocated_for: dict[int, list[Shape]] = {}  # by subgraph

    def runner_for(graph: Graph) -> Runner:
        runner = runtime.runner_for(graph)
        state = [(runtime.variable_tensor(v), initial_fill(v)) for v in graph.variable_tensors]

        def enter(*arrays: Array) -> Sequence[Array]:
            if (shapes := [array.shape for array in arrays]) != allocated_for.get(graph.index):
                allocated_for[graph.index] = shapes
                for array, fill in state:
                    array.fill(fill)
            return runner(*arrays)

        return enter

    kernel = step.op.kernel(step, replace(runtime, runner_for=runner_for))

    def run(*inputs: Array | None) -> Array | Sequence[Array]:
        allocated_for.clear()
        results = kernel(*inputs)
        return [result.copy() for result in results]  # one may be state, which the next call resets

    return run


def located(error: Fault | MemoryError, step: Step) -> ModelError:
    no_memory = limits.LIMIT_EXCEEDED("it needs more memory than this process can have")
    return ModelError([step.locate(error.diagnostic if isinstance(error, Fault) else no_memory)])


def _beside_variable_tensors(kernel: Runner, step: Step, runtime: Runtime) -> Runner:
    """No result may be a view of state that changes later, and state is written in place."""
    targets = [runtime.variable_tensor(v) if v.is_variable else None for v in step.outputs]

    def run(*inputs: Array | None) -> Sequence[Array]:
        results = [result.copy() for result in kernel(*inputs)]
        for position, target in enumerate(targets):
            if target is not None:
                target[...] = results[position]
                results[position] = target
        return results

    return run


def evaluate_constants(step: Step) -> Sequence[Array]:
    """The outputs of a node that needs no run-time input."""

    def known(value: Value) -> Array:
        if step.definition and step.definition.shapes_only:
            return np.broadcast_to(np.zeros((), value.dtype), value.shape)
        return value.array

    results = static_kernel(step, Runtime())(*(value and known(value) for value in step.inputs))
    return [np.require(result, requirements="C") for result in results]


@dataclass(frozen=True, slots=True)
class Deferred:
    """The source of a folded node's output, which is computed each time that it is read."""

    step: Step
    position: int

    def __call__(self) -> Array:
        return evaluate_constants(self.step)[self.position]

"""Operators that call subgraphs.

Each call analyses its subgraph for the arguments that it passes. A `Graph` takes an array for every
argument, constant or not. An output that turns out to be constant has its `source` set.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from litelower_lowering.analysis.validation import OPERAND_COUNT
from litelower_lowering.analysis.walk import SUBGRAPH_CALL
from litelower_lowering.ir import limits
from litelower_lowering.ir.definition import Kernel, Op, Operand, Result, operator
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.values import Value
from litelower_lowering.runtime import Runtime, initialiser_key
from litelower_models.diagnostics import Code, Fault, brackets
from litelower_models.graph import Array

CONDITION = Code("condition", "error", "The condition of an IF or a WHILE is one bool.")

_ARGUMENTS = Operand("argument", None, optional=True, repeated=True)


@dataclass(frozen=True)
class Call(Op):
    # The graphs to run, each on the results of the one before, where that is known at load: for a
    # composite, an IF with a constant condition and an unrolled WHILE. It may be empty.
    chain: tuple[Graph, ...] | None
    results: tuple[Value, ...]  # what is known of each output

    @staticmethod
    def arguments(step: Step) -> list[Value]:
        """The inputs that are passed on."""
        return step.operands[1:] if step.name == "IF" else step.operands

    def infer(self, step: Step) -> Sequence[Result]:
        if not all(body.is_sound for body in step.bodies):  # the body has the diagnostic
            return [Result(output.shape, output.type) for output in step.outputs]
        for output, result in zip(step.outputs, self.results, strict=True):
            output.dynamic = result.dynamic
            output.resized |= result.resized
            if not output.is_variable:
                output.source = result.source
        return [Result(None if each.dynamic else each.shape, each.type) for each in self.results]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        assert self.chain is not None
        runners = [runtime.runner_for(graph) for graph in self.chain]
        skipped = len(step.inputs) - len(self.arguments(step))

        def run(*inputs: Array) -> Sequence[Array]:
            arrays: Sequence[Array] = inputs[skipped:]
            for runner in runners:
                arrays = runner(*arrays)
            return list(arrays)

        return run


@operator(
    "STABLEHLO_COMPOSITE",
    _ARGUMENTS,
    outputs=None,
    options="StableHLOCompositeOptions",
    options_required=True,
    takes_dynamic=True,
)
@dataclass(frozen=True)
class Composite(Call):
    """It means what its decomposition computes."""

    name: str

    @classmethod
    def parse(cls, step: Step) -> Self:
        graph = _call(step, step.options["decomposition_subgraph_index"], step.operands)
        _adopt(step, graph)
        return cls((graph,), graph.outputs, step.options["name"] or "")

    def describe(self) -> str:
        assert self.chain is not None
        return f'"{self.name}" as subgraph {self.chain[0].index}'


@operator(
    "IF",
    Operand("condition", ("bool",)),
    _ARGUMENTS,
    outputs=None,
    options="IfOptions",
    options_required=True,
    takes_dynamic=True,
)
@dataclass(frozen=True)
class If(Call):
    then: Graph
    otherwise: Graph

    @classmethod
    def parse(cls, step: Step) -> Self:
        condition, arguments = step.input(), cls.arguments(step)
        _check_condition(condition, "the condition")
        choice = bool(condition.array) if condition.is_constant else None
        # A branch that never runs is not held to constants that it was not meant for.
        unused = [_varying(argument) for argument in arguments]
        then, otherwise = (
            _call(step, step.options[field], arguments if choice in (None, side) else unused)
            for field, side in (("then_subgraph_index", True), ("else_subgraph_index", False))
        )
        _adopt(step, then, otherwise)
        if choice is not None:
            taken = then if choice else otherwise
            return cls((taken,), taken.outputs, then, otherwise)
        cause = f"the branch that node {step.index} IF takes"
        pairs = zip(then.outputs, otherwise.outputs, strict=True)
        return cls(None, tuple(_either(*pair, cause) for pair in pairs), then, otherwise)

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        if self.chain is not None:
            return super().kernel(step, runtime)
        then, otherwise = runtime.runner_for(self.then), runtime.runner_for(self.otherwise)
        return lambda condition, *arrays: list((then if _holds(condition) else otherwise)(*arrays))

    def describe(self) -> str:
        if self.chain:
            return f"always subgraph {self.chain[0].index}"
        return f"subgraph {self.then.index} or {self.otherwise.index}"


@operator(
    "WHILE",
    _ARGUMENTS,
    outputs=None,
    options="WhileOptions",
    options_required=True,
    takes_dynamic=True,
)
@dataclass(frozen=True)
class While(Call):
    """Unless `chain` unrolls it, `body` runs on its own results for as long as `cond` holds."""

    cond: Graph
    body: Graph
    invariant: tuple[bool, ...]  # for each argument, whether the body hands it back untouched

    @classmethod
    def parse(cls, step: Step) -> Self:
        if len(step.outputs) != len(step.inputs):
            message = f"it carries {len(step.inputs)} inputs, but has {len(step.outputs)} outputs"
            raise Fault(OPERAND_COUNT, message)
        invariant = _invariants(step)
        # Handles are presumed to stay the same, as they may come back through a nested call.
        carried = [
            value if is_kept or value.type == "resource" else _varying(value)
            for value, is_kept in zip(step.operands, invariant, strict=True)
        ]
        cause = f"a shape that changes from one iteration of node {step.index} WHILE to the next"
        is_first = True
        while True:
            cond, body = _cond(step, carried), _body(step, carried)
            is_sound = cond.is_sound and body.is_sound
            merged = [_either(*pair, cause) for pair in zip(carried, body.outputs, strict=True)]
            is_stable = not is_sound or list(map(_known, merged)) == list(map(_known, carried))
            dynamic = _count_dynamic(cond) + _count_dynamic(body)
            if is_first and is_sound and (dynamic or not is_stable):
                with suppress(_NotUnrolled), step.analysis.attempt():
                    last_cond, chain, results = _unroll(step, dynamic)
                    _adopt(step, last_cond, *(chain or [body]))
                    return cls(chain, results, last_cond, chain[0] if chain else body, invariant)
            if is_stable:
                _adopt(step, cond, body)
                return cls(None, tuple(carried), cond, body, invariant)
            carried, is_first = merged, False

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        if self.chain is not None:
            return super().kernel(step, runtime)
        cond, body = runtime.runner_for(self.cond), runtime.runner_for(self.body)
        changing = [position for position, is_kept in enumerate(self.invariant) if not is_kept]

        def loop(*inputs: Array) -> Sequence[Array]:
            carried = list(inputs)
            while _holds(cond(*carried)[0]):
                results = body(*carried)
                for position in changing:
                    carried[position] = results[position].copy()  # the next pass overwrites it
            return carried

        return loop

    def describe(self) -> str:
        if self.chain is not None:
            return f"subgraph {self.body.index} unrolled {len(self.chain)} times"
        return f"subgraph {self.body.index} while subgraph {self.cond.index} holds"


@operator("CALL_ONCE", outputs=0, options="CallOnceOptions", options_required=True)
@dataclass(frozen=True)
class CallOnce(Op):
    """It is folded where `graph` can run at load, as one of `Analysis.initialisers`."""

    graph: Graph

    @classmethod
    def parse(cls, step: Step) -> Self:
        graph = _call(step, step.options["init_subgraph_index"], ())
        _adopt(step, graph)
        step.state += (initialiser_key(graph.index),)
        return cls(graph)

    def infer(self, step: Step) -> Sequence[Result]:
        return []

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        def run() -> Sequence[Array]:
            runtime.run_once(self.graph)
            return ()

        return run

    def describe(self) -> str:
        return f"subgraph {self.graph.index}, once"


class _NotUnrolled(Exception):
    pass


def _unroll(step: Step, dynamic: int) -> tuple[Graph, tuple[Graph, ...], tuple[Value, ...]]:
    """The last condition, each iteration and the results. `dynamic` nodes are there to be cured."""
    analysis, carried, chain = step.analysis, tuple(step.operands), list[Graph]()
    while analysis.unrolling_budget > 0:
        made = analysis.steps_made
        cond = _cond(step, carried)
        if not cond.is_sound or cond.state or not cond.outputs[0].is_constant:
            break
        if not cond.outputs[0].array:
            return cond, tuple(chain), carried
        body = _body(step, carried)
        analysis.unrolling_budget -= analysis.steps_made - made
        chain.append(body)
        if not body.is_sound:
            if any(error.code == limits.LIMIT_EXCEEDED.name for error in body.errors()):
                break
            return cond, tuple(chain), carried  # this iteration is certain to run, and to fail
        if _count_dynamic(body) >= max(dynamic, 1):
            break
        # The body's declarations cannot describe every iteration.
        carried = tuple(replace(value, resized=True) for value in body.outputs)
    raise _NotUnrolled


def _invariants(step: Step) -> tuple[bool, ...]:
    index, subgraphs = step.options["body_subgraph_index"], step.analysis.model.subgraphs
    body = subgraphs[index] if 0 <= index < len(subgraphs) else None
    if body is None or not len(body.inputs) == len(body.outputs) == len(step.inputs):
        return (False,) * len(step.inputs)  # the call reports it
    return tuple(
        taken == given and not (0 <= taken < len(body.tensors) and body.tensors[taken].is_variable)
        for taken, given in zip(body.inputs, body.outputs, strict=True)
    )


def _cond(step: Step, carried: Sequence[Value]) -> Graph:
    graph = step.analysis.call(step.options["cond_subgraph_index"], carried)
    if len(graph.outputs) != 1:
        message = f"the condition, subgraph {graph.index}, has {len(graph.outputs)} outputs, not 1"
        raise Fault(CONDITION, message)
    if graph.is_sound:
        _check_condition(graph.outputs[0], f"the result of subgraph {graph.index}")
    return graph


def _body(step: Step, carried: Sequence[Value]) -> Graph:
    return _call(step, step.options["body_subgraph_index"], carried, like=carried)


def _call(
    step: Step, index: int, arguments: Sequence[Value], like: Sequence[Value] | None = None
) -> Graph:
    """Analyse a subgraph whose outputs are to be like the node's own."""
    graph, expected = step.analysis.call(index, arguments), like or step.outputs
    if len(graph.outputs) != len(expected):
        message = (
            f"subgraph {index} has {len(graph.outputs)} outputs, but {len(expected)} are needed"
        )
        raise Fault(SUBGRAPH_CALL, message)
    for position, (given, wanted) in enumerate(zip(graph.outputs, expected, strict=True)):
        if graph.is_sound and given.type != wanted.type:
            message = f"output {position} of subgraph {index} is {given}, but must be {wanted.type}"
            raise Fault(SUBGRAPH_CALL, message)
    return graph


def _adopt(step: Step, *bodies: Graph) -> None:
    step.bodies = bodies
    step.state = tuple(dict.fromkeys((*step.state, *(k for body in bodies for k in body.state))))


def _varying(value: Value) -> Value:
    return replace(value, source=None)


def _either(first: Value, second: Value, cause: str) -> Value:
    """What is known of a value that may be either of two."""
    dynamic = first.dynamic or second.dynamic or (cause if first.shape != second.shape else None)
    is_same = first.source is second.source or (
        first.type == "resource"
        and first.is_constant
        and second.is_constant
        and first.ints() == second.ints()
    )
    source = first.source if is_same and not dynamic else None
    return replace(first, dynamic=dynamic, source=source, resized=first.resized or second.resized)


def _known(value: Value) -> tuple[bool, bool]:
    return value.is_constant, value.dynamic is None


def _count_dynamic(graph: Graph) -> int:
    return sum(step.verdict == "dynamic" for step in graph.all_steps())


def _check_condition(value: Value, subject: str) -> None:
    if value.type != "bool" or (value.size != 1 and not value.dynamic):
        raise Fault(CONDITION, f"{subject} is {value}, but must be one bool")


def _holds(condition: Array) -> bool:
    if condition.size != 1:
        message = f"the condition has the shape {brackets(condition.shape)}, but must be one bool"
        raise Fault(CONDITION, message)
    return bool(condition)

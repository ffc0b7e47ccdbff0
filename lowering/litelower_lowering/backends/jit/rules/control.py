"""Calls of subgraphs, which are compiled in place, and variables."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from litelower_lowering.backends.base import Refusal
from litelower_lowering.backends.jit.ir.expressions import constant
from litelower_lowering.backends.jit.ir.views import View, like
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise
from litelower_lowering.backends.jit.kernels.sequence import Item, Jump, Label
from litelower_lowering.backends.jit.rules.base import Refused, lower, require, rule
from litelower_lowering.backends.jit.rules.lowering import (
    Emit,
    Lowering,
    buffer_for,
    stored_shape,
    zero_point,
)
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.control_flow import Call, If, While
from litelower_lowering.ops.resources import AssignVariable, ReadVariable
from litelower_lowering.runtime import initial_fill

# Emits a subgraph for the views of its arguments, and gives those of its results. A constant or an
# empty tensor needs no view.
_Body = Callable[[Lowering, Sequence[View | None]], list[View | None]]


def _views(b: Lowering, values: Sequence[Value]) -> list[View | None]:
    return [b.view(value) if value.size and value.type != "resource" else None for value in values]


def _bind(b: Lowering, values: Sequence[Value], views: Sequence[View | None]) -> None:
    for value, view in zip(values, views, strict=True):
        if view is not None and not value.is_constant:
            b.bind(value, view)


def _body(graph: Graph) -> _Body:
    steps = [step for step in graph.steps if step.verdict != "folded"]
    recipes: list[Emit] = []
    for value in (*graph.inputs, *graph.outputs):
        require(value.size or value.is_constant, "its subgraph passes an empty tensor")
        require(not value.dynamic and not value.is_variable, "its subgraph is not static")
    for step in steps:
        where = f"node {step.index} {step.name} of subgraph {graph.index}"
        require(step.verdict == "ready", f"{where} cannot be compiled")
        if isinstance(recipe := lower(step), Refusal):
            raise Refused(f"{where}: {recipe.reason}")
        recipes.append(recipe)

    def emit(b: Lowering, arguments: Sequence[View | None]) -> list[View | None]:
        _bind(b, graph.inputs, arguments)
        b.emit(steps, recipes)
        return _views(b, graph.outputs)

    return emit


def _restart(b: Lowering, *graphs: Graph) -> None:
    """LiteRT resets a subgraph's variable tensors each time that it allocates the subgraph."""
    for value in (value for graph in graphs for value in graph.variable_tensors):
        state = b.state(value, b.runtime.variable_tensor(value))
        fill = constant(initial_fill(value) - zero_point(value), state.buffer.type)
        b.add(Elementwise(state, fill))


def _register(value: Value) -> View:
    """A buffer that several paths or turns write."""
    view = like(buffer_for(value), stored_shape(value))
    view.buffer.is_mutable = True
    return view


@rule(Call, takes=("empty",))
def _call(step: Step, op: Call) -> Emit:
    if op.chain is None:
        return _loop(step, op) if isinstance(op, While) else _branch(step, op)
    bodies = [_body(graph) for graph in op.chain]

    def emit(b: Lowering) -> None:
        views, allocated_for = _views(b, op.arguments(step)), None
        for graph, body in zip(op.chain or (), bodies, strict=True):
            if (shapes := [value.shape for value in graph.inputs]) != allocated_for:
                allocated_for = shapes
                _restart(b, graph)
            views = body(b, views)
        _bind(b, step.outputs, views)

    return emit


def _branch(step: Step, op: Call) -> Emit:
    assert isinstance(op, If)
    then, otherwise = _body(op.then), _body(op.otherwise)

    def emit(b: Lowering) -> None:
        arguments, skip, end = _views(b, op.arguments(step)), Label(), Label()
        results = [None if output.is_constant else _register(output) for output in step.outputs]
        _restart(b, op.then, op.otherwise)
        b.add(Jump(skip, unless=b.view(step.input())))
        endings: list[list[Item]] = [[Jump(end), skip], [end]]
        for body, after in zip((then, otherwise), endings, strict=True):
            for result, view in zip(results, body(b, arguments), strict=True):
                if result and view:
                    b.assign(result, view)
            for item in after:
                b.add(item)
        _bind(b, step.outputs, results)

    return emit


def _loop(step: Step, op: While) -> Emit:
    cond, body = _body(op.cond), _body(op.body)

    def emit(b: Lowering) -> None:
        carried, start, end = _views(b, step.operands), Label(), Label()
        changing = {}
        for i, view in enumerate(carried):
            if view and not op.invariant[i]:
                carried[i] = changing[i] = _register(step.input(i))
                b.assign(changing[i], view)
        _restart(b, op.cond, op.body)
        b.add(start)
        b.add(Jump(end, unless=cond(b, carried)[0]))
        # By way of copies, as one result may be a view of what another overwrites.
        results = {
            i: b.copy(view) for i, view in enumerate(body(b, carried)) if view and i in changing
        }
        for i, view in results.items():
            b.assign(changing[i], view)
        b.add(Jump(start))
        b.add(end)
        _bind(b, step.outputs, carried)

    return emit


@rule(ReadVariable, AssignVariable)
def _variable(step: Step, op: ReadVariable | AssignVariable) -> Emit:
    variable = op.static
    require(variable and variable.is_initialised, "it takes variables that are set at load")
    assert variable is not None
    value = step.output if isinstance(op, ReadVariable) else step.input(1)
    require((value.type, value.shape) == (variable.type, variable.shape), "its variable differs")

    def emit(b: Lowering) -> None:
        state = b.state(value, b.runtime.variable(variable))
        if isinstance(op, ReadVariable):
            b.bind(value, b.copy(state))
        else:
            b.copy_out(value, state)

    return emit

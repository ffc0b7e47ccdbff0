"""One pass over a subgraph that validates its nodes, infers shapes and folds constants."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace

import numpy as np

from litelower_lowering.analysis.accelerators import accelerator_of
from litelower_lowering.analysis.cautions import check_joins
from litelower_lowering.analysis.folding import Folder
from litelower_lowering.analysis.validation import check_signature, paired, resolve
from litelower_lowering.ir import limits
from litelower_lowering.ir.definition import operators
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.values import Value, check_size, declare
from litelower_lowering.ir.variables import Variables
from litelower_lowering.runtime import variable_key
from litelower_models.diagnostics import Code, Diagnostic, Fault, ModelError, brackets
from litelower_models.format.calls import check_node_count
from litelower_models.graph import ABSENT, Model, Node, Shape, Tensor

TENSOR_INDEX = Code(
    "tensor-index", "error", "A node or a subgraph refers to a tensor that does not exist."
)
DATA_FLOW = Code(
    "data-flow",
    "error",
    "Every tensor that is read must be an input, a constant, a variable or the output of one "
    "earlier node, and nothing else may be written. A cycle breaks this rule.",
)
SUBGRAPH_CALL = Code(
    "subgraph-call",
    "error",
    "A node calls a subgraph that does not exist, that is already running, or whose inputs or "
    "outputs differ in number or type from the node's.",
)
DYNAMIC_SHAPE = Code(
    "dynamic-shape",
    "warning",
    "The node's output shape depends on run-time values, so it is checked at each call. The node "
    "where that begins runs by its NumPy definition, which is slower. Those after it run compiled "
    "for their declared shapes, and for any call that is large enough to repay compiling.",
)
UNKNOWN_OPERATOR = Code(
    "unknown-operator",
    "note",
    "litelower has no definition of this operator, so it cannot validate or delegate the node. "
    "LiteRT's own kernel runs it, if there is one.",
)


_MOST_UNROLLED_NODES = 30_000  # for one model, abandoned attempts included


class Analysis:
    """What the subgraphs of one model share while they are analysed."""

    def __init__(self, model: Model, variables: Variables | None = None) -> None:
        self.model = model
        self.folder = Folder()
        self.variables = variables or Variables()
        self.entries: dict[int, Graph] = {}  # the subgraphs that a user can call, by index
        self.initialisers: list[Graph] = []  # to be run before the first call
        self.is_resized = False  # the user changed an input's shape
        self.unrolling_budget = _MOST_UNROLLED_NODES
        self.steps_made = 0
        self._callers: list[int] = []

    def entry(self, index: int, input_shapes: Mapping[int, Shape] | None = None) -> Graph:
        """Analyse a subgraph that the user calls. `input_shapes` is keyed by tensor index."""
        return self._walk(index, None, input_shapes or {})

    def call(self, index: int, arguments: Sequence[Value]) -> Graph:
        """Analyse a subgraph for a node that passes it `arguments`, constant ones included."""
        if not 0 <= index < len(self.model.subgraphs):
            raise Fault(SUBGRAPH_CALL, f"it calls subgraph {index} of {len(self.model.subgraphs)}")
        if index in self._callers:
            raise Fault(SUBGRAPH_CALL, f"it calls subgraph {index}, which is already running")
        if len(self._callers) > limits.DEEPEST_NESTING:
            message = f"subgraphs nest deeper than the limit of {limits.DEEPEST_NESTING}"
            raise Fault(limits.LIMIT_EXCEEDED, message)
        if len(arguments) != (count := len(self.model.subgraphs[index].inputs)):
            message = f"it passes {len(arguments)} inputs to subgraph {index}, which takes {count}"
            raise Fault(SUBGRAPH_CALL, message)
        return self._walk(index, arguments, {})

    def adjust(self, step: Step) -> None:
        """A subclass may change a node here, once its inputs are known and before it is checked."""

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Constants that are folded in here do not count if an exception abandons them."""
        folder = copy(self.folder)
        try:
            yield
        except Exception:
            self.folder = folder
            raise

    def _walk(
        self, index: int, arguments: Sequence[Value] | None, shapes: Mapping[int, Shape]
    ) -> Graph:
        self.steps_made += len(self.model.subgraphs[index].nodes) + 1
        check_node_count(self.steps_made)
        self._callers.append(index)
        try:
            return _Walk(self, index).run(arguments, shapes)
        finally:
            self._callers.pop()


class _Walk:
    def __init__(self, analysis: Analysis, index: int) -> None:
        self._analysis = analysis
        self._subgraph = analysis.model.subgraphs[index]
        self._graph = Graph(index)
        self._defined: set[int] = set()
        self._written = {tensor for node in self._subgraph.nodes for tensor in node.outputs}
        # An accelerator's program lists its working memory as inputs that nothing writes.
        self._scratch = {i for n in self._subgraph.nodes if accelerator_of(n) for i in n.inputs}
        self._unmarked_state = _basic_lstm_state(self._subgraph.nodes) - self._written
        # Tensors whose fault has been reported. Their users are not judged, so it is told once.
        self._broken: set[Value] = set()
        self._held: dict[Value, list[Diagnostic]] = {}  # an input's faults, for its first reader

    def run(self, arguments: Sequence[Value] | None, shapes: Mapping[int, Shape]) -> Graph:
        graph, faults = self._graph, list[Diagnostic]()
        graph.inputs = tuple(self._input(index, shapes) for index in self._subgraph.inputs)
        for index in shapes.keys() - self._defined:  # variable tensors are resized with a batch
            state = self._value(index, faults)
            state.shape, state.resized = shapes[index], shapes[index] != state.shape
        for parameter, argument in zip(graph.inputs, arguments or (), strict=False):
            if parameter not in self._broken:
                _bind(parameter, argument)
        graph.steps = [self._step(*entry) for entry in enumerate(self._subgraph.nodes)]
        graph.outputs = tuple(self._read(index, faults) for index in self._subgraph.outputs)
        faults += [fault for held in self._held.values() for fault in held]
        graph.diagnostics = [replace(fault, subgraph=graph.index) for fault in faults]
        graph.diagnostics += self._analysis.model.warnings if graph.index == 0 else ()
        check_joins(graph)
        graph.is_sound = not faults and all(map(_is_sound, graph.steps))
        return graph

    def _value(self, index: int, faults: list[Diagnostic]) -> Value:
        """The tensor at `index`, or a stand-in if it is ill-formed."""
        if (value := self._graph.values.get(index)) is not None:
            return value
        tensors = self._subgraph.tensors
        exists = 0 <= index < len(tensors)
        try:
            if not exists:
                message = f"it refers to tensor {index}, but the subgraph has {len(tensors)}"
                raise Fault(TENSOR_INDEX, message, tensor=index)
            value = declare(self._graph.index, index, tensors)
            if index in self._unmarked_state and not value.is_constant:
                value.tensor = replace(value.tensor, is_variable=True)
        except Fault as fault:
            faults.append(fault.diagnostic)
            stand_in = Tensor(tensors[index].name if exists else "", "float32", ())
            value = Value(self._graph.index, index, stand_in, "float32", ())
            self._broken.add(value)
        if exists:
            self._graph.values[index] = value
        return value

    def _input(self, index: int, shapes: Mapping[int, Shape]) -> Value:
        faults: list[Diagnostic] = []
        value = self._value(index, faults)
        if index in self._defined:
            faults.append(DATA_FLOW(f"tensor {index} is listed twice as an input", tensor=index))
        self._defined.add(index)
        value.source = None  # converters may leave sample data in an input
        value.resized = shapes.get(index, value.shape) != value.shape
        self._analysis.is_resized |= value.resized
        value.shape = shapes.get(index, value.shape)
        self._check_size(value, faults)
        self._held.setdefault(value, []).extend(faults)
        return value

    def _check_size(self, value: Value, faults: list[Diagnostic]) -> None:
        try:
            check_size(value)
        except Fault as fault:
            fault.prefix(f'tensor {value.index} "{value.tensor.name}" ', value.index)
            faults.append(fault.diagnostic)
            self._broken.add(value)

    def _read(self, index: int, faults: list[Diagnostic]) -> Value:
        value = self._value(index, faults)
        faults += self._held.pop(value, ())
        if index in self._defined or value.is_constant or value in self._broken:
            return value
        if value.is_variable:
            self._check_size(value, faults)
        elif index in self._written:
            faults.append(DATA_FLOW(f"it reads {value} before it is written", tensor=index))
        elif index in self._scratch:
            self._check_size(value, faults)
        elif value.size:
            message = f"it reads {value}, which has no data and which no node writes"
            faults.append(DATA_FLOW(message, tensor=index))
            self._broken.add(value)
        else:  # an empty constant has no buffer
            self._check_size(value, faults)
            value.source = lambda: np.empty(value.shape, value.dtype)
        return value

    def _write(self, index: int, faults: list[Diagnostic]) -> Value:
        value = self._value(index, faults)
        if index in self._defined or value.is_constant:
            what = "a constant" if value.tensor.data is not None else "already written"
            faults.append(DATA_FLOW(f"it writes {value}, which is {what}", tensor=index))
            return replace(value)
        self._defined.add(index)
        return value

    def _step(self, index: int, node: Node) -> Step:
        step, faults = Step(self._graph.index, index, node, self._analysis), list[Diagnostic]()
        step.inputs = tuple(None if i == ABSENT else self._read(i, faults) for i in node.inputs)
        step.outputs = tuple(self._write(i, faults) for i in node.outputs)
        step.intermediates = tuple(self._value(i, faults) for i in node.intermediates)
        step.state = _own_state(step)
        step.definition = operators().get((node.op, node.is_custom))
        is_resized = any(value.resized for value in step.operands)
        for output in step.outputs:
            output.resized = is_resized
        faults += [node.problem] if node.problem else []
        is_judged = not faults and self._broken.isdisjoint((*step.inputs, *step.outputs))
        if is_judged:
            self._analysis.adjust(step)
            try:
                self._judge(step)
            except Fault as fault:
                finding, is_blamed = fault.diagnostic, is_resized and self._analysis.is_resized
                faults.append(_blame_resize(step, finding) if is_blamed else finding)
            except ModelError as error:
                if error.diagnostics[0].node is None:  # a limit of the whole model
                    raise
                faults += error.diagnostics
        else:
            step.verdict = "foreign"
        if faults:
            step.verdict, step.op = "invalid", None
            for finding in faults:
                step.report(finding)
        if not is_judged or not _is_sound(step):
            # Later nodes go on with the declared shapes, where those can be trusted.
            self._broken.update(output for output in step.outputs if not is_declared(output))
        return step

    def _judge(self, step: Step) -> None:
        if step.definition is None:
            kind = "custom operator" if step.node.is_custom else "operator"
            step.report(UNKNOWN_OPERATOR(f"litelower has no definition of the {kind} {step.name}"))
            step.verdict = "foreign"
        else:
            check_signature(step, step.definition)
        cause = _dynamic_cause(step)
        if step.definition is None or (cause and step.verdict == "foreign"):
            for output in step.outputs:
                check_size(output)
                if cause or not is_declared(output):
                    output.dynamic = cause or f"the host's result for node {step.index} {step.name}"
            return
        if cause and not step.definition.takes_dynamic:
            for output in step.outputs:
                output.dynamic = cause
        else:
            resolve(step)
            if step.verdict == "foreign":
                return
            if not cause and self._analysis.folder.fold(step):
                step.verdict = "folded"
        cause = cause or next((output.dynamic for output in step.outputs if output.dynamic), None)
        if cause:
            step.verdict = "dynamic"
            fix = "make that a constant, or give the model fixed shapes when converting it"
            step.report(DYNAMIC_SHAPE(f"its shapes depend on {cause}", fix=fix))


def _basic_lstm_state(nodes: Sequence[Node]) -> set[int]:
    """That kernel predates variable tensors, and keeps its state in two of its plain inputs."""
    return {
        tensor
        for node in nodes
        if node.op == "LSTM" and node.options and node.options.fields.get("kernel_type")
        for tensor in node.inputs[1::3][:2]
    }


def _own_state(step: Step) -> tuple[Hashable, ...]:
    """The state that can be told without the definition, which adds variables and bodies."""
    keys = [variable_key(value) for value in (*step.operands, *step.outputs) if value.is_variable]
    return tuple(dict.fromkeys(keys))


def _is_sound(step: Step) -> bool:
    return step.verdict != "invalid" and all(body.is_sound for body in step.bodies)


def _bind(parameter: Value, argument: Value) -> None:
    if parameter.type != argument.type:
        message = f"it passes {argument} to subgraph {parameter.subgraph}, which takes {parameter}"
        raise Fault(SUBGRAPH_CALL, message, tensor=argument.index)
    parameter.resized = argument.resized or parameter.shape != argument.shape
    parameter.shape, parameter.dynamic = argument.shape, argument.dynamic
    if not parameter.is_variable:
        parameter.source = argument.source


def is_declared(value: Value) -> bool:
    """Whether the file fixes this tensor's shape."""
    tensor = value.tensor
    is_open = -1 in (tensor.shape_signature or ())
    return not value.resized and not is_open and (bool(tensor.shape) or tensor.has_rank)


def _dynamic_cause(step: Step) -> str | None:
    for value in step.operands:
        if value.dynamic:
            return value.dynamic
    for operand, static in paired(step) if step.definition else ():
        if operand.static and static is not None and not static.is_constant:
            return (
                f"the {operand.name} of node {step.index} {step.name}, tensor {static.index} "
                f'"{static.tensor.name}", which is known only at run time'
            )
    return None


def _blame_resize(step: Step, finding: Diagnostic) -> Diagnostic:
    """Name what still has the size from before the user resized an input."""
    pins = [value for value in step.operands if value.is_constant and not value.resized]
    pins = pins or [value for value in step.operands if value.is_variable]
    if not pins:
        holder = "this node's options keep" if step.name == "RESHAPE" else "another input keeps"
        return replace(finding, fix=f"an input was resized, but {holder} the old size")
    pin = pins[0]
    is_target = pin.is_constant and pin.type.startswith("int") and pin.rank == 1 and not pin.quant
    holds = f"holds {brackets(pin.ints())}" if is_target else f"has the shape {brackets(pin.shape)}"
    fix = (
        f"an input was resized, but {'constant' if pin.is_constant else 'variable'} tensor "
        f'{pin.index} "{pin.tensor.name}" {holds} and pins the old size; restore that size, '
        "or convert the model for the new one"
    )
    return replace(finding, fix=fix, tensor=pin.index)

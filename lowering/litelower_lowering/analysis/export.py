"""Write validated nodes as a small model with static shapes and canonical options."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from litelower_lowering.analysis.walk import SUBGRAPH_CALL
from litelower_lowering.ir.boundary import inputs_of, outputs_of
from litelower_lowering.ir.steps import Consumer, Step
from litelower_lowering.ir.values import Quant, Value
from litelower_models.diagnostics import ModelError
from litelower_models.format import schema, storage
from litelower_models.format.calls import called_subgraphs
from litelower_models.graph import (
    ABSENT,
    Array,
    Model,
    Node,
    Options,
    Quantization,
    Shape,
    Subgraph,
    Tensor,
)


@dataclass(frozen=True, eq=False)
class Spec(Consumer):
    """A node to be written. It refers to values, which get their tensor indices on export."""

    op: str
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...]
    options: Options | None = None
    is_custom: bool = False
    custom_options: bytes = b""
    intermediates: tuple[Value, ...] = ()
    version: int = 1

    def option(self, field: str, default: Any = 0) -> Any:
        return self.options.fields.get(field, default) if self.options else default


def new_value(
    shape: Shape,
    type: str,
    quant: Quant | None = None,
    source: Array | Callable[[], Array] | None = None,
) -> Value:
    """A value that is not in the user's file."""
    return Value(0, ABSENT, Tensor("", type, shape, has_rank=True), type, shape, quant, source)


def indices(values: ArrayLike) -> Value:
    """An int32 constant, such as a shape or a list of axes."""
    array = np.asarray(values, np.int32)
    return new_value(array.shape, "int32", source=array)


def reshape(data: Value, output: Value) -> Spec:
    if output.shape:
        return Spec("RESHAPE", (data, indices(output.shape)), (output,))
    # An empty shape tensor has no buffer, so LiteRT would not see it as a constant.
    return Spec("RESHAPE", (data,), (output,), schema.make_options("ReshapeOptions", new_shape=()))


def canonical(step: Step) -> Spec:
    """The node as validation understood it, with nothing left for another reader to guess."""
    node, definition = step.node, step.definition
    if step.name == "RESHAPE" and not node.is_custom:
        if step.op is not None and not step.output.dynamic:
            return reshape(step.input(), step.output)
        if len(step.operands) == 2:
            return Spec("RESHAPE", step.inputs, step.outputs)
    options = node.options
    if definition:
        options = Options(definition.options, dict(step.options)) if definition.options else None
    elif options and options.table.startswith(("unknown ", "unreadable ")):
        options = None
    return Spec(
        node.op,
        step.inputs[: len(node.inputs)],
        step.outputs,
        options,
        node.is_custom,
        node.custom_options,
        step.intermediates,
        # A version only tells which runtimes are too old, so a defined node needs no higher one.
        schema.OLDEST_VERSIONS.get(node.op, 1) if definition else node.version,
    )


def export_steps(
    steps: Sequence[Step],
    inputs: Sequence[Value] | None = None,
    outputs: Sequence[Value] | None = None,
) -> Model:
    """A model of `steps`, which are of one graph and in execution order.

    Folded values become constants. The inputs and outputs are by default the steps' boundary.
    """
    specs = [canonical(step) for step in steps]
    return export_specs(specs, inputs, outputs, steps[0].analysis.model if steps else None)


def export_specs(
    specs: Sequence[Spec],
    inputs: Sequence[Value] | None = None,
    outputs: Sequence[Value] | None = None,
    origin: Model | None = None,
) -> Model:
    """Like `export_steps`. Subgraphs that the nodes call are copied from `origin` as they are."""
    inputs = inputs_of(specs) if inputs is None else inputs
    outputs = outputs_of(specs) if outputs is None else outputs
    exporter = _Exporter({*inputs, *(value for spec in specs for value in spec.outputs)}, origin)
    graph = exporter.graph
    graph.inputs = exporter.tensors(inputs)
    graph.nodes = [exporter.node(spec) for spec in specs]
    graph.outputs = exporter.tensors(outputs)
    return exporter.model


def add_tensor(
    graph: Subgraph, value: Value, *, keep_sparse: bool = False, is_computed: bool = False
) -> int:
    """Declare a value in `graph`, after any tables of its blocks, and return its index."""
    tensor = Tensor(value.tensor.name, value.type, value.shape, is_variable=value.is_variable)
    tensor.has_rank, tensor.variants = not value.dynamic or bool(value.shape), value.tensor.variants
    if value.dynamic and value.shape:
        tensor.shape_signature = (-1,) * value.rank
    if keep_sparse:
        tensor.data, tensor.sparsity = value.tensor.data, value.tensor.sparsity
    elif value.is_constant and not is_computed and value.size:
        tensor.data = storage.encode(value.array, value.type)
    if value.quant:
        tensor.quantization = _quantization(graph, value.quant, has_block_shape(value))
    graph.tensors.append(tensor)
    return len(graph.tensors) - 1


def has_block_shape(value: Value) -> bool:
    """LiteRT's reference kernels need one, and its GPU delegate crashes on one. A tensor keeps its
    own form, so that a part of a model fares as the whole does."""
    details = value.tensor.quantization and value.tensor.quantization.details
    return bool(details and details.fields.get("block_shape"))


def _quantization(graph: Subgraph, quant: Quant, is_shaped: bool) -> Quantization:
    if not quant.block:
        return Quantization(quant.scales, quant.zero_points, quant.axis or 0)

    def table(array: Array) -> int:
        return add_tensor(graph, new_value(array.shape, array.dtype.name, source=array))

    details = schema.make_options(
        "BlockwiseQuantization",
        scales=table(quant.scales),
        zero_points=table(quant.zero_points) if quant.zero_points.any() else ABSENT,
        block_size=quant.block,
        block_shape=(*[1] * (quant.scales.ndim - 1), quant.block) if is_shaped else None,
    )
    return Quantization(np.empty(0, np.float32), np.empty(0, np.int64), details=details)


class _Exporter:
    def __init__(self, computed: set[Value], origin: Model | None) -> None:
        self.graph = Subgraph(name="main")
        self.model = Model([self.graph], description="litelower")
        self._computed, self._origin = computed, origin
        self._tensors: dict[tuple[Value, bool], int] = {}
        self._subgraphs: dict[int, int] = {}

    def node(self, spec: Spec) -> Node:
        return Node(
            spec.op,
            self.tensors(spec.inputs, keep_sparse=spec.op == "DENSIFY"),
            self.tensors(spec.outputs),
            self._with_subgraphs(spec.options),
            spec.is_custom,
            spec.custom_options,
            self.tensors(spec.intermediates),
            spec.version,
        )

    def tensors(self, values: Iterable[Value | None], keep_sparse: bool = False) -> tuple[int, ...]:
        return tuple(ABSENT if v is None else self._index(v, keep_sparse) for v in values)

    def _index(self, value: Value, keep_sparse: bool) -> int:
        key = value, keep_sparse and value.tensor.sparsity is not None
        if key not in self._tensors:
            self._tensors[key] = add_tensor(
                self.graph, value, keep_sparse=key[1], is_computed=value in self._computed
            )
        return self._tensors[key]

    def _with_subgraphs(self, options: Options | None) -> Options | None:
        called = called_subgraphs(options)
        if options is None or not called:
            return options
        renumbered = {
            field: tuple(map(self._copy, old)) if isinstance(old, tuple) else self._copy(old)
            for field, old in called.items()
        }
        return Options(options.table, options.fields | renumbered)

    def _copy(self, index: int) -> int:
        if self._origin is None or not 0 <= index < len(self._origin.subgraphs):
            raise ModelError([SUBGRAPH_CALL(f"it calls subgraph {index}, which does not exist")])
        if index not in self._subgraphs:
            copy = replace(self._origin.subgraphs[index])
            self._subgraphs[index] = len(self.model.subgraphs)
            self.model.subgraphs.append(copy)
            copy.nodes = [replace(n, options=self._with_subgraphs(n.options)) for n in copy.nodes]
        return self._subgraphs[index]

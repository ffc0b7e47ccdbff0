"""What recurrent operators share: sequences, directions, weights and state."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from litelower_lowering.analysis.validation import OPERAND_COUNT, OPERAND_TYPE, paired
from litelower_lowering.ir.definition import Kernel, Op, Result
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.quant.dynamic_range import quantize_rows, signed
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Code, Fault, brackets
from litelower_models.graph import Array, Shape

RECURRENT_LAYER = Code(
    "recurrent-layer",
    "error",
    "A recurrent node's weights, biases and state must agree in size with each other and with its "
    "input, and its state must be held in variable tensors.",
)

WEIGHT_TYPES = ("float32", "int8", "uint8")

Read = Callable[[Value], Array]  # the elements of one of the node's inputs
Product = Callable[[Array], Array]
# Takes sequences as [steps, batch, features], updates the state in place, and returns a sequence.
Advance = Callable[[Read], Array]


@dataclass(frozen=True)
class Layer:
    """One direction of a recurrent node."""

    input: Value
    aux_input: Value | None
    hidden: Value  # the variable tensor that holds the last output
    units: int  # the size of each output
    backwards: bool
    # With 8-bit weights and float activations: whether rows are quantized with a zero point.
    asymmetric: bool

    def prepare(self, read: Read) -> Advance:
        """Do all that depends only on the weights."""
        raise NotImplementedError

    def order(self, steps: int) -> range:
        return range(steps)[:: -1 if self.backwards else 1]


_Layer = TypeVar("_Layer", bound=Layer)


@dataclass(frozen=True)
class Recurrent(Op, Generic[_Layer]):
    """Its input is [batch, features], or a sequence with a third axis for time."""

    layers: tuple[_Layer, ...]  # forwards, and then backwards if there are two
    time_major: bool
    merged: bool  # the layers' outputs are joined along the last axis

    def infer(self, step: Step) -> Sequence[Result]:
        data, units = step.input(), [layer.units for layer in self.layers]
        sizes = [sum(units)] if self.merged else units
        return [Result((*data.shape[:-1], size), data.type) for size in sizes]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        sequences = {value for layer in self.layers for value in (layer.input, layer.aux_input)}
        is_single = step.input().rank == 2
        axes = (0, 1, 2) if self.time_major or is_single else (1, 0, 2)

        def prepare(read: Read) -> list[Advance]:
            return [layer.prepare(read) for layer in self.layers]

        prepared = prepare(lambda value: value.array) if _has_fixed_weights(step) else None

        def run(*inputs: Array) -> Sequence[Array]:
            arrays = dict(zip(step.inputs, inputs, strict=True))

            def read_sequence(value: Value) -> Array:
                if value not in sequences:
                    return arrays[value]
                return arrays[value][None] if is_single else arrays[value].transpose(axes)

            results = [
                advance(read_sequence) for advance in prepared or prepare(arrays.__getitem__)
            ]
            if self.merged:
                results = [np.concatenate(results, -1)]
            return [result[0] if is_single else result.transpose(axes) for result in results]

        return run

    def describe(self) -> str:
        return " and ".join(f"{layer.units} units" for layer in self.layers)


def _has_fixed_weights(step: Step) -> bool:
    return all(
        value is None or value.is_constant or operand.name.endswith(("input", "state"))
        for operand, value in paired(step)
    )


def batch_of(step: Step) -> int:
    data = step.input()
    return data.shape[data.rank == 3 and bool(step.options["time_major"])]


def name_of(step: Step, position: int) -> str:
    return paired(step)[position][0].name


def expect(step: Step, position: int, shape: Shape, types: Collection[str]) -> Value:
    """An input that must be present, with this shape and one of these types."""
    value = step.inputs[position]
    if value is None:
        message = f"input {position}, the {name_of(step, position)}, is left out"
        raise Fault(OPERAND_COUNT, message)
    if value.type not in types:
        message = f"the {name_of(step, position)}, {value}, must be {' or '.join(types)} here"
        raise Fault(OPERAND_TYPE, message, tensor=value.index)
    if value.shape != shape:
        message = f"the {name_of(step, position)}, {value}, must have the shape {brackets(shape)}"
        raise Fault(RECURRENT_LAYER, message, tensor=value.index)
    return value


def expect_if(
    is_used: bool, step: Step, position: int, shape: Shape, types: Collection[str]
) -> Value | None:
    """An input that comes and goes with others."""
    if is_used:
        return expect(step, position, shape, types)
    if (value := step.inputs[position]) is not None:
        message = f"it has the {name_of(step, position)}, but not the inputs that go with that"
        raise Fault(RECURRENT_LAYER, message, tensor=value.index)
    return None


def expect_state(step: Step, position: int, shape: Shape, tensor_type: str) -> Value:
    """A variable tensor with as many elements as `shape`."""
    value = step.inputs[position]
    is_fitting = value is not None and value.size == shape[0] * shape[1]
    value = expect(step, position, value.shape if value and is_fitting else shape, (tensor_type,))
    if not value.is_variable:
        message = f"the {name_of(step, position)}, {value}, must be a variable tensor"
        raise Fault(RECURRENT_LAYER, message, tensor=value.index, fix="convert the model again")
    return value


def check_weight_scales(*weights: Value | None) -> None:
    """For weights that meet float activations."""
    for value in weights:
        if value is not None and value.type != "float32":
            value.per_channel(0)


def second_input(step: Step, position: int, *, has_weights: bool) -> tuple[Value, Value | None]:
    """The backward layer's input, and the auxiliary input of both layers.

    An auxiliary input without weights of its own is what the backward layer reads instead.
    """
    data, aux = step.input(), step.inputs[position]
    if aux is None and not has_weights:
        return data, None
    features = aux.shape[-1] if aux and has_weights else data.shape[-1]
    aux = expect(step, position, (*data.shape[:2], features), (data.type,))
    return (data, aux) if has_weights else (aux, None)


def product(weights: Sequence[Value], read: Read, *, asymmetric: bool) -> Product:
    """Multiplies float rows by several matrices at once, and joins the results."""
    if weights[0].type == "float32":
        matrix = np.concatenate([read(each) for each in weights]).T
        return lambda rows: rows @ matrix
    matrix = np.concatenate([signed(read(each)) for each in weights]).T.astype(np.float32)
    scales = np.concatenate(
        [np.resize(each.per_channel(0).scales, each.shape[0]) for each in weights]
    )

    def multiply(rows: Array) -> Array:
        steps, row_scales = quantize_rows(rows, asymmetric=asymmetric)
        return np.asarray((steps @ matrix) * (row_scales * scales))

    return multiply

"""The LSTM operators: where each finds its layers among its inputs, and what those must be."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Self

from litelower_lowering.analysis.validation import (
    OPERAND_COUNT,
    OPERAND_RANK,
    OPTION_ENUM,
    UNSUPPORTED_TYPE,
    leave_to_host,
)
from litelower_lowering.ir.definition import FLOAT, Op, Operand, operator
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.fused_activation import Activation
from litelower_lowering.ops.recurrent.lstm_basic import BasicLstm
from litelower_lowering.ops.recurrent.lstm_integer import IntegerLstmLayer
from litelower_lowering.ops.recurrent.lstm_layer import GATES, Gate, LstmLayer
from litelower_lowering.ops.recurrent.sequences import (
    RECURRENT_LAYER,
    WEIGHT_TYPES,
    Recurrent,
    batch_of,
    check_weight_scales,
    expect,
    expect_if,
    expect_state,
    name_of,
    second_input,
)
from litelower_models.diagnostics import Fault

# Offsets from a layer's first weights.
_RECURRENT, _PEEPHOLE, _BIAS, _PROJECTION = 4, 8, 11, 15
_PEEPHOLES = ("input", "forget", "output")
_BASIC_KERNEL = 1
_INTERMEDIATES = 5
_INTERMEDIATES_OF_8_BIT_GATES = 12


class _Places(NamedTuple):
    """Where each group of a layer's inputs begins."""

    weights: int
    state: int
    norms: int | None = None
    aux_weights: int | None = None


def _optional(*names: str) -> list[Operand]:
    """Which inputs are needed, and their types, depend on the layer's form."""
    return [Operand(name, None, optional=True) for name in names]


def _weights(side: str = "") -> list[Operand]:
    return _optional(
        *(f"{side}input-to-{gate} weights" for gate in GATES),
        *(f"{side}recurrent-to-{gate} weights" for gate in GATES),
        *(f"{side}cell-to-{gate} weights" for gate in _PEEPHOLES),
        *(f"{side}{gate} gate bias" for gate in GATES),
        f"{side}projection weights",
        f"{side}projection bias",
    )


def _state(side: str = "") -> list[Operand]:
    return _optional(f"{side}output state", f"{side}cell state")


_ONE_WAY = (*_weights(), *_state(), *_optional(*(f"{gate} layer norm weights" for gate in GATES)))
_SIDES = ("forward ", "backward ")


@operator(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    Operand("input", ("float32", "int8"), rank=3),
    *_ONE_WAY,
    options="UnidirectionalSequenceLSTMOptions",
    options_required=True,
    stateful=True,
)
@dataclass(frozen=True)
class Lstm(Recurrent[LstmLayer]):
    @classmethod
    def parse(cls, step: Step) -> Self:
        layer = _layer(step, _Places(1, 18, norms=20), step.input())
        if layer.input.type == "int8":
            layer = _as_integer(step, layer)
        return cls((layer,), step.options.get("time_major", False), merged=False)


@operator(
    "BIDIRECTIONAL_SEQUENCE_LSTM",
    Operand("input", FLOAT, rank=3),
    *(operand for side in _SIDES for operand in _weights(side)),
    *(operand for side in _SIDES for operand in _state(side)),
    Operand("auxiliary input", FLOAT, rank=3, optional=True),
    *_optional(*(f"{side}auxiliary-to-{gate} weights" for side in _SIDES for gate in GATES)),
    outputs=None,
    options="BidirectionalSequenceLSTMOptions",
    options_required=True,
    stateful=True,
)
@dataclass(frozen=True)
class BidirectionalLstm(Lstm):
    @classmethod
    def parse(cls, step: Step) -> Self:
        backward_input, aux = second_input(step, 39, has_weights=step.inputs[41] is not None)
        layers = (
            _layer(step, _Places(1, 35, aux_weights=40), step.input(), aux),
            _layer(step, _Places(18, 37, aux_weights=44), backward_input, aux),
        )
        return cls(layers, step.options["time_major"], step.options["merge_outputs"])


@operator(
    "LSTM",
    Operand("input", ("float32", "int8", "uint8"), rank=2),
    *_ONE_WAY,
    outputs=None,
    options="LSTMOptions",
    options_required=True,
    stateful=True,
)
class _EitherKernel(Op):
    """One opcode stands for two operators, and an option tells which."""

    @classmethod
    def parse(cls, step: Step) -> Op:
        if step.options["kernel_type"] != _BASIC_KERNEL:
            expect(step, 0, step.input().shape, ("float32", "int8"))
            return Lstm.parse(step)
        return BasicLstm.parse(step)


def _layer(step: Step, places: _Places, data: Value, aux: Value | None = None) -> LstmLayer:
    first, is_integer = places.weights, data.type == "int8"
    model = _matrix(step, first + 3, ("int8",) if is_integer else WEIGHT_TYPES)
    cells, matrix_types = model.shape[0], (model.type,)
    bias_types = ("int32",) if is_integer else FLOAT
    recurrent = step.inputs[first + _RECURRENT + 3]
    if recurrent and recurrent.rank == 1 and step.name.startswith("UNI") and not is_integer:
        units, recurrent_shape, recurrent_types = cells, recurrent.shape, FLOAT
        expect(step, first + _RECURRENT + 3, (cells,), FLOAT)
    else:
        units = _matrix(step, first + _RECURRENT + 3, matrix_types).shape[1]
        recurrent_shape, recurrent_types = (cells, units), matrix_types
    is_coupled = step.inputs[first] is None
    has_peepholes = step.inputs[first + _PEEPHOLE + 2] is not None
    has_norms = places.norms is not None and step.inputs[places.norms + 1] is not None

    def gate(name: str) -> Gate | None:
        number, is_used = GATES.index(name), name != "input" or not is_coupled

        def part(
            place: int | None, is_present: bool, shape: tuple[int, ...], types: tuple[str, ...]
        ) -> Value | None:
            if place is None:
                return None
            return expect_if(is_used and is_present, step, place + number, shape, types)

        weights = part(first, True, (cells, data.shape[-1]), matrix_types)
        aux_shape = (cells, aux.shape[-1] if aux else 0)
        aux_weights = part(places.aux_weights, aux is not None, aux_shape, matrix_types)
        recurrent = part(first + _RECURRENT, True, recurrent_shape, recurrent_types)
        place = None if name == "cell" else first + _PEEPHOLE + _PEEPHOLES.index(name) - number
        peephole = part(place, has_peepholes, (cells,), ("int16",) if is_integer else matrix_types)
        norm = part(places.norms, has_norms, (cells,), ("int16",) if is_integer else FLOAT)
        bias = part(first + _BIAS, True, (cells,), bias_types)
        check_weight_scales(weights, aux_weights, recurrent, peephole)
        if weights is None or recurrent is None or bias is None:
            return None
        return Gate(weights, aux_weights, recurrent, peephole, norm, bias)

    gates = {name: found for name in GATES if (found := gate(name))}
    place = first + _PROJECTION
    is_projected = step.inputs[place] is not None or units != cells
    projection = expect_if(is_projected, step, place, (units, cells), matrix_types)
    check_weight_scales(projection)
    has_bias = is_projected and step.inputs[place + 1] is not None
    state_types = ("int8", "int16") if is_integer else ("float32", "float32")
    return LstmLayer(
        input=data,
        aux_input=aux,
        gates=gates,
        projection=projection,
        projection_bias=expect_if(has_bias, step, place + 1, (units,), bias_types),
        hidden=expect_state(step, places.state, (batch_of(step), units), state_types[0]),
        cell=expect_state(step, places.state + 1, (batch_of(step), cells), state_types[1]),
        units=units,
        cells=cells,
        backwards=first > 1,
        asymmetric=step.options["asymmetric_quantize_inputs"],
        cell_clip=_clip(step, "cell_clip"),
        projection_clip=_clip(step, "proj_clip"),
        activation=Activation.parse(step, clamps_only=False),
    )


def _matrix(step: Step, position: int, types: tuple[str, ...]) -> Value:
    """An input that the sizes of the others are taken from."""
    value = step.inputs[position]
    value = expect(step, position, value.shape if value else (), types)
    if value.rank != 2:
        message = f"the {name_of(step, position)}, {value}, must have rank 2"
        raise Fault(OPERAND_RANK, message, tensor=value.index)
    return value


def _clip(step: Step, option: str) -> float:
    limit: float = step.options[option]
    if not limit >= 0:
        raise Fault(RECURRENT_LAYER, f"the option {option} is {limit:g}, but must be 0 or more")
    return limit


def _as_integer(step: Step, layer: LstmLayer) -> LstmLayer:
    count = len(step.intermediates)
    if count == _INTERMEDIATES_OF_8_BIT_GATES and step.name == "LSTM":
        message = "its gates are int8, but must be int16 to be delegated"
        leave_to_host(step, UNSUPPORTED_TYPE(message))
        return layer
    if count != _INTERMEDIATES:
        message = f"an int8 LSTM needs {_INTERMEDIATES} intermediate tensors, but it has {count}"
        raise Fault(OPERAND_COUNT, message)
    if layer.activation is not Activation.TANH:
        message = f"the activation is {layer.activation.name}, but must be TANH for int8"
        raise Fault(OPTION_ENUM, message)
    if len(step.outputs) != 1:
        return layer  # the count of outputs is reported next
    return IntegerLstmLayer.of(layer, step.intermediates, step.output)

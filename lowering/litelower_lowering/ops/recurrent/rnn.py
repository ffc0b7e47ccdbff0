"""Plain recurrent layers, and SVDF, whose state is a window of past inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np

from litelower_lowering.analysis.validation import OPTION_ENUM
from litelower_lowering.ir.definition import FLOAT, Operand, operator
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.contraction import real_weights
from litelower_lowering.ops.common.fused_activation import Activation
from litelower_lowering.ops.quant.fixed_point import (
    Multiplier,
    centred,
    saturate,
    scale_of,
    store,
    wide,
)
from litelower_lowering.ops.recurrent.sequences import (
    RECURRENT_LAYER,
    WEIGHT_TYPES,
    Advance,
    Layer,
    Read,
    Recurrent,
    batch_of,
    check_weight_scales,
    expect,
    expect_if,
    expect_state,
    product,
    second_input,
)
from litelower_models.diagnostics import Fault
from litelower_models.graph import Array


@dataclass(frozen=True)
class RnnLayer(Layer):
    """hidden = activation(input_weights @ input + recurrent_weights @ hidden + bias)"""

    input_weights: Value
    aux_weights: Value | None
    recurrent_weights: Value
    bias: Value
    activation: Activation

    def prepare(self, read: Read) -> Advance:
        from_input, from_hidden, from_aux = (
            weights and product([weights], read, asymmetric=self.asymmetric)
            for weights in (self.input_weights, self.recurrent_weights, self.aux_weights)
        )
        assert from_input and from_hidden
        bias = read(self.bias)

        def advance(read: Read) -> Array:
            outputs: Array = bias + from_input(read(self.input))
            if from_aux and self.aux_input:
                outputs += from_aux(read(self.aux_input))
            hidden = read(self.hidden).reshape(outputs.shape[1:])
            for time in self.order(len(outputs)):
                hidden[...] = self.activation.apply(outputs[time] + from_hidden(hidden))
                outputs[time] = hidden
            return outputs

        return advance


def _rnn_operands(side: str = "") -> tuple[Operand, ...]:
    return (
        Operand(f"{side}input weights", WEIGHT_TYPES, rank=2),
        Operand(f"{side}recurrent weights", WEIGHT_TYPES),
        Operand(f"{side}bias", FLOAT),
        Operand(f"{side}hidden state", FLOAT),
    )


def _rnn_layer(
    step: Step, first: int, data: Value, aux: Value | None = None, aux_position: int | None = None
) -> RnnLayer:
    units, types = step.input(first).shape[0], (step.input(1).type,)
    aux_shape = (units, aux.shape[-1] if aux else 0)
    layer = RnnLayer(
        input=data,
        aux_input=aux,
        input_weights=expect(step, first, (units, data.shape[-1]), types),
        aux_weights=expect_if(bool(aux), step, aux_position, aux_shape, types)
        if aux_position
        else None,
        recurrent_weights=expect(step, first + 1, (units, units), types),
        bias=expect(step, first + 2, (units,), FLOAT),
        hidden=expect_state(step, first + 3, (batch_of(step), units), "float32"),
        units=units,
        backwards=first > 1,
        asymmetric=step.options["asymmetric_quantize_inputs"],
        activation=Activation.parse(step, clamps_only=False),
    )
    check_weight_scales(layer.input_weights, layer.aux_weights, layer.recurrent_weights)
    return layer


@operator(
    "RNN",
    Operand("input", FLOAT, rank=2),
    *_rnn_operands(),
    options="RNNOptions",
    options_required=True,
    stateful=True,
)
@operator(
    "UNIDIRECTIONAL_SEQUENCE_RNN",
    Operand("input", FLOAT, rank=3),
    *_rnn_operands(),
    options="SequenceRNNOptions",
    options_required=True,
    stateful=True,
)
@dataclass(frozen=True)
class Rnn(Recurrent[RnnLayer]):
    @classmethod
    def parse(cls, step: Step) -> Self:
        layer = _rnn_layer(step, 1, step.input())
        return cls((layer,), step.options.get("time_major", False), merged=False)


@operator(
    "BIDIRECTIONAL_SEQUENCE_RNN",
    Operand("input", FLOAT, rank=3),
    *_rnn_operands("forward "),
    *_rnn_operands("backward "),
    Operand("auxiliary input", FLOAT, rank=3, optional=True),
    Operand("forward auxiliary weights", WEIGHT_TYPES, optional=True),
    Operand("backward auxiliary weights", WEIGHT_TYPES, optional=True),
    outputs=None,
    options="BidirectionalSequenceRNNOptions",
    options_required=True,
    stateful=True,
)
@dataclass(frozen=True)
class BidirectionalRnn(Rnn):
    @classmethod
    def parse(cls, step: Step) -> Self:
        backward_input, aux = second_input(step, 9, has_weights=step.inputs[10] is not None)
        layers = (
            _rnn_layer(step, 1, step.input(), aux, 10),
            _rnn_layer(step, 5, backward_input, aux, 11),
        )
        return cls(layers, step.options["time_major"], step.options["merge_outputs"])


@dataclass(frozen=True)
class SvdfLayer(Layer):
    """`hidden` is [batch, filters, memory]. Each call shifts one filtered input in at its end.

    An output is the sum of `rank` neighbouring filters' windows, weighted by `time_weights`.
    The integer form ignores the state's zero point and, as in LiteRT, applies no activation.
    """

    feature_weights: Value  # [filters, features]
    time_weights: Value  # [filters, memory]
    bias: Value | None
    rank: int
    activation: Activation
    output: Value
    to_state: Multiplier | None  # both are set for the integer form
    to_output: Multiplier | None

    def prepare(self, read: Read) -> Advance:
        if self.to_state and self.to_output:
            return self._prepare_integer(read, self.to_state, self.to_output)
        filtered = product([self.feature_weights], read, asymmetric=self.asymmetric)
        weights = real_weights(self.time_weights, read(self.time_weights))
        bias = read(self.bias) if self.bias else np.float32(0)

        def advance(read: Read) -> Array:
            sums = self._remember(filtered(read(self.input)[0]), read(self.hidden), weights)
            return self.activation.apply(sums + bias)[None]

        return advance

    def _prepare_integer(self, read: Read, to_state: Multiplier, to_output: Multiplier) -> Advance:
        matrix, weights = wide(read(self.feature_weights)).T, wide(read(self.time_weights))
        bias = read(self.bias) if self.bias else 0

        def advance(read: Read) -> Array:
            latest = saturate(to_state.scale(centred(read(self.input)[0], self.input) @ matrix), 16)
            sums = self._remember(latest, read(self.hidden), weights) + bias
            return store(to_output.scale(sums.astype(np.int32)), self.output)[None]

        return advance

    def _remember(self, latest: Array, state: Array, weights: Array) -> Array:
        window = state.reshape(*latest.shape, weights.shape[1])
        window[..., :-1] = window[..., 1:]
        window[..., -1] = latest
        sums = np.einsum("bfm,fm->bf", window, weights)
        return np.asarray(sums.reshape(len(sums), self.units, self.rank).sum(-1))


@operator(
    "SVDF",
    Operand("input", ("float32", "int8"), rank=2),
    Operand("feature weights", WEIGHT_TYPES, rank=2),
    Operand("time weights", (*WEIGHT_TYPES, "int16"), rank=2),
    Operand("bias", ("float32", "int32"), optional=True),
    Operand("state", ("float32", "int16")),
    options="SVDFOptions",
    options_required=True,
    stateful=True,
)
@dataclass(frozen=True)
class Svdf(Recurrent[SvdfLayer]):
    @classmethod
    def parse(cls, step: Step) -> Self:
        data, rank = step.input(), step.options["rank"]
        filters, memory = step.input(1).shape[0], step.input(2).shape[1]
        if rank <= 0 or filters % rank:
            message = f"the rank is {rank}, but must be a positive divisor of the {filters} filters"
            raise Fault(RECURRENT_LAYER, message)
        is_integer, kind = data.type == "int8", step.input(1).type
        types = ("int8", "int16", "int32", "int16") if is_integer else (kind, kind, *FLOAT, *FLOAT)
        features = expect(step, 1, (filters, data.shape[1]), types[:1])
        times = expect(step, 2, (filters, max(memory, 1)), types[1:2])
        bias = expect_if(step.inputs[3] is not None, step, 3, (filters // rank,), types[2:3])
        state = expect_state(step, 4, (data.shape[0], filters * memory), types[3])
        activation = Activation.parse(step, clamps_only=False)
        to_state = to_output = None
        if is_integer:
            if activation not in (Activation.RELU, Activation.NONE):
                message = f"the fused activation is {activation.name}, but must be RELU for int8"
                raise Fault(OPTION_ENUM, message)
            to_state = Multiplier.of(scale_of(data) * scale_of(features) / scale_of(state))
            to_output = Multiplier.of(scale_of(state) * scale_of(times) / scale_of(step.output))
        else:
            check_weight_scales(features, times)
        asymmetric = step.options["asymmetric_quantize_inputs"]
        layer = SvdfLayer(
            data, None, state, filters // rank, False, asymmetric, features, times, bias, rank,
            activation, step.output, to_state, to_output,
        )  # fmt: skip
        return cls((layer,), time_major=False, merged=False)

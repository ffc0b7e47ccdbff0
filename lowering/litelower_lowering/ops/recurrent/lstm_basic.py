"""The oldest form of LSTM: one matrix for all gates, and the state as inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from litelower_lowering.analysis.validation import OPERAND_COUNT
from litelower_lowering.ir.definition import Kernel, Op, Result
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.quant.fixed_point import (
    Multiplier,
    centred,
    high_mul,
    rounding_shift,
    saturate,
    saturating_shift,
    wide,
)
from litelower_lowering.ops.recurrent.lstm_integer import GATE_INTEGER_BITS, integer_bits
from litelower_lowering.ops.recurrent.lstm_layer import sigmoid
from litelower_lowering.ops.recurrent.lstm_tables import sigmoid_table, tanh_table
from litelower_lowering.ops.recurrent.sequences import RECURRENT_LAYER
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault, brackets
from litelower_models.graph import Array

_NAMES = ("input", "previous output", "weights", "bias", "previous cell state")
_UINT8_TYPES = ("uint8", "uint8", "uint8", "int32", "int16")
_CELL_INTEGER_BITS = 4
_MIDDLE = 128  # the zero point of uint8 activations


@dataclass(frozen=True)
class BasicLstm(Op):
    """It gives the output, the cell state, its joined inputs and the gates' arguments."""

    to_gates: Multiplier | None  # set for uint8

    @classmethod
    def parse(cls, step: Step) -> Self:
        if None in step.inputs[:5] or len(step.operands) != len(_NAMES):
            message = f"the basic kernel takes 5 inputs, but it has {len(step.operands)}"
            raise Fault(OPERAND_COUNT, message)
        batch, features = step.input().shape
        units = step.input(1).shape[-1] if step.input(1).rank else 0
        shapes = [(batch, features), (batch, units), (4 * units, features + units), (4 * units,)]
        is_float = step.input().type == "float32"
        types = ("float32",) * 5 if is_float else _UINT8_TYPES
        for name, value, *wanted in zip(
            _NAMES, step.operands, types, [*shapes, (batch, units)], strict=True
        ):
            if [value.type, value.shape] != wanted:
                message = f"the {name}, {value}, must be {wanted[0]} {brackets(wanted[1])}"
                raise Fault(RECURRENT_LAYER, message, tensor=value.index)
        if is_float:
            return cls(None)
        step.input(2).per_tensor()
        integer_bits(step.input(4), range(_CELL_INTEGER_BITS, _CELL_INTEGER_BITS + 1))
        return cls(Multiplier.of(4096 * step.input(3).per_tensor().scale))

    def infer(self, step: Step) -> Sequence[Result]:
        data, hidden, weights, _, cell = step.operands
        return [
            Result(hidden.shape, data.type),
            Result(cell.shape, cell.type),
            Result((data.shape[0], weights.shape[1]), data.type),
            Result((data.shape[0], weights.shape[0]), cell.type),
        ]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        def run(
            data: Array, hidden: Array, weights: Array, bias: Array, cell: Array, *_: None
        ) -> Sequence[Array]:
            joined = np.concatenate([data, hidden], 1)
            if self.to_gates:
                sums = (wide(joined) - _MIDDLE) @ centred(weights, step.input(2)).T + bias
                gates = saturate(_scale_halves_up(sums, self.to_gates), 16).astype(np.int16)
                results = _integer_cell(gates, cell)
            else:
                gates = joined @ weights.T + bias
                results = _float_cell(gates, cell)
            for position, state, result in zip((1, 4), (hidden, cell), results, strict=True):
                if step.input(position).is_variable:
                    state[...] = result
            return (*results, joined, gates)

        return run


def _scale_halves_up(sums: Array, multiplier: Multiplier) -> Array:
    """LiteRT leaves this product to its matrix library, which rounds a little differently."""
    places = np.maximum(-multiplier.shift, 0)
    product = Multiplier(multiplier.mantissa, multiplier.shift + places).scale(sums)
    return np.asarray((product + ((1 << places) >> 1)) >> places)


def _float_cell(gates: Array, cell: Array) -> tuple[Array, Array]:
    admit, news, forget, show = np.split(gates, 4, 1)
    cell = sigmoid(admit) * np.tanh(news) + sigmoid(forget) * cell
    return sigmoid(show) * np.tanh(cell), cell


def _integer_cell(gates: Array, cell: Array) -> tuple[Array, Array]:
    logistic, tanh = sigmoid_table(), tanh_table(GATE_INTEGER_BITS)
    admit, news, forget, show = np.split(gates, 4, 1)
    added = rounding_shift(high_mul(logistic[admit], tanh[news], 16), _CELL_INTEGER_BITS)
    cell = saturate(added + high_mul(logistic[forget], cell, 16), 16)
    shown = high_mul(logistic[show], tanh[saturating_shift(cell, 1, 16)], 16)
    return (saturate(rounding_shift(shown, 8), 8) + _MIDDLE).astype(np.uint8), cell.astype(np.int16)

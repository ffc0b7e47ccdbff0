"""The LSTM with int8 activations and weights, and 16-bit gates and cell state."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from litelower_lowering.ir.values import QUANTIZATION, Value
from litelower_lowering.ops.quant.fixed_functions import inverse_sqrt
from litelower_lowering.ops.quant.fixed_point import (
    Multiplier,
    centred,
    clamp,
    rounding_shift,
    saturate,
    scale_of,
    wide,
)
from litelower_lowering.ops.recurrent.lstm_layer import GATES, Gate, LstmLayer, clipped
from litelower_lowering.ops.recurrent.lstm_tables import ONE, sigmoid_table, tanh_table
from litelower_lowering.ops.recurrent.sequences import Advance, Read
from litelower_models.diagnostics import Fault
from litelower_models.graph import Array

GATE_INTEGER_BITS = 3


@dataclass(frozen=True)
class GateScales:
    """Each term is scaled alone and added with 16-bit saturation, in this order."""

    input: Multiplier  # of input_weights @ centred input, plus the bias unless there is a norm
    recurrent: Multiplier  # of recurrent_weights @ centred hidden
    peephole: Multiplier | None
    norm: Multiplier | None
    least_variance: int  # stands in for a variance below 1


@dataclass(frozen=True)
class IntegerLstmLayer(LstmLayer):
    """Gates are in Q0.15, from the tables in `lstm_tables`. The activation is always tanh."""

    scales: dict[str, GateScales]
    cell_integer_bits: int
    to_hidden: Multiplier  # of output gate * tanh(cell)
    # Added to that product. With a projection, it is subtracted instead, for the 8-bit saturation
    # alone, and the projection's result gets the zero point of the `hidden` tensor.
    hidden_zero_point: int
    to_projection: Multiplier | None
    cell_limit: int  # the clips as stored values, 0 for none
    projection_limit: int

    @classmethod
    def of(cls, layer: LstmLayer, intermediates: Sequence[Value], output: Value) -> Self:
        """`intermediates` hold the quantization of each gate before its norm, and of `hidden`."""
        bits = integer_bits(layer.cell, range(7))
        inner = _inner_quantization(intermediates[4])
        scales = {
            name: _gate_scales(layer, gate, intermediates[GATES.index(name)], bits)
            for name, gate in layer.gates.items()
        }
        return cls(
            **vars(layer),
            scales=scales,
            cell_integer_bits=bits,
            to_hidden=Multiplier.of(np.float32(2.0**-30 / float(inner[0]))),
            hidden_zero_point=inner[1],
            to_projection=_multiplier(layer.projection, inner[0], scale_of(layer.hidden)),
            cell_limit=int(saturate(np.float32(layer.cell_clip) / scale_of(layer.cell), 16)),
            projection_limit=int(saturate(np.float32(layer.projection_clip) / scale_of(output), 8)),
        )

    def prepare(self, read: Read) -> Advance:
        gates, scales = self.gates.values(), self.scales.values()
        no_bias = np.zeros(self.cells, np.int32)
        from_input = self._scaled_product(
            [read(gate.input_weights) for gate in gates],
            [no_bias if gate.norm else read(gate.bias) for gate in gates],
            [scale.input for scale in scales],
        )
        from_hidden = self._scaled_product(
            [read(gate.recurrent_weights) for gate in gates],
            [no_bias] * len(gates),
            [scale.recurrent for scale in scales],
        )
        finish = {name: self._finisher(name, read) for name in self.gates}
        squash, project = tanh_table(self.cell_integer_bits), self._projector(read)

        def advance(read: Read) -> Array:
            totals = saturate(from_input(centred(read(self.input), self.input)), 16)
            steps, batch = totals.shape[:2]
            hidden = read(self.hidden).reshape(batch, self.units)
            cell = read(self.cell).reshape(batch, self.cells)
            outputs = np.empty((steps, batch, self.units), np.int8)
            for time in range(steps):
                total = totals[time] + from_hidden(centred(hidden, self.hidden))
                sums = self.by_gate(saturate(total, 16))
                forget = finish["forget"](sums["forget"], cell)
                admit = finish["input"](sums["input"], cell) if "input" in sums else ONE - forget
                news = admit * finish["cell"](sums["cell"], cell)
                news = rounding_shift(news, 15 + self.cell_integer_bits)
                kept = rounding_shift(forget * cell, 15)
                cell[...] = clipped(saturate(kept + news, 16), self.cell_limit)
                shown = finish["output"](sums["output"], cell) * squash[cell]
                outputs[time] = hidden[...] = project(self.to_hidden.scale(shown))
            return outputs

        return advance

    def _scaled_product(
        self, matrices: Sequence[Array], biases: Sequence[Array], scales: Sequence[Multiplier]
    ) -> Callable[[Array], Array]:
        matrix, bias = np.concatenate(matrices).T.astype(np.float64), np.concatenate(biases)
        mantissas, shifts = np.repeat(scales, self.cells, 0).T
        multiplier = Multiplier(mantissas, shifts)
        return lambda rows: multiplier.scale(wide(rows.astype(np.float64) @ matrix) + bias)

    def _finisher(self, name: str, read: Read) -> Callable[[Array, Array], Array]:
        """From a gate's matrix products and the cell state to its value."""
        gate, scales = self.gates[name], self.scales[name]
        table = tanh_table(GATE_INTEGER_BITS) if name == "cell" else sigmoid_table()
        peephole, norm = (wide(read(each) if each else 0) for each in (gate.peephole, gate.norm))
        bias = read(gate.bias)

        def finish(total: Array, cell: Array) -> Array:
            if scales.peephole:
                total = saturate(total + scales.peephole.scale(peephole * cell), 16)
            if scales.norm:
                weighted = (_normalised(total, scales.least_variance) * norm + bias).astype(
                    np.int32
                )
                total = saturate(scales.norm.scale(rounding_shift(weighted, 10)), 16)
            return wide(table[total])

        return finish

    def _projector(self, read: Read) -> Callable[[Array], Array]:
        point, multiplier = self.hidden_zero_point, self.to_projection
        if self.projection is None or multiplier is None:
            return lambda shown: saturate(shown + point, 8)
        matrix = wide(read(self.projection)).T
        bias = read(self.projection_bias) if self.projection_bias else 0
        output_point = self.hidden.per_tensor().zero_point

        def project(shown: Array) -> Array:
            scaled = multiplier.scale((saturate(shown - point, 8) + point) @ matrix + bias)
            return clipped(saturate(scaled + output_point, 8), self.projection_limit)

        return project


def integer_bits(cell: Value, allowed: range) -> int:
    """Of a 16-bit cell state, whose scale is a power of two."""
    scale = cell.per_tensor().scale
    exponent = round(math.log2(scale))
    if abs(math.log2(scale) - exponent) >= 1e-3 or exponent + 15 not in allowed:
        powers = " to ".join(dict.fromkeys(f"2^{allowed[end] - 15}" for end in (0, -1)))
        message = (
            f"the cell state, {cell}, has the scale {scale:g}, but needs a power of two, {powers}"
        )
        raise Fault(QUANTIZATION, message, tensor=cell.index)
    return exponent + 15


def _inner_quantization(intermediate: Value) -> tuple[np.float32, int]:
    """Converters give these tensors any type, float32 too, so the declaration is read itself."""
    declared = intermediate.tensor.quantization
    if declared is None or declared.scales.size != 1 or not 0 < declared.scales[0] < math.inf:
        message = f"the intermediate {intermediate} needs one positive scale"
        raise Fault(QUANTIZATION, message, tensor=intermediate.index)
    return np.float32(declared.scales[0]), int(saturate(declared.zero_points[:1].sum(), 16))


def _gate_scales(layer: LstmLayer, gate: Gate, intermediate: Value, cell_bits: int) -> GateScales:
    target = np.float32(2.0 ** (GATE_INTEGER_BITS - 15))
    if gate.norm:
        target = _inner_quantization(intermediate)[0]
    cell_scale = np.float32(2.0 ** (cell_bits - 15))
    return GateScales(
        Multiplier.of(scale_of(gate.input_weights) * scale_of(layer.input) / target),
        Multiplier.of(scale_of(gate.recurrent_weights) * scale_of(layer.hidden) / target),
        _multiplier(gate.peephole, cell_scale, target),
        _multiplier(gate.norm, np.float32(2**12), np.float32(1)),
        int(clamp(np.float32(10000) * scale_of(gate.norm), 1, 2**30)) if gate.norm else 1,
    )


def _multiplier(weights: Value | None, given: np.float32, wanted: np.float32) -> Multiplier | None:
    return None if weights is None else Multiplier.of(scale_of(weights) * given / wanted)


def _normalised(total: Array, least_variance: int) -> Array:
    """Each row less its mean and over its deviation, with 10 fraction bits."""
    count = max(total.shape[-1], 1)
    mean = _truncated(total.sum(-1, keepdims=True) * 2**10, count)
    squares = (total * total).sum(-1, keepdims=True) * (2**20 // count)
    variance = _truncated(squares - mean * mean, 2**20)
    return inverse_sqrt(np.where(variance < 1, least_variance, variance)).scale(
        total * 2**10 - mean
    )


def _truncated(dividend: Array, divisor: int) -> Array:
    return np.asarray(np.sign(dividend) * (np.abs(dividend) // divisor))

"""An LSTM layer as its node resolves, and its float arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.contraction import real_weights
from litelower_lowering.ops.common.fused_activation import Activation
from litelower_lowering.ops.quant.fixed_point import clamp
from litelower_lowering.ops.recurrent.sequences import (
    Advance,
    Layer,
    Product,
    Read,
    product,
)
from litelower_models.graph import Array

GATES = ("input", "forget", "cell", "output")

VARIANCE_FLOOR = np.float32(1e-8)


@dataclass(frozen=True)
class Gate:
    input_weights: Value  # [cells, features]
    aux_weights: Value | None
    recurrent_weights: Value  # [cells, units], or [cells] for a diagonal matrix
    peephole: Value | None  # [cells]; the output gate sees the new cell state, the others the old
    norm: Value | None  # [cells] factors after layer normalisation; the bias is then added last
    bias: Value


@dataclass(frozen=True)
class LstmLayer(Layer):
    """With float activations, and weights in float or in 8 bits.

    cell = clip(forget * cell + input * activation(cell gate))
    hidden = output * activation(cell), and then clip(projection @ hidden + projection_bias)
    """

    gates: dict[str, Gate]  # in the order of GATES; without "input", that gate is 1 - forget
    cell: Value  # the variable tensor that holds the cell state
    cells: int
    projection: Value | None  # [units, cells]
    projection_bias: Value | None
    cell_clip: float  # 0 for none
    projection_clip: float
    activation: Activation

    def prepare(self, read: Read) -> Advance:
        def times(*weights: Value | None) -> Product:
            return product([each for each in weights if each], read, asymmetric=self.asymmetric)

        gates = self.gates.values()
        from_input = times(*(gate.input_weights for gate in gates))
        from_aux = self.aux_input and times(*(gate.aux_weights for gate in gates))
        recurrent = [gate.recurrent_weights for gate in gates]
        from_hidden = times(*recurrent) if recurrent[0].rank == 2 else _diagonal(recurrent, read)
        finish = {name: _finisher(gate, read) for name, gate in self.gates.items()}
        project = self.projection and times(self.projection)
        projection_bias = read(self.projection_bias) if self.projection_bias else np.float32(0)

        def advance(read: Read) -> Array:
            totals = from_input(read(self.input))
            if from_aux and self.aux_input:
                totals += from_aux(read(self.aux_input))
            steps, batch = totals.shape[:2]
            hidden = read(self.hidden).reshape(batch, self.units)
            cell = read(self.cell).reshape(batch, self.cells)
            outputs = np.empty((steps, batch, self.units), np.float32)
            for time in self.order(steps):
                sums = self.by_gate(totals[time] + from_hidden(hidden))
                forget = sigmoid(finish["forget"](sums["forget"], cell))
                if "input" in sums:
                    admit = sigmoid(finish["input"](sums["input"], cell))
                else:
                    admit = 1 - forget
                news = self.activation.apply(finish["cell"](sums["cell"], cell))
                cell[...] = clipped(forget * cell + admit * news, self.cell_clip)
                shown = sigmoid(finish["output"](sums["output"], cell))
                shown *= self.activation.apply(cell)
                if project:
                    shown = clipped(project(shown) + projection_bias, self.projection_clip)
                outputs[time] = hidden[...] = shown
            return outputs

        return advance

    def by_gate(self, joined: Array) -> dict[str, Array]:
        cells = self.cells
        return {name: joined[:, i * cells : (i + 1) * cells] for i, name in enumerate(self.gates)}


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def clipped(values: Array, limit: float) -> Array:
    return clamp(values, -limit, limit) if limit else values


def _diagonal(weights: list[Value], read: Read) -> Product:
    joined = np.concatenate([read(each) for each in weights])
    return lambda hidden: np.tile(hidden, len(weights)) * joined


def _finisher(gate: Gate, read: Read) -> Callable[[Array, Array], Array]:
    """From a gate's matrix products and the cell state to the argument of its activation."""
    peephole = None if gate.peephole is None else real_weights(gate.peephole, read(gate.peephole))
    norm, bias = None if gate.norm is None else read(gate.norm), read(gate.bias)

    def finish(total: Array, cell: Array) -> Array:
        if peephole is not None:
            total = total + peephole * cell
        if norm is not None:
            total = total - total.mean(-1, keepdims=True)
            variance = (total * total).mean(-1, keepdims=True)
            total = total / np.sqrt(variance + VARIANCE_FLOOR) * norm
        return np.asarray(total + bias)

    return finish

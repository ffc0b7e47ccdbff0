"""LSTM, RNN and SVDF. Inputs are projected for all steps at once; each step is then a few calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from litelower_lowering.backends.jit.ir.expressions import Expr, constant, load, produced
from litelower_lowering.backends.jit.ir.views import View, like, table, temporary
from litelower_lowering.backends.jit.kernels.base import JitKernel
from litelower_lowering.backends.jit.kernels.contraction import ContractionKernel
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise
from litelower_lowering.backends.jit.kernels.packing import Filter
from litelower_lowering.backends.jit.kernels.reduction import Reduction
from litelower_lowering.backends.jit.kernels.sequence import Repeat
from litelower_lowering.backends.jit.rules import fixed_point
from litelower_lowering.backends.jit.rules.base import activated, require, require_activation, rule
from litelower_lowering.backends.jit.rules.elementwise import logistic
from litelower_lowering.backends.jit.rules.lowering import (
    Emit,
    Lowering,
    buffer_for,
    rounded,
    zero_point,
)
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.contraction import real_weights
from litelower_lowering.ops.recurrent import lstm_tables
from litelower_lowering.ops.recurrent.lstm_integer import GATE_INTEGER_BITS, IntegerLstmLayer
from litelower_lowering.ops.recurrent.lstm_layer import VARIANCE_FLOOR, LstmLayer
from litelower_lowering.ops.recurrent.rnn import RnnLayer, SvdfLayer
from litelower_lowering.ops.recurrent.sequences import Layer, Recurrent
from litelower_models.graph import Array

_MOST_STEPS = 2**15  # each has its entries in the table of calls


@rule(Recurrent, "LSTM")
def _recurrent(step: Step, op: Recurrent[Layer]) -> Emit:
    require(isinstance(op, Recurrent), "it has no basic LSTM cell")
    data, is_single = step.input(), step.input().rank == 2
    states = [layer.hidden for layer in op.layers]
    states += [layer.cell for layer in op.layers if isinstance(layer, LstmLayer)]
    sequences = [value for layer in op.layers for value in (layer.input, layer.aux_input) if value]
    varying = [value for value in step.operands if not value.is_constant]
    spare = Counter(varying) - Counter(states) - Counter(set(sequences))
    require(not spare, "it takes constant weights")
    require(len(set(states)) == len(states), "its states overlap")
    axes = (0, 1, 2) if op.time_major or is_single else (1, 0, 2)
    require(is_single or data.shape[axes[0]] <= _MOST_STEPS, f"it takes {_MOST_STEPS} steps")
    for layer in op.layers:
        _check(step, layer)

    def emit(b: Lowering) -> None:
        def by_time(view: View) -> View:
            return view.insert(0) if is_single else view.permute(axes)

        outputs = [by_time(b.fresh(output)) for output in step.outputs]
        start = 0
        for number, layer in enumerate(op.layers):
            out = outputs[0].slice(2, start, layer.units) if op.merged else outputs[number]
            views = [by_time(b.view(v)) for v in (layer.input, layer.aux_input) if v] + [out]
            if layer.backwards:
                views = [
                    view.slice(0, len_ - 1, len_, -1) for view in views for len_ in view.shape[:1]
                ]
            if isinstance(layer, SvdfLayer):
                _svdf(b, layer, *views)
            else:
                _Sequence(b, layer, views[:-1]).emit(views[-1])
            start += layer.units

    return emit


def _check(step: Step, layer: Layer) -> None:
    assert isinstance(layer, LstmLayer | RnnLayer | SvdfLayer)
    if layer.input.type == "float32":
        require_activation(layer.activation, step.output)
    if isinstance(layer, LstmLayer):
        gate = layer.gates["output"]
        require(gate.recurrent_weights.rank == 2, "it has no LSTM with diagonal weights")
        is_plain = not (gate.peephole or gate.norm or layer.projection)
        require(
            is_plain or layer.input.type == "float32",
            "its integer LSTM has no peephole, norm or projection",
        )
    if isinstance(layer, SvdfLayer):
        require(not zero_point(layer.hidden) or layer.to_state, "its state is offset")


def _matrix(weights: Value, is_integer: bool) -> Array:
    return weights.array if is_integer else real_weights(weights, weights.array)


def _product(
    out: View,
    source: View,
    matrices: Sequence[Value],
    bias: Array | None = None,
    added: View | None = None,
) -> JitKernel:
    """`source` times several matrices side by side."""
    is_integer, rank = source.buffer.limits is not None, len(source.shape)
    factor = Filter(
        lambda: np.concatenate([_matrix(each, is_integer) for each in matrices])[None],
        None if bias is None else bias[None],
        is_int8=is_integer and all(each.type == "int8" for each in matrices),
    )
    result = produced("int32" if is_integer else "float32")
    result = result + load(added.insert(rank - 1)) if added else result
    return ContractionKernel(out.insert(rank - 1), result, source.insert(rank - 1), factor)


def _clipped(expr: Expr, limit: float) -> Expr:
    return expr.clamp(-limit, limit) if limit else expr


class _Sequence:
    """One direction of an LSTM or an RNN. Each state keeps its whole history, one row a step."""

    def __init__(self, b: Lowering, layer: Layer, inputs: Sequence[View]) -> None:
        self._b, self._layer, self._inputs = b, layer, inputs
        self._steps, self._batch = inputs[0].shape[:2]
        self._is_integer = layer.input.type != "float32"
        self._storage = b.target.byte_activations if self._is_integer else "float32"
        self._histories: list[tuple[View, View]] = []

    def emit(self, out: View) -> None:
        layer = self._layer
        hidden = self._history(layer.hidden, layer.units)
        hidden.buffer.storage, hidden.buffer.is_settled = self._storage, True
        if isinstance(layer, RnnLayer):
            totals = self._project([[layer.input_weights], [layer.aux_weights]], layer.bias.array)
            step = _product(
                hidden.at(0, 1), hidden.at(0, 0), [layer.recurrent_weights], None, totals.at(0, 0)
            )
            step.expr = activated(step.expr, layer.activation, layer.hidden)
            kernels = [step]
        else:
            assert isinstance(layer, LstmLayer)
            gates = layer.gates.values()
            weights = ([gate.input_weights for gate in gates], [gate.aux_weights for gate in gates])
            biases = [np.zeros_like(g.bias.array) if g.norm else g.bias.array for g in gates]
            totals = self._project(weights, np.concatenate(biases))
            kernels = self._lstm_step(layer, totals.at(0, 0), hidden)
        for history, state in self._histories:
            self._b.assign(history.at(0, 0), state)
        moving = [totals, *(history for history, _ in self._histories)]
        self._b.add(Repeat(kernels, self._steps, {view.buffer: view.strides[0] for view in moving}))
        for history, state in self._histories:
            self._b.assign(state, history.at(0, self._steps))
        self._b.assign(out, hidden.slice(0, 1, self._steps))

    def _history(self, value: Value, width: int) -> View:
        state = self._b.state(value, self._b.runtime.variable_tensor(value))
        history = like(buffer_for(value), (self._steps + 1, self._batch, width))
        self._histories.append((history, self._b.reshape(state, (self._batch, width))))
        return history

    def _project(self, weights: Sequence[Sequence[Value | None]], bias: Array) -> View:
        totals = None
        for view, matrices in zip(self._inputs, weights, strict=False):
            sums = temporary(
                (self._steps, self._batch, bias.size), "int32" if self._is_integer else "float32"
            )
            source = self._b.stored_as(view, self._storage)
            self._b.add(
                _product(sums, source, [m for m in matrices if m], None if totals else bias, totals)
            )
            totals = sums
        assert totals is not None
        return totals

    def _lstm_step(self, layer: LstmLayer, totals: View, hidden: View) -> list[JitKernel]:
        cell, sums = (
            self._history(layer.cell, layer.cells),
            temporary(totals.shape, totals.buffer.storage),
        )
        recurrent = [gate.recurrent_weights for gate in layer.gates.values()]
        kernels = [_product(sums, hidden.at(0, 0), recurrent)]

        def terms(name: str) -> tuple[Expr, Expr]:
            start = list(layer.gates).index(name) * layer.cells
            return load(totals.slice(1, start, layer.cells)), load(
                sums.slice(1, start, layer.cells)
            )

        before, after = load(cell.at(0, 0)), load(cell.at(0, 1))
        if isinstance(layer, IntegerLstmLayer):
            updated, shown = _integer_cell(layer, terms, before, after)
            kernels.append(Elementwise(cell.at(0, 1), updated))
        else:
            shown = _float_cell(layer, terms, before, after, kernels)
        if layer.projection is None:
            return [*kernels, Elementwise(hidden.at(0, 1), shown)]
        wide, bias = temporary((self._batch, layer.cells)), layer.projection_bias
        projection = _product(
            hidden.at(0, 1), wide, [layer.projection], bias.array if bias else None
        )
        projection.expr = _clipped(projection.expr, layer.projection_clip)
        return [*kernels, Elementwise(wide, shown), projection]


_Terms = Callable[[str], tuple[Expr, Expr]]  # a gate's products with the input and the hidden state


def _float_cell(
    layer: LstmLayer, terms: _Terms, before: Expr, after: Expr, kernels: list[JitKernel]
) -> Expr:
    """Add the kernels that update the cell state, and give the output that follows from it."""
    shape = before.detail.shape

    def row(weights: Value) -> Expr:
        return load(table(_matrix(weights, False)).broadcast(shape))

    def mean(operand: Expr) -> Expr:
        means = temporary(shape[:1])
        kernels.append(Reduction(means, produced() / layer.cells, operand, 1, "add"))
        return load(means.insert(1, layer.cells))

    def gate(name: str, cell: Expr) -> Expr:
        total, parts = Expr.__add__(*terms(name)), layer.gates[name]
        if parts.peephole:
            total += cell * row(parts.peephole)
        if parts.norm:
            total -= mean(total)
            deviation = (mean(total * total) + float(VARIANCE_FLOOR)).apply("sqrt")
            total = total / deviation * row(parts.norm) + row(parts.bias)
        return activated(total, layer.activation, layer.cell) if name == "cell" else logistic(total)

    forget = gate("forget", before)
    admit = gate("input", before) if "input" in layer.gates else constant(1) - forget
    updated = _clipped(forget * before + admit * gate("cell", before), layer.cell_clip)
    kernels.append(Elementwise(after.detail, updated))
    return gate("output", after) * activated(after, layer.activation, layer.cell)


def _integer_cell(
    layer: IntegerLstmLayer, terms: _Terms, before: Expr, after: Expr
) -> tuple[Expr, Expr]:
    """Bit for bit as LiteRT does it, since a state would gather any difference."""
    shape = before.detail.shape

    def looked_up(entries: Array, argument: Expr) -> Expr:
        start = table(np.roll(entries, 2**15)).at(0, 2**15).broadcast(shape)
        return load(start, argument).cast("int32")

    def stored(cell: Expr) -> Expr:
        return (cell + zero_point(layer.cell)).cast("int32")

    def gate(name: str) -> Expr:
        (from_input, from_hidden), scales = terms(name), layer.scales[name]
        total = fixed_point.saturate(fixed_point.scale(from_input, scales.input), 16)
        total = fixed_point.saturate(total + fixed_point.scale(from_hidden, scales.recurrent), 16)
        is_tanh = name == "cell"
        return looked_up(
            lstm_tables.tanh_table(GATE_INTEGER_BITS) if is_tanh else lstm_tables.sigmoid_table(),
            total,
        )

    forget = gate("forget")
    admit = gate("input") if "input" in layer.gates else forget.like(lstm_tables.ONE) - forget
    news = fixed_point.rounding_shift(admit * gate("cell"), 15 + layer.cell_integer_bits)
    kept = fixed_point.rounding_shift(forget * stored(before), 15)
    updated = _clipped(fixed_point.saturate(kept + news, 16), layer.cell_limit)
    shown = gate("output") * looked_up(
        lstm_tables.tanh_table(layer.cell_integer_bits), stored(after)
    )
    shown = fixed_point.saturate(
        fixed_point.scale(shown, layer.to_hidden) + layer.hidden_zero_point, 8
    )
    return (updated - zero_point(layer.cell)).cast("float32"), (
        shown - zero_point(layer.hidden)
    ).cast("float32")


def _svdf(b: Lowering, layer: SvdfLayer, data: View, out: View) -> None:
    (filters, memory), batch = layer.time_weights.shape, data.shape[1]
    state = b.state(layer.hidden, b.runtime.variable_tensor(layer.hidden))
    state = b.reshape(state, (batch, filters, memory))
    window, is_integer = like(state.buffer, state.shape), layer.to_state is not None
    if memory > 1:
        b.assign(window.slice(2, 0, memory - 1), state.slice(2, 1, memory - 1))
    source = b.stored_as(data.at(0, 0), b.target.byte_activations if is_integer else "float32")
    latest = _product(window.at(2, memory - 1), source, [layer.feature_weights])
    if layer.to_state:
        steps = fixed_point.saturate(fixed_point.scale(latest.expr, layer.to_state), 16)
        latest.expr = (steps - zero_point(layer.hidden)).cast("float32")
    b.add(latest)
    b.assign(state, window)
    shape, kind = (batch, layer.units, layer.rank * memory), "int32" if is_integer else "float32"
    weights = table(_matrix(layer.time_weights, is_integer).astype(kind).reshape(shape[1:]))
    seen = (load(b.reshape(window, shape)) + zero_point(layer.hidden)).cast(kind)
    result = produced(kind) + (b.read(layer.bias, shape[:2]) if layer.bias else 0)
    if layer.to_output:
        result = rounded(fixed_point.scale(result, layer.to_output).cast("float32"), layer.output)
    else:
        result = activated(result, layer.activation, layer.output)
    b.add(Reduction(out.at(0, 0), result, seen * load(weights.broadcast(shape)), 2, "add"))

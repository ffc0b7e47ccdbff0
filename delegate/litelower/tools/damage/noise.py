"""Each place where a quantized model rounds, and what that alone does to its outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from litelower.tools.damage.extremes import Extremes
from litelower.tools.damage.gradients import pull_back
from litelower.tools.damage.reference import in_floats, stored_form, with_source_weights
from litelower.tools.damage.running import MOVES, RealRunner, plan_for, spaced, work
from litelower.tools.float_twin import is_dynamic_range
from litelower.tools.media.encoding import to_real, to_stored
from litelower.tools.media.samples import Calls
from litelower.tools.tolerances import difference, small_parts
from litelower_lowering.execution.evaluation import static_kernel
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.values import Value
from litelower_lowering.rewrite.editing import copy_model
from litelower_lowering.runtime import Runtime
from litelower_models.format.storage import integer_range
from litelower_models.graph import Array, Model, Node, Subgraph

_WORK_BUDGET = 4e9  # for the samples that are studied, in multiplications of one pass
_LARGE_WORK = 1e9
_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 32
_PROBES = 2  # random directions in the outputs, for each sample
_LARGEST_ENERGY = 1e6
# In int16 these interpolate in a table of 513 entries, which can cost far more than rounding.
_TABLES = frozenset({"GELU", "RSQRT", "SQRT", "EXP", "LOG", "ELU"})


@dataclass(eq=False)
class Noise:
    """The rounding of one tensor, or of the constants of the node that writes it."""

    value: Value
    in_weights: bool
    # Sums over the samples. Errors may be independent, or pull the same way, as clipping does.
    independent: float = 0.0
    coherent: float = 0.0
    clipped: float = 0.0  # the part of `independent` that lies outside the tensor's range
    by_channel: Array = field(default_factory=lambda: np.zeros(()))

    @property
    def energy(self) -> float:
        """The estimated square of the outputs' relative RMS error."""
        return min(max(self.independent, self.coherent), _LARGEST_ENERGY)


def real_range(value: Value) -> tuple[float, float]:
    """What a tensor can hold."""
    if value.dtype.kind not in "iu":
        return -math.inf, math.inf
    low, high = integer_range(value.type)
    scale, zero_point = (value.quant.scale, value.quant.zero_point) if value.quant else (1, 0)
    return scale * (low - zero_point), scale * (high - zero_point)


class Study:
    """Estimates every noise of `quantized` from a few forward and backward passes in floats.

    `calls` are real numbers, in the order of its inputs. `source` is the float model's graph, and
    `expected` gives its outputs for a call's number, in the quantized model's order. Without it,
    the source is trusted to differ by rounding alone. Raises ModelError without a float form.
    """

    def __init__(
        self,
        quantized: Model,
        source: Graph,
        calls: Calls,
        expected: Callable[[int], list[Array]] | None = None,
    ) -> None:
        self.model, self._index = quantized, source.index
        self.graph = plan_for(quantized, self._index, calls[0]).entries[self._index]
        self.writers = {value: step for step in self.graph.steps for value in step.outputs}
        self.work = work(self.graph)
        self.is_large = self.work > _LARGE_WORK
        count = min(max(int(_WORK_BUDGET / self.work), _FEWEST_SAMPLES), _MOST_SAMPLES)
        chosen = range(min(count, len(calls))) if self.graph.state else spaced(len(calls), count)
        self.calls = [calls[position] for position in chosen]
        self._twin = in_floats(quantized, self.graph)
        near, every = with_source_weights(self._twin, self.graph, source)
        self.reference = every or near
        if every and expected:
            wanted = list(map(expected, chosen))
            errors = [_worst(wanted, self._outputs(each)) for each in (near, every)]
            is_wrong = errors[0] > max(2 * errors[1], 0.15)  # and not merely rescaled
            self.reference = every if is_wrong else near
        self._exact = self._outputs(self.reference)
        self.noises = list(self._find_noises())
        self.extremes = Extremes()
        with np.errstate(all="ignore"):
            self._estimate()

    def measure(self, noises: Iterable[Noise]) -> float:
        """The relative RMS error of the worst output, with these noises and no other."""
        model = copy_model(self.reference)
        subgraph = model.subgraphs[self._index]
        for noise in noises:
            if not noise.in_weights:
                _round_in_place(subgraph, noise.value, self.table_behind(noise.value))
                continue
            step = self.writers[noise.value]
            holder = self.model if is_dynamic_range(step) else self._twin
            for value in (v for v in step.operands if v.is_constant):
                subgraph.tensors[value.index] = holder.subgraphs[self._index].tensors[value.index]
        return _worst(self._exact, self._outputs(model))

    def table_behind(self, value: Value) -> Step | None:
        """The node that looks the tensor up in a table of few entries, if one does."""
        step = self.writers.get(value)
        is_table = step and step.name in _TABLES and step.verdict == "ready"
        return step if is_table and value.type == "int16" else None

    def _outputs(self, model: Model) -> Calls:
        return list(map(RealRunner(model, self._index, self.calls[0]), self.calls))

    def _find_noises(self) -> Iterator[Noise]:
        yield from (Noise(value, False) for value in self.graph.inputs if value.quant)
        for step in self.graph.steps:
            if step.verdict == "folded" or not step.outputs:
                continue
            constants = [stored_form(v, self.writers) for v in step.operands if v.is_constant]
            is_rounded = any(value.quant or value.type == "float16" for value in constants)
            if is_rounded and step.verdict == "ready" and not step.state:
                yield Noise(step.output, True)
            selects = step.name in MOVES or step.name in ("MAX_POOL_2D", "QUANTIZE")
            grids = [v.quant for v in step.operands if v.quant or v.dtype.kind == "f"]
            for value in step.outputs:
                if value.quant and not (selects and all(map(value.quant.same_as, grids))):
                    yield Noise(value, False)

    def _estimate(self) -> None:
        run = RealRunner(self.reference, self._index, self.calls[0], preserve_all=True)
        lossy = plan_for(self._twin, self._index, self.calls[0]).entries[self._index]
        lossy_steps = {step.output.index: step for step in lossy.steps if step.outputs}
        noises: dict[int, list[Noise]] = {}
        for noise in self.noises:
            noises.setdefault(noise.value.index, []).append(noise)
        rng, weights = np.random.default_rng(0), dict[int, Array]()

        def account(index: int, tensors: dict[int, Array], gradient: Array) -> None:
            for noise in noises.get(index, ()):
                exact = tensors[index]
                if noise.in_weights:
                    step = self.writers[noise.value]
                    step = step if is_dynamic_range(step) else lossy_steps[index]
                    rounded = static_kernel(step, Runtime())(*_arguments(step, tensors))[0]
                    _add(noise, gradient, rounded - exact, None)
                elif table := self.table_behind(noise.value):
                    stored = to_stored(tensors[table.input().index], table.input())
                    rounded = to_real(static_kernel(table, Runtime())(stored)[0], noise.value)
                    _add(noise, gradient, rounded - exact, None)
                else:
                    assert noise.value.quant
                    scale = np.float32(noise.value.quant.scale)
                    error = np.rint(exact.clip(*real_range(noise.value)) / scale) * scale - exact
                    _add(noise, gradient, error, np.abs(error) > scale)

        for call in self.calls:
            tensors = run.tensors(call)
            self.extremes.note(tensors)
            gradients = {}
            for index in _judged(run.graph, len(self.graph.outputs)):
                if index not in weights or weights[index].shape != tensors[index].shape:
                    weights[index] = self._weights(index, tensors[index])
                shape = (_PROBES, *tensors[index].shape)
                gradients[index] = rng.standard_normal(shape, np.float32) * weights[index]
            for step in reversed(run.graph.steps):
                found = [gradients.pop(value.index, None) for value in step.outputs]
                if step.verdict == "folded" or all(each is None for each in found):
                    continue
                for value, gradient in zip(step.outputs, found, strict=True):
                    if gradient is not None:
                        account(value.index, tensors, gradient)
                # A loop's counters and lists are not preserved, and have no gradient.
                outputs = [tensors.get(value.index, np.zeros(0)) for value in step.outputs]
                for index, part in pull_back(step, _arguments(step, tensors), outputs, found, rng):
                    gradients[index] = gradients[index] + part if index in gradients else part
            for index, gradient in gradients.items():
                account(index, tensors, gradient)

    def _weights(self, index: int, first: Array) -> Array:
        """What makes an output's errors relative: to all of it, or to its part of a small range."""
        places = [value.index for value in self.graph.outputs]
        calls = [call[places.index(index)] for call in self._exact] if index in places else []
        stack = np.stack(calls if {x.shape for x in calls} == {first.shape} else [first])
        weights = np.zeros(first.shape, np.float32)
        for where in (np.ones(stack.shape, bool), *small_parts(stack)):
            energy = np.square(stack[where], dtype=np.float64).sum() * len(self.calls) / len(stack)
            weight = 1 / math.sqrt(energy * _PROBES) if energy else 0
            weights = np.where(where[0], np.maximum(weights, weight), weights)
        return weights


def _judged(graph: Graph, count: int) -> set[int]:
    """The outputs, and the scores behind any that saturate or choose, and so have no slope."""
    writers = {value: step for step in graph.steps for value in step.outputs}
    found = set(graph.outputs[:count])
    for value in graph.outputs[:count]:
        while (step := writers.get(value)) and step.name in ("CAST", "RESHAPE"):
            value = step.input()
        if step and (step.name in ("SOFTMAX", "LOGISTIC") or value.dtype.kind != "f"):
            found.update(step.operands)
    return {v.index for v in found if v.dtype.kind == "f" and not v.is_constant}


def _arguments(step: Step, tensors: dict[int, Array]) -> list[Array | None]:
    return [
        None if v is None else v.array if v.is_constant else tensors.get(v.index)
        for v in step.inputs
    ]


def _add(noise: Noise, gradient: Array, error: Array, is_clipped: Array | None) -> None:
    if not error.size:
        return
    effect = (gradient * error).reshape(len(gradient), -1, error.shape[-1] if error.ndim else 1)
    if not np.isfinite(effect).all():  # a mask's infinity, where nothing depends on it
        effect = np.nan_to_num(effect, posinf=_LARGEST_ENERGY, neginf=-_LARGEST_ENERGY)
    squares = np.square(effect.clip(-_LARGEST_ENERGY, _LARGEST_ENERGY)).sum(0)
    by_channel = squares.sum(0, np.float64)
    noise.independent += float(by_channel.sum())
    noise.coherent += float(np.square(effect.sum((1, 2), np.float64)).sum())
    is_alike = noise.by_channel.shape == by_channel.shape
    noise.by_channel = noise.by_channel + by_channel if is_alike else by_channel
    if is_clipped is not None:
        noise.clipped += float(squares[is_clipped.reshape(squares.shape)].sum())


def _round_in_place(subgraph: Subgraph, value: Value, table: Step | None) -> None:
    """Pass a float tensor through the quantized form of `value`, or compute it by `table`."""
    index, exact, stored = value.index, len(subgraph.tensors), len(subgraph.tensors) + 1
    subgraph.tensors += [replace(subgraph.tensors[index]), value.tensor]
    place = next((i + 1 for i, node in enumerate(subgraph.nodes) if index in node.outputs), 0)
    if table:
        writer, subgraph.tensors[exact] = subgraph.nodes[place - 1], table.input().tensor
        subgraph.nodes[place - 1 : place] = [
            Node("QUANTIZE", writer.inputs, (exact,)),
            replace(writer, inputs=(exact,), outputs=(stored,)),
            Node("DEQUANTIZE", (stored,), (index,)),
        ]
        return
    if place:
        writer = subgraph.nodes[place - 1]
        writer.outputs = tuple(exact if i == index else i for i in writer.outputs)
    else:
        subgraph.inputs = tuple(exact if i == index else i for i in subgraph.inputs)
    subgraph.nodes[place:place] = [
        Node("QUANTIZE", (exact,), (stored,)),
        Node("DEQUANTIZE", (stored,), (index,)),
    ]


def _worst(first: Calls, second: Calls) -> float:
    pairs = zip(zip(*first, strict=True), zip(*second, strict=True), strict=True)
    return max((difference("", a, b).error for a, b in pairs), default=0.0)


def rounded_constants(study: Study, step: Step) -> Sequence[tuple[Value, Array, Array]]:
    """Each rounded constant of a node as it is stored, with its real and its exact numbers."""
    tensors = study.reference.subgraphs[step.subgraph].tensors
    return [
        (stored, real.astype(np.float32), data.view(np.float32).reshape(real.shape))
        for value in step.operands
        if value.is_constant and (data := tensors[value.index].data) is not None
        if (stored := stored_form(value, study.writers)).quant or stored.type == "float16"
        for real in [to_real(stored.array, stored)]
    ]

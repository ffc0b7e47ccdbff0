"""Which input dimensions a conversion fixes, and what is known while the others stay open."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from litelower_lowering.analysis.entries import Resizes, analyse
from litelower_lowering.analysis.validation import paired
from litelower_lowering.analysis.walk import Analysis
from litelower_lowering.execution.evaluation import static_kernel
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.values import Value
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import ModelError
from litelower_models.graph import Array, Model, Shape, Tensor

# Sizes to try for an open batch and for other open dimensions, after the declared ones.
_SAMPLE_SIZES = ((2, 32), (3, 64), (1, 32), (1, 96), (2, 224))
_MOST_SAMPLES = 3
_ARITHMETIC = frozenset({"ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "REDUCE_PROD"})
_JOINERS = frozenset({"PACK", "CONCATENATION"})
_PICKERS = frozenset(
    {"CAST", "EXPAND_DIMS", "GATHER", "RESHAPE", "SLICE", "SQUEEZE", "STRIDED_SLICE", "UNPACK"}
)


class InputSizes:
    """The shape wanted for each input of each entry, with -1 where it stays open."""

    def __init__(self, model: Model, resizes: Resizes, batch: int | None) -> None:
        self.batch = batch
        self.old_batches: dict[int, int] = {}
        self.batched: dict[int, list[int]] = {}  # the inputs that get the new batch
        self.wanted: dict[int, dict[int, Shape]] = {}
        self._declared: dict[int, dict[int, Tensor]] = {}
        entries = {0, *(s.subgraph for s in model.signatures if s.subgraph < len(model.subgraphs))}
        for index in sorted(entries):
            graph = model.subgraphs[index]
            inputs = {i: graph.tensors[i] for i in graph.inputs if 0 <= i < len(graph.tensors)}
            self._declared[index] = inputs
            self.wanted[index] = {i: _signature(tensor) for i, tensor in inputs.items()}
            self.wanted[index].update(resizes.get(index, {}))
            if batch is not None:
                self._set_batch(index, batch)
        if batch is not None and not any(self.batched.values()):
            raise ValueError("the model has no input with a batch axis")

    def _set_batch(self, index: int, batch: int) -> None:
        """The batch is the first axis of the first input, and of the others that agree with it."""
        wanted = self.wanted[index]
        firsts = {i: shape[0] for i, shape in wanted.items() if shape}
        model = -1 if -1 in firsts.values() else next(iter(firsts.values()), 1)
        self.batched[index] = [i for i, size in firsts.items() if size == model]
        self.old_batches[index] = max(model, 1)
        for i in self.batched[index]:
            wanted[i] = (batch, *wanted[i][1:])

    def is_open(self, subgraph: int) -> bool:
        return any(-1 in shape for shape in self.wanted[subgraph].values())

    def unbatched(self, resizes: Resizes) -> Resizes:
        """The same shapes with the model's old batch."""
        return {
            index: {
                i: (self.old_batches[index], *shape[1:])
                if i in self.batched.get(index, ())
                else shape
                for i, shape in shapes.items()
            }
            for index, shapes in resizes.items()
        }

    def candidates(self) -> list[Resizes]:
        """Full shapes to try. The first has the declared sizes in the open dimensions."""

        def filled(index: int, tensor: int, sizes: tuple[int, int] | None) -> Shape:
            declared = self._declared[index][tensor].shape
            return tuple(
                size if size != -1 else sizes[axis > 0] if sizes else declared[axis]
                for axis, size in enumerate(self.wanted[index][tensor])
            )

        found: list[Resizes] = []
        for sizes in (None, *_SAMPLE_SIZES):
            shapes = {g: {i: filled(g, i, sizes) for i in each} for g, each in self.wanted.items()}
            found += [] if shapes in found else [shapes]
        return found

    def analyses(self, model: Model) -> list[tuple[Resizes, Analysis]]:
        """The first few candidates at which the model is well-formed. Raises ModelError if none."""
        found, refusal = list[tuple[Resizes, Analysis]](), None
        for resizes in self.candidates():
            analysis = analyse(model, resizes, resizes)
            if errors := [e for graph in analysis.entries.values() for e in graph.errors()]:
                refusal = refusal or ModelError(dict.fromkeys(errors))
            elif len(found := [*found, (resizes, analysis)]) == _MOST_SAMPLES:
                break
        if refusal and not found:
            raise refusal
        return found


def _signature(tensor: Tensor) -> Shape:
    signature = tensor.shape_signature
    if signature is None or len(signature) != len(tensor.shape):
        return tensor.shape
    return tuple(-1 if s == -1 else size for s, size in zip(signature, tensor.shape, strict=True))


class ShapeInvariants:
    """What holds in one subgraph whatever sizes its open dimensions get.

    `views` are its analyses at several sizes, and the values asked about are those of the last.
    A dimension downstream of an open one is fixed only if the file says so and all views agree.
    """

    def __init__(self, views: Sequence[Graph], sizing: InputSizes) -> None:
        self._views, graph = views, views[-1]
        wanted = sizing.wanted.get(graph.index, {})
        self._inputs = {v: wanted[v.index] for v in graph.inputs if v.index in wanted}
        self._downstream = {value for value, shape in self._inputs.items() if -1 in shape}
        self._is_open = bool(self._downstream)
        self._unknown: dict[Value, Array] = {}  # the elements of folded values that may differ
        for step in graph.steps:
            self._follow(step)

    def shape(self, value: Value) -> Shape | None:
        """With -1 for an open size, or None if it depends on the data."""
        if value in self._inputs:
            return self._inputs[value]
        seen = [view.values[value.index] for view in self._views]
        if any(other.dynamic or other.rank != value.rank for other in seen):
            return None
        stated = value.tensor.shape_signature or value.tensor.shape
        if value not in self._downstream:
            stated = value.shape
        elif len(stated) != value.rank:
            stated = (-1,) * value.rank
        return tuple(
            -1 if stated[axis] == -1 or any(other.shape[axis] != size for other in seen) else size
            for axis, size in enumerate(value.shape)
        )

    def is_sized(self, value: Value) -> bool:
        return self.shape(value) == value.shape

    def is_fixed(self, value: Value) -> bool:
        return value.is_constant and value not in self._downstream

    def is_settled(self, step: Step) -> bool:
        """Whether the node resolves in the same way at every size."""
        statics = (value for operand, value in paired(step) if operand.static and value)
        return all(map(self.is_sized, (*step.operands, *step.outputs))) and all(
            map(self.is_fixed, statics)
        )

    def elements(self, value: Value) -> list[int | None] | None:
        """Of a folded integer tensor, with None for those that follow an open dimension."""
        if self.is_fixed(value):
            return list(value.ints())
        if value not in self._unknown:
            return None
        pairs = zip(value.ints(), self._unknown[value].ravel(), strict=True)
        return [None if is_unknown else number for number, is_unknown in pairs]

    def declarations(self) -> Iterator[tuple[Value, Shape, Shape | None]]:
        """The shape and the signature to declare, where they are known."""
        graph = self._views[-1]
        for value in (*graph.inputs, *(v for step in graph.steps for v in step.outputs)):
            if (sizes := self.shape(value)) is None:
                continue
            stated = (
                value.tensor.shape if len(value.tensor.shape) == len(sizes) else (1,) * len(sizes)
            )
            shape = tuple(old if new == -1 else new for old, new in zip(stated, sizes, strict=True))
            yield value, shape, sizes if -1 in sizes else None

    def _follow(self, step: Step) -> None:
        if self._downstream.isdisjoint(step.operands) and not (self._is_open and step.state):
            return
        masks = self._masks(step) if step.verdict == "folded" else None
        for position, output in enumerate(step.outputs):
            if masks is None or masks[position].any():
                self._downstream.add(output)
            if masks is not None:
                self._unknown[output] = masks[position]

    def _masks(self, step: Step) -> Sequence[Array] | None:
        """Follow single sizes through the nodes that only move them about."""
        if any(output.type not in ("int32", "int64") or output.quant for output in step.outputs):
            return None
        if step.name == "SHAPE":
            sizes = self.shape(step.input())
            return None if sizes is None else [np.array(sizes) == -1]
        if not all(self.is_fixed(value) or value in self._unknown for value in step.operands):
            return None
        if step.name in _ARITHMETIC:
            return [np.ones(step.output.shape, bool)]
        count = len(step.inputs) if step.name in _JOINERS else int(step.name in _PICKERS)
        if not count or not all(map(self.is_fixed, step.operands[count:])):
            return None
        masks = [
            self._unknown.get(v, np.zeros(v.shape)).astype(v.dtype) for v in step.operands[:count]
        ]
        others = [value and value.array for value in step.inputs[count:]]
        return [result != 0 for result in static_kernel(step, Runtime())(*masks, *others)]

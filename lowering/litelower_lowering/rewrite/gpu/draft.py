"""Write the nodes that stand in for one node, at ranks and in types that the GPU takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from numpy.typing import ArrayLike

from litelower_lowering.analysis.export import Spec, indices, new_value, reshape
from litelower_lowering.ir.values import Value
from litelower_lowering.rewrite.editing import Editor
from litelower_lowering.rewrite.gpu.bounds import Bounds
from litelower_lowering.targets.gpu.rules import HIGHEST_RANK
from litelower_models.graph import ABSENT, Options, Shape

# LiteRT prepares each node for the CPU before the delegate sees it, and few kernels have others.
_COMMON_TYPES = ("float32", "float16", "int8", "uint8", "int16", "int32", "bool")


class Inexact(Exception):
    """The node has no exact restatement."""


class Draft:
    """A tensor that the GPU cannot hold, for its rank or as int64, is read and written through a
    RESHAPE or a CAST. Its readers look through those, so that it ends up with none."""

    def __init__(
        self, editor: Editor, twins: dict[Value, Value], bounds: Callable[[Value], Bounds]
    ) -> None:
        """`twins` maps a value to one with the same elements, in another shape or in int32."""
        self._editor, self._twins, self.bounds = editor, twins, bounds
        self.new_twins: dict[Value, Value] = {}
        self.specs: list[Spec] = []
        self.edges: list[Spec] = []  # those among them that stay on the CPU, if they stay at all

    def is_stored(self, value: Value) -> bool:
        return value.is_constant if value.index == ABSENT else self._editor.is_stored(value)

    def constant(self, values: ArrayLike, like: Value) -> Value:
        array = np.asarray(values, like.dtype)
        if like.quant and (like.quant.axis is not None or like.quant.block):
            raise Inexact
        return new_value(array.shape, like.type, like.quant, array)

    def node(
        self,
        op: str,
        inputs: Sequence[Value | None],
        shape: Sequence[int],
        like: Value,
        options: Options | None = None,
    ) -> Value:
        """Add a node whose result has `shape`, and the type and scale of `like`."""
        if like.type not in _COMMON_TYPES:
            raise Inexact
        result = new_value(tuple(shape), like.type, like.quant)
        self.specs.append(Spec(op, tuple(inputs), (result,), options))
        return result

    def view(self, value: Value, shape: Sequence[int]) -> Value:
        shape = tuple(shape)
        if value.shape == shape and value.rank <= HIGHEST_RANK:
            return value
        if self.is_stored(value):
            return self.constant(value.array.reshape(shape), value)
        while (twin := self._twin(value)) and twin.type == value.type:
            value = twin
        return value if value.shape == shape else self._reshaped(value, shape)

    def narrow(self, value: Value) -> Value:
        """An int32 value for an int64 one whose elements fit. It may have another shape."""
        if value.type != "int64":
            return value
        if self.is_stored(value):
            return indices(value.array)
        while value.type == "int64" and (twin := self._twin(value)):
            value = twin
        return value if value.type == "int32" else self._cast(value, "int32")

    def declared(self, value: Value, shape: Shape) -> Value:
        """`value` under the shape of the node's own operand, which may be too long to compute."""
        if value.shape == shape or len(shape) <= HIGHEST_RANK or self.is_stored(value):
            return value if value.shape == shape else self.view(value, shape)
        alias = new_value(shape, value.type, value.quant)
        self.new_twins[alias] = value
        return alias

    def deliver(self, result: Value, output: Value) -> None:
        """Make `output` from a result that has its elements."""
        if output.rank <= HIGHEST_RANK:
            result = self.view(result, output.shape)
        elif self._twin(result) or result.rank > HIGHEST_RANK:
            result = self.view(result, (result.size,))
        if result.type != output.type:
            result = self._cast(result, output.type)
        last = self.specs[-1] if self.specs else None
        if last and last.outputs == (result,) and result.shape == output.shape:
            self.specs[-1] = replace(last, outputs=(output,))
            self.edges += [self.specs[-1]] if last in self.edges else []
            if twin := self.new_twins.pop(result, None):
                self.new_twins[output] = twin
        else:
            self._link(reshape(result, output))

    def _twin(self, value: Value) -> Value | None:
        return self.new_twins.get(value) or self._twins.get(value)

    def _reshaped(self, value: Value, shape: Shape) -> Value:
        if value.quant and value.quant.axis is not None:
            raise Inexact
        return self._link(reshape(value, new_value(shape, value.type, value.quant)))

    def _cast(self, value: Value, kind: str) -> Value:
        return self._link(Spec("CAST", (value,), (new_value(value.shape, kind),)))

    def _link(self, spec: Spec) -> Value:
        source, result = spec.input(), spec.outputs[0]
        self.specs.append(spec)
        if any(v.rank > HIGHEST_RANK or v.type == "int64" for v in (source, result)):
            self.edges.append(spec)
        # Never the way back to a tensor that the GPU cannot hold.
        if (source.rank <= HIGHEST_RANK and source.type != "int64") or result.type == "int64":
            self.new_twins[result] = source
        return result


def around(shape: Shape, axis: int, size: int | None = None) -> Shape:
    """Four dimensions, of which the third is `axis`. The GPU takes the first for a batch."""
    middle = shape[axis] if size is None else size
    return 1, math.prod(shape[:axis]), middle, math.prod(shape[axis + 1 :])


def runs(shape: Shape, kinds: Sequence[Hashable]) -> list[list[int]]:
    """The axes longer than 1, grouped where neighbours are of one kind."""
    axes = (axis for axis, size in enumerate(shape) if size != 1)
    return [list(run) for _, run in groupby(axes, kinds.__getitem__)]


def merged(shape: Shape, groups: Sequence[Sequence[int]]) -> Shape:
    """One axis for each group, after as many of size 1 as make four."""
    if len(groups) > HIGHEST_RANK:
        raise Inexact
    sizes = tuple(math.prod(shape[axis] for axis in group) for group in groups)
    return (1,) * (HIGHEST_RANK - len(sizes)) + sizes

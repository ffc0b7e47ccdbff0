"""Operators that find elements by their values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from litelower_lowering.ir.definition import (
    ANY,
    FLOAT,
    INDEX,
    Kernel,
    Op,
    Operand,
    Result,
    at_least,
    operator,
)
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.common.checks import (
    OPERAND_SHAPE,
    OPTION_VALUE,
    bad_value,
    index_type,
    resolve_axis,
    single_int,
    with_size,
)
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault, brackets
from litelower_models.graph import Array

_ORDERED = tuple(name for name in ANY if name != "complex64")


def descending_order(values: Array) -> Array:
    """Indices along the last axis from the largest value down. Ties keep their order."""
    return np.argsort(-values if values.dtype.kind == "f" else ~values, kind="stable")


@dataclass(frozen=True)
class ArgExtreme(Op):
    """The position of the first largest or smallest element along `axis`."""

    axis: int
    largest: bool
    type: str

    @classmethod
    def parse(cls, step: Step) -> Self:
        data, tensor = step.operands
        axis = resolve_axis(single_int(tensor, "axis"), data.rank, tensor)
        if not data.shape[axis]:
            message = f"axis {axis} of the input, {data}, has no element to choose"
            raise Fault(OPERAND_SHAPE, message, tensor=data.index)
        return cls(axis, step.name == "ARG_MAX", index_type(step, "output_type"))

    def infer(self, step: Step) -> Sequence[Result]:
        return [Result(with_size(step.input().shape, self.axis), self.type)]

    def is_old_declaration(self, step: Step) -> bool:
        return step.output.shape == with_size(step.input().shape, self.axis, 1)

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        def run(data: Array, _: Array) -> Array:
            if data.dtype.kind == "f" and np.isnan(data).any():  # it loses to every number
                best = np.fmax if self.largest else np.fmin
                positions = (data == best.reduce(data, self.axis, keepdims=True)).argmax(self.axis)
            else:
                positions = data.argmax(self.axis) if self.largest else data.argmin(self.axis)
            return np.asarray(positions, self.type)

        return run

    def describe(self) -> str:
        return f"a search along axis {self.axis}"


for _name, _table in [("ARG_MAX", "ArgMaxOptions"), ("ARG_MIN", "ArgMinOptions")]:
    operator(
        _name, Operand("input", _ORDERED), Operand("axis", INDEX, static=True), options=_table
    )(ArgExtreme)


@operator(
    "TOPK_V2",
    Operand("input", _ORDERED, rank=at_least(1)),
    Operand("k", (*INDEX, "int16"), static=True),
    outputs=2,
)
@dataclass(frozen=True)
class TopK(Op):
    k: int

    @classmethod
    def parse(cls, step: Step) -> Self:
        data, tensor = step.operands
        k = single_int(tensor, "k", 0)
        if k > data.shape[-1]:
            raise bad_value(tensor, "k", f"more than the last axis of {brackets(data.shape)} has")
        return cls(k)

    def infer(self, step: Step) -> Sequence[Result]:
        data, positions = step.input(), step.outputs[1]
        fits = positions.type == "int64" or (positions.type == "int16" and data.shape[-1] <= 2**15)
        shape = (*data.shape[:-1], self.k)
        return [Result(shape, data.type), Result(shape, positions.type if fits else "int32")]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        def run(data: Array, _: Array) -> Sequence[Array]:
            order = descending_order(data)[..., : self.k]
            return np.take_along_axis(data, order, -1), order.astype(step.outputs[1].dtype)

        return run


@operator("WHERE", Operand("condition"))
@dataclass(frozen=True)
class Where(Op):
    def infer(self, step: Step) -> Sequence[Result]:
        return [Result(None, "int64")]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        def run(condition: Array) -> Array:
            places = np.flatnonzero(condition)  # several times as quick as argwhere
            found = np.empty((places.size, condition.ndim), np.int64)
            for axis in reversed(range(condition.ndim if places.size else 0)):
                outer = places // condition.shape[axis]
                np.subtract(places, outer * condition.shape[axis], out=found[:, axis])
                places = outer
            return found

        return run


@operator("UNIQUE", Operand("input", _ORDERED, rank=1), outputs=2, options="UniqueOptions")
@dataclass(frozen=True)
class Unique(Op):
    """The distinct values in the order of their first appearance, and where each input went."""

    type: str

    @classmethod
    def parse(cls, step: Step) -> Self:
        return cls(index_type(step, "idx_out_type"))

    def infer(self, step: Step) -> Sequence[Result]:
        return [Result(None, step.input().type), Result(step.input().shape, self.type)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        def run(data: Array) -> Sequence[Array]:
            codes, count = _coded(data)
            firsts = np.full(count, data.size)
            np.minimum.at(firsts, codes, np.arange(data.size))
            firsts = np.sort(firsts[firsts < data.size])
            numbers = np.empty(count, self.type)
            numbers[codes[firsts]] = np.arange(firsts.size)
            return data[firsts], numbers[codes]

        return run


def _coded(data: Array) -> tuple[Array, int]:
    """A small number for each value, and a bound on those. Close integers need no sorting."""
    if data.dtype.kind in "iu" and data.size:
        low = int(data.min())
        if (count := int(data.max()) - low + 1) <= 4 * data.size:
            return np.subtract(data, low, dtype=np.int64), count
    distinct, codes = np.unique(data, return_inverse=True)
    return codes, distinct.size


@operator(
    "BUCKETIZE",
    Operand("input", (*FLOAT, *INDEX, "float64")),
    options="BucketizeOptions",
    options_required=True,
)
@dataclass(frozen=True)
class Bucketize(Op):
    boundaries: tuple[float, ...]

    @classmethod
    def parse(cls, step: Step) -> Self:
        boundaries = step.options["boundaries"] or ()
        if not all(low <= high for low, high in pairwise((-math.inf, *boundaries))):
            raise Fault(OPTION_VALUE, f"the boundaries {brackets(boundaries)} are not sorted")
        return cls(boundaries)

    def infer(self, step: Step) -> Sequence[Result]:
        return [Result(step.input().shape, "int32")]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        dtype = np.float64 if step.input().type == "float64" else np.float32
        edges = np.array(self.boundaries, dtype)
        return lambda data: edges.searchsorted(data.astype(dtype), "right").astype(np.int32)

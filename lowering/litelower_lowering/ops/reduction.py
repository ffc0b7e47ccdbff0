"""Operators that combine elements along axes or within segments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self, cast

import numpy as np

from litelower_lowering.ir.definition import (
    FLOAT,
    INDEX,
    QUANTIZED,
    Kernel,
    Op,
    Operand,
    Result,
    at_least,
    operator,
)
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.checks import (
    bad_value,
    check_indices,
    expect_same_quantization,
    expect_shape,
    expect_single,
    resolve_axis,
    single_int,
)
from litelower_lowering.ops.common.halves import in_float32
from litelower_lowering.ops.quant.fixed_point import (
    Multiplier,
    centred,
    quantize,
    round_away,
    saturate,
    scale_of,
    store,
    wide,
)
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import brackets
from litelower_models.graph import Array

Combination = Literal["sum", "mean", "prod", "max", "min", "any", "all"]

_NUMBERS = (*FLOAT, "float16", *QUANTIZED, *INDEX)
# fmax and fmin skip NaN, as LiteRT's comparisons do.
_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "max": np.fmax,
    "min": np.fmin,
    "any": np.logical_or,
    "all": np.logical_and,
}


def _combination(step: Step) -> Combination:
    return cast(Combination, step.name.rpartition("_")[2].lower())


def identity(kind: Combination, dtype: np.dtype[Any]) -> Any:
    """The result for no elements."""
    if kind not in ("max", "min"):
        return dtype.type(kind in ("prod", "all"))
    if dtype.kind == "b":
        return np.bool_(kind == "min")
    limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return dtype.type(limits.min if kind == "max" else limits.max)


@dataclass(frozen=True)
class Reduce(Op):
    kind: Combination
    axes: tuple[int, ...]  # sorted, without repeats
    keep_dims: bool
    count: int  # elements behind each result
    requantizes: bool  # works on real values, and not on stored ones

    @classmethod
    def parse(cls, step: Step) -> Self:
        (data, tensor), kind = step.operands, _combination(step)
        axes = tuple(sorted({resolve_axis(axis, data.rank, tensor) for axis in tensor.ints()}))
        is_quantized = data.type in QUANTIZED and data.type == step.output.type
        requantizes = is_quantized and kind not in ("max", "min")
        if requantizes and (data.quant or step.output.quant):
            data.per_tensor(), step.output.per_tensor()
        else:
            requantizes = False
            expect_same_quantization(data, step.output)
        count = math.prod(data.shape[axis] for axis in axes)
        return cls(kind, axes, step.options["keep_dims"], count, requantizes)

    def infer(self, step: Step) -> Sequence[Result]:
        data = step.input()
        kept = [axis for axis in range(data.rank) if self.keep_dims or axis not in self.axes]
        return [Result(tuple(1 if a in self.axes else data.shape[a] for a in kept), data.type)]

    def describe(self) -> str:
        verb = "keeps" if self.keep_dims else "drops"
        return f"a reduction that {verb} the axes {brackets(self.axes)}"

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        data, output = step.input(), step.output
        if self.requantizes and self.count:
            if self.kind == "prod":
                return self._quantized_product(data, output)
            return self._quantized_sum(data, output)
        if self.requantizes:
            nothing = np.full(output.shape, self.kind == "prod", np.float32)
            return lambda *_: quantize(nothing, output)
        settings: dict[str, Any] = {"axis": self.axes, "keepdims": self.keep_dims}
        if not self.count:
            settings["initial"] = identity(self.kind, data.dtype)
        elif self.kind in ("max", "min") and data.dtype.kind == "f":
            # The reference starts from the largest finite number, and so loses infinities.
            settings["initial"] = np.inf if self.kind == "min" else -np.inf
        combine = partial(_UFUNCS[self.kind].reduce, **settings)
        if self.kind != "mean":
            return in_float32(step, lambda array, _: combine(array, dtype=array.dtype))
        if data.dtype.kind == "f":
            return in_float32(step, lambda array, _: combine(array) / np.float32(self.count))

        def integer_mean(array: Array, _: Array) -> Array:
            total, count = combine(array, dtype=np.int64), max(self.count, 1)
            return np.asarray((total - np.fmod(total, count)) // count).astype(array.dtype)

        return integer_mean

    def _quantized_sum(self, data: Value, output: Value) -> Kernel:
        zero_point = data.per_tensor().zero_point
        factor = Multiplier.of(data.per_tensor().scale / output.per_tensor().scale)
        if self.kind == "mean":
            places = max(min(self.count.bit_length() - 1, 32, 31 + int(factor.shift)), 0)
            mantissa = (int(factor.mantissa) << places) // self.count
            factor = Multiplier(wide(mantissa), factor.shift - places)

        def run(array: Array, _: Array) -> Array:
            total = array.sum(self.axes, np.int64, keepdims=self.keep_dims)
            if self.kind == "mean" or data.type == "uint8":
                return store(factor.scale(saturate(total - zero_point * self.count)), output)
            # LiteRT's reference SUM misreads signed values as uint8, so this is its default one.
            scale = scale_of(data) / scale_of(output)
            bias = np.float32(-zero_point) * scale * np.float32(self.count)
            return store(round_away(np.nan_to_num(np.float32(total) * scale + bias)), output)

        return run

    def _quantized_product(self, data: Value, output: Value) -> Kernel:
        # Each factor takes an equal share of the rescaling, so that the product stays in range.
        share = output.per_tensor().scale ** (1 / self.count)
        factor = Multiplier.of(data.per_tensor().scale / share)

        def run(array: Array, _: Array) -> Array:
            rows = np.moveaxis(centred(array, data), self.axes, range(len(self.axes)))
            product, *others = rows.reshape(self.count, *output.shape)
            for row in others:
                product = saturate(factor.scale_wide(product * row))
            return store(factor.scale_wide(product), output)

        return run


for _names, _types in [
    (["MEAN"], _NUMBERS),
    (["SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"], (*_NUMBERS, "bool")),
    (["REDUCE_ANY", "REDUCE_ALL"], ("bool",)),
]:
    _axes = Operand("axes", INDEX, static=True)
    operator(_names, Operand("input", _types), _axes, options="ReducerOptions")(Reduce)


@operator(
    "CUMSUM",
    Operand("input", (*FLOAT, *INDEX), rank=at_least(1)),
    Operand("axis", INDEX),
    options="CumsumOptions",
)
@dataclass(frozen=True)
class Cumsum(Op):
    axis: int | None  # None where it is known only at run time
    exclusive: bool
    reverse: bool

    @classmethod
    def parse(cls, step: Step) -> Self:
        data, tensor = step.operands
        expect_single(tensor, "axis")
        axis = resolve_axis(tensor.ints()[0], data.rank, tensor) if tensor.is_constant else None
        return cls(axis, step.options["exclusive"], step.options["reverse"])

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        direction, skipped = -1 if self.reverse else 1, int(self.exclusive)

        def run(data: Array, stated: Array) -> Array:
            axis = resolve_axis(stated.item(), data.ndim, step.input(1))
            result = np.zeros(data.shape, data.dtype)
            terms, sums = (np.moveaxis(array, axis, 0)[::direction] for array in (data, result))
            np.cumsum(terms[: len(terms) - skipped], 0, data.dtype, out=sums[skipped:])
            return result

        return run


@operator(
    [f"UNSORTED_SEGMENT_{kind}" for kind in ("SUM", "PROD", "MAX", "MIN")],
    Operand("data", (*FLOAT, *INDEX)),
    Operand("segment ids", INDEX),
    Operand("segment count", INDEX, static=True),
)
@dataclass(frozen=True)
class Segments(Op):
    """Combines the slices of the data that have the same id. A negative id drops its slice."""

    kind: Combination
    count: int

    @classmethod
    def parse(cls, step: Step) -> Self:
        data, ids, tensor = step.operands
        reason = f"to begin the data's {brackets(data.shape)}"
        expect_shape(ids, "segment ids", data.shape[: ids.rank], reason)
        count = single_int(tensor, "segment count", 0)
        if ids.is_constant:
            check_indices(ids.array[ids.array >= 0], count, ids)
        return cls(_combination(step), count)

    def infer(self, step: Step) -> Sequence[Result]:
        data = step.input()
        return [Result((self.count, *data.shape[step.input(1).rank :]), data.type)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        def run(data: Array, ids: Array, *_: Array) -> Array:
            is_kept = ids >= 0
            check_indices(ids[is_kept], self.count, step.input(1))
            result = np.full(step.output.shape, identity(self.kind, data.dtype))
            _UFUNCS[self.kind].at(result, ids[is_kept], data[is_kept])
            return result

        return run


@operator(
    "SEGMENT_SUM",
    Operand("data", (*FLOAT, *INDEX), rank=at_least(1)),
    Operand("segment ids", INDEX, rank=1, static=True),
)
@dataclass(frozen=True)
class SortedSegments(Segments):
    @classmethod
    def parse(cls, step: Step) -> Self:
        data, ids = step.operands
        expect_shape(ids, "segment ids", data.shape[:1], "with one for each row of the data")
        if ids.size and (ids.array[0] != 0 or not np.isin(np.diff(ids.array), (0, 1)).all()):
            raise bad_value(ids, "segment ids", "but must start at 0 and rise by 0 or 1")
        return cls("sum", int(ids.array.max(initial=-1)) + 1)

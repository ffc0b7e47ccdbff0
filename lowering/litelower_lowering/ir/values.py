"""Tensors as validation resolves them: checked, with inferred shapes and folded constants."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from litelower_lowering.ir import limits
from litelower_models.diagnostics import CODES, Code, Fault, brackets
from litelower_models.format import schema, storage
from litelower_models.format.tables import TENSOR_DECLARATION
from litelower_models.graph import Array, Quantization, Shape, Tensor

QUANTIZATION = Code(
    "quantization",
    "error",
    "A quantized tensor needs finite, positive scales and zero points within its type: one of "
    "each for the tensor, or one for each slice along its quantized dimension.",
)

_QUANTIZABLE = frozenset({"int2", "int4", "uint4", "int8", "uint8", "int16", "int32", "int64"})


@dataclass(frozen=True, slots=True, eq=False)
class Quant:
    """real = scale * (stored - zero_point).

    Per tensor, `axis` is None and both arrays have one element. Per channel they have one for each
    slice along `axis`. Blockwise they are [rows, columns / block].
    """

    scales: Array
    zero_points: Array
    axis: int | None = None
    block: int = 0

    @property
    def scale(self) -> float:
        return float(self.scales.flat[0])

    @property
    def zero_point(self) -> int:
        return int(self.zero_points.flat[0])

    def same_as(self, other: Quant | None) -> bool:
        return (
            other is not None
            and self.axis == other.axis
            and np.array_equal(self.scales, other.scales)
            and np.array_equal(self.zero_points, other.zero_points)
        )

    def broadcast(self, rank: int) -> tuple[Array, Array]:
        """Scales and zero points that broadcast against a tensor of this rank."""
        if self.block:
            return self.scales.repeat(self.block, -1), self.zero_points.repeat(self.block, -1)
        shape = [-1 if axis == self.axis else 1 for axis in range(rank)]
        return self.scales.reshape(shape), self.zero_points.reshape(shape)


@dataclass(frozen=True, slots=True)
class Stored:
    """The source of a constant that is in the file."""

    tensor: Tensor

    def __call__(self) -> Array:
        return storage.decode(self.tensor)


@dataclass(slots=True, eq=False)
class Value:
    """One tensor in one analysis of a subgraph. Values compare and hash by identity."""

    subgraph: int
    index: int
    tensor: Tensor  # the declaration in the file
    type: str
    shape: Shape
    quant: Quant | None = None
    # A constant, or a function that makes it, so that weights are read only when they are needed.
    source: Array | Callable[[], Array] | None = None
    # When set, `shape` is only the declared hint, and this says where run-time shapes begin.
    dynamic: str | None = None
    resized: bool = False  # depends on an input whose shape is not the declared one
    # What its node gives, where that is not what is declared and so one of them is wrong.
    inferred: tuple[Shape, str] | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return storage.dtype_of(self.type)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_constant(self) -> bool:
        return self.source is not None

    @property
    def is_variable(self) -> bool:
        return self.tensor.is_variable

    @property
    def array(self) -> Array:
        """The constant's elements, dense and unpacked. Never write to them."""
        assert self.source is not None
        return self.source() if callable(self.source) else self.source

    def ints(self) -> tuple[int, ...]:
        return tuple(map(int, self.array.ravel().tolist()))

    def __str__(self) -> str:
        return f"tensor {self.index} ({self.type} {brackets(self.shape)})"

    def per_tensor(self) -> Quant:
        """The one scale and zero point that this tensor must have."""
        quant = self.per_channel(None)
        if quant.scale == 0:
            raise Fault(QUANTIZATION, f"{self} has the scale 0", tensor=self.index)
        return quant

    def per_channel(self, axis: int | None) -> Quant:
        """The quantization that this tensor must have, per tensor or along `axis`."""
        if self.quant is None:
            message = f"{self} needs a positive scale and a zero point, but has none"
            raise Fault(QUANTIZATION, message, tensor=self.index, fix="quantize the model again")
        if self.quant.block or self.quant.axis not in (None, axis):
            found = "in blocks" if self.quant.block else f"along axis {self.quant.axis}"
            wanted = "per tensor" + ("" if axis is None else f" or along axis {axis}")
            message = f"{self} is quantized {found}, but must be quantized {wanted}"
            fix = f"quantize tensor {self.index} {wanted}, or leave this node in float"
            raise Fault(QUANTIZATION, message, tensor=self.index, fix=fix)
        return self.quant


def declare(subgraph: int, index: int, tensors: Sequence[Tensor]) -> Value:
    """The value that a tensor's declaration describes. Raises a Fault for an ill-formed one."""
    tensor = tensors[index]
    value = Value(subgraph, index, tensor, tensor.type, tensor.shape)
    try:
        _check_declaration(tensor)
        if tensor.data is not None and not tensor.is_variable:
            check_size(value)
            storage.check_constant(tensor)
            value.source = Stored(tensor)
        if tensor.quantization and tensor.quantization.details:
            check_size(value)
            value.quant = _blockwise(tensor, tensor.quantization, tensors)
        elif tensor.quantization and tensor.type in _QUANTIZABLE:
            value.quant = _affine(tensor, tensor.quantization)
    except Fault as fault:
        fault.prefix(f'tensor {index} "{tensor.name}" ', index)
        raise
    return value


def check_size(value: Value) -> None:
    if value.rank > limits.LARGEST_RANK:
        message = f"has {value.rank} dimensions, and the limit is {limits.LARGEST_RANK}"
        raise Fault(limits.LIMIT_EXCEEDED, message, tensor=value.index)
    # Zeros do not excuse the other sizes: kernels still count and loop over them.
    nbytes = math.prod(filter(None, value.shape)) * value.dtype.itemsize
    if nbytes > limits.LARGEST_TENSOR_BYTES:
        message = (
            f"would take {nbytes} bytes as {value.type} {brackets(value.shape)}, and the limit "
            f"for one tensor is {limits.LARGEST_TENSOR_BYTES}"
        )
        raise Fault(limits.LIMIT_EXCEEDED, message, tensor=value.index)
    if (longest := max(value.shape, default=0)) > limits.LARGEST_DIMENSION:
        message = f"has a dimension of {longest}, and the limit is {limits.LARGEST_DIMENSION}"
        raise Fault(limits.LIMIT_EXCEEDED, message, tensor=value.index)


def _check_declaration(tensor: Tensor) -> None:
    if tensor.type not in schema.TYPE_CODES:
        raise Fault(TENSOR_DECLARATION, f"has the unknown {tensor.type}")
    if len(tensor.shape) > limits.LARGEST_RANK:
        message = f"has {len(tensor.shape)} dimensions, and the limit is {limits.LARGEST_RANK}"
        raise Fault(limits.LIMIT_EXCEEDED, message)
    if tensor.shape and min(tensor.shape) < 0:
        raise Fault(TENSOR_DECLARATION, f"has a negative size in {brackets(tensor.shape)}")
    if problem := tensor.problem:
        raise Fault(CODES[problem.code], problem.message, fix=problem.fix)


def _affine(tensor: Tensor, declared: Quantization) -> Quant | None:
    scales, zero_points = declared.scales, declared.zero_points
    if not scales.size:
        return None
    if zero_points.size <= 1 and scales.size != zero_points.size:
        zero_points = np.full(scales.size, zero_points.sum())
    if zero_points.size != scales.size:
        raise Fault(QUANTIZATION, f"has {scales.size} scales but {zero_points.size} zero points")
    lowest, highest = _extremes(scales)
    if not 0 <= lowest <= highest < math.inf:
        raise Fault(QUANTIZATION, f"has the scale {highest if lowest >= 0 else lowest:g}")
    if highest == 0 and tensor.data is None:
        return None  # converters write a zero scale on plain integers
    low, high = storage.integer_range(tensor.type)
    lowest, highest = _extremes(zero_points)
    if lowest < low or highest > high:
        point = lowest if lowest < low else highest
        raise Fault(QUANTIZATION, f"has the zero point {point}, outside {tensor.type}")
    if scales.size == 1:
        return Quant(scales, zero_points)
    # Some converters copy the filter's axis to its bias, where only one axis can be meant.
    axis = 0 if len(tensor.shape) == 1 else declared.axis
    if not 0 <= axis < len(tensor.shape) or tensor.shape[axis] != scales.size:
        message = f"has {scales.size} scales along axis {axis} of {brackets(tensor.shape)}"
        raise Fault(QUANTIZATION, message)
    return Quant(scales, zero_points, axis)


def _extremes(values: Array) -> tuple[Any, Any]:
    if values.size == 1:
        return values.item(), values.item()
    return values.min().item(), values.max().item()


def _blockwise(tensor: Tensor, declared: Quantization, tensors: Sequence[Tensor]) -> Quant:
    """Blocks of any shape are restated as equal runs along the last axis."""
    assert declared.details is not None
    scheme, fields, shape = declared.details.table, declared.details.fields, tensor.shape
    if scheme != "BlockwiseQuantization" or tensor.type not in _QUANTIZABLE or not shape:
        message = f"has {scheme}, which no kernel reads on {tensor.type} {brackets(shape)}"
        raise Fault(QUANTIZATION, message, fix="quantize it per tensor, per channel or in blocks")
    blocks = fields.get("block_shape")
    if not blocks:
        if declared.axis not in (0, len(shape) - 1):  # converters leave it at 0 for the last
            raise Fault(QUANTIZATION, f"has blocks along axis {declared.axis}, not the last")
        if (size := fields["block_size"]) <= 0 or shape[-1] % size:
            raise Fault(QUANTIZATION, f"has blocks of {size}, which do not tile its last axis")
        blocks = (*[1] * (len(shape) - 1), size)
    if len(blocks) != len(shape) or min(blocks) <= 0:
        raise Fault(QUANTIZATION, f"has blocks of {brackets(blocks)} in {brackets(shape)}")
    counts = tuple(-(-size // block) for size, block in zip(shape, blocks, strict=True))
    run = math.gcd(blocks[-1], shape[-1])  # the last block may be cut short

    def per_run(index: int, types: Sequence[str]) -> Array:
        table = tensors[index] if 0 <= index < len(tensors) else None
        if table is None or table.data is None or table.sparsity or table.type not in types:
            raise Fault(QUANTIZATION, f"takes its blocks from tensor {index}, no usable constant")
        _check_declaration(table)
        storage.check_constant(table)
        values = storage.decode(table, aligned=False)  # a view, so nothing is read
        if fields.get("block_shape") and values.ndim == len(shape):
            fits = all(n in (1, count) for n, count in zip(values.shape, counts, strict=True))
        elif fits := values.size == math.prod(counts):
            values = values.reshape(counts)
        if not fits:
            raise Fault(QUANTIZATION, f"has {brackets(counts)} blocks, unlike tensor {index}")
        values = np.broadcast_to(values, counts)
        for axis, (size, block) in enumerate(zip(shape, blocks, strict=True)):
            if (stride := run if axis == len(shape) - 1 else 1) != block:
                values = values.take(np.arange(0, size, stride) // block, axis)
        return values

    scales = per_run(fields["scales"], ("float16", "float32"))
    if fields["zero_points"] < 0:
        return Quant(scales, np.broadcast_to(np.int8(0), scales.shape), block=run)
    return Quant(scales, per_run(fields["zero_points"], sorted(_QUANTIZABLE)), block=run)

"""How tensor elements are stored: plain, packed below a byte, sparse, or as strings."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from litelower_models.diagnostics import Code, Fault, brackets
from litelower_models.graph import Array, Shape, Sparsity, Tensor

CONSTANT_SIZE = Code(
    "constant-size",
    "error",
    "A constant's buffer must hold the bytes that its shape and type call for, and after them "
    "at most a few zeros of padding.",
)
SPARSE_ENCODING = Code(
    "sparse-encoding",
    "error",
    "A sparse constant's traversal order, blocks, segments and indices must describe positions "
    "inside its shape, one for each stored value.",
)

_WIDEST_ALIGNMENT = 64
_UNPACKED_AT_ONCE = 2**16  # bytes, so that each pass finds them in the cache
_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}
# Types that NumPy lacks. Packed integers are unpacked; the others are carried as their bits.
_CARRIERS = {
    "int4": "int8",
    "uint4": "uint8",
    "int2": "int8",
    "float8_e4m3fn": "uint8",
    "float8_e5m2": "uint8",
    "string": "object",
    "resource": "int32",
    "variant": "object",
}


@cache
def dtype_of(tensor_type: str) -> np.dtype[Any]:
    """The NumPy type that holds elements of a tensor type."""
    if tensor_type == "bfloat16":
        import ml_dtypes  # slow to import

        dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return dtype
    return np.dtype(_CARRIERS.get(tensor_type, tensor_type))


def _bits(tensor_type: str) -> int:
    return _PACKED_BITS.get(tensor_type) or 8 * dtype_of(tensor_type).itemsize


@cache
def integer_range(tensor_type: str) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    count = 1 << _bits(tensor_type)
    return (0, count - 1) if tensor_type.startswith("uint") else (-count // 2, count // 2 - 1)


def stored_bytes(tensor_type: str, count: int) -> int:
    return (count * _bits(tensor_type) + 7) // 8


def check_constant(tensor: Tensor) -> None:
    """Raise a Fault unless `decode` can read the tensor. Reads no dense weights."""
    assert tensor.data is not None
    count = math.prod(tensor.shape)
    if dtype_of(tensor.type).hasobject:
        _string_offsets(tensor.data, count)
        return
    if tensor.sparsity:
        count = _sparse_positions(tensor.sparsity, tensor.shape, tensor.data.size * 4).size
    expected = stored_bytes(tensor.type, count)
    padding = tensor.data[expected:]
    if tensor.data.size < expected or padding.size >= _WIDEST_ALIGNMENT or padding.any():
        raise Fault(
            CONSTANT_SIZE,
            f"needs {expected} bytes for {count} {tensor.type} values in "
            f"{brackets(tensor.shape)}, but its buffer holds {tensor.data.size}",
        )


def decode(tensor: Tensor, *, aligned: bool = True) -> Array:
    """A constant's elements as a dense array, a view of the file wherever that is possible."""
    assert tensor.data is not None
    dtype, count = dtype_of(tensor.type), math.prod(tensor.shape)
    if dtype.hasobject:
        return _decode_strings(tensor.data, count).reshape(tensor.shape)
    values: Array
    if bits := _PACKED_BITS.get(tensor.type):
        values = _unpacked(tensor.data, bits, dtype)
    elif tensor.type == "bool":
        values = tensor.data != 0
    else:
        values = tensor.data[: tensor.data.size - tensor.data.size % dtype.itemsize].view(dtype)
        values = np.require(values, requirements="A") if aligned else values
    if tensor.sparsity is None:
        return values[:count].reshape(tensor.shape)
    positions = _sparse_positions(tensor.sparsity, tensor.shape, values.size)
    dense = np.zeros(count, dtype)
    dense[positions] = values[: positions.size]
    return dense.reshape(tensor.shape)


def _unpacked(data: Array, bits: int, dtype: np.dtype[Any]) -> Array:
    """A word for each byte takes its fields, one at the top of each of its own bytes."""
    fields = 8 // bits
    words = np.empty(data.size, f"<u{fields}")
    for start in range(0, data.size, _UNPACKED_AT_ONCE):
        part = slice(start, start + _UNPACKED_AT_ONCE)
        given, made = data[part].astype(words.dtype), words[part]
        np.left_shift(given, 8 - bits, out=made)
        for field in range(1, fields):
            made |= given << (field + 1) * (8 - bits)
        values = made.view(dtype)
        values >>= 8 - bits  # which extends the sign, and drops the other fields
    return words.view(dtype)


def encode(values: Array, tensor_type: str) -> Array:
    """The bytes that store `values` densely."""
    flat = np.ascontiguousarray(values, dtype_of(tensor_type)).reshape(-1)
    if tensor_type == "string":
        strings = [text.encode() if isinstance(text, str) else bytes(text) for text in flat]
        offsets = np.cumsum([4 * (len(strings) + 2), *map(len, strings)])
        header = np.array([len(strings), *offsets], "<i4")
        return np.frombuffer(header.tobytes() + b"".join(strings), np.uint8)
    if bits := _PACKED_BITS.get(tensor_type):
        fields = np.pad(flat.view(np.uint8) & (2**bits - 1), (0, -flat.size % (8 // bits)))
        shifted = fields.reshape(-1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8)
        packed: Array = shifted.sum(axis=1, dtype=np.uint8)
        return packed
    return flat.view(np.uint8)


def _string_offsets(data: Array, count: int) -> Array:
    header = data[: data.size // 4 * 4].view("<i4")[: count + 2].astype(np.int64)
    offsets = header[1:]
    if (
        header.size != count + 2
        or header[0] != count
        or (np.diff(offsets, prepend=0, append=data.size) < 0).any()
    ):
        raise Fault(CONSTANT_SIZE, f"does not hold the {count} strings that its shape calls for")
    return offsets


def _decode_strings(data: Array, count: int) -> Array:
    offsets = _string_offsets(data, count)
    strings = np.empty(count, object)
    strings[:] = [data[offsets[i] : offsets[i + 1]].tobytes() for i in range(count)]
    return strings


def _sparse_positions(sparsity: Sparsity, shape: Shape, most: int) -> Array:
    """The flat index of each stored value, of which there can be at most `most`."""
    extents, strides = _sparse_levels(sparsity, shape)
    positions = np.zeros(1, np.int64)
    for level, dimension in zip(sparsity.traversal_order, sparsity.dimensions, strict=True):
        if dimension.segments is None or dimension.indices is None:
            if dimension.size != extents[level] or positions.size * dimension.size > most + 2**24:
                raise Fault(
                    SPARSE_ENCODING, f"has a dense level of the wrong size {dimension.size}"
                )
            positions = (positions[:, None] + np.arange(dimension.size) * strides[level]).ravel()
            continue
        segments, indices = dimension.segments.astype(np.int64), dimension.indices.astype(np.int64)
        if (
            segments.size != positions.size + 1
            or (segments[0], segments[-1]) != (0, indices.size)
            or (np.diff(segments) < 0).any()
            or ((indices < 0) | (indices >= extents[level])).any()
        ):
            raise Fault(SPARSE_ENCODING, f"has segments or indices outside {brackets(shape)}")
        positions = np.repeat(positions, np.diff(segments)) + indices * strides[level]
    return positions


def _sparse_levels(sparsity: Sparsity, shape: Shape) -> tuple[list[int], list[int]]:
    """Extent and flat stride of each axis, counted in blocks, and then of each block axis."""
    order, rank = sparsity.traversal_order, len(shape)
    levels = rank + len(sparsity.block_map)
    if sorted(order) != list(range(levels)) or len(sparsity.dimensions) != levels:
        raise Fault(SPARSE_ENCODING, f"has the traversal order {brackets(order)} at rank {rank}")
    extents = list(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for level, axis in enumerate(sparsity.block_map, rank):
        block = sparsity.dimensions[order.index(level)].size
        if not 0 <= axis < rank or block <= 0 or extents[axis] % block:
            raise Fault(SPARSE_ENCODING, f"has blocks of {block} that do not tile axis {axis}")
        extents.append(block)
        strides.append(strides[axis])
        extents[axis] //= block
        strides[axis] *= block
    return extents, strides

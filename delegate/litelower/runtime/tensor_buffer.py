"""LiteRT's `TensorBuffer`, in host memory."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from litelower.runtime.binding import address
from litelower_lowering.execution.alignment import aligned_zeros
from litelower_models.format.storage import dtype_of, stored_bytes
from litelower_models.graph import Array, Shape

# LiteRT's, and int16, without which a model with 16-bit activations could not be fed.
_FLOATS = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_TYPES = (*_FLOATS, "bool", "int64", "int32", "int16", "int8", "uint8")
_MOST_BINDINGS = 16


class Bindings(dict[tuple[Any, ...], Callable[[], object] | None]):
    """Calls by the `id` of each of their buffers. One goes when any of those buffers does.

    None marks buffers that have come once.
    """

    def keep(
        self, key: tuple[Any, ...], call: Callable[[], object] | None, buffers: list[TensorBuffer]
    ) -> None:
        if len(self) >= _MOST_BINDINGS and key not in self:
            self.pop(next(iter(self)), None)
        self[key], reference = call, weakref.ref(self)
        for buffer in buffers:
            buffer._bindings[id(self)] = reference


class TensorBuffer:
    """Memory for one tensor. As in LiteRT, `read` and `write` move bytes from its start."""

    def __init__(self, memory: Array, type: str, shape: Shape, *, is_lent: bool = False) -> None:
        self._bindings: dict[int, weakref.ref[Bindings]] = {}
        self._capsule: Array | None = memory  # as bytes
        self._type, self._shape, self._is_lent = type, shape, is_lent
        self._address = address(memory)

    @classmethod
    def create_from_host_memory(cls, data_array: Array) -> TensorBuffer:
        """A buffer that is the array's own memory, however that is aligned."""
        type = _type_name(_checked(data_array).dtype)
        if not data_array.flags.c_contiguous:
            raise ValueError("data_array must be C-contiguous for zero-copy host-memory binding")
        return cls(_bytes(data_array), type, data_array.shape, is_lent=True)

    @classmethod
    def _for_tensor(cls, type: str, shape: Shape) -> TensorBuffer:
        return cls(aligned_zeros(nbytes_of(type, shape)), type, shape)

    def write(self, data_array: Array) -> None:
        _type_name(_checked(data_array).dtype, self._type)
        memory, source = self._live("WriteTensorBuffer"), _bytes(data_array)
        if source.size > memory.size:
            raise RuntimeError(
                "WriteTensorBuffer: source buffer is larger than the tensor buffer: "
                f"{source.size} bytes against {memory.size}"
            )
        memory[: source.size] = source

    def read(self, num_elements: int, output_dtype: DTypeLike) -> Array:
        """A copy of the first elements, as a flat array."""
        try:
            dtype = np.dtype(output_dtype)
        except TypeError:
            raise ValueError(f"Unsupported dtype: {output_dtype}") from None
        _type_name(dtype, self._type)
        memory, result = self._live("ReadTensorToBuffer"), np.empty(num_elements, dtype)
        if result.nbytes > memory.size:
            raise RuntimeError(
                "ReadTensorToBuffer: destination buffer is larger than the tensor buffer: "
                f"{result.nbytes} bytes against {memory.size}"
            )
        _bytes(result)[:] = memory[: result.nbytes]
        return result

    def get_tensor_details(self) -> dict[str, Any]:
        self._live("GetTensorDetails")
        return {"dtype": self._type, "shape": list(self._shape)}

    def destroy(self) -> None:
        """Let go of the memory. The buffer cannot be used again."""
        self._capsule = None
        self._unbind()

    @property
    def capsule(self) -> Array:
        """Its bytes. LiteRT gives a handle here, which only its own native code can use."""
        if self._capsule is None:
            raise ValueError("TensorBuffer has been destroyed")
        return self._capsule

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a TensorBuffer cannot be copied or pickled; read() its contents")

    def _receive(self, result: Array, type: str) -> bool:
        """Take the size of a result that only a run could tell. False if it has no room."""
        if result.nbytes > self.capsule.size:
            if self._is_lent:
                return False
            self._unbind()
            self._capsule = aligned_zeros(result.nbytes)
            self._address = address(self._capsule)
        if (type, result.shape) != (self._type, self._shape):
            self._type, self._shape = type, result.shape
            self._unbind()
        self.capsule[: result.nbytes] = _bytes(result)
        return True

    def _live(self, action: str) -> Array:
        if self._capsule is None:
            raise RuntimeError(f"{action}: invalid capsule: the TensorBuffer has been destroyed")
        return self._capsule

    def _unbind(self) -> None:
        this = id(self)
        while self._bindings:
            if bindings := self._bindings.popitem()[1]():
                for key in list(bindings):
                    if this in key:
                        bindings.pop(key, None)

    __del__ = _unbind  # before another object can be given its id


def is_bufferable(type: str) -> bool:
    """Whether its elements are whole bytes in a row."""
    return not dtype_of(type).hasobject and stored_bytes(type, 8) >= 8


def nbytes_of(type: str, shape: Shape) -> int:
    if not is_bufferable(type):
        raise RuntimeError(f"a TensorBuffer cannot hold {type}; use `load` or `Interpreter`")
    return stored_bytes(type, math.prod(shape))


def _checked(data_array: object) -> Array:
    if not isinstance(data_array, np.ndarray):
        raise ValueError("data_array must be a NumPy array")
    return data_array


@cache  # NumPy takes microseconds over a type's name
def _type_name(dtype: np.dtype[Any], own: str = "") -> str:
    if not dtype.isnative or (dtype.name not in _TYPES and dtype.name != own):
        raise ValueError(f"Unsupported dtype: {dtype}")
    return dtype.name


def _bytes(array: Array) -> Array:
    return np.asarray(array).ravel().view(np.uint8)

"""One store of packed weights for each loaded model, whatever its signatures, sizes and callers.

Constants are told apart by where they lie in the file, so tensors that share a buffer share what is
packed from it. Once they are packed, the file's own pages leave memory until they are read again.
"""

from __future__ import annotations

import hashlib
import mmap
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from litelower_lowering.execution.alignment import ALIGNMENT, aligned_zeros
from litelower_lowering.execution.evaluation import Deferred
from litelower_lowering.ir.values import Stored, Value
from litelower_lowering.runtime import Runtime
from litelower_models.graph import Array

_Made = TypeVar("_Made")

# What these give follows from their operands and their output's declaration, without options.
_PLAIN_NODES = frozenset({"CAST", "DENSIFY", "DEQUANTIZE", "RESHAPE", "TRANSPOSE"})
_SLAB_BYTES = 2**26
_LEAST_SLAB_USE = 2**21  # until this much is packed, a huge page would be mostly waste
_LEAST_RELEASED = 2**16


class Shelf:
    """What has been made from some constants, by how it was made."""

    def __init__(self, store: WeightStore | None = None) -> None:
        self.store = store or WeightStore()
        self._made: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """Two threads may both make it. The first to finish wins."""
        if key not in self._made:
            self._made.setdefault(key, make())
        made: _Made = self._made[key]
        return made

    def part(self, *key: Hashable) -> Shelf:
        return self.get(key, lambda: Shelf(self.store))


class WeightStore:
    def __init__(self) -> None:
        self.nbytes = 0
        self._room: Array = np.empty(0, np.uint8)
        self._files: set[mmap.mmap] = set()
        self._lock = threading.Lock()

    def allocate(self, nbytes: int) -> Array:
        """Zeros, after the last ones: a model streams its weights in the order of their packing."""
        self.nbytes += nbytes
        if self.nbytes < _LEAST_SLAB_USE or not self._lock.acquire(blocking=False):
            return aligned_zeros(nbytes)
        try:
            if nbytes > self._room.size:
                self._room = aligned_zeros(max(nbytes, _SLAB_BYTES))
            taken, self._room = self._room[:nbytes], self._room[nbytes + -nbytes % ALIGNMENT :]
            return taken
        finally:
            self._lock.release()

    def release_files(self, nbytes_read: int) -> None:
        for file in tuple(self._files) if nbytes_read >= _LEAST_RELEASED else ():
            file.madvise(mmap.MADV_DONTNEED)

    def identity(self, value: Value | None) -> Hashable:
        """Equal for equal constants. Raises LookupError for one that cannot be recognised again."""
        if value is None:
            return None
        source, quant = value.source, value.quant
        if isinstance(source, Stored):
            data = source.tensor.data
            assert data is not None
            if isinstance(file := getattr(data.base, "obj", None), mmap.mmap):
                self._files.add(file)
            content: Hashable = data.ctypes.data, id(source.tensor.sparsity)
        elif isinstance(source, Deferred) and source.step.name in _PLAIN_NODES:
            content = source.step.name, *map(self.identity, source.step.inputs)
        elif isinstance(source, np.ndarray):
            content = _digest(source)
        else:
            raise LookupError(value)
        scaling = quant and (quant.axis, _digest(quant.scales), _digest(quant.zero_points))
        return content, value.type, value.shape, scaling


def shelf_for(runtime: Runtime, *constants: Value | None) -> Shelf:
    root: Shelf = runtime.shared.get("packed") or runtime.shared.setdefault("packed", Shelf())
    try:
        return root.part(*map(root.store.identity, constants))
    except LookupError:
        return Shelf(root.store)


def narrow_form(value: Value) -> Value:
    """The constant that a folded DEQUANTIZE expands into `value`, or else `value` itself."""
    source = value.source
    is_expanded = isinstance(source, Deferred) and source.step.name == "DEQUANTIZE"
    return source.step.input() if is_expanded and isinstance(source, Deferred) else value


def stored_form(value: Value) -> Array | None:
    """A constant's bytes, if the file has them whole."""
    source = value.source
    return source.tensor.data if isinstance(source, Stored) and not source.tensor.sparsity else None


def _digest(array: Array) -> Hashable:
    if not any(array.strides):
        return array.shape, array.flat[:1].tobytes()
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return array.shape, hashlib.sha1(content.data, usedforsecurity=False).digest()

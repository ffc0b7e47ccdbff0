"""Buffers, and strided views of them. Reshapes, transposes and slices only make new views."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from litelower_models.graph import Array, Shape

ITEM_BYTES = {
    "bool": 1, "int8": 1, "uint8": 1, "int16": 2, "bfloat16": 2, "float16": 2, "int32": 4,
    "float32": 4, "int64": 8,
}  # fmt: skip
LOWEST = {"int8": -128, "uint8": 0, "int16": -32768}
LARGEST_EXACT_FLOAT = 2**24  # float32 has every integer up to here


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory for `size` elements.

    Kernels see 8- and 16-bit integers as float32, less their zero point. `limits` is then their
    range, and `storage` may be any type that holds it, so it is chosen to suit the readers.
    """

    size: int
    storage: str
    # A "fixed" buffer lasts as long as its runner. The runtime owns the memory of a "state" one.
    kind: Literal["scratch", "fixed", "constant", "state"] = "scratch"
    limits: tuple[int, int] | None = None
    content: Callable[[], Array] | None = None
    is_settled: bool = True  # whether `storage` is final
    # Whether any element is written more than once. Passes keep the order of such a buffer's uses.
    is_mutable: bool = False
    slack: int = 0  # elements past the end that a dot product may read and multiply by zero

    @property
    def zero(self) -> int:
        """What is stored for the value 0."""
        if self.limits is None or self.storage == "float32":
            return 0
        low, high = self.limits
        is_widened = self.storage == "int16" and high - low < 256
        return 0 if is_widened else LOWEST[self.storage] - low

    @property
    def type(self) -> str:
        """The type of its values in expressions."""
        return "float32" if self.limits or self.storage.endswith("float16") else self.storage

    @property
    def largest(self) -> int:
        """The largest magnitude of its 8- or 16-bit values."""
        assert self.limits is not None
        return max(map(abs, self.limits))

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.storage]

    @property
    def nbytes(self) -> int:
        return (self.size + self.slack) * self.item_bytes


class View(NamedTuple):
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it has each element of its buffer exactly once."""
        ordered = self.permute(self.order())
        return self.size == self.buffer.size and ordered.is_dense

    @property
    def is_dense(self) -> bool:
        wanted = dense_strides(self.shape)
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted, strict=True)
        )

    def order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost."""
        spans = [
            abs(s) if n > 1 and s else math.inf
            for n, s in zip(self.shape, self.strides, strict=True)
        ]
        return sorted(range(len(spans)), key=lambda axis: -spans[axis])

    def permute(self, axes: Sequence[int]) -> View:
        buffer, shape, strides, offset = self
        return View(
            buffer, tuple([shape[a] for a in axes]), tuple([strides[a] for a in axes]), offset
        )

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + start * strides[axis]
        shape[axis], strides[axis] = count, strides[axis] * step if count > 1 else 0
        return View(self.buffer, tuple(shape), tuple(strides), offset)

    def at(self, axis: int, position: int) -> View:
        others = [other for other in range(len(self.shape)) if other != axis % len(self.shape)]
        return self.slice(axis, position, 1).permute(others)

    def insert(self, axis: int, count: int = 1, stride: int = 0) -> View:
        shape = (*self.shape[:axis], count, *self.shape[axis:])
        strides = (*self.strides[:axis], stride, *self.strides[axis:])
        return View(self.buffer, shape, strides, self.offset)

    def split(self, axis: int, inner: int) -> View:
        """Make two axes of one."""
        return self.slice(axis, 0, self.shape[axis] // inner, inner).insert(
            axis + 1, inner, self.strides[axis]
        )

    def broadcast(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        kept = (stride if n > 1 else 0 for n, stride in zip(self.shape, self.strides, strict=True))
        return View(
            self.buffer, shape, (0,) * (len(shape) - len(self.shape)) + (*kept,), self.offset
        )

    def reshape(self, shape: Shape) -> View | None:
        """The same elements in row-major order, if strides can express that."""
        if shape == self.shape:
            return self
        if [n for n in shape if n > 1] == [n for n in self.shape if n > 1]:
            strides = (s for n, s in zip(self.shape, self.strides, strict=True) if n > 1)
            return self._replace(
                shape=shape, strides=tuple(next(strides) if n > 1 else 0 for n in shape)
            )
        return rebase(dense(self.buffer, shape), dense(self.buffer, self.shape), self)


def dense_strides(shape: Shape) -> Shape:
    strides, span = [], 1
    for size in reversed(shape):
        strides.append(span if size > 1 else 0)
        span *= size
    return tuple(reversed(strides))


def dense(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> View:
    """All of a buffer, with its axes laid out in `order`."""
    if order is None:
        return View(buffer, shape, dense_strides(shape))
    laid_out = dense(buffer, tuple(shape[axis] for axis in order))
    return laid_out.permute([list(order).index(axis) for axis in range(len(shape))])


def table(content: Array) -> View:
    """A constant of our own making."""
    buffer = Buffer(content.size, content.dtype.name, "constant", content=lambda: content)
    if buffer.storage in LOWEST:
        buffer.limits = LOWEST[buffer.storage], LOWEST[buffer.storage] + 256**buffer.item_bytes - 1
    return dense(buffer, content.shape)


def temporary(shape: Shape, storage: str = "float32", order: Sequence[int] | None = None) -> View:
    return dense(Buffer(math.prod(shape), storage), shape, order)


def like(model: Buffer, shape: Shape, order: Sequence[int] | None = None) -> View:
    """A new buffer for the same kind of values, whose storage is still open if they are bytes."""
    buffer = Buffer(math.prod(shape), model.storage, limits=model.limits)
    buffer.is_settled = model.limits is None or model.limits[1] - model.limits[0] > 255
    return dense(buffer, shape, order)


def merge_axes(views: Sequence[View], first: int, last: int) -> list[View]:
    """Join those of the axes from `first` up to `last` that all the views step through as one."""
    shape = views[0].shape
    sizes: list[int] = []
    kept: list[int] = []
    for axis in range(first, last):
        if shape[axis] == 1:
            continue
        if kept and all(v.strides[kept[-1]] == v.strides[axis] * shape[axis] for v in views):
            sizes[-1], kept[-1] = sizes[-1] * shape[axis], axis
        else:
            sizes.append(shape[axis])
            kept.append(axis)
    return [
        View(
            view.buffer,
            (*view.shape[:first], *(sizes or [1]), *view.shape[last:]),
            (
                *view.strides[:first],
                *([view.strides[a] for a in kept] or [0]),
                *view.strides[last:],
            ),
            view.offset,
        )
        for view in views
    ]


def rebase(view: View, old: View, new: View) -> View | None:
    """Where `view` reads an element of `old`, read the element of `new` at the same indices.

    `old` is a whole buffer. The result is None where no strides describe it.

    For example, `old` is a [2,3] buffer that is to live in the left half of a [2,6] one, so that
    `new` has the strides (6,1). The column `view` with offset 1 and strides (3,) becomes one with
    strides (6,). A flat `view` of all six has no such form: its steps would be 1, 1, 4, 1, 1.
    """
    if view.strides == old.strides and view.shape == old.shape and view.offset == old.offset:
        return new
    if new.strides == old.strides:
        return View(new.buffer, view.shape, view.strides, view.offset + new.offset - old.offset)
    order = old.order()
    old, new = merge_axes([old.permute(order), new.permute(order)], 0, len(order))
    # Each axis of `view` must walk along one axis of `old`, and stay inside it.
    steps = [max(step, 1) for step in old.strides]
    first = [view.offset // step % size for size, step in zip(old.shape, steps, strict=True)]
    lowest, highest, strides = first.copy(), first.copy(), []
    for count, stride in zip(view.shape, view.strides, strict=True):
        if count == 1 or stride == 0:
            strides.append(0)
            continue
        axis = next(axis for axis, step in enumerate(steps) if step <= abs(stride))
        positions, rest = divmod(stride, steps[axis])
        (highest if positions > 0 else lowest)[axis] += positions * (count - 1)
        if rest or lowest[axis] < 0 or highest[axis] >= old.shape[axis]:
            return None
        strides.append(positions * new.strides[axis])
    offset = new.offset + sum(at * step for at, step in zip(first, new.strides, strict=True))
    return View(new.buffer, view.shape, tuple(strides), offset)

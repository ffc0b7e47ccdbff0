"""What fusion, scheduling and code generation need to know about any kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Self, cast

import numpy as np

from litelower_lowering.backends.base import NodeKey
from litelower_lowering.backends.jit.codegen.frame import ROWS, Frame
from litelower_lowering.backends.jit.codegen.ir import Function, Index, Size
from litelower_lowering.backends.jit.ir.expressions import Expr
from litelower_lowering.backends.jit.ir.views import Buffer, View, merge_axes, table
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.execution.alignment import aligned_zeros
from litelower_models.graph import Array, Shape

_LEAST_STRIDE = 5  # that is passed at run time; shorter ones have code of their own


@dataclass(eq=False)
class JitKernel:
    """Stores `expr` in every element of `out`.

    Its work is cut into numbered rows, which are tiles of the leading axes, and a call does a range
    of them. The last tile of an axis moves back to end at the edge, so all tiles have one size.

    Once fusion is over it is simplified, offers `candidates`, and has one of them applied. A choice
    is plain data that changes how quickly the kernel runs, and never which elements it reads.
    """

    out: View
    expr: Expr
    nodes: tuple[NodeKey, ...] = field(default=(), kw_only=True)
    choice: Any = field(default=None, init=False)
    # Where its code serves tensors of other sizes too: the sizes that a call passes to it.
    sizes: View | None = field(default=None, init=False)
    _open_signature: Hashable = field(default=None, init=False)

    @property
    def tiles(self) -> Shape:
        """A row's size along each leading axis. It follows from the choice."""
        raise NotImplementedError

    def inputs(self) -> list[View]:
        """The views that it reads besides those of `expressions`."""
        return []

    def expressions(self) -> list[Expr]:
        return [self.expr]

    def change_views(self, change: Callable[[View], View]) -> None:
        self.out, self.expr = change(self.out), self.expr.with_views(change)

    def may_read(self, views: Sequence[View]) -> bool:
        """Whether a chain over these views is worth evaluating inside it."""
        return True

    def simplify(self, target: Target) -> None:
        """Order and merge axes. Every buffer's storage is final."""

    def candidates(self, target: Target) -> Sequence[Any]:
        """The choices that are open to it, the likely quickest first."""
        return [None]

    def steady_choice(self, target: Target) -> Any:
        """One that suits most sizes, and gives the same bits as the first candidate."""
        return self.candidates(target)[0]

    def open_axes(self, view: View) -> tuple[Collection[int], Collection[int]]:
        """Those of a view whose extents its code can take at run time, and whose strides."""
        return (), ()

    def opened(self, stand_in: Callable[[int, int], int]) -> Self:
        """A copy with a stand-in for each such number, given it and the least that it can be."""

        def opened(view: View) -> View:
            extents, strides = self.open_axes(view)
            if not extents and not strides:
                return view
            return View(
                view.buffer,
                tuple([stand_in(n, 1) if a in extents else n for a, n in enumerate(view.shape)]),
                tuple([
                    stand_in(s, _LEAST_STRIDE) if a in strides and s >= _LEAST_STRIDE else s
                    for a, s in enumerate(view.strides)
                ]),
                view.offset,
            )  # fmt: skip

        kernel, views = (
            copy(self),
            {view: opened(view) for view in self.views() if view != self.sizes},
        )
        kernel.change_views(views.__getitem__)
        return kernel

    def open(self) -> None:
        """Let its code serve other sizes, as far as it can."""
        numbers: list[int] = []

        def name(number: int, least: int) -> int:
            numbers.append(number)
            return cast(int, f"size {len(numbers)}")

        form = self.opened(name)
        if numbers:
            self._open_signature, self.sizes = form.signature(), table(np.array(numbers, np.int64))

    def apply(self, choice: Any, target: Target) -> Self:
        """A copy that works as `choice` says, with its weights packed to suit."""
        kernel = copy(self)
        kernel.choice = choice
        return kernel

    def overreach(self) -> dict[Buffer, int]:
        """How many elements past the end of a buffer it may read and multiply by zero."""
        return {}

    def parameters(self) -> Hashable:
        """What its code depends on, besides its views, expressions and choice."""
        return ()

    def write(self, code: Function, target: Target) -> None:
        """Its function's body."""
        frame, kernel, places = Frame(code, target, self.views()), self, count()
        if sizes := self.sizes:

            def load(_: int, least: int) -> int:
                address = frame.address(sizes, [], next(places))
                return cast(int, Size(code.load(address, "i64"), least))

            kernel = self.opened(load)
            frame = Frame(code, target, kernel.views())
        kernel.emit(frame)

    def emit(self, frame: Frame) -> None:
        raise NotImplementedError

    def operations(self) -> int:
        """Multiplications and additions, as a reader would count them."""
        return self.out.size * len(self.expr.nodes())

    def cycles(self, target: Target) -> float:
        """A rough estimate, for deciding whether threads pay."""
        return self.operations() / target.lanes / target.costs.products_per_cycle

    def weight_bytes(self) -> int:
        """Of the constants that every row reads."""
        return sum(view.buffer.nbytes for view in self.inputs() if view.buffer.kind == "constant")

    def columns(self) -> int:
        """How many parts calls may cut each row into."""
        return 1

    def reads(self) -> list[View]:
        views = list(self.inputs())
        for expr in self.expressions():
            views += expr.views()
        return views

    def views(self) -> list[View]:
        """The views that a call passes pointers to."""
        return list(dict.fromkeys([self.out, *self.reads(), *filter(None, [self.sizes])]))

    def looked_up(self) -> set[Buffer]:
        """Buffers that it reads at places which are known only at run time."""
        nodes = (node for expr in self.expressions() for node in expr.nodes())
        return {node.detail.buffer for node in nodes if node.op == "load" and node.args}

    def signature(self) -> Hashable:
        """Kernels with equal signatures share their code."""
        if self._open_signature:
            return self._open_signature
        views = self.views()
        return (
            type(self).__name__,
            self.choice,
            self.parameters(),
            tuple(
                (v.buffer.storage, v.buffer.type, v.buffer.zero, v.shape, v.strides) for v in views
            ),
            tuple(views.index(view) for view in self.inputs()),
            tuple(expr.structure(views) for expr in self.expressions()),
        )

    def grid(self) -> list[tuple[int, int]]:
        """The extent and tile size of each axis that rows are cut from."""
        return list(zip(self.out.shape, self.tiles, strict=False))

    def rows(self) -> int:
        return math.prod(-(-extent // tile) for extent, tile in self.grid())

    def reach(self, view: View) -> tuple[Array, Array]:
        """For each row, the range of the view's buffer that it touches."""
        return box_reach(view, [tile_ranges(extent, tile) for extent, tile in self.grid()])

    def tile_numbers(self, row: Index) -> list[Index]:
        numbers = []
        for extent, tile in reversed(self.grid()[1:]):
            row, number = divmod(row, -(-extent // tile))
            numbers.append(number)
        return [row, *reversed(numbers)]

    def corner(self, row: Index) -> list[Index]:
        """The first coordinates of a row."""
        return [
            tile_start(number, extent, tile)
            for number, (extent, tile) in zip(self.tile_numbers(row), self.grid(), strict=True)
        ]

    @contextmanager
    def each_row(self, frame: Frame) -> Iterator[Index]:
        start, stop = frame.range(ROWS) if self.rows() != 1 else (0, 1)
        with frame.code.loop(start, stop) as loop:
            yield loop.index

    def merge(self, views: Sequence[View], first: int, last: int) -> None:
        """Join axes that `views`, which are some of this kernel's, all step through as one."""
        merged = dict(zip(views, merge_axes(views, first, last), strict=True))
        self.change_views(lambda view: merged.get(view, view))


def tile_start(number: Index, extent: int, tile: int) -> Index:
    if extent == tile:
        return Index()
    return (number * tile).at_most(extent - tile) if extent % tile else number * tile


def tile_ranges(extent: int, tile: int) -> tuple[Array, Array]:
    """The first and last position of each tile."""
    starts = np.minimum(np.arange(0, extent, tile), extent - tile)
    return starts, starts + tile - 1


def balanced(extent: int, most: int) -> int:
    """The smallest tile that covers `extent` in as few tiles as one of size `most` would."""
    return -(-extent // -(-extent // max(most, 1)))


def floor_power_of_two(number: int) -> int:
    return 1 << number.bit_length() - 1


def box_reach(view: View, ranges: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Bounds in the buffer for each combination of `ranges` of the view's leading axes."""
    inner = [(n - 1) * s for n, s in zip(view.shape, view.strides, strict=True)][len(ranges) :]
    low = np.array([view.offset + sum(span for span in inner if span < 0)])
    high = np.array([view.offset + sum(span for span in inner if span > 0) + 1])
    for (first, last), stride in zip(ranges, view.strides, strict=False):
        first, last = (first, last) if stride >= 0 else (last, first)
        low, high = np.add.outer(low, first * stride), np.add.outer(high, last * stride)
    return low.ravel(), high.ravel()


@contextmanager
def each_tile(frame: Frame, extent: int, tile: int) -> Iterator[tuple[Index, Index]]:
    """Loop over the tiles of one axis, giving each one's number and start."""
    with frame.code.loop(0, -(-extent // tile)) as loop:
        yield loop.index, tile_start(loop.index, extent, tile)


def constant_view(content: Array) -> View:
    """A flat view of packed constants."""
    raw = np.ascontiguousarray(content).reshape(-1).view(np.int32)
    return View(Buffer(raw.size, "int32", "constant", content=lambda: raw), (raw.size,), (1,))


def packed_view(content: Array) -> View:
    """The same for a copy that begins on a cache line."""
    packed = aligned_zeros(content.nbytes).view(content.dtype)
    packed.reshape(content.shape)[...] = content
    return constant_view(packed)

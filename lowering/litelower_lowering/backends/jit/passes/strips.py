"""Run neighbouring kernels in strips, so that what passes between them stays in the core's cache.

Kernels need no code for this. A strip is a call for a few rows, with a pointer moved back so that
those rows land in a small buffer, which slides on after each strip.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from litelower_lowering.backends.jit.ir.views import Buffer, View
from litelower_lowering.backends.jit.kernels.base import JitKernel
from litelower_lowering.backends.jit.kernels.sequence import Item, buffers_read, kernels_in
from litelower_lowering.backends.jit.targets import Target
from litelower_models.graph import Array

_MOST_KERNELS = 6
_MOST_COPIED = 0.1  # of what a chain passes on
_RECOMPUTED = 0.02  # of the saving for each kernel, as threads each compute the rows they share
_ALIGNED_ELEMENTS = 64


class Launch(NamedTuple):
    kernel: JitKernel
    rows: tuple[int, int]
    columns: tuple[int, int]
    # For buffers that are replaced: the stand-in, and the element of the original at its start.
    windows: dict[Buffer, tuple[Buffer, int]]


class Carry(NamedTuple):
    """Move `length` elements of a buffer, from `start` on, to its beginning."""

    buffer: Buffer
    start: int
    length: int


def strip_bytes(target: Target) -> int:
    return target.cache_bytes * 2 // 5


class _Reaches(dict[tuple[JitKernel, View], tuple[Array, Array]]):
    """Bounds that never move back: the lowest from each row on, and the highest up to it."""

    def __missing__(self, key: tuple[JitKernel, View]) -> tuple[Array, Array]:
        low, high = key[0].reach(key[1])
        self[key] = np.minimum.accumulate(low[::-1])[::-1], np.maximum.accumulate(high)
        return self[key]

    def is_orderly(self, kernel: JitKernel, view: View) -> bool:
        """Whether half the rows touch about half the buffer. After a transpose they do not."""
        low, high = self[kernel, view]
        middle = low.size // 2
        return bool(middle and high[middle - 1] - low[middle] <= view.buffer.size // 4)


class _Search:
    """Finds the chains that keep the most bytes in the cache."""

    def __init__(self, items: Sequence[Item], target: Target) -> None:
        self._items, self._target, self.reaches = items, target, _Reaches()
        self._last_read = {b: i for i, item in enumerate(items) for b in buffers_read(item)}
        self._writers = Counter(kernel.out.buffer for kernel in kernels_in(items))
        self._looked_up = {buffer for kernel in kernels_in(items) for buffer in kernel.looked_up()}

    def best_ends(self) -> list[int]:
        """For each item, where its chain ends if one begins there. It works from the last back."""
        ends, saved_from = list(range(1, len(self._items) + 1)), [0.0] * (len(self._items) + 1)
        for start in reversed(range(len(self._items))):
            options = [(0.0, start + 1), *self._chains_from(start)]
            saved_from[start], ends[start] = max((own + saved_from[e], e) for own, e in options)
        return ends

    def _chains_from(self, start: int) -> Iterator[tuple[float, int]]:
        """The bytes that each possible chain saves, and its end."""
        inner: list[JitKernel] = []
        for end, last in enumerate(self._items[start : start + _MOST_KERNELS], start + 1):
            if not isinstance(last, JitKernel):
                return
            if sum(k.weight_bytes() for k in (*inner, last)) > self._target.cache_bytes // 2:
                return  # every strip reads them all
            saved = sum(kernel.out.buffer.nbytes for kernel in inner)
            if saved > strip_bytes(self._target) and self._is_chain(inner, last, end):
                yield saved * (1 - _RECOMPUTED * (end - start)), end
            if not self._may_slide(last.out.buffer):
                return
            inner.append(last)

    def _may_slide(self, buffer: Buffer) -> bool:
        is_private = buffer.kind == "scratch" and not buffer.is_mutable
        return is_private and self._writers[buffer] == 1 and buffer not in self._looked_up

    def _is_chain(self, inner: Sequence[JitKernel], last: JitKernel, end: int) -> bool:
        passed_on = {kernel.out.buffer for kernel in inner}
        if any(self._last_read.get(buffer, end) >= end for buffer in passed_on):
            return False
        uses = [(kernel, view) for kernel in (*inner, last) for view in kernel.reads()]
        if last.out.buffer.is_mutable and any(view.buffer is last.out.buffer for _, view in uses):
            return (
                False  # a strip would overwrite what the next, or another thread, has yet to read
            )
        uses += [(kernel, kernel.out) for kernel in inner]
        return all(self.reaches.is_orderly(*use) for use in uses if use[1].buffer in passed_on)


def group(items: Sequence[Item], target: Target) -> Iterator[Item | Chain]:
    """The items, with each chain in place of its kernels."""
    search, start = _Search(items, target), 0
    ends = search.best_ends()
    while start < len(items):
        chosen, start = items[start : ends[start]], ends[start]
        yield Chain(kernels_in(chosen), search.reaches, target) if chosen[1:] else chosen[0]


class Chain:
    """Kernels whose outputs, but for the last one's, nothing else reads."""

    def __init__(self, kernels: Sequence[JitKernel], reaches: _Reaches, target: Target) -> None:
        self.kernels = kernels
        inner = [kernel.out.buffer for kernel in kernels[:-1]]
        self._written = [reaches[kernel, kernel.out] for kernel in kernels[:-1]]
        self._read = [
            [(v.buffer, *reaches[k, v]) for v in dict.fromkeys(k.reads()) if v.buffer in inner]
            for k in kernels
        ]
        self._strips = math.ceil(sum(buffer.nbytes for buffer in inner) / strip_bytes(target))

    def calls(self, first: int, stop: int) -> Iterator[Launch | Carry]:
        """What one thread does for these rows of the last kernel."""
        share = (stop - first) / self.kernels[-1].rows()
        count = min(math.ceil(self._strips * share), stop - first)
        while True:
            starts, stops, extents = self._plan(
                first + np.arange(count + 1) * (stop - first) // count
            )
            # Rows that neighbouring strips share are copied, so wide windows need taller strips.
            copied = sum(
                (high[:-1] - low[1:]).clip(0).sum() * b.item_bytes
                for b, (low, high) in extents.items()
            )
            if copied <= _MOST_COPIED * share * sum(buffer.nbytes for buffer in extents):
                break
            count = count * 2 // 3
        small = {
            buffer: Buffer(int((high - low).max()), buffer.storage, slack=buffer.slack)
            for buffer, (low, high) in extents.items()
        }
        bounds = {buffer: (low.tolist(), high.tolist()) for buffer, (low, high) in extents.items()}
        rows = [
            list(zip(a.tolist(), b.tolist(), strict=True))
            for a, b in zip(starts, stops, strict=True)
        ]
        columns = [(0, kernel.columns()) for kernel in self.kernels]
        for strip in range(count):
            windows = {b: (small[b], low[strip]) for b, (low, _) in bounds.items()}
            for buffer, (low, high) in bounds.items() if strip else ():
                moved, kept = low[strip] - low[strip - 1], high[strip - 1] - low[strip]
                if moved and kept > 0:
                    yield Carry(small[buffer], moved, kept)
            for kernel, own_rows, own_columns in zip(self.kernels, rows, columns, strict=True):
                if own_rows[strip][0] < own_rows[strip][1]:
                    yield Launch(kernel, own_rows[strip], own_columns, windows)

    def _plan(
        self, cuts: Array
    ) -> tuple[list[Array], list[Array], dict[Buffer, tuple[Array, Array]]]:
        """For each strip: each kernel's rows, and the part of each buffer that must be present."""
        starts, stops = [cuts[:-1]], [cuts[1:]]
        needed: dict[Buffer, tuple[Array, Array]] = {}
        extents = {}
        for number in reversed(range(len(self.kernels))):
            if number < len(self._written):
                buffer, (low, high) = self.kernels[number].out.buffer, self._written[number]
                wanted_low, wanted_high = needed[buffer]
                stop = np.searchsorted(low, wanted_high).clip(1)
                first = min(np.searchsorted(high, wanted_low[0], "right"), stop[0] - 1)
                start = np.concatenate([[first], stop[:-1]])
                lowest = np.minimum(wanted_low, low[start.clip(max=low.size - 1)])
                highest = np.maximum(wanted_high, high[stop - 1])
                extents[buffer] = lowest // _ALIGNED_ELEMENTS * _ALIGNED_ELEMENTS, highest
                starts.insert(0, start)
                stops.insert(0, stop)
            for buffer, low, high in self._read[number]:
                wanted = low[starts[0].clip(max=low.size - 1)], high[stops[0] - 1]
                other = needed.get(buffer, wanted)
                needed[buffer] = np.minimum(wanted[0], other[0]), np.maximum(wanted[1], other[1])
        return starts, stops, extents

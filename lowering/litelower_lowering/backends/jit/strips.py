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

from litelower_lowering.backends.jit.kernels.base import Kernel
from litelower_lowering.backends.jit.sequence import Item, buffers_read, kernels_in
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.backends.jit.views import Buffer
from litelower_models.graph import Array

_MOST_KERNELS = 6
_ALIGNED_ELEMENTS = 64


class Call(NamedTuple):
    kernel: Kernel
    rows: tuple[int, int]
    columns: tuple[int, int]
    # For buffers that are replaced: the stand-in, and the element of the original at its start.
    windows: dict[Buffer, tuple[Buffer, int]]


class Slide(NamedTuple):
    """Move `length` elements of a buffer, from `start` on, to its beginning."""

    buffer: Buffer
    start: int
    length: int


def strip_bytes(target: Target) -> int:
    return target.cache_bytes // 3


def group(items: Sequence[Item], target: Target) -> list[Item | list[Kernel]]:
    """Cut the kernels into chains, such that the fewest bytes leave a chain."""
    last_read = {buffer: i for i, item in enumerate(items) for buffer in buffers_read(item)}
    writers = Counter(kernel.out.buffer for kernel in kernels_in(items))
    looked_up = {buffer for kernel in kernels_in(items) for buffer in kernel.looked_up()}

    def may_slide(kernel: Kernel) -> bool:
        buffer = kernel.out.buffer
        is_private = buffer.kind == "scratch" and not buffer.is_mutable and buffer not in looked_up
        return is_private and writers[buffer] == 1

    # best[i] is the most that can be saved from item i on, and where the first chain then ends.
    best = [(0.0, 0)] * (len(items) + 1)
    for start in reversed(range(len(items))):
        best[start] = best[start + 1][0], start + 1
        saved, weights, closes_at = 0.0, 0, start
        for end, kernel in enumerate(items[start : start + _MOST_KERNELS], start + 1):
            if not isinstance(kernel, Kernel):
                break
            weights += sum(v.buffer.nbytes for v in kernel.inputs() if v.buffer.kind == "constant")
            if weights > target.cache_bytes // 2:  # every strip reads them all
                break
            if closes_at < end and saved > strip_bytes(target):
                # Threads each recompute the rows that they share, the more the longer the chain.
                gain = saved * (1 - 0.02 * (end - start)) + best[end][0]
                best[start] = max(best[start], (gain, end))
            if not may_slide(kernel):
                break
            saved += kernel.out.buffer.nbytes
            closes_at = max(closes_at, last_read.get(kernel.out.buffer, len(items)))
    grouped: list[Item | list[Kernel]] = []
    start = 0
    while start < len(items):
        end = best[start][1]
        grouped.append(kernels_in(items[start:end]) if end > start + 1 else items[start])
        start = end
    return grouped


class Chain:
    """Kernels whose outputs, but for the last one's, nothing else reads."""

    def __init__(self, kernels: Sequence[Kernel], target: Target) -> None:
        self.kernels = kernels
        inner = [kernel.out.buffer for kernel in kernels[:-1]]
        self._written = [_widening(*kernel.reach(kernel.out)) for kernel in kernels[:-1]]
        self._read = [
            [
                (v.buffer, *_widening(*k.reach(v)))
                for v in dict.fromkeys(k.reads())
                if v.buffer in inner
            ]
            for k in kernels
        ]
        self._strips = math.ceil(sum(buffer.nbytes for buffer in inner) / strip_bytes(target))

    def is_local(self) -> bool:
        """Whether half its rows need about half of each buffer. After a transpose they do not."""
        last = self.kernels[-1].rows()
        _, _, extents = self._plan(np.array([0, max(last // 2, 1)]))
        return all(high[0] - low[0] <= 0.75 * b.size for b, (low, high) in extents.items())

    def calls(self, first: int, stop: int) -> Iterator[Call | Slide]:
        """What one thread does for these rows of the last kernel."""
        share = (stop - first) / self.kernels[-1].rows()
        count = min(math.ceil(self._strips * share), stop - first)
        starts, stops, extents = self._plan(first + np.arange(count + 1) * (stop - first) // count)
        small = {
            buffer: Buffer(int((high - low).max()), buffer.storage, slack=buffer.slack)
            for buffer, (low, high) in extents.items()
        }
        for strip in range(count):
            windows = {b: (small[b], int(low[strip])) for b, (low, _) in extents.items()}
            for buffer, (low, high) in extents.items() if strip else ():
                moved, kept = low[strip] - low[strip - 1], high[strip - 1] - low[strip]
                if moved and kept > 0:
                    yield Slide(small[buffer], int(moved), int(kept))
            for kernel, start, end in zip(self.kernels, starts, stops, strict=True):
                if start[strip] < end[strip]:
                    rows = int(start[strip]), int(end[strip])
                    yield Call(kernel, rows, (0, kernel.columns()), windows)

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


def _widening(low: Array, high: Array) -> tuple[Array, Array]:
    """Bounds that never move back: the lowest from each row on, and the highest up to it."""
    return np.minimum.accumulate(low[::-1])[::-1], np.maximum.accumulate(high)

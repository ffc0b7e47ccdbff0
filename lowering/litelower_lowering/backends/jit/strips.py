"""Run neighbouring kernels in strips, so that what passes between them stays in the core's cache.

Kernels need no code for this. A strip is a call for a few rows, with a pointer moved back so that
those rows land in a small buffer, which slides on after each strip.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import starmap
from typing import NamedTuple

import numpy as np

from litelower_lowering.backends.jit.kernels.base import Kernel
from litelower_lowering.backends.jit.sequence import Item, buffers_read, kernels_in
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.backends.jit.views import Buffer, View
from litelower_models.graph import Array

_MOST_KERNELS = 6
_MOST_COPIED = 0.1  # of what a chain passes on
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
    return target.cache_bytes * 2 // 5


class _Reaches(dict[tuple[Kernel, View], tuple[Array, Array]]):
    """Bounds that never move back: the lowest from each row on, and the highest up to it."""

    def __missing__(self, key: tuple[Kernel, View]) -> tuple[Array, Array]:
        low, high = key[0].reach(key[1])
        self[key] = np.minimum.accumulate(low[::-1])[::-1], np.maximum.accumulate(high)
        return self[key]

    def is_orderly(self, kernel: Kernel, view: View) -> bool:
        """Whether half the rows touch about half the buffer. After a transpose they do not."""
        low, high = self[kernel, view]
        middle = low.size // 2
        return bool(middle and high[middle - 1] - low[middle] <= view.buffer.size // 4)


def group(items: Sequence[Item], target: Target) -> list[Item | Chain]:
    """Cut the kernels into chains, such that the fewest bytes leave a chain."""
    last_read = {buffer: i for i, item in enumerate(items) for buffer in buffers_read(item)}
    writers = Counter(kernel.out.buffer for kernel in kernels_in(items))
    looked_up = {buffer for kernel in kernels_in(items) for buffer in kernel.looked_up()}
    reaches = _Reaches()

    def may_slide(buffer: Buffer) -> bool:
        is_private = buffer.kind == "scratch" and not buffer.is_mutable and buffer not in looked_up
        return is_private and writers[buffer] == 1

    @cache
    def weight_bytes(kernel: Kernel) -> int:
        return kernel.weight_bytes()

    @cache
    def streams(position: int) -> bool:
        writer, *readers = kernels_in(items[position : position + _MOST_KERNELS])
        uses = ((k, v) for k in readers for v in k.reads() if v.buffer is writer.out.buffer)
        return all(starmap(reaches.is_orderly, [(writer, writer.out), *uses]))

    # best[i] is the most that can be saved from item i on, and where the first chain then ends.
    best = [(0.0, 0)] * (len(items) + 1)
    for start in reversed(range(len(items))):
        best[start] = best[start + 1][0], start + 1
        saved, weights, closes_at = 0.0, 0, start
        for end, kernel in enumerate(items[start : start + _MOST_KERNELS], start + 1):
            if not isinstance(kernel, Kernel):
                break
            weights += weight_bytes(kernel)
            if weights > target.cache_bytes // 2:  # every strip reads them all
                break
            is_whole = closes_at < end and saved > strip_bytes(target)
            # A strip would overwrite what the next strip, or another thread, has yet to read.
            overwrites = kernel.out.buffer.is_mutable and any(
                kernel.out.buffer in buffers_read(item) for item in items[start:end]
            )
            if is_whole and not overwrites and all(map(streams, range(start, end - 1))):
                # Threads each recompute the rows that they share, the more the longer the chain.
                gain = saved * (1 - 0.02 * (end - start)) + best[end][0]
                best[start] = max(best[start], (gain, end))
            if not may_slide(kernel.out.buffer):
                break
            saved += kernel.out.buffer.nbytes
            closes_at = max(closes_at, last_read.get(kernel.out.buffer, len(items)))
    grouped: list[Item | Chain] = []
    start = 0
    while start < len(items):
        end = best[start][1]
        is_chain = end > start + 1
        grouped.append(
            Chain(kernels_in(items[start:end]), reaches, target) if is_chain else items[start]
        )
        start = end
    return grouped


class Chain:
    """Kernels whose outputs, but for the last one's, nothing else reads."""

    def __init__(self, kernels: Sequence[Kernel], reaches: _Reaches, target: Target) -> None:
        self.kernels = kernels
        inner = [kernel.out.buffer for kernel in kernels[:-1]]
        self._written = [reaches[kernel, kernel.out] for kernel in kernels[:-1]]
        self._read = [
            [(v.buffer, *reaches[k, v]) for v in dict.fromkeys(k.reads()) if v.buffer in inner]
            for k in kernels
        ]
        self._strips = math.ceil(sum(buffer.nbytes for buffer in inner) / strip_bytes(target))

    def calls(self, first: int, stop: int) -> Iterator[Call | Slide]:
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
                    yield Slide(small[buffer], moved, kept)
            for kernel, own_rows, own_columns in zip(self.kernels, rows, columns, strict=True):
                if own_rows[strip][0] < own_rows[strip][1]:
                    yield Call(kernel, own_rows[strip], own_columns, windows)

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

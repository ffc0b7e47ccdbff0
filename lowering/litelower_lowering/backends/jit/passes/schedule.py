"""Lay a partition's work out as a table of calls, which one native loop walks.

Strips, threads, repeats and jumps are all entries of the table, so the code of a kernel is the same
however it is scheduled. An entry is a function, the distance to the next entry, and arguments.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from litelower_lowering.backends.jit.ir.views import Buffer, View
from litelower_lowering.backends.jit.kernels.base import JitKernel
from litelower_lowering.backends.jit.kernels.sequence import Item, Jump, Label, Repeat, kernels_in
from litelower_lowering.backends.jit.passes import strips, table
from litelower_lowering.backends.jit.passes.strips import Carry, Chain, Launch
from litelower_lowering.backends.jit.targets import Target

# A number, or an offset in bytes from a buffer, a function's name or the table.
_Word = int | tuple[Hashable, int]

TABLE = "table"
_CYCLES_BETWEEN_PAUSES = 2**25


class Schedule:
    """The table, with its addresses still symbolic, and when each scratch buffer is in use."""

    def __init__(
        self,
        items: Sequence[Item],
        names: dict[JitKernel, str],
        target: Target,
        threads: int,
        *,
        stops: bool = False,
    ) -> None:
        """With `stops`, the loop returns after each piece of work, so that it can be timed."""
        self._names, self._target, self._threads, self._is_timed = names, target, threads, stops
        self._views = {kernel: kernel.views() for kernel in names}
        self._words: list[_Word] = []
        self._time = 0
        self.lifetimes: dict[Buffer, tuple[int, int]] = {}
        self.stops: dict[int, Sequence[JitKernel]] = {}  # what ran before each, by its byte offset
        self.threads_used = 1
        self.pauses = False
        self.chains: list[Sequence[JitKernel]] = []  # kernels whose calls are interleaved
        self._lay_out(items)
        numbers: dict[Hashable, int] = {None: 0}
        pairs = [(None, word) if isinstance(word, int) else word for word in self._words]
        self.symbol_numbers = np.array([numbers.setdefault(s, len(numbers)) for s, _ in pairs])
        self.offsets = np.array([offset for _, offset in pairs], np.int64)
        self.symbols = list(numbers)
        del self._words

    def _lay_out(self, items: Sequence[Item]) -> None:
        labels: dict[Label, tuple[int, int]] = {}
        jumps: list[tuple[int, int, Label]] = []
        cycles = sum(kernel.cycles(self._target) + 20 for kernel in self._names) + 20
        for item in strips.group(items, self._target):
            self._time += 1
            if isinstance(item, Label):
                labels[item] = len(self._words), self._time
            elif isinstance(item, Jump):
                if item.target in labels:
                    self._close_loop(labels[item.target][1], int(_CYCLES_BETWEEN_PAUSES // cycles))
                start = len(self._words)
                if item.unless is None:
                    self._entry(table.NOTHING)
                else:
                    self._entry(table.BRANCH, self._pointer(item.unless), 0)
                jumps.append((start, start + (3 if item.unless else 1), item.target))
            elif isinstance(item, Repeat):
                self._repeat(item)
            elif isinstance(item, JitKernel):
                self._kernel(item)
            else:
                self._chain(item)
        for start, distance, target in jumps:
            self._words[distance] = 8 * (labels[target][0] - start)
        self._words += [0, 0]

    def _close_loop(self, since: int, interval: int) -> None:
        for buffer, (first, last) in self.lifetimes.items():
            if first < since <= last:
                self.lifetimes[buffer] = first, self._time
        # Returning now and then lets Python see Ctrl-C.
        self.pauses = True
        self._entry(table.COUNT_DOWN, max(interval, 1), max(interval, 1))
        self._words += [0, table.STOP_BYTES]

    def _repeat(self, repeat: Repeat) -> None:
        for turn in range(repeat.count):
            moved = {buffer: (buffer, -turn * step) for buffer, step in repeat.advance.items()}
            for kernel in repeat.kernels:
                self._kernel(kernel, moved)

    def _kernel(
        self, kernel: JitKernel, windows: dict[Buffer, tuple[Buffer, int]] | None = None
    ) -> None:
        rows, columns = kernel.rows(), kernel.columns()
        source, *others = [view.buffer.nbytes for view in kernel.inputs()] or [0]
        # Threads should not both fetch the larger factor.
        by_columns = columns > 1 and (sum(others) > source or rows < self._threads)
        count = self._thread_count([kernel], columns if by_columns else rows)
        # Where weights are the outer loop, the rows of one call are read once for each column.
        blocks = -(-source // (self._target.cache_bytes // 2)) if columns > 1 else 1

        def calls(part: tuple[int, int]) -> Iterator[Launch]:
            own_rows, own_columns = ((0, rows), part) if by_columns else (part, (0, columns))
            for block in _parts(*own_rows, blocks if by_columns else -(-blocks // count)):
                yield Launch(kernel, block, own_columns, windows or {})

        self._phase([kernel], [calls(p) for p in _parts(0, columns if by_columns else rows, count)])

    def _chain(self, chain: Chain) -> None:
        self.chains.append(chain.kernels)
        rows = chain.kernels[-1].rows()
        parts = _parts(0, rows, self._thread_count(chain.kernels, rows))
        self._phase(chain.kernels, [chain.calls(*part) for part in parts])

    def _thread_count(self, kernels: Sequence[JitKernel], parts: int) -> int:
        if self._threads == 1:
            return 1
        cycles = sum(kernel.cycles(self._target) for kernel in kernels)
        # Each thread shortens the work by less than the last, and costs as much.
        best = math.isqrt(int(cycles / self._target.costs.hand_off_cycles))
        return max(min(self._threads, parts, best), 1)

    def _phase(
        self, kernels: Sequence[JitKernel], tasks: Sequence[Iterable[Launch | Carry]]
    ) -> None:
        """Tasks that may run side by side. The next phase begins when all are done."""
        if len(tasks) == 1:
            for work in tasks[0]:
                self._work(work)
                if isinstance(work, Launch):
                    self._stop([work.kernel])
            return
        self.threads_used = max(self.threads_used, len(tasks))
        start = len(self._words)
        self._entry(table.FORK, (table.MAILBOXES, 0), len(tasks), *[0, 0] * len(tasks))
        for number, task in enumerate(tasks):
            self._words[start + table.TASKS + 2 * number] = (TABLE, 8 * len(self._words))
            for work in task:
                self._work(work)
            self._words.append(0)
        self._words[start + 1] = 8 * (len(self._words) - start)
        self._stop(kernels)

    def _stop(self, kernels: Sequence[JitKernel]) -> None:
        if self._is_timed:
            self.stops[8 * len(self._words)] = kernels
            self._words += [0, table.STOP_BYTES]

    def _work(self, work: Launch | Carry) -> None:
        if isinstance(work, Carry):
            size = work.buffer.item_bytes
            self._entry(table.SLIDE, (work.buffer, 0), work.start * size, work.length * size)
            return
        pointers = (self._pointer(v, work.windows.get(v.buffer)) for v in self._views[work.kernel])
        self._entry(self._names[work.kernel], *work.rows, *work.columns, *pointers)

    def _pointer(self, view: View, window: tuple[Buffer, int] | None = None) -> _Word:
        buffer, start = window or (view.buffer, 0)
        if buffer.kind == "scratch":
            self.lifetimes[buffer] = self.lifetimes.get(buffer, (self._time,))[0], self._time
        return buffer, (view.offset - start) * buffer.item_bytes

    def _entry(self, function: str, *arguments: _Word) -> None:
        self._words += [(function, 0), 8 * (2 + len(arguments)), *arguments]


def name_kernels(items: Sequence[Item]) -> tuple[dict[JitKernel, str], dict[str, Hashable]]:
    """A function name for each kernel, and the signature of each distinct function."""
    numbers: dict[Hashable, int] = {}
    names = {
        kernel: f"kernel{numbers.setdefault(kernel.signature(), len(numbers))}"
        for kernel in kernels_in(items)
    }
    return names, {f"kernel{number}": signature for signature, number in numbers.items()}


def _parts(start: int, stop: int, count: int) -> list[tuple[int, int]]:
    count = min(count, stop - start)
    return list(pairwise(start + (stop - start) * part // count for part in range(count + 1)))

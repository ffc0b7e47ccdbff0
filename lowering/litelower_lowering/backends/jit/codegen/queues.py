"""Two ways to take elements from the largest down, without sorting the ones that nobody asks for.

They differ in the order of equal keys, as LiteRT's kernels do.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

from litelower_lowering.backends.jit.codegen.ir import Index, Vec
from litelower_lowering.backends.jit.codegen.lanes import as_bits, lowest_bit, numbered
from litelower_lowering.backends.jit.codegen.memory import Cells, Local, as_long_as, both

_WIDEST_FAN = 32


def float_key(value: Vec) -> Vec:
    """Integers in the floats' order. The zeros are equal, and NaN is below all but `no_key`."""
    key = _flipped((value + 0).bits_as("i32"))
    return value.compare("eq", value).select(key, no_key("i32") + 1)


def key_float(key: Vec) -> Vec:
    return _flipped(key).bits_as("float")


def no_key(element: str) -> int:
    return -(1 << int(element[1:]) - 1)


def _flipped(bits: Vec) -> Vec:
    return bits.binary("xor", bits.binary("ashr", 31).binary("lshr", 1))


class Tournament:
    """A tree whose nodes each hold the largest of a vector of keys. The first of equals wins."""

    def __init__(self, cells: Cells, count: int, keys: Callable[[Index, int], Vec]) -> None:
        """`keys` gives so many from a position on. `cells` has room for `size(count)`."""
        code, (self._fan, lengths) = cells.start.code, self._layout(count)
        self._code, self._none, fan = code, no_key(cells.element), self._fan
        self._levels = [cells.after(start) for start in accumulate(lengths[:-1], initial=0)]
        for level, length in zip(self._levels, lengths, strict=True):
            level[length - fan] = code.constant(self._none, cells.element, fan)
        width = min(fan, 1 << count.bit_length() - 1)
        with code.loop(0, count, width) as loop:
            start = loop.index.at_most(count - width)
            cells[start.value(code)] = keys(start, width)
        for below, above, length in zip(self._levels, self._levels[1:], lengths, strict=False):
            with code.loop(0, length // fan) as loop:
                block = loop.index.value(code)
                above[block] = below.vector(block * fan, fan).fold(Vec.at_least)
        self._best = Local(self._levels[-1].vector(0, fan).fold(Vec.at_least))

    @staticmethod
    def _layout(count: int) -> tuple[int, list[int]]:
        fan = min(_WIDEST_FAN, max(1 << (count - 1).bit_length(), 2))
        lengths = [-(-count // fan) * fan]
        while lengths[-1] > fan:
            lengths.append(-(-lengths[-1] // fan**2) * fan)
        return fan, lengths

    @classmethod
    def size(cls, count: int) -> int:
        return sum(cls._layout(count)[1])

    def has_any(self) -> Vec:
        return self._best.get().compare("ne", self._none)

    def take(self) -> Vec:
        """Remove the largest key, and give its position."""
        code, fan = self._code, self._fan
        best, position, path = self._best.get().repeat(fan), code.constant(0, "i64"), []
        for level in reversed(self._levels):
            start = position * fan
            keys = level.to_update(start, fan)
            lane = lowest_bit(as_bits(keys.compare("eq", best)))
            is_taken = (
                lane.resize("i32").repeat(fan).compare("eq", code.constants(range(fan), "i32"))
            )
            path.append((level, start, keys, is_taken))
            position = start + lane
        # The best of the others at each level is found side by side, and not one after another.
        successor = none = code.constant(self._none, best.element)
        for level, start, keys, is_taken in reversed(path):
            level[start] = is_taken.select(successor.repeat(fan), keys)
            others = is_taken.select(none.repeat(fan), keys)
            successor = successor.at_least(others.fold(Vec.at_least))
        self._best.set(successor)
        return position


class Heap:
    """`TiedHeap` as code. An entry is an i64 with the key above what it belongs to."""

    def __init__(self, entries: Cells) -> None:
        self.entries, self._code = entries, entries.start.code
        self.size = Local(self._code.constant(0, "i64"))

    @staticmethod
    def entry(key: Vec, position: Vec) -> Vec:
        return key.resize("i64").binary("shl", 32).binary("or", position)

    @staticmethod
    def key(entry: Vec) -> Vec:
        return entry.binary("ashr", 32).resize("i32")

    @staticmethod
    def position(entry: Vec) -> Vec:
        return entry.binary("and", 2**32 - 1)

    def push(self, entry: Vec) -> None:
        size = self.size.get()
        self.size.set(size + 1)
        self._rise(Local(size), size.like(0), entry)

    def take(self) -> Vec:
        first, size = self.entries[0], self.size.get() - 1
        self.size.set(size)
        self.replace(size.like(0), self.entries[size])
        return first

    def replace(self, top: Vec, entry: Vec) -> None:
        gap, size = Local(top), self.size.get()
        with as_long_as(self._code, lambda: (gap.get() * 2 + 1).compare("slt", size)):
            at = gap.get()
            left, right = at * 2 + 1, (at * 2 + 2).at_most(size - 1)
            first, second = self.entries[left], self.entries[right]
            is_left = self.key(second).compare("slt", self.key(first))
            self.entries[at] = is_left.select(first, second)
            gap.set(is_left.select(left, right))
        self._rise(gap, top, entry)

    def keep_best(self, count: int, wanted: int, keys: Callable[[Index], Vec]) -> None:
        """`best_positions` as code: afterwards the first `wanted` entries are those."""
        code = self._code

        def entry(position: Index) -> Vec:
            return self.entry(keys(position).binary("xor", -1), position.value(code))

        with code.loop(0, wanted) as loop:
            self.entries[loop.index.value(code)] = entry(loop.index)
        self.size.set(code.constant(wanted, "i64"))
        if wanted > 1:
            with code.loop(0, wanted // 2) as loop:
                top = (loop.index * -1 + (wanted // 2 - 1)).value(code)
                self.replace(top, self.entries[top])
        if count > wanted:
            with code.loop(wanted, count) as loop:
                new = entry(loop.index)
                with code.when(self.key(new).compare("slt", self.key(self.entries[0]))):
                    self.replace(new.like(0), new)
        with as_long_as(code, lambda: self.size.get().compare("sgt", 1)):
            worst = self.take()
            self.entries[self.size.get()] = worst

    def push_passing(
        self, count: int, lanes: int, read: Callable[[Index, int], Vec], threshold: Vec
    ) -> None:
        """Push the floats that lie above `threshold`, in their order."""
        code, width = self._code, min(lanes, 1 << count.bit_length() - 1)
        with code.loop(0, count, width) as loop:
            start, first_new = loop.index.at_most(count - width), loop.index.value(code)
            is_new = numbered(code, start.value(code), width).compare(
                "sge", first_new.resize("i32").repeat(width)
            )
            passes = read(start, width).compare("sgt", threshold.repeat(width))
            left = Local(as_bits(both(passes, is_new)))
            with as_long_as(code, lambda: left.get().compare("ne", 0)):
                bits = left.get()
                left.set(bits.binary("and", bits - 1))
                position = start.value(code) + lowest_bit(bits)
                self.push(self.entry(float_key(read(Index(position), 1)), position))

    def _rise(self, gap: Local, top: Vec, entry: Vec) -> None:
        def parent() -> Vec:
            return (gap.get() - 1).at_least(0).binary("lshr", 1)

        def is_below() -> Vec:
            is_smaller = self.key(self.entries[parent()]).compare("slt", self.key(entry))
            return both(gap.get().compare("sgt", top), is_smaller)

        self.entries[gap.get()] = entry  # so that the first of all has a parent to read
        with as_long_as(self._code, is_below):
            above = parent()
            self.entries[gap.get()] = self.entries[above]
            gap.set(above)
        self.entries[gap.get()] = entry

"""Do away with the copies around an update, where nothing could tell that it was made in place.

The tensor may come from another kernel, a variable, a loop's last turn or the caller, and go back.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from litelower_lowering.backends.jit.ir.views import Buffer
from litelower_lowering.backends.jit.kernels.base import JitKernel
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise
from litelower_lowering.backends.jit.kernels.sequence import Item, buffers_read, kernels_in
from litelower_lowering.backends.jit.kernels.updates import CopyUnlessSame, PlacedWrite


class _Access(NamedTuple):
    position: int
    stretch: int  # the kernels of one stretch run equally often
    is_write: bool


def with_updates_in_place(items: Sequence[Item]) -> list[Item]:
    updated = {item.out.buffer for item in items if isinstance(item, PlacedWrite)}
    return _Merger(items, updated).run() if updated else list(items)


def shareable_ports(items: Sequence[Item]) -> set[tuple[Buffer, Buffer]]:
    """The inputs and outputs that may be the same memory, as the input is last read by its copy."""
    pairs, read = set(), set[Buffer]()
    for item in reversed(items):
        if isinstance(item, CopyUnlessSame) and item.expr.detail.buffer not in read:
            pairs.add((item.expr.detail.buffer, item.out.buffer))
        read |= buffers_read(item)
    return pairs


class _Merger:
    def __init__(self, items: Sequence[Item], updated: set[Buffer]) -> None:
        self._items, self._updated = items, updated
        self._accesses: defaultdict[Buffer, list[_Access]] = defaultdict(list)
        self._heirs: dict[Buffer, Buffer] = {}
        self._pinned: set[Buffer] = set()
        self._copies: dict[int, Elementwise] = {}
        self._dropped: set[int] = set()
        stretch = 0
        for position, item in enumerate(items):
            if not isinstance(item, JitKernel):
                stretch += 1
                self._pinned |= buffers_read(item) | {k.out.buffer for k in kernels_in([item])}
                continue
            for buffer in buffers_read(item):
                self._accesses[buffer].append(_Access(position, stretch, False))
            self._accesses[item.out.buffer].append(_Access(position, stretch, True))
            if type(item) is Elementwise and _is_whole_copy(item):
                self._copies[position] = item

    def run(self) -> list[Item]:
        while sum(map(self._merge, sorted(self._copies.keys() - self._dropped))):
            pass
        result = []
        for position, item in enumerate(self._items):
            if position in self._dropped:
                continue
            if isinstance(item, JitKernel) and any(v.buffer in self._heirs for v in item.views()):
                item.change_views(lambda view: view._replace(buffer=self._heir(view.buffer)))
            if copy := self._copies.get(position):
                source, target = self._ends(position)
                is_between_ports = source.kind == target.kind == "fixed"
                if is_between_ports and self._is_first_of_update(position, source, target):
                    item = CopyUnlessSame(copy.out, copy.expr, nodes=copy.nodes)
            result.append(item)
        return result

    def _is_first_of_update(self, position: int, source: Buffer, target: Buffer) -> bool:
        first = self._accesses[target][0]
        is_input = not any(access.is_write for access in self._accesses[source])
        is_same_form = source.storage == target.storage and target in self._updated
        return is_input and is_same_form and (first.position, first.stretch) == (position, 0)

    def _heir(self, buffer: Buffer) -> Buffer:
        while buffer in self._heirs:
            buffer = self._heirs[buffer]
        return buffer

    def _ends(self, position: int) -> tuple[Buffer, Buffer]:
        copy = self._copies[position]
        return self._heir(copy.expr.detail.buffer), self._heir(copy.out.buffer)

    def _merge(self, position: int) -> bool:
        source, target = ends = self._ends(position)
        is_settled = source.is_settled and target.is_settled
        if (
            position in self._dropped
            or self._updated.isdisjoint(ends)
            or not self._pinned.isdisjoint(ends)
            or (is_settled and source.storage != target.storage)
        ):
            return False
        if source is target:
            self._join(source, target, [position])
        elif (source.kind, target.kind) == ("scratch", "fixed") and not self._accesses[target][1:]:
            self._join(target, source, [position])  # an output
        elif target.kind == "scratch" and (spared := self._spared(position, source, target)):
            self._join(source, target, spared)
        return position in self._dropped

    def _spared(self, position: int, source: Buffer, target: Buffer) -> list[int]:
        """The copies that go if `target` lives in `source`. None go if that changes a result."""
        (first, *later), given = self._accesses[target], self._accesses[source]
        if first.position != position or not later or later[-1].stretch != first.stretch:
            return []
        changes = [access.position for access in later if access.is_write]
        since = given[bisect_left(given, (position + 1,)) :]
        overwrites = [a.position for a in since if a.is_write and a.position <= later[-1].position]
        if not changes:
            return [] if overwrites else [position]
        too_late = [access for access in since if access.position >= changes[0]]
        if not too_late and not overwrites:
            is_dead = source.kind == "scratch" and given[0].stretch == first.stretch
            return [position] if is_dead else []
        back = overwrites[0] if len(overwrites) == 1 else None
        is_copied_back = back in self._copies and self._ends(back) == (target, source)
        if not is_copied_back or back is None or back < changes[-1]:
            return []
        return [position, back] if too_late[0].position == back else []

    def _join(self, kept: Buffer, replaced: Buffer, spared: list[int]) -> None:
        self._dropped.update(spared)
        accesses = self._accesses.pop(kept) + self._accesses.pop(replaced, [])
        self._accesses[kept] = sorted(each for each in accesses if each.position not in spared)
        if kept is not replaced:
            self._heirs[replaced] = kept
            self._updated.add(kept)
            kept.is_mutable |= replaced.is_mutable
            if replaced.is_settled:
                kept.storage, kept.is_settled = replaced.storage, True


def _is_whole_copy(kernel: Elementwise) -> bool:
    if not kernel.is_copy:
        return False
    source, target = kernel.expr.detail, kernel.out
    is_alike = (source.strides, source.buffer.limits) == (target.strides, target.buffer.limits)
    return bool(
        is_alike and source.offset == target.offset == 0 and source.is_whole and target.is_whole
    )

"""A binary heap that orders equal keys as the one in LiteRT's Linux builds does.

LiteRT leaves some ties to the C++ library's heap, and quantized scores tie all the time.
"""

from __future__ import annotations

from collections.abc import Sequence

Entry = tuple[float, int]  # a key, and what it belongs to


class TiedHeap(list[Entry]):
    """The largest key is first."""

    def push(self, entry: Entry) -> None:
        self.append(entry)
        self._rise(len(self) - 1, 0, entry)

    def take(self) -> Entry:
        first, last = self[0], self.pop()
        if self:
            self.replace(0, last)
        return first

    def replace(self, top: int, entry: Entry) -> None:
        """The gap sinks to a leaf, to the right among equals, and the entry rises from there."""
        gap, size = top, len(self)
        while (child := 2 * gap + 1) < size:
            child += child + 1 < size and not self[child + 1][0] < self[child][0]
            self[gap], gap = self[child], child
        self._rise(gap, top, entry)

    def _rise(self, gap: int, top: int, entry: Entry) -> None:
        while gap > top and self[parent := (gap - 1) // 2][0] < entry[0]:
            self[gap], gap = self[parent], parent
        self[gap] = entry


def best_positions(scores: Sequence[float], count: int) -> list[int]:
    """Where the `count` largest scores are, from the largest down."""
    entries = [(-score, position) for position, score in enumerate(scores)]
    heap = TiedHeap(entries[:count])
    for top in reversed(range(len(heap) // 2)):
        heap.replace(top, heap[top])
    for entry in entries[count:]:
        if entry[0] < heap[0][0]:
            heap.replace(0, entry)
    return [heap.take()[1] for _ in range(len(heap))][::-1]

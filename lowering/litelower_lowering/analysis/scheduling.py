"""Order nodes into runs that share an engine."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence


def find_successors(
    nodes: Iterable[tuple[Iterable[Hashable], Iterable[Hashable]]],
) -> list[list[int]]:
    """Given what each node reads and writes, the later nodes that must wait for it."""
    successors: list[list[int]] = []
    last: dict[Hashable, int] = {}
    for position, (read, written) in enumerate(nodes):
        for earlier in {last[key] for key in read if key in last}:
            successors[earlier].append(position)
        successors.append([])
        last.update(dict.fromkeys(written, position))
    return successors


def schedule(
    engines: Sequence[object], successors: list[list[int]], first: object
) -> list[list[int]]:
    """Group node positions by engine, starting with `first` if it has a node that can run."""
    waiting = [0] * len(engines)
    for later in successors:
        for position in later:
            waiting[position] += 1
    ready: defaultdict[object, list[int]] = defaultdict(list)
    for position, count in enumerate(waiting):
        if not count:
            ready[engines[position]].append(position)
    groups, engine = [], first
    while any(ready.values()):
        if not ready[engine]:
            engine = engines[min(queue[0] for queue in ready.values() if queue)]
        group = []
        while ready[engine]:
            group.append(position := heapq.heappop(ready[engine]))
            for successor in successors[position]:
                waiting[successor] -= 1
                if not waiting[successor]:
                    heapq.heappush(ready[engines[successor]], successor)
        groups.append(group)
    return groups

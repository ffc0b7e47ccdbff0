"""Pair recorded nodes with today's by what they are, as one new node shifts all later indices."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby, pairwise, product

from litelower.tools.regress.baseline.records import NodeRecord

_Nodes = Mapping[str, NodeRecord]  # by label, in the model's order
_Key = Callable[[NodeRecord], Hashable]  # a node whose key is false stays unpaired

# For the nodes that are left after those with an exact counterpart, the surest first.
_LIKENESSES: tuple[_Key, ...] = (
    lambda node: node.gives and (str(node), node.gives),
    lambda node: node.name and (node.op, node.name),
    lambda node: node.name and (node.name, node.gives),
    str,
    lambda node: node.op,
)
_SKIPS = sorted(product(range(24), repeat=2), key=lambda skip: (max(skip), sum(skip)))[1:]
_NODES_IN_STEP = 3


def changed_nodes(recorded: _Nodes, found: _Nodes) -> Iterator[tuple[list[str], list[str]]]:
    """The recorded labels and today's, for each place where the nodes or their verdicts differ.

    Nodes that have come or gone count with a changed neighbour: it was rewritten as several.
    """
    pairs = _match(recorded, found)
    gone_before, gone = dict[str | None, list[str]](), list[str]()
    kept = set(pairs.values())
    for label in recorded:
        if label in kept:
            gone_before[label], gone = gone, []
        else:
            gone.append(label)
    rows: list[tuple[str | None, str | None]] = []
    for label in found:
        rows += [
            *((a, None) for a in gone_before.get(pairs.get(label), ())),
            (pairs.get(label), label),
        ]
    rows += [(a, None) for a in gone]

    def is_same(row: tuple[str | None, str | None]) -> bool:
        return str(recorded.get(row[0] or "")) == str(found.get(row[1] or ""))

    for run in (list(run) for same, run in groupby(rows, is_same) if not same):
        ends = [position + 1 for position, row in enumerate(run) if all(row)][:-1]
        for start, end in pairwise([0, *ends, len(run)]):
            yield [a for a, _ in run[start:end] if a], [b for _, b in run[start:end] if b]


def _match(recorded: _Nodes, found: _Nodes) -> dict[str, str]:
    """The recorded label for each of today's nodes that is not new."""
    old, new, pairs = dict(recorded), dict(found), dict[str, str]()
    if any(node.gives is None for node in old.values()):
        new = {label: replace(node, name=None, gives=None) for label, node in new.items()}

    def pair(these: Iterable[str], those: Iterable[str]) -> None:
        for a, b in zip(
            [a for a in these if a in old], [b for b in those if b in new], strict=False
        ):
            pairs[b] = a
            del old[a], new[b]

    def pair_by(key: _Key) -> None:
        waiting = defaultdict[Hashable, deque[str]](deque)
        for label, node in old.items():
            waiting[key(node)].append(label)
        for label, node in list(new.items()):
            if key(node) and waiting[key(node)]:
                pair([waiting[key(node)].popleft()], [label])

    pair_by(lambda node: node.name and (node.op, node.name, node.gives))
    if [node.op for node in old.values()] == [node.op for node in new.values()]:
        pair(old, new)
    runs = list(_align(old, new))
    for is_alike, these, those in runs:
        if is_alike:
            pair(these, those)
    for likeness in _LIKENESSES:
        pair_by(likeness)
    for _, these, those in runs:  # one node stands where another stood
        pair(these, those)
    return pairs


def _align(old: _Nodes, new: _Nodes) -> Iterator[tuple[bool, list[str], list[str]]]:
    """Runs of labels that are alike or not. After a difference, it skips as few as get in step.

    difflib seeks the longest common run, and so slips by whole blocks in a repetitive network.
    """
    a, b = ([(str(node), node.gives) for node in each.values()] for each in (old, new))
    before, after, i, j = list(old), list(new), 0, 0

    def is_in_step(skip: tuple[int, ...]) -> bool:
        x, y = i + skip[0], j + skip[1]
        return a[x : x + _NODES_IN_STEP] == b[y : y + _NODES_IN_STEP]

    while i < len(a) and j < len(b):
        is_alike = a[i] == b[j]
        x, y = (1, 1) if is_alike else next(filter(is_in_step, _SKIPS), (1, 1))
        yield is_alike, before[i : i + x], after[j : j + y]
        i, j = i + x, j + y

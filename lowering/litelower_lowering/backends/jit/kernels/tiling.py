"""Choose a contraction's register tile from its sizes, by estimating each candidate's cycles."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from litelower_lowering.backends.jit.kernels.base import balanced
from litelower_lowering.backends.jit.targets import Target

_MULTIPLY_LATENCY = 4
_MOST_SCATTERED_ROWS = 8  # each takes a general register


class Tile(NamedTuple):
    rows: int
    vectors: int
    # How many neighbouring lanes add up to one channel. Few channels would leave lanes idle.
    fold: int
    # Whether its rows run on across image rows, so that each needs its own address.
    is_scattered: bool


@lru_cache(1024)
def choose_tile(
    target: Target,
    pixels: tuple[int, int],
    channels: int,
    depth: tuple[int, int],
    folds: tuple[int, ...],
    *,
    may_scatter: bool,
    has_separate_add: bool,
    extra_vectors: int,
) -> Tile:
    """`pixels` is image rows by their length; `depth` is runs by their length in lanes."""
    (lines, length), (runs, run) = pixels, depth
    best: tuple[float, Tile] | None = None
    for fold in folds:
        total = -(-channels * fold // target.lanes)
        steps = runs * -(-run // fold)
        for vectors in range(1, min(total, target.registers - 4) + 1):
            wide = vectors + extra_vectors
            room = (target.registers - wide - 1 - has_separate_add) // wide
            full, rest = divmod(total, vectors)
            for is_scattered in (False, True) if may_scatter and lines > 1 else (False,):
                extent = lines * length if is_scattered else length
                # A single row uses each weight once, so weights need no registers.
                rows = balanced(extent, min(room, _MOST_SCATTERED_ROWS) if is_scattered else room)
                cost = 0.0
                for count, each in ((full, vectors), (bool(rest), rest)):
                    sums = rows * (each + extra_vectors)
                    issue = max(sums, 1.1 * (rows + each + extra_vectors)) / 2 + (rows + each) / 16
                    step = max(issue, 1 if has_separate_add else _MULTIPLY_LATENCY + 0.5)
                    ending = 8 + sums * (0.6 + (fold > 1)) + 3 * rows * is_scattered
                    cost += count * (steps * step + ending)
                cost *= -(-extent // rows) * (1 if is_scattered else lines)
                cost *= 1.03 if rest else 1  # a second loop body takes time to compile
                if best is None or cost < best[0]:
                    best = cost, Tile(rows, vectors, fold, is_scattered)
    assert best is not None
    return best[1]

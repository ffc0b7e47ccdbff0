"""Choose a contraction's register tile from its sizes, by estimating each candidate's cycles."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from litelower_lowering.backends.jit.kernels.base import balanced
from litelower_lowering.backends.jit.targets import Target

_MULTIPLY_LATENCY = 4
_MOST_ROWS, _MOST_VECTORS = 12, 12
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

    def cycles(tile: Tile) -> float:
        total, steps = -(-channels * tile.fold // target.lanes), runs * -(-run // tile.fold)
        full, rest = divmod(total, tile.vectors)
        cost = 0.0
        for count, vectors in ((full, tile.vectors), (bool(rest), rest)):
            wide = vectors + extra_vectors
            sums, loads = tile.rows * wide, tile.rows + wide
            # Weights come from the level 2 cache, at well under a vector for each cycle.
            issue = max(sums / 2, 0.55 * loads, 1.3 * wide) + loads / 16
            step = max(issue, 1 if has_separate_add else _MULTIPLY_LATENCY + 0.5)
            ending = 8 + sums * (0.6 + (tile.fold > 1)) + 3 * tile.rows * tile.is_scattered
            cost += count * (steps * step + ending)
        tiles = (
            -(-lines * length // tile.rows)
            if tile.is_scattered
            else lines * -(-length // tile.rows)
        )
        # A second loop body takes time to compile, and an odd width writes parts of cache lines.
        return (
            cost
            * tiles
            * (1.03 if rest else 1)
            * (1.01 if tile.vectors % 2 and total > tile.vectors else 1)
        )

    def candidates() -> Iterator[Tile]:
        is_narrow = channels < 8 * target.lanes  # otherwise few lanes are idle without folding
        for fold, is_scattered in product(
            folds if is_narrow else [1], (False, True)[: 1 + (may_scatter and lines > 1)]
        ):
            extent = lines * length if is_scattered else length
            for vectors in range(
                1,
                min(
                    -(-channels * fold // target.lanes),
                    _MOST_VECTORS if extent < 4 else _MOST_VECTORS // 2,
                )
                + 1,
            ):
                wide = vectors + extra_vectors
                room = (target.registers - wide - 1 - has_separate_add) // wide
                # A single row uses each weight once, so weights need no registers.
                most = max(
                    min(room, extent, _MOST_SCATTERED_ROWS if is_scattered else _MOST_ROWS), 1
                )
                for rows in {balanced(extent, most), balanced(extent, most - 1)}:
                    yield Tile(rows, vectors, fold, is_scattered)

    return min(candidates(), key=cycles)

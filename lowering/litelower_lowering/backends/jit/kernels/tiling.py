"""Rank a contraction's register tiles by an estimate of their cycles."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

from litelower_lowering.backends.jit.kernels import dots
from litelower_lowering.backends.jit.kernels.base import balanced, floor_power_of_two
from litelower_lowering.backends.jit.targets import Target

_MOST_ROWS, _MOST_VECTORS = 12, 12
_MOST_STREAMED_ROWS = 4
_MOST_SCATTERED_ROWS = 8  # each takes a general register
_SHORT_LINE, _USUAL_LENGTH = 24, 27720  # every height of a tile divides the second
# These only break ties. A second loop body takes time to compile, and an odd number of vectors
# writes parts of cache lines.
_SECOND_BODY, _ODD_VECTORS = 1.03, 1.01


class RegisterTile(NamedTuple):
    """The sums that stay in registers: `rows` pixels by `vectors` vectors of channels."""

    rows: int
    vectors: int
    # How many neighbouring lanes add up to one channel. Few channels would leave lanes idle.
    fold: int
    # Whether its rows run on across image rows, so that each needs its own address.
    is_scattered: bool


class Problem(NamedTuple):
    """`lines` of `length` pixels, where each channel sums `runs` runs of `run` lanes of inputs."""

    lines: int
    length: int
    channels: int
    runs: int
    run: int
    folds: tuple[int, ...]
    may_scatter: bool
    storage: str
    has_offset: bool  # one more vector sums the products of the weights' zero point
    is_packed: bool  # weights below a byte need a mask, and registers to be unpacked from
    sum_registers: int  # two where each block's sums are scaled into the totals
    is_far: bool  # whether its weights come from memory


@lru_cache(1024)
def ranked_tiles(problem: Problem, target: Target) -> list[RegisterTile]:
    tiles = sorted(_tiles(problem, target), key=partial(_cycles, problem, target))
    if problem.is_far and problem.lines * problem.length <= _MOST_STREAMED_ROWS:
        # A processor fetches one stream of weights a fifth more quickly than several short ones.
        tiles.sort(key=lambda tile: tile.vectors > 1)
    return tiles


def steady_tile(problem: Problem, target: Target) -> RegisterTile:
    """The same for nearly every number of pixels, where the best one changes with each."""
    if problem.lines * problem.length <= _MOST_STREAMED_ROWS:
        return ranked_tiles(problem, target)[0]
    is_scattered = problem.may_scatter and problem.lines > 1 and problem.length < _SHORT_LINE
    usual = problem._replace(lines=1 + is_scattered, length=_USUAL_LENGTH)
    # Floats are added in another order at another fold.
    fold = ranked_tiles(problem, target)[0].fold if "float" in problem.storage else None
    ranked = (each for each in ranked_tiles(usual, target) if each.is_scattered == is_scattered)
    tile = next(each for each in ranked if fold in (None, each.fold))
    pixels = problem.length * (problem.lines if is_scattered else 1)
    return tile if tile.rows <= pixels else tile._replace(rows=floor_power_of_two(pixels))


def _tiles(problem: Problem, target: Target) -> Iterator[RegisterTile]:
    """For each number of vectors, the two tallest tiles that fit the registers."""
    is_narrow = problem.channels < 8 * target.lanes  # otherwise few lanes are idle without folding
    scatterings = (False, True) if problem.may_scatter and problem.lines > 1 else (False,)
    for fold, is_scattered in product(problem.folds[: None if is_narrow else 1], scatterings):
        pixels = problem.length * (problem.lines if is_scattered else 1)
        most_vectors = _MOST_VECTORS if pixels < 4 else _MOST_VECTORS // 2
        if problem.is_packed or problem.sum_registers > 1 or target.by_lane:
            most_vectors = min(most_vectors, target.registers // 4)
        for vectors in range(1, min(-(-problem.channels * fold // target.lanes), most_vectors) + 1):
            heights = range(
                min(pixels, _MOST_SCATTERED_ROWS if is_scattered else _MOST_ROWS), 1, -1
            )
            tiles = (RegisterTile(rows, vectors, fold, is_scattered) for rows in heights)
            fitting = (t.rows for t in tiles if _registers(problem, target, t) <= target.registers)
            # A single row uses each weight once, so weights need no registers.
            most = next(fitting, 1)
            for rows in {balanced(pixels, most), balanced(pixels, most - 1)}:
                tile = RegisterTile(rows, vectors, fold, is_scattered)
                if rows > 1 and _registers(problem, target, tile) > target.registers:
                    tile = tile._replace(rows=most)  # it has lost the pairing of its rows
                yield tile


def _kind(problem: Problem, target: Target, tile: RegisterTile) -> type[dots.Dots]:
    return dots.kind_of_dots(target, problem.storage, tile.fold, tile.rows, problem.is_packed)


def _registers(problem: Problem, target: Target, tile: RegisterTile) -> float:
    kind, weights = _kind(problem, target, tile), tile.vectors + problem.has_offset
    # Beside sums that take more room, a block's totals wait in memory.
    halves = 2 if kind is dots.HalfwordLanes else 1
    is_plain = kind is dots.Dots and not _has_separate_add(problem, target)
    sums = tile.rows * weights * (problem.sum_registers if is_plain else kind.REGISTERS)
    inputs = tile.rows if target.by_lane and kind.BY_LANE else 1
    products = _has_separate_add(problem, target) + (kind is dots.LongMultiplies) * (weights + 2)
    return sums + weights * halves + inputs + products + problem.is_packed * (weights + 1)


def _has_separate_add(problem: Problem, target: Target) -> bool:
    """Whether a product needs a register before it is added."""
    return target.has_separate_add and problem.storage != "float32"


def _cycles(problem: Problem, target: Target, tile: RegisterTile) -> float:
    vectors = -(-problem.channels * tile.fold // target.lanes)
    full, rest = divmod(vectors, tile.vectors)
    across_channels = full * _tile_cycles(problem, target, tile)
    if rest:
        last = _tile_cycles(problem, target, tile._replace(vectors=rest))
        across_channels = (across_channels + last) * _SECOND_BODY
    if tile.vectors % 2 and vectors > tile.vectors:
        across_channels *= _ODD_VECTORS
    if tile.is_scattered:
        return across_channels * -(-problem.lines * problem.length // tile.rows)
    return across_channels * problem.lines * -(-problem.length // tile.rows)


def _tile_cycles(problem: Problem, target: Target, tile: RegisterTile) -> float:
    """A step loads an input for each row and a vector of weights for each vector of channels."""
    costs, weights = target.costs, tile.vectors + problem.has_offset
    kind = _kind(problem, target, tile)
    sums = tile.rows * weights * min(kind.REGISTERS, 2)  # and as many multiplications
    loads = (
        tile.rows * (tile.fold / target.lanes if target.by_lane and kind.BY_LANE else 1) + weights
    )
    weight_cycles = costs.weight_cycles / (1 + problem.is_packed)
    busiest = max(
        sums / costs.products_per_cycle, loads * costs.load_cycles, weights * weight_cycles
    )
    busiest += problem.is_packed * weights * costs.unpack_cycles
    wait = 1 if _has_separate_add(problem, target) else costs.product_latency  # for the step before
    step = max(busiest + loads * costs.decode_cycles, wait)
    ending = costs.tile_cycles + sums * (costs.store_cycles + (tile.fold > 1) * costs.fold_cycles)
    addresses = tile.rows * tile.is_scattered * costs.address_cycles
    return problem.runs * -(-problem.run // tile.fold) * step + ending + addresses

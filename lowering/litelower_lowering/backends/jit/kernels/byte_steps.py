"""Arrange int8 weights so that the 16-bit sums of vpmaddubsw cannot saturate.

A sum of products with unsigned bytes is safe if its positive weights add up to at most 127, and its
negative ones likewise. Two things make that so, and both keep the result exact:

- An input can be flipped, as w * a = 255 * w - w * (255 - a). That gives the two weights of a pair
  opposite signs. The vectors of a tile share their inputs, and so their flips.
- What is still too large is cut off, and added in extra steps.

A step is one or two quads of inputs. The first two products of each quad meet in one sum, and the
last two in another. Arrays of steps are [channels, steps, quads, 4].
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from litelower_models.graph import Array

LANES, VECTORS = 8, 2
WIDTH = LANES * VECTORS
_LARGEST_SUM = 127


def in_steps(weights: Array, zero_point: int, quads: int) -> Array:
    """From [channels, runs, run], in whole blocks of channels. Each run begins a new step."""
    channels, runs, run = weights.shape
    steps = np.zeros((channels + -channels % WIDTH, runs, run + -run % (4 * quads)), np.int16)
    np.subtract(weights, np.int16(zero_point), out=steps[:channels, :, :run], dtype=np.int16)
    return steps.reshape(len(steps), -1, quads, 4)


def flip(steps: Array) -> Array:
    """Negate the second weight of pairs where it helps. Gives [blocks, lanes, pairs] of those."""
    pairs = steps.reshape(-1, VECTORS, LANES, steps[0].size // 2, 2)
    first, second = pairs[..., 0].copy(), pairs[..., 1].copy()
    is_over, is_over_flipped = (
        np.abs(sums) > _LARGEST_SUM for sums in (first + second, first - second)
    )
    flips = (is_over[:, 0] | is_over[:, 1]) & ~(is_over_flipped[:, 0] | is_over_flipped[:, 1])
    second *= (1 - 2 * flips.view(np.int8))[:, None]
    pairs[..., 1] = second
    return np.asarray(flips)


def is_too_large(steps: Array) -> Array:
    """For each step."""
    quads = steps.shape[-2]

    def sums(terms: Array) -> Array:
        pairs = terms.reshape(-1)[0::2] + terms.reshape(-1)[1::2]
        if quads == 1:
            return np.asarray(pairs)
        halves = pairs.view(np.int32)  # both sums of a quad at once
        return np.asarray(halves[0::2].copy().view(np.int16) + halves[1::2].copy().view(np.int16))

    doubled = sums(np.abs(steps)) + np.abs(sums(steps))  # the greater of the two signs' sums
    return np.asarray((doubled > 2 * _LARGEST_SUM).view(np.uint16).reshape(steps.shape[:-2]) != 0)


def cut_off(steps: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Leave in `steps` what fits. Gives extra steps: their blocks, numbers and weights."""
    is_cut = is_too_large(steps).reshape(-1, WIDTH, steps.shape[1]).any(axis=1)
    blocks, numbers = np.nonzero(is_cut)
    where = blocks[:, None] * WIDTH + np.arange(WIDTH), numbers[:, None]
    left = steps[where]
    steps[where] = part = _fitting(left)
    while (goes_on := (left != part).any(axis=(1, 2, 3))).any():
        blocks, numbers, left = blocks[goes_on], numbers[goes_on], (left - part)[goes_on]
        part = _fitting(left)
        yield blocks, numbers, part


def _fitting(steps: Array) -> Array:
    """As much of each weight as fits."""
    result = np.empty_like(steps)
    for half in (0, 2):
        above = below = np.full(steps.shape[:-2], _LARGEST_SUM, np.int16)
        for quad, position in np.ndindex(steps.shape[-2], 2):
            part = np.maximum(np.minimum(steps[..., quad, half + position], above), -below)
            result[..., quad, half + position] = part
            above, below = above - np.maximum(part, 0), below + np.minimum(part, 0)
    return result

"""Lay constant weights out in the order in which a contraction reads them.

Each block of channels has a panel: a vector of biases for each vector of channels, and then, for
each step along the depth, a vector of weights for each vector of channels.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from litelower_lowering.backends.jit.codegen.frame import ELEMENTS
from litelower_lowering.backends.jit.codegen.ir import Function, Index, Vec
from litelower_lowering.backends.jit.ir.views import Buffer, View
from litelower_lowering.backends.jit.kernels.tiling import RegisterTile
from litelower_lowering.execution.alignment import ALIGNMENT, aligned_zeros
from litelower_models.graph import Array


@dataclass(frozen=True, eq=False)
class Filter:
    """A contraction's constant factor. Its arrays are made only when they are packed."""

    values: Callable[[], Array]  # [groups, channels, depth...]
    bias: Array | None = None  # [groups, channels], in the units of the sums
    zero_point: int = 0  # of int8 values
    packings: dict[Hashable, tuple[Layout, View]] = field(default_factory=dict)

    def part(self, axis: int, start: int, count: int) -> Filter:
        """Some of the depth. The first part has the bias."""
        chosen = (*[slice(None)] * axis, slice(start, start + count))
        return Filter(lambda: self.values()[chosen], None if start else self.bias, self.zero_point)

    def needs_offset(self, storage: str) -> bool:
        """Byte weights cannot hold their zero point, so one more vector sums its products."""
        return storage in ("int8", "uint8") and self.zero_point != 0


class Layout(NamedTuple):
    lanes: int
    vectors: int  # in one group
    panel_words: int
    group_words: int
    has_offset: bool
    element: str
    is_narrowed: bool  # stored as bytes and widened as they are read

    def panel_start(self, group: Index, block: Index) -> Index:
        return group * self.group_words + block * self.panel_words

    def read(self, code: Function, panel: Vec, vectors: int, step: Index, vector: int) -> Vec:
        count = self.lanes * {"i8": 4, "float": 1}.get(self.element, 2)
        stored = "i8" if self.is_narrowed else self.element
        weights = code.address(panel, Index(None, vectors * self.lanes), "i32")
        loaded = code.load(
            code.address(weights, (step * vectors + vector) * count, stored), stored, count
        )
        if self.is_narrowed and self.element == "float":
            return loaded.resize("i32").cast("sitofp", "float")
        return loaded.resize(self.element) if self.is_narrowed else loaded

    def fetch_next(
        self, code: Function, panel: Vec, vectors: int, step: Index, part: Index, parts: int
    ) -> None:
        """Prefetch one part of the next panel, a little at each step."""
        nbytes = 4 * self.panel_words
        ahead = part * (nbytes // parts) + step * -(-4 * self.lanes * vectors // parts) + nbytes
        code.prefetch(code.address(panel, ahead))


def pack(
    weights: Filter, source: Buffer, run: int, tile: RegisterTile, lanes: int, is_streamed: bool
) -> tuple[Layout, Array]:
    """`is_streamed` says that each weight is used so few times that reading it is the cost."""
    storage, per_vector = source.storage, lanes // tile.fold
    values = weights.values()
    groups, channels = values.shape[:2]
    values = values.reshape(groups, channels, -1, run)
    biases = _biases(weights, values, source)
    has_offset = weights.needs_offset(storage)
    is_narrowed = (
        is_streamed and values.dtype == np.int8 and not weights.zero_point
    ) and storage in ("int16", "float32")
    if not is_narrowed and storage not in ("int8", "uint8"):
        values = _widened(values, weights.zero_point, storage)
    advance = tile.fold * 4 // source.item_bytes

    def in_steps(values: Array) -> Array:
        """[groups, channels, steps], where an item is all that a channel has in one step."""
        if run % advance:
            values = np.pad(values, [(0, 0)] * 3 + [(0, -run % advance)])
        flat = np.ascontiguousarray(values).reshape(*values.shape[:2], -1)
        item = advance * flat.itemsize
        return flat.view(f"u{item}" if item <= 8 else f"V{item}")

    items = in_steps(values)
    if channels < per_vector:
        spare = np.zeros((groups, per_vector - channels, items.shape[2]), items.dtype)
        items = np.concatenate([items, spare], axis=1)
        biases = np.pad(biases, [(0, 0), (0, per_vector - channels)])
    vectors, steps = -(-channels // per_vector), items.shape[2]
    vector_bytes = 4 * lanes + steps * per_vector * items.itemsize
    blocks = -(-vectors // tile.vectors)
    panel_bytes = -(-(tile.vectors + has_offset) * vector_bytes // ALIGNMENT) * ALIGNMENT
    packed = aligned_zeros(groups * blocks * panel_bytes)
    panels = packed.reshape(groups, blocks, panel_bytes)

    def fill(panels: Array, chosen: slice | Array, width: int) -> None:
        """Write blocks of `width` channels each."""
        lead, wide = panels.shape[:2], width + has_offset * per_vector
        head = panels[..., : 4 * wide * tile.fold].view(biases.dtype).reshape(*lead, wide, -1)
        head[..., :width, 0] = biases[:, chosen].reshape(*lead, width)
        body = panels[..., 4 * wide * tile.fold :][..., : steps * wide * items.itemsize]
        body = body.view(items.dtype).reshape(*lead, steps, wide)
        body[..., :width] = items[:, chosen].reshape(*lead, width, steps).swapaxes(2, 3)
        if has_offset:
            offsets = np.full((1, 1, *values.shape[2:]), weights.zero_point, np.int8)
            body[..., width:] = in_steps(offsets)[..., None]

    width = tile.vectors * per_vector
    regular = channels // width
    if regular:
        fill(panels[:, :regular], slice(regular * width), width)
    if regular < blocks:
        starts = np.arange(regular * width, channels, per_vector).clip(
            max=items.shape[1] - per_vector
        )
        chosen = (starts[:, None] + np.arange(per_vector)).ravel()
        fill(panels[:, regular:], chosen, chosen.size)
    words = panel_bytes // 4
    layout = Layout(
        lanes, vectors, words, blocks * words, has_offset, ELEMENTS[storage], is_narrowed
    )
    return layout, packed


def _biases(weights: Filter, values: Array, source: Buffer) -> Array:
    given = np.zeros(values.shape[:2], np.int8) if weights.bias is None else weights.bias
    if "float" in source.storage:
        return given.astype(np.float32)
    if source.zero:
        # The stored zero point's products are the same everywhere, so the bias takes them away.
        depth = values.shape[2] * values.shape[3]
        sums = values.sum(axis=(2, 3), dtype=np.int32).astype(np.int64) - depth * weights.zero_point
        given = given - source.zero * sums
    return given.astype(np.int32)


def _widened(values: Array, zero_point: int, storage: str) -> Array:
    wide: Array = values.astype(np.int16 if storage == "int16" else np.float32, copy=False)
    wide = np.subtract(wide, zero_point, dtype=wide.dtype) if zero_point else wide
    if storage != "bfloat16":
        return wide
    bits = np.ascontiguousarray(wide).view(np.uint32)
    nearest_even = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return np.where(np.isnan(wide), 0x7FC0, nearest_even).astype(np.uint16)

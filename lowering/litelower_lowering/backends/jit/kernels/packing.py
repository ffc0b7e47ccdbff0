"""Lay constant weights out in the order in which a contraction reads them.

Each vector of channels has a panel: its biases, and then a vector of weights for each step along
the depth. A register tile reads several panels side by side, so tiles of every shape share one
packing. Weights below a byte stay so: each byte holds several steps'. Where blocks have scales,
a vector of those precedes the blocks that it serves, so that a panel is read strictly in order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from litelower_lowering.backends.jit.codegen.frame import ELEMENTS
from litelower_lowering.backends.jit.codegen.ir import BYTES, Function, Index, Vec
from litelower_lowering.backends.jit.ir.views import Buffer, View
from litelower_lowering.backends.jit.kernels.base import constant_view
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.execution.alignment import ALIGNMENT
from litelower_lowering.execution.weights import Shelf
from litelower_models.graph import Array

PACKED_BITS = {"int4": 4, "int2": 2}
_STREAM_LEAD = 1024
_SLAB_ELEMENTS = 2**18  # packed at a time, so that the steps of packing stay in the cache


@dataclass(frozen=True, eq=False)
class Filter:
    """A contraction's constant factor. Its arrays are made only when they are packed."""

    values: Callable[[], Array]  # [groups, channels, depth...]
    bias: Array | None = None  # [groups, channels], in the units of the sums
    zero_point: int = 0  # of int8 values
    shelf: Shelf = field(default_factory=Shelf)
    narrow: str | None = None  # a type that they keep in memory, to be widened as they are read
    is_int8: bool = False  # whether they could stay int8, with no zero point
    block_scales: Array | None = None  # [channels, blocks along the depth], for one group
    needs_totals: bool = False
    is_far: bool = False  # whether the model's other weights push them out of the cache

    def part(self, axis: int, start: int, count: int) -> Filter:
        """Some of the depth. The first part has the bias."""
        chosen = (*[slice(None)] * axis, slice(start, start + count))
        return replace(
            self,
            values=lambda: self.values()[chosen],
            bias=None if start else self.bias,
            shelf=self.shelf.part(axis, start, count),
        )

    def needs_offset(self, storage: str) -> bool:
        """Byte weights cannot hold their zero point, so one more vector sums its products."""
        return storage in ("int8", "uint8") and self.zero_point != 0

    def totals(self, values: Array | None = None) -> Array:
        """What each channel's sum is where every input is 1."""

        def add_up() -> Array:
            given, scales = self.values() if values is None else values, self.block_scales
            blocks = given.reshape(*given.shape[:2], 1 if scales is None else scales.shape[1], -1)
            sums = np.einsum("gcbk->gcb", blocks, dtype=np.int32).astype(np.float32)
            return np.asarray((sums if scales is None else sums * scales).sum(axis=2))

        return self.shelf.get("totals", add_up)


class PanelLayout(NamedTuple):
    lanes: int
    vectors: int  # in one group
    steps: int  # of one run, with those that fill its last bytes
    body_start: int
    panel_bytes: int
    has_offset: bool  # a last panel holds the weights' zero point
    element: str  # what is multiplied
    stored: str
    has_bias: bool
    blocks: int
    scale: str | None  # the element of the blocks' scales
    bits: int | None  # of weights below a byte
    # Such weights are read into the top of their bytes, unless their products must stay small.
    stays_small: bool

    @property
    def fields(self) -> int:
        """How many steps share their bytes."""
        return 8 // (self.bits or 8)

    @property
    def step_bytes(self) -> int:
        """Of the steps that share their bytes."""
        return 4 * self.lanes * BYTES[self.stored] // BYTES[self.element]

    @property
    def shift(self) -> int:
        """By how many bits the products are too large."""
        return 0 if self.stays_small else 8 - (self.bits or 8)


class Panels:
    """The code that reads `count` neighbouring panels, from number `first` of a group on."""

    def __init__(
        self, code: Function, layout: PanelLayout, base: Vec, group: Index, first: Index, count: int
    ) -> None:
        self._code, self._layout, size = code, layout, layout.panel_bytes
        base = code.address(base, group * ((layout.vectors + layout.has_offset) * size))
        self._first, self._bytes = code.address(base, first * size), count * size
        self._starts = [(self._first, number * size) for number in range(count)]
        self._starts += [(base, layout.vectors * size)] * layout.has_offset

    def biases(self, element: str) -> list[Vec]:
        if not self._layout.has_bias:
            return [self._code.constant(0, element, self._layout.lanes)] * len(self._starts)
        return self._load(Index(), element, self._layout.lanes)

    def in_block(self, block: Index) -> tuple[list[Vec], Panels]:
        """The scales of a block, and panels whose steps count from its first."""
        layout, vector_bytes = self._layout, 4 * self._layout.lanes
        assert layout.scale is not None
        together = 4 // BYTES[layout.scale]
        weights = layout.steps // layout.blocks * layout.step_bytes // layout.fields
        number, place = divmod(block, together)
        start = number * (vector_bytes + together * weights)
        at = start + place * (vector_bytes // together) + layout.body_start
        scales = [
            each.cast("fpext", "float") for each in self._load(at, layout.scale, layout.lanes)
        ]
        moved, distance = copy(self), start + place * weights + vector_bytes
        moved._starts = [(self._code.address(base, distance), at) for base, at in self._starts]
        return scales, moved

    def weights(self, step: Index) -> list[Vec]:
        """The variable part of `step` is a multiple of the layout's `fields`."""
        layout = self._layout
        count, nbytes = 4 * layout.lanes // BYTES[layout.element], layout.step_bytes
        number, field = divmod(step.constant, layout.fields)
        at = Index(step.variable) * (nbytes // layout.fields) + (
            number * nbytes + layout.body_start
        )
        return [self._widened(each, field) for each in self._load(at, layout.stored, count)]

    def fetch_next(self, steps: Sequence[Index], total: int, part: Index, parts: int) -> None:
        """Ask for one part of the next panels, a little at each of the `total` steps."""
        rate = -(-self._bytes // (parts * total))
        # One panel that one tile reads is a plain stream, which a further request would disturb.
        distance = _STREAM_LEAD if parts == len(self._starts) == 1 else self._bytes
        ahead = part * (self._bytes // parts) + steps[0] * rate + distance
        for line in range(0, rate * len(steps), ALIGNMENT):
            self._code.prefetch(self._code.address(self._first, ahead + line))

    def _load(self, at: Index, element: str, count: int) -> list[Vec]:
        code = self._code
        return [
            code.load(code.address(base, at + offset), element, count)
            for base, offset in self._starts
        ]

    def _widened(self, stored: Vec, field: int) -> Vec:
        layout = self._layout
        if bits := layout.bits:
            pairs, ones = stored.bits_as("i16"), 2**bits - 1  # no instruction shifts bytes
            if layout.stays_small:
                lowered = pairs.binary("lshr", field * bits).bits_as("i8")
                return lowered.binary("and", ones) - (1 << bits - 1)
            raised = pairs.binary("shl", 8 - bits - field * bits).bits_as("i8")
            stored = raised.binary("and", (ones << 8 - bits) - 256)
        if layout.stored == layout.element:
            return stored
        if layout.stored == "half":
            return stored.cast("fpext", "float")
        is_float = layout.element == "float"
        return stored.resize("i32").cast("sitofp", "float") if is_float else stored.resize("i16")


def pack(
    weights: Filter, source: Buffer, run: int, fold: int, target: Target
) -> tuple[PanelLayout, View]:
    """For a source whose neighbouring inputs come in runs of `run`."""
    key = source.storage, source.zero, run, fold, weights.narrow, target.name
    return weights.shelf.get(key, lambda: _Packer(weights, source, run, fold, target).pack())


def vector_channels(channels: int, per_vector: int) -> Array:
    """The last vector moves back to end at the last channel. A lone short one repeats that."""
    starts = np.arange(0, channels, per_vector).clip(max=max(channels - per_vector, 0))
    return np.asarray((starts[:, None] + np.arange(per_vector)).clip(max=channels - 1))


class _Packer:
    def __init__(self, weights: Filter, source: Buffer, run: int, fold: int, target: Target):
        self._weights, self._source, self._run, self._fold = weights, source, run, fold
        self._lanes, self._advance = target.lanes, fold * 4 // source.item_bytes
        self._bits = PACKED_BITS.get(weights.narrow or "")
        self._fields = 8 // (self._bits or 8)
        self._stays_small = bool(self._bits) and target.has_short_sums(source.storage)

    def pack(self) -> tuple[PanelLayout, View]:
        weights, per_vector = self._weights, self._lanes // self._fold
        values = weights.values()
        if weights.needs_totals:
            weights.totals(values)
        groups, channels = values.shape[:2]
        values = values.reshape(groups, channels, -1, self._run)
        layout = self._layout(-(-channels // per_vector), values.shape[2])
        count = layout.vectors + layout.has_offset
        memory = weights.shelf.store.allocate(groups * count * layout.panel_bytes)
        panels = memory.reshape(groups, count, layout.panel_bytes)
        chosen = vector_channels(channels, per_vector)
        slab = max(_SLAB_ELEMENTS * layout.vectors // values.size, 1)
        for first in range(0, layout.vectors, slab):
            some = chosen[first : first + slab]
            self._fill(layout, panels[:, first : first + len(some)], values[:, some], some)
        if layout.has_offset:
            points = np.full((1, 1, per_vector, *values.shape[2:]), weights.zero_point, np.int8)
            self._fill_body(layout, panels[:, -1:], points)
        weights.shelf.store.release_files(memory.size)
        return layout, constant_view(memory)

    def _layout(self, vectors: int, runs: int) -> PanelLayout:
        weights, lanes, element = self._weights, self._lanes, ELEMENTS[self._source.storage]
        stored = {None: element, "float16": "half"}.get(weights.narrow, "i8")
        steps = -(-self._run // (self._advance * self._fields)) * self._fields
        scales, vector_bytes = weights.block_scales, 4 * lanes
        has_bias = weights.bias is not None or self._source.zero != 0
        layout = PanelLayout(
            lanes, vectors, steps, vector_bytes * has_bias, 0,
            weights.needs_offset(self._source.storage), element, stored, has_bias, 1, None,
            self._bits, self._stays_small,
        )  # fmt: skip
        size = runs * steps // self._fields * layout.step_bytes
        if scales is not None:
            blocks, together = scales.shape[1], 4 // scales.itemsize
            size += -(-blocks // together) * vector_bytes
            layout = layout._replace(blocks=blocks, scale="half" if together == 2 else "float")
        return layout._replace(panel_bytes=layout.body_start + size + -size % vector_bytes)

    def _fill(self, layout: PanelLayout, panels: Array, values: Array, channels: Array) -> None:
        """`values` is [groups, vectors, channels of a vector, runs, run]."""
        weights, source, head = self._weights, self._source, 4 * self._lanes
        biases = 0 if weights.bias is None else weights.bias[:, channels]
        if source.zero:
            # The stored zero point's products are the same everywhere, so the bias takes them away.
            sums = np.einsum("gvcrk->gvc", values, dtype=np.int32).astype(np.int64)
            biases = biases - source.zero * (sums - values[0, 0, 0].size * weights.zero_point)
        is_float = "float" in source.storage or layout.scale
        if layout.has_bias:
            panels[..., :head].view(np.float32 if is_float else np.int32)[..., :: self._fold] = (
                biases
            )
        if weights.block_scales is not None:
            self._fill_blocks(layout, panels[0], values, weights.block_scales[channels])
            return
        if not weights.narrow and source.storage not in ("int8", "uint8"):
            values = _widened(values, weights.zero_point, source.storage)
        self._fill_body(layout, panels, values)

    def _fill_body(self, layout: PanelLayout, panels: Array, values: Array) -> None:
        items = self._items(layout, values)
        body = panels[..., layout.body_start :][..., : items[0, 0].nbytes].view(items.dtype)
        body.reshape(*panels.shape[:2], *items.shape[2:])[...] = items

    def _fill_blocks(
        self, layout: PanelLayout, panels: Array, values: Array, scales: Array
    ) -> None:
        """For one group. The last scales may serve fewer blocks than they have room for."""
        (items,), together = self._items(layout, values), 4 // scales.itemsize
        items, scales = (
            items.reshape(len(items), layout.blocks, -1, layout.lanes),
            scales.swapaxes(1, 2),
        )
        body, first = panels[:, layout.body_start :], 0
        for count, size in ((layout.blocks // together, together), (layout.blocks % together, 1)):
            nbytes, chosen = (
                4 * layout.lanes + size * items[0, 0].nbytes,
                slice(first, first + count * size),
            )
            parts = body[:, : count * nbytes].reshape(len(body), count, nbytes)
            for part, content in ((parts, scales), (parts[..., 4 * layout.lanes :], items)):
                shape = (len(body), count, size, *content.shape[2:])
                room = part[..., : size * content[0, 0].nbytes].view(content.dtype)
                room.reshape(shape)[...] = content[:, chosen].reshape(shape)
            body, first = body[:, count * nbytes :], chosen.stop

    def _items(self, layout: PanelLayout, values: Array) -> Array:
        """[groups, vectors, steps, channels of a vector], of all that a channel has in a step."""
        if missing := layout.steps * self._advance - self._run:
            values = np.pad(values, [(0, 0)] * 4 + [(0, missing)])
        flat = np.ascontiguousarray(values).reshape(*values.shape[:3], -1)
        item = self._advance * flat.itemsize
        if bits := self._bits:
            flat = self._in_fields(flat + np.int8(self._stays_small << bits - 1), bits, item)
        return flat.view(f"u{item}" if item <= 8 else f"V{item}").swapaxes(2, 3)

    def _in_fields(self, flat: Array, bits: int, item: int) -> Array:
        word = min(item, 8)
        words = (flat & np.int8(2**bits - 1)).view(f"u{word}")
        steps = words.reshape(-1, self._fields, item // word)
        joined = steps[:, 0].copy()
        for number in range(1, self._fields):
            joined |= steps[:, number] << words.dtype.type(number * bits)
        return np.asarray(joined.reshape(*flat.shape[:3], -1).view(np.uint8))


def _widened(values: Array, zero_point: int, storage: str) -> Array:
    wide: Array = values.astype(np.int16 if storage == "int16" else np.float32, copy=False)
    wide = np.subtract(wide, zero_point, dtype=wide.dtype) if zero_point else wide
    if storage != "bfloat16":
        return wide
    bits = np.ascontiguousarray(wide).view(np.uint32)
    nearest_even = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return np.where(np.isnan(wide), 0x7FC0, nearest_even).astype(np.uint16)

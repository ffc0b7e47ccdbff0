"""Find a segmenter's mask among its outputs: a class for each place in the picture."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from litelower.tools.media.encoding import to_real
from litelower.tools.media.origins import Origins, is_real
from litelower_lowering.ir.steps import Graph
from litelower_lowering.ir.values import Value
from litelower_models.graph import Array

_RESIZES = ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "TRANSPOSE")
_COARSEST = 8  # times the input. Beyond it lie the feature maps of backbones.


@dataclass(frozen=True)
class MaskShare:
    index: int  # of the class
    label: str | None
    share: float  # of the picture


@dataclass(frozen=True)
class Mask:
    output: str
    classes: Array  # [height, width], at the output's size. It spans the whole picture.
    labels: Mapping[int, str]

    @property
    def shares(self) -> list[MaskShare]:
        """The classes that occur, the largest first."""
        found = zip(*(a.tolist() for a in np.unique(self.classes, return_counts=True)), strict=True)
        shares = (MaskShare(i, self.labels.get(i), count / self.classes.size) for i, count in found)
        return sorted(shares, key=lambda each: -each.share)


@dataclass(frozen=True)
class Segmenter:
    position: int  # among the model's outputs
    value: Value
    class_count: int
    layout: tuple[int, int, int]  # of one sample, with the channels at `axis`
    axis: int
    holds_classes: bool

    def read(self, stored: Array) -> Array:
        planes = np.moveaxis(stored.reshape(-1, *self.layout)[0], self.axis, 0)
        if len(planes) > 1:
            return np.asarray(to_real(planes, self.value).argmax(0))
        real = to_real(planes[0], self.value)
        return (np.rint(real) if self.holds_classes else real > 0.5).astype(np.int64)


def find_segmenter(graph: Graph, origins: Origins, labelled: set[int]) -> Segmenter | None:
    """Outputs that could as well be a picture or a depth map count only if they are `labelled`."""
    maps = {i: v for i, v in enumerate(graph.outputs) if 2 <= v.rank <= 4 and not v.dynamic}
    if not any(sum(size > 1 for size in value.shape) > 1 for value in maps.values()):
        return None
    from litelower.tools.media.pictures import picture_size

    if not (size := picture_size(graph.inputs)):
        return None
    for position, value in maps.items():
        step, _ = origins.of(value, *_RESIZES)
        operator, is_labelled = step.name if step else None, position in labelled
        holds_classes = operator == "ARG_MAX"
        if not (found := _layout(value, size, holds_classes=holds_classes)):
            continue
        layout, axis, coarseness = found
        if step and holds_classes:
            count = step.input().shape[step.input(1).ints()[0]] if step.input(1).is_constant else 0
            is_mask = layout[axis] == 1 and count > 1
        elif (count := layout[axis]) == 1:
            count, is_mask = 2, operator == "LOGISTIC" and is_real(value)
        else:
            is_clear = count not in (3, 4) and coarseness <= _COARSEST and len(graph.outputs) == 1
            is_mask = is_real(value) and (is_clear or is_labelled or operator == "SOFTMAX")
        if is_mask:
            return Segmenter(position, value, count, layout, axis, holds_classes)
    return None


def _layout(
    value: Value, size: tuple[int, int], *, holds_classes: bool
) -> tuple[tuple[int, int, int], int, float] | None:
    """A sample's shape, its axis of channels, and how much coarser than the input it is."""
    shape = value.shape
    if value.rank == 2 or (value.rank == 3 and (shape[0] == 1 or holds_classes) and shape[2] > 1):
        shape = (*shape[-2:], 1)
    a, b, c = shape[-3:]
    fits = []
    for axis, (height, width) in ((2, (a, b)), (0, (b, c))):
        # Strides round sizes up or down.
        if min(height, width) > 1 and abs(width * size[1] - height * size[0]) < max(size):
            fits.append(((a, b, c), axis, size[0] / width))
    return min(fits, key=lambda fit: abs(fit[2] - 1), default=None)

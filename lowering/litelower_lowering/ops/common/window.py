"""The geometry of a sliding window, shared by convolutions and pooling."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from litelower_lowering.ir.steps import Step
from litelower_models.diagnostics import Code, Fault, brackets
from litelower_models.graph import Shape

WINDOW = Code(
    "window",
    "error",
    "A window needs a positive size, stride and dilation along each spatial axis, and without "
    "padding it must fit inside the input.",
)
WINDOW_RANK = Code(
    "window-rank",
    "error",
    "A window has as many axes as the input has spatial ones, which are all but batch and "
    "channels.",
)
SPATIAL_RANK = Code(
    "spatial-rank",
    "error",
    "A pooled tensor has 1, 2 or 3 spatial axes besides its batch and its channels.",
)


class Tap(NamedTuple):
    """One element of the window, at the positions where it falls inside the input."""

    offset: Shape
    outputs: tuple[slice, ...]
    inputs: tuple[slice, ...]


@dataclass(frozen=True)
class Window:
    """Each field has one entry for each spatial axis."""

    size: Shape
    strides: Shape
    dilation: Shape
    padding: tuple[tuple[int, int], ...]  # before and after

    @classmethod
    def over(
        cls,
        extent: Shape,
        size: Shape,
        strides: Shape,
        dilation: Shape | None = None,
        *,
        padding: str | Sequence[tuple[int, int]] = "VALID",
    ) -> Self:
        """Check a window over the spatial sizes `extent`, and resolve SAME or VALID padding."""
        rank = len(extent)
        if not 1 <= rank <= 3:
            message = f"the input has {rank} spatial axes, but must have 1, 2 or 3"
            raise Fault(SPATIAL_RANK, message, fix="reshape the input")
        dilation = (1,) * rank if dilation is None else dilation
        for name, values in (("window", size), ("stride", strides), ("dilation", dilation)):
            if len(values) != rank:
                message = (
                    f"the {name} {brackets(values)} has rank {len(values)}, but the input's "
                    f"spatial sizes {brackets(extent)} have rank {rank}"
                )
                raise Fault(WINDOW_RANK, message)
            if min(values) < 1:
                raise Fault(WINDOW, f"the {name} is {_times(values)}, but must be positive")
        spans = cls(size, strides, dilation, ()).span
        if isinstance(padding, str):
            totals = (
                max(span - 1 - (length - 1) % stride, 0) if padding == "SAME" else 0
                for length, span, stride in zip(extent, spans, strides, strict=True)
            )
            padding = [(total // 2, total - total // 2) for total in totals]
        window = cls(size, strides, dilation, tuple(padding))
        for length, span, stride, pads in zip(extent, spans, strides, padding, strict=True):
            # Just too large a window gives an empty output, as in LiteRT.
            if length and length + sum(pads) + 2 * stride <= span:
                message = f"a window that spans {_times(spans)} does not fit in {_times(extent)}"
                raise Fault(WINDOW, message, fix="use a larger input or SAME padding")
        return window

    @classmethod
    def parse(cls, step: Step, extent: Shape, size: Shape) -> Self:
        """From the stride, dilation and padding fields of a builtin's options."""
        options, axes = step.options, "dhw"[-len(size) :]
        strides = tuple(options[f"stride_{axis}"] for axis in axes)
        dilation = tuple(options.get(f"dilation_{axis}_factor", 1) for axis in axes)
        padding = "VALID" if options["padding"] else "SAME"
        return cls.over(extent, size, strides, dilation, padding=padding)

    @property
    def span(self) -> Shape:
        """The size with the gaps that dilation leaves."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    def along(self, axes: slice) -> Window:
        return Window(self.size[axes], self.strides[axes], self.dilation[axes], self.padding[axes])

    def output(self, extent: Shape) -> Shape:
        """How many positions it takes along each axis."""
        axes = zip(extent, self.padding, self.span, self.strides, strict=True)
        return tuple(max((n + sum(pads) - span) // stride + 1, 0) for n, pads, span, stride in axes)

    def taps(self, extent: Shape) -> Iterator[Tap]:
        """The window's elements in row-major order, but for those that only ever see padding."""
        counts = self.output(extent)
        axes = (self._axis_taps(axis, extent[axis], counts[axis]) for axis in range(len(extent)))
        return (Tap(*zip(*parts, strict=True)) for parts in itertools.product(*axes))

    def _axis_taps(self, axis: int, length: int, count: int) -> Iterator[tuple[int, slice, slice]]:
        stride, dilation, (before, _) = self.strides[axis], self.dilation[axis], self.padding[axis]
        lowest = max((before - (count - 1) * stride) // dilation, 0)
        for offset in range(lowest, min((before + length - 1) // dilation + 1, self.size[axis])):
            origin = offset * dilation - before
            first, stop = (
                max(-(origin // stride), 0),
                min((length - 1 - origin) // stride + 1, count),
            )
            if first < stop:
                end = origin + (stop - 1) * stride + 1
                yield offset, slice(first, stop), slice(origin + first * stride, end, stride)

    def __str__(self) -> str:
        dilated = f", dilation {_times(self.dilation)}" if max(self.dilation) > 1 else ""
        pads = ",".join(f"{before}+{after}" for before, after in self.padding)
        padded = f"padding {pads}" if any(map(any, self.padding)) else "no padding"
        return (
            f"a {_times(self.size)} window with stride {_times(self.strides)}{dilated} and {padded}"
        )


def _times(values: Shape) -> str:
    return "x".join(map(str, values))

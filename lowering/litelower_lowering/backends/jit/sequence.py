"""A partition as a list of kernels, with the few control structures that can stand among them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from litelower_lowering.backends.jit.kernels.base import Kernel
from litelower_lowering.backends.jit.views import Buffer, View


@dataclass(eq=False)
class Repeat:
    """Runs its kernels `count` times. Each time, views of the `advance` buffers move on."""

    kernels: list[Kernel]
    count: int
    advance: dict[Buffer, int]


class Label:
    """A place that jumps lead to."""


@dataclass(eq=False)
class Jump:
    target: Label
    unless: View | None = None  # one boolean


Item = Kernel | Repeat | Label | Jump


def kernels_in(items: Iterable[Item]) -> list[Kernel]:
    kernels: list[Kernel] = []
    for item in items:
        if isinstance(item, Repeat):
            kernels += item.kernels
        elif isinstance(item, Kernel):
            kernels.append(item)
    return kernels


def buffers_read(item: Item) -> set[Buffer]:
    if isinstance(item, Jump) and item.unless:
        return {item.unless.buffer}
    return {view.buffer for kernel in kernels_in([item]) for view in kernel.reads()}

"""A partition as a list of kernels, with the few control structures that can stand among them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from litelower_lowering.backends.jit.ir.views import Buffer, View
from litelower_lowering.backends.jit.kernels.base import JitKernel


@dataclass(eq=False)
class Repeat:
    """Runs its kernels `count` times. Each time, views of the `advance` buffers move on."""

    kernels: list[JitKernel]
    count: int
    advance: dict[Buffer, int]


class Label:
    """A place that jumps lead to."""


@dataclass(eq=False)
class Jump:
    target: Label
    unless: View | None = None  # one boolean


Item = JitKernel | Repeat | Label | Jump


def kernels_in(items: Iterable[Item]) -> list[JitKernel]:
    kernels: list[JitKernel] = []
    for item in items:
        if isinstance(item, Repeat):
            kernels += item.kernels
        elif isinstance(item, JitKernel):
            kernels.append(item)
    return kernels


def buffers_read(item: Item) -> set[Buffer]:
    if isinstance(item, Jump) and item.unless:
        return {item.unless.buffer}
    return {view.buffer for kernel in kernels_in([item]) for view in kernel.reads()}

"""Have each kernel work in the way that it expects to be quickest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from litelower_lowering.backends.jit.kernels.base import JitKernel
from litelower_lowering.backends.jit.kernels.sequence import Item, Repeat
from litelower_lowering.backends.jit.targets import Target


def choose(kernel: JitKernel, target: Target) -> Any:
    """By estimate and never by timing, so that every load adds its floats in the same order."""
    return kernel.candidates(target)[0]


def with_choices(items: Sequence[Item], target: Target, *, is_open: bool = False) -> list[Item]:
    """With `is_open`, kernels take their sizes at run time, and so serve the next size too."""

    def chosen(kernel: JitKernel) -> JitKernel:
        kernel.simplify(target)
        choice = kernel.steady_choice(target) if is_open else choose(kernel, target)
        kernel = kernel.apply(choice, target)
        if is_open:
            kernel.open()
        for buffer, count in kernel.overreach().items():
            buffer.slack = max(buffer.slack, count)
        return kernel

    def rewritten(item: Item) -> Item:
        if isinstance(item, Repeat):
            return replace(item, kernels=list(map(chosen, item.kernels)))
        return chosen(item) if isinstance(item, JitKernel) else item

    return list(map(rewritten, items))

"""What a back end is given, and what it makes of it: a partition, a program and its runners."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.runtime import Runner
from litelower_models.graph import Array

Recipe = TypeVar("Recipe")


@dataclass(frozen=True, eq=False)
class Partition(Generic[Recipe]):
    """Nodes that one back end runs in one call, in execution order."""

    steps: tuple[Step, ...]
    recipes: tuple[Recipe, ...]  # what `lower` returned for each step
    inputs: tuple[Value, ...]  # no constants and no variable tensors
    outputs: tuple[Value, ...]


class Program(Protocol):
    """A compiled partition. It holds code and weights, which its runners share."""

    def instantiate(self) -> Runner:
        """A runner with its own scratch memory, for one thread at a time."""


class BufferedRunner:
    """A runner over fixed arrays. Callers may fill `inputs` and call `invoke` to save a copy.

    `invoke` leaves `inputs` as they are, and each array keeps its memory alive.
    """

    __slots__ = ("inputs", "invoke", "outputs")

    def __init__(
        self, inputs: Sequence[Array], outputs: Sequence[Array], invoke: Callable[[], object]
    ) -> None:
        self.inputs, self.outputs, self.invoke = inputs, outputs, invoke

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        for buffer, array in zip(self.inputs, arrays, strict=True):
            buffer[...] = array
        self.invoke()
        return self.outputs

    def bound(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Callable[[], object]:
        """A function like `invoke` that reads and writes these arrays, and keeps them alive.

        They are C-contiguous, with the ports' types and shapes, and any may be an input and an
        output at once. The function shares this runner's scratch memory, and leaves the contents of
        its own arrays undefined. A back end that can work in the given memory overrides this.
        """

        def invoke() -> None:
            for target, result in zip(outputs, self(*inputs), strict=True):
                target[...] = result

        return invoke

"""The contract between the partitioner and a back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from litelower_lowering.runtime import Runner, Runtime
from litelower_lowering.steps import Step
from litelower_lowering.values import Value
from litelower_models.diagnostics import Code
from litelower_models.graph import Array

Recipe = TypeVar("Recipe")


@dataclass(frozen=True)
class Refusal:
    code: Code
    reason: str
    # LiteRT would hand the node to XNNPACK, which then fails or gets it wrong.
    is_hazard: bool = False


class LateRefusal(Exception):
    """Raised by `compile` for nodes that it turns out not to take. They are placed again."""

    def __init__(self, refusals: dict[Step, Refusal]) -> None:
        super().__init__(refusals)
        self.refusals = refusals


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


class Backend(Protocol):
    """Made once for each loaded model, without heavy imports: inspecting only calls `lower`."""

    name: str

    def lower(self, step: Step) -> Any | Refusal:
        """How to emit a node whose verdict is "ready", or why this back end will not."""

    def compile(self, partition: Partition[Any], runtime: Runtime) -> Program: ...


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

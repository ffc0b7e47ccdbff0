"""The contract between the planner and a back end, with a default for all but `lower`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any, Literal

import numpy as np

from litelower_lowering.execution.programs import Partition, Program
from litelower_lowering.execution.tape import Task, record
from litelower_lowering.ir.steps import Step
from litelower_lowering.runtime import Runner, Runtime
from litelower_models.diagnostics import Code, brackets
from litelower_models.graph import Array

BACKEND_LIMIT = Code(
    "backend-limit",
    "note",
    "The back end does not take this node, for the reason that it gives. If it finds that out only "
    "as it compiles, the node is placed again, which the loaded model's report shows.",
)

NodeKey = tuple[int, int]  # subgraph and index
NodeTimes = dict[tuple[NodeKey, ...], float]  # seconds for each node or fused group


@dataclass(frozen=True)
class Refusal:
    code: Code
    reason: str
    # LiteRT would hand the node to XNNPACK, which then fails or gets it wrong.
    is_hazard: bool = False


class LateRefusal(Exception):
    """Raised by `compile` with a reason for each node that it cannot take after all."""

    def __init__(self, reasons: Mapping[Step, str]) -> None:
        super().__init__(reasons)
        self.refusals = {s: Refusal(BACKEND_LIMIT, why, True) for s, why in reasons.items()}


# Whether it keeps its place in the default order, follows the next, or is not to be used at all.
Standing = Literal["ahead", "behind"] | Refusal


class Backend(ABC):
    """One object may serve many models. Inspecting never calls `compile`: import late there."""

    name: str

    @abstractmethod
    def lower(self, step: Step) -> Any | Refusal:
        """A recipe for a valid node of static shapes, or why this back end will not take it."""

    def compile(self, partition: Partition[Any], runtime: Runtime) -> Program:
        """By default each recipe is a function from its node's inputs to its outputs."""
        recipes = dict(zip(partition.steps, partition.recipes, strict=True))
        return StepwiseProgram(partition, runtime, lambda s: _checked(self.name, s, recipes[s]))

    def operators(self) -> Collection[str]:
        """The operators of which it takes at least some nodes, for listings."""
        return ()

    def profile(
        self, partition: Partition[Any], program: Any, inputs: Sequence[Array], runs: int
    ) -> NodeTimes:
        """The median time of each part of a compiled partition that can be timed alone."""
        if isinstance(program, StepwiseProgram):
            return program.profile(inputs, runs)
        durations: list[float] = []
        run = _timed(program.instantiate(), durations)
        for _ in range(runs):
            run(*inputs)
        return {tuple((step.subgraph, step.index) for step in partition.steps): median(durations)}

    def host(self, step: Step, refusal: Refusal) -> Any | None:
        """A recipe that has LiteRT's own kernel run a refused node inside one of its partitions."""
        return None

    def setup_seconds(self, step: Step) -> float:
        """Roughly what compiling a node costs, which a call with new shapes has to win back."""
        return 0.05

    # Only the default plan asks these four. A list of back ends is obeyed as it stands.

    def standing(self) -> Standing:
        return "ahead"

    def why_slower(self, steps: Sequence[Step]) -> str | None:
        """Why the next back end is the faster one for a subgraph of these nodes, if it is."""
        return None

    def seconds(self, step: Step) -> float | None:
        """Roughly what a node that it takes would cost, if it can tell."""
        return None

    def is_slower_than_host(self, step: Step) -> bool:
        return False


@dataclass(frozen=True)
class StepwiseProgram:
    """A partition that runs as one kernel for each node."""

    partition: Partition[Any]
    runtime: Runtime
    kernel_for: Callable[[Step], Runner]

    def instantiate(self) -> Runner:
        return self._chain(self.kernel_for)

    def profile(self, inputs: Sequence[Array], runs: int) -> NodeTimes:
        durations = {step: list[float]() for step in self.partition.steps}
        run = self._chain(lambda step: _timed(self.kernel_for(step), durations[step]))
        for _ in range(runs):
            run(*inputs)
        return {((step.subgraph, step.index),): median(times) for step, times in durations.items()}

    def _chain(self, kernel_for: Callable[[Step], Runner]) -> Runner:
        tasks = [Task(kernel_for(step), step.inputs, step.outputs) for step in self.partition.steps]
        return record(tasks, self.partition.inputs, self.partition.outputs, self.runtime)


def _timed(run: Runner, durations: list[float]) -> Runner:
    def call(*arrays: Array) -> Sequence[Array]:
        start = perf_counter()
        results = run(*arrays)
        durations.append(perf_counter() - start)
        return results

    return call


def _checked(backend: str, step: Step, kernel: Callable[..., Any]) -> Runner:
    """Later nodes trust their inputs' types and shapes, and would broadcast or cast wrong ones."""
    wanted = [(value.dtype, value.shape) for value in step.outputs]

    def run(*arrays: Array) -> Sequence[Array]:
        given = kernel(*arrays)
        results = [np.asarray(x) for x in (given if isinstance(given, list | tuple) else [given])]
        if (found := [(array.dtype, array.shape) for array in results]) != wanted:
            got, needed = (", ".join(f"{t} {brackets(s)}" for t, s in x) for x in (found, wanted))
            raise ValueError(
                f"the back end {backend} gave {got} for node {step.index} {step.name} "
                f"of subgraph {step.subgraph}, which needs {needed}"
            )
        return results

    return run

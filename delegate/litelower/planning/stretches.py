"""Compile the nodes after a dynamic one for the shapes of a call.

Back ends round differently, so what runs a stretch depends on its input shapes alone, and never on
which calls came before. The shapes that the file declares are compiled. Others are compiled only
if that one call wins the cost back, so shapes that keep changing are no slower for it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from litelower.planning.policy import FASTER_ELSEWHERE
from litelower_lowering.analysis.dynamic import REMEMBERED_SHAPES, DynamicNode, resolved_for
from litelower_lowering.analysis.folding import Folder
from litelower_lowering.analysis.validation import paired
from litelower_lowering.analysis.walk import is_declared
from litelower_lowering.backends.base import Backend, NodeTimes, Refusal, StepwiseProgram
from litelower_lowering.backends.numpy import NumpyBackend
from litelower_lowering.execution.programs import Partition, Program
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.contraction import count_operations
from litelower_lowering.runtime import Runner, Runtime
from litelower_models.diagnostics import Fault, ModelError
from litelower_models.graph import Array, Shape

MOST_COMPILED_SHAPES = 4  # for each stretch and caller, beside the declared ones
_SIZED_BY_DATA = frozenset({"WHERE", "UNIQUE"})
_TOO_COSTLY = Refusal(FASTER_ELSEWHERE, "compiling for these shapes costs more than it saves")
# The least that the definitions are behind a compiled back end, in seconds: for each element that
# a node gives, and for each arithmetic operation of a layer with weights.
_ELEMENT, _QUANTIZED_SUM = 4e-10, 3e-9
_OPERATION = {"CONV_2D": 5e-12, "DEPTHWISE_CONV_2D": 3e-10}
_QUANTIZED_OPERATION = 8e-12
_SETUP_OF_A_STRETCH = 1e-3
# What may be spent once on a node for sizes that the file gives only as examples.
_SETUP_FOR_A_HINT = 5e-3


@dataclass(slots=True, eq=False)
class Stretch(Graph):
    """Dynamic nodes, resolved for one set of input shapes."""

    too_costly: Mapping[str, Refusal] = field(default_factory=dict)  # by back end


class StretchEngine(Backend):
    name = NumpyBackend.name  # which runs whatever is not compiled

    def __init__(self, compilers: Sequence[Backend], *, is_settled: bool) -> None:
        """With `is_settled` it takes nodes whose input shapes the file fixes."""
        self._compilers, self._is_settled = compilers, is_settled
        self._declared = WeakKeyDictionary[Partition[Any], Stretch | None]()

    def lower(self, step: Step) -> None:
        return None

    def compile(self, partition: Partition[None], runtime: Runtime) -> Program:
        return _StretchProgram(self, partition, runtime)

    def profile(
        self, partition: Partition[Any], program: Any, inputs: Sequence[Array], runs: int
    ) -> NodeTimes:
        is_stepwise = program.compiled_for(tuple(array.shape for array in inputs)) is None
        return super().profile(
            partition, program.stepwise if is_stepwise else program, inputs, runs
        )

    def as_declared(self, partition: Partition[Any]) -> Stretch | None:
        """The stretch for the declared shapes, unless those do not fit its nodes."""
        if partition not in self._declared:
            stretch = _resolve(partition, [value.shape for value in partition.inputs])
            if stretch and not self._is_settled:
                budget = _SETUP_FOR_A_HINT * len(stretch.steps) + _saving(stretch.steps)
                too_costly = self.too_costly(stretch.steps, budget)
                stretch = None if too_costly is None else replace(stretch, too_costly=too_costly)
            self._declared[partition] = stretch
        return self._declared[partition]

    def too_costly(self, steps: Sequence[Step], budget: float) -> dict[str, Refusal] | None:
        """The back ends that would exceed `budget` seconds to compile, or None if all would."""
        if budget < _SETUP_OF_A_STRETCH:
            return None
        costly = [
            backend.name
            for backend in self._compilers
            if _SETUP_OF_A_STRETCH + sum(map(backend.setup_seconds, steps)) > budget
        ]
        return dict.fromkeys(costly, _TOO_COSTLY) if len(costly) < len(self._compilers) else None


def engines_for(compilers: Sequence[Backend]) -> dict[bool, StretchEngine]:
    """By whether their nodes' shapes are settled. Those form stretches of their own, which stay
    compiled however the shapes before them change.
    """
    kinds = (True, False) if compilers else ()
    return {kind: StretchEngine(compilers, is_settled=kind) for kind in kinds}


def assign(steps: Sequence[Step], engines: Mapping[bool, StretchEngine]) -> dict[Step, Backend]:
    """An engine for each dynamic node that would be static if its input shapes were known."""
    assigned: dict[Step, Backend] = {}
    sizes: set[Value] = set()  # arithmetic on shapes is too small to compile
    for step in steps:
        if step.verdict != "dynamic" or (definition := step.definition) is None:
            continue
        varying = [value for value in step.operands if not value.is_constant]
        if step.name in ("SHAPE", "RANK") or (varying and sizes.issuperset(varying)):
            sizes.update(step.outputs)
        elif (
            step.op is None
            and not (step.state or definition.stateful or step.name in _SIZED_BY_DATA)
            and not any(operand.static and value in varying for operand, value in paired(step))
        ):
            assigned[step] = engines[all(is_declared(v) for v in varying if v.dynamic)]
    return assigned


class _StretchProgram:
    def __init__(self, engine: StretchEngine, partition: Partition[None], runtime: Runtime) -> None:
        self._engine, self._partition, self._runtime = engine, partition, runtime
        self._nodes = {step: DynamicNode(step, runtime) for step in partition.steps}
        self._declared = tuple(value.shape for value in partition.inputs)
        self.stepwise = StepwiseProgram(partition, runtime, self._nodes.__getitem__)

    @cached_property
    def _fewest_elements(self) -> float:
        """Smaller inputs are far from repaying a compilation, going by the declared shapes."""
        stretch = _resolve(self._partition, self._declared)
        if stretch is None or not (saving := _saving(stretch.steps)):
            return 0
        return sum(map(math.prod, self._declared)) * _SETUP_OF_A_STRETCH / saving / 2

    def compiled_for(self, shapes: tuple[Shape, ...]) -> Stretch | None:
        """What to compile for these input shapes. None leaves them to the definitions."""
        if shapes == self._declared:
            return self._engine.as_declared(self._partition)
        if sum(map(math.prod, shapes)) < self._fewest_elements:
            return None
        known, steps = dict(zip(self._partition.inputs, shapes, strict=True)), []
        for step, node in self._nodes.items():
            try:
                steps.append(actual := node.resolved_for_shapes(known))
            except ModelError:
                return None  # the definitions tell the fault when they reach the node
            for declared, output in zip(step.outputs, actual.outputs, strict=True):
                if output.dynamic:
                    return None
                known[declared] = output.shape
        too_costly = self._engine.too_costly(steps, _saving(steps))
        stretch = None if too_costly is None else _resolve(self._partition, shapes)
        return stretch and replace(stretch, too_costly=too_costly or {})

    def instantiate(self) -> Runner:
        stepwise, declared = self.stepwise.instantiate(), self._declared
        choose = lru_cache(REMEMBERED_SHAPES)(self.compiled_for)
        for_other_shapes = lru_cache(MOST_COMPILED_SHAPES)(self._runtime.runner_for)
        for_declared_shapes = cache(self._runtime.runner_for)  # it may be dear, so it stays

        def run(*arrays: Array) -> Sequence[Array]:
            shapes = tuple([array.shape for array in arrays])
            if (stretch := choose(shapes)) is None:
                return stepwise(*arrays)
            runner_for = for_declared_shapes if shapes == declared else for_other_shapes
            return runner_for(stretch)(*arrays)

        return run


def _resolve(partition: Partition[Any], shapes: Sequence[Shape]) -> Stretch | None:
    actual = {
        value: replace(value, shape=shape, dynamic=None) if value.dynamic else value
        for value, shape in zip(partition.inputs, shapes, strict=True)
    }
    stretch, folder = Stretch(partition.steps[0].subgraph, tuple(actual.values())), Folder()
    for original in partition.steps:
        try:
            step = resolved_for(original, tuple(v and actual.get(v, v) for v in original.inputs))
            if step.verdict != "ready" or any(output.dynamic for output in step.outputs):
                return None
            if folder.fold(step):
                step.verdict = "folded"
        except (Fault, ModelError):
            return None
        actual.update(zip(original.outputs, step.outputs, strict=True))
        stretch.steps.append(step)
    stretch.outputs = tuple(actual[value] for value in partition.outputs)
    return stretch


def _saving(steps: Sequence[Step]) -> float:
    """A low estimate of the seconds that one call gains by running compiled."""
    seconds = 0.0
    for step in steps:
        if not step.outputs or step.name in ("RESHAPE", "SQUEEZE", "EXPAND_DIMS"):
            continue
        operations = count_operations(step)
        seconds += step.output.size * _ELEMENT + operations * _OPERATION.get(step.name, 0)
        if operations and step.output.quant:
            seconds += step.output.size * _QUANTIZED_SUM + operations * _QUANTIZED_OPERATION
    return seconds

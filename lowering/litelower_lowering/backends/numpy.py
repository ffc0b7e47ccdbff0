"""The reference back end: each node runs the NumPy kernel of its definition."""

from __future__ import annotations

from collections.abc import Callable

from litelower_lowering.analysis.dynamic import dynamic_kernel
from litelower_lowering.backends.base import Backend, StepwiseProgram
from litelower_lowering.execution.evaluation import static_kernel
from litelower_lowering.execution.programs import Partition, Program
from litelower_lowering.ir.definition import operators
from litelower_lowering.ir.steps import Step
from litelower_lowering.runtime import Runner, Runtime

MakeKernel = Callable[[Step, Runtime], Runner]

# Where benchmarks/sweep.py finds NumPy behind LiteRT's kernel on large inputs as well as small.
_QUICKER_ON_THE_HOST = frozenset(
    {
        "BUCKETIZE",
        "CUMSUM",
        "FAKE_QUANT",
        "MATRIX_DIAG",
        "NON_MAX_SUPPRESSION_V4",
        "NON_MAX_SUPPRESSION_V5",
        "TFLite_Detection_PostProcess",
        "TOPK_V2",
    }
)
_FEWEST_ELEMENTS = 2**12  # below this, NumPy's cost for each call is the larger part


class NumpyBackend(Backend):
    name = "numpy"

    @staticmethod
    def operators() -> set[str]:
        return {name for name, _ in operators()}

    def lower(self, step: Step) -> MakeKernel:
        return dynamic_kernel if step.verdict == "dynamic" else static_kernel

    def compile(self, partition: Partition[MakeKernel], runtime: Runtime) -> Program:
        makers = dict(zip(partition.steps, partition.recipes, strict=True))
        # A kernel that calls subgraphs owns their scratch memory, so it is never shared.
        shared = {step: make(step, runtime) for step, make in makers.items() if not step.bodies}
        return StepwiseProgram(partition, runtime, lambda s: shared.get(s) or makers[s](s, runtime))

    def is_slower_than_host(self, step: Step) -> bool:
        elements = sum(value.size for value in (*step.operands, *step.outputs))
        return step.name in _QUICKER_ON_THE_HOST or elements < _FEWEST_ELEMENTS

"""Run one subgraph on real numbers, whatever types it stores them in."""

from __future__ import annotations

from collections.abc import Sequence

from litelower.planning.plan import Plan
from litelower.runtime.executor import Executor
from litelower.tools.media.encoding import to_real, to_stored
from litelower_lowering.ir.steps import Graph, Step
from litelower_models.graph import Array, Model

# Nodes that only rearrange elements, so that they round nothing, and those that join tensors so.
JOINS = frozenset({
    "CONCATENATION", "PACK", "SELECT", "SELECT_V2", "PADV2", "DYNAMIC_UPDATE_SLICE",
})  # fmt: skip
MOVES = JOINS | {
    "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V",
    "UNPACK", "PAD", "MIRROR_PAD", "GATHER", "GATHER_ND", "BROADCAST_TO", "TILE", "REVERSE_V2",
    "SPACE_TO_DEPTH", "DEPTH_TO_SPACE", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND",
    "RESIZE_NEAREST_NEIGHBOR",
}  # fmt: skip
CONVERSIONS = frozenset({"QUANTIZE", "DEQUANTIZE"})
FILTERS = frozenset({"FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"})
WEIGHTED = FILTERS | {"BATCH_MATMUL", "EMBEDDING_LOOKUP"}

_BACKENDS = ("xnnpack", "numpy")  # they compute what stock LiteRT does, and compile nothing


def plan_for(
    model: Model, subgraph: int, call: Sequence[Array], *, preserve_all: bool = False
) -> Plan:
    """With the input shapes of `call`."""
    main = model.subgraphs[subgraph]
    shapes = {
        index: array.shape
        for index, array in zip(main.inputs, call, strict=True)
        if array.shape != main.tensors[index].shape
    }
    return Plan(model, _BACKENDS, {subgraph: shapes} if shapes else {}, preserve_all=preserve_all)


class RealRunner:
    """State carries over from call to call. Raises ModelError."""

    def __init__(
        self, model: Model, subgraph: int, call: Sequence[Array], *, preserve_all: bool = False
    ) -> None:
        plan = plan_for(model, subgraph, call, preserve_all=preserve_all)
        self.graph = plan.entries[subgraph]
        self._run = Executor(plan).runner(self.graph)

    def __call__(self, call: Sequence[Array]) -> list[Array]:
        return [array.copy() for array in self._outputs(call)]

    def tensors(self, call: Sequence[Array]) -> dict[int, Array]:
        """The inputs and all that is preserved, by index. They are valid until the next call."""
        values = (*self.graph.inputs, *self.graph.outputs)
        return {v.index: x for v, x in zip(values, (*call, *self._outputs(call)), strict=True)}

    def _outputs(self, call: Sequence[Array]) -> list[Array]:
        results = self._run(*map(to_stored, call, self.graph.inputs))
        return list(map(to_real, results, self.graph.outputs))


def products(step: Step) -> int:
    """The multiplications of a layer, or else the elements that the node writes."""
    size = sum(value.size for value in step.outputs)
    if step.name == "BATCH_MATMUL":
        return size * step.input().shape[-1] if step.input().shape else size
    if step.name in FILTERS and step.output.shape:
        return size * step.input(1).size // max(step.output.shape[-1], 1)
    return size


def work(graph: Graph) -> int:
    """Roughly the cost of one call in NumPy, in multiplications."""
    per_node, per_element = 2_000_000, 50
    steps = (step for step in graph.all_steps() if step.verdict != "folded" and step.outputs)
    return 1 + sum(per_node + products(s) + per_element * s.output.size for s in steps)


def spaced(count: int, most: int) -> list[int]:
    """Up to `most` evenly spaced positions."""
    kept = min(count, most)
    return [position * count // kept for position in range(kept)]

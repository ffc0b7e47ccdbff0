"""Load a model for a known amount of work, compiling it only where that pays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from litelower.loading import LoadedModel, load
from litelower.planning.plan import InputShapes, resolve_shapes
from litelower.planning.registry import BUILT_IN, Backends, make_backends
from litelower_lowering.analysis.entries import analyse
from litelower_lowering.ir.steps import Graph
from litelower_models.format.metadata import Metadata, read_metadata
from litelower_models.graph import Model

WITHOUT_JIT = tuple(name for name in BUILT_IN if name != "jit")

# Seconds with an empty cache: to start LLVM, and for each node that is unlike the others. What the
# cache holds must not count, or a second run could give other bits than the first.
_STARTING, _COMPILING = 0.12, 0.008


@dataclass(frozen=True)
class LoadedEntry:
    """One function of a model."""

    model: LoadedModel
    graph: Graph
    metadata: Metadata
    signature: str | None


def load_for_work(
    parsed: Model,
    count_calls: Callable[[Graph, Metadata], int],
    signature: str | None,
    backends: Backends | None,
    input_shapes: InputShapes | None,
    num_threads: int | None,
    fallback: bool = True,
) -> LoadedEntry:
    subgraph = next((s.subgraph for s in parsed.signatures if s.key == signature), 0)
    if subgraph and input_shapes:
        raise ValueError(f"input shapes resize only the main subgraph, not {signature!r}")
    metadata = Metadata() if subgraph else read_metadata(parsed)
    if backends is None and 0 <= subgraph < len(parsed.subgraphs):
        graph = analyse(parsed, {subgraph}, resolve_shapes(parsed, input_shapes)).entries[subgraph]
        backends = backends_for(graph, count_calls(graph, metadata)) if graph.is_sound else None
    loaded = load(parsed, backends, input_shapes, num_threads, fallback)
    if signature is not None:
        loaded = loaded.signature(signature)
    key = signature or next((s.key for s in parsed.signatures if not s.subgraph), None)
    return LoadedEntry(loaded, loaded.executor.plan.entries[subgraph], metadata, key)


def backends_for(graph: Graph, calls: int) -> Sequence[str] | None:
    """The default order, without `jit` where these calls would not repay its compile."""
    steps = [
        step
        for step in graph.all_steps()
        if step.verdict == "ready" and not all(value.is_constant for value in step.outputs)
    ]
    kinds = {(step.name, *(value.shape for value in step.operands)) for step in steps}
    compiling = _STARTING + _COMPILING * len(kinds)

    def seconds(name: str) -> float:
        backend = make_backends([name])[name]
        return calls * sum(backend.seconds(step) or 0 for step in steps)

    # Asking jit starts LLVM, which the shortest jobs are spared.
    spare = seconds("xnnpack") - compiling
    return None if spare > 0 and seconds("jit") < spare else WITHOUT_JIT

"""Parts of a graph as models of their own, with the inputs that they get inside the whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from litelower.tools.compare.engines import EngineChoice, EngineError, run_engine
from litelower.tools.float_twin import float_twin
from litelower.tools.media.encoding import to_real, to_stored
from litelower.tools.media.samples import Calls
from litelower_lowering.analysis.export import export_steps
from litelower_lowering.analysis.walk import Analysis
from litelower_lowering.ir.boundary import inputs_of, outputs_of
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.values import Value
from litelower_models.format.storage import dtype_of
from litelower_models.graph import Array, Model


@dataclass(frozen=True, eq=False)
class Cut:
    steps: Sequence[Step]
    model: Model
    calls: Calls
    outputs: Sequence[Value]


class Cutter:
    """Runs the whole graph once on `engine` to learn its tensors. Raises EngineError."""

    def __init__(self, graph: Graph, calls: Calls, engine: EngineChoice) -> None:
        self.graph, self._count = graph, len(calls)
        # An initialiser counts as folded, but a model of its own has to run it.
        self._initialisers = [step for step in graph.steps if step.name == "CALL_ONCE"]
        self.steps = [s for s in graph.steps if s.verdict != "folded" or s in self._initialisers]
        self._writers = {value: step for step in self.steps for value in step.outputs}
        self._readers = defaultdict(list)
        for step in self.steps:
            for value in step.operands:
                self._readers[value].append(step)
        exposed = [value for value in self._writers if not _is_handle(value)]
        results = run_engine(engine, export_steps(self.steps, graph.inputs, exposed), calls)
        # For each call.
        self.tensors: dict[Value, Sequence[Array]] = {
            **dict(zip(graph.inputs, zip(*calls, strict=True), strict=True)),
            **dict(zip(exposed, zip(*results, strict=True), strict=True)),
        }

    def cut(self, chosen: Iterable[Step]) -> Cut:
        """Only what the rest of the graph reads becomes an output, so that fusions survive."""
        members = set(chosen)
        pending = list(members)
        while pending:  # what cannot be fed from outside is computed inside
            for value in pending.pop().operands:
                writer = self._writers.get(value)
                if writer and writer not in members and (value.dynamic or _is_handle(value)):
                    members.add(writer)
                    pending.append(writer)
        members.update(self._initialisers if any(step.state for step in members) else ())
        steps = sorted(members, key=lambda step: step.index)
        inputs = [v for v in inputs_of(steps, self.tensors) if v in self.tensors]
        outputs = [
            value
            for value in outputs_of(steps, self.tensors)
            if value in self.graph.outputs or not members.issuperset(self._readers[value])
        ]
        calls = [[self.tensors[value][call] for value in inputs] for call in range(self._count)]
        return Cut(steps, export_steps(steps, inputs, outputs), calls, outputs)


def run_in_floats(cut: Cut) -> Calls | None:
    """What LiteRT's float kernels give on the dequantized tensors, in the cut's output types.

    None if the cut has no float form, or is in floats already.
    """
    graph = Analysis(cut.model).entry(0)
    model = float_twin(cut.model, graph.steps)
    tensors = model.subgraphs[0].tensors
    if all(tensors[value.index] is value.tensor for value in graph.values.values()):
        return None
    types = [dtype_of(tensors[value.index].type) for value in graph.inputs]
    calls = [list(map(np.asarray, map(to_real, call, graph.inputs), types)) for call in cut.calls]
    try:
        results = run_engine("litert-reference", model, calls)
    except EngineError:  # as for QUANTIZE, which has no float form
        return None
    return [list(map(to_stored, outputs, cut.outputs)) for outputs in results]


def _is_handle(value: Value) -> bool:
    return value.type in ("resource", "variant")

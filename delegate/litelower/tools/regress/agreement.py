"""Run a model on one back end, and hold another to the tolerance for its kind of arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from litelower.loading import load
from litelower.runtime.random_inputs import random_inputs
from litelower.tools.float_twin import float_twin, is_dynamic_range
from litelower.tools.media.samples import Calls
from litelower.tools.tolerances import (
    DYNAMIC_RANGE_TOLERANCE,
    FLOAT_TOLERANCE,
    NODE_STEPS,
    NODE_TOLERANCE,
    Difference,
    allowance,
    differences,
    is_quantized,
)
from litelower_lowering.backends.base import Backend
from litelower_lowering.ir.steps import Graph
from litelower_models.graph import Array, Model

REFERENCE = "numpy"

_CALLS = 2  # for a model with state, whose second call shows what the first one stored


@dataclass(frozen=True)
class ReferenceRun:
    """A model with seeded inputs, and the outputs of each call on the reference back end."""

    model: Model
    graph: Graph
    inputs: Sequence[Array]
    calls: Calls

    @classmethod
    def run(cls, model: Model, seed: int) -> ReferenceRun:
        function = load(model, [REFERENCE])
        graph = function.executor.plan.entries[0]
        inputs = random_inputs(graph, seed)
        calls = [function(*inputs) for _ in range(_CALLS if graph.state else 1)]
        return cls(model, graph, inputs, calls)

    def has_outputs_of(self, other: ReferenceRun) -> bool:
        calls = zip(self.calls, other.calls, strict=False)
        pairs = (pair for call in calls for pair in zip(*call, strict=True))
        return all(np.array_equal(a, b, equal_nan=a.dtype.kind in "fc") for a, b in pairs)

    def disagreement(self, backend: Backend) -> str | None:
        """What `backend` gives that is beyond tolerance, if anything."""
        run = self._unsaturated()
        calls = run._repeat(self.model, backend)
        for position, apart in enumerate(self._apart(run.calls, calls)):
            if apart.unequal and (problem := run._problem(backend, position, apart, calls)):
                return f"output {position} {problem}"
        return None

    def _unsaturated(self) -> ReferenceRun:
        """With smaller inputs, if these drive a float node's results far beyond its clamp.

        Nearly every output would be a bound of the clamp, and would show nothing of the sums.
        """
        main, field = self.model.subgraphs[0], "fused_activation_function"
        node, options = main.nodes[0], main.nodes[0].options
        is_clamped = len(main.nodes) == 1 and options and options.fields.get(field)
        if not options or not is_clamped or self.graph.state or self.calls[0][0].dtype.kind != "f":
            return self
        node = replace(node, options=replace(options, fields=options.fields | {field: 0}))
        free = self._repeat(Model([replace(main, nodes=[node])]))
        peak, kept = (_largest(calls[0][0]) for calls in (free, self.calls))
        if not 0 < 2 * kept < peak:
            return self
        factor = np.float32(2 * kept / peak)
        run = replace(self, inputs=[x * factor if x.dtype == "f4" else x for x in self.inputs])
        return replace(run, calls=run._repeat(self.model))

    def _problem(
        self, backend: Backend, position: int, apart: Difference, calls: Calls
    ) -> str | None:
        if apart.mismatch:
            return f"differs: {apart.mismatch}"
        running = [step for step in self.graph.all_steps() if step.verdict != "folded"]
        is_float = self.graph.outputs[position].dtype.kind in "fc"
        if len(running) > 1:
            # A chain amplifies one quantization step, or one other index, without bound.
            is_bounded = is_float and not is_quantized(running)
            return _beyond(apart, FLOAT_TOLERANCE) if is_bounded else None
        if apart.steps is not None:
            return f"is {apart.steps} steps away" if apart.steps > NODE_STEPS else None
        if not is_float:
            return f"differs in {apart.unequal:.1%} of its elements"
        problem = self._float_problem(position, apart)
        if problem is None or not any(map(is_dynamic_range, running)):
            return problem
        if backend.name == "xnnpack":
            return _beyond(apart, DYNAMIC_RANGE_TOLERANCE)
        return self._dynamic_range_problem(position, calls)

    def _repeat(self, model: Model, *backends: str | Backend) -> Calls:
        function = load(model, [*backends, REFERENCE])
        return [function(*self.inputs) for _ in self.calls]

    def _apart(self, first: Calls, second: Calls) -> list[Difference]:
        return differences(first, second, self.graph.outputs)

    def _float_problem(self, position: int, apart: Difference) -> str | None:
        results = np.stack([call[position] for call in self.calls])
        scale = _largest(results)
        if apart.largest <= max(NODE_TOLERANCE, float(np.finfo(results.dtype).eps)) * scale:
            return None
        return f"is {apart.largest:.3g} away, on a scale of {scale:.3g}"

    def _dynamic_range_problem(self, position: int, calls: Calls) -> str | None:
        """The error against float arithmetic may be twice that of the established paths."""
        exact = self._repeat(float_twin(self.model, self.graph.steps))
        error, *yardsticks = (
            self._apart(exact, each)[position]
            for each in (calls, self.calls, self._repeat(self.model, "xnnpack"))
        )
        return _beyond(error, allowance(yardsticks, NODE_TOLERANCE))


def _largest(results: Array) -> float:
    return float(np.abs(results[np.isfinite(results)]).max(initial=0))


def _beyond(apart: Difference, tolerance: float) -> str | None:
    return (problem := apart.beyond(tolerance)) and f"differs: {problem}"

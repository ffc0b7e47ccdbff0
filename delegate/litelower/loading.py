"""`load`: a model as a function from arrays to arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from litelower.executor import Executor
from litelower.plan import InputShapes, Plan, input_names, resolve_shapes
from litelower_models.graph import Array
from litelower_models.reader import ModelSource, read_model


class LoadedModel:
    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self._graph = executor.plan.entries[0]
        self._names = input_names(executor.plan.model)
        self._runner = executor.runner(self._graph)

    def __call__(self, *arrays: ArrayLike, **named: ArrayLike) -> list[Array]:
        given = dict(zip((value.index for value in self._graph.inputs), arrays, strict=False))
        given |= {self._names[name]: array for name, array in named.items()}
        inputs = [np.asarray(given[value.index]) for value in self._graph.inputs]
        return [output.copy() for output in self._runner(*inputs)]


def load(
    model: ModelSource,
    backends: Sequence[str] | None = None,
    input_shapes: InputShapes | None = None,
    num_threads: int | None = None,
    fallback: bool = True,
    *,
    precision: str = "float32",
) -> LoadedModel:
    """Validate and compile a model. Raises ModelError if it cannot run."""
    parsed = read_model(model)
    plan = Plan(parsed, backends, resolve_shapes(parsed, input_shapes), fallback=fallback)
    return LoadedModel(Executor(plan, num_threads, precision))

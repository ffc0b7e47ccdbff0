"""What the running parts of one loaded model share."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from litelower_models.format.storage import dtype_of
from litelower_models.graph import Array

if TYPE_CHECKING:
    from litelower_lowering.ir.steps import Graph
    from litelower_lowering.ir.values import Value
    from litelower_lowering.ir.variables import Variable

# Runs a subgraph or a partition. Its results stay valid only until it is called again.
Runner = Callable[..., Sequence[Array]]


def _no_executor(graph: Graph) -> Runner:
    raise RuntimeError("subgraphs can run only under an executor")


@dataclass(eq=False)
class Runtime:
    """State has one owner, this object. Back ends update its arrays in place."""

    threads: int = 1
    precision: str = "float32"
    state: dict[Hashable, Array] = field(default_factory=dict)
    runner_for: Callable[[Graph], Runner] = _no_executor
    initialisers: Sequence[Graph] = ()  # those of the analysis, which run before the first call
    shared: dict[str, Any] = field(default_factory=dict)  # by all sizes: packed weights, and code
    _resets: dict[Hashable, int] = field(default_factory=dict)

    def variable_tensor(self, value: Value) -> Array:
        """The array behind a tensor that is marked as a variable. It starts at real zero."""
        key = variable_key(value)
        self._resets[key] = initial_fill(value)
        if key not in self.state or self.state[key].shape != value.shape:
            self.state[key] = np.full(value.shape, self._resets[key], value.dtype)
        return self.state[key]

    def variable(self, variable: Variable) -> Array:
        """The one array behind a resource variable whose shape is static."""
        assert variable.shape is not None
        array, dtype = self.state.get(variable.key), dtype_of(variable.type)
        if array is None or (array.shape, array.dtype) != (variable.shape, dtype):
            array = self.state[variable.key] = np.zeros(variable.shape, dtype)
            self.is_set(variable.key).fill(False)
        return array

    def is_set(self, key: Hashable) -> Array:
        """One bool, updated in place: a variable was assigned, or an initialiser has run."""
        if ("is set", key) not in self.state:
            self.state["is set", key] = np.zeros((), bool)
        return self.state["is set", key]

    def run_once(self, graph: Graph) -> None:
        if not (has_run := self.is_set(initialiser_key(graph.index))):
            self.runner_for(graph)()
            has_run.fill(True)

    def initialise(self) -> None:
        for graph in self.initialisers:
            self.run_once(graph)

    def reset(self) -> None:
        """Return all state to that of a fresh load."""
        for key, array in self.state.items():
            array.fill(self._resets.get(key, 0))
        self.initialise()

    def reset_variable_tensors(self) -> None:
        """As in LiteRT, resource variables keep their values."""
        for key, fill in self._resets.items():
            self.state[key].fill(fill)


def initial_fill(value: Value) -> int:
    """What a variable tensor starts as. LiteRT fills only int8 state with its zero point."""
    return value.quant.zero_point if value.quant and value.type == "int8" else 0


def variable_key(value: Value) -> Hashable:
    return ("tensor", value.subgraph, value.index)


def initialiser_key(subgraph: int) -> Hashable:
    return ("initialiser", subgraph)

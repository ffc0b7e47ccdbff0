"""What the running parts of one loaded model share."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from litelower_models.graph import Array

if TYPE_CHECKING:
    from litelower_lowering.steps import Graph
    from litelower_lowering.values import Value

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
    _resets: dict[Hashable, int] = field(default_factory=dict)

    def variable_tensor(self, value: Value) -> Array:
        """The array behind a tensor that is marked as a variable. It starts at real zero."""
        key = variable_key(value)
        if key not in self.state or self.state[key].shape != value.shape:
            # LiteRT fills only int8 state with its zero point.
            is_offset = value.quant is not None and value.type == "int8"
            self._resets[key] = value.quant.zero_point if value.quant and is_offset else 0
            self.state[key] = np.full(value.shape, self._resets[key], value.dtype)
        return self.state[key]

    def reset_variable_tensors(self) -> None:
        for key, fill in self._resets.items():
            self.state[key].fill(fill)


def variable_key(value: Value) -> Hashable:
    return ("tensor", value.subgraph, value.index)

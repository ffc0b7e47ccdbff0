"""A model at the input sizes that its user has set, and at those that were set before."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

from litelower.planning.plan import Plan
from litelower.planning.registry import Backends
from litelower.runtime.collector import seldom_collecting
from litelower.runtime.executor import Executor
from litelower_lowering.analysis.memory import available_memory, peak_bytes
from litelower_lowering.runtime import Runtime
from litelower_models.graph import Model, Shape

BUDGET_BYTES = 2**28  # for earlier sizes, unless that is over an eighth of the memory
_BYTES_FOR_A_SIZE = 2**20
_BYTES_FOR_A_NODE = 2**13  # its analysis, placement and code
# Faults that no other input size can cure.
_SIZELESS = ("data-flow", "no-kernel", "quantization", "tensor-declaration", "tensor-index")


class SizedModel:
    """The model at one set of input sizes."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.executor: Executor | None = None
        self.ready: dict[int, Any] = {}  # by subgraph, what its user keeps to run it
        self.is_stateful = plan.is_stateful
        self._bytes: dict[int, int] = {}

    def estimate_bytes(self) -> int:
        if len(self.ready) not in self._bytes:  # which a return to this size need not work out
            nodes = sum(len(graph.steps) for graph in self.plan.graphs)
            self._bytes[len(self.ready)] = (
                _BYTES_FOR_A_SIZE
                + _BYTES_FOR_A_NODE * nodes
                + (self.executor.program_bytes() if self.executor else 0)
                + sum(peak_bytes(self.plan.entries[subgraph]) for subgraph in self.ready)
            )
        return self._bytes[len(self.ready)] + (self.executor.pool.nbytes if self.executor else 0)

    def may_need_resizing(self) -> bool:
        """Whether the model has faults that other input sizes could cure."""
        inputs = (value.tensor for graph in self.plan.entries.values() for value in graph.inputs)
        if not any(-1 in (tensor.shape_signature or ()) for tensor in inputs):
            return False
        errors = [error for graph in self.plan.graphs for error in graph.errors()]
        return bool(errors) and all(e.node is not None and e.code not in _SIZELESS for e in errors)


class ResizableModel:
    """Plans for the sizes in `resizes`. Going back to recent ones compiles nothing."""

    def __init__(
        self,
        model: Model,
        backends: Backends | None,
        threads: int | None,
        precision: str,
        *,
        fallback: bool,
        preserve_all: bool = False,
    ) -> None:
        self.resizes: dict[int, dict[int, Shape]] = {}  # by subgraph and tensor
        self.runtime: Runtime | None = None  # the state, which carries on from size to size
        self._model, self._backends = model, backends
        self._threads, self._precision = threads, precision
        self._switches = {"fallback": fallback, "preserve_all": preserve_all}
        self._current: tuple[Hashable, SizedModel] | None = None
        # With the bytes that each holds, and the most recently used last.
        self._earlier: dict[Hashable, tuple[SizedModel, int]] = {}

    def shape(self, subgraph: int, tensor: int) -> Shape:
        declared = self._model.subgraphs[subgraph].tensors[tensor].shape
        return self.resizes.get(subgraph, {}).get(tensor, declared)

    def resize(self, subgraph: int, tensor: int, shape: Shape) -> None:
        self.resizes.setdefault(subgraph, {})[tensor] = shape

    def sized(self) -> SizedModel:
        key = frozenset((i, *entry) for i, sizes in self.resizes.items() for entry in sizes.items())
        if self._current and self._current[0] == key:
            return self._current[1]
        if key in self._earlier:
            sized, _ = self._earlier.pop(key)
        else:
            resizes = {subgraph: dict(sizes) for subgraph, sizes in self.resizes.items()}
            with seldom_collecting():
                sized = SizedModel(Plan(self._model, self._backends, resizes, **self._switches))
        # A resize may replace the arrays that hold state, to which older runners would cling.
        if self._current and not sized.is_stateful:
            self._keep(*self._current)
        self._current = key, sized
        return sized

    def started(self) -> tuple[SizedModel, Executor]:
        """Raises ModelError if the model cannot run at these sizes."""
        sized = self.sized()
        if sized.executor is None:
            sized.executor = Executor(
                sized.plan, self._threads, self._precision, state_of=self.runtime
            )
            weakref.finalize(sized, sized.executor.release)
        self.runtime = sized.executor.runtime
        return sized, sized.executor

    def _keep(self, key: Hashable, sized: SizedModel) -> None:
        """The last size stays whatever it holds, so that two can always take turns."""
        self._earlier[key] = sized, sized.estimate_bytes()
        held = sum(nbytes for _, nbytes in self._earlier.values())
        budget = min(BUDGET_BYTES, (available_memory() or 8 * BUDGET_BYTES) // 8)
        while held > budget and len(self._earlier) > 1:
            held -= self._earlier.pop(next(iter(self._earlier)))[1]

"""An Interpreter's tensors by index: their sizes, their memory, and the views that are lent."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from litelower.runtime.allocation import Allocation, Views
from litelower.runtime.arguments import conform, in_litert_words
from litelower.runtime.drop_in import as_runtime_error
from litelower.runtime.sizes import ResizableModel, SizedModel
from litelower_lowering.ir.values import Value, declare
from litelower_models.diagnostics import Fault, ModelError, brackets
from litelower_models.graph import Array, Model, Shape, fits

_HOW_TO_RESIZE = "call resize_tensor_input() and allocate_tensors() to run at that size"
# Errors begin with LiteRT's own words wherever it has some, as programs match on them.
VIEW_HELD = (
    "There is at least 1 reference to internal data in the interpreter: a view from tensor(), "
    "which would go out of date. Drop the view, and keep only the function that tensor() returns"
)
_NOT_READY = {
    RuntimeError: "Invoke called on model that is not ready. Run allocate_tensors() first",
    ValueError: "Tensor data is null. Run allocate_tensors() first",
}


class TensorTable:
    """It raises what LiteRT's Interpreter does."""

    # The main graph's allocation, laid out for the three methods that are called in a loop.
    ports: dict[int, tuple[Array, np.dtype[Any], Shape]]
    readers: dict[int, Callable[[], Any]]
    invoke: Callable[[], object]

    def __init__(self, model: Model, sizes: ResizableModel, *, preserves_all: bool) -> None:
        self._model, self.sizes, self._preserves_all = model, sizes, preserves_all
        self.allocations: dict[int, Allocation] = {}  # those in use, by subgraph
        self.views = Views()
        self._stale_inputs: dict[int, dict[int, Array]] = {}
        self._hints: dict[int, Shape] = {}  # computed tensors' sizes, until the next allocation
        self._owners: dict[int, SizedModel] = {}  # which keep the allocations' threads alive
        self._displaced: dict[int, Allocation] = {}  # by another subgraph's resize
        self.ports, self.readers = {}, {}
        self.outdate_views()

    def shape(self, index: int, subgraph: int) -> Shape:
        allocation = self.allocations.get(subgraph) or self._displaced.get(subgraph)
        hints = {} if subgraph else self._hints
        shape = allocation.shape(index) if allocation else hints.get(index)
        return self.sizes.shape(subgraph, index) if shape is None else shape

    def reset_variables(self) -> None:
        if self.sizes.runtime:
            self.sizes.runtime.reset_variable_tensors()

    def allocate(self, subgraph: int) -> Allocation:
        if subgraph in self.allocations:
            return self.allocations[subgraph]
        with as_runtime_error():
            sized, executor = self.sizes.started()
            allocation: Allocation = sized.ready.get(subgraph) or Allocation(executor, subgraph)
        sized.ready[subgraph] = self.allocations[subgraph] = allocation
        self._owners[subgraph] = sized
        if self._preserves_all:
            allocation.settle()
        if displaced := self._displaced.pop(subgraph, None):
            for index in displaced.computed_outputs:
                allocation.adopt(index, displaced.array(index))
        for index, earlier in self._stale_inputs.pop(subgraph, {}).items():
            if earlier.shape == allocation.inputs[index].shape:
                allocation.inputs[index][...] = earlier
            else:  # as in LiteRT, a resize restarts recurrent state
                self.reset_variables()
        if subgraph == 0:
            self._hints = {}
            if not allocation.runs_directly:
                self._lay_out(allocation)
        return allocation

    def _lay_out(self, allocation: Allocation) -> None:
        self.readers = allocation.readers
        self.ports = {
            index: (array, array.dtype, array.shape)
            for index, array in allocation.inputs.items()
            if not array.dtype.hasobject
        }

    def resize(self, index: int, shape: Shape, subgraph: int, strict: bool = False) -> None:
        graph = self._model.subgraphs[subgraph]
        if not 0 <= index < len(graph.tensors):
            raise RuntimeError(
                f"tensor {index} does not exist; the inputs are {list(graph.inputs)}"
            )
        tensor = graph.tensors[index]
        is_given = index in graph.inputs or tensor.is_variable
        current = self.sizes.shape(subgraph, index) if is_given else self.shape(index, subgraph)
        pattern = tensor.shape_signature or current
        problem = f'cannot resize tensor {index} "{tensor.name}" to {brackets(shape)}'
        if any(size < 0 for size in shape):
            raise RuntimeError(f"{problem}: a size is negative")
        if strict and not fits(shape, pattern):
            raise RuntimeError(
                "ResizeInputTensorStrict only allows mutating unknown dimensions identified by -1: "
                f"{problem}, as its sizes are {brackets(pattern)}"
            )
        if shape == current:
            return
        if is_given:
            self.sizes.resize(subgraph, index, shape)
        elif tensor.data is not None:
            raise RuntimeError(f"Attempting to resize a fixed-size tensor: {problem}")
        else:  # as in LiteRT, the node that computes it has the last word
            self._hints[index] = shape
        self._release(subgraph)

    def _release(self, resized: int) -> None:
        """Other subgraphs keep their tensors, and their code too unless it refers to state."""
        self._displaced.pop(resized, None)
        for subgraph, old in list(self.allocations.items()):
            if subgraph != resized and not self._owners[subgraph].is_stateful:
                continue
            if subgraph != resized:
                old.settle()
                self._displaced[subgraph] = old
            self._stale_inputs[subgraph] = old.latest_inputs()
            old.forget_last_call()
            if subgraph == 0:  # as in LiteRT, outputs keep their sizes until the next allocation
                self._hints = {i: self.shape(i, 0) for i in old.computed_outputs} | self._hints
                self.ports, self.readers = {}, {}
                self.outdate_views()
            del self.allocations[subgraph], self._owners[subgraph]

    def outdate_views(self) -> None:
        self.views.outdate()
        # A bound method here would keep the interpreter and its threads until the next collection.
        this = weakref.proxy(self)
        self.invoke = lambda: this._check_and_invoke()

    def _check_and_invoke(self) -> None:
        """Later calls go straight to the allocation."""
        if self.views.are_outdated():
            raise RuntimeError(VIEW_HELD)
        self.invoke = self._allocated(0, RuntimeError).invoke
        self.invoke()

    def view(self, tensor_index: int) -> Array:
        array = self.array(tensor_index, 0)
        if not array.flags.writeable:
            return array.view()
        view = self.views.lend(array)
        if self.allocations[0].may_move(tensor_index):
            self.outdate_views()
        return view

    def _allocated(self, subgraph: int, error: type[Exception]) -> Allocation:
        if subgraph not in self.allocations and subgraph not in self._displaced:
            raise error(_NOT_READY[error])
        allocation = self.allocate(subgraph)
        if allocation.runs_directly:
            allocation.settle()
            if subgraph == 0:
                self._lay_out(allocation)
        return allocation

    def array(self, tensor_index: int, subgraph: int) -> Array:
        index = self.checked(tensor_index, subgraph)
        graph = self._model.subgraphs[subgraph]
        if (data := graph.tensors[index].data) is not None and index not in graph.inputs:
            try:
                constant = declare(subgraph, index, graph.tensors)
            except Fault as fault:
                raise ModelError([fault.diagnostic]) from None
            if constant.tensor.sparsity:  # LiteRT gives the stored elements
                stored = np.frombuffer(data, constant.dtype)
                return np.broadcast_to(stored, stored.shape)
            if constant.is_constant:
                return np.broadcast_to(constant.array, constant.shape)  # which is read-only
        array = self._allocated(subgraph, ValueError).array(index)
        if array is None:
            raise ValueError(
                f"Tensor data is null: tensor {index} exists only while the model runs. "
                "Pass experimental_preserve_all_tensors=True to keep it"
            )
        return array

    def set(self, tensor_index: int, given: ArrayLike, subgraph: int) -> None:
        index = self.checked(tensor_index, subgraph)
        if subgraph == 0 and 0 not in self.allocations and 0 not in self._displaced:
            raise ValueError(
                "Cannot set tensor: Tensor is unallocated. Try calling allocate_tensors() first"
            )
        buffer = self.array(index, subgraph)
        if not buffer.flags.writeable:
            raise ValueError(f"Cannot set tensor: tensor {index} is a constant")
        buffer[...] = conformed(given, self.allocations[subgraph].graph.values[index])

    def check_subgraph(self, subgraph: int) -> None:
        if subgraph not in range(count := len(self._model.subgraphs)):
            raise ValueError(
                f"Invalid subgraph index {subgraph} exceeds max subgraph index {count}: "
                "subgraph_index is out of range"
            )

    def checked(self, tensor_index: int, subgraph: int) -> int:
        self.check_subgraph(subgraph)
        index, count = operator.index(tensor_index), len(self._model.subgraphs[subgraph].tensors)
        if not 0 <= index < count:
            raise ValueError(f"Invalid tensor index {index} exceeds max tensor index {count}")
        return index


def conformed(given: ArrayLike, value: Value) -> Array:
    try:
        return conform(given, value, f'input {value.index} "{value.tensor.name}"', _HOW_TO_RESIZE)
    except ValueError as error:
        raise ValueError(f"Cannot set tensor: {in_litert_words(given, value)}\n{error}") from None

"""An Interpreter's compiled subgraphs, with their tensors under the indices in the file."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from numpy.lib.stride_tricks import as_strided

from litelower.runtime.binding import DirectCall, is_worth_binding
from litelower.runtime.executor import Executor
from litelower.runtime.joining import blank
from litelower_lowering.execution.programs import BufferedRunner
from litelower_lowering.ir.values import Value
from litelower_lowering.runtime import Runner
from litelower_models.graph import Array, Shape


class Allocation:
    """`invoke` reads the input arrays and fills or replaces the output arrays."""

    def __init__(self, executor: Executor, subgraph: int) -> None:
        self.graph = graph = executor.plan.entries[subgraph]
        self._runtime = executor.runtime
        runner = executor.runner(graph)
        input_indices = [value.index for value in graph.inputs]
        output_indices = [value.index for value in graph.outputs]
        self.computed_outputs = {
            value.index: value
            for value in graph.outputs
            if not (value.is_variable or value.is_constant or value.index in input_indices)
        }
        self.invoke: Callable[[], object]
        # What `get_tensor` calls, for the outputs that the graph computes.
        self.readers: dict[int, Callable[[], Any]] = {}
        self._direct: DirectCall | None = None
        self._elsewhere: tuple[list[Array], list[Array]] | None = None
        if isinstance(runner, BufferedRunner):
            if is_worth_binding(runner) and len(set(input_indices)) == len(input_indices):
                self._direct = DirectCall(runner, executor.pool)
            self.inputs = dict(zip(input_indices, runner.inputs, strict=True))
            self._outputs = dict(zip(output_indices, runner.outputs, strict=True))
            self.readers = {index: reader(array) for index, array in self._outputs.items()}
            self.invoke = runner.invoke
        else:
            self.inputs = {
                value.index: self._runtime.variable_tensor(value)
                if value.is_variable
                else blank(value)
                for value in graph.inputs
            }
            self._outputs = {}
            self.readers = {
                index: partial(_latest, self._outputs, value)
                for index, value in self.computed_outputs.items()
            }
            self.invoke = partial(_run, runner, self.inputs, output_indices, self._outputs)

    @property
    def runs_directly(self) -> bool:
        """Whether its tensors are large, and the user has not asked for one by its index."""
        return self._direct is not None

    def run_directly(self, inputs: list[Array]) -> list[Array]:
        """Run on bindable arrays and return new ones. The tensors catch up only in `settle`."""
        assert self._direct is not None
        self._elsewhere = None  # so that the last call's arrays can be recycled
        outputs = self._direct(inputs)
        self._elsewhere = inputs, outputs
        return outputs

    def latest_inputs(self) -> dict[int, Array]:
        arrays = self._elsewhere[0] if self._elsewhere else self.inputs.values()
        return dict(zip(self.inputs, arrays, strict=True))

    def settle(self) -> None:
        """Make the tensors hold the last call's values, from now on."""
        if self._elsewhere:
            for index, array in self.latest_inputs().items():
                self.inputs[index][...] = array
            for value, array in zip(self.graph.outputs, self._elsewhere[1], strict=True):
                if not value.is_constant:
                    self._outputs[value.index][...] = array
        self._direct = self._elsewhere = None

    def forget_last_call(self) -> None:
        self._elsewhere = None

    def array(self, index: int) -> Array | None:
        """The tensor's memory, unless it exists only while the model runs."""
        value = self.graph.values.get(index)
        if index in self.inputs or value is None:
            return self.inputs.get(index)
        if value.is_variable:
            return self._runtime.variable_tensor(value)
        if value.is_constant:
            constant = value.array.view()
            constant.flags.writeable = False
            return constant
        if index not in self._outputs and value in self.graph.outputs:
            self._outputs[index] = blank(value)
        return self._outputs.get(index)

    def adopt(self, index: int, earlier: Array | None) -> None:
        """Give an output the value that it had in another allocation, if its shape allows."""
        if earlier is None or (own := self.array(index)) is None:
            return
        if own.shape == earlier.shape:
            own[...] = earlier
        elif self.may_move(index):
            self._outputs[index] = earlier

    def may_move(self, index: int) -> bool:
        """Whether a call can give the tensor another shape, and so other memory."""
        return index in self._outputs and bool(self.graph.values[index].dynamic)

    def shape(self, index: int) -> Shape | None:
        if index in self._outputs:
            return self._outputs[index].shape
        value = self.graph.values.get(index)
        return value.shape if value else None


class Views:
    """The views of tensors that the user was given, and may still hold."""

    def __init__(self) -> None:
        # Every view of a tensor, and each slice of one, refers to its root. Keyed by array id.
        self._roots: dict[int, Array] = {}
        self._outdated: list[Array] = []

    def lend(self, array: Array) -> Array:
        if (root := self._roots.get(id(array))) is None:
            root = self._roots[id(array)] = as_strided(array)
        return root.view()

    def are_held(self) -> bool:
        return _any_held(list(self._roots.values()), holders=2) or self.are_outdated()

    def outdate(self) -> None:
        """Those lent so far will not show the results of the next call."""
        self._outdated += self._roots.values()
        self._roots = {}
        self.are_outdated()

    def are_outdated(self) -> bool:
        """Whether the user holds any that is."""
        if not _any_held(self._outdated, holders=1):
            self._outdated = []
        return bool(self._outdated)


def _any_held(roots: list[Array], holders: int) -> bool:
    """Whether more than our own `holders` refer to one. Counting takes one reference more."""
    return max(map(sys.getrefcount, roots), default=0) > holders + 1


def reader(array: Array) -> Callable[[], Any]:
    """A function that copies the array out as LiteRT does, which gives a number for rank 0."""
    return array.copy if array.ndim or array.dtype.hasobject else partial(array.__getitem__, ())


def _latest(outputs: dict[int, Array], value: Value) -> Any:
    return reader(outputs[value.index] if value.index in outputs else blank(value))()


def _run(
    runner: Runner, inputs: dict[int, Array], indices: list[int], outputs: dict[int, Array]
) -> None:
    # A result may be a view of an input or of state, which the user can change before reading it.
    for index, result in zip(indices, runner(*inputs.values()), strict=True):
        if index in outputs and outputs[index].shape == result.shape:
            outputs[index][...] = result  # so that a view of it stays current
        else:
            outputs[index] = result.copy()

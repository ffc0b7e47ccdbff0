"""Run a model in its callers' arrays, where copying them in and out would cost more."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from litelower_lowering.execution.alignment import ALIGNMENT
from litelower_lowering.execution.programs import BufferedRunner
from litelower_models.graph import Array

# What can be copied in the time that it takes to bind a runner, and each of its arrays.
_BYTES_FOR_A_BINDING = 2**19
_BYTES_FOR_AN_ARRAY = 2**15
_LEAST_POOLED_BYTES = 2**14  # the allocator recycles smaller blocks by itself
# The results that are fed back, those being written, and those that a variable still names.
_GENERATIONS = 3
_UNREFERENCED = next(map(sys.getrefcount, [np.empty(0)]))


def is_worth_binding(runner: BufferedRunner) -> bool:
    """Whether binding the runner anew for one call is quicker than copying its arrays."""
    ports = [*runner.inputs, *runner.outputs]
    least = _BYTES_FOR_A_BINDING + _BYTES_FOR_AN_ARRAY * len(ports)
    return sum(port.nbytes for port in ports) >= least and not any(
        port.dtype.hasobject for port in ports
    )


def is_bindable(given: object, port: Array) -> bool:
    """Whether a runner can read `given` where it lies, in place of `port`."""
    return (
        type(given) is np.ndarray
        and given.shape == port.shape
        and given.dtype == port.dtype
        and (flags := given.flags).c_contiguous
        and flags.aligned
    )


class OutputPool:
    """Memory for results that callers own. Touching fresh pages costs more than a copy does.

    NumPy makes every view of a result refer to its block, so a block that only the pool refers to
    is free. The pool forgets the oldest of the blocks that stay in use.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, list[Array]] = {}  # by size, the most recently lent last
        self._most: dict[int, int] = {}

    @property
    def nbytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in list(self._blocks.items()))

    def lend(self, size: int, ports: Sequence[Array]) -> list[Array]:
        """An array like each of `ports`, which all have `size` bytes."""
        # Taking the list out keeps other threads from the same blocks, with no lock to fork.
        blocks = self._blocks.pop(size, [])
        references = list(map(sys.getrefcount, blocks))
        taken: list[Array] = []
        others: list[Array] = []
        for block, count in zip(blocks, references, strict=True):
            is_wanted = count == _UNREFERENCED and len(taken) < len(ports)
            (taken if is_wanted else others).append(block)
        taken += [np.empty(size + ALIGNMENT, np.uint8) for _ in ports[len(taken) :]]
        arrays = [
            np.ndarray(port.shape, port.dtype, block, -address(block) % ALIGNMENT)
            for port, block in zip(ports, taken, strict=True)
        ]
        most = self._most[size] = max(self._most.get(size, 0), _GENERATIONS * len(ports))
        self._blocks[size] = [*self._blocks.pop(size, []), *others, *taken][-most:]
        return arrays


class DirectCall:
    """Runs on inputs where they lie, and writes outputs that the caller then owns."""

    def __init__(self, runner: BufferedRunner, pool: OutputPool) -> None:
        self._runner, self._pool = runner, pool
        positions = defaultdict(list)
        for position, port in enumerate(runner.outputs):
            positions[port.nbytes].append(position)
        self._groups = [
            (size, group, [runner.outputs[position] for position in group])
            for size, group in positions.items()
        ]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """Each of `inputs` must be bindable."""
        outputs = list(self._runner.outputs)
        for size, positions, ports in self._groups:
            is_small = size < _LEAST_POOLED_BYTES
            arrays = (
                [np.empty(port.shape, port.dtype) for port in ports]
                if is_small
                else self._pool.lend(size, ports)
            )
            for position, array in zip(positions, arrays, strict=True):
                outputs[position] = array
        self._runner.bound(inputs, outputs)()
        return outputs


def address(array: Array) -> int:
    return array.ctypes.data

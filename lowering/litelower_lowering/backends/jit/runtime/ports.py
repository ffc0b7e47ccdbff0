"""Point a runner's table of calls at the caller's own arrays, so that they are not copied."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from litelower_lowering.backends.jit.passes.schedule import TABLE
from litelower_lowering.backends.jit.runtime.image import Image
from litelower_lowering.execution.alignment import aligned_zeros
from litelower_lowering.execution.programs import BufferedRunner
from litelower_models.graph import Array

Invoke = Callable[[], object]


class JitRunner(BufferedRunner):
    def __init__(
        self,
        image: Image,
        ports: tuple[list[Array], list[Array]],
        table: Array,
        invoker: Callable[[Array], Invoke],
    ) -> None:
        """`invoker` makes the function that runs a table, and that keeps it alive."""
        super().__init__(*ports, invoker(table))
        self._image, self._table, self._invoker = image, table, invoker

    def bound(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Invoke:
        given, own, count = [*inputs, *outputs], [*self.inputs, *self.outputs], len(inputs)
        starts = [array.ctypes.data for array in given]
        copied = self._copied(starts)
        places, owners, offsets = self._references
        table = aligned_zeros(self._table.nbytes).view(np.int64)
        table[:] = self._table
        for port in copied:
            starts[port] = own[port].ctypes.data
        table[places] = np.array([*starts, table.ctypes.data])[owners] + offsets
        run = self._invoker(table)
        before = [(own[port], given[port]) for port in copied if port < count]
        after = [(given[port], own[port]) for port in copied if port >= count]

        if not copied:
            run.keeps_arrays = given  # type: ignore[attr-defined]
            return run

        def invoke(keeps_alive: object = given) -> None:
            for target, source in before:
                target[...] = source
            run()
            for target, source in after:
                target[...] = source

        return invoke

    def _copied(self, starts: Sequence[int]) -> list[int]:
        """The ports that must go by way of the runner's own arrays."""
        buffers, count = self._image.lowered.exposed(), len(self.inputs)
        copied = {port for port, buffer in enumerate(buffers) if buffer.slack}
        open_ports: list[int] = []
        for port in sorted(range(len(starts)), key=starts.__getitem__):
            open_ports = [p for p in open_ports if starts[p] + buffers[p].nbytes > starts[port]]
            for other in open_ports:
                first, second = sorted((port, other))
                is_shared = (
                    starts[port] == starts[other]
                    and (buffers[first], buffers[second]) in self._image.shareable
                )
                if second >= count and not is_shared:
                    copied.add(second)
            open_ports.append(port)
        return sorted(copied)

    @cached_property
    def _references(self) -> tuple[Array, Array, Array]:
        """The words that point into a port or the table: their places, which one, and how far."""
        schedule = self._image.schedule
        numbers = {s: number for number, s in enumerate([*self._image.lowered.exposed(), TABLE])}
        owners = np.array([numbers.get(s, -1) for s in schedule.symbols])[schedule.symbol_numbers]
        (places,) = np.nonzero(owners >= 0)
        return places, owners[places], schedule.offsets[places]

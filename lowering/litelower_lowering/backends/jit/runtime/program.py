"""A compiled partition: code, packed weights and a table of calls, from which runners are made."""

from __future__ import annotations

import ctypes
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from itertools import pairwise

import numpy as np

from litelower_lowering.backends.base import NodeKey
from litelower_lowering.backends.jit.ir.views import Buffer
from litelower_lowering.backends.jit.kernels.base import JitKernel
from litelower_lowering.backends.jit.passes.schedule import Schedule
from litelower_lowering.backends.jit.passes.table import (
    FUNCTIONS,
    MAILBOXES,
    RUN,
    SERVE,
    STOP_BYTES,
)
from litelower_lowering.backends.jit.rules.lowering import NO_FAULT, Lowered
from litelower_lowering.backends.jit.runtime import native
from litelower_lowering.backends.jit.runtime.compiler import Library
from litelower_lowering.backends.jit.runtime.image import Image, link
from litelower_lowering.backends.jit.runtime.libraries import Libraries
from litelower_lowering.backends.jit.runtime.ports import JitRunner
from litelower_lowering.backends.jit.runtime.workers import Workers, usable_cores
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.execution.programs import BufferedRunner
from litelower_lowering.runtime import Runtime
from litelower_models.graph import Array

_ENTRY_POINT = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_PROCEDURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class JitProgram:
    own_bytes = 0  # its packed weights are the model's, and its code is small beside them

    def __init__(self, lowered: Lowered, target: Target, runtime: Runtime) -> None:
        libraries: Libraries = runtime.shared.setdefault("code", Libraries())
        is_open = libraries.is_resized_often(
            tuple((v.subgraph, v.index) for v, _ in lowered.outputs)
        )
        self.image = Image(lowered, target, min(runtime.threads, usable_cores()), is_open=is_open)
        self._kernels = libraries.load(self.image)
        self._support, self._workers = _shared(target)
        self._run = _ENTRY_POINT(self._support.address(RUN))
        self._run_through = _PROCEDURE(self._support.address(RUN))

    def instantiate(self) -> BufferedRunner:
        memory, table = self._load(self.image.schedule)
        return JitRunner(
            self.image, self.image.ports(memory), table, partial(self._invoker, memory)
        )

    def _invoker(self, memory: dict[Buffer, Array], table: Array) -> Callable[[], object]:
        schedule = self.image.schedule
        if schedule.pauses:
            invoke: Callable[[], object] = partial(self._run_to_end, table, lambda offset: None)
        else:
            invoke = partial(self._run_through, ctypes.c_void_p(table.ctypes.data))
        if schedule.threads_used > 1 or self.image.lowered.checks:
            invoke = self._guarded(invoke, memory)
        invoke.keeps_alive = self, memory, table  # type: ignore[attr-defined]
        return invoke

    def profile(self, inputs: Sequence[Array], runs: int) -> dict[tuple[NodeKey, ...], float]:
        """Median seconds in each kernel, or in each group of kernels that threads run as one."""
        image = self.image
        schedule = Schedule(image.items, image.names, image.target, image.threads, stops=True)
        memory, table = self._load(schedule)
        for buffer, array in zip(self.image.ports(memory)[0], inputs, strict=True):
            buffer[...] = array
        samples: defaultdict[tuple[NodeKey, ...], Array] = defaultdict(lambda: np.zeros(runs))
        for run in range(runs):
            self._workers.wake(schedule.threads_used - 1)
            marks = [(0, time.perf_counter())]
            self._run_to_end(table, lambda at, marks=marks: marks.append((at, time.perf_counter())))  # type: ignore[misc]
            for (_, start), (offset, stop) in pairwise(marks):
                if offset in schedule.stops:
                    samples[_nodes(schedule.stops[offset])][run] += stop - start
        return {nodes: float(np.median(times)) for nodes, times in samples.items()}

    def _load(self, schedule: Schedule) -> tuple[dict[Buffer, Array], Array]:
        memory = self.image.allocate(schedule)

        def address_of(symbol: Hashable) -> int:
            if isinstance(symbol, Buffer):
                return memory[symbol].ctypes.data
            if symbol == MAILBOXES:
                return self._workers.mailboxes.ctypes.data
            name = str(symbol)
            return self._support.address(name) if name in FUNCTIONS else self._kernels[name].address

        return memory, link(schedule, address_of)

    def _run_to_end(self, table: Array, at_stop: Callable[[int], object]) -> None:
        run, start = self._run, table.ctypes.data
        offset = 0
        while offset < table.nbytes:
            offset = run(start + offset) - start
            at_stop(offset)
            offset += STOP_BYTES

    def _guarded(
        self, run: Callable[[], object], memory: dict[Buffer, Array]
    ) -> Callable[[], None]:
        """`run`, with the workers woken before it and the indices' checks read after it."""
        wake, helpers = self._workers.wake, self.image.schedule.threads_used - 1
        checks = [(memory[flag].data.cast("q"), fail) for flag, fail in self.image.lowered.checks]

        def invoke() -> None:
            if helpers:
                wake(helpers)
            for flag, _ in checks:
                flag[0] = NO_FAULT
            run()
            for flag, fail in checks:
                if flag[0] != NO_FAULT:
                    fail(flag[0])

        return invoke


def _nodes(kernels: Sequence[JitKernel]) -> tuple[NodeKey, ...]:
    return tuple(sorted({node for kernel in kernels for node in kernel.nodes}))


@cache
def _shared(target: Target) -> tuple[Library, Workers]:
    support = Library(target, "support", partial(native.support_module, target))
    # Never freed: a worker may still be inside it when the interpreter exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(support))
    workers = Workers(_PROCEDURE(support.address(SERVE)))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(workers))
    return support, workers

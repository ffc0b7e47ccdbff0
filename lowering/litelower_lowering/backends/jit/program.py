"""A compiled partition: code, packed weights and a table of calls, from which runners are made."""

from __future__ import annotations

import ctypes
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import ClassVar

import numpy as np

from litelower_lowering.backends.base import BufferedRunner
from litelower_lowering.backends.jit import native
from litelower_lowering.backends.jit.arena import plan_arena
from litelower_lowering.backends.jit.choices import with_choices
from litelower_lowering.backends.jit.compiler import Library
from litelower_lowering.backends.jit.frame import Frame
from litelower_lowering.backends.jit.fusion import fuse, without_dead
from litelower_lowering.backends.jit.ir import Function, Module
from litelower_lowering.backends.jit.kernels.base import JitKernel, NodeKey
from litelower_lowering.backends.jit.kernels.packing import aligned_zeros
from litelower_lowering.backends.jit.kernels.winograd import with_winograd
from litelower_lowering.backends.jit.lowering import NO_FAULT, Lowered
from litelower_lowering.backends.jit.schedule import TABLE, Schedule, name_kernels
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.backends.jit.verifier import Verifier
from litelower_lowering.backends.jit.views import Buffer
from litelower_lowering.backends.jit.workers import Workers, usable_cores
from litelower_models.graph import Array

_ENTRY_POINT = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_PROCEDURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Image:
    """Everything about a partition that does not depend on where it is loaded."""

    verifier: ClassVar[type[Verifier] | None] = None  # tests set it

    def __init__(self, lowered: Lowered, target: Target, threads: int) -> None:
        self.lowered, self.target, self.threads = lowered, target, threads
        self.items = without_dead(lowered.items)
        verifier = self.verifier(self.items) if self.verifier else None
        for rewrite in (fuse, with_winograd, with_choices):
            self.items = rewrite(self.items, target)
            if verifier:
                verifier.check_items(self.items, rewrite.__name__)
        self.names, self.signatures = name_kernels(self.items)
        self.schedule = Schedule(self.items, self.names, target, threads)
        if verifier:
            verifier.check_schedule(self.schedule)
        self._contents: dict[Buffer, Array] = {}

    def module(self) -> Module:
        module = Module(32 * self.target.lanes)
        for name, kernel in {name: kernel for kernel, name in self.names.items()}.items():
            code = Function(module, name)
            kernel.emit(Frame(code, self.target, kernel.views()))
            code.finish()
        return module

    def allocate(self, schedule: Schedule) -> dict[Buffer, Array]:
        """Memory for one runner. Constants and state are shared."""
        offsets, size = plan_arena(schedule.lifetimes)
        arena = aligned_zeros(size)
        memory = {buffer: arena[at : at + buffer.nbytes] for buffer, at in offsets.items()}
        for buffer in {*schedule.symbols, *self.lowered.exposed()} - memory.keys():
            if isinstance(buffer, Buffer):
                memory[buffer] = (
                    self._content(buffer) if buffer.content else aligned_zeros(buffer.nbytes)
                )
        return memory

    def ports(self, memory: dict[Buffer, Array]) -> tuple[list[Array], list[Array]]:
        """The arrays of the inputs and of the outputs."""
        inputs, outputs = (
            [
                memory[buffer][: value.nbytes].view(value.dtype).reshape(value.shape)
                for value, buffer in side
            ]
            for side in (self.lowered.inputs, self.lowered.outputs)
        )
        return inputs, outputs

    def _content(self, buffer: Buffer) -> Array:
        if buffer not in self._contents:
            assert buffer.content is not None
            content = np.ascontiguousarray(buffer.content()).reshape(-1).view(np.uint8)
            self._contents[buffer] = (
                np.pad(content, (0, buffer.slack * buffer.item_bytes)) if buffer.slack else content
            )
        return self._contents[buffer]


def link(
    schedule: Schedule, address_of: Callable[[Hashable], int], table_at: int | None = None
) -> Array:
    """The table with real addresses, for `table_at` or else for the returned array's own place."""
    table = aligned_zeros(schedule.offsets.nbytes).view(np.int64)
    own = {None: 0, TABLE: table_at or table.ctypes.data}
    addresses = np.array([own[s] if s in own else address_of(s) for s in schedule.symbols])
    table[:] = addresses[schedule.symbol_numbers] + schedule.offsets
    return table


class JitProgram:
    def __init__(self, lowered: Lowered, target: Target, threads: int) -> None:
        self.image = Image(lowered, target, min(threads, usable_cores()))
        self._library = Library(target, tuple(self.image.signatures), self.image.module)
        self._support, self._workers = _shared(target)
        self._run = _ENTRY_POINT(self._support.address(native.RUN))

    def instantiate(self) -> BufferedRunner:
        schedule, lowered = self.image.schedule, self.image.lowered
        memory, table = self._load(schedule)
        if schedule.pauses:
            invoke: Callable[[], object] = partial(self._run_to_end, table, lambda offset: None)
        else:
            run = _PROCEDURE(self._support.address(native.RUN))
            invoke = partial(run, ctypes.c_void_p(table.ctypes.data))
        if schedule.threads_used > 1 or lowered.checks:
            invoke = self._guarded(invoke, memory)
        invoke.keeps_alive = self, memory, table  # type: ignore[attr-defined]
        return BufferedRunner(*self.image.ports(memory), invoke)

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
            if symbol == native.MAILBOXES:
                return self._workers.mailboxes.ctypes.data
            return (self._support if symbol in native.FUNCTIONS else self._library).address(
                str(symbol)
            )

        return memory, link(schedule, address_of)

    def _run_to_end(self, table: Array, at_stop: Callable[[int], object]) -> None:
        run, start = self._run, table.ctypes.data
        offset = 0
        while offset < table.nbytes:
            offset = run(start + offset) - start
            at_stop(offset)
            offset += native.STOP_BYTES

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
    workers = Workers(_PROCEDURE(support.address(native.SERVE)))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(workers))
    return support, workers

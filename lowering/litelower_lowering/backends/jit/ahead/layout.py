"""Lay a model out as data: its constants once, and a handle for each number of threads."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from litelower_lowering.backends.jit.ahead import records
from litelower_lowering.backends.jit.ahead.records import (
    Base,
    CheckRecord,
    EntryRecord,
    HandleRecord,
    Place,
    PortRecord,
    StateRecord,
    UseRecord,
    VariantRecord,
    Word,
    Words,
    WorkerRecord,
)
from litelower_lowering.backends.jit.ir.views import Buffer
from litelower_lowering.backends.jit.passes import table
from litelower_lowering.backends.jit.passes.arena import plan_arena
from litelower_lowering.backends.jit.passes.schedule import TABLE, Schedule
from litelower_lowering.backends.jit.rules.lowering import Emit, Lowering
from litelower_lowering.backends.jit.runtime.image import Image
from litelower_lowering.backends.jit.runtime.native import MAILBOX_BYTES
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.execution.alignment import ALIGNMENT
from litelower_lowering.execution.programs import Partition
from litelower_lowering.ir.steps import Graph
from litelower_lowering.ir.values import Value
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import ModelError
from litelower_models.graph import Array

# Each has a table of its own. `create` takes the largest that is not above what it is asked for.
THREAD_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)

_LEAST_BOUND_BYTES = 2**12  # a smaller port is copied sooner than its table is changed
_MARK = 8_765_432_123_456_789  # stands in a message for the number that a run will find


class Callee(NamedTuple):
    """A subgraph that users call, and all of its nodes that are not folded."""

    graph: Graph
    partition: Partition[Emit]


class Region:
    """Hands out room, each piece on a cache line."""

    def __init__(self, base: Base) -> None:
        self.base, self.nbytes = base, 0

    def take(self, nbytes: int) -> Place:
        start = self.nbytes
        self.nbytes += nbytes + -nbytes % ALIGNMENT
        return Place(self.base, start)


class Constants(Region):
    """Read-only data, in the order of its first use. Equal contents are there once."""

    def __init__(self) -> None:
        super().__init__(Base.CONSTANTS)
        self.pieces: dict[bytes, tuple[Place, Array]] = {}

    def add(self, array: Array) -> Place:
        content = _bytes_of(array)
        digest = hashlib.sha256(content.data).digest()
        if digest not in self.pieces:
            self.pieces[digest] = self.take(content.size), content
        return self.pieces[digest][0]

    def add_text(self, text: str) -> Place:
        return self.add(np.frombuffer(text.encode(errors="backslashreplace") + b"\0", np.uint8))


class Layout:
    def __init__(self, callees: Sequence[Callee], target: Target, runtime: Runtime) -> None:
        """`runtime` has the state that a new handle starts with."""
        self.target, self._runtime, self._callees = target, runtime, callees
        self.images = [
            Image(Lowering(target, runtime).run(p.steps, p.recipes, p.inputs, p.outputs), target, 1)
            for _, p in callees
        ]
        self.constants, self._memory = Constants(), Region(Base.MEMORY)
        self.functions: dict[str, int] = {}  # the position of each that a table names
        self._places: dict[Hashable, Place] = {}
        self._states: dict[int, StateRecord] = {}
        self._message = self._memory.take(records.MESSAGE_BYTES)
        self.variants: list[VariantRecord] = []
        for threads in THREAD_COUNTS:
            schedules = [_schedule(image, threads) for image in self.images]
            used = max(schedule.threads_used for schedule in schedules)
            if self.variants and used <= self.variants[-1].threads:
                break  # it has no work for more
            self.variants.append(self._variant(threads, schedules))

    def _variant(self, threads: int, schedules: Sequence[Schedule]) -> VariantRecord:
        # One signature runs at a time, so they share the arena.
        arenas = [plan_arena(schedule.lifetimes) for schedule in schedules]
        for number, schedule in enumerate(schedules):
            self._settle(number, schedule)
        memory, words = Region(Base.MEMORY), Words()
        memory.take(self._memory.nbytes)
        count = max(schedule.threads_used for schedule in schedules)
        mailboxes = memory.take(count * MAILBOX_BYTES)
        workers = [
            WorkerRecord(
                Place(Base.HANDLE, 0),
                _after(mailboxes, number * MAILBOX_BYTES),
                memory.take(records.SEMAPHORE_BYTES),
            )
            for number in range(1, count)
        ]
        arena, entries = memory.take(max(size for _, size in arenas)), []
        for number, (schedule, (offsets, _)) in enumerate(zip(schedules, arenas, strict=True)):
            own: dict[Hashable, Word] = {b: _after(arena, at) for b, at in offsets.items()}
            own |= {None: 0, TABLE: words.end, table.MAILBOXES: mailboxes}
            entries.append(self._entry(number, schedule, own, words))
        handle = HandleRecord(
            words.add_list(entries),
            words.add_list(self._states.values()),
            words.add_list(workers),
            self._message,
        )
        stored, memory_at = self.constants.add(words.stored(handle)), 8 * words.count
        memory_at += -memory_at % MAILBOX_BYTES
        return VariantRecord(
            threads, stored.offset, words.count, memory_at, memory_at + memory.nbytes
        )

    def _settle(self, number: int, schedule: Schedule) -> None:
        """Find a place for whatever outlasts a call."""
        image, graph = self.images[number], self._callees[number].graph
        arrays = image.allocate(schedule)
        for buffer in (*schedule.symbols, *image.lowered.exposed()):
            if not isinstance(buffer, Buffer) or buffer in self._places or buffer.kind == "scratch":
                continue
            if buffer.kind == "constant":
                self._places[buffer] = self.constants.add(arrays[buffer])
            elif buffer.kind == "state":
                self._places[buffer] = self._state(arrays[buffer])
            else:
                self._places[buffer] = self._memory.take(buffer.nbytes)
        for value, buffer in (*image.lowered.inputs, *image.lowered.outputs):
            self._places[value] = self._places[buffer]
        for value in (*graph.inputs, *graph.outputs):
            if value in self._places:
                continue
            if value.is_variable:
                self._places[value] = self._state(self._runtime.variable_tensor(value))
            elif value.is_constant and value not in graph.inputs:
                self._places[value] = self.constants.add(np.asarray(value.array, value.dtype))
            else:
                self._places[value] = self._memory.take(value.nbytes)

    def _state(self, array: Array) -> Place:
        if (address := array.ctypes.data) not in self._states:
            content = _bytes_of(array)
            fill = int(content[0]) if content.size else 0
            initial = self.constants.add(content) if (content != fill).any() else 0
            start = self._memory.take(content.size)
            self._states[address] = StateRecord(start, content.size, initial, fill)
        place = self._states[address].start
        assert isinstance(place, Place)
        return place

    def _entry(
        self, number: int, schedule: Schedule, own: dict[Hashable, Word], words: Words
    ) -> EntryRecord:
        def place(symbol: Hashable) -> Word:
            if symbol in own or isinstance(symbol, Buffer):
                return own[symbol] if symbol in own else self._places[symbol]
            name = str(symbol) if symbol in table.FUNCTIONS else kernel_name(number, str(symbol))
            return Place(Base.FUNCTION, self.functions.setdefault(name, len(self.functions)))

        bases = np.array([records.tag(place(symbol)) for symbol in schedule.symbols])
        tagged = bases[schedule.symbol_numbers] + (schedule.offsets << records.BASE_BITS)
        start, end = words.add_tagged(tagged), words.end
        checks = [
            CheckRecord(self._places[flag], self.constants.add_text(_template(fail)))
            for flag, fail in self.images[number].lowered.checks
        ]
        inputs, outputs = map(words.add_list, self._ports(number, schedule, start, words))
        helper_count = schedule.threads_used - 1
        return EntryRecord(start, end, helper_count, inputs, outputs, words.add_list(checks))

    def _ports(
        self, number: int, schedule: Schedule, start: Place, words: Words
    ) -> tuple[list[PortRecord], list[PortRecord]]:
        image, graph = self.images[number], self._callees[number].graph
        buffers = dict((*image.lowered.inputs, *image.lowered.outputs))
        numbers = {symbol: position for position, symbol in enumerate(schedule.symbols)}
        positions = {buffers.get(value): position for position, value in enumerate(graph.inputs)}
        twins: dict[Buffer | None, int] = {
            made: positions[read] for read, made in image.shareable if read in positions
        }
        mentions = Counter((*graph.inputs, *graph.outputs))

        def port(value: Value) -> PortRecord:
            buffer, home = buffers.get(value), self._places[value]
            is_bindable = (
                buffer is not None
                and mentions[value] == 1
                and value.nbytes >= _LEAST_BOUND_BYTES
                and not buffer.slack
            )
            twin = twins.get(buffer, -1)
            used = schedule.symbol_numbers == numbers.get(buffer, -1) if is_bindable else []
            uses = (UseRecord(_after(start, 8 * int(at))) for at in np.flatnonzero(used))
            return PortRecord(value.nbytes, home, home, is_bindable, twin, words.add_list(uses))

        return list(map(port, graph.inputs)), list(map(port, graph.outputs))


def kernel_name(image: int, name: str) -> str:
    return f"{name}.{image}"


def _schedule(image: Image, threads: int) -> Schedule:
    if threads == image.threads:
        return image.schedule
    return Schedule(image.items, image.names, image.target, threads)


def _template(fail: Callable[[int], object]) -> str:
    try:
        fail(_MARK)
    except ModelError as error:
        before, mark, after = str(error).replace("%", "%%").rpartition(str(_MARK))
        return before + (mark and "%lld") + after
    raise AssertionError("a check always raises")


def _after(place: Place, nbytes: int) -> Place:
    return Place(place.base, place.offset + nbytes)


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)

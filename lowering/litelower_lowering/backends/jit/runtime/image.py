"""A partition after the passes: its code, its table of calls and the memory that they need."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import ClassVar

import numpy as np

from litelower_lowering.backends.jit.codegen.ir import Function, Module
from litelower_lowering.backends.jit.ir.views import Buffer
from litelower_lowering.backends.jit.kernels.sequence import Item
from litelower_lowering.backends.jit.kernels.winograd import with_winograd
from litelower_lowering.backends.jit.passes.arena import plan_arena
from litelower_lowering.backends.jit.passes.attention import with_attention
from litelower_lowering.backends.jit.passes.choices import with_choices
from litelower_lowering.backends.jit.passes.fusion import fuse, without_dead
from litelower_lowering.backends.jit.passes.in_place import shareable_ports, with_updates_in_place
from litelower_lowering.backends.jit.passes.schedule import TABLE, Schedule, name_kernels
from litelower_lowering.backends.jit.passes.verifier import Verifier
from litelower_lowering.backends.jit.rules.lowering import Lowered
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.execution.alignment import aligned_zeros
from litelower_models.graph import Array


class Image:
    """Everything about a partition that does not depend on where it is loaded."""

    verifier: ClassVar[type[Verifier] | None] = None  # tests set it

    def __init__(
        self, lowered: Lowered, target: Target, threads: int, *, is_open: bool = False
    ) -> None:
        """With `is_open`, its kernels take their sizes at run time."""
        self.lowered, self.target, self.threads = lowered, target, threads
        self.items = with_updates_in_place(without_dead(lowered.items))
        verifier = self.verifier(self.items) if self.verifier else None
        passes: dict[str, Callable[[Sequence[Item], Target], list[Item]]] = {
            "attention": with_attention,
            "fusion": fuse,
            "Winograd": with_winograd,
            "choices": partial(with_choices, is_open=is_open),
        }
        for name, rewrite in passes.items():
            self.items = rewrite(self.items, target)
            if verifier:
                verifier.check_items(self.items, name)
        self.names, self.signatures = name_kernels(self.items)
        self.schedule = Schedule(self.items, self.names, target, threads)
        if verifier:
            verifier.check_schedule(self.schedule)
        # A table may point at the caller's memory for any port without slack. These may share it.
        self.shareable = shareable_ports(self.items)
        self._contents: dict[Buffer, Array] = {}

    def module(self, names: Iterable[str] | None = None) -> Module:
        """The code of some kernels, or of all."""
        module, kernels = Module(32 * self.target.lanes), {n: k for k, n in self.names.items()}
        for name in kernels if names is None else names:
            code = Function(module, name)
            kernels[name].write(code, self.target)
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

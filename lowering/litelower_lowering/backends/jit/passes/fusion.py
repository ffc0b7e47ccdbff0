"""Fuse kernels, so that values stay in registers and copies vanish."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

from litelower_lowering.backends.jit.ir.expressions import Expr, load
from litelower_lowering.backends.jit.ir.views import Buffer, View, rebase
from litelower_lowering.backends.jit.kernels.base import JitKernel
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise
from litelower_lowering.backends.jit.kernels.reduction import AxisKernel
from litelower_lowering.backends.jit.kernels.sequence import Item, buffers_read, kernels_in
from litelower_lowering.backends.jit.kernels.window import WindowKernel
from litelower_lowering.backends.jit.targets import Target

_LONGEST_CHAIN = 96
_FEWEST_APART = 4096  # elements, for a slow chain to be a kernel of its own
_MOST_USERS = 64  # of a buffer that is to move; each move visits them all
_LONGEST_EPILOGUE = 40  # it is repeated for every register of a tile


def fuse(items: Sequence[Item], target: Target) -> list[Item]:
    """Fuse what can be fused, and then settle how each buffer is stored."""
    flow = Flow(items)
    elementwise = [item for item in flow.position if type(item) is Elementwise]
    for kernel in reversed(elementwise):
        inline(flow, kernel)
    for step in (partial(_make_epilogue, target=target), _write_in_place):
        for kernel in elementwise:
            if kernel in flow.position:
                step(flow, kernel)
    fused = sorted(flow.position, key=flow.position.__getitem__)
    _settle(kernels_in(fused), target)
    return fused


def without_dead(items: Sequence[Item]) -> list[Item]:
    """Leave out the kernels whose results nothing reads."""
    live: list[Item] = []
    needed: set[Buffer] = set()
    for item in reversed(items):
        if isinstance(item, JitKernel):
            written = item.out.buffer
            if written.kind == "scratch" and not written.is_mutable and written not in needed:
                continue
        live.append(item)
        needed |= buffers_read(item)
    return live[::-1]


class Flow:
    """Who reads and writes each buffer, and where each item stands."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.position: dict[Item, tuple[int, ...]] = {item: (i,) for i, item in enumerate(items)}
        self.readers: defaultdict[Buffer, dict[JitKernel, None]] = defaultdict(dict)
        self.writers: defaultdict[Buffer, dict[JitKernel, None]] = defaultdict(dict)
        self.stretch: dict[JitKernel, int] = {}  # kernels in one stretch run equally often
        self._opaque: set[Buffer] = set()
        stretch = 0
        for item in items:
            if isinstance(item, JitKernel):
                self.stretch[item] = stretch
                self._opaque |= item.looked_up()
                self.enter(item)
            else:
                stretch += 1
                self._opaque |= buffers_read(item) | {k.out.buffer for k in kernels_in([item])}

    def enter(self, kernel: JitKernel) -> None:
        self.writers[kernel.out.buffer][kernel] = None
        for view in kernel.reads():
            self.readers[view.buffer][kernel] = None

    def leave(self, kernel: JitKernel) -> None:
        del self.writers[kernel.out.buffer][kernel]
        for view in kernel.reads():
            self.readers[view.buffer].pop(kernel, None)

    def absorb(self, kernel: JitKernel, heirs: Iterable[JitKernel]) -> None:
        self.leave(kernel)
        del self.position[kernel]
        for heir in heirs:
            heir.nodes = tuple(dict.fromkeys(heir.nodes + kernel.nodes))

    def users(self, buffer: Buffer) -> list[JitKernel]:
        """Every kernel that touches a buffer which could be done away with; otherwise none."""
        if buffer.kind != "scratch" or buffer.is_mutable or buffer in self._opaque:
            return []
        if len(self.writers[buffer]) + len(self.readers[buffer]) > _MOST_USERS:
            return []
        users = [*self.writers[buffer], *self.readers[buffer]]
        return users if len({self.stretch[user] for user in users}) == 1 else []

    def link(self, buffer: Buffer) -> tuple[JitKernel, JitKernel] | None:
        """The one writer and the one reader of such a buffer, if the writer may run later."""
        users = self.users(buffer)
        if len(users) != 2 or len(self.writers[buffer]) != 1 or not users[0].out.is_whole:
            return None
        return None if _reads_mutable(users[0]) else (users[0], users[1])


def _reads_mutable(kernel: JitKernel) -> bool:
    return any(view.buffer.is_mutable for view in kernel.reads())


def _rebased(views: Iterable[View], frame: View, old: View) -> dict[View, View] | None:
    """`views` share their indices with `old`. Give them those of `frame`, a view of its buffer."""
    moved = {}
    for view in views:
        if (new := rebase(frame, old, view)) is None:
            return None
        moved[view] = new
    return moved


def inline(flow: Flow, producer: Elementwise) -> None:
    """Evaluate a chain inside the one kernel that reads it."""
    buffer = producer.out.buffer
    if (link := flow.link(buffer)) is None or not producer.expr.views():
        return
    reader = link[1]
    uses = {view for view in reader.reads() if view.buffer is buffer}
    length = sum(len(expr.nodes()) for expr in reader.expressions())
    if (
        any(view.buffer is buffer for view in reader.inputs())
        or sum(view.size for view in uses) > buffer.size  # it would be computed more than once
        or length + len(uses) * len(producer.expr.nodes()) > _LONGEST_CHAIN
    ):
        return
    inlined: dict[View, Expr] = {}
    for use in uses:
        if (moved := _rebased(producer.expr.views(), use, producer.out)) is None:
            return
        if not reader.may_read(list(moved.values())):
            return
        inlined[use] = producer.expr.with_views(moved.__getitem__)

    def substitute(node: Expr) -> Expr:
        return inlined.get(node.detail, node) if node.op == "load" else node

    flow.leave(reader)
    reader.expr = reader.expr.rewrite(substitute)
    if isinstance(reader, AxisKernel):
        reader.operand = reader.operand.rewrite(substitute)
    flow.enter(reader)
    flow.absorb(producer, [reader])


def _make_epilogue(flow: Flow, chain: Elementwise, target: Target) -> None:
    """Evaluate a chain inside the latest kernel that feeds it alone."""
    views = list(dict.fromkeys(chain.expr.views()))
    candidates = [
        (link[0], use)
        for use in views
        if (link := flow.link(use.buffer))
        and not isinstance(link[0], Elementwise)
        and use.is_whole
        and sum(view.buffer is use.buffer for view in views) == 1
    ]
    # Beside a tile's sums it would lack registers. In strips, it costs no more as a kernel.
    is_slow = bool(chain.expr.slow_operations() - ({"tabled"} if target.has_wide_bytes else set()))
    if not candidates or (is_slow and chain.out.size >= _FEWEST_APART):
        return
    producer, use = max(candidates, key=lambda candidate: flow.position[candidate[0]])
    others = [view for view in views if view != use]
    moved = _rebased([chain.out, *others], producer.out, use)
    if moved is None or len(chain.expr.nodes()) + len(producer.expr.nodes()) > _LONGEST_EPILOGUE:
        return
    for axis, stride in enumerate(producer.out.strides):
        if stride == 1 and any(view.strides[axis] not in (0, 1) for view in moved.values()):
            return

    def substitute(node: Expr) -> Expr:
        if node.op != "load":
            return node
        return producer.expr if node.detail == use else load(moved[node.detail], *node.args)

    # It moves no later than it must, so that it stays beside the kernel that feeds it.
    feeders = [writer for view in others for writer in flow.writers[view.buffer]]
    if chain.out.buffer.is_mutable or _reads_mutable(chain):
        feeders = [chain]
    if (latest := max(map(flow.position.__getitem__, feeders), default=())) > flow.position[
        producer
    ]:
        flow.position[producer] = (*latest, flow.position[chain][0])
    flow.leave(producer)
    flow.absorb(chain, [producer])
    producer.out, producer.expr = moved[chain.out], chain.expr.rewrite(substitute)
    flow.enter(producer)


def _write_in_place(flow: Flow, copy: Elementwise) -> None:
    """Keep a buffer where it would be copied to, as a part of a concatenation or a padded image."""
    if not copy.is_copy:
        return
    source: View = copy.expr.detail
    old, new = source.buffer, copy.out.buffer
    users = [user for user in flow.users(old) if user is not copy]
    clashes = old.is_settled and new.is_settled and old.storage != new.storage
    if not users or not source.is_whole or new.is_mutable or clashes or old.limits != new.limits:
        return
    moved = {}
    for view in (view for user in users for view in user.views() if view.buffer is old):
        there = rebase(view, source, copy.out)
        if there is None or any(
            a == 1 != b for a, b in zip(view.strides, there.strides, strict=True)
        ):
            return
        moved[view] = there
    if old.is_settled:
        new.storage, new.is_settled = old.storage, True
    flow.absorb(copy, flow.writers[old])
    for user in users:
        flow.leave(user)
        user.change_views(lambda view: moved.get(view, view))
        flow.enter(user)


def _settle(kernels: Sequence[JitKernel], target: Target) -> None:
    windowed = {kernel.source.buffer for kernel in kernels if isinstance(kernel, WindowKernel)}
    for buffer in {kernel.out.buffer for kernel in kernels}:
        if not buffer.is_settled:
            # A window reads each element several times, so it is converted once, by its writer.
            buffer.storage = "float32" if buffer in windowed else target.byte_activations
            buffer.is_settled = True

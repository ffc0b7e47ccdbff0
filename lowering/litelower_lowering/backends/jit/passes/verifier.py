"""What every pass must keep true of a partition's kernels. Tests check it after each one.

- Expressions have only known operations, and views stay inside their buffers.
- A scratch element is written before it is read, and only once unless its buffer is mutable.
- The reads and writes of a mutable buffer stay in the order that the rules gave them.
- Rows overlap and run side by side, so no kernel or chain of strips reads what it overwrites.

It follows single elements, which takes about as long as running the model in NumPy.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from litelower_lowering.backends.jit.ir.expressions import ARITY
from litelower_lowering.backends.jit.ir.views import Buffer, View
from litelower_lowering.backends.jit.kernels.base import JitKernel, box_reach
from litelower_lowering.backends.jit.kernels.sequence import Item, Jump, Label, Repeat, kernels_in
from litelower_lowering.backends.jit.passes.schedule import Schedule
from litelower_models.graph import Array

# How many jumps and labels come before, whether it is a write, and a digest of the elements.
_Use = tuple[int, bool, int]


class VerifierError(AssertionError):
    """A rule or a pass has made kernels that do not compute the model."""


class Verifier:
    def __init__(self, items: Sequence[Item]) -> None:
        self._stage = "the rules"
        self._uses = self._follow(items)

    def check_items(self, items: Sequence[Item], stage: str) -> None:
        self._stage = stage
        for buffer, uses in self._follow(items).items():
            if uses != self._uses[buffer]:
                raise VerifierError(f"after {stage}, the uses of {buffer} are in another order")

    def check_schedule(self, schedule: Schedule) -> None:
        self._stage = "scheduling"
        for *inner, last in schedule.chains:
            for kernel in (*inner, last):
                self._require(kernel, not _meets(kernel, last.out), "reads what its chain writes")

    def _require(self, kernel: JitKernel, condition: object, complaint: str) -> None:
        if not condition:
            what = f"the {type(kernel).__name__} of the nodes {kernel.nodes}"
            raise VerifierError(f"after {self._stage}, {what} {complaint}")

    def _follow(self, items: Sequence[Item]) -> dict[Buffer, list[_Use]]:
        """Check each kernel in turn, and give the uses of each mutable buffer."""
        written: dict[Buffer, Array] = {}
        uses: defaultdict[Buffer, list[tuple[int, bool, View]]] = defaultdict(list)
        stretch = 0
        for item in items:
            stretch += isinstance(item, Jump | Label)
            for kernel in kernels_in([item]):
                self._check_form(kernel)
            for kernel, reads, out in _turns(item):
                for view in (*reads, out):
                    low, high = box_reach(view, [])
                    is_inside = low >= 0 and high <= view.buffer.size
                    self._require(kernel, is_inside, "reaches outside a buffer")
                    if view.buffer.is_mutable:
                        uses[view.buffer].append((stretch, view is out, view))
                for view in reads:
                    if view.buffer.kind == "scratch":
                        is_there = view.buffer in written and _elements(written, view).all()
                        self._require(kernel, is_there, "reads what nothing has written yet")
                self._require(kernel, out.buffer.kind != "constant", "writes to a constant")
                # The turns of a Repeat share its temporaries.
                is_free = out.buffer.is_mutable or (
                    isinstance(item, Repeat) and out.buffer not in item.advance
                )
                marks = _elements(written, out)
                self._require(kernel, is_free or not marks.any(), "writes an element again")
                marks[...] = True
        return defaultdict(list, {buffer: _summary(each) for buffer, each in uses.items()})

    def _check_form(self, kernel: JitKernel) -> None:
        for node in (node for expr in kernel.expressions() for node in expr.nodes()):
            counts = (0, 1) if node.op == "load" else (ARITY.get(node.op),)
            complaint = f"has the unknown operation {node.op!r} of {len(node.args)} arguments"
            self._require(kernel, len(node.args) in counts, complaint)
        is_safe = kernel.out.size == 1 or not _meets(kernel, kernel.out)
        self._require(kernel, is_safe, "reads what it writes")


def _turns(item: Item) -> Iterator[tuple[JitKernel, list[View], View]]:
    """Each run of a kernel, with the views that it reads and writes."""
    count, advance = (item.count, item.advance) if isinstance(item, Repeat) else (1, {})
    views = {kernel: (*kernel.reads(), kernel.out) for kernel in kernels_in([item])}
    for turn in range(count):
        for kernel, own in views.items():
            *reads, out = (
                v._replace(offset=v.offset + turn * advance.get(v.buffer, 0)) for v in own
            )
            yield kernel, reads, out


def _elements(marks: dict[Buffer, Array], view: View) -> Array:
    """The marks of a view's elements, where each buffer has one for each of its own."""
    if view.buffer not in marks:
        marks[view.buffer] = np.zeros(view.buffer.size, bool)
    shape = [size if stride else 1 for size, stride in zip(view.shape, view.strides, strict=True)]
    return np.ndarray(shape, bool, marks[view.buffer], view.offset, view.strides)


def _marked(views: Sequence[View]) -> dict[Buffer, Array]:
    marks: dict[Buffer, Array] = {}
    for view in views:
        _elements(marks, view)[...] = True
    return marks


def _meets(kernel: JitKernel, out: View) -> bool:
    reads = [view for view in kernel.reads() if view.buffer is out.buffer]
    return bool(
        reads and (out.buffer in kernel.looked_up() or _elements(_marked(reads), out).any())
    )


def _summary(uses: Sequence[tuple[int, bool, View]]) -> list[_Use]:
    """Reads that follow one another may change places, so they count as one."""
    summary = []
    for (stretch, is_write), group in groupby(uses, lambda use: use[:2]):
        views = [view for *_, view in group]
        for together in [[view] for view in views] if is_write else [views]:
            (marks,) = _marked(together).values()
            summary.append((stretch, is_write, zlib.crc32(marks.data)))
    return summary

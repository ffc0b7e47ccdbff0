"""Variables and arrays that change while a kernel runs, for code with many branches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from litelower_lowering.backends.jit.codegen.ir import BYTES, Function, Index, Vec


@dataclass(frozen=True)
class Cells:
    start: Vec
    element: str

    def __getitem__(self, position: Vec | int) -> Vec:
        return self.vector(position, 1)

    def __setitem__(self, position: Vec | int, value: Vec) -> None:
        self.start.code.store(self.after(position).start, value)

    def vector(self, position: Vec | int, lanes: int) -> Vec:
        return self.start.code.load(self.after(position).start, self.element, lanes, changes=True)

    def to_update(self, position: Vec | int, lanes: int) -> Vec:
        """Like `vector`, but LLVM will not write it back with a masked store, which is slow."""
        kind = self.start.code.constant(0, self.element, lanes).type
        text = f"load volatile {kind}, {self.after(position).start}, align 1"
        return self.start.code.effect(text, self.element, lanes)

    def after(self, count: Vec | int, element: str | None = None) -> Cells:
        """The cells that follow the first `count`."""
        offset = Index(None, count) if isinstance(count, int) else Index(count.resize("i64"))
        start = self.start.code.address(self.start, offset, self.element)
        return Cells(start, element or self.element)

    def clear(self, count: int, lanes: int) -> None:
        code, lanes = self.start.code, min(lanes, count)
        with code.loop(0, count, lanes) as loop:
            at = loop.index.at_most(count - lanes).value(code)
            self[at] = code.constant(0, self.element, lanes)


class Local:
    """One scalar on the stack."""

    def __init__(self, first: Vec) -> None:
        self._cell = Cells(first.code.reserve(BYTES[first.element]), first.element)
        self.set(first)

    def get(self) -> Vec:
        return self._cell[0]

    def set(self, value: Vec) -> None:
        self._cell[0] = value


@contextmanager
def as_long_as(code: Function, condition: Callable[[], Vec]) -> Iterator[None]:
    with code.when(condition()), code.repeat() as state:
        yield
        state.append(condition())


def both(first: Vec, second: Vec) -> Vec:
    return first.binary("and", second)

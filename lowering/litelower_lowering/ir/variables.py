"""Resource variables: what each one holds, as far as analysis can tell."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import ClassVar

from litelower_lowering.ir.definition import Op
from litelower_lowering.ir.values import Value
from litelower_models.graph import Shape

TABLES: Hashable = ("tables",)  # the state key of every hash table


@dataclass(eq=False)
class Variable:
    """With a `shape` it is one array, `Runtime.variable`, that is only updated in place."""

    key: Hashable
    type: str
    shape: Shape | None  # None where assignments differ in shape or type
    resized: bool = False
    # An initialiser assigns it before the first call, so that no read needs a check.
    is_initialised: bool = False
    signatures: frozenset[str] = frozenset()  # those that assign it


@dataclass(frozen=True)
class Access(Op):
    """What analysis needs to know of a node that reads or writes a variable."""

    variable: Variable | None  # None where the handle is chosen at run time
    is_write: ClassVar[bool] = False


def resource_key(handle: int | None) -> Hashable:
    return ("variable", handle)


class Variables:
    """A read may be analysed before any assignment is, so shapes are guesses until they settle."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, Variable] = {}
        self._handles: dict[tuple[str, str], int] = {}
        self._corrected: set[Hashable] = set()

    def handle(self, container: str, name: str) -> int:
        return self._handles.setdefault((container, name), len(self._handles))

    def name_of(self, key: Hashable) -> str:
        names = (name for (_, name), number in self._handles.items() if resource_key(number) == key)
        return next(names, "")

    def find(self, key: Hashable, content: Value, *, is_sized: bool) -> Variable:
        """The variable behind `key`. If it is new, it is taken to be like `content`."""
        guess = Variable(key, content.type, content.shape if is_sized else None, content.resized)
        return self.by_key.setdefault(key, guess)

    def correct(self, assignments: Iterable[tuple[Hashable, Value]]) -> bool:
        """Fit the guesses to what is really assigned. Returns whether any was wrong."""
        assigned: dict[Hashable, list[Value]] = {}
        for key, value in assignments:
            assigned.setdefault(key, []).append(value)
        was_wrong = False
        for key, values in assigned.items():
            variable, first = self.by_key[key], values[0]
            is_fixed = all(
                not value.dynamic and (value.type, value.shape) == (first.type, first.shape)
                for value in values
            )
            if is_fixed and (first.type, first.shape) == (variable.type, variable.shape):
                continue
            if is_fixed and key not in self._corrected:
                self.by_key[key] = Variable(key, first.type, first.shape, first.resized)
                was_wrong = True
            elif variable.shape is not None:
                variable.shape, was_wrong = None, True
            self._corrected.add(key)
        return was_wrong

    def give_up(self) -> None:
        """Leave every variable's shape to run time."""
        for variable in self.by_key.values():
            variable.shape = None

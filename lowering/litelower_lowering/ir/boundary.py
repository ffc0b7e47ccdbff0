"""The values that enter and leave a group of nodes."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Protocol

from litelower_lowering.ir.values import Value


class _Node(Protocol):
    @property
    def operands(self) -> Sequence[Value]: ...
    @property
    def outputs(self) -> Sequence[Value]: ...


def inputs_of(nodes: Sequence[_Node], fed_variables: Container[Value] = ()) -> tuple[Value, ...]:
    """What they read and do not write, in order of first use, less constants and variables."""
    written = {value for node in nodes for value in node.outputs}
    return tuple(
        value
        for value in dict.fromkeys(value for node in nodes for value in node.operands)
        if value not in written
        and not value.is_constant
        and (not value.is_variable or value in fed_variables)
    )


def outputs_of(nodes: Sequence[_Node], needed: Container[Value] | None = None) -> tuple[Value, ...]:
    """What they write that is `needed` outside them, or else that none of them reads."""
    written = [value for node in nodes for value in node.outputs]
    if needed is None:
        needed = set(written).difference(*(node.operands for node in nodes))
    return tuple(value for value in written if value in needed)

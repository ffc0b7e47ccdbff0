"""What litelower knows: its operators and diagnostic codes, taken from their definitions."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module

from litelower.planning.registry import backend_names, make_backends
from litelower_lowering.ir.definition import Operand, operators
from litelower_models.diagnostics import CODES, Code

# With the back ends and the operators, these import every module that declares a code.
_ROOTS = ("litelower.custom", "litelower.plugin", "litelower.tools.convert")


@dataclass(frozen=True)
class OperatorEntry:
    op: str
    custom: bool
    backends: tuple[str, ...]  # those that take at least some of its nodes
    inputs: tuple[str, ...]
    options: str | None


def operator_entries() -> list[OperatorEntry]:
    """Every defined operator by name, the builtins first."""
    taken = {name: each.operators() for name, each in make_backends(backend_names()).items()}
    return [
        OperatorEntry(
            op=definition.name,
            custom=definition.is_custom,
            backends=tuple(name for name in taken if definition.name in taken[name]),
            inputs=tuple(map(_operand, definition.operands)),
            options=definition.options,
        )
        for definition in sorted(operators().values(), key=lambda op: (op.is_custom, op.name))
    ]


def _operand(operand: Operand) -> str:
    text = operand.name + "*" * operand.static + "..." * operand.repeated
    return f"[{text}]" if operand.optional else text


def diagnostic_codes() -> dict[str, Code]:
    """Every code by name. Each registers itself when the module of its check is imported."""
    operator_entries()
    for module in _ROOTS:
        import_module(module)
    return dict(sorted(CODES.items()))

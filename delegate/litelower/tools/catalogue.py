"""What litelower knows: its operators and diagnostic codes, taken from their definitions."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from litelower.planning.placement import BACKEND_NAMES, make_backend
from litelower_lowering.ir.definition import Operand, operators
from litelower_models.diagnostics import CODES, Code

_PACKAGES = ("litelower_models", "litelower_lowering", "litelower")
_DECLARATION = re.compile(rb"\bCode\(")


class _Listing(Protocol):
    """What each back end that a user can choose has, unlike the host."""

    def operators(self) -> Collection[str]: ...


@dataclass(frozen=True)
class OperatorEntry:
    op: str
    custom: bool
    backends: tuple[str, ...]  # those that take at least some of its nodes
    inputs: tuple[str, ...]
    options: str | None


def operator_entries() -> list[OperatorEntry]:
    """Every defined operator by name, the builtins first."""
    taken = {name: cast(_Listing, make_backend(name)).operators() for name in BACKEND_NAMES}
    return [
        OperatorEntry(
            op=definition.name,
            custom=definition.is_custom,
            backends=tuple(name for name in BACKEND_NAMES if definition.name in taken[name]),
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
    for package in _PACKAGES:
        root = Path(import_module(package).__path__[0])
        for path in root.rglob("*.py"):
            # Only those that declare one: others need TensorFlow, or take long to import.
            if _DECLARATION.search(path.read_bytes()):
                parts = path.relative_to(root).with_suffix("").parts
                import_module(".".join((package, *parts)).removesuffix(".__init__"))
    return dict(sorted(CODES.items()))

"""What litelower knows: its operators and diagnostic codes, taken from their definitions."""

from __future__ import annotations

import pkgutil
from collections.abc import Collection
from dataclasses import dataclass
from importlib import import_module
from typing import Protocol, cast

from litelower.placement import BACKEND_NAMES, make_backend
from litelower_lowering.definition import Operand, operators
from litelower_models.diagnostics import CODES, Code

_PACKAGES = ("litelower_models", "litelower_lowering", "litelower")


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
    """Every code by name. Each registers itself beside its check, so all modules are imported."""
    for package in _PACKAGES:
        for module in pkgutil.walk_packages(import_module(package).__path__, f"{package}."):
            if not module.name.startswith(("litelower.cli", "litelower.render", "litelower.media")):
                import_module(module.name)
    return dict(sorted(CODES.items()))

"""Find a target by the name that the user gives."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from litelower_lowering.targets.base import Target

# By family, a module whose `find(name)` gives the target, or None for a name that it lacks, and
# whose `EXAMPLE` is a name that it has.
FAMILIES = {
    "xnnpack": "litelower_lowering.targets.xnnpack.target",
    "gpu": "litelower_lowering.targets.gpu.target",
    "micro": "litelower_lowering.targets.micro.target",
    "tflite": "litelower_lowering.targets.tflite.target",
}
NAMES = "xnnpack, gpu, micro or tflite-2.N"


def find_target(name: str) -> Target[Any]:
    """Raises ValueError for a name that no target has."""
    name = name.strip().lower()
    module = FAMILIES.get(name.partition("-")[0])
    target: Target[Any] | None = import_module(module).find(name) if module else None
    if target is None:
        raise ValueError(f"there is no target {name!r}: choose {NAMES}")
    return target


def documented_targets() -> list[Target[Any]]:
    """One of each family."""
    return [find_target(import_module(module).EXAMPLE) for module in FAMILIES.values()]

"""Decide where each node runs, and keep every refusal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal

from litelower.planning import policy
from litelower.runtime.trial import default_order
from litelower_lowering.backends.base import Backend, Refusal
from litelower_lowering.backends.host import ForeignBackend, HostBackend, is_trusted
from litelower_lowering.backends.numpy import NumpyBackend
from litelower_lowering.ir.steps import Step

Status = Literal["delegated", "folded", "unsupported", "dynamic", "invalid"]

_BACKEND_CLASSES = {"jit": "JitBackend", "xnnpack": "XnnpackBackend", "numpy": "NumpyBackend"}
BACKEND_NAMES = tuple(_BACKEND_CLASSES)


@dataclass(eq=False)
class Placement:
    step: Step
    status: Status
    engine: Backend | None = None  # what runs it, for a delegated node or any other
    recipe: Any = None
    refusals: dict[str, Refusal] = field(default_factory=dict)  # by back end

    @property
    def backend(self) -> str | None:
        """The back end that took the node. Falling back does not count."""
        return self.engine.name if self.engine and self.status == "delegated" else None


def make_backend(name: str) -> Backend:
    if name not in _BACKEND_CLASSES:
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(BACKEND_NAMES)}")
    module = import_module(f"litelower_lowering.backends.{name}")
    backend: Backend = getattr(module, _BACKEND_CLASSES[name])()
    return backend


class Placer:
    def __init__(self, backends: Sequence[str] | None, *, prefers_speed: bool = False) -> None:
        self.prefers_speed = prefers_speed
        if isinstance(backends, str):
            backends = [backends]
        names = default_order() if backends is None else dict.fromkeys(backends)
        self.backends = {name: make_backend(name) for name in names}
        self._definitions = self.backends.get("numpy") or NumpyBackend()
        self.host, self.foreign = HostBackend(), ForeignBackend()
        self._late_refusals: dict[Step, dict[str, Refusal]] = {}

    def place(self, step: Step, passed_over: Mapping[str, Refusal] | None = None) -> Placement:
        """`passed_over` has back ends that are not to be asked, each with the reason."""
        if step.verdict in ("invalid", "folded"):
            return Placement(step, "invalid" if step.verdict == "invalid" else "folded")
        if step.verdict == "dynamic":
            return Placement(step, "dynamic", self._definitions, self._definitions.lower(step))
        refusals: dict[str, Refusal] = {}
        passed_over = {**self._late_refusals.get(step, {}), **(passed_over or {})}
        for name, backend in self.backends.items() if step.verdict == "ready" else ():
            recipe = passed_over.get(name) or backend.lower(step)
            if self.prefers_speed and not isinstance(recipe, Refusal):
                recipe = self._faster_elsewhere(name, step) or recipe
            if not isinstance(recipe, Refusal):
                return Placement(step, "delegated", backend, recipe, refusals)
            refusals[name] = recipe
        return self._fall_back(step, refusals | passed_over)

    def note_late_refusal(self, placement: Placement, refusal: Refusal) -> None:
        """From now on, the node is kept from what ran it."""
        refuser = placement.backend or self.host.name
        self._late_refusals.setdefault(placement.step, {})[refuser] = refusal

    def _faster_elsewhere(self, name: str, step: Step) -> Refusal | None:
        refusal = policy.slower(name, step)
        is_empty_promise = refusal and name == "jit" and not self._is_xnnpacks(step)
        return None if is_empty_promise else refusal

    def _is_xnnpacks(self, step: Step) -> bool:
        return not isinstance(self.backends["xnnpack"].lower(step), Refusal)

    def _fall_back(self, step: Step, refusals: dict[str, Refusal]) -> Placement:
        if step.verdict == "foreign":
            return Placement(step, "unsupported", self.foreign)
        if self.host.name in refusals or not is_trusted(step):
            definitions = self._definitions
            return Placement(step, "unsupported", definitions, definitions.lower(step), refusals)
        # A node that XNNPACK leaves alone can share its interpreter, and so split no partition.
        is_ordinary = "xnnpack" in refusals and not refusals["xnnpack"].is_hazard
        engine = self.backends["xnnpack"] if is_ordinary else self.host
        return Placement(step, "unsupported", engine, self.host.lower(step), refusals)

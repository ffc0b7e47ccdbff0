"""Decide where each node runs, and keep every refusal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

from litelower.planning import policy, stretches
from litelower.planning.registry import Backends, make_backends
from litelower_lowering.backends.base import BACKEND_LIMIT, Backend, Refusal
from litelower_lowering.backends.host import ForeignBackend, HostBackend, is_trusted
from litelower_lowering.backends.numpy import NumpyBackend
from litelower_lowering.ir.steps import Step

Status = Literal["delegated", "folded", "unsupported", "dynamic", "invalid"]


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


class Placer:
    def __init__(self, backends: Backends | None, *, prefers_speed: bool = False) -> None:
        self.prefers_speed = prefers_speed
        self.backends = make_backends(backends)
        self._unfit = {
            name: standing
            for name, backend in self.backends.items()
            if backends is None and isinstance(standing := backend.standing(), Refusal)
        }
        self._definitions = next(
            (each for each in self.backends.values() if type(each) is NumpyBackend), NumpyBackend()
        )
        self.host, self.foreign = HostBackend(), ForeignBackend()
        compilers = [
            backend
            for name, backend in self.backends.items()
            if backend is not self._definitions and name not in self._unfit
        ]
        self._stretch_engines = stretches.engines_for(compilers)
        self._late_refusals: dict[Step, dict[str, Refusal]] = {}

    def place_all(
        self, steps: Sequence[Step], passed_over: Mapping[str, Refusal]
    ) -> list[Placement]:
        """The nodes of one subgraph."""
        engines = stretches.assign(steps, self._stretch_engines) if self._stretch_engines else {}
        placements = [
            Placement(step, "dynamic", engines[step])
            if step in engines
            else self.place(step, passed_over)
            for step in steps
        ]
        for backend, following in pairwise(self.backends.values()) if self.prefers_speed else ():
            is_numpy = following is self._definitions  # which outruns nobody
            if not is_numpy and (refusal := policy.outrun(backend, steps)):
                for position, placement in enumerate(placements):
                    if placement.engine is backend:
                        other = self.place(placement.step, {**passed_over, backend.name: refusal})
                        placements[position] = (
                            other if other.backend == following.name else placement
                        )
        return placements

    def place(self, step: Step, passed_over: Mapping[str, Refusal] | None = None) -> Placement:
        """`passed_over` has back ends that are not to be asked, each with the reason."""
        if step.verdict in ("invalid", "folded"):
            return Placement(step, "invalid" if step.verdict == "invalid" else "folded")
        if step.verdict == "dynamic":
            return Placement(step, "dynamic", self._definitions, self._definitions.lower(step))
        refusals: dict[str, Refusal] = {}
        passed_over = {**self._late_refusals.get(step, {}), **(passed_over or {})}
        for name, backend in self.backends.items() if step.verdict == "ready" else ():
            recipe = passed_over.get(name) or self._unfit.get(name) or backend.lower(step)
            if recipe is None:
                recipe = Refusal(BACKEND_LIMIT, f"it does not take this {step.name}")
            if self.prefers_speed and not isinstance(recipe, Refusal):
                recipe = policy.slower(backend, step) or recipe
            if not isinstance(recipe, Refusal):
                return Placement(step, "delegated", backend, recipe, refusals)
            refusals[name] = recipe
        return self._fall_back(step, refusals | passed_over)

    def note_late_refusal(self, placement: Placement, refusal: Refusal) -> None:
        """From now on, the node is kept from what ran it."""
        refuser = placement.backend or self.host.name
        self._late_refusals.setdefault(placement.step, {})[refuser] = refusal

    def _fall_back(self, step: Step, refusals: dict[str, Refusal]) -> Placement:
        if step.verdict == "foreign":
            return Placement(step, "unsupported", self.foreign)
        if self.host.name in refusals or not is_trusted(step):
            definitions = self._definitions
            return Placement(step, "unsupported", definitions, definitions.lower(step), refusals)
        for name, backend in self.backends.items():
            if name in refusals and (recipe := backend.host(step, refusals[name])) is not None:
                return Placement(step, "unsupported", backend, recipe, refusals)
        return Placement(step, "unsupported", self.host, self.host.lower(step), refusals)

"""Find the fewest nodes on which two engines disagree by more than rounding explains."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from litelower.planning.registry import name_of
from litelower.tools.compare.cuts import Cut, Cutter, run_in_floats
from litelower.tools.compare.engines import EXACT, EngineChoice, EngineError, run_engine
from litelower.tools.float_twin import is_dynamic_range
from litelower.tools.media.samples import Calls
from litelower.tools.tolerances import (
    FLOAT_TOLERANCE,
    QUANTIZED_TOLERANCE,
    Difference,
    allowance,
    differences,
    is_quantized,
)
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value

_MOST_NODES_TO_THIN = 24
FLOAT_ARITHMETIC = "float arithmetic"  # the referee that is no engine


@dataclass(frozen=True)
class EnginePair:
    """The two sides of a comparison, and the rules by which they agree."""

    engines: tuple[EngineChoice, EngineChoice]
    threads: int
    tolerance: float | None  # the user's own bound on relative RMS

    @property
    def names(self) -> tuple[str, str]:
        return name_of(self.engines[0]), name_of(self.engines[1])

    def is_close(self, found: Difference, value: Value, least: float = 0) -> bool:
        if self.tolerance is not None:
            return not found.beyond(self.tolerance)
        # Each engine that is not exact may be one step from the exact result.
        most_steps = max(1, sum(name not in EXACT for name in self.names))
        if found.steps is not None and found.steps <= most_steps:
            return True
        if value.dtype.kind in "fc" or value.quant:
            return not found.beyond(max(least, 0 if value.quant else FLOAT_TOLERANCE))
        # Indices and masks flip at near ties, and by any amount.
        return found.unequal <= max(least, FLOAT_TOLERANCE)

    def run(self, engine: EngineChoice, cut: Cut, *, unfused: bool = False) -> Calls | None:
        with suppress(EngineError):
            return run_engine(engine, cut.model, cut.calls, self.threads, unfused=unfused)
        return None

    def agree(self, cut: Cut, first: Calls | None, second: Calls | None) -> bool:
        """An engine that fails disagrees with one that runs."""
        if first is None or second is None:
            return first is second
        found = list(zip(differences(first, second, cut.outputs), cut.outputs, strict=True))
        if all(self.is_close(*entry) for entry in found):
            return True
        allowances = self.allowances(cut)
        return all(self.is_close(*e, limit) for e, limit in zip(found, allowances, strict=True))

    def diverges(self, cut: Cut) -> bool:
        if not cut.outputs:
            return False
        return not self.agree(cut, *(self.run(engine, cut) for engine in self.engines))

    def allowances(self, cut: Cut) -> list[float]:
        """For each output, the relative RMS that rounding explains.

        Quantized nodes amplify each other's last step, so several are held to twice the spread
        among LiteRT's own paths. Those run unfused, or a faulty fusion would excuse itself.
        One that quantizes its activations on the fly is held to twice what that costs LiteRT.
        """
        if not is_quantized(cut.steps):
            return [0.0] * len(cut.outputs)
        first = cut.steps[0]
        if len(cut.steps) > 1 or first.bodies:
            paths = ("litert-reference", "litert-builtin", "litert")
            runs = [self.run(path, cut, unfused=True) for path in paths]
            if any(map(is_dynamic_range, cut.steps)):  # an engine need not round at all
                runs.append(run_in_floats(cut))
        elif is_dynamic_range(first):
            runs = [run_in_floats(cut), self.run("litert-reference", cut)]
        elif first.state:
            runs = []
        else:
            return [0.0] * len(cut.outputs)
        results = list(filter(None, runs))
        spreads = [differences(results[0], other, cut.outputs) for other in results[1:]]
        return [
            allowance((s[i] for s in spreads), QUANTIZED_TOLERANCE, math.inf)
            for i in range(len(cut.outputs))
        ]

    def blame(self, cut: Cut) -> tuple[str, str] | None:
        """The engine that an exact third one contradicts, and that third one."""
        results = {name_of(engine): self.run(engine, cut) for engine in self.engines}
        # Every path of LiteRT may share one misreading of a node with integers.
        if len(cut.steps) == 1 and (real := run_in_floats(cut)):
            wrong = [e for e, found in results.items() if not _is_near(cut, found, real)]
            if len(wrong) == 1:
                return wrong[0], FLOAT_ARITHMETIC
        for referee in (engine for engine in (*EXACT, "litert-builtin") if engine not in results):
            if (expected := self.run(referee, cut)) is not None:
                wrong = [e for e, found in results.items() if not self.agree(cut, found, expected)]
                return (wrong[0], referee) if len(wrong) == 1 else None
        return None


def _is_near(cut: Cut, found: Calls | None, expected: Calls) -> bool:
    return found is not None and all(
        gap.relative_rms <= QUANTIZED_TOLERANCE
        or (gap.largest if value.dtype.kind in "iu" and not value.quant else gap.steps) == 1
        for gap, value in zip(differences(found, expected, cut.outputs), cut.outputs, strict=True)
    )


def first_lone_node(
    cutter: Cutter, pair: EnginePair, progress: Callable[[int, int], None]
) -> Cut | None:
    """The first node that diverges by itself, given the same inputs on both engines."""
    for done, step in enumerate(cutter.steps):
        progress(done, len(cutter.steps))
        if pair.diverges(cut := cutter.cut([step])):
            return cut
    return None


def smallest_group(cutter: Cutter, pair: EnginePair) -> Cut | None:
    """Bisect for the first node that makes the graph diverge, then drop all that it can spare."""

    def diverges(steps: Sequence[Step]) -> bool:
        return pair.diverges(cutter.cut(steps))

    steps = cutter.steps
    if not diverges(steps):
        return None
    last = bisect_left(range(len(steps) - 1), True, key=lambda end: diverges(steps[: end + 1]))
    earlier = bisect_left(range(last), True, key=lambda n: diverges(steps[last - n : last + 1]))
    group = steps[last - earlier : last + 1]
    for step in group[1:-1] if len(group) <= _MOST_NODES_TO_THIN else ():
        if diverges(others := [member for member in group if member is not step]):
            group = others
    return cutter.cut(group)

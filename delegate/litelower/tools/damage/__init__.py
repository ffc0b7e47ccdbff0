"""Rank the layers of a quantized model by the damage that each does to its outputs."""

from __future__ import annotations

import math
from dataclasses import dataclass

from litelower.tools.damage.causes import Cause, Explainer, Explanation
from litelower.tools.damage.noise import Noise, Study
from litelower_lowering.ir.values import Value

__all__ = ["LayerDamage", "Study", "rank_layers"]

_MOST_RANKED = 10
_MOST_RANKED_IF_LARGE = 5  # each takes a run of the model
_HARMFUL = 0.05  # the least damage that is blamed on a cause
_NEGLIGIBLE = 1e-4  # of the energy of all noises


@dataclass(frozen=True)
class LayerDamage:
    node: int | None  # in the quantized file; None for one of its inputs
    op: str
    name: str
    damage: float  # the outputs' relative RMS error if nothing else were rounded
    cause: Cause
    detail: str
    blamed: bool

    def __str__(self) -> str:
        place = "input" if self.node is None else f"node {self.node} {self.op}"
        return f'{place} "{self.name}"'


def rank_layers(
    study: Study, error: float, tolerance: float, *, is_real_data: bool = True
) -> list[LayerDamage]:
    """The worst first. `error` is the whole model's, and `tolerance` what a healthy one keeps to.

    Estimates choose the layers, and a run with each one's rounding alone gives its figure. Random
    inputs say nothing of ranges that were calibrated on real ones.
    """
    explain, layers = Explainer(study), dict[Value, list[tuple[Noise, Explanation]]]()
    least = _NEGLIGIBLE * sum(min(noise.energy, 1) for noise in study.noises)
    for noise in sorted(study.noises, key=lambda noise: -noise.energy):
        if noise.energy > least:
            found = explain(noise)
            layers.setdefault(found.made, []).append((noise, found))
    worst = sorted(layers.items(), key=lambda item: -sum(noise.energy for noise, _ in item[1]))
    ranked = []
    for made, parts in worst[: _MOST_RANKED_IF_LARGE if study.is_large else _MOST_RANKED]:
        damage, found = study.measure(noise for noise, _ in parts), parts[0][1]
        is_telling = is_real_data or found.cause not in ("clipped-range", "wide-range", "rounding")
        does_most = is_real_data and damage > error / math.sqrt(2)
        # Healthy models have fixed scales too, and no calibration changes them.
        stands_out = error > tolerance or (does_most and found.cause != "fixed-scale")
        has_cause = found.cause != "rounding" and min(damage, error) >= _HARMFUL and stands_out
        blamed = is_telling and (has_cause or min(damage, error) > tolerance)
        step = study.writers.get(made)
        node, op = (step.index, step.name) if step else (None, "input")
        ranked.append(
            LayerDamage(node, op, made.tensor.name, damage, found.cause, found.detail, blamed)
        )
    return sorted(ranked, key=lambda layer: -layer.damage)

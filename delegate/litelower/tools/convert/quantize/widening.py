"""Find the fewest layers that need more bits, with few runs of the model.

Estimates put the possible changes in order of their gain for their cost, and predict how many are
needed. Real runs only correct that count.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from litelower.tools.convert.quantize.baseline import Verdict
from litelower.tools.convert.quantize.mechanics import Place, Precision, Precisions
from litelower.tools.convert.quantize.precisions import STATIC, Layers
from litelower.tools.damage import Study
from litelower.tools.damage.causes import Explainer
from litelower.tools.damage.noise import Noise
from litelower.tools.damage.running import CONVERSIONS, WEIGHTED, products
from litelower_models.graph import Model

_WEIGHTS_SHARE = 0.8  # of the squared error that is aimed at, beyond which weights must widen
_HEAVY = 5_000_000  # multiplications; LiteRT runs int16 layers many times slower than float ones
_MOVE_COST = 0.05
_MANY = 20  # among so many widenings, a few less are not worth a run


@dataclass(frozen=True)
class Widening:
    changes: dict[Place, Precision]
    subject: Place  # the node that makes the tensor, or else its first reader
    reason: str
    gain: float  # the estimated fall in the squared error


@dataclass(frozen=True)
class Attempt:
    precisions: Precisions
    model: Model
    verdict: Verdict
    widenings: tuple[Widening, ...]
    corrected_biases: int


@dataclass
class _Need:
    """The nodes that must all widen before some noises go."""

    changes: dict[Place, Precision]
    noises: list[tuple[Noise, Explainer, Study]] = field(default_factory=list)
    energy: float = 0.0

    def widening(self, layers: Layers, changes: dict[Place, Precision], gain: float) -> Widening:
        noise, explain, study = max(self.noises, key=lambda each: each[0].energy)
        found = explain(noise)
        maker = layers.writer((study.graph.index, found.made.index))
        reason = f"{found.cause.replace('-', ' ')}: {found.detail}"
        return Widening(changes, maker or min(changes), reason, gain)


def propose(
    layers: Layers,
    now: Precisions,
    studies: Sequence[Study],
    aim: float,
    of_weights: float,
    in_floats: bool,
) -> tuple[list[Widening], float]:
    """The changes in the order in which to make them, and the squared error before the first.

    Weights keep their bits for as long as activations can make up for them. `of_weights` is the
    squared error that they cause by themselves.
    """
    tensors, weights = _needs(layers, now, studies, in_floats)
    total = sum(noise.energy for study in studies for noise in study.noises)
    heavy = sorted(weights, key=lambda need: -need.energy)
    # Bytes are spent on what was measured, and the estimates only say which weights do it.
    estimated = sum(need.energy for need in heavy)
    for need in heavy:
        need.energy *= of_weights / (estimated or 1)
    left, early, most = sum(need.energy for need in heavy), 0, _WEIGHTS_SHARE * aim**2
    total += left - estimated
    most = most if left <= most else most / 2  # once some must widen, spare the activations
    while early < len(heavy) and left > most:
        left, early = left - heavy[early].energy, early + 1
    ordered = [need.widening(layers, need.changes, need.energy) for need in heavy]
    by_tensor = _by_gain(layers, tensors)
    # An estimate of gross damage is too rough to spend bytes on, so activations go first.
    gross = next((i for i, each in enumerate(by_tensor) if each.gain < aim**2), len(by_tensor))
    return [*by_tensor[:gross], *ordered[:early], *by_tensor[gross:], *ordered[early:]], total


def weights_energy(study: Study) -> float:
    """The squared error from the rounding of all weights, by one run."""
    noises = (noise for noise in study.noises if noise.in_weights)
    return study.measure(n for n in noises if study.writers[n.value].name in WEIGHTED) ** 2


def suits_int16(layers: Layers, widening: Widening) -> bool:
    """Whether it keeps the model in integers, and leaves it fast."""
    return all(
        precision == "int16" and products(layers.steps[place]) < _HEAVY
        for place, precision in widening.changes.items()
    )


def predicted_count(widenings: Sequence[Widening], total: float, wanted: float) -> int:
    """How many bring the squared error from `total` down to `wanted`."""
    for count, widening in enumerate(widenings):
        if total <= wanted:
            return count
        total -= widening.gain
    return len(widenings)


def shortest(
    widenings: Sequence[Widening],
    total: float,
    aim: float,
    attempt: Callable[[Sequence[Widening]], Attempt],
    passes: Callable[[Attempt], bool],
    refinements: int,
) -> Attempt:
    """The shortest start of the list that is found to pass, or else the attempt with all of it."""
    failing, passing, best = 0, len(widenings) + 1, None
    count, stride = predicted_count(widenings, total, aim**2), 1
    while True:
        count = min(max(count, failing + 1), passing - 1)
        latest = attempt(widenings[:count])
        refinements -= best is not None
        if is_passing := passes(latest):
            passing, best = count, latest
        else:
            failing = count
        is_near = is_passing and latest.verdict.error > 0.85 * aim and count > _MANY
        if passing - failing <= 1 or (best and refinements <= 0) or is_near:
            return best or latest
        # Take the estimates to be off by one factor throughout.
        expected = max(total - sum(each.gain for each in widenings[:count]), 1e-12)
        factor = max(latest.verdict.error**2 / expected, 1e-12)
        count = predicted_count(widenings, total, (0.95 * aim) ** 2 / factor)
        if best is None:
            count, stride = max(count, failing + stride), stride * 3
        elif not failing < count < passing:
            count = (failing + passing) // 2


def _needs(
    layers: Layers, now: Precisions, studies: Sequence[Study], in_floats: bool
) -> tuple[list[_Need], list[_Need]]:
    tensors: dict[object, _Need] = {}
    weights: dict[object, _Need] = {}
    for study in studies:
        explain = Explainer(study)
        for noise in study.noises:
            value = noise.value
            while (step := study.writers.get(value)) and step.name in CONVERSIONS:
                value = step.input()
            tensor = study.graph.index, value.index
            writer = layers.writer(tensor)
            if noise.in_weights and writer and layers.steps[writer].name in WEIGHTED:
                needs, wider = weights, {writer: layers.with_wider_weights(writer, now[writer])}
            else:
                # A constant is rounded like the other operands. Of a tensor's nodes, only those
                # that have as few bits as this noise are its cause.
                places = [writer] if noise.in_weights and writer else layers.sharing_scale(tensor)
                limit = STATIC[: 1 + (noise.value.type == "int16")]
                needs, wider = tensors, {
                    place: layers.with_wider_activations(place, now[place], in_floats)
                    for place in places
                    if now[place] in limit
                }  # fmt: skip
            if wider and all(precision != now[place] for place, precision in wider.items()):
                need = needs.setdefault(frozenset(wider), _Need(wider))
                need.noises.append((noise, explain, study))
                need.energy += noise.energy
    return list(tensors.values()), list(weights.values())


def _by_gain(layers: Layers, needs: list[_Need]) -> list[Widening]:
    """Greedily. A node costs more for its share of the arithmetic, which is what int8 speeds up."""
    mean = sum(map(products, layers.steps.values())) / max(len(layers.steps), 1) or 1
    costs = dict.fromkeys(layers.steps, _MOVE_COST)
    costs |= {p: 1 + products(layers.steps[p]) / mean for p in layers.computing(layers.steps)}
    lacking = {number: set(need.changes) for number, need in enumerate(needs)}
    sharing: dict[Place, set[int]] = {}
    for number, places in lacking.items():
        for place in places:
            sharing.setdefault(place, set()).add(number)

    def met_with(number: int) -> list[int]:
        near = set().union(*(sharing[place] for place in lacking[number]))
        return [other for other in near if other in lacking and lacking[other] <= lacking[number]]

    def worth(number: int) -> float:
        gain = math.fsum(needs[other].energy for other in met_with(number))
        return gain / math.fsum(costs[place] for place in lacking[number])

    ordered, worths = [], {number: worth(number) for number in lacking}
    while lacking:
        best = max(lacking, key=worths.__getitem__)
        places, met = set(lacking[best]), met_with(best)
        changes = {place: needs[best].changes[place] for place in sorted(places)}
        main = max((needs[number] for number in met), key=lambda need: need.energy)
        ordered.append(main.widening(layers, changes, sum(needs[n].energy for n in met)))
        for number in met:
            del lacking[number]
        touched = {number for place in places for number in sharing[place] if number in lacking}
        for number in touched:
            lacking[number] -= places
        near = {other for n in touched for place in lacking[n] for other in sharing[place]}
        worths |= {number: worth(number) for number in near if number in lacking}
    return ordered

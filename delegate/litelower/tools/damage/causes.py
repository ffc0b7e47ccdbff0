"""Why a noise is large, and which layer made the tensor that is at fault."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from litelower.tools.damage.noise import Noise, Study, real_range, rounded_constants
from litelower.tools.damage.running import CONVERSIONS, JOINS, MOVES, WEIGHTED
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_models.graph import Array

Cause = Literal[
    "outlier-channel", "clipped-range", "unlike-tensors", "wide-range", "fixed-scale",
    "coarse-table", "outlier-weights", "wrong-weights", "rounding",
]  # fmt: skip

_UNLIKE = 8  # the ratio of ranges from which the smaller has lost three of its bits
_MASK_RATIO = 1000  # a sum of unlike terms is ordinary, up to this
_COARSE_WEIGHTS = 0.2  # a relative error that ordinary weights stay below even in 4 bits


@dataclass(frozen=True)
class Explanation:
    made: Value  # the layer that writes this is at fault
    cause: Cause
    detail: str


class Explainer:
    def __init__(self, study: Study) -> None:
        self._study, self._writers = study, study.writers
        self._noises = {noise.value: noise for noise in study.noises if not noise.in_weights}
        self._readers: dict[Value, list[Step]] = {}
        for step in study.graph.steps:
            for value in step.operands:
                self._readers.setdefault(value, []).append(step)

    def __call__(self, noise: Noise) -> Explanation:
        return self._of_weights(noise) if noise.in_weights else self._of_tensor(noise)

    def _of_tensor(self, noise: Noise) -> Explanation:
        value, made = noise.value, self._origin(noise.value)
        assert value.quant
        (low, high), (lowest, highest) = real_range(value), self._study.extremes.range(value.index)
        held, seen = f"{low:.3g} to {high:.3g}", f"{lowest:.3g} to {highest:.3g}"
        if noise.clipped > noise.independent / 2:
            detail = f"its values run from {seen}, but it holds only {held}"
            return Explanation(made, "clipped-range", detail)
        if found := self._unlike(made) or self._joined_later(value) or self._channel(noise):
            return found
        step = self._writers.get(made)
        if step and step.name in ("SOFTMAX", "LOGISTIC", "TANH"):
            detail = f"its scale is fixed at 1/{1 / value.quant.scale:.0f}, whatever its values"
            return Explanation(made, "fixed-scale", detail)
        if table := self._study.table_behind(value):
            first, last = real_range(table.input())
            detail = f"LiteRT's int16 kernel has 513 entries for {first:.3g} to {last:.3g}"
            return Explanation(made, "coarse-table", detail)
        if step and step.name == "AVERAGE_POOL_2D":
            detail = f"its values run from {seen}, but it must keep its input's range, {held}"
            return Explanation(made, "fixed-scale", detail)
        if high - low > _UNLIKE * (max(highest, 0) - min(lowest, 0)):
            detail = f"it holds {held}, but its values only run from {seen}"
            return Explanation(made, "wide-range", detail)
        return Explanation(made, "rounding", f"steps of {value.quant.scale:.3g} over {seen}")

    def _of_weights(self, noise: Noise) -> Explanation:
        step = self._writers[noise.value]
        constants = rounded_constants(self._study, step)
        for stored, real, exact in constants:
            steps = stored.quant.broadcast(real.ndim)[0] if stored.quant else np.abs(exact) + 1
            if stored.type in ("int32", "int64"):  # a bias, which may have been corrected
                steps = np.maximum(steps, self._peaks(noise.value).max() / _UNLIKE)
            if (np.abs(real - exact) > 2.0 * steps + 1e-6 * np.abs(exact)).any():
                detail = f'the constant "{stored.tensor.name}" is clipped, or is not the source\'s'
                return Explanation(noise.value, "wrong-weights", detail)
        if found := self._unlike(noise.value):
            return found
        # Weights make up for the range of the channel that they read, and then round badly.
        for value in (v for v in step.operands if not v.is_constant):
            made = self._origin(value)
            if found := self._channel(self._noises.get(made) or Noise(made, False)):
                return found
        for stored, real, exact in constants[:1]:
            if not (is_kept := exact != 0).any():
                break
            typical = np.median(np.abs(real - exact)[is_kept] / np.abs(exact[is_kept]))
            if typical > _COARSE_WEIGHTS * (1 + (stored.type == "int4")):
                detail = f"a few large weights leave a typical one {typical:.0%} off"
                return Explanation(noise.value, "outlier-weights", detail)
        kind = constants[0][0].type if constants else "rounded"
        return Explanation(noise.value, "rounding", f"its {kind} constants")

    def _origin(self, value: Value) -> Value:
        """The tensor of which this is a copy."""
        while (step := self._writers.get(value)) and _copies(step):
            data = step.input(step.name == "SPLIT")
            if data.is_constant:
                break
            value = data
        return value

    def _peaks(self, value: Value) -> Array:
        return self._study.extremes.peaks(value.index)

    def _unlike(self, made: Value) -> Explanation | None:
        step = self._writers.get(made)
        if step is None or not (step.name in JOINS or step.name in ("ADD", "SUB")):
            return None
        peaks = [float(self._peaks(v).max()) for v in step.operands if not v.is_constant]
        peaks += [float(np.abs(x).max()) for _, _, x in rounded_constants(self._study, step)]
        peaks = [peak for peak in peaks if peak > 0]
        if not peaks or max(peaks) < min(peaks) * (_UNLIKE if step.name in JOINS else _MASK_RATIO):
            return None
        detail = f"values up to {min(peaks):.3g} share one scale with values up to {max(peaks):.3g}"
        return Explanation(made, "unlike-tensors", detail)

    def _joined_later(self, value: Value) -> Explanation | None:
        """A join forces its scale on its inputs, so that the rounding happens before it."""
        pending, peak = [value], self._peaks(value).max()
        while pending:
            for step in self._readers.get(pending.pop(), ()):
                for output in step.outputs if step.name in MOVES else ():
                    if value.quant and value.quant.same_as(output.quant):
                        is_wider = self._peaks(output).max() >= _UNLIKE * peak
                        if is_wider and (found := self._unlike(output)):
                            return found
                        pending.append(output)
        return None

    def _channel(self, noise: Noise) -> Explanation | None:
        made = self._origin(noise.value)
        peaks = self._peaks(made)
        live = np.sort(peaks[peaks > 0])
        if len(live) < 2:
            return None
        channel, typical = int(peaks.argmax()), live[(len(live) - 1) // 2]
        if peaks[channel] < _UNLIKE * typical:
            if noise.by_channel.shape != peaks.shape:
                return None
            channel = int(noise.by_channel.argmax())  # a faint one may carry as much as the rest
            carries_most = noise.by_channel[channel] > noise.independent / 2
            if not (carries_most and 0 < _UNLIKE * peaks[channel] < typical):
                return None
        is_large = bool(peaks[channel] > typical)
        while earlier := self._inherited_from(made, channel, is_large):
            made, channel = earlier
        peaks = self._peaks(made)
        live = np.sort(peaks[peaks > 0])
        detail = (
            f"{'channel' if made.rank > 1 else 'element'} {channel} reaches "
            f"{peaks[channel]:.3g}, and a typical one {live[(len(live) - 1) // 2]:.3g}"
        )
        return self._unlike(made) or Explanation(made, "outlier-channel", detail)

    def _inherited_from(
        self, made: Value, channel: int, is_large: bool
    ) -> tuple[Value, int] | None:
        """The input in which the channel stands out already, if the node keeps channels apart."""
        step = self._writers.get(made)
        if step is None or step.name in WEIGHTED - {"DEPTHWISE_CONV_2D"}:
            return None
        count, start = len(self._peaks(made)), 0
        for operand in step.operands:
            peaks, own = self._peaks(value := self._origin(operand)), channel - start
            is_part = step.name == "CONCATENATION" and operand.shape[-1] < count
            start += operand.shape[-1] if is_part else 0
            is_aligned = len(peaks) == (operand.shape[-1] if is_part else count)
            if is_aligned and 0 <= own < len(peaks) and peaks[own] > 0:
                ratio = peaks[own] / np.median(peaks[peaks > 0])
                if (ratio if is_large else 1 / ratio) >= _UNLIKE:
                    return value, own
        return None


def _copies(step: Step) -> bool:
    return step.name in CONVERSIONS or step.name in MOVES - JOINS

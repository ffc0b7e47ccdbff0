"""Choose the next token."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from litelower_models.graph import Array


class Sampler:
    def __init__(
        self, temperature: float, top_k: int | None, seed: int, suppressed: Sequence[int] = ()
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"the temperature must be 0 or more, not {temperature}")
        if top_k is not None and top_k < 1:
            raise ValueError(f"top_k must be 1 or more, not {top_k}")
        self._temperature, self._top_k = temperature, top_k
        self._rng, self._suppressed = np.random.default_rng(seed), np.array(suppressed, np.int64)

    def __call__(self, logits: Array) -> int:
        """It may change `logits`."""
        if self._suppressed.size:
            logits[self._suppressed[self._suppressed < logits.size]] = -np.inf
        best = int(logits.argmax())  # which is the first NaN, if there is one
        if not math.isfinite(logits[best]):
            raise ValueError(f"the model's scores for the next token include {logits[best]}")
        if not self._temperature:
            return best
        candidates = None
        if self._top_k is not None and self._top_k < logits.size:
            candidates = np.sort(np.argpartition(logits, -self._top_k)[-self._top_k :])
        scores = (logits if candidates is None else logits[candidates]).astype(np.float64)
        with np.errstate(over="ignore"):
            totals = np.exp((scores - float(logits[best])) / self._temperature).cumsum()
        chosen = int(totals.searchsorted(self._rng.random() * totals[-1], "right"))
        return chosen if candidates is None else int(candidates[chosen])

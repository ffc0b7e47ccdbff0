"""The ranges that a subgraph's float tensors take, and their means."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from litelower_models.graph import Array


class Extremes:
    """By tensor index, the lowest and the highest number of each slice along the last axis."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Array, Array]] = {}
        self._sums: dict[int, tuple[Array, int]] = {}

    def note(self, tensors: Mapping[int, Array]) -> None:
        for index, array in tensors.items():
            if array.dtype.kind != "f" or not array.size:
                continue
            rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
            low, high = np.nan_to_num(rows.min(0)), np.nan_to_num(rows.max(0))
            if earlier := self._seen.get(index):
                if earlier[0].shape != low.shape:  # its shape depends on the data
                    low, high = low.min(keepdims=True), high.max(keepdims=True)
                low, high = np.minimum(low, earlier[0]), np.maximum(high, earlier[1])
            self._seen[index] = low, high
            total, count = self._sums.get(index, (np.zeros(len(low)), 0))
            if len(total) == rows.shape[1]:
                with np.errstate(all="ignore"):
                    self._sums[index] = total + rows.sum(0), count + len(rows)

    def means(self, index: int) -> Array:
        total, count = self._sums.get(index, (np.zeros(1), 1))
        return np.asarray(np.nan_to_num(total / count, posinf=0, neginf=0))

    def peaks(self, index: int) -> Array:
        """The largest magnitude of each slice."""
        low, high = self._seen.get(index, (np.zeros(1), np.zeros(1)))
        return np.asarray(np.maximum(-low, high), np.float64)

    def range(self, index: int) -> tuple[float, float]:
        low, high = self._seen.get(index, (np.zeros(1), np.zeros(1)))
        return float(low.min()), float(high.max())

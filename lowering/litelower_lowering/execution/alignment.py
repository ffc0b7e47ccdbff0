"""Memory that begins on a cache line, as vector code reads it best."""

from __future__ import annotations

import numpy as np

from litelower_models.graph import Array

ALIGNMENT = 64


def aligned_zeros(nbytes: int) -> Array:
    memory = np.zeros(nbytes + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + nbytes]

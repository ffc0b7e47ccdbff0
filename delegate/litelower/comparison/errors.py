"""How far two results of one tensor are apart."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from litelower.media.encoding import to_real
from litelower_lowering.values import Value
from litelower_models.diagnostics import brackets
from litelower_models.graph import Array


@dataclass(frozen=True)
class Difference:
    """In real numbers, over all calls."""

    name: str
    relative_rms: float  # of the larger of the two
    largest: float
    steps: int | None  # `largest` in quantization steps, where both are quantized alike
    unequal: float  # the share of elements that differ at all
    is_flat: bool = False  # both hold one number throughout, so that agreeing proves little
    mismatch: str | None = None  # why the elements cannot be paired


def difference(
    name: str, first: Sequence[Array], second: Sequence[Array], value: Value, other: Value
) -> Difference:
    """Each side has one array for each call. NaN equals NaN, and an infinity equals itself."""
    for a, b in zip(first, second, strict=True):
        if a.shape != b.shape:
            mismatch = f"the shapes are {brackets(a.shape)} and {brackets(b.shape)}"
            return Difference(name, math.inf, math.inf, None, 1.0, mismatch=mismatch)
    a = np.concatenate([to_real(array, value).ravel() for array in first])
    b = np.concatenate([to_real(array, other).ravel() for array in second])
    is_unequal = (a != b) & ((a == a) | (b == b))
    is_flat = a.size > len(first) and bool((a == a[0]).all())
    is_stepped = value.quant is not None and value.quant.same_as(other.quant)
    if not is_unequal.any():
        return Difference(name, 0.0, 0.0, 0 if is_stepped else None, 0.0, is_flat)
    share = float(is_unequal.mean())
    if a.dtype.kind in "OS" or b.dtype.kind in "OS":
        return Difference(name, share, math.inf, None, share)
    a, b = (x.astype(np.result_type(x, np.float64)) for x in (a, b))
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(a - b)[is_unequal], nan=math.inf, posinf=math.inf)
        scale = max(np.linalg.norm(x[np.isfinite(x)]) for x in (a, b))
        relative = float(np.linalg.norm(gaps) / scale)
    largest = float(gaps.max())
    steps = round(largest / float(value.quant.scales.max())) if is_stepped and value.quant else None
    return Difference(name, relative, largest, steps, share)


def differences(
    first: Sequence[Sequence[Array]], second: Sequence[Sequence[Array]], values: Sequence[Value]
) -> list[Difference]:
    """For each of `values`, from the outputs of each call on two engines."""
    return [
        difference(v.tensor.name, [c[i] for c in first], [c[i] for c in second], v, v)
        for i, v in enumerate(values)
    ]

"""How far two results of one tensor are apart, and how far they may be."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.quant.fixed_point import dequantize
from litelower_models.diagnostics import brackets
from litelower_models.graph import Array

NODE_STEPS = 1  # one quantized node on a fast back end
NODE_TOLERANCE = 1e-5  # one float node, of the largest magnitude in the tensor

# These bound the relative RMS error.
FLOAT_TOLERANCE = 1e-3  # several float nodes
DYNAMIC_RANGE_TOLERANCE = 4e-2  # LiteRT's own paths are about 1e-2 apart on one such node
QUANTIZED_TOLERANCE = 5e-2  # and 3% or more on a whole quantized network
LARGEST_TOLERANCE = 0.5  # zeros are 1 away from anything, so no spread may excuse them
CONVERSION_TOLERANCES = {
    "none": FLOAT_TOLERANCE,
    "float16": 2e-2,
    "dynamic": 0.2,
    "int4": 0.3,
    "int8": 0.15,
    "int16": 0.1,
}
UNMENDED_INT8_TOLERANCE = 0.3  # TensorFlow's own result, where nothing is installed to improve it
MOST_CHANGED_ANSWERS = 0.05  # the share of samples whose top class a conversion may change

_UNLIKE_RANGES = 8  # the ratio of peaks at which slices of a tensor count as separate parts
_FEWEST_PER_SLICE = 16  # fewer elements say too little about a slice's range
_NEAR_TIE = 0.1  # of the range of all scores
_FLOAT_NOISE = 1e-6  # of the tensor's peak
_SCORE_NOISE = 1 / 256  # among probabilities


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
    part: str | None = None  # a part with a smaller range that is further apart, as "[:, 4:7]"
    part_rms: float = 0.0
    blank: str | None = None  # "first" or "second": it has one number where the other has many

    @property
    def error(self) -> float:
        """The relative RMS error of the whole tensor or of its worst part."""
        return max(self.relative_rms, self.part_rms)

    @property
    def remark(self) -> str:
        """What the figures for the whole tensor do not show."""
        if self.blank:
            place = f" in {self.part}" if self.part else ""
            return f"the {self.blank} result is one number throughout{place}, and the other is not"
        return self.mismatch or (f"{self.part_rms:.2g} in {self.part}" if self.part else "")

    def beyond(self, tolerance: float) -> str | None:
        """Why this is not within `tolerance`, if it is not. A blank result is within none."""
        if self.mismatch or self.blank:
            return self.remark
        place = f" in {self.part}" if self.part else ""
        if self.error <= tolerance:
            return None
        return f"the relative RMS error is {self.error:.2g}{place}, over {tolerance:.2g}"


def allowance(
    spreads: Iterable[Difference], least: float = FLOAT_TOLERANCE, most: float = LARGEST_TOLERANCE
) -> float:
    """The tolerance where rounding is amplified: twice the spread among trusted results."""
    return min(max([least, *(2 * spread.error for spread in spreads)]), most)


def changed_answers(first: Sequence[Array], second: Sequence[Array]) -> float:
    """The share of rows of class scores in which `second` picks what `first` clearly does not.

    A small RMS error can hide these: it weighs all classes alike, and all samples.
    """
    if first[0].ndim != 2 or first[0].dtype.kind != "f" or len({x.shape[1] for x in first}) > 1:
        return 0.0
    a, b = np.concatenate(first), np.concatenate(second)
    if not a.size:
        return 0.0
    lead = a.max(1) - a[np.arange(len(a)), b.argmax(1)]
    return float((lead > _NEAR_TIE * np.ptp(a)).mean())


def quantization_problem(found: Difference, tolerance: float, changed: float) -> str | None:
    """Why an output is too far from the float model's. `changed` is from `changed_answers`."""
    if (problem := found.beyond(tolerance)) or changed <= MOST_CHANGED_ANSWERS:
        return problem
    return (
        f"its top class changes in {changed:.0%} of the samples, at a relative RMS error of "
        f"{found.error:.2g}"
    )


def is_quantized(steps: Iterable[Step]) -> bool:
    """Whether any of them rounds to quantization steps, here or in the subgraphs that it calls."""
    return any(
        any(value.quant for value in (*step.operands, *step.outputs))
        or any(is_quantized(body.steps) for body in step.bodies)
        for step in steps
        if step.verdict != "folded"
    )


def differences(
    first: Sequence[Sequence[Array]], second: Sequence[Sequence[Array]], values: Sequence[Value]
) -> list[Difference]:
    """For each of `values`, from the outputs of each call on two engines."""
    return [
        difference(v.tensor.name, [c[i] for c in first], [c[i] for c in second], v, v)
        for i, v in enumerate(values)
    ]


def difference(
    name: str,
    first: Sequence[Array],
    second: Sequence[Array],
    value: Value | None = None,
    other: Value | None = None,
) -> Difference:
    """Each side has one array for each call, and is dequantized if its value is quantized.

    NaN equals NaN. An infinity equals itself, and the largest float32 of its sign.
    """
    for a, b in zip(first, second, strict=True):
        if a.shape != b.shape:
            mismatch = f"the shapes are {brackets(a.shape)} and {brackets(b.shape)}"
            return Difference(name, math.inf, math.inf, None, 1.0, mismatch=mismatch)
    a, b = _unclamped(_joined(first, value)), _unclamped(_joined(second, other))
    is_stepped = value and other and value.quant and value.quant.same_as(other.quant)
    step = float(value.quant.scales.max()) if is_stepped and value and value.quant else 0
    is_unequal = (a != b) & ((a == a) | (b == b))
    has_many = a.size > len(first)
    if not is_unequal.any():
        return Difference(name, 0.0, 0.0, 0 if step else None, 0.0, has_many and _is_flat(a))
    share = float(is_unequal.mean())
    if a.dtype.kind in "OS" or b.dtype.kind in "OS":
        return Difference(name, share, math.inf, None, share)
    a, b = (x.astype(np.result_type(x, np.float64)) for x in (a, b))
    with np.errstate(all="ignore"):
        gaps = np.where(is_unequal, np.nan_to_num(np.abs(a - b), nan=math.inf, posinf=math.inf), 0)

    def measure(part: str | None, where: Array) -> tuple[bool, float, str | None, str | None]:
        x, y, gap = a[where], b[where], gaps[where]
        with np.errstate(all="ignore"):
            scale = max(np.linalg.norm(each[np.isfinite(each)]) for each in (x, y))
            error = float(np.linalg.norm(gap) / scale)
        is_lost = has_many and error > FLOAT_TOLERANCE and gap.max() > 1.5 * step
        flat = [side for side, each in (("first", x), ("second", y)) if _is_flat(each)]
        blank = flat[0] if is_lost and len(flat) == 1 else None
        return blank is not None, error, part, blank

    whole, largest = measure(None, np.ones(a.shape, bool)), float(gaps.max())
    parts = (measure(*part) for part in _parts(a, b, gaps, 1.5 * step))
    _, error, part, blank = max([whole, *parts], key=lambda found: found[:2])
    steps = round(largest / step) if step else None
    part_rms = error if part else 0.0
    return Difference(name, whole[1], largest, steps, share, False, None, part, part_rms, blank)


def _unclamped(array: Array) -> Array:
    """LiteRT's own kernels clamp an infinite sum, as of a score and its mask. XNNPACK does not."""
    if array.dtype != np.float32:
        return array
    return np.where(np.abs(array) == np.finfo(np.float32).max, np.copysign(np.inf, array), array)


def _joined(arrays: Sequence[Array], value: Value | None) -> Array:
    """The calls along a new first axis, or flat where their shapes differ."""
    real = [dequantize(array, value) for array in arrays] if value and value.quant else arrays
    if len({array.shape for array in real}) == 1:
        return np.stack(real)
    return np.concatenate([array.ravel() for array in real])


def _is_flat(array: Array) -> bool:
    return bool((array == array.flat[0]).all())


def small_parts(calls: Array) -> Iterator[Array]:
    """Masks of the parts that `difference` would judge by themselves, were they lost."""
    return (where for _, where in _parts(calls, calls, np.abs(calls), 0))


def _parts(a: Array, b: Array, gaps: Array, rounding: float) -> Iterator[tuple[str, Array]]:
    """Slices that differ, and whose range is so far below the rest's that the rest would hide it.

    A detector's scores, for one, share a tensor with boxes that are hundreds of times as large.
    """
    sizes = np.maximum(*(np.nan_to_num(np.abs(x), posinf=0) for x in (a, b)))
    rounding = max(rounding, _FLOAT_NOISE * float(sizes.max()))
    for axis in range(1, a.ndim):
        if a.size < _FEWEST_PER_SLICE * a.shape[axis]:
            continue
        peaks = sizes.max(tuple(i for i in range(a.ndim) if i != axis), keepdims=True)
        levels = np.unique(peaks[peaks > 0])
        for below in np.flatnonzero(levels[1:] >= _UNLIKE_RANGES * levels[:-1]):
            is_small = (peaks > 0) & (peaks <= levels[below])
            where = np.broadcast_to(is_small, a.shape)
            # Neither an unlikely class among probabilities nor a nearly dead ReLU is a part.
            is_unlikely = levels[below + 1] <= 1 and (a[where].real >= 0).all()
            noise = max(rounding, _SCORE_NOISE * is_unlikely)
            if gaps[where].max() > noise and (sizes[where] > 0).mean() > 0.5:
                yield _subscript(axis - 1, np.flatnonzero(is_small).tolist()), where


def _subscript(axis: int, indices: list[int]) -> str:
    first, last = indices[0], indices[-1]
    if last - first + 1 == len(indices):
        chosen = f"{first}:{last + 1}"
    else:
        chosen = f"[{', '.join(map(str, indices[:4]))}{', ...' * (len(indices) > 4)}]"
    return f"[{':, ' * axis}{chosen}]"

"""The sound features of TensorFlow's speech models. Like LiteRT, they work in float64."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from litelower_lowering.ir import limits
from litelower_lowering.ir.definition import FLOAT, Kernel, Op, Operand, Result, operator
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.common.checks import OPERAND_SHAPE, OPERAND_VALUE, expect_single
from litelower_lowering.ops.common.custom_options import CUSTOM_OPTIONS, CustomOptions
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault
from litelower_models.graph import Array

_SAMPLES_AT_ONCE = 2**16  # so that the transform's float64 copies stay in the cache
_LARGEST_FILTER_BANK = 2**26
_SMALLEST_ENERGY = 1e-12


@operator("AudioSpectrogram", Operand("samples", FLOAT, rank=2), custom=True)
@dataclass(frozen=True)
class Spectrogram(Op):
    """[samples, channels] to [channels, frames, bins], under a periodic Hann window."""

    window: int
    stride: int
    is_squared: bool

    @classmethod
    def parse(cls, step: Step) -> Self:
        options = CustomOptions(step)
        window, stride = options.integer("window_size"), options.integer("stride")
        if window < 2 or stride < 1:
            message = f"window_size is {window} and stride {stride}, but must be at least 2 and 1"
            raise Fault(CUSTOM_OPTIONS, message)
        return cls(window, stride, options.flag("magnitude_squared", False))

    @property
    def length(self) -> int:
        """Of the transform: the next power of two."""
        return 1 << (self.window - 1).bit_length()

    def infer(self, step: Step) -> Sequence[Result]:
        samples, channels = step.input().shape
        frames = max(0, 1 + (samples - self.window) // self.stride)
        return [Result((channels, frames, self.length // 2 + 1), "float32")]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        hann = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(self.window) / self.window)
        channels, frames, _ = step.output.shape
        batch = max(1, _SAMPLES_AT_ONCE // (self.length * channels))

        def run(samples: Array) -> Array:
            windows = sliding_window_view(samples.T, self.window, 1)[:, :: self.stride]
            power = np.empty(step.output.shape, np.float32)
            for start in range(0, frames, batch):
                spectrum = np.fft.rfft(windows[:, start : start + batch] * hann, self.length)
                power[:, start : start + batch] = spectrum.real**2 + spectrum.imag**2
            return power if self.is_squared else np.sqrt(power, out=power)

        return run

    def describe(self) -> str:
        return f"a window of {self.window} samples with stride {self.stride}"


@operator(
    "Mfcc", Operand("spectrogram", FLOAT, rank=3), Operand("sample rate", ("int32",)), custom=True
)
@dataclass(frozen=True)
class Mfcc(Op):
    """The cosine transform of the logarithms of triangular mel bands, from squared magnitudes."""

    lowest: int  # in Hz; LiteRT drops the fraction
    highest: int
    bands: int
    coefficients: int

    @classmethod
    def parse(cls, step: Step) -> Self:
        options, (spectrogram, rate) = CustomOptions(step), step.operands
        lowest = int(options.number("lower_frequency_limit", 0))
        highest = int(options.number("upper_frequency_limit"))
        bands = options.integer("filterbank_channel_count")
        coefficients = options.integer("dct_coefficient_count")
        if not 0 <= lowest < highest < 2**31:
            message = f"its frequencies go from {lowest} to {highest}, but must rise from 0 or more"
            raise Fault(CUSTOM_OPTIONS, message)
        if not 1 <= coefficients <= bands:
            message = f"dct_coefficient_count is {coefficients}, but must be 1 to the {bands} bands"
            raise Fault(CUSTOM_OPTIONS, message)
        if (bins := spectrogram.shape[2]) < 2:
            message = f"the spectrogram, {spectrogram}, must have at least 2 bins"
            raise Fault(OPERAND_SHAPE, message, tensor=spectrogram.index)
        if bands * max(bins, coefficients) > _LARGEST_FILTER_BANK:
            message = f"{bands} bands need more than the limit of {_LARGEST_FILTER_BANK} weights"
            raise Fault(limits.LIMIT_EXCEEDED, message)
        expect_single(rate, "sample rate")
        if rate.is_constant:
            _check_rate(rate.ints()[0])
        return cls(lowest, highest, bands, coefficients)

    def infer(self, step: Step) -> Sequence[Result]:
        return [Result((*step.input().shape[:2], self.coefficients), "float32")]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        bins, filter_bank = step.input().shape[2], lru_cache(2)(self._filter_bank)
        angles = np.outer(np.arange(self.bands) + 0.5, np.arange(self.coefficients))
        cosines = np.sqrt(2 / self.bands) * np.cos(np.pi / self.bands * angles)

        def run(spectrogram: Array, rate: Array) -> Array:
            if (bank := filter_bank(bins, rate.item())) is None:
                return np.zeros(step.output.shape, np.float32)
            used, weights = bank
            energies = np.sqrt(spectrogram[..., used], dtype=np.float64) @ weights
            return np.asarray(np.log(np.maximum(energies, _SMALLEST_ENERGY)) @ cosines, np.float32)

        return run

    def _filter_bank(self, bins: int, rate: int) -> tuple[slice, Array] | None:
        """The bins that count and their shares in each band. LiteRT gives zeros without one."""
        _check_rate(rate)
        hertz_per_bin = 0.5 * rate / (bins - 1)
        first, last = int(1.5 + self.lowest / hertz_per_bin), int(self.highest / hertz_per_bin)
        if last >= bins:
            return None
        low, high = _mel(np.array([self.lowest, self.highest]))
        spacing = (high - low) / (self.bands + 1)
        peaks = low + spacing * np.arange(1, self.bands + 1)
        distances = _mel(np.arange(first, last + 1) * hertz_per_bin)[:, None] - peaks
        return slice(first, last + 1), np.maximum(0, 1 - np.abs(distances) / spacing)

    def describe(self) -> str:
        return f"{self.bands} mel bands from {self.lowest} to {self.highest} Hz"


def _check_rate(rate: int) -> None:
    if rate <= 0:
        raise Fault(OPERAND_VALUE, f"the sample rate is {rate}, but must be positive")


def _mel(hertz: Array) -> Array:
    return np.asarray(1127 * np.log1p(hertz / 700))

"""Turn a sound file into a model's input."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import soundfile
import soxr

from litelower.media.encoding import describe_storage, to_stored
from litelower_lowering.values import Value
from litelower_models.diagnostics import brackets
from litelower_models.graph import Array
from litelower_models.metadata import TensorMetadata


class SoundReader:
    """Raises ValueError if the input is no waveform, or if its sample rate cannot be known."""

    def __init__(self, value: Value, metadata: TensorMetadata, sample_rate: int | None) -> None:
        self._is_pcm = value.type == "int16" and value.quant is None
        is_real = value.dtype.kind == "f" or value.quant is not None
        if (
            sum(size != 1 for size in value.shape) != 1
            or not value.size
            or not (is_real or self._is_pcm)
        ):
            raise ValueError(
                f"the model's input, {value.type} {brackets(value.shape)}, is not a waveform; "
                "compute the features that it takes, and give them as an .npy file"
            )
        rate = sample_rate or metadata.sample_rate
        if rate is None:
            raise ValueError(
                "the model does not say that it takes a waveform, nor at what rate; if it does, "
                "give --sample-rate, such as --sample-rate 16000"
            )
        self._value, self._rate = value, rate
        origin = "--sample-rate" if sample_rate else "the model's metadata"
        scaling = "as 16-bit PCM" if self._is_pcm else f"-1..1 {describe_storage(value)}"
        self.description = (
            f"mono at {rate} Hz from {origin}, {scaling}; windows of {value.size} samples, "
            "with their scores averaged"
        )

    def __call__(self, path: Path) -> list[list[Array]]:
        """One call for each window. A short end is padded, or dropped if under half a window."""
        try:
            with path.open("rb") as file:
                channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"this cannot be read as sound: {error.error_string}") from None
        if not channels.size:
            raise ValueError("the sound has no samples")
        samples = channels.mean(axis=1)
        if rate != self._rate:
            samples = soxr.resample(samples, rate, self._rate)
        value = self._value
        count = max(1, (samples.size + value.size // 2) // value.size)
        samples = np.pad(samples, (0, value.size))[: count * value.size]
        stored = to_stored(samples * 2**15 if self._is_pcm else samples, value)
        return [[window] for window in stored.reshape(count, *value.shape)]

"""Turn a sound file into a model's input."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr

from litelower.tools.media.encoding import describe_storage, to_stored
from litelower.tools.media.origins import KEEP_VALUES
from litelower_lowering.ir.steps import Graph
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import brackets
from litelower_models.format.metadata import TensorMetadata
from litelower_models.graph import Array

_MOST_FRAMES_AT_ONCE = 2**16
_COARSEST_STEP = 1 / 16  # of a quantized input that can still hold a sound in -1..1


class SoundReader:
    """Raises ValueError if the input is no waveform, or if its sample rate cannot be known."""

    def __init__(
        self, value: Value, metadata: TensorMetadata, sample_rate: int | None, graph: Graph | None
    ) -> None:
        self._is_pcm = value.type == "int16" and value.quant is None
        if reason := _why_no_waveform(value, None if metadata.sample_rate else graph):
            raise ValueError(
                f"the model's input, {value.type} {brackets(value.shape)}, is not a waveform: "
                f"{reason}; compute the features that it takes, and give them as an .npy file"
            )
        rate = sample_rate or metadata.sample_rate
        if rate is None:
            raise ValueError(
                "the model does not say that it takes a waveform, nor at what rate; if it does, "
                "give --sample-rate, such as --sample-rate 16000"
            )
        self._value, self._rate, self.window_seconds = value, rate, value.size / rate
        origin = "--sample-rate" if sample_rate else "the model's metadata"
        scaling = "as 16-bit PCM" if self._is_pcm else f"-1..1 {describe_storage(value)}"
        windows = f"windows of {value.size} samples"
        self.description = f"mono at {rate} Hz from {origin}, {scaling}; {windows}"

    def __call__(self, path: Path) -> Iterator[tuple[list[Array], float]]:
        """One call for each window, with the share of it that is sound. The last is padded."""
        size, rest, is_empty = self._value.size, np.zeros(0, np.float32), True
        for block in self._blocks(path):
            rest = np.concatenate([rest, block])
            is_empty &= not block.size
            while rest.size >= size:
                yield self._call(rest[:size]), 1
                rest = rest[size:]
        if is_empty:
            raise ValueError("the sound has no samples")
        if rest.size:
            yield self._call(np.pad(rest, (0, size - rest.size))), rest.size / size

    def _call(self, window: Array) -> list[Array]:
        stored = to_stored(window * 2**15 if self._is_pcm else window, self._value)
        return [stored.reshape(self._value.shape)]

    def _blocks(self, path: Path) -> Iterator[Array]:
        """Mono at the model's rate, up to a second at a time."""
        try:
            with path.open("rb") as file, soundfile.SoundFile(file) as sound:
                rate, is_last = sound.samplerate, False
                resampler = soxr.ResampleStream(rate, self._rate, 1)
                while not is_last:
                    frames = sound.read(min(rate, _MOST_FRAMES_AT_ONCE), "float32", always_2d=True)
                    mono, is_last = frames.mean(axis=1), not frames.size
                    yield mono if rate == self._rate else resampler.resample_chunk(mono, is_last)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"this cannot be read as sound: {error.error_string}") from None


def duration(path: Path) -> float:
    """In seconds, or 0 for what cannot be read."""
    try:
        with path.open("rb") as file:
            return float(soundfile.info(file).duration)
    except (OSError, soundfile.LibsndfileError):
        return 0


def envelope(path: Path, parts: int) -> Array:
    """The greatest amplitude in each of that many equal parts of a sound."""
    peaks, start = np.zeros(parts, np.float32), 0
    with path.open("rb") as file, soundfile.SoundFile(file) as sound:
        while len(frames := sound.read(_MOST_FRAMES_AT_ONCE, "float32", always_2d=True)):
            places = np.arange(start, start + len(frames)) * parts // max(sound.frames, 1)
            np.maximum.at(peaks, places.clip(max=parts - 1), np.abs(frames.mean(axis=1)))
            start += len(frames)
    return np.nan_to_num(peaks, posinf=0)


def _why_no_waveform(value: Value, graph: Graph | None) -> str | None:
    if sum(size != 1 for size in value.shape) != 1 or not value.size:
        return "it is not one row of samples"
    if quant := value.quant:
        limits = np.iinfo(value.dtype)
        low, high = ((end - quant.zero_point) * quant.scale for end in (limits.min, limits.max))
        if quant.scale > _COARSEST_STEP or min(-low, high) < 0.05 * (high - low):
            return f"it holds {low:.3g} to {high:.3g}, and a sound swings between -1 and 1"
    elif value.dtype.kind != "f" and value.type != "int16":
        return "a sound needs real numbers or 16-bit PCM"
    same = {value}
    for step in graph.steps if graph else ():
        if step.inputs and (data := step.inputs[0]) and data in same:
            if step.name in KEEP_VALUES:
                same.update(step.outputs)
            elif step.name.endswith("CONV_2D") and min(data.shape[1:3]) > 1:
                return f"the model reads it as a {data.shape[1]}x{data.shape[2]} spectrogram"
    return None

"""Read files as a model's inputs."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from litelower.tools.media.arrays import read_arrays
from litelower.tools.media.finding import Kind, Listing, kind_of
from litelower.tools.media.pairing import how_to_give, pair_files
from litelower_lowering.ir.steps import Graph
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import printable
from litelower_models.format.metadata import Metadata, TensorMetadata
from litelower_models.graph import Array

Calls = list[list[Array]]  # the model's inputs for each successive call
# Each call's inputs, with the share of them that is the file's and not padding.
WeightedCalls = Iterable[tuple[list[Array], float]]

log = logging.getLogger("litelower")

_MOST_NAMED = 5


@dataclass(frozen=True)
class Preprocessing:
    """What a user knows about a model's input. It takes precedence over the model's metadata."""

    mean: Sequence[float] = ()  # in (pixel - mean) / std, for all channels or for each
    std: Sequence[float] = ()
    bgr: bool = False
    sample_rate: int | None = None

    @property
    def is_for_pixels(self) -> bool:
        return bool(self.mean or self.std or self.bgr)


class Samples:
    """Files as calls of a model. Raises ValueError if it can take none of them.

    Each file is one sample, but a model with several inputs may get one .npy file for each.
    """

    def __init__(
        self,
        found: Listing,
        inputs: Mapping[str, Value],
        metadata: Metadata,
        preprocessing: Preprocessing,
        graph: Graph | None = None,
        signature: str | None = None,
    ) -> None:
        """What the `graph` does with its input may show that it is no waveform."""
        self._inputs, self._metadata, self._settings = inputs, metadata, preprocessing
        self._signature = signature
        self._graph, self._kinds = graph, {file: kind_of(file) for file in found.files}
        if skipped := found.skipped:
            names = ", ".join(printable(str(path)) for path in skipped[:_MOST_NAMED])
            names += f" and {len(skipped) - _MOST_NAMED} more" * (len(skipped) > _MOST_NAMED)
            log.warning("skipped as hidden, linked twice or not of a known kind: %s", names)
        parts = [file for file in found.files if self._is_part(file)]
        self.groups: list[tuple[Path, ...]] = [(f,) for f in found.files if not self._is_part(f)]
        if parts:
            self.groups += pair_files(parts, inputs, is_ordered=found.is_ordered)
            if found.is_ordered and len(parts) == len(inputs) and self.groups[-1] != (*parts,):
                log.warning("the files go to the inputs of their names, and not in the given order")
        self.window_seconds = 0.0  # of each call on a sound
        self.descriptions: dict[Kind, str] = {}
        self._readers: dict[Kind, Callable[[Path], WeightedCalls]] = {}
        self._refusals: dict[Kind, ValueError] = {}
        for kind in filter(None, dict.fromkeys(self._kinds.values())):
            try:
                self._readers[kind] = self._reader(kind)
            except ValueError as error:
                self._refusals[kind] = error
        if self._refusals and not self._readers:
            raise next(iter(self._refusals.values()))

    @property
    def kinds(self) -> Mapping[Path, Kind | None]:
        return self._kinds

    def read(self, group: Sequence[Path]) -> Calls:
        """Raises OSError or ValueError for a file that cannot be used."""
        return [inputs for inputs, _ in self.stream(group)]

    def stream(self, group: Sequence[Path]) -> WeightedCalls:
        """As `read`, but a long sound is read as its calls are asked for."""
        if self._is_part(group[0]):
            if len(group) < len(self._inputs):
                raise ValueError(f"this sample lacks a file; {how_to_give(self._inputs)}")
            named = zip(group, self._inputs.items(), strict=True)
            return [([read_arrays(file, dict([entry]))[0] for file, entry in named], 1)]
        if (kind := self._kinds[group[0]]) is None:
            group[0].open("rb").close()  # why it cannot be opened says more
            raise ValueError(
                "this is not a picture, a sound or a NumPy array in a format that litelower reads; "
                "save a picture as PNG or JPEG, a sound as WAV or FLAC, and numbers with numpy.save"
            )
        if kind in self._refusals:
            raise self._refusals[kind]
        return self._readers[kind](group[0])

    def _is_part(self, file: Path) -> bool:
        return len(self._inputs) > 1 and file.suffix.lower() == ".npy"

    def _reader(self, kind: Kind) -> Callable[[Path], WeightedCalls]:
        if kind == "array":
            if self._settings.is_for_pixels and "picture" not in self._kinds.values():
                log.warning("--mean, --std and --bgr do not apply to files of arrays")
            return lambda path: [(read_arrays(path, self._inputs, self._signature), 1)]
        if len(self._inputs) != 1:
            raise ValueError(how_to_give(self._inputs))
        (value,), settings = self._inputs.values(), self._settings
        metadata = self._metadata.inputs.get(0, TensorMetadata())
        if kind == "picture":
            from litelower.tools.media.pictures import PictureReader

            pictures = PictureReader(value, metadata, settings.mean, settings.std, settings.bgr)
            self.descriptions[kind] = pictures.description
            return lambda path: [([pictures(path)], 1)]
        from litelower.tools.media.sounds import SoundReader

        sounds = SoundReader(value, metadata, settings.sample_rate, self._graph)
        self.descriptions[kind], self.window_seconds = sounds.description, sounds.window_seconds
        return sounds


def count_calls(
    files: Sequence[Path], preprocessing: Preprocessing, graph: Graph, metadata: Metadata
) -> int:
    """How many calls the files make, by their headers alone."""
    if len(graph.inputs) != 1:
        parts = sum(file.suffix.lower() == ".npy" for file in files)
        return len(files) - parts + parts // max(len(graph.inputs), 1) or 1
    rate = preprocessing.sample_rate or metadata.inputs.get(0, TensorMetadata()).sample_rate
    if not rate or not (sounds := [file for file in files if kind_of(file) == "sound"]):
        return len(files) or 1
    from litelower.tools.media.sounds import duration

    window = max(graph.inputs[0].size, 1) / rate
    return len(files) - len(sounds) + sum(math.ceil(duration(file) / window) for file in sounds)

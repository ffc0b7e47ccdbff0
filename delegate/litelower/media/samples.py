"""Find the files to run a model on, and read each as the model's inputs."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from litelower.media.arrays import read_arrays
from litelower_lowering.values import Value
from litelower_models.graph import Array
from litelower_models.metadata import Metadata, TensorMetadata

Kind = Literal["array", "picture", "sound"]
Calls = list[list[Array]]  # the model's inputs for each successive call

_SUFFIXES: dict[Kind, str] = {
    "array": ".npy .npz",
    "picture": ".avif .bmp .gif .heic .jfif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp",
    "sound": ".aif .aiff .flac .mp3 .ogg .wav",
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}


@dataclass(frozen=True)
class Preprocessing:
    """What a user knows about a model's input. It takes precedence over the model's metadata."""

    mean: Sequence[float] = ()  # in (pixel - mean) / std, for all channels or for each
    std: Sequence[float] = ()
    bgr: bool = False
    sample_rate: int | None = None


def kind_of(path: Path) -> Kind:
    """A file that was named with an unknown ending is tried as a picture."""
    return _KINDS.get(path.suffix.lower(), "picture")


def find_files(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Each file, and in each folder at any depth the files of known kinds that are not hidden."""
    files = []
    for path in map(Path, paths):
        if not path.is_dir():
            files.append(path)
            continue
        found = sorted(
            file
            for file in path.rglob("*")
            if file.suffix.lower() in _KINDS
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
            and file.is_file()
        )
        if not found:
            raise ValueError(f"{path} holds no picture, sound, .npy or .npz file")
        files += found
    if len(files) == 1 and not files[0].exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(files[0]))
    return files


class Samples:
    """Files as calls of a model. Raises ValueError if it can take none of them.

    Each file is one sample, but a model with several inputs may get one .npy file for each.
    """

    def __init__(
        self,
        files: Sequence[Path],
        inputs: Mapping[str, Value],
        metadata: Metadata,
        preprocessing: Preprocessing,
    ) -> None:
        self._inputs, self._metadata, self._settings = inputs, metadata, preprocessing
        self.groups: list[tuple[Path, ...]] = [(file,) for file in files]
        if len(inputs) > 1 and any(file.suffix.lower() == ".npy" for file in files):
            if len(files) != len(inputs):
                raise ValueError(self._needs_arrays())
            self.groups = [tuple(files)]
        self.descriptions: dict[Kind, str] = {}
        self._readers: dict[Kind, Callable[[Path], Calls]] = {}
        self._refusals: dict[Kind, ValueError] = {}
        for kind in dict.fromkeys(map(kind_of, files)):
            try:
                self._readers[kind] = self._reader(kind)
            except ValueError as error:
                self._refusals[kind] = error
        if self._refusals and not self._readers:
            raise next(iter(self._refusals.values()))

    def read(self, group: Sequence[Path]) -> Calls:
        """Raises OSError or ValueError for a file that cannot be used."""
        if len(group) > 1:
            named = zip(group, self._inputs.items(), strict=True)
            return [[read_arrays(file, dict([entry]))[0] for file, entry in named]]
        if (kind := kind_of(group[0])) in self._refusals:
            raise self._refusals[kind]
        return self._readers[kind](group[0])

    def _reader(self, kind: Kind) -> Callable[[Path], Calls]:
        if kind == "array":
            return lambda path: [read_arrays(path, self._inputs)]
        if len(self._inputs) != 1:
            raise ValueError(self._needs_arrays())
        (value,), settings = self._inputs.values(), self._settings
        metadata = self._metadata.inputs.get(0, TensorMetadata())
        if kind == "picture":
            from litelower.media.pictures import PictureReader

            pictures = PictureReader(value, metadata, settings.mean, settings.std, settings.bgr)
            self.descriptions[kind] = pictures.description
            return pictures
        from litelower.media.sounds import SoundReader

        sounds = SoundReader(value, metadata, settings.sample_rate)
        self.descriptions[kind] = sounds.description
        return sounds

    def _needs_arrays(self) -> str:
        return (
            f"the model takes the inputs {list(self._inputs)}; give one .npy file for each in that "
            "order, or .npz files that hold them all"
        )

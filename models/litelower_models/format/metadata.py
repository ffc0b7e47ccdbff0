"""What a model's TFLITE_METADATA and appended files say about its inputs and outputs."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from dataclasses import dataclass, field

import numpy as np

from litelower_models.format.flatbuffer import DamagedError, Flatbuffer, Table
from litelower_models.graph import Model

# Field numbers and enum values are those of the TFLite metadata schema.
_NORMALIZATION_OPTIONS = 1
_BOX_PROPERTIES = 3
_AUDIO_PROPERTIES = 4
_BOX_KINDS = {1: "boundaries", 2: "upper_left", 3: "center"}
_LABEL_FILE_TYPES = (2, 3)  # of an axis, and of the values
_LARGEST_FILE_BYTES = 2**26


@dataclass(frozen=True)
class BoxFormat:
    """A box's numbers are x and y of a corner or its centre, then the far corner's or its size."""

    order: tuple[int, ...] = (0, 1, 2, 3)  # where each of the four stands
    kind: str = "boundaries"
    is_in_pixels: bool = False


@dataclass(frozen=True)
class TensorMetadata:
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    sample_rate: int | None = None
    label_file: str | None = None
    name: str = ""
    box: BoxFormat | None = None


@dataclass(frozen=True)
class Metadata:
    """By position among the main subgraph's inputs and outputs."""

    inputs: dict[int, TensorMetadata] = field(default_factory=dict)
    outputs: dict[int, TensorMetadata] = field(default_factory=dict)


def read_metadata(model: Model) -> Metadata:
    """Empty where the model has none, or none that can be read: a model runs without it."""
    if (data := model.metadata.get("TFLITE_METADATA")) is None:
        return Metadata()
    try:
        main = Flatbuffer(data.data).root().tables(3)[0]
        inputs, outputs = (dict(enumerate(map(_tensor, main.tables(i)))) for i in (2, 3))
    except (DamagedError, struct.error, IndexError):
        return Metadata()
    return Metadata(inputs, outputs)


def _tensor(table: Table) -> TensorMetadata:
    units = (_member(unit, _NORMALIZATION_OPTIONS) for unit in table.tables(4))
    normalization = next(filter(None, units), None)
    audio = _member(table.table(3), _AUDIO_PROPERTIES)
    files = (file.text(0) for file in table.tables(6) if file.scalar(2, "<b") in _LABEL_FILE_TYPES)
    return TensorMetadata(
        mean=_floats(normalization, 0),
        std=_floats(normalization, 1),
        sample_rate=audio.scalar(0, "<I") or None if audio else None,
        label_file=next(files, None),
        name=table.text(0),
        box=_box(_member(table.table(3), _BOX_PROPERTIES)),
    )


def _box(table: Table | None) -> BoxFormat | None:
    if table is None or not (kind := _BOX_KINDS.get(table.scalar(1, "<b"))):
        return None
    order = table.ints(0) or BoxFormat.order
    is_in_pixels = table.scalar(2, "<b") == 1
    return BoxFormat(order, kind, is_in_pixels) if sorted(order) == [0, 1, 2, 3] else None


def _member(owner: Table | None, kind: int) -> Table | None:
    """The union in a table's first field, if it is of this kind."""
    return owner.table(1) if owner and owner.scalar(0, "<B") == kind else None


def _floats(table: Table | None, field: int) -> tuple[float, ...]:
    values = table.array(field, np.float32) if table else None
    return () if values is None else tuple(values.tolist())


def appended_file(model: Model, name: str) -> bytes | None:
    """A file from the ZIP archive that follows the flatbuffer, if it can be had."""
    try:
        with (
            zipfile.ZipFile(io.BytesIO(model.file or b"")) as archive,
            archive.open(name) as file,
        ):
            return file.read(_LARGEST_FILE_BYTES)
    except (zipfile.BadZipFile, zlib.error, KeyError, RuntimeError, ValueError, EOFError):
        return None

"""Weights that are stored in files beside the model."""

from __future__ import annotations

import mmap
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from litelower_models.diagnostics import Code, ModelError
from litelower_models.format.calls import LIMIT_EXCEEDED
from litelower_models.graph import Array

EXTERNAL_WEIGHTS = Code(
    "external-weights",
    "error",
    "The model keeps weights in another file, which cannot be had. That file must be whole and "
    "inside the model's folder, and the model must be given by its path.",
)

_LEAST_COPIED_BYTES, _COPIED_AT_ONCE = 2**23, 2**18


class WeightFiles:
    """Reads each file once. Raises ModelError for one that cannot be had."""

    def __init__(self, model_path: Path | None, mapped: bool) -> None:
        self._model_path, self._mapped = model_path, mapped
        self._paths: dict[str, Path] = {}
        self._slices: dict[tuple[Path, int, int], Array] = {}
        self.contents: dict[Path, memoryview] = {}

    def slice(self, name: str, offset: int, length: int) -> Array:
        path = self._paths.get(name) or self._paths.setdefault(name, self._open(name))
        content = self.contents[path]
        if offset + length > len(content):
            cause = f"which has {len(content)} bytes, and they end at byte {offset + length}"
            raise _refusal(name, cause, "copy the whole of the file that was made with this model")
        data = np.frombuffer(content, np.uint8, length, offset)
        return self._slices.setdefault((path, offset, length), data)

    def _open(self, name: str) -> Path:
        if self._model_path is None:
            cause = "and a model that is given as bytes has no folder to find it in"
            raise _refusal(name, cause, "give the path of the .tflite file")
        folder = self._model_path.absolute().parent
        fix = f"put that file in {folder}"
        try:
            path = Path(os.path.realpath(folder / name))
            # Download caches keep links to both files in one folder, and the files in another.
            homes = folder.resolve(), self._model_path.resolve().parent
            if not any(map(path.is_relative_to, homes)):
                fix = "keep the weights in the model's folder, under a name relative to it"
                raise _refusal(name, "which is outside the model's folder", fix)
            if not path.is_file():
                raise _refusal(name, "and there is no such file", fix)
            if path not in self.contents:
                with path.open("rb") as file:
                    self.contents[path] = whole_file(file, self._mapped)
        except ModelError:
            raise
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or str(error)
            raise _refusal(name, f"which cannot be read: {cause}", None) from None
        return path


def whole_file(file: BinaryIO, mapped: bool) -> memoryview:
    size = file.seek(0, os.SEEK_END)
    if mapped and size:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    if size >= _LEAST_COPIED_BYTES and hasattr(mmap, "MADV_DONTNEED"):
        with suppress(OSError):  # without room for a temporary file, the copy is in memory
            return _private_copy(file)
    file.seek(0)
    try:
        return memoryview(file.read(size))
    except MemoryError:
        message = f"the file's {size} bytes are more memory than this process can have"
        raise ModelError([LIMIT_EXCEEDED(message)]) from None


def _private_copy(file: BinaryIO) -> memoryview:
    """Nothing can change a file without a name, and its pages can leave memory and come back."""
    with tempfile.TemporaryFile() as copy:
        file.seek(0)
        shutil.copyfileobj(file, copy, _COPIED_AT_ONCE)
        copy.flush()
        return memoryview(mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ))


def _refusal(name: str, cause: str, fix: str | None) -> ModelError:
    message = f'the model keeps weights in "{name}", {cause}'
    return ModelError([EXTERNAL_WEIGHTS(message, fix=fix)])

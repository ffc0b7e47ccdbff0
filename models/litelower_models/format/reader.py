"""Open a .tflite file or a bundle. Weights stay where they are in its bytes."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from litelower_models.diagnostics import Code, ModelError
from litelower_models.format import schema
from litelower_models.format.bundle import MAGIC, Bundle, BundledWeights
from litelower_models.format.external import WeightFiles, whole_file
from litelower_models.format.flatbuffer import DamagedError
from litelower_models.format.tables import TableReader
from litelower_models.graph import (
    Model,
)

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Model

NOT_TFLITE = Code(
    "not-tflite",
    "error",
    "The file is empty or is of another format. A .tflite file has the letters TFL3 at byte 4.",
)
DAMAGED_FILE = Code(
    "damaged-file",
    "error",
    "The file starts like a .tflite model, but its tables cannot be followed. Most often a "
    "download or a copy was cut short.",
)
_HEAD = 256
_FOREIGN: tuple[tuple[Callable[[bytes], bool], str], ...] = (
    (lambda head: not head, "the file is empty"),
    (
        lambda head: head.startswith(b"version https://git-lfs"),
        "this is a Git LFS pointer, not a model; run `git lfs pull`",
    ),
    (
        lambda head: head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"),
        "this is an HTML page, not a model; download the raw file",
    ),
    (
        lambda head: head.startswith(b"PK"),
        "this is a ZIP archive, such as a .keras model; unpack it, or use `litelower convert`",
    ),
    (
        lambda head: head.startswith(b"\x89HDF"),
        "this is an HDF5 file, such as a Keras .h5 model; use `litelower convert`",
    ),
    (lambda head: head.startswith(b"\x1f\x8b"), "this is a gzip archive; unpack it first"),
    (
        lambda head: head.startswith(b"\x08"),
        "this looks like an ONNX model or another protocol buffer; export it as .tflite first",
    ),
)


def read_model(source: ModelSource, *, mapped: bool = False) -> Model:
    """Read a path or bytes. Raises OSError for a missing file and ModelError for a bad one.

    Weights are views of one buffer for each file. With `mapped` that is the file itself, so they
    are read only if they are used, and the model must not outlive a change to the file.

    A .litertlm bundle gives its main model, and `chat.litertlm#embedder` another by its role.
    """
    if isinstance(source, Model):
        return source
    view, path, role = _content(source, mapped)
    if view[: len(MAGIC)] == MAGIC:
        with _damage_reported(view):
            return read_bundled_model(Bundle(view), role)
    if role is not None:
        raise ValueError(f"{path} is not a .litertlm bundle, so it has no model {role!r}")
    with _damage_reported(view):
        return TableReader(view, WeightFiles(path, mapped)).model()


def read_with_bundle(source: ModelSource) -> tuple[Model, Bundle | None]:
    """As `read_model`, with the bundle that holds the model if there is one."""
    if isinstance(source, Model) or not is_bundle(source):
        return read_model(source), None
    view, _, role = _content(source, mapped=False)
    with _damage_reported(view):
        bundle = Bundle(view)
        return read_bundled_model(bundle, role), bundle


def read_bundled_model(bundle: Bundle, role: str | None = None) -> Model:
    view, weights = bundle.model(role)
    _check_format(bytes(view[:_HEAD]))
    files = WeightFiles(None, mapped=False) if weights is None else BundledWeights(weights)
    with _damage_reported(view):
        model = TableReader(view, files).model()
    if weights is not None:
        model.source = None
    return model


def is_bundle(source: ModelSource) -> bool:
    """Whether it is a bundle, which LiteRT's own interpreter cannot open. A pipe is not read."""
    if isinstance(source, str | os.PathLike):
        if not os.path.isfile(path := split_role(source)[0]):
            return False
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    return isinstance(source, bytes | bytearray | memoryview) and source[: len(MAGIC)] == MAGIC


def split_role(path: str | os.PathLike[str]) -> tuple[str, str | None]:
    """The file that a path names, and what follows `#` if that is no part of the file's name."""
    whole = os.fsdecode(path)
    file, _, role = whole.rpartition("#")
    return (file, role) if os.path.isfile(file) and not os.path.exists(whole) else (whole, None)


def _content(source: ModelSource, mapped: bool) -> tuple[memoryview, Path | None, str | None]:
    if isinstance(source, str | os.PathLike):
        path, role = split_role(source)
        return _open(path, mapped), Path(path), role
    if not isinstance(source, bytes | bytearray | memoryview):
        raise TypeError(f"a model is a path or bytes, not {type(source).__name__}")
    view = memoryview(bytes(source))
    _check_format(bytes(view[:_HEAD]))
    return view, None, None


@contextmanager
def _damage_reported(view: memoryview) -> Iterator[None]:
    try:
        yield
    except (DamagedError, struct.error) as error:
        cause = error if isinstance(error, DamagedError) else "a table lies past its end"
        message = f"the file ({len(view)} bytes) is truncated or damaged: {cause}"
        raise ModelError([DAMAGED_FILE(message)]) from None


def _check_format(head: bytes) -> None:
    if head[4:8] != schema.FILE_IDENTIFIER and not head.startswith(MAGIC):
        causes = (cause for matches, cause in _FOREIGN if matches(head))
        unknown = "this is not a .tflite model: it lacks the TFL3 identifier"
        raise ModelError([NOT_TFLITE(next(causes, unknown))])


def _open(path: str | os.PathLike[str], mapped: bool) -> memoryview:
    with open(path, "rb") as file:
        _check_format(head := file.read(_HEAD))
        if not file.seekable():  # a pipe
            return memoryview(head + file.read())
        return whole_file(file, mapped)

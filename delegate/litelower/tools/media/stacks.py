"""Arrays with a row for each sample, as calibration data and labelled archives hold them."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from litelower.tools.media.arrays import input_keys, squeezed
from litelower.tools.media.samples import Preprocessing
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import brackets
from litelower_models.format.metadata import TensorMetadata
from litelower_models.graph import Array

if TYPE_CHECKING:
    from litelower.tools.media.pictures import PictureReader

_LABELS = re.compile(r"(true_)?(y|labels?|targets?|class(es)?|truths?)(_true)?", re.IGNORECASE)
_SPLITS = "train|test|validation|valid|val"
_SPLIT = re.compile(rf"^({_SPLITS})_|_({_SPLITS})$", re.IGNORECASE)


@contextmanager
def opened_stacks(path: Path) -> Iterator[Mapping[str, Array]]:
    """The members of an .npz file, which are read when they are asked for, or an .npy file."""
    with path.open("rb") as file:
        try:
            stored = np.load(file)
            yield stored if isinstance(stored, Mapping) else {"arr_0": stored}
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            raise ValueError(
                f"{path} is not a whole .npy or .npz file of numbers or text; pickled objects are "
                "not read"
            ) from None


def split_of(key: str) -> str:
    """The part of a data set that a name such as x_test gives: train, val, test or none."""
    found = _SPLIT.search(key)
    name = found[0].strip("_").lower() if found else ""
    return "val" if name.startswith("val") else name


def holds_labels(key: str) -> bool:
    return bool(_LABELS.fullmatch(_SPLIT.sub("", key)))


def keys_for(
    inputs: Mapping[str, Value], stacks: Mapping[str, Array], signature: str = ""
) -> Iterator[str]:
    """Each input's array. That of a model's only input may have any name."""
    for position, (name, value) in enumerate(inputs.items()):
        names = [f"{signature}/{name}", *input_keys(name, value, position)]
        found = [key for key in names if key in stacks][:1]
        if not found and len(inputs) == 1:
            found = _likeliest_inputs(stacks)
        if len(found) != 1:
            message = f"the data has {list(stacks)}, but no array {name!r}"
            raise ValueError(f"{message}; the model takes {list(inputs)}")
        yield found[0]


def _likeliest_inputs(stacks: Mapping[str, Array]) -> list[str]:
    signs: list[Callable[[str], object]] = [
        lambda key: not holds_labels(key),
        lambda key: _SPLIT.sub("", key).lower() in ("x", "images", "inputs"),
        lambda key: np.ndim(stacks[key]) > 1,  # and so no file names or ids
        lambda key: split_of(key) == "train",
    ]
    keys = list(stacks)
    for sign in signs:
        keys = list(filter(sign, keys)) or keys
    return keys


def pixel_reader(
    stack: Array, key: str, value: Value, metadata: TensorMetadata, settings: Preprocessing
) -> PictureReader:
    """Raises ValueError unless the rows are pixels of 0 to 255 at the input's size."""
    from litelower.tools.media.pictures import PictureReader

    pictures = PictureReader(value, metadata, settings.mean, settings.std, settings.bgr)
    if squeezed(stack.shape[1:]) != squeezed(pictures.shape) or stack.dtype.kind not in "iuf":
        raise ValueError(
            f"{key!r} is {stack.dtype.name} {brackets(stack.shape)}, but the pictures must be "
            f"{brackets(pictures.shape)} each"
        )
    if (low := stack.min()) < 0 or (high := stack.max()) > 255 or 0 < high <= 1:
        raise ValueError(
            f"{key!r} runs from {low:.3g} to {stack.max():.3g}, but --mean, --std and --bgr are "
            "for pixels of 0 to 255; leave them out for an array that is prepared already"
        )
    return pictures

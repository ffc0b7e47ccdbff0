"""Turn a picture file into a model's input."""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from litelower.tools.media.encoding import describe_storage, to_stored
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import brackets, printable
from litelower_models.format.metadata import TensorMetadata
from litelower_models.graph import Array

log = logging.getLogger("litelower")

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# The real ranges that people scale 0..255 to. An 8-bit input that spans one of them stores pixels.
_USUAL_RANGES = ((0, 1), (-1, 1), (0, 255), (-128, 127))
_ASK = (
    "the model does not say how its pixels are normalised; give --mean and --std for "
    "(pixel - mean) / std, such as --mean 127.5 --std 127.5 for -1..1, --mean 0 --std 255 for "
    "0..1, or --mean 0 --std 1 for 0..255"
)


class PictureReader:
    """Raises ValueError if the input is no picture, or if its normalisation cannot be known."""

    def __init__(
        self,
        value: Value,
        metadata: TensorMetadata,
        mean: Sequence[float] = (),
        std: Sequence[float] = (),
        bgr: bool = False,
    ) -> None:
        self._value = value
        self._height, self._width, channels, self._is_planar = _geometry(value)
        self.shape = (self._height, self._width, channels)
        self._mode = _MODES[channels]
        if bgr and channels == 1:
            raise ValueError("--bgr needs a colour input, but the model takes grey pictures")
        self._order = [2, 1, 0, 3][:channels] if bgr else list(range(channels))
        origin = "from --mean and --std" if mean or std else "from the model's metadata"
        if not (mean or std):
            mean, std = metadata.mean, metadata.std
        elif std and max(std) < 1:
            raise ValueError("--mean and --std are in pixel units, 0 to 255; multiply yours by 255")
        self._normalisation = None
        if mean or std:
            self._normalisation = _per_channel(mean or [0], std or [1], channels)
            formula = f"(pixel - {_numbers(mean or [0])}) / {_numbers(std or [1])}"
            scaling = f"{formula} {origin}, {describe_storage(value)}"
        elif _stores_pixels(value):
            shift = " minus 128" if value.type == "int8" else ""
            scaling = f"pixels{shift} as {value.type}, assumed because they fill the input's range"
        else:
            raise ValueError(_ASK)
        colours = "grey" if channels == 1 else "".join(self._mode[i] for i in self._order)
        layout = ", channels first" if self._is_planar else ""
        self.description = f"stretched to {self._width}x{self._height} {colours}{layout}; {scaling}"

    def __call__(self, path: Path) -> Array:
        """A batch is filled with copies."""
        picture = open_picture(path, self._mode).resize(
            (self._width, self._height), Image.Resampling.BILINEAR
        )
        return self.from_pixels(np.asarray(picture))

    def from_pixels(self, pixels: Array) -> Array:
        """From [height, width, channels] at the input's size, red first, in 0..255."""
        pixels = np.asarray(pixels, np.float32).reshape(self.shape)[..., self._order]
        value = self._value
        if self._normalisation is None:
            stored = (pixels + np.iinfo(value.dtype).min).astype(value.dtype)
        else:
            mean, std = self._normalisation
            stored = to_stored((pixels - mean) / std, value)
        stored = stored.transpose(2, 0, 1) if self._is_planar else stored
        return np.resize(stored, value.shape)


def picture_size(inputs: Sequence[Value]) -> tuple[int, int] | None:
    """The width and height of the first input that can be a picture."""
    for value in inputs:
        with suppress(ValueError):
            height, width, *_ = _geometry(value)
            return width, height
    return None


def _geometry(value: Value) -> tuple[int, int, int, bool]:
    """Height, width, channels, and whether the channels come first."""
    shape = value.shape[1:] if value.rank == 4 else value.shape
    shape = (*shape, 1) if len(shape) == 2 else shape
    is_planar = len(shape) == 3 and (shape[2] not in _MODES or shape[0] == 1 < shape[2] == shape[1])
    if len(shape) == 3 and value.dtype.kind in "fiu":
        height, width, channels = (*shape[1:], shape[0]) if is_planar else shape
        if channels in _MODES and min(height, width) > 1:
            return height, width, channels, is_planar and channels > 1
    if -1 in (value.tensor.shape_signature or ())[1:] and not value.resized:
        raise ValueError("the model leaves its input size open; choose one with --input-shape")
    raise ValueError(
        f"the model's input, {value.type} {brackets(value.shape)}, is not a picture of 1, 3 or 4 "
        "channels; give it an .npy file"
    )


def _stores_pixels(value: Value) -> bool:
    if value.type not in ("uint8", "int8"):
        return False
    if value.quant is None:
        return True
    low = (np.iinfo(value.dtype).min - value.quant.zero_point) * value.quant.scale
    high = low + 255 * value.quant.scale
    return any(max(abs(low - a), abs(high - b)) < 0.02 * (b - a) for a, b in _USUAL_RANGES)


def _per_channel(mean: Sequence[float], std: Sequence[float], channels: int) -> tuple[Array, Array]:
    for name, numbers in (("mean", mean), ("std", std)):
        if len(numbers) not in (1, channels):
            message = (
                f"the {name} has {len(numbers)} numbers, but the input has {channels} channels"
            )
            raise ValueError(message)
    if not all(map(math.isfinite, (*mean, *std))) or min(std) <= 0:
        raise ValueError("the mean must be finite, and the std finite and positive")
    return np.array(mean, np.float32), np.array(std, np.float32)


def _numbers(values: Sequence[float]) -> str:
    return f"{values[0]:g}" if len(values) == 1 else brackets([f"{value:g}" for value in values])


def open_picture(path: Path, mode: str) -> Image.Image:
    """Upright, in 8 bits, and on white where it is transparent and `mode` is not."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            picture = ImageOps.exif_transpose(file)
            assert picture is not None
            # The further frames of a camera's JPEG are previews and depth maps.
            if file.format != "MPO" and (frames := getattr(file, "n_frames", 1)) > 1:
                log.warning("%s: only the first of %d frames is used", printable(str(path)), frames)
    except UnidentifiedImageError:
        raise ValueError(
            "this is not a picture in a form that can be decoded, as HEIC and colour TIFFs of 32 "
            "bits are not; save it as PNG or JPEG"
        ) from None
    except (Image.DecompressionBombError, SyntaxError, EOFError) as error:
        raise ValueError(str(error)) from None
    if picture.mode[0] in "IF":  # which `convert` would clip
        picture = _narrowed(np.asarray(picture), printable(str(path)))
    if picture.has_transparency_data and mode != "RGBA":
        paper = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(paper, picture.convert("RGBA"))
    return picture.convert(mode)


def _narrowed(samples: Array, name: str) -> Image.Image:
    """In 8 bits. A file of 32-bit numbers does not say which is white, so its brightest decides."""
    low, high = samples.min().item(), samples.max().item()
    whites = (1, 255) if samples.dtype.kind == "f" else (255, 65535)
    # Filters overshoot a little.
    white = next((w for w in whites if -0.02 * w <= low and high <= 1.02 * w), None)
    if white is None:
        raise ValueError(
            f"its pixels run from {low:g} to {high:g}, so black and white are unknown; scale them "
            f"to 0..{whites[0]} or 0..{whites[1]}, or give the model's input as an .npy file"
        )
    if high and (white, samples.itemsize) != (65535, 2):
        log.warning("%s: its pixels reach %g, so %d is taken for white", name, high, white)
    return Image.fromarray(np.rint(samples * (255 / white)).clip(0, 255).astype(np.uint8))

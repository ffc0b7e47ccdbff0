"""The colours and letters of drawn results."""

from __future__ import annotations

import colorsys
from functools import cache

from PIL import ImageFont

from litelower.render.words import shortened

Colour = tuple[int, int, int]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_GOLDEN_RATIO = 0.618034


def colour_of(index: int) -> Colour:
    """A class has the same colour in every picture, and neighbours are far apart."""
    saturation, value = ((0.85, 0.95), (0.6, 1.0), (0.95, 0.72))[index % 3]
    red, green, blue = colorsys.hsv_to_rgb((0.35 + index * _GOLDEN_RATIO) % 1, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)


def ink_on(colour: Colour) -> str:
    red, green, blue = colour
    return "black" if 0.299 * red + 0.587 * green + 0.114 * blue > 140 else "white"


@cache
def font(size: int) -> Font:
    return ImageFont.load_default(size)


def class_name(index: int, label: str | None) -> str:
    """Pillow's font has few letters beyond ASCII, so other names also get their number."""
    if not label:
        return f"class {index}"
    name = shortened(label, 32).replace("…", "...")
    return name if name.isascii() else f"{name} (class {index})"

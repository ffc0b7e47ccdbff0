"""Boxes, masks and legends on the picture that a model was given."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from litelower.render.drawing.style import Colour, class_name, colour_of, font, ink_on
from litelower.tools.media.labels import is_background
from litelower.tools.media.masks import Mask
from litelower.tools.media.ranking import Prediction
from litelower_models.graph import Array

_MOST_LEGEND_LINES = 12
_MASK_OPACITY = 150

_Line = tuple[Colour | None, str]


def draw_boxes(
    picture: Image.Image, detections: Sequence[Prediction], min_score: float
) -> Image.Image:
    shown = [d for d in detections if d.score >= min_score and np.isfinite(d.box or np.nan).all()]
    if not shown:
        lines: list[_Line] = [(None, f"nothing scores {min_score:g} or more")]
        lines += [(None, f"best: {_caption(best)}") for best in detections[:1]]
        return _with_legend(picture, lines)
    pen, size = ImageDraw.Draw(picture), _letter_size(picture)
    width, height = picture.size
    frames = []
    for detection in shown:
        top, left, bottom, right = np.clip(detection.box or (), 0, 1)
        left, right = sorted((round(left * (width - 1)), round(right * (width - 1))))
        top, bottom = sorted((round(top * (height - 1)), round(bottom * (height - 1))))
        frames.append((left, top, right, bottom))
    for detection, frame in reversed(list(zip(shown, frames, strict=True))):
        pen.rectangle(frame, outline=colour_of(detection.index), width=max(2, size // 6))
    tags: list[tuple[float, float, float, float]] = []
    for detection, (left, top, _, bottom) in zip(shown, frames, strict=True):
        text, colour, tall = _caption(detection), colour_of(detection.index), round(1.35 * size)
        wide = pen.textlength(text, font(size)) + size / 2
        x = max(0, min(left, width - wide))
        # Above the box, or else the first place inside it that no better box's tag has.
        places = [y for y in range(top - tall, max(bottom - tall, top) + 1, tall) if y >= 0]
        free = (y for y in places if not any(_overlap((x, y, x + wide, y + tall), t) for t in tags))
        y = next(free, places[0])
        tags.append((x, y, x + wide, y + tall))
        pen.rectangle(tags[-1], colour)
        pen.text((x + size / 4, y + tall / 2), text, ink_on(colour), font(size), "lm")
    return picture


def draw_mask(picture: Image.Image, mask: Mask) -> Image.Image:
    """The background stays as it is: the class of that name, or class 0 where none has a name."""
    shares, lines = mask.shares, list[_Line]()
    palette = np.zeros((max(each.index for each in shares) + 1, 4), np.uint8)
    for each in shares:
        is_clear = is_background(each.label) if each.label else not each.index
        colour = None if is_clear else colour_of(each.index)
        palette[each.index] = (*colour, _MASK_OPACITY) if colour else 0
        share = f"{each.share:.1%}" if each.share >= 0.001 else "<0.1%"
        lines.append((colour, f"{class_name(each.index, each.label)}: {share}"))
    layer = Image.fromarray(palette[mask.classes]).resize(picture.size, Image.Resampling.NEAREST)
    picture.paste(layer, mask=layer)
    pixels = np.asarray(layer).view(np.uint32)[..., 0]
    borders = (pixels != np.roll(pixels, 1, 0)) | (pixels != np.roll(pixels, 1, 1))
    borders[0] = borders[:, 0] = False
    picture.paste("white", mask=Image.fromarray(borders))  # for a mask in the picture's own colour
    return _with_legend(picture, lines, np.asarray(layer.getchannel("A")))


def draw_classes(picture: Image.Image, predictions: Sequence[Prediction]) -> Image.Image:
    return _with_legend(picture, [(None, _caption(each)) for each in predictions])


def _caption(prediction: Prediction) -> str:
    return f"{class_name(prediction.index, prediction.label)} {prediction.score:.2f}"


def _overlap(a: Sequence[float], b: Sequence[float]) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def _letter_size(picture: Image.Image) -> int:
    return max(10, min(picture.size) // 32)


def _with_legend(
    picture: Image.Image, lines: Sequence[_Line], coloured: Array | None = None
) -> Image.Image:
    """It goes in the corner where it hides least of what is `coloured`."""
    pen, size, (width, height) = (
        ImageDraw.Draw(picture, "RGBA"),
        _letter_size(picture),
        picture.size,
    )
    step, margin = round(1.4 * size), size // 2
    most = max(2, min(_MOST_LEGEND_LINES, height // 2 // step))
    if len(lines) > most:
        lines = [*lines[: most - 1], (None, f"and {len(lines) - most + 1} more")]
    indent = step * any(colour for colour, _ in lines)
    wide = round(max(pen.textlength(text, font(size)) for _, text in lines)) + indent + 2 * margin
    tall = len(lines) * step + margin
    corners = [(x, y) for y in (0, max(0, height - tall)) for x in (0, max(0, width - wide))]
    if coloured is not None:
        corners.sort(key=lambda at: coloured[at[1] : at[1] + tall, at[0] : at[0] + wide].sum())
    left, top = corners[0]
    pen.rectangle((left, top, left + wide, top + tall), (255, 255, 255, 225))
    for place, (colour, text) in enumerate(lines):
        x, y = left + margin, top + margin / 2 + (place + 0.5) * step
        if colour:
            pen.rectangle((x, y - size / 2, x + size, y + size / 2), colour)
        pen.text((x + indent, y), text, "black", font(size), "lm")
    return picture

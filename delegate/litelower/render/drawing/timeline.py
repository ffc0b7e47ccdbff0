"""A sound's waveform, above the score of each class that was heard, over time."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from litelower.render.drawing.style import class_name, colour_of, font
from litelower.render.results import clock
from litelower.render.words import shortened
from litelower.tools.media.sounds import envelope
from litelower.tools.media.timelines import Timeline
from litelower_models.graph import Array

_WIDTH, _ROW, _WAVE, _MARGIN, _LETTERS = 1000, 34, 80, 16, 14
_MOST_ROWS, _USUAL_ROWS = 16, 6
_TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)  # in seconds


def draw_timeline(timeline: Timeline, sound: Path) -> Image.Image:
    scores, letters = _as_shares(timeline.scores), font(_LETTERS)
    best, seconds = scores.argmax(1), float(timeline.times[-1])
    classes = _rows(scores, best)
    names = [class_name(index, timeline.labels.get(index)) for index in classes]
    left = round(max(map(letters.getlength, names))) + 2 * _MARGIN
    wave_top = 2 * _MARGIN + _LETTERS
    top = wave_top + _WAVE + _MARGIN // 2
    bottom = top + _ROW * len(classes)
    picture = Image.new("RGB", (left + _WIDTH + 2 * _MARGIN, bottom + 3 * _MARGIN), "white")
    pen = ImageDraw.Draw(picture)
    pen.text((left, _MARGIN), shortened(sound.name, 60), "black", letters)
    key = "a bar's height is the score; full colour marks the best class"
    pen.text((left + _WIDTH, _MARGIN), key, "grey", letters, "ra")

    tick = next((each for each in _TICKS if seconds / each <= 12), seconds // 36000 * 3600)
    for time in np.arange(0, seconds + tick / 1000, tick).tolist():
        x = left + time / seconds * _WIDTH
        pen.line((x, wave_top, x, bottom + 4), "#e4e4e4")
        pen.text((x, bottom + 8), clock(time, int(tick < 1)), "black", letters, "ma")

    peaks, middle = envelope(sound, _WIDTH), wave_top + _WAVE / 2
    for x, reach in enumerate((peaks / (peaks.max() or 1) * _WAVE / 2).tolist(), left):
        pen.line((x, middle - reach, x, middle + reach), "#667085")

    # A column shows the highest of its windows, so that a short event in a long sound stays.
    columns = np.arange(_WIDTH) / _WIDTH * seconds
    firsts = np.searchsorted(timeline.times, columns, "right") - 1
    for row, (index, name) in enumerate(zip(classes, names, strict=True)):
        floor, strong = top + (row + 1) * _ROW, colour_of(index)
        pale = tuple((part + 2 * 255) // 3 for part in strong)
        heights = np.maximum.reduceat(scores[:, index], firsts) * (_ROW - 4)
        wins = np.maximum.reduceat(best == index, firsts)
        for x, (height, is_best) in enumerate(zip(heights.tolist(), wins, strict=True), left):
            if height >= 1:
                pen.line((x, floor - height, x, floor), strong if is_best else pale)
        pen.line((left, floor, left + _WIDTH, floor), "#b0b0b0")
        pen.text((left - _MARGIN, floor - _ROW / 2), name, "black", letters, "rm")
    return picture


def _as_shares(scores: Array) -> Array:
    """Logits become probabilities."""
    scores = np.nan_to_num(scores.astype(np.float32))
    if scores.min() >= 0 and scores.max() <= 1:
        return scores
    powers = np.exp(scores - scores.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))


def _rows(scores: Array, best: Array) -> list[int]:
    """The classes that were best for longest, in order of first hearing, then the runners-up."""
    winners, firsts, counts = np.unique(best, return_index=True, return_counts=True)
    kept = np.argsort(-counts, kind="stable")[:_MOST_ROWS]
    rows: list[int] = winners[kept[np.argsort(firsts[kept])]].tolist()
    peaks = scores.max(0)
    others = (i for i in np.argsort(-peaks).tolist() if i not in rows and peaks[i] >= 0.1)
    return [*rows, *others][: max(len(rows), _USUAL_ROWS)]

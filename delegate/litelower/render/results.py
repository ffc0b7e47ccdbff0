"""What a model answered, for a terminal and as JSON."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from litelower.render.terminal import indented, table
from litelower.render.words import shortened
from litelower.tools.media.encoding import to_real
from litelower.tools.media.ranking import Prediction
from litelower.tools.media.timelines import Timeline
from litelower.tools.run_files import FileResult
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import brackets, printable
from litelower_models.graph import Array

_MOST_VALUES_IN_TEXT = 10
_MOST_VALUES_IN_JSON = 4096


def result_text(
    result: FileResult, title: str, outputs: Mapping[str, Value], *, ranked: bool
) -> Iterator[RenderableType]:
    """Each output's best classes if it is `ranked`, and otherwise a summary of its numbers."""
    yield Text(printable(title), "bold")
    predictions = result.predictions if ranked else ()
    best = {name: list(group) for name, group in groupby(predictions, lambda p: p.output)}
    has_boxes = any(prediction.box for prediction in predictions)
    mask = result.mask if ranked else None
    if (timeline := result.timeline) and len(timeline.scores) > 1:
        yield indented(_stretches(timeline))
        yield indented(Text("over the whole sound", "dim"))
    for name, array in result.outputs.items():
        if name in best:
            if len(result.outputs) > 1 and not has_boxes:
                yield indented(Text(shortened(name, 60), "dim"))
            yield indented(_ranking(best[name]))
        elif mask and mask.output == name:
            rows = (
                [Text(f"{each.share:.1%}"), *_class_cells(each.index, each.label, not place)]
                for place, each in enumerate(mask.shares)
            )
            yield indented(table([">share", "", ""], rows))
        elif not has_boxes:
            kind = f"  {outputs[name].type} {brackets(array.shape)}"
            kind += ", shown dequantized" if outputs[name].quant else ""
            yield indented(Text.assemble(shortened(name, 60), (kind, "dim")))
            yield indented(indented(Text(_numbers(to_real(array, outputs[name])))))


def clock(seconds: float, decimals: int = 1) -> str:
    """As in 0:07.5 or 1:02:07.5."""
    minutes, rest = divmod(round(seconds, decimals), 60)
    start = f"{minutes:.0f}" if minutes < 60 else f"{minutes // 60:.0f}:{minutes % 60:02.0f}"
    return f"{start}:{rest:0{2 + decimals + bool(decimals)}.{decimals}f}"


def _stretches(timeline: Timeline) -> RenderableType:
    decimals = 1 if timeline.times[1] >= 0.5 else 3
    rows: Iterator[list[str | Text]] = (
        [
            f"{clock(each.start, decimals)} to {clock(each.end, decimals)}",
            f"{each.score:.4f}",
            *_class_cells(each.index, each.label, True),
        ]
        for each in timeline.stretches
    )
    return table(["", ">", "", ""], rows, show_header=False)


def _class_cells(index: int, label: str | None, is_best: bool) -> list[Text]:
    name = Text(printable(label or f"class {index}"), "green" * is_best)
    return [name, Text(f"class {index}" if label else "", "dim")]


def _ranking(predictions: Sequence[Prediction]) -> RenderableType:
    rows = []
    for place, prediction in enumerate(predictions):
        is_best = not place or prediction.row != predictions[place - 1].row
        name = Text(printable(prediction.label or f"class {prediction.index}"), "green" * is_best)
        notes = [] if prediction.row is None else [f"row {prediction.row}"]
        notes += [f"class {prediction.index}"] if prediction.label else []
        if prediction.box:
            top, left, bottom, right = prediction.box
            notes.append(f"x {left:.2f} to {right:.2f}, y {top:.2f} to {bottom:.2f}")
        rows.append([Text(f"{prediction.score:.4f}"), name, Text(", ".join(notes), "dim")])
    return table([">", "", ""], rows, show_header=False)


def _numbers(real: Array) -> str:
    first = real.ravel()[:_MOST_VALUES_IN_TEXT].tolist()
    text = " ".join(f"{v:.5g}" if isinstance(v, float | complex) else str(v) for v in first)
    if real.size > len(first):
        text += " ...  " + ", ".join(f"{key} {v:.5g}" for key, v in _statistics(real).items())
    return text or "empty"


def _statistics(real: Array) -> dict[str, float]:
    if not real.size or real.dtype.kind not in "biuf":
        return {}
    with np.errstate(all="ignore"):
        mean = float(real.mean(dtype=np.float64))
    return {"min": float(real.min()), "mean": mean, "max": float(real.max())}


def result_data(result: FileResult, outputs: Mapping[str, Value]) -> dict[str, Any]:
    """Numbers are dequantized. Only small outputs list their values."""
    entries = []
    for name, array in result.outputs.items():
        real = to_real(array, outputs[name])
        entry = {
            "name": name,
            "type": outputs[name].type,
            "shape": array.shape,
            **_statistics(real),
        }
        entries.append(
            entry | {"values": real.tolist() if real.size <= _MOST_VALUES_IN_JSON else None}
        )
    return {
        "files": list(map(str, result.files)),
        "outputs": entries,
        "predictions": list(map(asdict, result.predictions)),
        "mask": result.mask and list(map(asdict, result.mask.shares)),
        "timeline": result.timeline and list(map(asdict, result.timeline.stretches)),
        "error": result.error and str(result.error),
    }

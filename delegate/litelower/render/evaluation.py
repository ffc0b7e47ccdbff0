"""What `evaluate` found, for a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from litelower.render.terminal import heading, indented, table
from litelower.render.words import counted, shortened
from litelower.tools.evaluate.result import Evaluation, ModelAccuracy, class_title
from litelower_models.diagnostics import printable

_MOST_CLASSES, _MOST_SAMPLES, _LONGEST_LABEL = 5, 10, 40
_SIGNIFICANT = 0.05


def evaluation_text(evaluation: Evaluation, *, is_whole: bool) -> Iterator[RenderableType]:
    models = evaluation.models
    classes = f"{len(models[0].classes):,} class{'es' * (len(models[0].classes) > 1)}"
    left_out = f", without {len(evaluation.errors):,} that cannot be read" * bool(evaluation.errors)
    yield Text(f"{counted(evaluation.samples, 'sample')} of {classes}{left_out}", "bold")
    headings = ["model", ">top-1", "95% interval", ">top-5", "95% interval"]
    rows: Iterator[list[str | Text]] = (
        [each.model, *_share(each.top1, each.top1_interval), *_share(each.top5, each.top5_interval)]
        for each in models
    )
    yield indented(table(headings, rows))
    for each in models:
        yield from _worst_classes(each, len(models) > 1, None if is_whole else _MOST_CLASSES)
    if len(models) > 1:
        yield from _differences(evaluation, None if is_whole else _MOST_SAMPLES)


def _share(share: float, interval: tuple[float, float]) -> list[Text]:
    return [Text(f"{share:.2%}", "bold"), Text("{:.1%} to {:.1%}".format(*interval), "dim")]


def _worst_classes(
    model: ModelAccuracy, is_named: bool, most: int | None
) -> Iterator[RenderableType]:
    if classes := [each for each in model.classes if each.mistaken_for or most is None][:most]:
        yield heading("Worst classes" + f" of {printable(model.model)}" * is_named)
        rows = (
            [
                shortened(class_title(each.index, each.label), _LONGEST_LABEL),
                f"{each.top1:.1%}",
                f"{each.correct:,} of {each.samples:,}",
                f"{shortened(each.mistaken_for, _LONGEST_LABEL)} ({each.mistaken_count:,})"
                if each.mistaken_for
                else "",
            ]
            for each in classes
        )
        yield indented(table(["class", ">top-1", ">right", "most often taken for"], rows))


def _differences(evaluation: Evaluation, most: int | None) -> Iterator[RenderableType]:
    models, parted = evaluation.models, evaluation.disagreements
    if not parted:
        yield heading("The models agree on every sample")
        return
    yield heading(f"The models part on {counted(len(parted), 'sample')}")
    for each in models:
        if pair := each.against_first:
            verdict = "more than chance" if pair.p_value < _SIGNIFICANT else "could be chance"
            line = f"{each.model} gains {pair.gained:,} and loses {pair.lost:,} against "
            line += f"{models[0].model}: {verdict} (p = {pair.p_value:.2g})"
            yield indented(Text(printable(line)))
    # Those on which all are wrong say least.
    shown = sorted(parted, key=lambda each: not any(c.is_right for c in each.choices))[:most]
    rows: Iterator[list[str | Text]] = (
        [
            each.source,
            shortened(each.truth, _LONGEST_LABEL),
            *(
                Text(
                    f"{shortened(class_title(c.index, c.label), _LONGEST_LABEL)} {c.score:.2f}",
                    "green" if c.is_right else "red",
                )
                for c in each.choices
            ),
        ]
        for each in shown
    )
    yield indented(table(["sample", "truth", *(printable(each.model) for each in models)], rows))
    if len(shown) < len(parted):
        yield indented(Text(f"and {len(parted) - len(shown):,} more; --all lists them", "dim"))

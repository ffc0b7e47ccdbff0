"""`litelower evaluate`."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from litelower.cli import options
from litelower.cli.errors import FAILED, UNUSABLE, fail
from litelower.cli.run import LabelOffsetOption, LabelsOption, SignatureOption


class ClassesAre(StrEnum):
    names = "names"
    numbers = "numbers"


def evaluate(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="MODEL [MODEL...] DATA",
            help="Classifiers, then a folder with a subfolder for each class, a CSV of files and "
            "labels, or an .npz of inputs and labels.",
        ),
    ],
    min_accuracy: Annotated[
        str | None,
        typer.Option(
            "--min-accuracy",
            metavar="X",
            help="Fail if a model's top-1 is below X, as 0.95 or 95%.",
        ),
    ] = None,
    labels: LabelsOption = None,
    label_offset: LabelOffsetOption = None,
    classes: Annotated[
        ClassesAre | None,
        typer.Option("--classes", help="What the data's classes are, where both would fit."),
    ] = None,
    scores: Annotated[
        str | None, typer.Option("--scores", metavar="OUTPUT", help="The output with the scores.")
    ] = None,
    is_whole: Annotated[
        bool, typer.Option("--all", help="List every class, and every sample where models part.")
    ] = False,
    mean: options.MeanOption = None,
    std: options.StdOption = None,
    bgr: options.BgrOption = False,
    sample_rate: options.SampleRateOption = None,
    signature: SignatureOption = None,
    backends: options.BackendsOption = None,
    input_shape: options.InputShapeOption = None,
    threads: options.ThreadsOption = 1,
    format: options.FormatOption = options.Format.text,
) -> None:
    """Measure the accuracy of classifiers on labelled data."""
    from litelower.cli.output import complain, progress, remark, show, show_json
    from litelower.render.evaluation import evaluation_text
    from litelower.tools.evaluate import evaluate as measure

    least = 0 if min_accuracy is None else _parse_accuracy(min_accuracy)
    if len(paths) < 2:
        fail("give one or more models, and then the labelled data")
    with progress("evaluating") as update:
        result = measure(
            paths[:-1],
            paths[-1],
            labels=labels,
            label_offset=label_offset,
            classes=classes.value if classes else None,
            scores=scores,
            preprocessing=options.parse_preprocessing(mean, std, bgr, sample_rate),
            signature=signature,
            backends=options.parse_backends(backends),
            input_shapes=options.parse_input_shapes(input_shape),
            num_threads=threads,
            progress=update,
        )
    for each in result.models:
        for kind, description in each.preprocessing.items():
            remark(f"{kind}s{f' for {each.model}' * (len(paths) > 2)}: {description}")
    if format is options.Format.json:
        show_json(result.as_dict())
    else:
        show(*evaluation_text(result, is_whole=is_whole))
    for source, error in result.errors:
        complain(f"{source}: {error}")
    failing = [each for each in result.models if each.top1 < least]
    for each in failing:
        found = f"{each.top1:.2%} ({each.correct:,} of {each.samples:,})"
        complain(f"the top-1 accuracy of {each.model} is {found}, below {100 * least:g}%")
    raise typer.Exit(UNUSABLE if result.errors else FAILED if failing else 0)


def _parse_accuracy(text: str) -> float:
    """A number above 1 can only be a percentage."""
    from decimal import Decimal

    try:
        number = Decimal(text.strip().removesuffix("%"))
        share = float(number / 100 if "%" in text or number > 1 else number)
    except ArithmeticError:
        share = -1
    if not 0 <= share <= 1:
        message = f"{text!r} is not an accuracy such as 0.95 or 95%"
        raise typer.BadParameter(message, param_hint="--min-accuracy")
    return share

"""`evaluate`: how often classifiers are right on labelled data, and where they part."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

from litelower.planning.plan import InputShapes
from litelower.planning.registry import Backends
from litelower.tools.evaluate.classes import Reading
from litelower.tools.evaluate.contender import Contender
from litelower.tools.evaluate.labelled import DataSource, LabelledData, read_labelled
from litelower.tools.evaluate.result import Answer, Choice, Disagreement, Evaluation, summarise
from litelower.tools.media.labels import LabelSource, label_content
from litelower.tools.media.ranking import Ranker
from litelower.tools.media.samples import Preprocessing, count_calls
from litelower.tools.workload import load_for_work
from litelower_lowering.ir.steps import Graph
from litelower_models.diagnostics import ModelError
from litelower_models.format.metadata import Metadata
from litelower_models.format.reader import ModelSource, read_model


def evaluate(
    models: ModelSource | Sequence[ModelSource],
    data: DataSource,
    *,
    labels: LabelSource | None = None,
    label_offset: int | None = None,
    classes: Reading | None = None,
    scores: str | None = None,
    preprocessing: Preprocessing | None = None,
    signature: str | None = None,
    backends: Backends | None = None,
    input_shapes: InputShapes | None = None,
    num_threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Measure models on a folder of classes, a CSV of files and labels, or arrays and labels.

    What is ambiguous raises ValueError before anything runs. A file that cannot be read counts for
    no model, and is listed in `errors`. `progress` gets the samples done and their total.
    """
    sources = cast(Sequence[ModelSource], models if isinstance(models, list | tuple) else [models])
    if not sources:
        raise ValueError("there is no model to evaluate")
    if classes not in (None, "names", "numbers"):
        raise ValueError(f"classes must be 'names' or 'numbers', not {classes!r}")
    labelled, settings = read_labelled(data), preprocessing or Preprocessing()
    label_file = label_content(labels)
    total = len(labelled.truths)

    def calls(graph: Graph, metadata: Metadata) -> int:
        files = labelled.found.files
        return count_calls(files, settings, graph, metadata) if files else total

    contenders = []
    for position, source in enumerate(sources):
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else f"model {position}"
        parsed = read_model(source)
        try:
            entry = load_for_work(parsed, calls, signature, backends, input_shapes, num_threads)
            # A model's own labels are numbered as its classes are, whatever the data's numbers.
            shift = None if label_file is None else label_offset
            names = entry.model.output_names
            ranker = Ranker(parsed, entry.graph, names, entry.metadata, label_file, shift)
            choices = (scores, label_offset or 0, classes)
            contenders.append(Contender(name, entry, ranker, labelled, settings, *choices))
            labelled.found.skipped.clear()  # they have been remarked on
        except ValueError as error:
            if isinstance(error, ModelError) or len(sources) == 1:
                raise
            raise ValueError(f"{name}: {error}") from None

    answered, errors = dict[int, list[Answer]](), []
    for sample in range(total):
        try:
            answered[sample] = [contender.answer(sample) for contender in contenders]
        except ModelError:
            raise
        except (OSError, ValueError) as error:
            errors.append((labelled.source(sample), getattr(error, "strerror", None) or str(error)))
        if progress:
            progress(sample + 1, total)
    if not answered:
        raise ValueError(f"none of the {total} samples can be used; {': '.join(errors[0])}")

    columns, results = list(zip(*answered.values(), strict=True)), []
    for place, (each, answers) in enumerate(zip(contenders, columns, strict=True)):
        each.warn_of_mistakes(answers)
        first, details = columns[0] if place else None, (each.class_count, each.preprocessing)
        results.append(summarise(each.name, answers, first, each.labels, *details))
    parted = list(_disagreements(contenders, labelled, answered))
    return Evaluation(len(answered), results, parted, errors)


def _disagreements(
    contenders: Sequence[Contender], data: LabelledData, answered: Mapping[int, Sequence[Answer]]
) -> Iterator[Disagreement]:
    """Models that number their classes differently are compared by label."""
    are_alike = all(each.classes == contenders[0].classes for each in contenders)
    for sample, answers in answered.items():
        choices = [
            Choice(answer.index, each.labels.get(answer.index), answer.score, not answer.place)
            for each, answer in zip(contenders, answers, strict=True)
        ]
        said = {c.is_right or (str(c.index) if are_alike else c.label) for c in choices}
        if len(said) > 1:
            truth = contenders[0].labels.get(answers[0].truth) or data.truths[sample]
            yield Disagreement(data.source(sample), truth, choices)

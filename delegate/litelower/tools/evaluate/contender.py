"""One model, made ready to answer the labelled samples."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence

import numpy as np

from litelower.tools.evaluate.archives import StackReader
from litelower.tools.evaluate.classes import Reading, match_classes
from litelower.tools.evaluate.labelled import LabelledData
from litelower.tools.evaluate.result import Answer
from litelower.tools.media.ranking import Ranker
from litelower.tools.media.samples import Preprocessing, Samples
from litelower.tools.run_files import run_sample
from litelower.tools.workload import LoadedEntry
from litelower_models.diagnostics import brackets, printable

log = logging.getLogger("litelower")


class Contender:
    """Raises ValueError if the model is no classifier, or does not fit the data."""

    def __init__(
        self,
        name: str,
        entry: LoadedEntry,
        ranker: Ranker,
        data: LabelledData,
        settings: Preprocessing,
        scores: str | None,
        offset: int,
        reading: Reading | None,
    ) -> None:
        self.name, self._model, self._ranker, self._data = name, entry.model, ranker, data
        self._position = _scores_position(entry, ranker, scores)
        self.labels = ranker.labels[self._position]
        self.class_count = ranker.class_counts[self._position]
        self.classes = match_classes(
            list(dict.fromkeys(data.truths)),
            self.labels,
            self.class_count,
            offset=offset,
            reading=reading or ("numbers" if data.are_numbers else None),
            noun=data.noun,
        )
        inputs, files = entry.model.inputs, data.found.files
        if data.stacks:
            self._rows = StackReader(data.stacks, inputs, entry.metadata, settings)
            self.preprocessing = {"array": self._rows.description}
            return
        if len(inputs) > 1 and any(file.suffix.lower() == ".npy" for file in files):
            raise ValueError(f"the model takes {list(inputs)}; give an .npz file for each sample")
        self._samples = Samples(
            data.found, inputs, entry.metadata, settings, entry.graph, entry.signature
        )
        self.preprocessing = {str(kind): text for kind, text in self._samples.descriptions.items()}

    def answer(self, sample: int) -> Answer:
        """Of equal scores the first wins, as with `argmax`."""
        data = self._data
        if data.stacks:
            results, weights = run_sample(self._model, [(self._rows(sample), 1)])
        else:
            calls = self._samples.stream([data.found.files[sample]])
            results, weights = run_sample(self._model, calls)
        rows = self._ranker.scores(self._position, results, weights)
        if len(rows) > 1 and not data.stacks and (rows.argmax(1) != rows[0].argmax()).any():
            raise ValueError("it is a batch of different samples, but has one label")
        scores, truth = rows[0], self.classes[data.truths[sample]]
        if np.isnan(scores).any():
            return Answer(truth, -1, math.nan, math.inf)
        place = (scores > scores[truth]).sum() + (scores[:truth] == scores[truth]).sum()
        return Answer(truth, int(scores.argmax()), float(scores.max()), int(place))

    def warn_of_mistakes(self, answers: Sequence[Answer]) -> None:
        """Of what suggests a faulty model or setting, and not a weak model."""
        name = printable(self.name)
        if failed := sum(answer.index < 0 for answer in answers):
            log.warning("%s gives NaN for %d samples, which count as wrong", name, failed)
        for shift in (-1, 1) if self.class_count > 2 else ():
            shifted = sum(0 <= answer.index == answer.truth + shift for answer in answers)
            if shifted > max(4, len(answers) / 2):
                log.warning(
                    "%s answers the class %s the true one for %d samples; if the data's classes "
                    "are shifted, add %d to --label-offset",
                    name, "after" if shift > 0 else "before", shifted, shift,
                )  # fmt: skip


def _scores_position(entry: LoadedEntry, ranker: Ranker, wanted: str | None) -> int:
    names = entry.model.output_names
    candidates = {names[position]: position for position in ranker.class_counts}
    if not candidates:
        found = ", ".join(f"{v.type} {brackets(v.shape)}" for v in entry.graph.outputs)
        raise ValueError(
            f"accuracy needs a classifier's row of scores, but the model gives {found}"
        )
    if wanted is not None and wanted not in candidates:
        raise ValueError(f"no output {wanted!r} holds scores; these do: {list(candidates)}")
    if wanted is not None:
        return candidates[wanted]
    labelled = [position for position in candidates.values() if ranker.labels[position]]
    if len(fitting := labelled or list(candidates.values())) > 1:
        raise ValueError(f"the outputs {list(candidates)} could be scores; choose with --scores")
    return fitting[0]

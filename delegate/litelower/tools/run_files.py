"""`run_files`: a model on pictures, sounds, arrays and folders of them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from litelower.loading import LoadedModel
from litelower.planning.plan import InputShapes
from litelower.planning.registry import Backends
from litelower.runtime.random_inputs import random_inputs
from litelower.tools.media.finding import Kind, Paths, find_files
from litelower.tools.media.labels import LabelSource, label_content
from litelower.tools.media.masks import Mask
from litelower.tools.media.ranking import Prediction, Ranker
from litelower.tools.media.samples import Preprocessing, Samples, WeightedCalls, count_calls
from litelower.tools.media.timelines import Timeline
from litelower.tools.workload import load_for_work
from litelower_models.format.reader import ModelSource, read_model
from litelower_models.graph import Array


@dataclass(frozen=True)
class FileResult:
    files: tuple[Path, ...]  # none for random input, and several where each is one input
    # By name, as the model stores them. A sound of several windows adds a first axis.
    outputs: Mapping[str, Array] = field(default_factory=dict)
    predictions: Sequence[Prediction] = ()
    error: OSError | ValueError | None = None
    kind: Kind | None = None
    detections: Sequence[Prediction] | None = None  # a detector's, all of them
    mask: Mask | None = None
    timeline: Timeline | None = None

    @property
    def source(self) -> str:
        return " ".join(map(str, self.files))


@dataclass(frozen=True)
class FileRun:
    """Iterate over it to run the samples. Each starts from the model's initial state."""

    model: LoadedModel
    samples: Samples
    ranker: Ranker
    top: int
    random_call: list[Array] | None

    @property
    def preprocessing(self) -> dict[str, str]:
        """In words, for "picture" and "sound" where there are such files."""
        return {str(kind): text for kind, text in self.samples.descriptions.items()}

    def __len__(self) -> int:
        return len(self.samples.groups) or 1

    def __iter__(self) -> Iterator[FileResult]:
        if self.random_call is not None:
            yield self._run((), [(self.random_call, 1)])
        for files in self.samples.groups:
            try:
                yield self._run(files, self.samples.stream(files))
            except (OSError, ValueError) as error:
                yield FileResult(files, error=error)

    def _run(self, files: tuple[Path, ...], calls: WeightedCalls) -> FileResult:
        results, weights = run_sample(self.model, calls)
        arrays = results[0] if len(results) == 1 else map(np.stack, zip(*results, strict=True))
        ranker, kind = self.ranker, self.samples.kinds[files[0]] if files else None
        seconds, mask = self.samples.window_seconds, ranker.mask(results[0])
        return FileResult(
            files,
            dict(zip(self.model.outputs, arrays, strict=True)),
            ranker.rank(results, weights, self.top),
            kind=kind,
            detections=ranker.detections(results[0]) if ranker.detector else None,
            mask=mask if mask and (kind == "picture" or mask.labels) else None,
            timeline=ranker.timeline(results, weights, seconds) if kind == "sound" else None,
        )


def run_sample(
    model: LoadedModel, calls: WeightedCalls
) -> tuple[Sequence[list[Array]], Sequence[float]]:
    """Each call's outputs and weight, from the model's initial state."""
    model.reset()
    results, weights = zip(*((model(*inputs), weight) for inputs, weight in calls), strict=True)
    return results, weights


def run_files(
    model: ModelSource,
    paths: str | os.PathLike[str] | Paths = (),
    *,
    labels: LabelSource | None = None,
    label_offset: int | None = None,
    top: int = 5,
    preprocessing: Preprocessing | None = None,
    seed: int = 0,
    signature: str | None = None,
    backends: Backends | None = None,
    input_shapes: InputShapes | None = None,
    num_threads: int | None = None,
    fallback: bool = True,
) -> FileRun:
    """Load a model for files and folders, or for one seeded random input where there are none.

    What concerns every file raises here. A file that cannot be used gets a result with an `error`.
    """
    parsed, settings = read_model(model), preprocessing or Preprocessing()
    found = find_files([paths] if isinstance(paths, str | os.PathLike) else paths)
    label_file = label_content(labels)
    calls = partial(count_calls, found.files, settings)
    entry = load_for_work(parsed, calls, signature, backends, input_shapes, num_threads, fallback)
    loaded, graph, metadata = entry.model, entry.graph, entry.metadata
    return FileRun(
        model=loaded,
        samples=Samples(found, loaded.inputs, metadata, settings, graph, signature=entry.signature),
        ranker=Ranker(parsed, graph, list(loaded.outputs), metadata, label_file, label_offset),
        top=top,
        random_call=None if found.files else random_inputs(graph, seed),
    )

"""`run_files`: a model on pictures, sounds, arrays and folders of them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from litelower.loading import LoadedModel, load
from litelower.planning.plan import InputShapes
from litelower.planning.registry import BUILT_IN, Backends
from litelower.runtime.random_inputs import random_inputs
from litelower.tools.media.finding import Paths, find_files
from litelower.tools.media.ranking import Prediction, Ranker
from litelower.tools.media.samples import Preprocessing, Samples, WeightedCalls
from litelower_models.format.metadata import Metadata, read_metadata
from litelower_models.format.reader import ModelSource, read_model
from litelower_models.graph import Array

# Compiling takes about as long as this many calls lose without it: both grow with the model.
_CALLS_THAT_REPAY_COMPILING = 500


@dataclass(frozen=True)
class FileResult:
    files: tuple[Path, ...]  # none for random input, and several where each is one input
    # By name, as the model stores them. A sound of several windows adds a first axis.
    outputs: Mapping[str, Array] = field(default_factory=dict)
    predictions: Sequence[Prediction] = ()
    error: OSError | ValueError | None = None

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
        self.model.reset()
        results, weights = zip(*((self.model(*inputs), w) for inputs, w in calls), strict=True)
        arrays = results[0] if len(results) == 1 else map(np.stack, zip(*results, strict=True))
        outputs = dict(zip(self.model.outputs, arrays, strict=True))
        return FileResult(files, outputs, self.ranker.rank(results, weights, self.top))


def run_files(
    model: ModelSource,
    paths: str | os.PathLike[str] | Paths = (),
    *,
    labels: str | os.PathLike[str] | None = None,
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
    parsed = read_model(model)
    found = find_files([paths] if isinstance(paths, str | os.PathLike) else paths)
    label_file = None if labels is None else Path(labels).read_bytes()
    backends = backends_for(len(found.files)) if backends is None else backends
    subgraph = next((s.subgraph for s in parsed.signatures if s.key == signature), 0)
    if subgraph and input_shapes:
        raise ValueError(f"input shapes resize only the main subgraph, not {signature!r}")
    loaded = load(parsed, backends, input_shapes, num_threads, fallback)
    if signature is not None:
        loaded = loaded.signature(signature)
    graph = loaded.executor.plan.entries[subgraph]
    metadata = Metadata() if subgraph else read_metadata(parsed)
    return FileRun(
        model=loaded,
        samples=Samples(found, loaded.inputs, metadata, preprocessing or Preprocessing(), graph),
        ranker=Ranker(parsed, graph, list(loaded.outputs), metadata, label_file, label_offset),
        top=top,
        random_call=None if found.files else random_inputs(graph, seed),
    )


def backends_for(calls: int) -> Sequence[str] | None:
    """The default order, without `jit` where so few calls cannot repay its compile."""
    if calls >= _CALLS_THAT_REPAY_COMPILING:
        return None
    return [name for name in BUILT_IN if name != "jit"]

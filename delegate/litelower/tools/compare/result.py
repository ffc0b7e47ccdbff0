"""What `compare` found."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from litelower.tools.compare.cuts import Cut
from litelower.tools.damage import LayerDamage
from litelower.tools.media.arrays import write_arrays
from litelower.tools.tolerances import Difference
from litelower_models.files import write_atomically
from litelower_models.format.writer import write_model

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Divergence:
    """Where the two sides part. Between two files, the indices are those of the second."""

    node: int
    op: str
    name: str
    nodes: tuple[int, ...]  # the smallest subgraph that shows it; `node` is its last
    differences: Sequence[Difference]  # on that subgraph; none if one side cannot run it
    blamed: str | None  # the engine that `referee` contradicts
    referee: str | None
    cut: Cut = field(repr=False)

    def save(self, path: str | os.PathLike[str], inputs: Iterable[Path] = ()) -> tuple[Path, Path]:
        """Write the subgraph, and beside it an .npz file of its first call's inputs."""
        model, arrays, inputs = Path(path), Path(path).with_suffix(".npz"), list(inputs)
        if model == arrays:
            raise ValueError(f"{model} must end in .tflite")
        write_atomically(model, write_model(self.cut.model), inputs=inputs)
        write_arrays(arrays, {f"input{i}": x for i, x in enumerate(self.cut.calls[0])}, inputs)
        return model, arrays


@dataclass(frozen=True)
class Comparison:
    engines: tuple[str, str]
    agree: bool
    outputs: Sequence[Difference]
    divergence: Divergence | None = None
    notes: Sequence[str] = ()
    by_node: bool = False  # they agree node by node, though their outputs are further apart
    layers: Sequence[LayerDamage] = ()  # of a quantized model against a float one, the worst first

    def as_dict(self) -> dict[str, Any]:
        """What `--format json` writes."""
        place = None
        if self.divergence:
            place = {key: value for key, value in vars(self.divergence).items() if key != "cut"}
            place["differences"] = list(map(asdict, self.divergence.differences))
        return {
            "format_version": FORMAT_VERSION,
            "engines": self.engines,
            "agree": self.agree,
            "by_node": self.by_node,
            "outputs": list(map(asdict, self.outputs)),
            "divergence": place,
            "layers": list(map(asdict, self.layers)),
            "notes": self.notes,
        }

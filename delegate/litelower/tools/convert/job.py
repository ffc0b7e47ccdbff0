"""What TensorFlow is asked to translate, and what comes back."""

from __future__ import annotations

import errno
import os
from dataclasses import dataclass
from pathlib import Path

from litelower.planning.plan import InputShapes
from litelower.tools.calibration import Calibration
from litelower.tools.extras import require
from litelower.tools.media.samples import Preprocessing
from litelower.tools.tolerances import Difference
from litelower_models.diagnostics import Code

TENSORFLOW_FAILED = Code(
    "tensorflow-failed",
    "error",
    "TensorFlow loaded the source, but its converter refused the model or crashed on it.",
)


@dataclass(frozen=True)
class Job:
    source: Path
    quantize: str
    input_shapes: InputShapes | None
    batch: int | None
    calibration: Calibration | None
    preprocessing: Preprocessing
    check: bool
    tolerance: float | None
    can_mend: bool = False  # a float result will be quantized afterwards
    needs_quantizer: bool = False  # TensorFlow's own quantization is not even tried


@dataclass(frozen=True)
class Translation:
    content: bytes
    differences: list[Difference]  # of each output from the source's; empty if unchecked
    notes: list[str]
    is_quantized: bool


def needs_tensorflow(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (".keras", ".h5", ".hdf5", ".pb")


def check_source(path: Path) -> None:
    """What can be told without starting TensorFlow."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if path.is_dir() and not any(path.glob("saved_model.pb*")):
        raise ValueError(f"{path} is a folder, but no SavedModel: it has no saved_model.pb")
    require("convert", "this source")

"""Have TensorFlow translate a model, in a process of its own.

Its converter writes pages of text to both streams, and crashes on some models.
"""

from __future__ import annotations

import errno
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from litelower.planning.plan import InputShapes
from litelower.tools.media.samples import Preprocessing
from litelower_models.diagnostics import Code, ModelError
from litelower_models.graph import Array

TENSORFLOW_FAILED = Code(
    "tensorflow-failed",
    "error",
    "TensorFlow loaded the source, but its converter refused the model or crashed on it.",
)

# The largest relative RMS error of an output, for each way to quantize.
TOLERANCES = {"none": 1e-3, "float16": 2e-2, "dynamic": 0.2, "int8": 0.3}

# Samples stacked along the first axis, for the one input or by input name, or a file or a folder.
Calibration = Array | Mapping[str, Array] | str | os.PathLike[str]
Tensors = dict[str, Array]


@dataclass(frozen=True)
class Job:
    source: Path
    quantize: str
    input_shapes: InputShapes | None
    batch: int | None
    calibration: Calibration | None
    preprocessing: Preprocessing


@dataclass(frozen=True)
class Translation:
    content: bytes
    # For each signature, the inputs of some calls and the source's outputs.
    examples: dict[str, list[tuple[Tensors, Tensors]]]
    notes: list[str]


def needs_tensorflow(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (".keras", ".h5", ".hdf5", ".pb")


def translate(job: Job) -> Translation:
    if not job.source.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(job.source))
    if job.source.is_dir() and not any(job.source.glob("saved_model.pb*")):
        raise ValueError(f"{job.source} is a folder, but no SavedModel: it has no saved_model.pb")
    if find_spec("tensorflow") is None:
        raise ImportError("this source needs TensorFlow: pip install 'litelower[convert]'")
    settings = {
        "KERAS_BACKEND": "tensorflow",
        "CUDA_VISIBLE_DEVICES": "-1",
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    worker = subprocess.run(
        [sys.executable, "-P", "-m", "litelower.tools.convert.worker"],
        input=pickle.dumps(job),
        capture_output=True,
        env=os.environ | settings,
        check=False,
    )
    if worker.returncode or not worker.stdout:
        last = worker.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = f"crashed with signal {-worker.returncode}" if worker.returncode < 0 else last
        raise ModelError([TENSORFLOW_FAILED(f"TensorFlow stopped: {cause}")])
    answer: Translation | Exception = pickle.loads(worker.stdout)
    if isinstance(answer, Exception):
        raise answer
    return answer

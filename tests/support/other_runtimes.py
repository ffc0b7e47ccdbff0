"""Ask the real TFLite Micro and tflite-runtime 2.14 about files."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from litelower_lowering.analysis.entries import analyse
from litelower_lowering.litert.micro import is_installed
from litelower_lowering.rewrite.editing import copy_model
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from support.generators import GENERATORS, cases

PYTHONS = {"micro": sys.executable, "tflite": os.environ.get("LITELOWER_TFLITE_RUNTIME_PYTHON")}
needs_micro = pytest.mark.skipif(not is_installed(), reason="needs PyPI's tflite-micro")
needs_2_14 = pytest.mark.skipif(
    not PYTHONS["tflite"], reason="LITELOWER_TFLITE_RUNTIME_PYTHON is not set"
)


@dataclass(frozen=True)
class Outcome:
    file: str
    stage: str  # "load" or "invoke" where it failed; else "wrong" or "runs"
    status: int
    log: str

    @property
    def loads(self):
        return self.stage in ("wrong", "runs")

    @property
    def arena(self):
        """Micro's total and its head."""
        return tuple(map(int, re.findall(r"Arena allocation \w+ (\d+)", self.log)[:2]))


def outcomes(runtime, files, *options):
    program = Path(__file__).with_name("other_runtime.py")
    command = [PYTHONS[runtime], "-P", program, runtime, *options, *files]
    lines = subprocess.check_output(list(map(str, command)), timeout=600).splitlines()
    return [Outcome(**json.loads(line)) for line in lines]


def save(folder, name, model, inputs=(), outputs=()):
    """A file for `outcomes`, with the arrays that it is to be fed and is to give."""
    path = folder / f"{name}.tflite"
    path.write_bytes(model)
    if len(inputs) and all(array.dtype != object for array in inputs):
        expected = {f"out_{i}": out for i, out in enumerate(outputs) if out.dtype.kind in "iufb"}
        np.savez(path.with_suffix(".npz"), *inputs, **expected)
    return path


def with_shapes(content):
    """The model as a converter writes it: with every shape declared."""
    model = copy_model(read_model(content))
    for graph in analyse(model, [0]).entries[0].walk():
        for value in (value for value in graph.values.values() if not value.dynamic):
            tensor = model.subgraphs[graph.index].tensors[value.index]
            tensor.shape, tensor.has_rank = value.shape, True
    return write_model(model)


def generated(seeds, ops=None):
    """Names and cases, of every operator or of some."""
    for op in ops or GENERATORS:
        for seed in seeds:
            for number, case in enumerate(cases(op, seed)):
                yield f"{op}-{number}-{seed}", case

"""Run a model on the real TFLite Micro, in a child process: its kernels check little."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

from litelower_lowering.litert import child
from litelower_models.graph import Array

_ARENA_BYTES = 2**31 - 2**12  # the most that its planner can count; untouched pages cost nothing
_SECONDS = 600  # its reference kernels are slow


def is_installed() -> bool:
    return find_spec("tflite_micro") is not None


def run_micro(content: bytes, calls: Sequence[Sequence[Array]]) -> list[list[Array]]:
    """The outputs of the first subgraph for each call in turn, with state carried between them.

    Raises RuntimeError, with Micro's own words, if it refuses the model or crashes.
    """
    if not is_installed():
        raise ImportError("TFLite Micro is not installed: pip install --pre tflite-micro")
    try:
        return child.call(_run, content, calls, timeout=_SECONDS, inherit=True)
    except child.ChildFailed as error:
        raise RuntimeError(f"TFLite Micro {error}") from None


def _run(content: bytes, calls: Sequence[Sequence[Array]]) -> list[list[Array]]:
    runtime = import_module("tflite_micro.python.tflite_micro.runtime")
    outputs = range(runtime.schema_fb.Model.GetRootAs(content).Subgraphs(0).OutputsLength())
    with tempfile.TemporaryFile() as log:  # its exceptions say only which stage failed
        os.dup2(log.fileno(), 2)
        try:
            interpreter = runtime.Interpreter.from_bytes(content, arena_size=_ARENA_BYTES)
            results = []
            for inputs in calls:
                for position, array in enumerate(inputs):
                    interpreter.set_input(array, position)
                interpreter.invoke()
                results.append([interpreter.get_output(position).copy() for position in outputs])
        except (RuntimeError, ValueError) as error:
            log.seek(0)
            said = " ".join(log.read().decode(errors="replace").split())
            raise RuntimeError(f"{error}: {said}" if said else str(error)) from None
    return results

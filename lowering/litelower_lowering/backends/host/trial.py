"""Try unvalidated one-node models in another process, where a crash is only an answer."""

from __future__ import annotations

import faulthandler
import hashlib
import json
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from litelower_lowering.backends.litert import LITERT_ERRORS, Session


class Trial(NamedTuple):
    content: bytes
    can_run: bool  # its declared input shapes are the real ones, and small enough to try
    xnnpack: bool = False


_SECONDS_PER_TRIAL = 20
_MOST_REMEMBERED = 4096
_ANSWER = "answer "  # LiteRT's kernels may print too
_answers: dict[Trial, str] = {}


def try_models(trials: Sequence[Trial]) -> list[str]:
    """For each model, why LiteRT cannot run it, or an empty string."""
    keys = [trial._replace(content=hashlib.sha256(trial.content).digest()) for trial in trials]
    answers = {key: answer for key in keys if (answer := _answers.get(key)) is not None}
    pending = {key: trial for key, trial in zip(keys, trials, strict=True) if key not in answers}
    while pending:
        for key, answer in zip(list(pending), _ask(list(pending.values())), strict=False):
            answers[key] = answer
            del pending[key]
    if len(_answers) > _MOST_REMEMBERED:
        _answers.clear()
    _answers.update(answers)
    return [answers[key] for key in keys]


def _ask(trials: Sequence[Trial]) -> list[str]:
    """The answers up to and including the first crash."""
    child = subprocess.run(
        [sys.executable, "-P", "-c", f"import {__name__} as trial; trial.serve()"],
        input=pickle.dumps(trials),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
    lines = child.stdout.decode(errors="replace").splitlines()
    answers = [json.loads(line.removeprefix(_ANSWER)) for line in lines if line.startswith(_ANSWER)]
    if not answers:
        raise OSError(f"could not start Python to try LiteRT's kernels: {child.stderr[-300:]!r}")
    return [*answers[1:], "LiteRT's kernel crashes or hangs on it"]


def serve() -> None:
    import ai_edge_litert.interpreter  # noqa: F401  (failing to load is not a crash of a kernel)

    print(_ANSWER + "null", flush=True)
    for trial in pickle.load(sys.stdin.buffer):
        faulthandler.dump_traceback_later(_SECONDS_PER_TRIAL, exit=True)
        print(f"\n{_ANSWER}{json.dumps(_try(*trial))}", flush=True)


def _try(content: bytes, can_run: bool, xnnpack: bool) -> str:
    try:
        session = Session(content, xnnpack=xnnpack, allocate=can_run)
    except LITERT_ERRORS as error:
        if "Didn't find op" in str(error):
            return "LiteRT has no kernel for this operator or this version of it"
        return f"LiteRT's kernel refuses it: {_essence(error)}"
    if not can_run:
        return ""
    inputs = {}
    for tensor in session.inputs:
        scalar_type, shape = session.native.TensorType(tensor, 0), session.shape(tensor)
        is_text = scalar_type is np.bytes_
        inputs[tensor] = np.full(shape, b"a", object) if is_text else np.ones(shape, scalar_type)
    try:
        session.run(inputs, session.outputs)
    except LITERT_ERRORS as error:
        # Many kernels look at types only now. Any other failure may be due to the made-up data.
        if re.search("support|implement", str(error), re.IGNORECASE):
            return f"LiteRT's kernel refuses it: {_essence(error)}"
    return ""


def _essence(error: Exception) -> str:
    """LiteRT's message without its source paths and its number for the node."""
    return re.sub(r"\S+\.(cc|h):\d+ |Node number \d+ .*", "", str(error)).strip() or "no reason"

"""Try unvalidated one-node models in another process, where a crash is only an answer."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from litelower_lowering.litert import child
from litelower_lowering.litert.stock import LITERT_ERRORS, Kernels, Session


class Probe(NamedTuple):
    content: bytes
    can_run: bool  # its declared input shapes are the real ones, and small enough to try
    kernels: Kernels = "builtin"


_SECONDS_PER_PROBE = 20
_MOST_REMEMBERED = 4096
_answers: dict[Probe, str] = {}


def try_models(probes: Sequence[Probe]) -> list[str]:
    """For each model, why LiteRT cannot run it, or an empty string."""
    keys = [probe._replace(content=hashlib.sha256(probe.content).digest()) for probe in probes]
    answers = {key: answer for key in keys if (answer := _answers.get(key)) is not None}
    pending = {key: probe for key, probe in zip(keys, probes, strict=True) if key not in answers}
    while pending:
        for key, answer in zip(list(pending), list(_ask(list(pending.values()))), strict=False):
            answers[key] = answer
            del pending[key]
    if len(_answers) > _MOST_REMEMBERED:
        _answers.clear()
    _answers.update(answers)
    return [answers[key] for key in keys]


def _ask(probes: Sequence[Probe]) -> Iterator[str]:
    """The answers up to and including the first crash."""
    try:
        yield from child.stream(_try_each, probes, timeout=_SECONDS_PER_PROBE)
    except child.ChildFailed as failure:
        yield f"LiteRT's kernel {'hangs' if failure.timed_out else 'crashes'} on it"


def _try_each(probes: Sequence[Probe]) -> Iterator[str]:
    return (_try(*probe) for probe in probes)


def _try(content: bytes, can_run: bool, kernels: Kernels) -> str:
    try:
        session = Session(content, kernels, allocate=can_run)
    except LITERT_ERRORS as error:
        if "Didn't find op" in str(error):
            return "LiteRT has no kernel for this operator or this version of it"
        return f"LiteRT's kernel refuses it: {_essence(error)}"
    if not can_run:
        return ""
    try:
        dtypes = {tensor: session.dtype(tensor) for tensor in (*session.inputs, *session.outputs)}
    except ValueError:
        return "LiteRT cannot pass a tensor of this type to or from Python"
    inputs = {
        tensor: np.full(session.shape(tensor), b"a" if dtype.hasobject else 1, dtype)
        for tensor, dtype in dtypes.items()
        if tensor in session.inputs
    }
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

"""Judge mutations in another process, so that a crash or a hang is an outcome like any other."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from litelower.planning.registry import Backends
from litelower.tools.regress.judge import Judge, Judgement
from litelower.tools.regress.mutations import Mutation
from litelower_lowering.litert import child
from litelower_models.graph import Model

_MUTATIONS_PER_PROCESS = 500  # generated code is freed only when its process ends
_SETUP_SECONDS = 120
_SPARE_BYTES = 2**32
_BYTES_PER_STORED_BYTE = 32  # int4 weights as float32, in the reference and in another back end


def judge_all(
    model: Model, mutations: Sequence[Mutation], backends: Backends, seed: int, timeout: float
) -> Iterator[Judgement]:
    """A judgement for each of `mutations`, in order. Each may take `timeout` seconds."""
    model, done = replace(model, source=None, file=None), 0  # a view cannot be pickled
    while batch := mutations[done : done + _MUTATIONS_PER_PROCESS]:
        work = (_work, model, batch, backends, seed)
        answers = child.stream(*work, timeout=timeout, setup_seconds=_SETUP_SECONDS, inherit=True)
        with closing(answers):
            try:
                next(answers)
            except child.ChildFailed as error:
                raise OSError(f"the worker process could not start: it {error}") from None
            try:
                for judgement in answers:
                    done += 1
                    yield judgement
            except child.ChildFailed as error:
                done += 1
                yield Judgement("hang" if error.timed_out else "crash", f"the process {error}")


def _work(
    model: Model, mutations: Sequence[Mutation], backends: Backends, seed: int
) -> Iterator[Judgement]:
    judge = Judge(model, backends, seed)
    _cap_memory(_SPARE_BYTES + _BYTES_PER_STORED_BYTE * model.stored_bytes())
    yield Judgement("ignored", "ready")
    for mutation in mutations:
        try:
            yield judge.judge(mutation)
        except Exception:
            yield Judgement("exception", traceback.format_exc(-4).rstrip())


def _cap_memory(more: int) -> None:
    """A variant that asks for too much at run time then gets an error, and starves no one."""
    if sys.platform == "linux":
        import resource

        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (used + more, hard))

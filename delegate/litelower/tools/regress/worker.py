"""Judge changes in another process, so that a crash or a hang is a verdict like any other."""

from __future__ import annotations

import faulthandler
import math
import multiprocessing
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from litelower.tools.regress.changes import Change
from litelower.tools.regress.judge import Judge, Verdict
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from litelower_models.graph import Model

_CHANGES_PER_PROCESS = 500  # generated code is freed only when its process ends
_STARTUP_SECONDS = 120
_SPARE_BYTES = 2**32
_BYTES_PER_STORED_BYTE = 32  # int4 weights as float32, in the reference and in another back end
# A forked worker inherits the custom operators that the caller registered.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


def judge_all(
    model: Model,
    changes: Sequence[Change],
    backends: Sequence[str] | None,
    seed: int,
    timeout: float,
) -> Iterator[Verdict]:
    """A verdict for each of `changes`, in order. Each may take `timeout` seconds."""
    context: Any = multiprocessing.get_context(_START_METHOD)
    source = model if _START_METHOD == "fork" else write_model(model)
    done = 0
    while batch := changes[done : done + _CHANGES_PER_PROCESS]:
        ours, theirs = context.Pipe(duplex=False)
        settings = (source, batch, backends, seed, timeout)
        process = context.Process(target=_work, args=(theirs, ours, *settings), daemon=True)
        process.start()
        theirs.close()
        try:
            if _receive(ours, process, _STARTUP_SECONDS).outcome != "ignored":
                raise RuntimeError("the worker process could not start")
            for _ in batch:
                verdict = _receive(ours, process, timeout)
                done += 1
                yield verdict
                if verdict.outcome in ("crash", "hang"):
                    break
        finally:
            process.kill()
            process.join()
            ours.close()


def _receive(pipe: Connection, process: Any, timeout: float) -> Verdict:
    if not pipe.poll(timeout):
        return Verdict("hang", f"no result in {timeout:g} s")
    try:
        verdict: Verdict = pipe.recv()
    except EOFError:
        process.join()
        status = process.exitcode
        cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        return Verdict("crash", f"the process ended with {cause}")
    return verdict


def _work(
    pipe: Connection,
    parents_end: Connection,
    source: Model | bytes,
    changes: Sequence[Change],
    backends: Sequence[str] | None,
    seed: int,
    timeout: float,
) -> None:
    parents_end.close()  # so that sending fails once the parent is gone
    faulthandler.disable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    judge = Judge(model := read_model(source), backends, seed)
    _cap_memory(_SPARE_BYTES + _BYTES_PER_STORED_BYTE * model.stored_bytes())
    with suppress(BrokenPipeError):
        pipe.send(Verdict("ignored", "ready"))
        for change in changes:
            _end_after(2 * timeout + 1)
            try:
                verdict = judge.judge(change)
            except Exception:
                verdict = Verdict("exception", traceback.format_exc(-4).rstrip())
            _end_after(0)
            pipe.send(verdict)


def _cap_memory(more: int) -> None:
    """A variant that asks for too much at run time then gets an error, and starves no one."""
    if sys.platform == "linux":
        import resource

        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (used + more, hard))


def _end_after(seconds: float) -> None:
    """The parent stops a hang. This ends one that has outlived its parent; 0 calls it off."""
    if sys.platform != "win32":
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(math.ceil(seconds))

"""Call a function in another process, where a crash or a hang is only an answer.

The child ends with its parent, however that ends. It first imports the parent's plugins, and what
it prints reaches no one.
"""

from __future__ import annotations

import ctypes
import faulthandler
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import IO, Any, NoReturn, TypeVar

from litelower_lowering.litert import plugins

Answer = TypeVar("Answer")
_Work = Callable[[], Iterable[Any]]

_STARTUP_SECONDS = 120
_PR_SET_PDEATHSIG = 1


class ChildFailed(Exception):
    """The child crashed or ran out of time. The message is a clause, as in f"it {error}"."""

    def __init__(self, message: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


def call(
    function: Callable[..., Answer],
    *arguments: Any,
    timeout: float | None = None,
    environment: Mapping[str, str] | None = None,
    inherit: bool = False,
) -> Answer:
    """What a module-level function returns or raises in a fresh process. See `stream`."""
    results = stream(
        _once, function, *arguments, timeout=timeout, environment=environment, inherit=inherit
    )
    with closing(results):
        result: Answer = next(results)
        return result


def stream(
    function: Callable[..., Iterable[Answer]],
    *arguments: Any,
    timeout: float | None = None,
    setup_seconds: float = 0,
    environment: Mapping[str, str] | None = None,
    inherit: bool = False,
) -> Generator[Answer, None, None]:
    """What a module-level generator yields or raises in a child. Closing this kills the child.

    Each result may take `timeout` seconds, and the first `setup_seconds` more. A crash or a hang
    raises ChildFailed, and a child that cannot start OSError. With `inherit` the child is forked
    on Linux, so that it starts at once and has whatever the caller registered.
    """
    work = partial(function, *arguments)
    forks = inherit and sys.platform == "linux"
    process, answers, noise = (_fork if forks else _spawn)(work, environment or {})
    messages: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
    last_lines: deque[bytes] = deque(maxlen=1)
    _in_background(_read_answers, answers, messages)
    listener = _in_background(_read_noise, noise, last_lines)
    seconds: float | None = _STARTUP_SECONDS
    has_started = False
    try:
        while True:
            try:
                kind, content = messages.get(timeout=seconds)
            except queue.Empty:
                kind, content = "late", None
            if kind == "ready":
                has_started, seconds = True, None if timeout is None else timeout + setup_seconds
            elif kind == "result":
                seconds = timeout
                yield content
            elif kind == "error":
                raise content
            elif kind == "done":
                return
            else:
                break
    finally:
        process.kill()
        status = process.wait()
    listener.join(1)
    cause = f"gave no result in {seconds:g} s" if kind == "late" else _ending(status, last_lines)
    if not has_started:
        raise OSError(f"could not start a second Python process: it {cause}")
    raise ChildFailed(cause, timed_out=kind == "late")


def _ending(status: int, last_lines: Iterable[bytes]) -> str:
    if status < 0:
        names = {number.value: number.name for number in signal.Signals}
        return f"crashed with {names.get(-status, f'signal {-status}')}"
    said = "".join(f": {line.decode(errors='replace')}" for line in last_lines)
    return f"ended with exit status {status}{said}"


def _once(function: Callable[..., Any], *arguments: Any) -> Iterable[Any]:
    yield function(*arguments)


def _spawn(work: _Work, environment: Mapping[str, str]) -> tuple[Any, Any, Any]:
    request = pickle.dumps(plugins.imported) + pickle.dumps(work)
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as c; c._main({os.getpid()})"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **environment},
    )
    _in_background(_write_request, process.stdin, request)
    return process, process.stdout, process.stderr


def _fork(work: _Work, environment: Mapping[str, str]) -> tuple[Any, Any, Any]:
    import psutil

    parent, answers, noise = os.getpid(), os.pipe(), os.pipe()
    if not (pid := os.fork()):
        faulthandler.disable()
        os.environ.update(environment)
        os.dup2(answers[1], 1)
        os.dup2(noise[1], 2)
        sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, errors="replace")
        _serve(parent, lambda: work)
    os.close(answers[1])
    os.close(noise[1])
    return psutil.Process(pid), os.fdopen(answers[0], "rb"), os.fdopen(noise[0], "rb")


def _in_background(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _write_request(pipe: IO[bytes], request: bytes) -> None:
    with suppress(OSError), pipe:  # the child's end is reported by its answers
        pipe.write(request)


def _read_answers(pipe: IO[bytes], messages: queue.SimpleQueue[tuple[str, Any]]) -> None:
    with pipe:
        try:
            while True:
                messages.put(pickle.load(pipe))
        except (EOFError, pickle.UnpicklingError):
            messages.put(("ended", None))
        except Exception as error:
            messages.put(("error", error))


def _read_noise(pipe: IO[bytes], last_lines: deque[bytes]) -> None:
    with pipe:
        last_lines.extend(filter(None, map(bytes.strip, pipe)))


def _serve(parent: int, prepare: Callable[[], _Work]) -> NoReturn:
    """The child's whole life. Its answers leave by descriptor 1, and all else by 2."""

    def send(kind: str, content: Any = None) -> None:
        answers.write(pickle.dumps((kind, content)))
        answers.flush()

    try:
        answers = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and ends the child
        _end_with(parent)
        work = prepare()
        send("ready")
        try:
            for result in work():
                send("result", result)
        except Exception as error:
            send("error", error)
        send("done")
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(1)


def _end_with(parent: int) -> None:
    if sys.platform == "linux":  # this works even while native code holds the interpreter's lock
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
    else:
        _in_background(_wait_for, parent)


def _wait_for(parent: int) -> None:
    import psutil

    with suppress(psutil.NoSuchProcess):
        psutil.Process(parent).wait()
    os._exit(1)


def _main(parent: int) -> NoReturn:
    def read_request() -> Any:
        for module in pickle.load(sys.stdin.buffer):
            plugins.import_plugin(module)
        return pickle.load(sys.stdin.buffer)

    _serve(parent, read_request)

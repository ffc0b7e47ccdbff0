"""Let the host call Python, so that no exception is lost."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TypeVar

from litelower.plugin import c_api
from litelower.plugin.identity import UnknownHostError

_Owner = TypeVar("_Owner")

_FREED = "the Delegate was freed. Keep it for as long as the interpreter that it was given to"


def callback(owner: _Owner, action: Callable[[_Owner, int], object], context: int = 0) -> int:
    """A C function that calls `action` with `owner` and the context, for one thread at a time.

    An exception that left a callback would give the host any status, even success. A signal that
    arrives while the host runs is raised on entry to the next Python function, before any `try`
    of its own. So the host resumes a generator, which waits inside its `try`. Such a signal
    also loses the call's argument, and is reported to `context` if that is given.
    """
    calls = _serve(weakref.ref(owner), action, context)
    next(calls)
    return c_api.pinned(c_api.Callback(calls.send))


def _serve(
    find_owner: Callable[[], _Owner | None], action: Callable[[_Owner, int], object], known: int
) -> Generator[int, int, None]:
    context, failure = known, None
    while True:
        try:
            status = c_api.OK if failure is None else _report(context, failure)
            while True:
                context = known
                owner = failure = None  # this frame lives for ever
                context = yield status
                if (owner := find_owner()) is None:
                    raise RuntimeError(_FREED)
                action(owner, context)
                status = c_api.OK
        except GeneratorExit:
            return
        except BaseException as error:
            failure = error


def _report(context: int, error: BaseException) -> int:
    if isinstance(error, UnknownHostError):
        # The host's own error would have no text, and the context cannot carry ours.
        with suppress(RuntimeWarning):  # where warnings are errors
            warnings.warn(f"litelower: {error}", RuntimeWarning, stacklevel=2)
    elif context:
        c_api.Context.from_address(context).report(f"litelower: {str(error) or repr(error)}\n")
    return c_api.ERROR

"""Write files so that a reader sees the whole of one or nothing."""

from __future__ import annotations

import os
import secrets
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


def write_atomically(
    path: str | os.PathLike[str],
    content: bytes,
    *,
    inputs: Iterable[str | os.PathLike[str]] = (),
    mode: int = 0o666,
) -> None:
    """Replace `path` with `content`. Raises FileExistsError if it is one of `inputs`."""
    target = Path(path)
    if target.exists() and any(Path(i).exists() and target.samefile(i) for i in inputs):
        raise FileExistsError(f"{target} is an input; choose another name for the output")
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    with _interruptible():
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(content)
            draft.replace(target)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(target)) from None
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def _interruptible() -> Iterator[None]:
    """Where Ctrl-C would end the process at once, let it raise, so that a draft is removed."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)

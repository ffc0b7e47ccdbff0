"""Write files so that a reader sees the whole of one or nothing."""

from __future__ import annotations

import errno
import os
import secrets
import signal
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path


def write_atomically(
    path: str | os.PathLike[str],
    content: bytes,
    *,
    inputs: Iterable[str | os.PathLike[str]] = (),
    mode: int = 0o666,
) -> None:
    """Give `path` this content. Raises FileExistsError if it is one of `inputs`.

    A link is followed, a pipe or a device is written to, and a file keeps its owner and its
    permissions. `mode` is for a new file.
    """
    target = Path(path)
    refuse_to_overwrite(target, inputs)
    try:
        old = None
        with suppress(FileNotFoundError):
            old = target.stat()
        real = Path(os.path.realpath(target))
        # /dev/stdout may stand for a file that no longer has a name.
        if old is None or (stat.S_ISREG(old.st_mode) and real.exists()):
            _replace(real, content, mode, old)
        else:
            target.write_bytes(content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None


def refuse_to_overwrite(target: Path, inputs: Iterable[str | os.PathLike[str]]) -> None:
    if target.is_file() and any(Path(i).exists() and target.samefile(i) for i in inputs):
        raise FileExistsError(f"{target} is an input; choose another name for the output")


def _replace(target: Path, content: bytes, mode: int, old: os.stat_result | None) -> None:
    if old and not os.access(target, os.W_OK):  # renaming would get around its protection
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    with _interruptible():
        try:
            opener = partial(os.open, mode=0o600 if old else mode)
            with open(draft, "xb", opener=opener) as file:
                file.write(content)
            if old:
                _inherit(draft, old)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _inherit(draft: Path, old: os.stat_result) -> None:
    if hasattr(os, "chown"):
        for owner in (-1, old.st_uid):  # the group first, which needs less privilege
            with suppress(OSError):
                os.chown(draft, owner, old.st_gid)
    mode = stat.S_IMODE(old.st_mode)
    with suppress(OSError):  # not every file system has permissions
        draft.chmod(mode if draft.stat().st_gid == old.st_gid else mode & ~stat.S_IRWXG)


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

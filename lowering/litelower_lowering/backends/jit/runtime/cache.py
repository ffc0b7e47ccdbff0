"""A disposable store on disk, private to the user. Whatever goes wrong with it is only a miss."""

from __future__ import annotations

import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path

import platformdirs

from litelower_models.files import write_atomically

LARGEST_BYTES = 2**28
_SUFFIX = ".kernels"
_DIGEST_BYTES = 32


def folder() -> Path:
    """Raises RuntimeError for a user without a home."""
    root = (
        os.environ.get("LITELOWER_CACHE") or platformdirs.user_cache_path("litelower").expanduser()
    )
    return Path(root, "jit")


def fetch(key: str) -> bytes | None:
    try:
        path = folder() / (key + _SUFFIX)
        stored = path.read_bytes() if _is_private(path.parent) and path.is_file() else b""
    except (OSError, RuntimeError):
        return None
    content = stored[_DIGEST_BYTES:]
    if stored[:_DIGEST_BYTES] != _digest(key, content):
        return None
    with suppress(OSError):
        path.touch()  # the least recently used go first
    return content


def keep(key: str, content: bytes) -> None:
    with suppress(OSError, RuntimeError):
        home = folder()
        home.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(home):
            write_atomically(home / (key + _SUFFIX), _digest(key, content) + content, mode=0o600)
            _trim(home)


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _is_private(home: Path) -> bool:
    """Entries are code that will be run, so nobody else may be able to write them."""
    status = home.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _trim(home: Path) -> None:
    entries = [(entry.stat(), entry.path) for entry in os.scandir(home) if _SUFFIX in entry.name]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total += max(status.st_size, 2**16)  # small entries still cost a directory scan
        if total > LARGEST_BYTES:
            os.unlink(path)

"""A log's text, without what terminals, editors and JSON put on it."""

from __future__ import annotations

import html
import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

MOST_BYTES = 2**26

_TERMINAL_WIDTHS = range(32, 400)
_USUAL_WIDTHS = (80, 120)
_LINE_END = re.compile(r"\r?\r?\n|\r")  # adb and serial terminals double the return
_COLOURS = re.compile(r"(?:\x1b|\\u001b|\\x1b|\^\[|␛)\[[0-9;?]{0,20}[A-Za-z]")
# A saved Logcat window and a notebook are JSON, and a Python list of lines has escapes too.
_ESCAPE = re.compile(r"\\(?:u00([2-7][0-9a-fA-F])|([nrt'\"/]))")
_PLAIN = {"\ufeff": "", "\ufffd": "", "\xa0": " ", "\u202f": " ", "\u2018": "'", "\u2019": "'"}


def _unescaped(match: re.Match[str]) -> str:
    if match[1]:
        return chr(int(match[1], 16))
    return {"n": "\n", "r": "", "t": " "}.get(match[2], match[2])


def log_lines(content: str | bytes) -> list[str]:
    """One for each line of the file as it was saved."""
    if len(content) > MOST_BYTES:
        message = f"the log is longer than {MOST_BYTES >> 20} MiB: keep the part with the fault"
        raise ValueError(message)
    if isinstance(content, bytes):
        if content[4:8] == b"TFL3":
            raise ValueError("that is a model and not a log; give it with --model")
        # The messages are ASCII, so UTF-16 and UTF-32 differ only by their zeros, and so does
        # a file to which both PowerShell and another program have appended.
        content = content.replace(b"\0", b"").decode(errors="replace")
    for odd, plain in _PLAIN.items():
        content = content.replace(odd, plain)
    lines = _LINE_END.split(html.unescape(_COLOURS.sub("", content)))
    return lines if lines[-1] else lines[:-1]


def wrapping_width(lines: Sequence[str]) -> int | None:
    """That of a terminal which may have cut the lines: several fill it, and none is longer."""
    width = max(map(len, lines), default=0)
    is_filled = len({line for line in lines if len(line) == width}) > 1
    return width if width in _TERMINAL_WIDTHS and (is_filled or width in _USUAL_WIDTHS) else None


class LogText:
    def __init__(self, lines: Sequence[str], width: int | None = None) -> None:
        """A line of `width` characters goes on in the next."""
        parts = [
            (_ESCAPE.sub(_unescaped, line) if "\\" in line else line) + "\n" * (len(line) != width)
            for line in lines
        ]
        self.text = "".join(parts)
        self._starts = list(accumulate(map(len, parts), initial=0))

    def line_at(self, offset: int) -> int:
        """In the file as it was saved, from 1."""
        return bisect_right(self._starts, offset)

"""Turn tokens into text as they come."""

from __future__ import annotations

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"
_MOST_PENDING = 64  # tokens that each end within a character; beyond that it is noise


class TextStream:
    """Holds back half a character, and what may be the start of a text that stops the reply."""

    def __init__(self, decode: Callable[[list[int]], str], stop_texts: Sequence[str]) -> None:
        self.has_stopped = False
        self._decode, self._stops = decode, stop_texts
        # A token's text depends on the one before, as tokenizers drop a leading space.
        self._context: list[int] = []
        self._pending: list[int] = []
        self._held = ""

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith(_INCOMPLETE) and len(self._pending) < _MOST_PENDING:
            return ""
        self._context, self._pending = self._pending, []
        text, self._held = self._before_stop(self._held + text), ""
        if self.has_stopped:
            return text
        starts = (
            size
            for stop in self._stops
            for size in range(1, len(stop))
            if text.endswith(stop[:size])
        )
        certain = len(text) - max(starts, default=0)
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        return "" if self.has_stopped else self._before_stop(self._held + self._pending_text())

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]

    def _before_stop(self, text: str) -> str:
        places = [text.index(stop) for stop in self._stops if stop in text]
        self.has_stopped = bool(places)
        return text[: min(places, default=None)]

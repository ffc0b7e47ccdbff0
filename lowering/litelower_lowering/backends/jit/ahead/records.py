"""What a handle holds, as records of 64-bit words, and how they are stored until `create`.

A word is a number, or a place whose address is known only then. Each is stored as a varint of its
value and its base, which takes a third of the room and needs no relocation.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from litelower_models.graph import Array

BASE_BITS = 3
MESSAGE_BYTES = 1024
SEMAPHORE_BYTES = 64  # more than the sem_t of any C library


class Base(IntEnum):
    NUMBER = 0
    HANDLE = 1
    MEMORY = 2  # the zeros that follow the handle's records
    CONSTANTS = 3
    FUNCTION = 4  # the value is a position in the list of functions


class Place(NamedTuple):
    base: Base
    offset: int


Word = int | Place


class HandleRecord(NamedTuple):
    """A field in the plural points at a count, which that many records follow."""

    entries: Word = 0
    states: Word = 0
    workers: Word = 0
    message: Word = 0
    allocation: Word = 0
    process: Word = 0  # the one that has the workers
    is_running: Word = 0
    is_closing: Word = 0


class EntryRecord(NamedTuple):
    table: Word
    table_end: Word
    helper_count: Word
    inputs: Word
    outputs: Word
    checks: Word


class PortRecord(NamedTuple):
    nbytes: Word
    home: Word  # where the table has it unless it is bound to the caller's memory
    current: Word
    is_bindable: Word
    twin: Word  # the position of the input whose memory this output may have, or -1
    uses: Word


class UseRecord(NamedTuple):
    word: Word  # of the table, which points into a port


class CheckRecord(NamedTuple):
    flag: Word
    template: Word  # for printf, with the flag's number


class StateRecord(NamedTuple):
    start: Word
    nbytes: Word
    initial: Word  # or 0 where every byte is `fill`
    fill: Word


class WorkerRecord(NamedTuple):
    handle: Word
    mailbox: Word
    alarm: Word
    thread: Word = 0
    is_started: Word = 0
    is_awake: Word = 0


class VariantRecord(NamedTuple):
    """The handle for one number of threads. These are plain numbers among the constants."""

    threads: int
    stored_at: int
    word_count: int
    memory_at: int
    nbytes: int


class Words:
    """A handle's records as they are laid out. Its own comes first, and is filled in last."""

    def __init__(self) -> None:
        self._parts: list[Array] = []
        self.count = 0
        self.add(HandleRecord())

    @property
    def end(self) -> Place:
        return Place(Base.HANDLE, 8 * self.count)

    def add(self, words: Iterable[Word]) -> Place:
        return self.add_tagged(_tagged(words))

    def add_list(self, records: Iterable[tuple[Word, ...]]) -> Place:
        listed = list(records)
        return self.add([len(listed), *(word for record in listed for word in record)])

    def add_tagged(self, tagged: Array) -> Place:
        start = self.end
        self._parts.append(tagged)
        self.count += tagged.size
        return start

    def stored(self, handle: HandleRecord) -> Array:
        """Signed LEB128: seven bits a byte, the lowest first."""
        words = np.concatenate([_tagged(handle), *self._parts[1:]])[:, None]
        shifts = 7 * np.arange(9)
        goes_on = (words >> (shifts + 6)) != (words >> 63)
        assert not goes_on[:, -1].any()
        groups = (words >> shifts & 0x7F) | goes_on << 7
        is_used = np.pad(goes_on[:, :-1], ((0, 0), (1, 0)), constant_values=True)
        return np.asarray(groups[is_used], np.uint8)


def tag(word: Word) -> int:
    base, value = word if isinstance(word, Place) else (Base.NUMBER, word)
    return int(value) << BASE_BITS | base


def _tagged(words: Iterable[Word]) -> Array:
    return np.array([tag(word) for word in words], np.int64)

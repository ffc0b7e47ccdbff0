"""The process's worker threads. They sleep in Python and work in native code, without the GIL."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

from litelower_lowering.backends.jit.runtime.native import MAILBOX_BYTES
from litelower_lowering.execution.alignment import aligned_zeros

MOST_THREADS = 256


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return min(len(os.sched_getaffinity(0)), MOST_THREADS)
    return min(os.cpu_count() or 1, MOST_THREADS)


class Workers:
    def __init__(self, serve: Callable[[int], object]) -> None:
        self._serve = serve
        self.mailboxes = aligned_zeros(MOST_THREADS * MAILBOX_BYTES)
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self.mailboxes[:] = 0
        self._alarms: list[threading.Event] = []
        self._hiring = threading.Lock()

    def wake(self, count: int) -> None:
        """Have `count` workers watch their mailboxes. It does not wait for them."""
        if len(self._alarms) < count:
            self._hire(count)
        for alarm in self._alarms[:count]:
            if not alarm.is_set():
                alarm.set()

    def count_awake(self) -> int:
        return sum(alarm.is_set() for alarm in self._alarms)

    def _hire(self, count: int) -> None:
        with self._hiring:
            while len(self._alarms) < count:
                self._alarms.append(threading.Event())
                mailbox = self.mailboxes.ctypes.data + len(self._alarms) * MAILBOX_BYTES
                arguments = (self._alarms[-1], mailbox)
                threading.Thread(
                    None, self._work, "litelower worker", arguments, daemon=True
                ).start()

    def _work(self, alarm: threading.Event, mailbox: int) -> None:
        while alarm.wait():
            self._serve(mailbox)
            alarm.clear()

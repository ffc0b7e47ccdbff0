"""Work for child processes, which must be able to import it."""

import ctypes
import os
import sys
import time
from pathlib import Path


class Deadly:
    """A model whose first use ends the process, as a crashing kernel would."""

    def __bool__(self):
        os.abort()


def count_then(ending):
    print("noise", flush=True)
    yield 1
    yield 2
    if ending == "crash":
        os.abort()
    if ending == "hang":
        time.sleep(600)
    if ending == "raise":
        raise KeyError("lost")


def hold_the_interpreter_lock(path):
    Path(path).write_text(f"{os.getpid()}\n")
    ctypes.PyDLL(None).sleep(600)
    yield


def is_imported(module):
    return module in sys.modules

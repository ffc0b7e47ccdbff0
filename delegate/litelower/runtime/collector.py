"""Keep Python's cycle collector from rescanning a large model's objects as they are made."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_PASSES = 200_000  # still few enough that garbage takes little memory


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """Nearly all that a load makes lives on, and looking for cycles in it takes a fifth longer."""
    usual = gc.get_threshold()
    is_outermost = 0 < usual[0] < _OBJECTS_BETWEEN_PASSES
    if is_outermost:
        gc.set_threshold(_OBJECTS_BETWEEN_PASSES, *usual[1:])
    try:
        yield
    finally:
        if is_outermost:
            gc.set_threshold(*usual)

"""Memory that begins on a cache line, as vector code reads it best."""

from __future__ import annotations

import mmap
from contextlib import suppress

import numpy as np

from litelower_models.graph import Array

ALIGNMENT = 64
_LEAST_MAPPED, _HUGE_PAGE = 2**18, 2**21


def aligned_zeros(nbytes: int) -> Array:
    """A large block takes no memory until it is written, and then few entries of the TLB."""
    is_huge = nbytes >= 2 * _HUGE_PAGE
    alignment = _HUGE_PAGE if is_huge else ALIGNMENT
    if nbytes < _LEAST_MAPPED:
        memory = np.zeros(nbytes + alignment, np.uint8)
    else:
        try:
            pages = mmap.mmap(-1, nbytes + alignment, access=mmap.ACCESS_COPY)
        except (OSError, OverflowError) as error:
            raise MemoryError from error
        if is_huge:
            with suppress(AttributeError, OSError):  # only Linux has them, and not every one
                pages.madvise(mmap.MADV_HUGEPAGE)
        memory = np.frombuffer(pages, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + nbytes]

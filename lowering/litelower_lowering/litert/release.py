"""Which LiteRT is installed. Its schema does not tell: 2.3 lists fields that its kernels ignore."""

from __future__ import annotations

from functools import cache
from importlib import import_module


@cache
def is_litert_since(major: int, minor: int) -> bool:
    installed = import_module("ai_edge_litert").__version__.split(".")[:2]
    return tuple(map(int, installed)) >= (major, minor)

"""What the replacements for LiteRT's Interpreter and CompiledModel have in common."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import NoReturn

from ai_edge_litert.interpreter import OpResolverType

from litelower.planning.registry import Backends, make_backends
from litelower.runtime.trial import settle_default_order
from litelower_lowering.backends.base import Refusal
from litelower_models.diagnostics import ModelError


class InterpreterError(ModelError, RuntimeError):
    """A ModelError where LiteRT raises RuntimeError, so that handlers for either catch it."""


@contextmanager
def as_runtime_error() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise InterpreterError(error.diagnostics) from None


def backends_for(resolver: Enum) -> Backends | None:
    """Each package has its own OpResolverType, so its members go by name."""
    name = getattr(resolver, "name", None)
    if name not in OpResolverType.__members__:
        raise ValueError(f"Unrecognized passed in op resolver type: {resolver}")
    if name == "BUILTIN_WITHOUT_DEFAULT_DELEGATES":
        settle_default_order(None)
        usable = (b for b in make_backends(None).values() if not isinstance(b.standing(), Refusal))
        return [backend.name for backend in usable if backend.name != "xnnpack"]
    return ["numpy"] if name == "BUILTIN_REF" else None


def refuse_to_pickle(instance: object) -> NoReturn:
    """For `__reduce__`. LiteRT's objects raise TypeError too."""
    raise TypeError(
        f"cannot pickle or copy {type(instance).__name__!r} object; make one in each process, or "
        "use litelower.load, whose result can be pickled"
    )

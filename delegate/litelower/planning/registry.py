"""Every back end that can be asked for by name: built in, registered, or installed."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache
from pkgutil import resolve_name
from typing import TypeVar

from litelower_lowering.backends.base import Backend

Backends = Sequence[str | Backend]
_Class = TypeVar("_Class", bound=type[Backend])

ENTRY_POINTS = "litelower.backends"
_HOMES = {
    "jit": "litelower_lowering.backends.jit:JitBackend",
    "xnnpack": "litelower_lowering.backends.xnnpack:XnnpackBackend",
    "numpy": "litelower_lowering.backends.numpy:NumpyBackend",
}
BUILT_IN = tuple(_HOMES)  # in the default order
# Reports and commands use these where a back end's name can stand.
_TAKEN = r"host|default|litelower|litert.*|delegated|folded|unsupported|dynamic|invalid|tensor"

_registered: dict[str, Callable[[], Backend]] = {}


def register_backend(backend: _Class) -> _Class:
    """Let a back end be asked for by its name. Its class must take no arguments."""
    if not (isinstance(backend, type) and issubclass(backend, Backend)):
        raise TypeError(f"register_backend takes a subclass of Backend, not {backend!r}")
    if (name := _checked_name(backend)) in BUILT_IN:
        raise ValueError(f"{name!r} is the name of a built-in back end")
    _registered[name] = backend
    return backend


def is_registered(name: str) -> bool:
    """Whether it is known only because this process registered it."""
    return name in _registered


def backend_names() -> tuple[str, ...]:
    return tuple(dict.fromkeys([*BUILT_IN, *_registered, *_installed()]))


def name_of(choice: str | Backend) -> str:
    if isinstance(choice, Backend):
        return _checked_name(type(choice), getattr(choice, "name", None))
    if not isinstance(choice, str):
        raise TypeError(f"a back end is a name or an instance of Backend, not {choice!r}")
    return choice


def listed(choices: Backends | str | Backend) -> list[str | Backend]:
    """People pass one back end without a list."""
    return [choices] if isinstance(choices, str | Backend) else list(choices)


def make_backends(choices: Backends | None) -> dict[str, Backend]:
    """By name and in order. None is the default order on this machine."""
    if choices is None:
        order = [_make(name) for name in BUILT_IN]
        for position in reversed(range(len(order) - 1)):
            if order[position].standing() == "behind":
                order.insert(position + 1, order.pop(position))
        return {backend.name: backend for backend in order}
    chosen: dict[str, str | Backend] = {}
    for choice in listed(choices):
        if chosen.setdefault(name := name_of(choice), choice) != choice:
            raise ValueError(f"two different back ends are named {name!r}")
    return {n: each if isinstance(each, Backend) else _make(n) for n, each in chosen.items()}


def _make(name: str) -> Backend:
    if name in _registered:
        return _registered[name]()
    if not (home := _HOMES.get(name) or _installed().get(name)):
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(backend_names())}")
    try:
        backend = resolve_name(home)()
    except (ImportError, AttributeError) as error:
        raise ImportError(f"the back end {name!r} cannot be loaded from {home}: {error}") from error
    if not isinstance(backend, Backend) or name_of(backend) != name:
        raise ValueError(f"the entry point {name} = {home} must make a Backend of that name")
    return backend


@cache
def _installed() -> dict[str, str]:
    from importlib.metadata import entry_points

    points = sorted(entry_points(group=ENTRY_POINTS), key=lambda point: point.name)
    return {point.name: point.value for point in points}


def _checked_name(backend: type[Backend], name: object = None) -> str:
    name = name or getattr(backend, "name", None)
    if not isinstance(name, str) or not re.fullmatch(rf"(?!({_TAKEN})$)[a-z][a-z0-9_-]*", name):
        raise ValueError(
            f"{backend.__name__}.name is {name!r}, but must be a lower-case word such as 'npu' "
            "that is not the name of a status or of one of the commands' engines"
        )
    return name

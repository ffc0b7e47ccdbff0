"""Make the installed runtimes' modules hand out our classes.

A module's own globals stay as they are, so that its code and its earlier objects still work.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each class that is replaced, with the module that has ours.
_OURS = {
    "Interpreter": "litelower.interpreter",
    "InterpreterWithCustomOps": "litelower.interpreter",
    "SignatureRunner": "litelower.interpreter",
    "CompiledModel": "litelower.compiled_model",
    "Environment": "litelower.compiled_model",
    "TensorBuffer": "litelower.compiled_model",
}
_MODULES = (
    "ai_edge_litert.compiled_model",
    "ai_edge_litert.environment",
    "ai_edge_litert.interpreter",
    "ai_edge_litert.tensor_buffer",
    "tensorflow.lite.python.interpreter",
    "tensorflow.lite.python.lite",
    "tflite_runtime.interpreter",
)
# Our own code, and the converters, which calibrate on half-made models with LiteRT's own kernels.
_NEED_THE_REAL_ONE = (
    "ai_edge_litert.",
    "ai_edge_quantizer.",
    "litelower.",
    "litelower_lowering.",
    "litert_quantizer.",
    "tensorflow.lite.",
)


def start() -> None:
    if not any(isinstance(finder, _RedirectingFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _RedirectingFinder())
    imported = [sys.modules[name] for name in _MODULES if sys.modules.get(name)]
    for module in imported:
        _redirect(module)
    if imported:
        for names, name, stock in list(_earlier_imports()):
            names[name] = _ours(stock)


def needs_the_real_one(module_globals: Mapping[str, Any]) -> bool:
    return f"{module_globals.get('__name__')}.".startswith(_NEED_THE_REAL_ONE)


def _is_stock(value: Any) -> bool:
    # Unlike `isinstance`, this wakes no lazy object.
    if not issubclass(type(value), type):
        return False
    return value.__name__ in _OURS and getattr(value, "__module__", None) in _MODULES


def _ours(stock: type) -> Any:
    return getattr(import_module(_OURS[stock.__name__]), stock.__name__)


def _earlier_imports() -> Iterator[tuple[dict[str, Any], str, type]]:
    """The globals that `from ... import Interpreter` has already bound."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")
            if not needs_the_real_one(names) and names.get("__name__") not in _MODULES:
                yield from ((names, k, v) for k, v in list(names.items()) if _is_stock(v))


def _redirect(module: ModuleType) -> None:
    if type(module) is ModuleType:
        module.__class__ = _RedirectedModule


class _RedirectedModule(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name in _OURS and _is_stock(value):
            return value if needs_the_real_one(sys._getframe(1).f_globals) else _ours(value)
        return value


class _RedirectingFinder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            spec.loader = _RedirectingLoader(spec.loader)
        return spec


class _RedirectingLoader(Loader):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        if sys.modules.get(module.__name__) is module:  # the back ends' private copy is not
            _redirect(module)

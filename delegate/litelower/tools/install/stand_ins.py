"""Modules in the place of tflite_runtime, and of `tf.lite` where TensorFlow is not installed.

Many packages import TensorFlow to learn whether they can use all of it. So only code that speaks
of `lite` is given the stand-in, and an `import` statement leaves no trace of it in `sys.modules`.
"""

from __future__ import annotations

import builtins
import linecache
import logging
import re
import sys
from collections.abc import Mapping, Sequence
from functools import cache, partial
from importlib import import_module, util
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any

from litelower.tools.install.redirection import needs_the_real_one

_EXPERIMENTAL = ("OpResolverType", "load_delegate")
_INTERPRETER = ("Interpreter", "InterpreterWithCustomOps", "SignatureRunner", "Delegate")
_TENSORFLOWS = ("tensorflow", "tensorflow.compat.v1", "tensorflow.compat.v2")
# Each module, with the names that it takes from our interpreter's module or else from LiteRT's.
_CONTENTS: dict[str, tuple[str, ...]] = {
    "tflite_runtime": (),
    "tflite_runtime.interpreter": (*_INTERPRETER, *_EXPERIMENTAL),
    **dict.fromkeys((*_TENSORFLOWS, "tensorflow.compat", "tensorflow.lite.python"), ()),
    **{f"{root}.lite": ("Interpreter",) for root in _TENSORFLOWS},
    **{f"{root}.lite.experimental": _EXPERIMENTAL for root in _TENSORFLOWS},
    "tensorflow.lite.python.interpreter": (*_INTERPRETER, *_EXPERIMENTAL),
    "tensorflow.lite.python.lite": ("Interpreter", *_EXPERIMENTAL),
}
# Releases whose interpreter has nothing that ours lacks, for programs that check.
_VERSIONS = {"tflite_runtime": "2.14.0+litelower", "tensorflow": "2.20.0+litelower"}
_SPEAKS_OF_LITE = re.compile(r"\.lite\b|\bimport\b[\w\s,(]*\blite\b")


def start() -> None:
    if any(isinstance(finder, _StandInFinder) for finder in sys.meta_path):
        return
    # The real tflite_runtime.interpreter is never needed, and does not load beside NumPy 2.
    names = {"tflite_runtime.interpreter"}
    for package in ("tflite_runtime", "tensorflow"):
        if not _is_installed(package):
            names.update(name for name in _CONTENTS if name.partition(".")[0] == package)
    sys.meta_path.insert(0, _StandInFinder(names))
    if "tensorflow" in names:
        _answer_import_statements()


def _is_installed(package: str) -> bool:
    try:
        return bool(sys.modules.get(package) or util.find_spec(package))
    except ImportError:  # from a finder that keeps it out
        return False


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if (inner := f"{self.__name__}.{name}") in _CONTENTS:
            return _stand_in(inner)
        if name in _CONTENTS[self.__name__]:
            from litelower import interpreter
            from litelower_lowering.litert import stock

            return getattr(interpreter if name in interpreter.__all__ else stock.module(), name)
        raise AttributeError(
            f"{inner} needs the real {inner.partition('.')[0]}; litelower stands in only for "
            "its interpreter"
        )

    def __dir__(self) -> list[str]:
        return [*vars(self), *self.__all__]


@cache
def _stand_in(name: str) -> ModuleType:
    module = _StandIn(name)
    inner = [each.rpartition(".")[2] for each in _CONTENTS if each.rpartition(".")[0] == name]
    vars(module).update(__all__=[*_CONTENTS[name], *inner])
    if name in _VERSIONS:
        vars(module).update(__version__=_VERSIONS[name])
    if name in _TENSORFLOWS:  # programs that use only `tf.lite` still quieten TensorFlow
        vars(module).update(get_logger=partial(logging.getLogger, "tensorflow"))
    return module


class _StandInFinder(MetaPathFinder, Loader):
    def __init__(self, names: set[str]) -> None:
        self._names = names

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._names or (name == "tensorflow" and not _is_imported_by_name()):
            return None
        return ModuleSpec(name, self, is_package=not name.endswith(".interpreter"))

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _stand_in(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def _is_imported_by_name() -> bool:
    """Whether `import_module` is at work for code that wants `tf.lite`, and not `find_spec`."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_filename.startswith("<frozen importlib._bootstrap"):
        frame = frame.f_back
    if frame is None or frame.f_back is None or frame.f_code is not import_module.__code__:
        return False
    return _wants_lite(frame.f_back.f_globals)


def _answer_import_statements() -> None:
    ordinary = builtins.__import__

    def answer(
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        is_asked = name in _CONTENTS and name.startswith("tensorflow") and not level
        if is_asked and not PathFinder.find_spec("tensorflow"):  # the path may have grown
            if _wants_lite(globals or sys._getframe(1).f_globals):
                return _stand_in(name if fromlist else "tensorflow")
            raise ModuleNotFoundError("No module named 'tensorflow'", name="tensorflow")
        return ordinary(name, globals, locals, fromlist or (), level)

    builtins.__import__ = answer


def _wants_lite(module_globals: Mapping[str, Any]) -> bool:
    """Code without a file, as in a notebook, may come to it later."""
    if needs_the_real_one(module_globals):
        return False
    lines = linecache.getlines(module_globals.get("__file__") or "", dict(module_globals))
    return not lines or bool(_SPEAKS_OF_LITE.search("".join(lines)))

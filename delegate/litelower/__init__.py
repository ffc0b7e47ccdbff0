"""A delegate and compiler for .tflite models that explains every node."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from litelower.interpreter import Interpreter as Interpreter
    from litelower.interpreter import OpResolverType as OpResolverType
    from litelower.interpreter import load_delegate as load_delegate
    from litelower.loading import LoadedModel as LoadedModel
    from litelower.loading import load as load
    from litelower.planning.report import Report as Report
    from litelower.planning.report import inspect as inspect
    from litelower.plugin import Delegate as Delegate
    from litelower.render.dot import to_dot as to_dot
    from litelower.render.html import to_html as to_html
    from litelower.runtime.random_inputs import random_inputs as random_inputs
    from litelower.tools.bench import bench as bench
    from litelower.tools.bench.profiling import profile as profile
    from litelower.tools.compare import compare as compare
    from litelower.tools.convert import convert as convert
    from litelower.tools.media.samples import Preprocessing as Preprocessing
    from litelower.tools.regress import regress as regress
    from litelower.tools.regress.baseline import check_baseline as check_baseline
    from litelower.tools.run_files import run_files as run_files
    from litelower_models.builder import Builder as Builder
    from litelower_models.diagnostics import Diagnostic as Diagnostic
    from litelower_models.diagnostics import ModelError as ModelError

# Loaded on first use, so that `litelower --help` imports no NumPy.
_HOMES = {
    "Builder": "litelower_models.builder",
    "Delegate": "litelower.plugin",
    "Diagnostic": "litelower_models.diagnostics",
    "Interpreter": "litelower.interpreter",
    "LoadedModel": "litelower.loading",
    "ModelError": "litelower_models.diagnostics",
    "OpResolverType": "litelower.interpreter",
    "Preprocessing": "litelower.tools.media.samples",
    "Report": "litelower.planning.report",
    "compare": "litelower.tools.compare",
    "check_baseline": "litelower.tools.regress.baseline",
    "convert": "litelower.tools.convert",
    "bench": "litelower.tools.bench",
    "profile": "litelower.tools.bench.profiling",
    "inspect": "litelower.planning.report",
    "load": "litelower.loading",
    "load_delegate": "litelower.interpreter",
    "random_inputs": "litelower.runtime.random_inputs",
    "regress": "litelower.tools.regress",
    "run_files": "litelower.tools.run_files",
    "to_dot": "litelower.render.dot",
    "to_html": "litelower.render.html",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})

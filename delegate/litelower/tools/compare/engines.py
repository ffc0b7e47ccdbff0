"""The ways to run a model that can be compared: litelower's back ends and stock LiteRT's paths."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from litelower.loading import load
from litelower.planning.registry import backend_names
from litelower.tools.media.samples import Calls
from litelower_lowering.backends.base import Backend
from litelower_lowering.litert import gpu, micro
from litelower_lowering.litert.stock import LITERT_ERRORS, Kernels, run_calls
from litelower_models.format.writer import file_content
from litelower_models.graph import Model

_STOCK_PATHS: dict[str, Kernels] = {
    "litert": "xnnpack",
    "litert-builtin": "builtin",
    "litert-reference": "reference",
}
_DESCRIPTIONS = {
    "litelower": "litelower's default plan",
    "litert": "stock LiteRT with XNNPACK",
    "litert-builtin": "stock LiteRT without XNNPACK",
    "litert-reference": "stock LiteRT's reference kernels",
    "litert-gpu": "LiteRT's GPU accelerator",
    "micro": "TFLite Micro",
}


class _Device(NamedTuple):
    is_installed: Callable[[], bool]
    run: Callable[[bytes, Calls], Calls]
    lack: str  # what is missing where it is not


_DEVICES = {
    "litert-gpu": _Device(
        gpu.is_installed, gpu.run_on_gpu, "LiteRT finds no GPU driver that it can use"
    ),
    "micro": _Device(
        micro.is_installed, micro.run_micro, "it needs `pip install --pre tflite-micro`"
    ),
}
EXACT = ("litert-reference", "numpy")

EngineChoice = str | Backend


class EngineError(Exception):
    """An engine cannot load or run a model."""


def engine_names() -> list[str]:
    return [*_DESCRIPTIONS, *backend_names()]


def check_installed(name: str) -> None:
    """Raises ValueError for a device's engine that this machine lacks."""
    if name in _DEVICES and not _DEVICES[name].is_installed():
        raise ValueError(f"the engine {name} is not available: {_DEVICES[name].lack}")


def description(name: str) -> str:
    return _DESCRIPTIONS.get(name, f"litelower's {name} back end")


def backends_of(engine: EngineChoice) -> Sequence[EngineChoice] | None:
    return None if isinstance(engine, str) and engine in _DESCRIPTIONS else [engine]


def run_engine(
    engine: EngineChoice, model: Model, calls: Calls, threads: int = 1, *, unfused: bool = False
) -> Calls:
    """The outputs of each call, from the initial state. The inputs' shapes resize the model.

    `unfused` makes stock LiteRT keep every tensor, so that XNNPACK merges no nodes.
    """
    try:
        if isinstance(engine, str) and engine in _STOCK_PATHS:
            content = file_content(model)
            return run_calls(content, calls, _STOCK_PATHS[engine], threads, unfused=unfused)
        if isinstance(engine, str) and engine in _DEVICES:
            return _DEVICES[engine].run(file_content(model), calls)
        run = load(model, backends_of(engine), [array.shape for array in calls[0]], threads)
        return [run(*inputs) for inputs in calls]
    except LITERT_ERRORS as error:  # ModelError is one of them
        raise EngineError(" ".join(str(error).split())) from None

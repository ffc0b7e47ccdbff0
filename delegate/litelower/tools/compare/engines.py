"""The ways to run a model that can be compared: litelower's back ends and stock LiteRT's paths."""

from __future__ import annotations

from collections.abc import Sequence

from litelower.loading import load
from litelower.planning.placement import BACKEND_NAMES
from litelower.tools.media.samples import Calls
from litelower_lowering.litert.stock import LITERT_ERRORS, Kernels, run_calls
from litelower_models.format.writer import write_model
from litelower_models.graph import Model

_STOCK_PATHS: dict[str, Kernels] = {
    "litert": "xnnpack",
    "litert-builtin": "builtin",
    "litert-reference": "reference",
}
DESCRIPTIONS = {
    "litelower": "litelower's default plan",
    **{name: f"litelower's {name} back end" for name in BACKEND_NAMES},
    "litert": "stock LiteRT with XNNPACK",
    "litert-builtin": "stock LiteRT without XNNPACK",
    "litert-reference": "stock LiteRT's reference kernels",
}
EXACT = ("litert-reference", "numpy")


class EngineError(Exception):
    """An engine cannot load or run a model."""


def backends_of(engine: str) -> Sequence[str] | None:
    return [engine] if engine in BACKEND_NAMES else None


def is_stock(engine: str) -> bool:
    return engine in _STOCK_PATHS


def run_engine(
    engine: str, model: Model, calls: Calls, threads: int = 1, *, unfused: bool = False
) -> Calls:
    """The outputs of each call, from the initial state. The inputs' shapes resize the model.

    `unfused` makes stock LiteRT keep every tensor, so that XNNPACK merges no nodes.
    """
    try:
        if is_stock(engine):
            content = write_model(model) if model.source is None else model.source.tobytes()
            return run_calls(content, calls, _STOCK_PATHS[engine], threads, unfused=unfused)
        run = load(model, backends_of(engine), [array.shape for array in calls[0]], threads)
        return [run(*inputs) for inputs in calls]
    except LITERT_ERRORS as error:  # ModelError is one of them
        raise EngineError(" ".join(str(error).split())) from None

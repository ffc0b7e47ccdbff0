"""The ways to run a model that can be compared: litelower's back ends and stock LiteRT's paths."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from litelower.loading import load
from litelower.media.samples import Calls
from litelower.placement import BACKEND_NAMES
from litelower_lowering.backends.litert import LITERT_ERRORS, silence_greeting
from litelower_models.graph import Array, Model
from litelower_models.writer import write_model

_STOCK_PATHS = {
    "litert": OpResolverType.BUILTIN,
    "litert-builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "litert-reference": OpResolverType.BUILTIN_REF,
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
            with warnings.catch_warnings(action="ignore"):  # of the memory that `unfused` takes
                return _run_stock(engine, model, calls, threads, unfused)
        run = load(model, backends_of(engine), [array.shape for array in calls[0]], threads)
        return [run(*inputs) for inputs in calls]
    except LITERT_ERRORS as error:  # ModelError is one of them
        raise EngineError(" ".join(str(error).split())) from None


def _run_stock(engine: str, model: Model, calls: Calls, threads: int, unfused: bool) -> Calls:
    silence_greeting()
    stock = Interpreter(
        model_content=write_model(model) if model.source is None else model.source.tobytes(),
        num_threads=threads,
        experimental_op_resolver_type=_STOCK_PATHS[engine],
        experimental_preserve_all_tensors=unfused,
    )
    details = stock.get_input_details()
    for detail, array in zip(details, calls[0], strict=True):
        if tuple(detail["shape"]) != array.shape:
            stock.resize_tensor_input(detail["index"], array.shape)
    stock.allocate_tensors()
    results: list[list[Array]] = []
    for inputs in calls:
        for detail, array in zip(details, inputs, strict=True):
            if array.size:
                stock.set_tensor(detail["index"], array)
        stock.invoke()
        results.append(
            [
                # LiteRT sizes an empty output, but cannot return it.
                np.empty(d["shape"], d["dtype"])
                if 0 in d["shape"]
                else stock.get_tensor(d["index"])
                for d in stock.get_output_details()
            ]
        )
    return results

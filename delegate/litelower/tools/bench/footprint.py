"""Load time and memory, measured in a process that has done nothing else."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import psutil

from litelower.planning.registry import Backends, is_registered, name_of
from litelower.tools.bench.timing import Inputs, whole_call
from litelower_lowering.backends.base import Backend
from litelower_lowering.ir.definition import operators
from litelower_lowering.litert import child, plugins, stock
from litelower_models.graph import Array

STOCK, DEFAULT = "litert", "default"


@dataclass(frozen=True)
class Engine:
    """Stock LiteRT, the default plan, or one back end with NumPy for what it refuses."""

    choice: str | Backend
    threads: int = 1
    precision: str = "float32"

    @property
    def name(self) -> str:
        return name_of(self.choice)

    @property
    def backends(self) -> Backends | None:
        if self.name == DEFAULT:
            return None
        return [self.choice] if self.name == "numpy" else [self.choice, "numpy"]

    @property
    def needs_this_process(self) -> bool:
        """Whether it may use a definition of the caller's, which a fresh child would lack."""
        if not isinstance(self.choice, str):
            return True
        has_own_operators = any(hasattr(each.op, "defined_by") for each in operators().values())
        return (has_own_operators or is_registered(self.choice)) and not plugins.imported

    def open(self, model: str | bytes, inputs: Inputs) -> Callable[[], list[Array]]:
        source: dict[str, Any] = {
            "model_path" if isinstance(model, str) else "model_content": model
        }
        if self.name == STOCK:
            return whole_call(stock.open_interpreter(**source, num_threads=self.threads), inputs)
        from litelower.interpreter import Interpreter

        ours = Interpreter(
            **source, num_threads=self.threads, backends=self.backends, precision=self.precision
        )
        return whole_call(ours, inputs)


@dataclass(frozen=True)
class Footprint:
    load_seconds: float
    memory_bytes: int  # resident memory that a load and a call add


def measure(
    engine: Engine,
    model: str | bytes,
    inputs: Inputs,
    cache: str | None = None,
    inherit: bool = False,
) -> Footprint | str:
    """The footprint, or why the engine cannot run the model. `cache` replaces the kernel cache."""
    environment = {"LITELOWER_CACHE": cache} if cache else {}
    try:
        return child.call(
            _measure_here, engine, model, inputs, environment=environment, inherit=inherit
        )
    except child.ChildFailed as failure:
        return f"it {failure}"
    except (*stock.LITERT_ERRORS, ImportError) as error:
        return " ".join(str(error).split())


def _measure_here(engine: Engine, model: str | bytes, inputs: Inputs) -> Footprint:
    # Imports are no part of a load.
    import litelower.interpreter  # noqa: F401
    import litelower_lowering.backends.jit.runtime.program
    import litelower_lowering.backends.xnnpack
    import litelower_lowering.ops  # noqa: F401

    stock.module()
    process = psutil.Process()
    before, start = process.memory_info().rss, perf_counter()
    call = engine.open(model, inputs)
    seconds = perf_counter() - start
    call()
    return Footprint(seconds, process.memory_info().rss - before)

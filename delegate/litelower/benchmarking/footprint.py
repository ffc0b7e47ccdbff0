"""Load time and memory, measured in a process that has done nothing else."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import psutil

from litelower.benchmarking.timing import whole_call
from litelower_models.graph import Array

STOCK, DEFAULT = "litert", "default"


@dataclass(frozen=True)
class Engine:
    """Stock LiteRT, the default plan, or one back end with NumPy for what it refuses."""

    name: str
    threads: int = 1
    precision: str = "float32"

    @property
    def backends(self) -> list[str] | None:
        return None if self.name == DEFAULT else list(dict.fromkeys([self.name, "numpy"]))

    def open(self, model: str | bytes, inputs: Sequence[Array]) -> Callable[[], list[Array]]:
        source: dict[str, Any] = {
            "model_path" if isinstance(model, str) else "model_content": model
        }
        if self.name == STOCK:
            from ai_edge_litert.interpreter import Interpreter as StockInterpreter

            return whole_call(StockInterpreter(**source, num_threads=self.threads), inputs)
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
    engine: Engine, model: str | bytes, inputs: Sequence[Array], cache: str | None = None
) -> Footprint | str:
    """The footprint, or why the engine cannot run the model. `cache` replaces the kernel cache."""
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((engine, model, inputs)),
        capture_output=True,
        env=os.environ | ({"LITELOWER_CACHE": cache} if cache else {}),
        check=False,
    )
    if child.returncode:
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        return lines[-1] if child.returncode > 0 and lines else "it crashes"
    seconds, size = child.stdout.split()[-2:]
    return Footprint(float(seconds), int(size))


def _measure_here(engine: Engine, model: str | bytes, inputs: Sequence[Array]) -> None:
    # Imports are no part of a load.
    import ai_edge_litert.interpreter  # noqa: F401

    import litelower.interpreter  # noqa: F401
    import litelower_lowering.backends.jit.program
    import litelower_lowering.backends.xnnpack
    import litelower_lowering.ops  # noqa: F401

    process = psutil.Process()
    before, start = process.memory_info().rss, perf_counter()
    call = engine.open(model, inputs)
    seconds = perf_counter() - start
    call()
    sys.stdout.write(f"{seconds} {process.memory_info().rss - before}\n")


if __name__ == "__main__":
    _measure_here(*pickle.load(sys.stdin.buffer))

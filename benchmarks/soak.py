"""Check that calls, loads and resizes leave memory, threads and file descriptors flat.

Run `python benchmarks/soak.py`. It exits with 1 if anything grows.
"""

from __future__ import annotations

import argparse
import gc
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

import litelower

WIDTH = 512
MOST_GROWTH_MB = 16  # allocators keep some of what was freed


def write_model(path: Path) -> None:
    """A dense layer with 1 MB of weights that is worth a thread pool, and a CUMSUM after it."""
    b = litelower.Builder()
    weights = b.constant(np.random.default_rng(0).normal(size=(WIDTH, WIDTH)), "float32")
    x, hidden = b.input([-1, WIDTH]), b.tensor([-1, WIDTH])
    b.node("FULLY_CONNECTED", [x, weights, None], [hidden], "FullyConnectedOptions")
    b.node("CUMSUM", [hidden, b.constant(1)], [b.output([-1, WIDTH])], "CumsumOptions")
    path.write_bytes(b.build())


def usage() -> np.ndarray:
    gc.collect()
    process = psutil.Process()
    return np.array([process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()])


def stays_flat(title: str, count: int, action: Callable[[int], object]) -> bool:
    for turn in range(max(count // 10, 14)):  # caches and pools fill first
        action(turn)
    before = usage()
    for turn in range(count):
        action(turn)
    megabytes, threads, descriptors = usage() - before
    growth = f"{megabytes:+.1f} MB, {threads:+.0f} threads, {descriptors:+.0f} descriptors"
    print(f"{count:,} {title}: {growth}")
    return bool(megabytes < MOST_GROWTH_MB and threads <= 0 and descriptors <= 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--cycles", type=int, default=1_000, help="loads, and resizes")
    parser.add_argument("--backends", nargs="+")
    options = parser.parse_args()
    x = np.ones((8, WIDTH), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        write_model(path := Path(folder, "soak.tflite"))

        def load() -> litelower.LoadedModel:
            return litelower.load(path, options.backends, [x.shape], num_threads=2)

        def resize(turn: int) -> None:
            rows = 4 + turn % 7  # more sizes than the interpreter remembers
            interpreter.resize_tensor_input(1, [rows, WIDTH])
            interpreter.allocate_tensors()
            interpreter.set_tensor(1, np.ones((rows, WIDTH), np.float32))
            interpreter.invoke()

        run = load()
        interpreter = litelower.Interpreter(path, num_threads=2, backends=options.backends)
        results = [
            stays_flat("calls", options.calls, lambda _: run(x)),
            stays_flat("loads", options.cycles, lambda _: load()(x)),
            stays_flat("resizes", options.cycles, resize),
        ]
    return not all(results)


if __name__ == "__main__":
    raise SystemExit(main())

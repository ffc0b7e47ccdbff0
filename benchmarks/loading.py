"""Load time and memory beside OpenVINO's compile time and LiteRT's memory.

    python benchmarks/loading.py quantized float small

Each figure is from a fresh process, with imports apart.
"""

import subprocess
import sys
import tempfile
import time
from statistics import geometric_mean

import litelower
from litelower.tools.bench.footprint import DEFAULT, STOCK, Engine, measure
from suite import compile_openvino, models_in


def openvino_seconds(path):
    child = subprocess.run([sys.executable, __file__, "--openvino", path], capture_output=True)
    return None if child.returncode else float(child.stdout)


def main(suites):
    print("| model | OpenVINO s | cold s | warm s | LiteRT MB | litelower MB |")
    print("| --- |" + " ---: |" * 5)
    colds, warms, excess = [], [], []
    for path in (str(path) for suite in suites for path in models_in(suite)):
        inputs, peer = litelower.random_inputs(path), openvino_seconds(path)
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (measure(Engine(DEFAULT), path, inputs, cache) for _ in range(2))
        stock, ours = (
            measure(Engine(STOCK), path, inputs).memory_bytes / 1e6,
            warm.memory_bytes / 1e6,
        )
        excess.append(ours - 1.25 * stock)
        if peer:
            colds.append(cold.load_seconds / peer)
            warms.append(peer / warm.load_seconds)
        times = f"{peer or 0:.3f} | {cold.load_seconds:.3f} | {warm.load_seconds:.3f}"
        print(
            f"| {path.rpartition('/')[2][:-7]} | {times} | {stock:.1f} | {ours:.1f} |", flush=True
        )
    print(f"\nCold: {geometric_mean(colds):.2f}x OpenVINO's time (target: at most 3x)")
    print(f"Warm: {geometric_mean(warms):.2f}x as fast as OpenVINO (target: 3x)")
    print(f"Memory: at most {max(excess):.1f} MB above 1.25x LiteRT's (target: 20 MB)")


if __name__ == "__main__":
    if sys.argv[1] == "--openvino":
        import openvino  # noqa: F401

        given = litelower.random_inputs(sys.argv[2])
        start = time.perf_counter()
        compile_openvino(sys.argv[2], given, 1)
        print(time.perf_counter() - start)
    else:
        main(sys.argv[1:])

"""Measure that cost is linear below the limits, and that refusal is prompt beyond them.

    python benchmarks/scaling.py [nodes] [weights] [refusals]

Each figure comes from a fresh process with an empty kernel cache, and leaves out the imports.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import litelower
from litelower_lowering.ir import limits
from support import extremes

CAP = 2 * 10**9
MB = 10**6


def measure_here(action: str, path: str, cap: str) -> None:
    warm_up = extremes.chain(4).build()
    getattr(litelower, action)(warm_up)
    if int(cap):
        resource.setrlimit(resource.RLIMIT_AS, (int(cap), int(cap)))
    before, start, codes = peak_memory(), time.perf_counter(), []
    try:
        getattr(litelower, action)(path)
    except litelower.ModelError as error:
        codes = sorted({finding.code for finding in error.diagnostics})
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "memory": peak_memory() - before, "codes": codes}))


def peak_memory() -> int:
    """Of this program alone: getrusage would include the process that started it."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def measure(action: str, path: Path, cap: int = 0) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--measure", action, str(path), str(cap)]
        environment = os.environ | {"LITELOWER_CACHE": cache}
        return json.loads(subprocess.check_output(command, env=environment))


def table(*headings: str) -> None:
    print()
    row(*headings)
    row(*["---"] * len(headings))


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def compare(name: str, small: Path, large: Path) -> None:
    for action in ("inspect", "load"):
        first, second = measure(action, small), measure(action, large)
        assert not first["codes"] + second["codes"], (first, second)
        cells = (f"{r['seconds']:.3f} s, {r['memory'] / MB:.0f} MB" for r in (first, second))
        row(name, action, *cells, f"{second['seconds'] / first['seconds']:.1f}x")


def nodes(folder: Path) -> None:
    table("Graph", "Action", "1,000 nodes", "10,000 nodes", "Time")
    for shape in extremes.SHAPES:
        for name, count in (("small", 1000), ("large", 10_000)):
            (folder / name).write_bytes(shape(count).build())
        compare(shape.__name__, folder / "small", folder / "large")


def weights(folder: Path) -> None:
    table("Graph", "Action", "100 MB", "1 GB", "Time")
    extremes.save_heavy(extremes.heavy(100 * MB), folder / "small")
    extremes.save_heavy(extremes.heavy(1000 * MB), folder / "large")
    compare("dense layers", folder / "small", folder / "large")
    extremes.save_heavy(extremes.heavy(2500 * MB, ["float32", "float16", "int4"]), folder / "huge")
    result = measure("inspect", folder / "huge")
    print(f"\nInspecting 2.5 GB: {result['seconds']:.3f} s, {result['memory'] / MB:.0f} MB")


def refusals(folder: Path) -> None:
    def too_many_nodes() -> litelower.Builder:
        b = extremes.live_tensors(1, 4)
        b.graph.nodes *= limits.MOST_NODES + 1
        return b

    table("Model", "File", "Refused under a 2 GB cap in", "Code")
    for make in [*extremes.OVER_A_LIMIT, too_many_nodes]:
        size = (folder / "model").write_bytes(make().build())
        result = measure("load", folder / "model", CAP)
        codes = ", ".join(result["codes"]) or "NOT REFUSED"
        row(make.__name__.replace("_", " "), f"{size:,} B", f"{result['seconds']:.3f} s", codes)


def main() -> None:
    parts = {part.__name__: part for part in (nodes, weights, refusals)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure_here(*arguments.measure)
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.parts or parts:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()

"""Find the files on which any interface is slower than stock LiteRT.

    python benchmarks/corners.py FOLDER [FOLDER ...]

Every file that LiteRT runs is timed through `Interpreter`, `load`, `CompiledModel` and `Delegate`,
beside LiteRT's `Interpreter`. It lists the ratios under 0.9 where LiteRT takes over 20 µs.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from litelower.tools.bench.timing import race
from suite import INTERFACES, inputs_for, litert_call, our_call

LEAST_SECONDS, LEAST_RATIO = 20e-6, 0.9


def ratios(path, seconds):
    """LiteRT's time, and its ratio to that of each interface that takes the file."""
    settings = {"threads": 1, "backends": None, "precision": "float32"}
    inputs = inputs_for(path)
    calls = {"litert": litert_call(path, inputs, argparse.Namespace(**settings))}
    calls["litert"]()
    for name in INTERFACES:
        try:
            call = our_call(path, inputs, argparse.Namespace(**settings, through=name))
            call()
            calls[name] = call
        except (RuntimeError, ValueError, TypeError) as error:
            print(f"{path.stem} does not run through {name}: {str(error)[:100]!r}")
    times = {name: float(np.median(each)) for name, each in race(calls, seconds).items()}
    stock = times.pop("litert")
    return stock, {name: stock / time for name, time in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("places", nargs="+", type=Path, help="folders or .tflite files")
    parser.add_argument("--seconds", type=float, default=0.03, help="for each engine and model")
    options, counted = parser.parse_args(), []
    for place in options.places:
        for path in sorted(place.glob("*.tflite")) if place.is_dir() else [place]:
            try:
                with ProcessPoolExecutor(1) as child:  # LiteRT aborts on some files
                    stock, found = child.submit(ratios, path, options.seconds).result()
            except (RuntimeError, ValueError) as error:
                print(f"{path.stem} is left out: {str(error)[:100]!r}")
                continue
            counted += [found] * (stock > LEAST_SECONDS)
            if stock > LEAST_SECONDS and min(found.values(), default=1) < LEAST_RATIO:
                cells = ", ".join(f"{name} {ratio:.2f}" for name, ratio in found.items())
                print(f"{path.stem}: LiteRT {stock * 1e6:.0f} µs; {cells}", flush=True)
    for name in INTERFACES:
        own = [found[name] for found in counted if name in found]
        print(f"{name}: {len(own)} files, mean {geometric_mean(own):.2f}x, worst {min(own):.2f}x")


if __name__ == "__main__":
    main()

"""Time input sizes that a model has not seen, beside LiteRT.

    python benchmarks/sizes.py mobilenet_v2.tflite --axes 1,2

Each size stretches those axes of every input by a factor of its own. An axis of 1 counts up in
steps of --step. The time is that of resizing, allocating and one call, with an empty kernel cache.
The target is 20 times LiteRT's.
"""

import argparse
import os
import tempfile
import time
from statistics import median

import numpy as np
from ai_edge_litert.interpreter import Interpreter as StockInterpreter

import litelower

SIZES, COMPILED_SIZES = 24, 3


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def new_size(interpreter, shapes):
    """The seconds up to the end of its first call, and those of a later call."""

    def first_call():
        for detail, shape in zip(interpreter.get_input_details(), shapes, strict=True):
            interpreter.resize_tensor_input(detail["index"], shape)
        interpreter.allocate_tensors()
        for detail, shape in zip(interpreter.get_input_details(), shapes, strict=True):
            interpreter.set_tensor(detail["index"], np.ones(shape, detail["dtype"]))
        interpreter.invoke()

    return timed(first_call), median(timed(interpreter.invoke) for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--axes", default="1,2")
    parser.add_argument("--step", type=int, default=1)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    axes = list(map(int, options.axes.split(",")))
    stock, ours = StockInterpreter(options.model), litelower.Interpreter(options.model)
    declared, rows = [detail["shape"] for detail in stock.get_input_details()], []
    for turn in range(SIZES):
        shapes, factors = [shape.copy() for shape in declared], rng.uniform(0.6, 1.5, len(axes))
        for shape in shapes:
            shape[axes] = np.where(
                shape[axes] > 1, shape[axes] * factors, (turn + 1) * options.step
            )
        rows.append((*new_size(stock, shapes), *new_size(ours, shapes)))
    stock_first, _, first, later = np.array(rows[COMPILED_SIZES:]).T * 1e3
    exact = new_size(litelower.Interpreter(options.model), shapes)[1] * 1e3
    print(
        f"The first {COMPILED_SIZES} sizes:",
        *(f"{row[2] * 1e3:.0f} ms" for row in rows[:COMPILED_SIZES]),
    )
    print(f"Later ones: median {median(first):.1f} ms, worst {max(first):.1f} ms")
    ratio = median(first / stock_first)
    print(f"LiteRT: {median(stock_first):.1f} ms, and we take {ratio:.1f} times that")
    print(f"A call at the last size takes {later[-1] / exact:.2f} times that of a fresh load")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["LITELOWER_CACHE"]:
        main()

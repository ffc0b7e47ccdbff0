"""Time every operator alone, small and large, beside stock LiteRT. The worst ratio comes first.

python benchmarks/sweep.py [--backends numpy] [OPERATOR ...]
"""

import argparse
from statistics import geometric_mean

import numpy as np

import litelower
from litelower.tools.bench.footprint import STOCK, Engine
from litelower.tools.bench.timing import race, whole_call
from single_nodes import nodes

SIZES = {"small": 4, "large": 64}


def ratio(model, backends, seconds):
    """LiteRT's time over ours, and ours."""
    inputs = litelower.random_inputs(model)
    calls = {
        STOCK: Engine(STOCK).open(model, inputs),
        "ours": whole_call(litelower.Interpreter(model_content=model, backends=backends), inputs),
    }
    stock, ours = (np.median(samples) for samples in race(calls, seconds).values())
    return stock / ours, ours


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("operators", nargs="*")
    parser.add_argument("--backends", type=lambda text: text.split(","))
    parser.add_argument("--seconds", type=float, default=0.04)
    options = parser.parse_args()
    models, rows = {size: nodes(n) for size, n in SIZES.items()}, []
    for op in options.operators or models["large"]:
        small, large = (
            ratio(models[size][op], options.backends, options.seconds) for size in SIZES
        )
        node = litelower.inspect(models["large"][op], options.backends).nodes[-1]
        rows.append((*large, small[0], op, node.backend or node.status))
    print("| operator | runs on | large µs | large ratio | small ratio |")
    print("| --- | --- | ---: | ---: | ---: |")
    for large, seconds, small, op, where in sorted(rows):
        print(f"| {op} | {where} | {seconds * 1e6:.0f} | {large:.2f} | {small:.2f} |")
    means = (geometric_mean(row[column] for row in rows) for column in (0, 2))
    print("\nGeometric mean: {:.2f}x on large inputs, {:.2f}x on small ones".format(*means))


if __name__ == "__main__":
    main()

"""Reductions along axes and within segments."""

import math

import numpy as np

from support.generators import generator, pick, random_quant, random_shape
from support.generators.layout import NUMBERS, Typed


def random_axes(g, rank):
    return [g.axis(rank) for _ in range(g.rng.integers(4) if rank else 0)]


def reduce(g, op, data, axes, result, **settings):
    inputs = [data, g.ints(axes, at_run_time=0.1 if axes and op != "REDUCE_PROD" else 0)]
    g.node(op, inputs, [result], "ReducerOptions", keep_dims=bool(g.rng.integers(2)))
    return g.case(**settings)


@generator("REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL")
def extremes(op, rng):
    g = Typed(rng, ["bool"] if op in ("REDUCE_ANY", "REDUCE_ALL") else NUMBERS)
    shape = random_shape(rng, empty=0.15)
    return reduce(g, op, g.data(shape), random_axes(g, len(shape)), g.result())


@generator("MEAN", "SUM")
def sums(op, rng):
    g = Typed(rng, (*NUMBERS, "float32", "int8"))
    shape = random_shape(rng, empty=0 if g.quant else 0.15)
    axes = random_axes(g, len(shape))
    if rng.random() < 0.3:
        shape, axes = random_shape(rng, 4), [1, 2]
    span = pick(rng, 0.01, 1, 8, 8, 100, 1e4)
    result = g.output(None, g.type, **random_quant(rng, g.type, span))
    # The reference SUM reads int8 and int16 as if they were uint8.
    oracle = "builtin" if op == "SUM" and g.type in ("int8", "int16") else "reference"
    # Away from zero, so that a float sum's rounding error is small beside the sum.
    values = rng.normal(1, 1, shape) if g.type == "float32" else None
    return reduce(g, op, g.data(shape, values=values), axes, result, oracle=oracle)


@generator("REDUCE_PROD")
def product(op, rng):
    g = Typed(rng, ("float32", "int8", "int16", "int32", "int64"))
    shape = rng.integers(1, 4, rng.integers(1, 4)).tolist()
    axes = [g.axis(len(shape))] if g.quant else random_axes(g, len(shape))
    span = 4.0 ** math.prod(shape[axis] for axis in axes[:1])
    return reduce(
        g, op, g.data(shape), axes, g.output(None, g.type, **random_quant(rng, g.type, span))
    )


@generator("CUMSUM")
def cumsum(op, rng):
    g, shape = Typed(rng, ("float32", "int32", "int64")), random_shape(rng, range(1, 7))
    exclusive, reverse = map(bool, rng.integers(0, 2, 2))
    inputs = [g.data(shape), g.ints(g.axis(len(shape)), at_run_time=0.3)]
    g.node(op, inputs, [g.result(shape)], "CumsumOptions", exclusive=exclusive, reverse=reverse)
    return g.case()


@generator("SEGMENT_SUM")
def segment_sum(op, rng):
    g, shape = Typed(rng, ("float32", "int32")), random_shape(rng, range(1, 5))
    ids = np.cumsum([0, *rng.integers(0, 2, shape[0] - 1)])
    g.node(op, [g.data(shape), g.ints(ids, at_run_time=0.4)], [g.result()])
    return g.case()


@generator(*(f"UNSORTED_SEGMENT_{kind}" for kind in ("SUM", "PROD", "MAX", "MIN")))
def unsorted_segments(op, rng):
    g, shape = Typed(rng, ("float32", "int32")), random_shape(rng, range(1, 5))
    count = rng.integers(1, 9)
    ids = rng.integers(-1, count, shape[: rng.integers(len(shape)) + 1])
    g.node(op, [g.data(shape), g.ints(ids, at_run_time=0.6), g.ints(count)], [g.result()])
    return g.case()

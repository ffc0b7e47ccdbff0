"""Seeded generators of valid models, one module for each operator family.

    @generator("ADD", "SUB")
    def arithmetic(op, rng):
        g = Sketch(rng)
        shape = random_shape(rng)
        g.node(op, [g.feed(shape), g.feed(shape)], [g.output(shape)])
        return g.case()

An operator may have several generators. Each is run for every seed.
"""

import importlib
import pkgutil
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from litelower import Builder
from litelower_models.format import storage
from support.oracle import FLOAT_TOLERANCE, run_litert

GENERATORS = defaultdict(list)


@dataclass
class Case:
    model: bytes
    inputs: Sequence[np.ndarray]
    later_calls: Sequence[Sequence[np.ndarray]] = ()  # for models with state
    oracle: str = "reference"  # the first of LiteRT's paths that can run the model
    # Where LiteRT has no kernel: another outside oracle, from one call's inputs to its outputs.
    expected: Callable | None = None
    # For dynamic-range nodes: the same model on dequantized weights, in float arithmetic.
    float_model: bytes | None = None
    # For a node that XNNPACK computes in float16: the same node in float32. Its rounded results
    # are the oracle of the other back ends.
    wide_model: bytes | None = None
    tolerance: float = FLOAT_TOLERANCE
    note: str = ""  # shown when the case fails

    @property
    def calls(self):
        return [self.inputs, *self.later_calls]

    def results(self):
        if self.expected:
            return [self.expected(*inputs) for inputs in self.calls]
        return run_litert(self.model, self.calls, self.oracle)


def generator(*ops):
    """Register `function(op, rng) -> Case` for each of `ops`."""

    def register(function):
        for op in ops:
            GENERATORS[op].append(function)
        return function

    return register


def cases(op, seed):
    """One case from each generator of `op`."""
    for function in GENERATORS[op]:
        yield function(op, np.random.default_rng([seed, zlib.crc32(op.encode())]))


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_shape(rng, ranks=range(7), *, empty=0.0):
    """A small shape with odd sizes. With probability `empty`, one of them is 0."""
    rank = ranks if isinstance(ranks, int) else pick(rng, *ranks)
    shape = rng.integers(1, (2, 70, 20, 10, 7, 5, 4)[min(rank, 6)], rank).tolist()
    if rank and rng.random() < empty:
        shape[rng.integers(rank)] = 0
    return shape


def random_values(rng, shape, type="float32"):
    """Floats near 1, the whole range of types up to 16 bits, and small wider integers."""
    dtype = storage.dtype_of(type)
    if dtype.kind == "b":
        values = rng.random(shape) < 0.5
    elif dtype.kind == "c":
        values = rng.normal(size=shape) + 1j * rng.normal(size=shape)
    elif dtype.kind == "f":
        values = rng.normal(0, 2, shape)
    else:
        low, high = {"int4": (-8, 7), "int2": (-2, 1), "uint4": (0, 15)}.get(type) or (
            (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if dtype.itemsize <= 2
            else (-1000 * (dtype.kind == "i"), 1000)
        )
        values = rng.integers(low, high, shape, endpoint=True)
    return np.asarray(values).astype(dtype)


def random_quant(rng, type, span=None):
    """Keywords for `Builder.tensor`: a scale that covers about `span`, and a zero point."""
    if type not in ("int8", "uint8", "int16"):
        return {}
    span = (span or 8) * 2 ** rng.uniform(-1, 1)
    if type == "int16":
        return {"scale": span / 65535, "zero_point": 0}
    limits = np.iinfo(type)
    point = pick(rng, limits.min, limits.min + 128, *rng.integers(limits.min, limits.max, 3))
    return {"scale": span / 255, "zero_point": int(point)}


class Sketch(Builder):
    """A Builder that remembers an array for each input."""

    def __init__(self, rng):
        super().__init__()
        self.rng, self.arrays = rng, []

    def feed(self, shape, type="float32", *, values=None, **details):
        """Add an input with `values`, or with random ones."""
        values = random_values(self.rng, shape, type) if values is None else values
        self.arrays.append(np.asarray(values, storage.dtype_of(type)).reshape(shape))
        return self.input(shape, type, **details)

    def weights(self, shape, type="float32", **details):
        """Add a random constant."""
        return self.constant(random_values(self.rng, shape, type), type, **details)

    def case(self, **settings):
        return Case(self.build(), self.arrays, **settings)


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

"""Small models that once gave wrong values or were refused, against their stored outputs."""

import numpy as np
import pytest

import litelower
from support import corpus, oracle

CALLS = {"lstm_in_while_second_call": 2}  # each must give the stored outputs
# LiteRT's paths may round the activations of these differently. The faults were 30 times as large.
DYNAMIC_RANGE = {"dense_quant_spec": 2e-2}


@pytest.mark.parametrize("threads", [1, 2])
@corpus.each_model(corpus.names_beside("faults/values"))
def test_the_default_plan_gives_the_stored_outputs(name, threads):
    with np.load(corpus.path(name).with_suffix(".npz")) as stored:
        inputs, expected = (numbered(stored, prefix) for prefix in ("in", "out"))
    run = litelower.load(corpus.path(name), num_threads=threads)
    stem = corpus.path(name).stem
    for _ in range(CALLS.get(stem, 1)):
        for value, actual, wanted in zip(run.outputs.values(), run(*inputs), expected, strict=True):
            tolerance = DYNAMIC_RANGE.get(stem, oracle.FLOAT_TOLERANCE)
            oracle.assert_matches(actual, wanted, steps=int(bool(value.quant)), tolerance=tolerance)


def numbered(stored, prefix):
    return [stored[f"{prefix}{n}"] for n in range(sum(key.startswith(prefix) for key in stored))]

"""What is handed to LiteRT is right in whichever release is installed.

Older releases lack some reference kernels and get others wrong. So the expected values here are the
definitions', which the other tests hold to the newest release.
"""

import os

import numpy as np
import pytest

import litelower
from litelower_lowering.litert.release import is_litert_since
from litelower_models.format.reader import read_model
from support import oracle
from support.faults import rows
from support.generators import GENERATORS, cases

pytestmark = pytest.mark.oldest_litert
SEEDS = range(int(os.environ.get("LITELOWER_SEEDS", "4")))


@pytest.mark.parametrize("op", sorted(GENERATORS))
def test_the_host_and_xnnpack_agree_with_the_definitions(op):
    for case in (case for seed in SEEDS for case in cases(op, seed)):
        expected = oracle.run_litelower(case.model, case.calls, ["numpy"])
        exact = case.float_model and oracle.run_litelower(case.float_model, case.calls, ["numpy"])
        graph = read_model(case.model).subgraphs[0]
        for backends in ([], ["xnnpack"]):
            results = oracle.run_litelower(case.model, case.calls, backends)
            for call, position in np.ndindex(len(results), len(graph.outputs)):
                actual, wanted = results[call][position], expected[call][position]
                if exact:
                    oracle.assert_dynamic_range(actual, exact[call][position], wanted)
                else:
                    steps = int(graph.tensors[graph.outputs[position]].quantization is not None)
                    oracle.assert_matches(actual, wanted, steps=steps, tolerance=case.tolerance)


def test_a_quantization_recipe_is_followed_or_refused():
    b = litelower.Builder()
    rows()["dense_with_a_quantization_recipe"].make(b)
    x = np.linspace(-1, 3, 32, dtype=np.float32)[None]
    if is_litert_since(2, 4):  # what 2.4.1 and 2.5.1 give; without the recipe it is 3.2 and 6.4
        oracle.assert_matches(litelower.load(b.build())(x)[0], np.float32([[4.8, 9.6]]))
    else:
        with pytest.raises(litelower.ModelError, match="ignores its quantization recipe"):
            litelower.load(b.build())

"""float16 activations, where the generated nodes do not reach."""

import numpy as np
import pytest

from support import jit, oracle
from support.generators import Sketch

pytestmark = jit.needs_jit
HALF = "float16"


def on_jit(case):
    oracle.assert_runs_on(case.model, "jit")
    with jit.guard_pages("end"):
        return oracle.run_litelower(case.model, case.calls, ["jit"])[0]


@pytest.mark.parametrize("target", ["avx2", "neon-dot"])
def test_each_result_is_rounded_before_a_fused_node_reads_it(target):
    g, shape = Sketch(np.random.default_rng(0)), [5, 67]
    x, large = g.feed(shape), g.constant(np.float16(512))
    half, raised, lowered, scaled = (g.tensor(shape, HALF) for _ in range(4))
    g.node("CAST", [x], [half])
    g.node("ADD", [half, large], [raised], "AddOptions")
    g.node("ADD", [raised, g.constant(np.float16(-512))], [lowered], "AddOptions")
    g.node("MUL", [lowered, g.constant(np.float16(1.337))], [scaled], "MulOptions")
    g.node("CAST", [scaled], [g.output(shape)])
    with jit.on_target(target):
        (actual,) = on_jit(case := g.case())
    np.testing.assert_array_equal(actual, case.results()[0][0])


def test_movers_keep_every_bit():
    g = Sketch(np.random.default_rng(0))
    x, turned, joined, padded, picked = (
        g.feed([6, 37], HALF),
        *(g.tensor(None, HALF) for _ in "abcd"),
    )
    g.node("TRANSPOSE", [x, g.constant([1, 0])], [turned])
    g.node(
        "CONCATENATION",
        [turned, g.weights([37, 3], HALF)],
        [joined],
        "ConcatenationOptions",
        axis=1,
    )
    g.node("PAD", [joined, g.constant([[1, 2], [0, 3]])], [padded])
    g.node(
        "GATHER", [padded, g.feed([4], "int32", values=[39, 0, 5, 5])], [picked], "GatherOptions"
    )
    update = [g.feed([2, 5], HALF), g.feed([2], "int32", values=[1, 6])]
    g.node("DYNAMIC_UPDATE_SLICE", [picked, *update], [g.output(None, HALF)])
    np.testing.assert_array_equal(on_jit(case := g.case())[0], case.results()[0][0])


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_rows_are_looked_up_as_float16(kind):
    g = Sketch(np.random.default_rng(0))
    table = g.weights([9, 48], kind, scale=0.0625, zero_point=0)
    rows = g.feed([3], "int32", values=[8, 0, 4])
    g.node("EMBEDDING_LOOKUP", [rows, table], [g.output([3, 48], HALF)])
    np.testing.assert_array_equal(on_jit(case := g.case())[0], case.results()[0][0])


@pytest.mark.parametrize(("rows", "units"), [(1, 8), (20, 64)])
@pytest.mark.parametrize("backend", ["jit", "numpy"])
def test_dense_layers_take_quantized_weights(rows, units, backend):
    g = Sketch(rng := np.random.default_rng(0))
    weights, bias = rng.integers(-127, 128, (units, 96)), rng.normal(size=units).astype("f4")
    stored = g.constant(weights, "int8", scale=0.01, zero_point=0)
    inputs = [g.feed([rows, 96], HALF), stored, g.constant(bias)]
    g.node("FULLY_CONNECTED", inputs, [g.output([rows, units], HALF)], "FullyConnectedOptions")
    case = g.case(oracle="xnnpack")
    oracle.assert_runs_on(case.model, backend)
    ((actual,),) = oracle.run_litelower(case.model, case.calls, [backend])
    oracle.assert_dynamic_range(
        actual, case.inputs[0] @ (weights.T * 0.01) + bias, case.results()[0][0]
    )

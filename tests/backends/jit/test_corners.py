"""Sizes and values of single nodes that their generators do not reach."""

import numpy as np
import pytest

import litelower
from support import jit, oracle
from support.generators import Sketch, random_values

pytestmark = jit.needs_jit


@pytest.fixture
def g():
    return Sketch(np.random.default_rng(0))


def assert_exact(case):
    oracle.assert_runs_on(case.model, "jit")
    with jit.guard_pages("end"):
        ((actual,),) = oracle.run_litelower(case.model, case.calls, ["jit"])
    np.testing.assert_array_equal(actual, case.results()[0][0])


@pytest.mark.parametrize("scale", [1e-5, 4e-4, 0.05])
@pytest.mark.parametrize("shape", [[70, 3], [9, 257], [2, 20000]])
def test_int16_softmax_is_exact(g, shape, scale):
    data = g.feed(shape, "int16", scale=scale, zero_point=0)
    result = g.output(shape, "int16", scale=2**-15, zero_point=0)
    g.node("SOFTMAX", [data], [result], "SoftmaxOptions", beta=1.0)
    assert_exact(g.case())


@pytest.mark.parametrize("count", [12, 13, 100])
def test_many_tensors_are_added_in_order(g, count):
    g.node("ADD_N", [g.feed([3, 50]) for _ in range(count)], [g.output([3, 50])])
    assert_exact(g.case())


@pytest.mark.parametrize("count", [31, 32, 65, 1000])
def test_many_boundaries_are_halved(g, count):
    edges = np.sort(g.rng.integers(-300, 300, count)) / 2
    values = [*np.arange(-310, 310) / 2, np.inf, -np.inf, np.nan]
    data = g.feed([623], values=values)
    g.node("BUCKETIZE", [data], [g.output([623], "int32")], "BucketizeOptions", boundaries=edges)
    assert_exact(g.case())


@pytest.mark.parametrize("op", ["FLOOR_DIV", "FLOOR_MOD"])
@pytest.mark.parametrize("kind", ["int32", "float32"])
def test_large_numbers_are_divided(g, op, kind):
    ends = (
        [2**31 - 1, 1 - 2**31, 7, -7, 1, -1, 3]
        if kind == "int32"
        else [1e30, -3e9, 0.1, -7, 1, 1e-3, 3]
    )
    inputs = [g.feed(shape, kind, values=ends) for shape in ([7, 1], [7])]
    g.node(op, inputs, [g.output([7, 7], kind)])
    assert_exact(g.case())


@pytest.mark.parametrize(
    ("op", "kind", "bad", "words"),
    [
        ("DIV", "int8", 5, "by zero"),
        ("DIV", "int32", 0, "by zero"),
        ("FLOOR_MOD", "int64", 0, "by zero"),
        ("POW", "int32", -1, "negative power"),
    ],
)
def test_an_operand_outside_the_domain_fails_only_its_call(g, op, kind, bad, words):
    quant = {"scale": 0.1, "zero_point": 5} if kind == "int8" else {}
    g.node(op, [g.input([40], kind, **quant) for _ in "ab"], [g.output([40], kind, **quant)])
    oracle.assert_runs_on(g.build(), "jit")
    run, first = litelower.load(g.build(), backends=["jit"]), random_values(g.rng, [40], kind)
    second = np.full(40, 2, kind)
    (before,) = run(first, second)
    with pytest.raises(litelower.ModelError, match=words):
        run(first, np.where(np.arange(40) == 39, bad, second).astype(kind))
    np.testing.assert_array_equal(run(first, second)[0], before)


@pytest.mark.parametrize("target", jit.NAMES)
def test_every_byte_is_looked_up_in_every_lane(g, target):
    data = g.feed([256, 65], "uint8", values=np.arange(256 * 65) % 256, scale=0.04, zero_point=128)
    g.node("LOGISTIC", [data], [g.output([256, 65], "uint8", scale=2**-8, zero_point=0)])
    with jit.on_target(target):
        assert_exact(g.case(oracle="builtin"))


@pytest.mark.parametrize("target", ["avx512-vnni", "avx2", "neon-dot"])
@pytest.mark.parametrize("size", [2, 32, 256, 512, 8192])
def test_rotations_take_several_passes(g, target, size):
    options = {"hadamard_size": size, "random_binary_vector": [1]}
    g.custom("aeq.hadamard_rotation", [g.feed([2, 3 * size])], [g.output([2, 3 * size])], options)
    with jit.on_target(target):
        assert_exact(g.case(oracle="builtin"))


def test_angles_of_zeros_and_infinities(g):
    ends = np.array([0.0, -0.0, 1, -1, 1e-30, 3e38, np.inf, -np.inf, np.nan])
    inputs = [g.feed([9, 9], values=grid) for grid in np.meshgrid(ends, ends)]
    g.node("ATAN2", inputs, [g.output([9, 9])])
    oracle.assert_runs_on((case := g.case()).model, "jit")
    ((actual,),) = oracle.run_litelower(case.model, case.calls, ["jit"])
    np.testing.assert_allclose(actual, case.results()[0][0], rtol=3e-7, atol=1e-37)


def test_floats_are_read_as_their_bits(g):
    g.node("BITCAST", [g.feed([3, 21])], [g.output([3, 21], "int32")])
    assert_exact(g.case())


@pytest.mark.parametrize("stray", [-(2**31), -1, 5, 2**31 - 1])
def test_a_stray_index_is_named(g, stray):
    indices = g.feed([40], "int32", values=[0] * 39 + [stray])
    g.node("GATHER", [g.feed([5]), indices], [g.output([40])], "GatherOptions")
    with pytest.raises(litelower.ModelError, match=rf" {stray}\b"):
        oracle.run_litelower(g.build(), [g.arrays], ["jit"])


@pytest.mark.parametrize("backends", [None, ["xnnpack"]])
def test_every_row_of_any_rank_is_rotated(g, backends):
    options, shape = {"hadamard_size": 2, "random_binary_vector": [1]}, [2, 3, 5, 2]
    g.custom("aeq.hadamard_rotation", [g.feed(shape)], [g.output(shape)], options)
    ((actual,),) = oracle.run_litelower(g.build(), [g.arrays], backends)
    oracle.assert_matches(actual, g.arrays[0] @ np.float32([[1, 1], [1, -1]]) * 0.5**0.5)

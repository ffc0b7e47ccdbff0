"""DYNAMIC_UPDATE_SLICE in place, and runners that work in their caller's arrays."""

import numpy as np
import pytest

import litelower
from litelower_lowering.backends.jit.kernels.updates import CopyUnlessSame
from support import jit, oracle
from support.generators.control_flow import apply, handle, initialise

pytestmark = jit.needs_jit

SHAPE = (3, 40, 16)


def updated(b, cache, row, place):
    start = apply(b, "MUL", [place, b.constant([0, 1, 0])], [3], "int32", "MulOptions")
    return apply(b, "DYNAMIC_UPDATE_SLICE", [cache, row, start], SHAPE)


def calls(count=3):
    rng = np.random.default_rng(0)
    return [
        [*(rng.normal(size=s).astype("f4") for s in (SHAPE, (3, 2, 16))), np.array(place, "i4")]
        for place in (7, 60, -2)[:count]
    ]


def start():
    b = litelower.Builder()
    return b, b.input(SHAPE), b.input((3, 2, 16)), b.input([], "int32")


def total(b, x):
    return apply(b, "SUM", [x, b.constant([1])], (3, 16), "float32", "ReducerOptions")


def whole_writes(b):
    """How many kernels write as much as a cache, after checking the results against LiteRT."""
    for actual, expected in zip(
        oracle.run_litelower(b.build(), calls(), ["jit"], fallback=False),
        oracle.run_litert(b.build(), calls()),
        strict=True,
    ):
        for pair in zip(actual, expected, strict=True):
            oracle.assert_matches(*pair)
    return [kernel for kernel in image_of(b).names if kernel.out.size == np.prod(SHAPE)]


def image_of(b):
    with jit.image_for(jit.targets.host_target()) as images:
        litelower.load(b.build(), ["jit"])
    return images[-1]


def test_a_dead_tensor_is_updated_where_it_lies():
    b, cache, row, place = start()
    doubled = apply(b, "ADD", [cache, cache], SHAPE, "float32", "AddOptions")
    b.graph.outputs = (total(b, updated(b, updated(b, doubled, row, place), row, b.constant(1))),)
    assert len(whole_writes(b)) == 1


def test_a_tensor_that_is_read_later_is_kept():
    b, cache, row, place = start()
    doubled = apply(b, "ADD", [cache, cache], SHAPE, "float32", "AddOptions")
    b.graph.outputs = (total(b, updated(b, doubled, row, place)), total(b, doubled))
    assert len(whole_writes(b)) == 2


@pytest.mark.parametrize("reads_the_old", [False, True])
def test_a_variable_is_updated_where_it_lies(reads_the_old):
    b, _, row, place = start()
    setup = initialise(b)
    setup.node(
        "ASSIGN_VARIABLE", [handle(setup, "cache"), setup.constant(np.ones(SHAPE, "f4"))], []
    )
    old = apply(b, "READ_VARIABLE", [variable := handle(b, "cache")], SHAPE)
    b.node("ASSIGN_VARIABLE", [variable, new := updated(b, old, row, place)], [])
    b.graph.outputs = (total(b, new), total(b, old)) if reads_the_old else (total(b, new),)
    assert bool(whole_writes(b)) == reads_the_old


@pytest.mark.parametrize("reads_the_old", [False, True])
def test_one_array_may_be_an_input_and_an_output(reads_the_old):
    b, cache, row, place = start()
    new = updated(b, cache, row, place)
    b.graph.outputs = (new, total(b, cache if reads_the_old else new))
    (copy,) = whole_writes(b)
    assert isinstance(copy, CopyUnlessSame)
    run = litelower.load(b.build(), ["jit"])
    runner = run.executor.runner(run.executor.plan.entries[0])
    assert bool(image_of(b).shareable) != reads_the_old
    for inputs, expected in zip(calls(), oracle.run_litert(b.build(), calls()), strict=True):
        apart, before = [np.empty_like(each) for each in expected], inputs[0].copy()
        runner.bound(inputs, apart)()
        np.testing.assert_array_equal(inputs[0], before)
        shared = [inputs[0], np.empty_like(expected[1])]
        runner.bound(inputs, shared)()
        for actual, wanted in zip(apart + shared, expected * 2, strict=True):
            oracle.assert_matches(actual, wanted)


def test_arrays_that_overlap_by_chance_give_the_right_result():
    b = litelower.Builder()
    b.node("REVERSE_V2", [b.input([300]), b.constant([0])], [b.output([300])])
    run, memory = litelower.load(b.build(), ["jit"]), np.arange(400, dtype=np.float32)
    run.executor.runner(run.executor.plan.entries[0]).bound([memory[:300]], [memory[100:]])()
    np.testing.assert_array_equal(memory[100:], np.arange(300)[::-1])

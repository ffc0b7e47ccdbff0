"""Nodes after a dynamic one run compiled, by a choice that depends on their shapes alone."""

import gc
import weakref

import numpy as np
import pytest

import litelower
from litelower.planning.stretches import MOST_COMPILED_SHAPES
from litelower_lowering.backends.xnnpack import XnnpackBackend
from support import jit, oracle
from support.small_models import noise

CHANNELS, LARGE = 32, 192


class Watched(XnnpackBackend):
    """Notes the first input's shape whenever it compiles, and whenever it runs."""

    def __init__(self):
        super().__init__()
        self.compiled, self.ran, self.runners = [], [], weakref.WeakSet()

    def compile(self, partition, runtime):
        self.compiled.append(shape := partition.inputs[0].shape)
        return WatchedProgram(self, shape, super().compile(partition, runtime))


class WatchedProgram:
    def __init__(self, backend, shape, program):
        self.backend, self.shape, self.program = backend, shape, program

    def instantiate(self):
        inner = self.program.instantiate()

        def run(*arrays):
            self.backend.ran.append(self.shape)
            return inner(*arrays)

        self.backend.runners.add(run)
        return run


def cropped_picture():
    """A crop of run-time size, two layers over it, then a mean and a head of fixed sizes."""
    b, open_shape = litelower.Builder(), [1, -1, -1, CHANNELS]
    picture, size = b.input([1, LARGE, LARGE, CHANNELS]), b.input([4], "int32")
    b.node("SLICE", [picture, b.constant([0, 0, 0, 0]), size], [x := b.tensor(open_shape)])
    for seed in range(2):
        weights = [b.constant(noise(*s, seed=seed)) for s in ((1, 3, 3, CHANNELS), (CHANNELS,))]
        strides = {"stride_w": 1, "stride_h": 1, "depth_multiplier": 1}
        inputs, x = [x, *weights], b.tensor(open_shape)
        b.node("DEPTHWISE_CONV_2D", inputs, [x], "DepthwiseConv2DOptions", **strides)
    b.node("MEAN", [x, b.constant([1, 2])], [mean := b.tensor([1, CHANNELS])], "ReducerOptions")
    inputs = [mean, b.constant(noise(5, CHANNELS)), None]
    b.node("FULLY_CONNECTED", inputs, [scores := b.tensor([1, 5])], "FullyConnectedOptions")
    b.node("TANH", [scores], [b.output([1, 5])])
    b.graph.outputs += (x,)
    return b.build()


MODEL, PICTURE = cropped_picture(), noise(1, LARGE, LARGE, CHANNELS)


def crop(height, width=None):
    return [PICTURE, np.array([1, height, width or height, CHANNELS], np.int32)]


@pytest.mark.parametrize("backend", ["xnnpack", pytest.param("jit", marks=jit.needs_jit)])
def test_results_match_litert_whatever_ran_before(backend):
    calls = [crop(size) for size in (3, LARGE, 1, 7, LARGE - 1, 3, LARGE)]
    forwards = oracle.run_litelower(MODEL, calls, [backend, "numpy"])
    backwards = oracle.run_litelower(MODEL, calls[::-1], [backend, "numpy"])[::-1]
    for call, first, second in zip(calls, forwards, backwards, strict=True):
        (expected,) = oracle.run_litert(MODEL, [call])
        for ours, again, theirs in zip(first, second, expected, strict=True):
            np.testing.assert_array_equal(ours, again)
            oracle.assert_matches(ours, theirs)


def test_small_shapes_that_keep_changing_compile_only_the_fixed_head():
    model = litelower.load(MODEL, [backend := Watched(), "numpy"])
    for size in range(2, 12):
        model(*crop(size))
    assert backend.compiled == [(1, CHANNELS)]
    assert backend.ran == [(1, CHANNELS)] * 10


def test_large_shapes_are_compiled_once_and_few_are_kept():
    model = litelower.load(MODEL, [backend := Watched(), "numpy"])
    for _ in range(3):
        model(*crop(LARGE))
    assert backend.compiled.count(PICTURE.shape) == 1
    assert backend.ran.count(PICTURE.shape) == 3
    for less in range(1, MOST_COMPILED_SHAPES + 3):
        model(*crop(LARGE - less))
    gc.collect()
    assert len(backend.runners) == MOST_COMPILED_SHAPES + 1  # and the head


def test_the_report_says_what_runs_each_node_for_the_declared_shapes():
    model = litelower.load(MODEL, [backend := Watched(), "numpy"])
    report = model.report
    assert {node.status for node in report.nodes} == {"dynamic"}
    assert [report.runs_on(node) for node in report.nodes] == ["numpy"] + ["xnnpack"] * 5
    assert [node.is_compiled_by_call for node in report.nodes] == [False] + [True] * 5
    model(*crop(1))
    assert backend.ran == [(1, 1, 1, CHANNELS), (1, CHANNELS)]


def test_an_empty_call_and_a_fault_name_no_back_end():
    b = litelower.Builder()
    b.node("RESHAPE", [b.input([-1]), b.input([2], "int32")], [x := b.tensor([2, 3])])
    b.node("ADD", [x, b.constant(noise(3))], [b.output([2, 3])], "AddOptions")
    model = litelower.load(b.build(), ["xnnpack", "numpy"], input_shapes=[[6]])
    with pytest.raises(litelower.ModelError, match="node 1 ADD"):
        model(noise(6), np.array([3, 2], np.int32))
    expected = noise(6).reshape(2, 3) + noise(3)
    np.testing.assert_array_equal(model(noise(6), np.array([2, 3], np.int32))[0], expected)
    empty = litelower.load(b.build(), ["xnnpack", "numpy"], input_shapes=[[0]])
    assert empty(noise(0), np.array([0, 3], np.int32))[0].shape == (0, 3)


def test_nodes_after_a_lookup_keep_their_shapes():
    b = litelower.Builder()
    b.node("HASHTABLE", [], [table := b.tensor([1], "resource")], "HashtableOptions")
    inputs = [table, b.input([-1], "string"), b.constant([0], "int64")]
    b.node("HASHTABLE_FIND", inputs, [rows := b.tensor([-1], "int64")])
    b.node("GATHER", [b.constant(noise(9, 4)), rows], [b.output([-1, 4])], "GatherOptions")
    report = litelower.inspect(b.build(), ["numpy"], [[7]])
    assert [node.status for node in report.nodes] == ["folded", "delegated", "delegated"]
    assert report.outputs[0].shape == (7, 4)

"""`litelower.load`: arguments, results, signatures, state and the log."""

import gc
import logging
from dataclasses import replace

import numpy as np
import pytest

import litelower
from litelower_lowering.execution.programs import BufferedRunner
from support import oracle, small_models
from support.processes import run_python
from support.small_models import noise

each_way = pytest.mark.parametrize("backends", [None, ["xnnpack"], ["numpy"], []], ids=str)


def unaligned(array):
    shifted = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    shifted[...] = array
    return shifted


@each_way
def test_odd_arrays_give_the_same_result(backends):
    model, x = small_models.dense(), noise(2, 4)
    (expected,), run = oracle.run_litert(model, [[x]])[0], litelower.load(model, backends)
    read_only = np.frombuffer(x.tobytes(), np.float32).reshape(2, 4)
    strided = np.repeat(x, 2, axis=1)[:, ::2]
    for odd in (
        read_only,
        strided,
        np.asfortranarray(x),
        unaligned(x),
        x.astype(">f4"),
        x.tolist(),
    ):
        oracle.assert_matches(run(odd)[0], expected)


@each_way
@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.zeros((2, 4)), "expects float32 [2,4], but got float64 [2,4]; convert it"),
        (noise(4), "expects float32 [2,4], but got float32 [4]"),
        (noise(1, 4), "but got float32 [1,4]"),
        ([[1], [2, 3]], "but got list"),
        (None, "but got object []"),
    ],
)
def test_a_wrong_array_is_named(backends, given, message):
    with pytest.raises(ValueError, match='input 0 "x"') as raised:
        litelower.load(small_models.dense(), backends)(given)
    assert message in str(raised.value)


def test_a_list_is_never_converted_with_loss():
    b = litelower.Builder()
    b.node("NEG", [b.input([1], "int32")], [b.output([1], "int32")])
    run = litelower.load(b.build())
    assert run([3])[0].tolist() == [-3]
    for lossy in ([1.5], [2**40]):
        with pytest.raises(ValueError, match="expects int32"):
            run(lossy)


@each_way
def test_inputs_by_position_and_name(backends):
    run = litelower.load(small_models.tangled(), backends)
    first, unused, second = noise(3, 3)
    results = run(first, second=second, unused=unused)
    np.testing.assert_array_equal(results, [second - first, second - first, unused])
    assert not np.shares_memory(results[0], results[1])
    assert list(run.inputs) == ["first", "unused", "second"]


@pytest.mark.parametrize(
    ("count", "names", "message"),
    [
        (1, [], r"missing: \['unused', 'second'\]"),
        (4, [], "but got 4"),
        (2, ["third"], "no input 'third'"),
        (2, ["first"], "given twice"),
    ],
)
def test_wrong_arguments(count, names, message):
    with pytest.raises(ValueError, match=message):
        litelower.load(small_models.tangled())(*noise(count, 3), **dict.fromkeys(names, noise(3)))


def test_one_partition_is_called_directly_whatever_its_ports():
    executor = litelower.load(small_models.tangled(), ["xnnpack"]).executor
    runner = executor.runner(executor.plan.entries[0])
    assert isinstance(runner, BufferedRunner)
    assert runner.invoke.__name__ == "Invoke"


@each_way
def test_results_outlive_later_calls_and_the_model(backends):
    run = litelower.load(small_models.dense(), backends)
    (held,) = run(noise(2, 4))
    kept = held.copy()
    run(noise(2, 4, seed=1))
    del run
    gc.collect()
    assert held.flags.owndata
    np.testing.assert_array_equal(held, kept)


def test_input_shapes():
    model, x = small_models.dense(open_batch=True), noise(5, 4)
    with pytest.raises(ValueError, match="pass input_shapes"):
        litelower.load(model)(x)
    expected = oracle.run_litert(small_models.dense(5), [[x]])[0][0]
    oracle.assert_matches(litelower.load(model, input_shapes={"x": (5, 4)})(x)[0], expected)


@each_way
def test_signatures_share_state_until_a_reset(backends):
    model = litelower.load(small_models.accumulator(), backends)
    assert model.signatures == ["add", "read"]
    add, read = map(model.signature, model.signatures)
    add(x=[1.0])
    assert (model([2.0])[0], read()[0]) == (13, 13)
    model.reset()
    assert read()[0] == 10
    with pytest.raises(ValueError, match="no signature 'other'"):
        model.signature("other")


def test_the_log_tells_partitions_and_refusals(caplog):
    with caplog.at_level(logging.DEBUG, "litelower"):
        litelower.load(small_models.split_by_cumsum(), ["xnnpack", "numpy"])
    assert "3 nodes (2 xnnpack, 1 numpy) in 3 partitions" in caplog.text
    assert "XNNPACK has no CUMSUM" in caplog.text
    assert "node 2 ABS: delegated to xnnpack" in caplog.text


def test_the_library_prints_nothing():
    script = (
        "import litelower; from support.small_models import *;"
        "litelower.load(dense(), ['xnnpack'])(noise(2, 4))"
    )
    done = run_python("-c", script)
    assert (done.stdout, done.stderr) == ("", "")


def test_a_node_that_litert_refuses_at_load_is_reported_where_it_runs(monkeypatch):
    from litelower_lowering.backends import xnnpack

    b = litelower.Builder()
    negated, positive = b.tensor([3]), b.tensor([3])
    b.node("NEG", [b.input([3])], [negated])
    b.node("ABS", [negated], [positive])
    b.node("NEG", [positive], [b.output([3])])
    lower = xnnpack.XnnpackBackend.lower

    def with_a_node_that_litert_lacks(self, step):
        recipe = lower(self, step)
        if step.name == "ABS":
            return replace(recipe, specs=[replace(recipe.specs[0], op="STABLEHLO_COSINE")])
        return recipe

    monkeypatch.setattr(xnnpack.XnnpackBackend, "lower", with_a_node_that_litert_lacks)
    run = litelower.load(b.build(), ["xnnpack", "numpy"])
    assert run([1, -2, 3])[0].tolist() == [-1, -2, -3]
    assert [node.backend for node in run.report.nodes] == ["xnnpack", "numpy", "xnnpack"]
    assert "LiteRT refused it at load" in run.report.nodes[1].diagnostics[0].message
    with pytest.raises(litelower.ModelError, match="not-delegated"):
        litelower.load(b.build(), ["xnnpack"], fallback=False)

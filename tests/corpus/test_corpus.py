"""Every real model of the corpus, on real inputs, against LiteRT."""

import numpy as np
import pytest

import litelower
from support import corpus, jit, oracle, whole_models
from support.whole_models import RUNNABLE

ORDERS = {"default": None, "numpy": ["numpy"], "xnnpack": ["xnnpack", "numpy"]}
SCRAMBLED = "tflm_keyword_svdf_int8"  # its weights are, so that its output is flat


@pytest.mark.parametrize("order", ORDERS)
@corpus.each_model(RUNNABLE)
def test_outputs_agree_with_litert(name, order):
    ours = whole_models.ours(name, backends=ORDERS[order])
    actual = whole_models.run(ours, name)
    whole_models.assert_agrees(name, actual)
    expected = next(iter(whole_models.litert_results(name).values()))
    if name != SCRAMBLED:
        assert any(a.size == 1 or np.ptp(a) for a in expected.values()), (
            "flat outputs prove nothing"
        )
    if order == "numpy" and is_all_integer(name):
        for key, array in expected.items():
            # The operator that stands in for a restated one rounds differently.
            oracle.assert_matches(actual[key], array, steps=int(name in whole_models.RESTATED))


@corpus.needs_corpus
@pytest.mark.parametrize("order", ORDERS)
def test_inner_tensors_agree_where_the_output_is_flat(order):
    content, settings = (
        corpus.path(SCRAMBLED).read_bytes(),
        {"experimental_preserve_all_tensors": True},
    )
    ours = litelower.Interpreter(model_content=content, backends=ORDERS[order], **settings)
    stock = whole_models.stock(content, "reference", **settings)
    for interpreter in (ours, stock):
        whole_models.run(interpreter, SCRAMBLED)
    results = [n.outputs[0].index for n in litelower.inspect(content).nodes if n.op == "SVDF"]
    assert np.ptp(stock.get_tensor(results[0]))
    for tensor in results if order == "numpy" else results[:1]:
        actual, expected = ours.get_tensor(tensor), stock.get_tensor(tensor)
        oracle.assert_matches(actual, expected, steps=int(order != "numpy"))


def is_all_integer(name):
    nodes = litelower.inspect(corpus.path(name), ["numpy"]).nodes
    return all(tensor.type != "float32" for node in nodes for tensor in node.outputs)


@corpus.needs_corpus
def test_numpy_keeps_the_corpus_off_the_host():
    assert len(RUNNABLE) == 48
    reports = [litelower.inspect(corpus.path(name), ["numpy"]) for name in RUNNABLE]
    statuses = [node.status for report in reports for node in report.nodes]
    unfolded = len(statuses) - statuses.count("folded")
    assert statuses.count("delegated") >= 0.97 * unfolded


@corpus.needs_corpus
def test_a_loop_that_slices_by_its_counter_is_static():
    report = litelower.inspect(corpus.path("mycroft_precise_gru_while_f32"), ["numpy"])
    assert {node.status for node in report.nodes} == {"delegated", "folded"}


@corpus.each_model(whole_models.UNRUNNABLE)
def test_each_node_that_cannot_run_is_named(name):
    nodes = litelower.inspect(corpus.path(name)).nodes
    lacking = {(n.subgraph, n.index) for n in nodes if n.op.startswith(("Flex", "Signal"))}
    with pytest.raises(litelower.ModelError) as refusal:
        litelower.load(corpus.path(name))
    assert lacking
    assert {(finding.subgraph, finding.node) for finding in refusal.value.diagnostics} == lacking


@corpus.each_model(corpus.names("small"))
def test_state_is_right_over_100_calls_and_after_a_reset(name):
    path = corpus.path(name)
    calls = [litelower.random_inputs(path, seed) for seed in range(100)]
    run = litelower.load(path, ["jit"] if jit.targets.host_target() else None, fallback=False)
    first = [run(*inputs) for inputs in calls]
    run.reset()
    again = [run(*inputs) for inputs in calls]
    paths = [oracle.run_litert(path, calls, each) for each in oracle.PATHS]
    for position, value in enumerate(run.outputs.values()):
        ours, repeated, *stock = ([c[position] for c in r] for r in (first, again, *paths))
        np.testing.assert_array_equal(repeated, ours)
        assert not whole_models.complaint(name, value, ours, stock)


@corpus.each_model([name for name in RUNNABLE if name != SCRAMBLED])
def test_no_blank_output_passes(name):
    expected = next(iter(whole_models.litert_results(name).values()))
    whole_models.assert_agrees(name, expected)
    for key, array in expected.items():
        if np.ptp(array) and array[0].size > 1:
            for blank in (0, array.min()):
                with pytest.raises(AssertionError):
                    whole_models.assert_agrees(name, expected | {key: np.full_like(array, blank)})

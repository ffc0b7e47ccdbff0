"""`regress` and its baselines, from Python and from the command line."""

import json
import os
import signal
import sys
import time
from collections import Counter

import numpy as np
import pytest

import litelower
from litelower.tools.regress.mutations import list_mutations
from litelower_lowering.ops.reduction import Reduce
from litelower_models.format.reader import read_model
from support import corpus
from support.cli import litelower as command
from support.generators import GENERATORS, cases
from support.regressed import small_model

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="the worker must inherit a patch")


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "small.tflite").write_bytes(small_model())
    return path


def test_each_variant_ends_as_it_should(model):
    steps = []
    result = litelower.regress(model, progress=lambda *counts: steps.append(counts))
    assert result
    assert steps[-1] == (result.possible, result.possible)
    found = {(v.node, v.change): (v.outcome, v.detail) for v in result.variants}
    assert found[0, "fused_activation_function 1 -> 0"] == ("different", "")
    assert found[0, "stride_w 1 -> 0"][0] == "rejected"
    assert found[0, "stride_w 1 -> 2"][1].startswith("output-shape at node 0")
    assert found[0, "padding 0 -> 99"][1].startswith("option-enum at node 0")
    assert found[0, "Conv2DOptions removed"][1].startswith("options-table at node 0")
    assert found[2, "input 1 (axes) [0] -> [1]"][0] == "different"
    of_reshape = [v for v in result.variants if v.node == 1]
    assert {v.outcome for v in of_reshape if "input 1" not in v.change} == {"ignored"}
    assert Counter(v.outcome for v in of_reshape if "input 1" in v.change)["rejected"] >= 10
    kinds = {"zero", "negative", "huge", "off by one", "unknown enum", "wrong length"}
    assert kinds | {"missing table", "other table"} <= {v.kind for v in result.variants}


def test_a_fault_may_show_at_the_first_node_that_no_longer_fits():
    b = litelower.Builder()
    padded = b.tensor(None)
    b.node("PAD", [b.input([4]), b.constant([[1, 1]])], [padded])
    b.node("ADD", [padded, b.input([6])], [b.output([6])], "AddOptions")
    result = litelower.regress(b.build())
    assert result
    assert any(v.node == 0 and "at node 1 ADD" in v.detail for v in result.variants)


def test_inputs_are_scaled_to_a_clamp_that_they_would_saturate():
    b, rng = litelower.Builder(), np.random.default_rng(0)
    inputs = [b.input([64, 256]), b.constant(rng.normal(0, 20, (64, 256)), "float32"), None]
    b.node("FULLY_CONNECTED", inputs, [b.output([64, 64])], "FullyConnectedOptions")
    result = litelower.regress(b.build())
    assert result
    assert "fused_activation_function 0 -> 2" in {variant.change for variant in result.variants}


def test_a_change_touches_one_node():
    model = read_model(small_model())
    nodes, tensors = list(model.subgraphs[0].nodes), list(model.subgraphs[0].tensors)
    for change in list_mutations(model, 0):
        graph = change.apply(model).subgraphs[0]
        assert [i for i, node in enumerate(graph.nodes) if node is not nodes[i]] == [change.node]
        assert graph.tensors[: len(tensors)] == tensors == model.subgraphs[0].tensors


def test_samples_are_seeded_and_shared_among_models():
    def sample(seed):
        return litelower.regress([small_model(), small_model(True)], samples=12, seed=seed).variants

    assert sample(1) == sample(1) != sample(2)
    assert Counter(variant.model for variant in sample(1)) == {"model": 6, "model1": 6}


def test_an_ill_formed_model_is_refused():
    b = litelower.Builder()
    b.node("RELU", [b.input([2])], [b.output([3])])
    with pytest.raises(litelower.ModelError, match="output-shape"):
        litelower.regress(b.build())


def throw(*_):
    raise IndexError("off the end")


SABOTAGE = {
    "exception": throw,
    "crash": lambda *_: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda *_: time.sleep(600),
    "disagreement": lambda data, _: data.mean(0, keepdims=True) + 1,
}


@needs_fork
@pytest.mark.parametrize("outcome", SABOTAGE)
def test_a_failure_is_caught_and_saved(outcome, model, tmp_path, monkeypatch):
    sound = Reduce.kernel
    monkeypatch.setattr(
        Reduce, "kernel", lambda op, *rest: SABOTAGE[outcome] if op.keep_dims else sound(op, *rest)
    )
    settings = {"backends": ["xnnpack", "numpy"], "timeout": 3 if outcome == "hang" else 60}
    result = litelower.regress(model, save=tmp_path / "failed", **settings)
    [failure] = result.failures
    assert (failure.outcome, failure.change) == (outcome, "keep_dims False -> True")
    assert not result
    assert failure.saved in repr(result)
    assert len(result.variants) == result.possible
    assert read_model(failure.saved).subgraphs[0].nodes[2].options.fields["keep_dims"]


@needs_fork
def test_the_command_fails_with_a_variant(model, monkeypatch):
    monkeypatch.setattr(Reduce, "kernel", throw)
    result = command("regress", model)
    assert result.exit_code == 1
    assert "IndexError: off the end" in result.stdout


def test_the_command(model):
    text = command("regress", model, "--samples", "20")
    assert text.exit_code == 0
    assert text.stdout.splitlines()[-1].startswith("20 of ")
    content = json.loads(command("regress", model.parent, "--samples=20", "--format=json").stdout)
    assert (content["format_version"], content["ok"], len(content["variants"])) == (1, True, 20)
    assert command("regress", model, "--update").exit_code == 2
    assert command("regress", model, "--backends", "tpu").exit_code == 2
    assert command("regress", model.with_name("missing.tflite")).exit_code == 2


def test_a_sample_of_every_operator():
    models = {op: next(cases(op, 0)).model for op in GENERATORS}
    assert litelower.regress(models, samples=3 * len(models))


@corpus.needs_corpus
def test_a_sample_of_the_corpus():
    small = [p for p in map(corpus.path, corpus.names()) if p.stat().st_size < 400_000]
    assert litelower.regress(small, samples=300)

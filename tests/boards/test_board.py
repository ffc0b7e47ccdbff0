"""The installed product on an emulated Raspberry Pi, with nothing mocked. `.ci/arm` runs these."""

import os
import warnings
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import litelower
from litelower_lowering.backends.jit import JitBackend, processor
from litelower_lowering.backends.jit.runtime import program
from litelower_models.format.writer import write_model
from support import networks, oracle
from support.generators import cases
from support.nodes import check
from support.transformers import Decoder

BOARD = os.environ.get("LITELOWER_BOARD")
pytestmark = pytest.mark.skipif(not BOARD, reason=".ci/arm runs it on an emulated board")

OPERATORS = [
    *("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL", "TRANSPOSE_CONV"),
    *("AVERAGE_POOL_2D", "ADD", "MUL", "LOGISTIC", "SOFTMAX", "MEAN", "ARG_MAX", "QUANTIZE"),
    *("RESIZE_BILINEAR", "GATHER", "SIN", "POW", "RNN"),
]


def wide_layers(kind):
    """Enough work for two threads."""
    net = networks.Network(0, kind, (1, 24, 24, 16))
    inner = net.conv(net.conv(net.input, 48), size=3, depthwise=True)
    return net.finish(net.conv(inner, 16, 3)), net.data()


def test_it_is_the_installed_product_and_finds_the_boards_instructions():
    assert Path(__file__).parents[2] / "delegate" not in Path(litelower.__file__).parents
    assert processor.architecture() == "aarch64"
    assert ("dotprod" in processor.features()) == (BOARD == "pi5")
    assert set(JitBackend().target.features) == {"neon", *["dotprod"] * (BOARD == "pi5")}


def test_the_trial_finds_that_jit_agrees_with_xnnpack():
    model, data = wide_layers("int8")
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        litelower.load(model)(data)
    assert len(speedups := JitBackend().speedups()) == 5
    assert all(speedups.values())


@pytest.mark.parametrize("kind", ["float32", "int8", "uint8"])
def test_two_threads_give_the_bits_of_one(kind):
    model, data = wide_layers(kind)
    networks.assert_right(model, data, "jit")
    one, two = (litelower.load(model, ["jit"], None, count, fallback=False) for count in (1, 2))
    (compiled,) = two.executor.programs(two.executor.plan.entries[0]).values()
    assert compiled.image.schedule.threads_used == min(2, program.usable_cores())
    for _ in range(3):
        np.testing.assert_array_equal(two(data)[0], one(data)[0])


def test_the_delegate_runs_jit_inside_a_stock_interpreter():
    model, data = wide_layers("float32")
    model = write_model(model)
    delegate = litelower.Delegate(model, ["jit"])
    host = Interpreter(model_content=model, experimental_delegates=[delegate], num_threads=2)
    host.allocate_tensors()
    host.set_tensor(host.get_input_details()[0]["index"], data)
    host.invoke()
    actual = host.get_tensor(host.get_output_details()[0]["index"])
    assert {node.backend for node in delegate.report.nodes} == {"jit"}
    np.testing.assert_array_equal(actual, litelower.load(model, ["jit"])(data)[0])
    oracle.assert_matches(actual, oracle.run_litert(model, [[data]])[0][0])


@pytest.mark.parametrize(("weights", "allowed"), [("float32", 1e-4), ("blockwise-int4", 0.03)])
def test_attention_matches_litert(weights, allowed):
    decoder = Decoder(weights=weights, layers=1)
    model, (key, length) = decoder.build(), next(iter(decoder.lengths.items()))
    inputs = decoder.inputs(key, range(length)) | decoder.empty_cache()
    run = litelower.load(model, ["jit"], fallback=False).signature(key)
    expected = Interpreter(model_content=model).get_signature_runner(key)(**inputs)
    for name, actual in zip(run.output_names, run(**inputs), strict=True):
        assert np.linalg.norm(actual - expected[name]) < allowed * np.linalg.norm(expected[name])


@pytest.mark.parametrize("op", OPERATORS)
def test_nodes_match_litert(op):
    seeds = range(12)
    assert sum(check(op, "jit", case, case.results()) for seed in seeds for case in cases(op, seed))

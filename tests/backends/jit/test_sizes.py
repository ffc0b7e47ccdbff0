"""Kernels that take their sizes at run time: the same bits, and nothing more to compile."""

import numpy as np
import pytest

import litelower
from litelower_lowering.backends.jit.runtime import compiler, libraries
from litelower_models.format.writer import write_model
from support import jit
from support.networks import Network, random_network
from support.transformers import Encoder
from support.whole_graphs import random_graph

pytestmark = jit.needs_jit

KINDS = ("float32", "int8", "uint8", "int16")


def assert_same_bits(model, calls):
    exact = litelower.load(model, ["jit", "numpy"])
    with jit.open_sizes(), jit.guard_pages("end"):
        opened = litelower.load(model, ["jit", "numpy"])
    for inputs in calls:
        np.testing.assert_equal(opened(*inputs), exact(*inputs))


@pytest.mark.parametrize("seed", range(16))
def test_a_network_gives_the_same_bits(seed):
    model, data = random_network(seed, KINDS[seed % 4])
    with jit.on_target([jit.targets.host_target().name, "avx2"][seed // 4 % 2]):
        assert_same_bits(model, [[data]])


@pytest.mark.parametrize("seed", range(48))
def test_a_whole_graph_gives_the_same_bits(seed):
    graph = random_graph(seed)
    assert_same_bits(write_model(graph.model), graph.calls)


@pytest.mark.parametrize("weights", ["float32", "dynamic-int8", "blockwise-int4"])
@pytest.mark.parametrize("tokens", [19, 32, 75])
def test_an_encoder_gives_the_same_bits(weights, tokens):
    encoder = Encoder(weights, length=tokens)
    assert_same_bits(encoder.build(), [list(encoder.inputs(tokens - 3).values())])


@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_later_sizes_compile_nothing_and_pack_nothing(kind, monkeypatch):
    net, compiled = Network(0, kind, (1, 64, 64, 16)), []
    x = net.conv(net.bottleneck(net.conv(net.input, 16, 5, 2)), size=5, stride=2, depthwise=True)
    model = net.finish(net.conv(x, 40))
    for tensor in model.subgraphs[0].tensors:
        if tensor.data is None:
            tensor.shape_signature = (-1, -1, -1, tensor.shape[-1])
    monkeypatch.setattr(
        libraries, "Library", lambda *given: compiled.append(given) or compiler.Library(*given)
    )
    ours, counts = litelower.Interpreter(model_content=write_model(model), backends=["jit"]), []
    for height, width in [(64, 64), (70, 66), (80, 72), (77, 91), (65, 83), (100, 69), (71, 95)]:
        data = np.resize(net.data(), shape := (1, height, width, 16))
        ours.resize_tensor_input(ours.get_input_details()[0]["index"], shape)
        ours.allocate_tensors()
        counts.append(len(compiled))
        ours.set_tensor(ours.get_input_details()[0]["index"], data)
        ours.invoke()
        with monkeypatch.context() as patch:
            patch.setattr(libraries, "Library", compiler.Library)
            (fresh,) = litelower.load(model, ["jit"], [shape])(data)
        np.testing.assert_array_equal(ours.get_tensor(ours.get_output_details()[0]["index"]), fresh)
    assert counts[3] == counts[-1]

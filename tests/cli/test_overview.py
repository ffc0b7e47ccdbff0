"""What `inspect` tells a caller: signatures, versions, arithmetic, state and readable names."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from litelower import Builder, custom, inspect, load, to_html
from litelower_lowering.ir.definition import operators
from litelower_models.names import short_name
from support import jit
from support.cli import litelower
from support.generators.control_flow import branch, handle, initialise

LAYER = (
    "export.core.ExportableModule/lib.models.llama.LlamaForCausalLM_model/"
    "lib.models.llama.LlamaModel_model/lib.models.llama.LlamaDecoderLayer_5/"
    "lib.models.llama.LlamaAttention_self_attn"
)
PROJECTION = f"{LAYER};;{LAYER}/torch.nn.modules.linear.Linear_q_proj;2"


@pytest.fixture
def told(demo):
    def run(builder, *flags):
        Path("model.tflite").write_bytes(builder.build())
        printed = litelower("inspect", "model.tflite", "--backends", "numpy", *flags).stdout
        return " ".join(printed.split())

    return run


@pytest.mark.parametrize(
    ("name", "most", "short"),
    [
        (PROJECTION, 60, "LlamaDecoderLayer_5/self_attn/q_proj;2"),
        (PROJECTION, 30, "LlamaDecoderL..._attn/q_proj;2"),
        (f"{LAYER};", 60, "LlamaDecoderLayer_5/self_attn"),
        ("__main__.f.<locals>.Net/timm.ResNet_model/torch.nn.Conv2d_conv1;1", 60, "conv1;1"),
        ("export.core.ExportableModule;6", 60, "ExportableModule;6"),
        ("model/conv/Relu6;model/conv/Conv2D", 60, "model/conv/Relu6;model/conv/Conv2D"),
        ("tf.nn.Relu", 60, "tf.nn.Relu"),
        ("a." * 50_000 + ";", 9, "a.a...a.;"),
        ("", 60, ""),
    ],
    ids=range(9),
)
def test_short_names(name, most, short):
    assert short_name(name, most) == short


def test_only_json_has_the_whole_name(told):
    b = Builder()
    b.node("ABS", [b.input([2])], [b.output([3], name=PROJECTION)])
    b.node("ABS", [b.tensor([2], name=PROJECTION)], [b.output([2])])
    b.graph.tensors[2].shape = (-2,)
    page = to_html(inspect(b.build(), ["numpy"]))
    for shown in (told(b), told(b, "--all"), told(b, "--format", "dot"), page):
        assert "self_attn/q_proj;2" in shown
        assert "lib.models" not in shown
    assert json.loads(told(b, "--format", "json"))["nodes"][0]["name"] == PROJECTION


def test_each_signature_has_its_own_names_and_a_family_has_one_row(told):
    main = Builder()
    for b, key in ((main, "prefill"), (main.subgraph(), "decode")):
        for layer in (0, 1, 10, 2, 3, 4):
            b.node("NEG", [b.input([4], name=f"cache_{layer}")], [b.output([4], name=f"o{layer}")])
        b.node("NEG", [b.input([1], name="tokens")], [b.output([1], name="logits")])
        b.signature(key)
        b.graph.tensors[-1].name = "PartitionedCall:0"
    text = told(main)
    assert 'Signature "prefill" (subgraph 0) input cache_{0-4, 10} float32 [4] 6 tensors' in text
    assert 'Signature "decode" (subgraph 1)' in text
    assert text.count('output logits float32 [1] tensor "PartitionedCall:0"') == 2
    assert "Runs in 2 partitions over 2 signatures" in text
    assert "cache_10" in told(main, "--all")


def test_versions_and_dynamic_range(told):
    b = Builder()
    inputs = [b.input([1, 8]), b.constant(np.ones((2, 8)), "int8", scale=[0.1, 0.2]), None]
    b.node("FULLY_CONNECTED", inputs, [b.output([1, 2])], "FullyConnectedOptions")
    b.graph.nodes[0].version = 12
    text = told(b)
    assert "TensorFlow Lite 2.17 or later, for FULLY_CONNECTED version 12 (node 0)" in text
    assert "dynamic-range in 1 FULLY_CONNECTED" in text


def test_state_is_what_a_call_changes(told):
    b = Builder()
    initialise(b, count=np.zeros(2, np.float32), fixed=np.zeros(2, np.float32))
    b.node("READ_VARIABLE", [handle(b, "fixed")], [b.output([2])])
    assert "state" not in told(b)
    b.node("ASSIGN_VARIABLE", [handle(b, "count"), b.input([2])], [])
    weights = [b.constant(np.ones(shape, np.float32)) for shape in ((4, 3), (4, 4), 4)]
    inputs = [b.input([1, 3]), *weights, b.tensor([1, 4], variable=True, name="hidden")]
    b.node("RNN", inputs, [b.output([1, 4])], "RNNOptions")
    text = told(b)
    assert 'variable tensor "hidden" float32 [1,4], resource variable "count" float32 [2]' in text
    assert "warning[" not in text


@pytest.mark.parametrize(
    ("backend", "partitions"),
    [("numpy", ["numpy"]), ("xnnpack", ["numpy", "xnnpack"]),
     pytest.param("jit", ["jit"], marks=jit.needs_jit)],
)  # fmt: skip
def test_a_composite_and_its_body_are_one_partition_where_one_engine_runs_both(backend, partitions):
    b = Builder()
    fields = {"name": "odml.negate", "decomposition_subgraph_index": branch(b, "NEG", [2], [2])}
    operands = [b.input([2])], [b.output([2])]
    b.node("STABLEHLO_COMPOSITE", *operands, "StableHLOCompositeOptions", **fields)
    report = inspect(b.build(), list(dict.fromkeys([backend, "numpy"])))
    assert [partition.backend for partition in report.partitions] == partitions
    assert report.runs_on(report.nodes[1]) == backend


def test_both_fixes_for_erf_work(monkeypatch):
    b, x = Builder(), np.linspace(-6, 6, 1201, dtype=np.float32)
    b.custom("FlexErf", [b.input(x.shape)], [b.output(x.shape)])
    (error,) = (d for d in inspect(b.build(), ["numpy"]).diagnostics if d.severity == "error")
    assert "tf.tanh(1.12838 * x + 0.10091 * x**3) is within 4e-4" in error.fix
    exact = np.array([math.erf(each) for each in x], np.float32)
    assert np.abs(np.tanh(1.12838 * x + 0.10091 * x**3) - exact).max() < 4e-4

    class Erf(custom.Op):
        def kernel(self, step, runtime):
            return np.vectorize(math.erf, otypes=[np.float32])

    monkeypatch.setitem(operators(), ("FlexErf", True), None)  # so that it is forgotten afterwards
    custom.operator("FlexErf", custom.Operand("input", ["float32"]))(Erf)
    np.testing.assert_array_equal(load(b.build(), ["numpy"])(x)[0], exact)

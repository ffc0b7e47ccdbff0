"""What `convert` makes for Micro and for 2.14 runs on them, with LiteRT's results."""

import numpy as np
import pytest

from litelower import Builder, convert
from litelower.stock import predict_stock
from litelower_lowering.rewrite import rewrite_model
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from support.oracle import run_litert
from support.other_runtimes import generated, needs_2_14, needs_micro, outcomes, save, with_shapes

CURABLE = {
    "micro": "EMBEDDING_LOOKUP EXPAND_DIMS FULLY_CONNECTED PAD REDUCE_ANY RELU_0_TO_1 RELU_N1_TO_1 "
    "SELECT STABLEHLO_COMPOSITE STRIDED_SLICE TILE",
    "tflite-2.14": "EMBEDDING_LOOKUP FULLY_CONNECTED REVERSE_V2 STABLEHLO_COMPOSITE",
}
TARGETS = [pytest.param("micro", marks=needs_micro), pytest.param("tflite-2.14", marks=needs_2_14)]


def rewritten(model, target):
    return write_model(rewrite_model(read_model(model), target=target).model)


def stages(target, files):
    return {real.file: real.stage for real in outcomes(target.partition("-")[0], files)}


@pytest.mark.parametrize("target", TARGETS)
def test_each_promised_cure_works(tmp_path, target):
    files = []
    for name, case in generated(range(100, 108), CURABLE[target].split()):
        model = with_shapes(case.model)
        report = predict_stock(model, target=target)
        findings = (*report.left_out, *report.warnings)
        if findings and all(finding.convert_cures for finding in findings):
            cured = rewritten(model, target)
            files.append(save(tmp_path, name, cured, case.inputs, case.results()[0]))
    assert {file.name.partition("-")[0] for file in files} == set(CURABLE[target].split())
    assert {file: stage for file, stage in stages(target, files).items() if stage != "runs"} == {}


def dense_of_version_12(batch, scales):
    rng, b = np.random.default_rng(0), Builder()
    weights = b.constant(rng.integers(-127, 128, (6, 64), np.int8), scale=scales)
    operands = [b.input([batch, 3, 64]), weights, b.constant(rng.normal(size=6).tolist())]
    options = {"keep_num_dims": True, "asymmetric_quantize_inputs": True}
    b.node(
        "FULLY_CONNECTED", operands, [b.output([batch, 3, 6])], "FullyConnectedOptions", **options
    )
    b.graph.nodes[0].version = 12
    return b.build()


@needs_2_14
@pytest.mark.parametrize("batch", [1, -1])
@pytest.mark.parametrize("scales", [0.01, np.linspace(0.002, 0.02, 6)], ids=["one", "each"])
def test_version_12_keeps_its_int8_weights(tmp_path, batch, scales):
    model, x = dense_of_version_12(batch, scales), np.random.default_rng(1).random((1, 3, 64), "f")
    source, cured = save(tmp_path, "source", model), tmp_path / "cured.tflite"
    convert(source, cured, target="tflite-2.14")
    save(tmp_path, "cured", cured.read_bytes(), [x], run_litert(model, [[x]], "builtin")[0])
    assert list(stages("tflite", [source, cured]).values()) == ["load", "runs"]
    graph = read_model(cured).subgraphs[0]
    assert [t.type for t in graph.tensors if t.data is not None and t.data.size > 100] == ["int8"]
    assert len(graph.nodes) == (3 if np.size(scales) > 1 else 1)


@needs_micro
def test_a_cure_under_an_open_batch(tmp_path):
    b, x = Builder(), np.float32([[-2, 0.5, 3]])
    b.node("RELU_0_TO_1", [b.input([-1, 3])], [b.output([-1, 3])])
    convert(save(tmp_path, "source", b.build()), cured := tmp_path / "cured.tflite", target="micro")
    save(tmp_path, "cured", cured.read_bytes(), [x], [np.clip(x, 0, 1)])
    assert outcomes("micro", [cured])[0].stage == "runs"
    assert not predict_stock(cured, target="micro").warnings


@needs_micro
def test_float16_weights_are_stored_for_micro(tmp_path):
    b, x = Builder(), np.ones((1, 64), np.float32)
    weights = b.tensor([500, 64])
    b.node("DEQUANTIZE", [b.constant(np.full((500, 64), 0.5, np.float16))], [weights])
    b.node(
        "FULLY_CONNECTED",
        [b.input([1, 64]), weights, None],
        [b.output([1, 500])],
        "FullyConnectedOptions",
    )
    source, cured = save(tmp_path, "source", b.build()), tmp_path / "cured.tflite"
    convert(source, cured, target="micro")
    save(tmp_path, "cured", cured.read_bytes(), [x], [np.full((1, 500), 32, np.float32)])
    before, after = outcomes("micro", [source, cured])
    assert (before.stage, after.stage) == ("load", "runs")
    assert after.arena[0] < 4096

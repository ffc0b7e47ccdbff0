"""The `micro` target, against the real TFLite Micro."""

import json
import re

import numpy as np
import pytest

from litelower import Builder
from litelower.stock import predict_stock
from litelower_lowering.litert.micro import run_micro
from litelower_lowering.targets.micro import kernels
from litelower_models.format.schema import enum_values
from litelower_models.sample import digit_model
from support import corpus
from support.cli import litelower
from support.oracle import run_litert
from support.other_runtimes import generated, needs_micro, outcomes, save, with_shapes

pytestmark = needs_micro
SAMPLE = [
    "mlperf_kws_int8", "mlperf_kws_hybrid", "mlperf_resnet8_f32", "tflm_keyword_svdf_int8",
    "tflm_audio_preprocessor_custom", "tflm_dtln_lstm_int8", "microwakeword_vad_streaming_int8",
    "mycroft_precise_gru_while_f32", "support_yamnet_int8", "coral_mobilenet_v1_025_128_uint8",
]  # fmt: skip


def predict(model):
    return predict_stock(model, target="micro", try_convert=False)


def disagreements(files):
    missed = []
    for real in outcomes("micro", files):
        report = predict(real.file)
        if report.loads != real.loads:
            missed.append((real.file, report.fails_at, real.log[-300:]))
        elif real.loads and abs(report.arena_bytes / real.arena[0] - 1) > 0.1:
            missed.append((real.file, report.arena_bytes, real.arena))
    return missed


def test_verdict_and_arena_of_generated_nodes(tmp_path):
    models = ((name, with_shapes(case.model), case.inputs) for name, case in generated(range(2)))
    assert disagreements([save(tmp_path, *each) for each in models]) == []


@corpus.needs_corpus
def test_verdict_and_arena_of_real_models():
    names = [*SAMPLE, *corpus.names_beside("wild")[::3]]
    assert disagreements(list(map(corpus.path, names))) == []


def test_it_has_a_kernel_for_just_the_listed_operators(tmp_path):
    files = {}
    for op in sorted(enum_values("BuiltinOperator").keys() - {"CUSTOM"}):
        b = Builder()
        b.node(op, [b.input([1])], [b.output([1])])
        b.custom("Stop", [], [])  # so that nothing runs: a loop without options never ends
        files[op] = save(tmp_path, op, b.build())
    found = zip(files, outcomes("micro", files.values()), strict=True)
    assert {op for op, real in found if "Didn't find op" not in real.log} == kernels.BUILTIN


def chain(op, type, length=1, shape=(1, 8), **quant):
    b = Builder()
    tensor = b.input(shape, type, **quant)
    for last in (False,) * (length - 1) + (True,):
        source, tensor = tensor, (b.output if last else b.tensor)(shape, type, **quant)
        b.node(op, [source], [tensor])
    return b


def test_what_fails_only_in_invoke(tmp_path):
    path = save(tmp_path, "neg", chain("NEG", "int32").build())
    (real,), report = outcomes("micro", [path]), predict(path)
    assert (real.stage, report.fails_at, report.loads) == ("invoke", "invoke", False)
    assert [(f.node, f.constraint) for f in report.warnings] == [(0, "data-type-at-invoke")]
    assert report.left_out == ()


@pytest.mark.parametrize(
    ("classes", "scale", "loads", "stage"),
    [(500, 1e-6, True, "runs"), (520, 1e-6, False, "invoke"), (1000, 0.005, True, "invoke")],
)
def test_a_softmax_of_many_close_scores(tmp_path, classes, scale, loads, stage):
    b = Builder()
    result = b.output([1, classes], "int8", scale=1 / 256, zero_point=-128)
    scores = b.input([1, classes], "int8", scale=scale)
    b.node("SOFTMAX", [scores], [result], "SoftmaxOptions", beta=1.0)
    report = predict(path := save(tmp_path, "softmax", b.build()))
    assert outcomes("micro", [path])[0].stage == stage
    assert (report.loads, report.is_whole) == (loads, stage == "runs")


@pytest.mark.parametrize("length", [1, 200])
def test_the_arena_to_declare_is_enough(tmp_path, length):
    """Planning many small tensors takes more room than they then need."""
    path = save(tmp_path, "chain", chain("RELU", "float32", length).build())
    report = predict(path)
    assert outcomes("micro", [path], "--arena", report.arena_to_allocate)[0].stage == "runs"
    assert outcomes("micro", [path], "--arena", report.arena_bytes)[0].stage == "load"


def test_the_peak_and_the_program(tmp_path):
    b = Builder()
    x, wide = b.input([1, 16], name="x"), b.tensor([1, 4096], name="wide")
    weights = np.ones((4096, 16), np.float32)
    b.node("FULLY_CONNECTED", [x, b.constant(weights), None], [wide], "FullyConnectedOptions")
    b.node("TANH", [wide], [bent := b.tensor([1, 4096], name="bent")])
    b.node("MEAN", [bent, b.constant([1])], [b.output([1])], "ReducerOptions")
    path = save(tmp_path, "wide", b.build())
    report = predict(path)
    assert report.activation_bytes == outcomes("micro", [path])[0].arena[1]
    assert report.peak_node == (0, 1)
    assert {(t.name, t.bytes) for t in report.peak_tensors} == {("wide", 16384), ("bent", 16384)}
    assert (report.weight_bytes, report.flash_bytes) == (weights.nbytes + 4, path.stat().st_size)
    assert report.resolver[2:] == (
        "static tflite::MicroMutableOpResolver<3> resolver;",
        "resolver.AddFullyConnected();",
        "resolver.AddMean();",
        "resolver.AddTanh();",
    )
    shown = litelower("inspect", path, "--target", "micro").stdout
    assert f"{report.arena_bytes:,}" in shown
    assert re.search(r"wide +16,384", shown)
    assert "resolver.AddMean();" in shown
    stored = json.loads(litelower("inspect", path, "--target", "micro", "--format", "json").stdout)
    assert (stored["arena_bytes"], stored["loads"]) == (report.arena_bytes, True)


@pytest.mark.parametrize("offsets", [[0, 4096], [0]])
def test_an_offline_plan(tmp_path, offsets):
    b = chain("RELU", "float32")
    plan = np.array([0, 0, len(offsets), *offsets], "<i4")
    b.model.metadata["OfflineMemoryAllocation"] = plan.view(np.uint8)
    assert disagreements([save(tmp_path, "planned", b.build())]) == []


def test_silent_faults_are_warned_of(tmp_path):
    ops = ["ADD", "GREATER", "RELU6", "SPACE_TO_BATCH_ND", "DEQUANTIZE"]
    files = [
        save(tmp_path, name, with_shapes(case.model), case.inputs, case.results()[0])
        for name, case in generated(range(100, 112), ops)
    ]
    wrong = [real.file for real in outcomes("micro", files) if real.stage == "wrong"]
    assert len(wrong) > 8
    assert [file for file in wrong if not predict(file).warnings] == []


def test_running_on_micro():
    model = digit_model()
    inputs = [np.random.default_rng(0).random((1, 7, 5, 1), np.float32)]
    found, expected = run_micro(model, [inputs]), run_litert(model, [inputs], "reference")
    np.testing.assert_allclose(found[0][0], expected[0][0], atol=1e-5)
    with pytest.raises(RuntimeError, match="builtin opcode 'SIGN'"):
        run_micro(chain("SIGN", "float32").build(), [])

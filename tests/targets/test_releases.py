"""The `tflite-2.N` targets, against the real tflite-runtime 2.14."""

import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest

from litelower import Builder, convert, random_inputs
from litelower.stock import predict_stock
from litelower_lowering.targets.tflite.releases import newest_version
from litelower_models.format.schema import enum_values
from support import corpus
from support.cli import litelower
from support.generators import Sketch
from support.generators.elementwise import sparse_matrix
from support.oracle import run_litert
from support.other_runtimes import generated, needs_2_14, outcomes, save


def predict(model, release="2.14"):
    return predict_stock(model, target=f"tflite-{release}", try_convert=False)


def is_right(path):
    inputs = random_inputs(path)
    (expected,) = run_litert(path, [inputs], "xnnpack")
    with tempfile.TemporaryDirectory() as folder:
        file = save(Path(folder), "copy", path.read_bytes(), inputs, expected)
        return outcomes("tflite", [file])[0].stage == "runs"


def agrees(real):
    report = predict(real.file)
    if real.status == -signal.SIGBUS:  # it read past the file, and so may also run and be wrong
        return not report.loads or bool(report.warnings)
    if real.loads and any("in blocks" in each.reason for each in report.left_out):
        return not is_right(Path(real.file))  # it reads past a block of the heap, and may survive
    return report.loads == real.loads


def disagreements(files):
    return [real for real in outcomes("tflite", files) if not agrees(real)]


def dense(version, scales):
    b = Builder()
    weights = b.constant(np.ones((4, 8), np.int8), scale=scales)
    b.node(
        "FULLY_CONNECTED",
        [b.input([2, 8]), weights, None],
        [b.output([2, 4])],
        "FullyConnectedOptions",
    )
    b.graph.nodes[0].version = version
    return b.build()


@needs_2_14
def test_verdict_on_generated_nodes(tmp_path):
    files = [save(tmp_path, name, case.model, case.inputs) for name, case in generated(range(2))]
    assert disagreements(files) == []


@needs_2_14
@corpus.needs_corpus
def test_verdict_on_real_models():
    names = ["tflm_person_detect_int8", "quantizer_sdpa_composite", "litert_qwen_fc_blockwise_int4"]
    names += ["examples_planestrike_flex_ops", "mlperf_kws_hybrid", *corpus.wild_names()[::3]]
    # It takes its indices as an input, and the ones that the runtime is fed are out of range.
    files = [corpus.path(name) for name in names if "simple_scatter_nd" not in name]
    assert disagreements(files) == []


@needs_2_14
def test_the_newest_version_of_each_operator(tmp_path):
    files, expected = [], []
    for op in enum_values("BuiltinOperator").keys() - {"CUSTOM"}:
        b, newest = Builder(), newest_version(op, (2, 14, 0)) or 0
        b.node(op, [b.input([1])], [b.output([1])])
        for version in {max(newest, 1), newest + 1}:
            b.graph.nodes[0].version = version
            files.append(save(tmp_path, f"{op}-{version}", b.build()))
            expected.append(version > newest)
    refused = ["Registration failed" in real.log for real in outcomes("tflite", files)]
    assert [f.stem for f, a, b in zip(files, refused, expected, strict=True) if a != b] == []


def test_a_version_that_is_higher_than_the_node_needs():
    report = predict(dense(12, 0.1))
    assert not report.loads
    assert [f.constraint for f in report.left_out] == ["version"]
    (row,) = report.operators
    assert (row.version, row.lowest_true, row.newest_in_release, row.since) == (12, 3, 10, "2.17")
    assert report.oldest_release == "2.17"
    assert predict(dense(12, 0.1), "2.17").loads


@needs_2_14
def test_a_version_that_is_lower_than_the_node_needs(tmp_path):
    model, x = dense(3, [0.1, 0.2, 0.3, 0.4]), np.ones((2, 8), np.float32)
    path = save(tmp_path, "dense", model, [x], [np.float32([[0.8, 1.6, 2.4, 3.2]] * 2)])
    report = predict(path)
    assert outcomes("tflite", [path])[0].stage == "wrong"
    assert report.loads
    assert [f.effect for f in report.warnings] == ["wrong"]
    assert report.oldest_release == "2.17"


def test_a_custom_operator_leaves_no_oldest_release():
    b = Builder()
    b.custom("Mine", [b.input([1])], [b.output([1])])
    report = predict(b.build(), "2.21")
    assert (report.loads, report.oldest_release) == (False, None)


def test_the_report(tmp_path):
    result = litelower("inspect", save(tmp_path, "m", dense(12, 0.1)), "--target", "tflite-2.14")
    assert "The oldest release that runs it is 2.17" in result.stdout
    assert "it declares version 12, and 2.14 has up to 10" in result.stdout


@pytest.mark.parametrize("name", ["tflite", "tflite-3.0", "tflite-2.x", "tflite-2.90"])
def test_unknown_releases(name):
    with pytest.raises(ValueError, match=r"no target|newest release"):
        predict_stock(dense(1, 0.1), target=name)


@needs_2_14
def test_sparse_weights_are_misread_until_they_are_converted(tmp_path):
    g = Sketch(np.random.default_rng(0))
    operands = [g.feed([2, 16]), sparse_matrix(g, 8, 16), None]
    g.node("FULLY_CONNECTED", operands, [g.output([2, 8])], "FullyConnectedOptions")
    models = {"sparse": g.build(), "dense": convert(g.build(), target="tflite-2.14").content}
    (expected,) = run_litert(g.build(), [g.arrays])
    files = [save(tmp_path, name, model, g.arrays, expected) for name, model in models.items()]
    assert [real.stage for real in outcomes("tflite", files)] == ["wrong", "runs"]
    assert [len(predict(file).warnings) for file in files] == [1, 0]

"""The target `gpu`, checked against LiteRT's real GPU delegate."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import litelower
from litelower import Builder
from litelower.stock import predict_stock
from litelower_lowering.targets.gpu import operators
from litelower_lowering.targets.versions import needed_version
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from support import cli, corpus, real_gpu
from support.generators import GENERATORS, cases
from support.real_gpu import needs_gpu


def predicted(model):
    return predict_stock(model, target="gpu", try_convert=False)


def assert_predicts(model):
    report, answer = predicted(model), real_gpu.ask_of_all_subgraphs(model)
    if answer.was_asked or answer.loads:
        assert len(report.left_out) == answer.on_cpu, (report.blockers, answer.refusals)
        assert report.loads or report.warnings
    else:
        assert not report.loads, answer.log


@needs_gpu
@pytest.mark.parametrize("op", sorted(GENERATORS))
def test_generated_nodes(op):
    for seed in range(3 if op in operators.BUILTIN else 1):
        for case in cases(op, seed):
            model = read_model(case.model)
            for graph in model.subgraphs:
                for node in graph.nodes:  # as a converter would declare it
                    node.version = max(node.version, needed_version(node, graph.tensors))
            assert_predicts(write_model(model))


@needs_gpu
@pytest.mark.parametrize("type", ["float32", "int32", "int16", "int64"])
@pytest.mark.parametrize("other_shape", [(2, 3), (1, 3), (3,), ()])
@pytest.mark.parametrize("op", ["MAXIMUM", "EQUAL"])
def test_nodes_on_constants_alone(op, other_shape, type):
    b = Builder()
    terms = [b.constant(np.ones(shape), type) for shape in ((2, 3), other_shape)]
    b.node(op, terms, [b.output([2, 3], "bool" if op == "EQUAL" else type)])
    assert_predicts(b.build())


@needs_gpu
@corpus.each_model([*corpus.names(), *corpus.names_beside("wild")[::3]])
def test_real_models(name):
    assert_predicts(corpus.path(name))


def chain(*ops, half=False):
    """One node after another. The GPU has no L2_NORMALIZATION."""
    b = Builder()
    data = b.input([1, 64])
    for op in ops:
        result = b.tensor([1, 64])
        if op == "FULLY_CONNECTED":
            weights = b.constant(np.eye(64, dtype="float16" if half else "float32"))
            if half:
                b.node("DEQUANTIZE", [weights], [weights := b.tensor([64, 64])])
            b.node(op, [data, weights, None], [result], "FullyConnectedOptions")
        else:
            b.node(op, [data], [result], "L2NormOptions" if op == NORM else None)
        data = result
    b.graph.outputs = (data,)
    return b.build()


NORM = "L2_NORMALIZATION"
BROKEN_UP = chain("TANH", "TANH", NORM, *["TANH"] * 3, NORM, "FULLY_CONNECTED")


def test_refused_nodes_are_told_from_stranded_ones_and_ranked_by_work():
    report = predicted(BROKEN_UP)
    assert [(f.node, f.effect, f.behind) for f in report.left_out] == [
        (0, "stranded", 2),
        (1, "stranded", 2),
        (2, "refused", None),
        (6, "refused", None),
        (7, "stranded", 6),
    ]
    assert [(b.node, b.strands) for b in report.blockers] == [(6, 1), (2, 2)]
    assert report.blockers[0].share == pytest.approx(65 / 71)
    assert report.cpu_share == pytest.approx(68 / 71)
    assert (report.loads, report.partitions) == (True, 1)


@needs_gpu
@pytest.mark.oldest_litert
@pytest.mark.parametrize(
    ("model", "count"),
    [
        (BROKEN_UP, 5),
        (chain("FULLY_CONNECTED", "FULLY_CONNECTED", half=True), 0),
        (chain("FULLY_CONNECTED", "FULLY_CONNECTED", NORM, half=True), 3),
    ],
    ids=["one partition", "float16", "float16 beside a refusal"],
)
def test_whole_graphs(model, count):
    assert len(predicted(model).left_out) == real_gpu.ask(model).on_cpu == count


@needs_gpu
@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(("left", "right"), [([2], []), ([2], [1]), ([1, 2], [2]), ([], [2])])
def test_batches_of_a_matrix_product(left, right, is_constant):
    b, shape = Builder(), [*right, 4, 5]
    operands = [
        b.input([*left, 3, 4]),
        b.constant(np.ones(shape, "f")) if is_constant else b.input(shape),
    ]
    b.node(
        "BATCH_MATMUL",
        operands,
        [b.output([*np.broadcast_shapes(left, right), 3, 5])],
        "BatchMatMulOptions",
    )
    assert_predicts(b.build())
    assert real_gpu.ask(litelower.convert(b.build(), target="gpu").content).on_cpu == 0


def upsampler():
    b = Builder()
    data, shape, size, doubled = (
        b.input([1, -1, -1, 4]),
        *(b.tensor([n], "int32") for n in (4, 2, 2)),
    )
    b.node("SHAPE", [data], [shape], "ShapeOptions", out_type="INT32")
    b.node("SLICE", [shape, b.constant([1]), b.constant([2])], [size])
    b.node("MUL", [size, b.constant(2)], [doubled], "MulOptions")
    b.node("RESIZE_BILINEAR", [data, doubled], [b.output([1, -1, -1, 4])], "ResizeBilinearOptions")
    return b.build()


@needs_gpu
def test_a_shape_that_litert_learns_late_keeps_the_delegate_away():
    report = predicted(upsampler())
    assert not report.loads and not real_gpu.ask(upsampler()).was_asked
    assert [f.node for f in report.left_out if f.effect == "fails"] == [3]
    assert len(report.left_out) == report.nodes


@pytest.mark.parametrize("target", ["xnnpack", "gpu"])
def test_what_only_fixed_shapes_cure_says_so(target, tmp_path):
    report = predict_stock(upsampler(), target=target)
    assert all(f.convert_cures and f.needs_input_shape for f in report.left_out)
    assert (report.converted_left_out, report.sized_left_out) == (4, 0)
    sized = litelower.convert(upsampler(), input_shapes=[[1, 5, 7, 4]], target=target)
    assert predict_stock(sized.content, target=target).is_whole
    (path := tmp_path / "model.tflite").write_bytes(upsampler())
    assert "--input-shape`: 0 nodes" in cli.litelower("inspect", path, "--target", target).stdout


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("whole.tflite").write_bytes(chain("TANH", "TANH"))
    Path("split.tflite").write_bytes(BROKEN_UP)


def test_the_report_in_each_format(files):
    def inspected(*options):
        result = cli.litelower("inspect", "split.tflite", "--target", "gpu", *options)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    assert "takes 3 of 8 nodes. The CPU keeps 2 refused and 3 stranded" in inspected()
    data = json.loads(inspected("--format", "json"))
    assert (data["target"], data["loads"], data["blockers"][0]["node"]) == ("gpu", True, 6)
    boxes = re.findall(r'n0_\d .*? color="(#\w+)"', inspected("--format", "dot"))
    assert len(set(boxes)) == 3  # taken, refused and stranded
    pytest.importorskip("pygraphviz")
    assert "the GPU has no L2_NORMALIZATION" in inspected("--format", "html")


@pytest.mark.parametrize("target", ["xnnpack", "gpu", "micro", "tflite-2.14"])
def test_strict_and_baselines_work_for_every_target(target, files):
    assert cli.litelower("inspect", "whole.tflite", "--target", target, "--strict").exit_code == 0
    assert litelower.check_baseline("whole.tflite", "kept.json", target=target, update=True)
    assert litelower.check_baseline("whole.tflite", "kept.json")
    b = Builder()
    b.custom("Unheard", [b.input([1, 64])], [b.output([1, 64])])
    Path("whole.tflite").write_bytes(b.build())
    assert cli.litelower("inspect", "whole.tflite", "--target", target, "--strict").exit_code == 1
    result = cli.litelower("regress", "whole.tflite", "--baseline", "kept.json")
    assert result.exit_code == 1
    assert "TANH taken" in result.stdout


def test_a_baseline_notices_another_target(files):
    cli.litelower(
        "regress", "split.tflite", "--baseline", "kept.json", "--target", "gpu", "--update"
    )
    assert '"stranded", "codes": ["one-partition"]' in Path("kept.json").read_text()
    (drift,) = litelower.check_baseline("split.tflite", "kept.json", target="xnnpack").drifts
    assert "recorded for gpu, not for xnnpack" in drift.message


@pytest.mark.parametrize(
    "command", ["inspect", "convert -o out.tflite", "regress --baseline kept.json"]
)
def test_an_unknown_target_is_refused(command, files):
    result = cli.litelower(*command.split(), "whole.tflite", "--target", "npu")
    assert result.exit_code == 2
    assert "there is no target 'npu'" in result.stderr

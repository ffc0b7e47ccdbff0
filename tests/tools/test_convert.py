"""`convert` from .tflite. Results are run by stock LiteRT, and their plan is read from it."""

import io
import json
import sys
import zipfile
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import litelower
from litelower import Preprocessing
from litelower.tools.convert.checking import check_translation
from litelower.tools.convert.job import Job
from litelower_models.format.reader import read_model
from support import cli, corpus, oracle, whole_models
from support.generators import Sketch, cases
from support.generators.control_flow import apply
from support.true_plan import left_out, stock_plan


@pytest.fixture
def g():
    return Sketch(np.random.default_rng(0))


def ops(content):
    return [node.op for node in read_model(content).subgraphs[0].nodes]


def partitions_and_leftovers(content):
    plans = stock_plan(content).values()
    partitions = sum(name is not None for entries in plans for name, _ in entries)
    return partitions, sum(len(left_out(entries)) for entries in plans)


def run_stock(content, *inputs, path="xnnpack"):
    stock = whole_models.stock(content, path)
    for detail, array in zip(stock.get_input_details(), inputs, strict=True):
        stock.resize_tensor_input(detail["index"], array.shape, strict=True)
    stock.allocate_tensors()
    for detail, array in zip(stock.get_input_details(), inputs, strict=True):
        stock.set_tensor(detail["index"], array)
    stock.invoke()
    return [stock.get_tensor(detail["index"]) for detail in stock.get_output_details()]


def converted(g, **settings):
    """The result, once stock XNNPACK is seen to give what the reference gives for the source."""
    content = litelower.convert(g.build(), **settings).content
    expected = run_stock(g.build(), *g.arrays, path="reference")
    for pair in zip(run_stock(content, *g.arrays), expected, strict=True):
        oracle.assert_matches(*pair)
    return content


@pytest.mark.parametrize("test", ["GREATER", "GREATER_EQUAL", "LESS"])
@pytest.mark.parametrize(("threshold", "becomes"), [(0.0, "PRELU"), (0.5, "SELECT")])
def test_select_becomes_prelu_only_at_zero(g, test, threshold, becomes):
    x = g.feed(shape := [1, 3, 3, 4])
    condition = apply(g, test, [x, g.constant(threshold)], shape, "bool")
    sides = [x, apply(g, "MUL", [g.weights([4]), x], shape)]
    g.node("SELECT", [condition, *(sides[::-1] if test == "LESS" else sides)], [g.output(shape)])
    assert ops(converted(g)) == (["PRELU"] if becomes == "PRELU" else [test, "MUL", "SELECT"])


def test_nodes_that_xnnpack_leaves_are_restated(g):
    x = g.feed([1, 4, 6, 2])
    g.node(
        "UNPACK", [x], parts := [g.tensor([1, 4, 6]) for _ in "ab"], "UnpackOptions", num=2, axis=3
    )
    x = apply(
        g, "PACK", parts[::-1], [1, 2, 4, 6], "float32", "PackOptions", values_count=2, axis=1
    )
    x = apply(g, "RESIZE_NEAREST_NEIGHBOR", [x, g.constant([6, 8])], [1, 6, 8, 6])
    bounds = [g.constant(each) for each in ([0, 1, 1, 2], [1, 6, 8, 3], [1, 3, 2, 1])]
    x = apply(
        g,
        "STRIDED_SLICE",
        [x, *bounds],
        [1, 2, 4],
        "float32",
        "StridedSliceOptions",
        shrink_axis_mask=8,
    )
    g.node("SQUEEZE", [x], [g.output([2, 4])], "SqueezeOptions")
    assert partitions_and_leftovers(g.build()) == (0, 5)
    assert partitions_and_leftovers(converted(g)) == (1, 0)


@pytest.mark.parametrize(
    "op",
    ["PACK", "UNPACK", "SQUEEZE", "STRIDED_SLICE", "SPLIT_V", "RESIZE_NEAREST_NEIGHBOR", "RESHAPE",
     "CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL", "WHILE", "IF", "READ_VARIABLE", "LSTM", "SHAPE"],
)  # fmt: skip
def test_generated_models_keep_their_outputs(op):
    for case in (case for seed in range(4) for case in cases(op, seed) if not case.float_model):
        content = litelower.convert(case.model, check=False).content
        results = oracle.run_litelower(content, case.calls, ["numpy"])
        for call in zip(results, case.results(), strict=True):
            for actual, expected in zip(*call, strict=True):
                oracle.assert_matches(actual, expected, tolerance=case.tolerance)


def flattener(g, shape):
    """Reshape to [shape[0], shape[1] * shape[2]], by arithmetic on the input's shape."""
    x = g.input(shape, name="x")
    sizes = apply(g, "SHAPE", [x], [3], "int32", "ShapeOptions", out_type="int32")
    first, rows, columns = (
        apply(g, "GATHER", [sizes, g.constant(axis)], [], "int32", "GatherOptions")
        for axis in range(3)
    )
    parts = [first, apply(g, "MUL", [rows, columns], [], "int32")]
    target = apply(g, "PACK", parts, [2], "int32", "PackOptions", values_count=2)
    g.node("RESHAPE", [x, target], [g.output([shape[0], -1 if -1 in shape[1:] else 6])])
    return g.build()


@pytest.mark.parametrize(
    ("shape", "is_folded"), [([-1, 2, 3], True), ([5, -1, -1], True), ([-1, -1, 3], False)]
)
def test_open_dimensions_stay_open(g, shape, is_folded):
    content = litelower.convert(flattener(g, shape)).content
    assert (ops(content) == ["RESHAPE"]) == is_folded
    x = np.arange(30, dtype=np.float32).reshape(5, 2, 3)
    np.testing.assert_array_equal(run_stock(content, x)[0], x.reshape(5, 6))


@pytest.mark.parametrize("flags", [{"input_shapes": {"x": (4, 7, 3)}}, {"batch": 4}])
def test_a_flag_fixes_open_dimensions(g, flags):
    content = litelower.convert(flattener(g, [-1, -1, 3]), **flags).content
    (detail,) = oracle.interpreter(content).get_input_details()
    assert detail["shape_signature"].tolist() == [4, -1 if "batch" in flags else 7, 3]
    assert ops(content) == ["RESHAPE"]
    assert run_stock(content, np.ones((4, 7, 3), np.float32))[0].shape == (4, 21)


def test_a_model_that_is_ill_formed_at_its_placeholder_size_converts(g):
    inputs = [g.input([1, -1, -1, 2]), g.weights([3, 5, 5, 2]), g.weights([3])]
    options = {"padding": "VALID", "stride_h": 1, "stride_w": 1}
    g.node("CONV_2D", inputs, [g.output([1, -1, -1, 3])], "Conv2DOptions", **options)
    content = litelower.convert(g.build()).content
    assert run_stock(content, np.ones((1, 9, 6, 2), np.float32))[0].shape == (1, 5, 2, 3)


@pytest.mark.parametrize(("old", "new"), [(1, 3), (2, 1), (2, 5)])
@pytest.mark.parametrize("target", ["tensor", "options", "wildcard"])
def test_the_batch_reaches_baked_targets(g, old, new, target):
    x, flat = g.input([old, 2, 3]), g.tensor([old, 6])
    if target == "options":
        g.node("RESHAPE", [x], [flat], "ReshapeOptions", new_shape=[old, 6])
    else:
        g.node("RESHAPE", [x, g.constant([old, 6 if target == "tensor" else -1])], [flat])
    g.node("SOFTMAX", [flat], [g.output([old, 6])], "SoftmaxOptions", beta=1.0)
    samples = g.rng.normal(size=(new, 2, 3)).astype(np.float32)
    (result,) = run_stock(litelower.convert(g.build(), batch=new).content, samples)
    powers = np.exp(samples.reshape(new, 6))
    oracle.assert_matches(result, powers / powers.sum(1, keepdims=True))


@pytest.mark.parametrize("stated", [[6, 4], [-7, 2**30], [1] * 9])
def test_reshape_options_come_to_agree_with_the_tensor(g, stated):
    inputs = [g.feed([2, 12]), g.constant([4, 6], "int64")]
    g.node("RESHAPE", inputs, [g.output([4, 6])], "ReshapeOptions", new_shape=stated)
    content = litelower.convert(g.build()).content
    assert read_model(content).subgraphs[0].nodes[0].options.fields["new_shape"] == (4, 6)
    assert run_stock(content, *g.arrays, path="builtin")[0].shape == (4, 6)
    assert not litelower.inspect(content).diagnostics


def test_a_run_time_int64_target_is_cast(g):
    inputs = [g.feed([2, 12]), g.feed([2], "int64", values=[8, 3])]
    g.node("RESHAPE", inputs, [g.output([-1, -1])], "ReshapeOptions", new_shape=[4, 6])
    assert run_stock(litelower.convert(g.build()).content, *g.arrays)[0].shape == (8, 3)


def test_a_transpose_into_both_operands_comes_out_right(g):
    x = apply(g, "TRANSPOSE", [g.feed([1, 4, 4, 4]), g.constant([0, 3, 1, 2])], [1, 4, 4, 4])
    g.node("BATCH_MATMUL", [x, x], [g.output([1, 4, 4, 4])], "BatchMatMulOptions")
    converted(g)


def test_a_dense_layer_of_rank_7_loads(g):
    inputs, shape = [g.feed([2, *[1] * 5, 3]), g.weights([4, 3]), None], [2, *[1] * 5, 4]
    g.node(
        "FULLY_CONNECTED", inputs, [g.output(shape)], "FullyConnectedOptions", keep_num_dims=True
    )
    converted(g)


def test_compressed_weights_and_generated_constants_are_not_expanded(g):
    weights = apply(g, "DEQUANTIZE", [g.weights([64, 64], "float16")], [64, 64])
    weights = apply(g, "TRANSPOSE", [weights, g.constant([1, 0])], [64, 64])
    ones = apply(g, "FILL", [g.constant([64, 64]), g.constant(1.0)], [64, 64])
    g.node("ADD_N", [g.feed([64, 64]), weights, ones], [g.output([64, 64])])
    assert len(converted(g)) < len(g.build()) + 200


def test_a_source_that_cannot_run_converts_only_unchecked(g):
    g.custom("Unheard", [g.input([2])], [g.output([2])])
    with pytest.raises(litelower.ModelError, match="--no-check"):
        litelower.convert(g.build())
    assert "Unheard" in litelower.convert(g.build(), check=False).stock_refusal


@pytest.fixture
def source(g, tmp_path):
    g.node("SQUEEZE", [g.input([1, 5], name="x")], [g.output([5], name="y")], "SqueezeOptions")
    g.signature("squeeze")
    g.model.metadata["note"] = np.frombuffer(b"kept", np.uint8)
    (path := tmp_path / "source.tflite").write_bytes(g.build())
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    return path


def test_signatures_metadata_and_labels_survive(source):
    content = litelower.convert(source).content
    assert oracle.interpreter(content).get_signature_list() == {
        "squeeze": {"inputs": ["x"], "outputs": ["y"]}
    }
    assert read_model(content).metadata["note"].tobytes() == b"kept"
    assert zipfile.ZipFile(io.BytesIO(content)).read("labels.txt") == b"cat\ndog\n"


def with_metadata(g, **entries):
    g.model.metadata.update({name: np.frombuffer(data, np.uint8) for name, data in entries.items()})


PLANS = {"OfflineMemoryAllocation": bytes(20), "model_control_dependencies": b"\1\1\0"}


@pytest.mark.parametrize(
    ("op", "flags", "kept"),
    [
        ("ABS", {}, [*PLANS]),
        ("ABS", {"batch": 3}, ["model_control_dependencies"]),
        ("SQUEEZE", {}, []),
    ],
)
def test_metadata_goes_only_if_an_edit_made_it_stale(g, op, flags, kept):
    g.node(op, [g.input([1, 5])], [g.output(None if op == "SQUEEZE" else [1, 5])])
    with_metadata(g, **PLANS)
    result = litelower.convert(g.build(), **flags)
    assert list(read_model(result.content).metadata) == kept
    assert sum(change.kind == "metadata" for change in result.changes) == 2 - len(kept)


@pytest.mark.parametrize(
    ("shape", "settings", "version", "release"),
    [
        ([2, 2, 2, 2, 2], {}, 5, b"2.5.0"),
        ([2, 2, 2], {"type": "int8", "scale": 0.1}, 2, b"1.14.0"),
    ],
)
def test_new_nodes_declare_their_versions(g, shape, settings, version, release):
    parts = [g.output(shape[1:], **settings) for _ in "ab"]
    g.node("UNPACK", [g.input(shape, **settings)], parts, "UnpackOptions", num=2)
    g.graph.nodes[0].debug_index = 7
    with_metadata(g, min_runtime_version=b"1.11.0".ljust(16, b"\0"))
    result = read_model(litelower.convert(g.build()).content)
    nodes = {(node.op, node.version, node.debug_index) for node in result.subgraphs[0].nodes}
    assert nodes == {("SLICE", version, 7), ("RESHAPE", 1, 7)}
    assert result.metadata["min_runtime_version"].tobytes() == release.ljust(16, b"\0")


def test_a_model_that_was_compiled_for_an_npu_is_refused(g):
    g.custom("DISPATCH_OP", [g.input([2])], [g.output([2])])
    with pytest.raises(ValueError, match="NPU"):
        litelower.convert(g.build(), check=False)


@pytest.mark.parametrize("flags", [{}, {"batch": 1}])
@pytest.mark.parametrize("declared", [[1, 2, 3, 2], [1, 8], []])
def test_wrong_declared_shapes_are_repaired(g, declared, flags):
    window = {"filter_height": 2, "filter_width": 2, "stride_h": 2, "stride_w": 2}
    g.node(
        "MAX_POOL_2D", [g.feed([1, 4, 4, 2])], [x := g.tensor(declared)], "Pool2DOptions", **window
    )
    g.node("ABS", [x], [g.output(declared)])
    with pytest.raises(litelower.ModelError, match="`litelower convert` repairs"):
        litelower.load(g.build())
    content = converted(g, **flags)
    assert not litelower.inspect(content).diagnostics
    assert litelower.load(content)(*g.arrays)[0].shape == (1, 2, 2, 2)
    changes = litelower.convert(g.build()).changes
    assert [(change.kind, change.node) for change in changes] == [("repair", 0), ("repair", 1)]


def test_a_declared_shape_that_hides_a_fault_is_not_repaired(g):
    g.node("ABS", [g.input([2])], [x := g.tensor([3])])
    g.node("ADD", [x, g.input([3])], [g.output([3])], "AddOptions")
    with pytest.raises(litelower.ModelError) as caught:
        litelower.convert(g.build())
    assert [error.node for error in caught.value.diagnostics] == [0, 1]
    assert "repairs" not in str(caught.value)


@pytest.mark.parametrize("tolerance", [None, 0.3])
def test_changed_answers_fail_a_translation_unless_a_tolerance_is_given(g, tolerance):
    g.node("ABS", [g.input([1, 3], name="x")], [g.output([1, 3], name="y")])
    g.signature("scores")
    right = np.float32([[10, 8, 0]])
    calls = [right + np.float32([0, 2.1 * (i >= 86), 0]) for i in range(100)]
    job = Job(Path(), "int8", None, None, np.stack(calls), Preprocessing(), True, tolerance)
    refusal = pytest.raises(litelower.ModelError, match="top class changes in 14%")
    with nullcontext() if tolerance else refusal:
        check_translation(g.model, lambda key: (({"x": x}, {"y": right}) for x in calls), job)


def test_the_command_tells_what_changed(source):
    output = source.with_name("out.tflite")
    done = cli.litelower("convert", source, "-o", output)
    assert done.exit_code == 0
    assert "node 0 SQUEEZE  became RESHAPE" in done.stdout
    assert ops(output.read_bytes()) == ["RESHAPE"]
    report = json.loads(cli.litelower("convert", source, "-o", output, "--format", "json").stdout)
    assert [report[side]["nodes_outside_xnnpack"] for side in ("before", "after")] == [1, 0]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--batch", "2"], 1, "output"),
        (["--input-shape", "z=1,5"], 2, "no input 'z'"),
        (["--quantize", "int8"], 2, "give --calibration"),
    ],
)
def test_a_failure_writes_nothing(source, arguments, status, words):
    done = cli.litelower("convert", source, "-o", source.with_name("out.tflite"), *arguments)
    assert (done.exit_code, words in done.stderr) == (status, True)
    assert list(source.parent.iterdir()) == [source]


def test_the_source_is_never_overwritten(source):
    content = source.read_bytes()
    assert cli.litelower("convert", source, "-o", source).exit_code == 2
    assert source.read_bytes() == content


def test_without_tensorflow_one_line_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    (path := tmp_path / "model.keras").touch()
    done = cli.litelower("convert", path, "-o", tmp_path / "out.tflite")
    assert done.exit_code == 2
    assert done.stderr == "error: this source needs TensorFlow: pip install 'litelower[convert]'\n"


@cache
def converted_from_corpus(name):
    return litelower.convert(corpus.path(name), check=False).content


@corpus.each_model(whole_models.RUNNABLE)
def test_corpus_models_give_the_same_outputs_in_stock_litert(name):
    content = converted_from_corpus(name)
    whole_models.assert_agrees(name, whole_models.run(whole_models.stock(content, "xnnpack"), name))
    assert len(content) < 1.02 * corpus.path(name).stat().st_size + 1024


@corpus.needs_corpus
def test_xnnpack_takes_more_of_the_corpus():
    names = [name for name in whole_models.RUNNABLE if name != "tflm_person_detect_int8"]
    before = {name: partitions_and_leftovers(corpus.path(name).read_bytes()) for name in names}
    after = {name: partitions_and_leftovers(converted_from_corpus(name)) for name in names}
    name = "samples_silentface_litert_torch_f32"
    assert (before[name][0], after[name][0]) == (34, 1)
    assert sum(left for _, left in after.values()) <= 2 / 3 * sum(
        left for _, left in before.values()
    )

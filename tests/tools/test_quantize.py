"""`convert --quantize` on .tflite sources. Results are judged by stock LiteRT."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

import litelower
from litelower_models.format.reader import read_model
from support import cli, corpus, oracle
from support import quantizing as models
from support.quantizing import convolution, dense, error, finish, matrix, then, vectors

pytestmark = [
    pytest.mark.oldest_litert,
    pytest.mark.skipif(not find_spec("litert_quantizer"), reason="needs the quantize extra"),
]

CALIBRATION = models.pictures(100, 2)[0]


def int8(source, calibration, **options):
    return litelower.convert(source, quantize="int8", calibration=calibration, **options)


def details(content):
    stock = oracle.interpreter(content)
    return stock.get_input_details(), stock.get_output_details(), stock.get_tensor_details()


def types(content):
    return {np.dtype(detail["dtype"]).name for detail in details(content)[2]}


def weight_types(content):
    """As they are stored, in the order of the layers."""
    graph = read_model(content).subgraphs[0]
    behind = {node.outputs[0]: node.inputs[0] for node in graph.nodes if node.op == "DEQUANTIZE"}
    layers = (n for n in graph.nodes if n.op in ("FULLY_CONNECTED", "CONV_2D", "EMBEDDING_LOOKUP"))
    return [graph.tensors[behind.get(n.inputs[1], n.inputs[1])].type for n in layers]


def accuracy(content):
    x, labels = models.pictures(1000, 3)
    return (models.real_outputs(content, x)[0].argmax(1) == labels).mean()


def widened(result):
    return [mend for mend in result.mends if mend.kind != "bias"]


def kinds(result):
    return [mend.kind for mend in result.mends]


@pytest.mark.parametrize("factor", [400, 1 / 400])
def test_a_scaled_channel_ends_fully_int8_and_as_accurate_as_float(factor):
    source = models.classifier(factor)
    plain, result = int8(source, CALIBRATION, check=False), int8(source, CALIBRATION)
    assert accuracy(plain.content) < 0.6 < 0.95 < accuracy(source)
    assert accuracy(result.content) > accuracy(source) - 0.015
    assert types(result.content) == {"int8", "int32"}
    assert [(mend.kind, mend.node, mend.name) for mend in result.mends] == [
        ("equalise", 0, "conv1")
    ]
    assert result.after.nodes == plain.after.nodes


def test_a_healthy_model_is_left_plain():
    result = int8(models.classifier(), CALIBRATION)
    assert (result.mends, types(result.content)) == ((), {"int8", "int32"})
    assert result.content == int8(models.classifier(), CALIBRATION, check=False).content
    layers = litelower.compare(models.classifier(), result.content).layers  # on random inputs
    assert layers and not any(layer.blamed for layer in layers)


@pytest.mark.parametrize(
    ("mode", "weights", "io", "most"),
    [
        ("int8", "int8", "int8", 0.1),
        ("int16", "int8", "int16", 0.03),
        ("dynamic", "int8", "float32", 0.03),
        ("int4", "int4", "float32", 0.3),
        ("float16", "float16", "float32", 0.002),
    ],
)
def test_each_mode_from_the_command_line(mode, weights, io, most, tmp_path):
    (source := tmp_path / "float.tflite").write_bytes(models.perceptron(width=64))
    np.save(data := tmp_path / "data.npy", x := vectors(200, shape=(64,)))
    options = ["--quantize", mode, "--calibration", data, "--format", "json"]
    done = cli.litelower("convert", source, "-o", output := tmp_path / "q.tflite", *options)
    assert (done.exit_code, done.stderr) == (0, "")
    report, content = json.loads(done.stdout), output.read_bytes()
    measured = error(content, source.read_bytes(), x)
    assert 0 < measured < most
    assert report["differences"][0]["relative_rms"] == pytest.approx(measured, rel=0.2)
    assert weights in weight_types(content)
    assert len(content) < 0.6 * source.stat().st_size
    (given,), (taken,), _ = details(content)
    assert [(d["name"], d["dtype"]) for d in (given, taken)] == [
        ("x", np.dtype(io)),
        ("last", np.dtype(io)),
    ]
    signatures = oracle.interpreter(content).get_signature_list()
    assert signatures == {"serving_default": {"inputs": ["x"], "outputs": ["last"]}}


def test_a_loud_channel_that_cannot_be_rescaled_widens_only_its_layers():
    source, x = models.perceptron(400), vectors(200)
    result = int8(source, x)
    assert error(result.content, source, vectors(seed=9)) < 0.15 < result.plain_error
    assert sum(mend.layers for mend in result.mends) == 3
    assert {mend.name for mend in widened(result)} == {"second"}
    assert weight_types(result.content) == ["int8"] * 4


def test_scores_beside_boxes_get_16_bits():
    source, x = models.detector_head(), vectors(shape=(32, 16))
    result = int8(source, x)
    ours, theirs = (models.real_outputs(each, x)[0][..., 4:] for each in (result.content, source))
    assert oracle.relative_rms(ours, theirs) < 0.05
    assert [(m.kind, m.op) for m in widened(result)] == [("int16", "CONCATENATION")]
    assert "float32" not in types(result.content)
    plain = int8(source, x, check=False).after
    assert (
        result.mends[-1].added_outside_xnnpack
        == result.after.nodes_outside_xnnpack - plain.nodes_outside_xnnpack
    )
    with pytest.raises(litelower.ModelError, match="with int8 inputs and outputs"):
        int8(source, x, io_type="int8")


def test_a_detector_is_judged_before_its_suppression(tmp_path):
    b = litelower.Builder()
    x = b.input([32, 16], name="x")
    boxes, logits = dense(b, x, matrix(4, 16, 1), "boxes"), dense(b, x, matrix(1, 16, 2), "logits")
    scores = then(
        b,
        "RESHAPE",
        [then(b, "LOGISTIC", [logits], "odds"), b.constant([32])],
        "scores",
        shape=[32],
    )
    limits = [b.constant(np.int32(8)), b.constant(np.float32(0.5)), b.constant(np.float32(0))]
    outputs = [b.output([8], "int32"), b.output([], "int32")]
    b.node("NON_MAX_SUPPRESSION_V4", [boxes, scores, *limits], outputs)
    np.save(path := tmp_path / "x.npy", vectors(seed=9, shape=(32, 16)))
    result = int8(source := b.build(), path)
    assert [found.name for found in result.differences] == ["boxes", "scores"]
    assert weight_types(result.content) == ["int8"] * 2
    compared = litelower.compare(source, result.content, files=[path])
    assert (compared.agree, compared.by_node) == (True, True)
    assert not any(layer.blamed for layer in compared.layers)


def chooser(op):
    """A healthy model whose only output is indices among many close scores."""
    b = litelower.Builder()
    scores = dense(b, b.input([1, 40, 16], name="x"), matrix(200, 16, 1), "scores")
    if op == "TOPK_V2":
        chosen = b.tensor([1, 40, 5], "int32", name="chosen")
        b.node(op, [scores, b.constant(5)], [b.tensor([1, 40, 5]), chosen])
        return finish(b, chosen)
    wide, chosen = b.tensor([1, 40], "int64"), b.tensor([1, 40], "int32", name="chosen")
    b.node(op, [scores, b.constant(2)], [wide], "ArgMaxOptions", output_type=4)
    b.node("CAST", [wide], [chosen])
    return finish(b, chosen)


@pytest.mark.parametrize("op", ["ARG_MAX", "TOPK_V2"])
def test_indices_are_judged_by_the_scores_behind_them(op):
    source, x = chooser(op), vectors(20, shape=(40, 16))
    result = int8(source, x, tolerance=0.03)
    assert set(kinds(result)) <= {"left"}
    assert weight_types(result.content) == ["int8"]
    ours, theirs = (models.real_outputs(each, x)[0] for each in (result.content, source))
    assert 0.85 < (ours == theirs).mean() < 1
    compared = litelower.compare(source, result.content)
    assert compared.agree and max(layer.damage for layer in compared.layers) < 0.03


@corpus.needs_corpus
def test_a_model_with_a_loop_is_mended():
    source = corpus.path("mycroft_precise_gru_while_f32")
    result = litelower.convert(source, quantize="int4")
    assert result.differences[0].error < 0.3 < result.plain_error
    assert [(mend.kind, mend.subgraph > 0) for mend in result.mends] == [("int8-weights", True)]


@corpus.needs_corpus
def test_signatures_still_share_their_weights():
    source = corpus.path("quantizer_toy_llm_kv_cache_multisig_f32")
    result = litelower.convert(source, quantize="float16")
    assert result.after.size < result.before.size


def test_an_attention_mask_is_softened():
    source, unseen = models.attention(), models.sentences(30, 1).values()
    result = int8(source, models.sentences(60, 0))
    assert kinds(result) == ["mask", "left"]
    assert error(result.content, source, *unseen) < 0.06 < 0.5 < result.plain_error
    assert weight_types(result.content) == ["int8"] * 4


def residual_network(factor):
    """A loud channel in a sum, through a pool, a depthwise layer, a join and a flattening."""
    b, rng, scaling = litelower.Builder(), np.random.default_rng(0), np.r_[1, factor, np.ones(6)]
    rows, zeros = scaling[:, None, None, None], np.zeros(8)
    x = b.input([1, 6, 6, 3], name="x")
    x = convolution(b, x, rng.normal(0, 0.3, (8, 3, 3, 3)) * rows, 0.1 * scaling, "a", padding=0)
    y = convolution(b, x, rng.normal(0, 0.3, (8, 1, 1, 8)) * rows / scaling, zeros, "b", 0)
    x = then(b, "ADD", [x, y], "sum", "AddOptions", fused_activation_function=1)
    window = {"stride_h": 2, "stride_w": 2, "filter_height": 2, "filter_width": 2}
    x = then(b, "MAX_POOL_2D", [x], "pool", "Pool2DOptions", [1, 3, 3, 8], **window)
    filters = [b.constant(np.float32(each)) for each in (rng.normal(size=(1, 3, 3, 8)), zeros)]
    table, strides = "DepthwiseConv2DOptions", {"stride_h": 1, "stride_w": 1}
    y = then(b, "DEPTHWISE_CONV_2D", [x, *filters], "depthwise", table, **strides)
    x = then(b, "CONCATENATION", [x, y], "both", "ConcatenationOptions", [1, 3, 3, 16], axis=3)
    x = then(b, "RESHAPE", [x, b.constant([1, 144])], "flat", shape=[1, 144])
    return finish(b, dense(b, x, matrix(10, 144, 1) / np.tile(scaling, 18), "y"))


def test_channels_are_followed_through_sums_pools_joins_and_reshapes():
    source, x = residual_network(400), vectors(60, shape=(6, 6, 3))
    result = int8(source, x)
    assert set(kinds(result)) == {"equalise"}
    assert error(result.content, source, x) < 0.05 < 0.3 < result.plain_error


def faint_under_a_clamp(clamp):
    """The other channels often reach the limit. `clamp` is a fused activation or an operator."""
    b, scaling = litelower.Builder(), np.r_[1 / 400, np.ones(15)]
    fused, weights = clamp if isinstance(clamp, int) else 0, 4 * matrix(16, 16, 1)
    x = dense(b, b.input([1, 16]), weights * scaling[:, None], "clamped", None, fused)
    x = x if fused else then(b, clamp, [x], "clamp")
    return finish(b, dense(b, x, matrix(8, 16, 2) / scaling, "y"))


def test_a_faint_channel_is_raised_under_relu6_but_not_to_its_limit():
    source, unseen = faint_under_a_clamp(3), vectors(300, seed=1)
    result = int8(source, vectors(100))
    assert (kinds(result), types(result.content)) == (["equalise"], {"int8", "int32"})
    assert error(result.content, source, unseen) < 0.06 < 0.15 < result.plain_error


@pytest.mark.parametrize(("clamp", "mode"), [(2, "int8"), ("TANH", "int8"), (3, "dynamic")])
def test_a_channel_is_not_rescaled_across_other_clamps_or_without_ranges(clamp, mode):
    source, x = faint_under_a_clamp(clamp), vectors(100)
    result = litelower.convert(source, quantize=mode, calibration=x)
    assert "equalise" not in kinds(result)
    assert error(result.content, source, x) < 0.15 < result.plain_error


def test_channels_are_followed_through_splits_and_slices():
    b, scaling = litelower.Builder(), np.r_[1, 400, np.ones(14)]
    x = dense(b, b.input([1, 6, 16]), matrix(16, 16, 1) * scaling[:, None], "loud", None, 1)
    halves = [b.tensor([1, 6, 8]) for _ in range(2)]
    b.node("SPLIT", [b.constant(2), x], halves, "SplitOptions", num_splits=2)
    crop = [halves[0], b.constant([0, 1, 0]), b.constant([1, 4, 8])]
    cropped = then(b, "SLICE", crop, "cropped", shape=[1, 4, 8])
    first = dense(b, cropped, matrix(8, 8, 2) / scaling[:8], "first")
    source = finish(b, first, dense(b, halves[1], matrix(8, 8, 3), "second"))
    result = int8(source, x := vectors(60, shape=(6, 16)))
    assert (kinds(result), types(result.content)) == (["equalise"], {"int8", "int32"})
    assert error(result.content, source, x) < 0.05 < 0.3 < result.plain_error


@pytest.mark.parametrize("op", ["MAXIMUM", "DIV", "ABS", "NEG"])
@pytest.mark.parametrize("is_adjoint", [False, True])
def test_channels_are_followed_between_matrix_products(op, is_adjoint):
    def product(x, weights, name):
        stored = b.constant(np.float32(weights if is_adjoint else weights.T).copy())
        shape = [1, 4, len(weights)]
        return then(b, "BATCH_MATMUL", [x, stored], name, table, shape, adj_y=is_adjoint)

    b, scaling, table = litelower.Builder(), np.r_[1, 400, np.ones(10)], "BatchMatMulOptions"
    x = product(b.input([1, 4, 16]), matrix(12, 16, 1) * scaling[:, None], "loud")
    second = {"MAXIMUM": [b.constant(np.float32(0))], "DIV": [b.constant(np.float32(2))]}
    x = then(b, op, [x, *second.get(op, [])], "middle")
    source = finish(b, product(x, matrix(8, 12, 2) / scaling, "y"))
    result = int8(source, x := vectors(60, shape=(4, 16)))
    assert set(kinds(result)) - {"left"} == {"equalise"}
    assert error(result.content, source, x) < 0.05 < 0.3 < result.plain_error


def test_one_extreme_sample_does_not_hide_the_loss_on_the_others(caplog):
    source, x = models.perceptron(), vectors(100)
    data = np.r_[x, 255 * x[:1]]
    assert error(int8(source, data, check=False).content, source, x) > 0.5
    assert error(int8(source, data).content, source, x) < 0.15
    assert "calibration sample 100 reaches" in caplog.text


def test_calibration_data_in_the_forms_that_evaluate_takes(tmp_path):
    pixels = np.uint8((CALIBRATION[:20] * 32 + 128).clip(0, 255))
    x, y, source = (np.float32(pixels) - 128) / 32, np.arange(20), models.classifier()
    for number, picture in enumerate(pixels):
        Image.fromarray(picture[..., 0]).save(tmp_path / f"{number}.png")
        (tmp_path / "arrays").mkdir(exist_ok=True)
        np.save(tmp_path / f"arrays/{number}.npy", x[number])
    (tmp_path / "list.csv").write_text("".join(f"{number}.png,cat\n" for number in y))
    np.savez(tmp_path / "set.npz", x_train=x, y_train=y, x_test=9 * x, y_test=y)
    settings, wanted = litelower.Preprocessing([128], [32]), int8(source, x, check=False).content
    for data in ({"x": x, "y": y}, x[..., 0], tmp_path / "set.npz", tmp_path / "arrays"):
        assert int8(source, data, check=False).content == wanted
    for data in (list(x), lambda: ([row[None]] for row in x), [{"picture": row} for row in x]):
        assert int8(source, data, check=False).content == wanted
    for data in (pixels, np.float32(pixels[..., 0]), tmp_path / "list.csv"):
        assert int8(source, data, preprocessing=settings, check=False).content == wanted
    with pytest.raises(ValueError, match="prepared already"):
        int8(source, x, preprocessing=settings)
    with pytest.raises(ValueError, match="is 0 throughout"):
        int8(source, 0 * x)
    with pytest.raises(ValueError, match="no array 'picture'"):
        int8(source, {"left": x, "right": x})


def test_biases_cancel_the_shift_from_rounded_weights():
    b, weights = litelower.Builder(), matrix(8, 64, 0)
    x = b.input([1, 64])
    source = finish(b, dense(b, x, weights, "y", bias=-10 * weights.sum(1)))
    result = litelower.convert(source, quantize="int4", calibration=10 + vectors(50, 1, (64,)))
    assert (kinds(result), weight_types(result.content)) == (["bias"], ["int4"])
    assert error(result.content, source, 10 + vectors(50, 9, (64,))) < 0.2 < result.plain_error


def test_a_result_that_is_mostly_float_is_refused():
    with pytest.raises(litelower.ModelError, match=r"(?s)stays in float.*node \d FULLY_CONNECTED"):
        int8(models.perceptron(), vectors(), tolerance=1e-5)


def test_int4_gives_8_bits_to_the_weights_that_need_them():
    source, x = models.perceptron(width=64), vectors(shape=(64,))
    result = litelower.convert(source, quantize="int4", calibration=x, tolerance=0.18)
    assert set(weight_types(result.content)) == {"int4", "int8"}
    assert error(result.content, source, x) < 0.18
    assert all(mend.added_bytes > 0 for mend in widened(result))


@pytest.mark.parametrize("pattern", ["second", "sec*", "econ", "Second", "^s.*d$"])
def test_keep_float(pattern):
    result = int8(models.perceptron(), vectors(), keep_float=pattern)
    assert weight_types(result.content) == ["int8", "float32", "int8", "int8"]
    assert [(mend.kind, mend.node) for mend in result.mends] == [("kept", 1)]


@pytest.mark.parametrize("io_type", ["float32", "int8", "uint8", "int16"])
@pytest.mark.parametrize("keep_float", [(), ("first", "last")])
def test_io_type(io_type, keep_float):
    source, x = models.perceptron(), vectors()
    content = int8(source, x, io_type=io_type, keep_float=keep_float).content
    (given,), (taken,), _ = details(content)
    assert given["dtype"] == taken["dtype"] == np.dtype(io_type)
    assert error(content, source, x) < 0.1


def test_micro_widens_to_16_bits_and_never_to_float():
    source, x = models.perceptron(100, "TANH"), vectors(100)
    result = int8(source, x, target="micro")
    assert {mend.kind for mend in widened(result)} == {"int16"}
    assert "float32" not in types(result.content)
    assert error(result.content, source, x) < 0.15 < result.plain_error
    with pytest.raises(litelower.ModelError, match=r'float-layer\]: node 2 SIN "middle"'):
        int8(models.perceptron(middle="SIN"), x, target="micro")


@pytest.mark.skipif(not find_spec("tflite_micro"), reason="needs tflite-micro")
@pytest.mark.parametrize("factor", [1, 100])
def test_tflite_micro_runs_the_mended_model(factor, tmp_path):
    source = models.perceptron(factor, "TANH")
    np.save(path := tmp_path / "x.npy", vectors(100))
    content = int8(source, path, target="micro").content
    result = litelower.compare(source, content, engines=["litert", "micro"], files=[path])
    assert result.agree, result.notes


def test_int4_weights_with_a_block_of_zeros_load_in_stock_litert():
    b, weights = litelower.Builder(), matrix(8, 64, 0)
    weights[2, :32] = 0
    source = finish(b, dense(b, b.input([1, 64]), weights, "y"))
    content = litelower.convert(source, quantize="int4").content
    assert weight_types(content) == ["int4"]
    assert error(content, source, vectors(seed=9, shape=(64,))) < 0.2


def test_what_cannot_be_mended_is_not_written_and_its_layers_are_named(tmp_path):
    (source := tmp_path / "float.tflite").write_bytes(models.perceptron(1e6, "TANH"))
    np.save(data := tmp_path / "data.npy", vectors())
    options = ["--quantize", "int8", "--calibration", data, "--target", "micro"]
    done = cli.litelower("convert", source, "-o", tmp_path / "q.tflite", *options)
    assert done.exit_code == 1
    assert 'node 1 FULLY_CONNECTED "second"' in done.stderr
    assert sorted(tmp_path.iterdir()) == [data, source]


def test_the_report_for_a_target_counts_the_nodes_that_it_gets_wrong(tmp_path):
    (source := tmp_path / "float.tflite").write_bytes(models.perceptron())
    done = cli.litelower("convert", source, "-o", tmp_path / "out.tflite", "--target", "micro")
    (row,) = (line for line in done.stdout.splitlines() if "nodes that micro gets wrong" in line)
    assert row.split()[-2:] == ["0", "0"]


def test_every_sample_is_checked():
    b = litelower.Builder()
    source = finish(b, then(b, "TANH", [dense(b, b.input([1, 16]), matrix(8, 16, 0), "sum")], "y"))
    (x := vectors(200) * 0.3)[101] *= 300
    result = int8(source, x)
    assert error(result.content, source, x) < 0.15 < result.plain_error


def test_the_report_gives_each_mend_and_its_cost(tmp_path):
    (source := tmp_path / "float.tflite").write_bytes(models.classifier(400))
    (folder := tmp_path / "pictures").mkdir()
    for number, picture in enumerate(CALIBRATION[:40, ..., 0]):
        Image.fromarray(np.uint8((picture * 30 + 128).clip(0, 255))).save(folder / f"{number}.png")
    options = ["--quantize", "int8", "--calibration", folder, "--mean", "128", "--std", "30"]
    done = cli.litelower_process("convert", source, "-o", output := tmp_path / "q.tflite", *options)
    assert (done.returncode, done.stderr) == (0, "")
    assert all(word in done.stdout for word in ("Mended", "equalise", "conv1", "bytes", "XNNPACK"))
    assert accuracy(output.read_bytes()) > 0.94


def test_odd_but_sound_graphs():
    """Half-precision and shared weights, no names, an open batch, and an output that is read."""
    b = litelower.Builder()
    b.node("DEQUANTIZE", [b.constant(np.float16(matrix(16, 16, 0)))], [w := b.tensor([16, 16])])
    x, y, z, square = b.input([-1, 16]), b.output([-1, 16]), b.tensor([-1, 16]), b.output([-1, 16])
    b.node("FULLY_CONNECTED", [x, w, None], [y], "FullyConnectedOptions")
    b.node("FULLY_CONNECTED", [y, w, None], [z], "FullyConnectedOptions")
    b.node("MUL", [z, z], [square], "MulOptions")
    for tensor in b.graph.tensors:
        tensor.name = ""
    content, data = int8(source := b.build(), vectors()).content, vectors()
    assert types(content) == {"int8"}
    assert details(content)[0][0]["shape_signature"].tolist() == [-1, 16]
    for pair in zip(*(models.real_outputs(each, data) for each in (content, source)), strict=True):
        assert oracle.relative_rms(*pair) < 0.1


def test_each_signature_is_calibrated():
    first = litelower.Builder()
    for b, key in ((first, "small"), (first.subgraph(), "large")):
        b.graph.outputs = (dense(b, b.input([1, 16], name="x"), matrix(8, 16, 0), "y"),)
        b.signature(key)
    content = int8(first.build(), {"small/x": vectors(), "large/x": 100 * vectors()}).content
    runners = map(oracle.interpreter(content).get_signature_runner, ("small", "large"))
    small, large = (runner.get_input_details()["x"]["quantization"][0] for runner in runners)
    assert large == pytest.approx(100 * small)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"calibration": None}, "give --calibration"),
        ({"calibration": vectors(shape=(15,))}, r"must be \[samples,16\]"),
        ({"calibration": vectors(0)}, r"must be \[samples,16\]"),
        ({"calibration": vectors() * np.nan}, "holds NaN"),
        ({"calibration": {"a": vectors(), "b": vectors()}}, "no array 'x'"),
        ({"keep_float": "fifth"}, "matches no layer"),
        ({"io_type": "int4"}, "must be one of"),
        ({"quantize": "dynamic", "io_type": "int8"}, "needs --quantize int8 or int16"),
        ({"quantize": "dynamic", "target": "micro"}, "leaves no float layer"),
    ],
)
def test_bad_requests(options, words):
    with pytest.raises(ValueError, match=words):
        litelower.convert(
            models.perceptron(), **{"quantize": "int8", "calibration": vectors()} | options
        )


def test_a_quantized_source_is_refused():
    with pytest.raises(ValueError, match="quantized already"):
        int8(int8(models.perceptron(), vectors()).content, vectors())


KERAS = """
import keras, numpy as np, litelower, litelower.tools.convert.worker
litelower.tools.convert.translate = litelower.tools.convert.worker.run
keras.utils.set_random_seed(0)
layers = [keras.layers.Dense(16, "relu"), keras.layers.Dense(8)]
model = keras.Sequential([keras.Input((16,)), *layers])
scaling = np.r_[400, np.ones(15)]
layers[0].kernel.assign(layers[0].kernel * scaling)
layers[1].kernel.assign(layers[1].kernel / scaling[:, None])
model.save("loud.keras")
np.save("expected.npy", model(np.load("x.npy")))
result = litelower.convert("loud.keras", "q.tflite", quantize="int8", calibration="x.npy")
print(*(mend.kind for mend in result.mends))
"""


@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs the convert extra")
def test_a_keras_source_is_mended_too(tmp_path):
    np.save(tmp_path / "x.npy", x := vectors(100))
    done = subprocess.run(
        [sys.executable, "-c", KERAS], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1:] == ["equalise"], done.stderr
    content = (tmp_path / "q.tflite").read_bytes()
    assert "float32" not in types(content)
    assert (
        oracle.relative_rms(models.real_outputs(content, x)[0], np.load(tmp_path / "expected.npy"))
        < 0.05
    )


@pytest.mark.parametrize(
    ("source", "data", "blamed"),
    [
        (lambda: models.classifier(400), CALIBRATION, {"conv1": "outlier-channel"}),
        (lambda: models.classifier(1 / 400), CALIBRATION, {"conv1": "outlier-channel"}),
        (models.detector_head, vectors(shape=(32, 16)), {"both": "unlike-tensors"}),
        (
            lambda: residual_network(400),
            vectors(shape=(6, 6, 3)),
            dict.fromkeys("ab", "outlier-channel"),
        ),
    ],
)
def test_compare_blames_what_plain_quantization_spoils_and_nothing_once_mended(
    source, data, blamed, tmp_path
):
    np.save(path := tmp_path / "x.npy", data)
    plain, mended = (
        litelower.compare(source(), int8(source(), data, check=check).content, files=[path])
        for check in (False, True)
    )
    assert {layer.name: layer.cause for layer in plain.layers if layer.blamed} == blamed
    assert (plain.agree, mended.agree) == (False, True)
    assert not any(layer.blamed for layer in mended.layers)

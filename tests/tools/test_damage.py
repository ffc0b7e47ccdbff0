"""`compare` of a float model with a quantized one, which is built here without the quantizer."""

import json

import numpy as np
import pytest

import litelower
from litelower.tools.damage.gradients import pull_back
from litelower.tools.damage.running import RealRunner
from litelower_models.format.reader import read_model
from support import cli, oracle, transformers
from support.quantizing import dense, error, finish, matrix, real_outputs, then, vectors

X = vectors(40)


def grid(values):
    low, high = min(values.min(), 0), max(values.max(), 0)
    return {"scale": (high - low) / 255, "zero_point": round(-128 - low * 255 / (high - low))}


def twins(factor=1, stretch=1, weight_stretch=1):
    """Three dense layers in float and in int8, with a fault in the second if one is asked for."""
    scaling = np.r_[np.ones(5), factor, np.ones(10)]
    weights = [matrix(16, 16, 1), matrix(16, 16, 2) * scaling[:, None], matrix(8, 16, 3) / scaling]
    f, q, real = litelower.Builder(), litelower.Builder(), X
    x, stored = f.input([1, 16], name="x"), q.input([1, 16], "int8", name="x", **grid(X))
    for index, w in enumerate(weights):
        x, real = dense(f, x, w, f"layer{index}"), real @ w.T
        scales = np.abs(w).max(1) / 127 * (weight_stretch if index == 1 else 1)
        rounded = q.constant(np.rint(w / scales[:, None]).clip(-127, 127), "int8", scale=scales)
        held = grid(real * (stretch if index == 1 else 1))
        y = q.tensor([1, len(w)], "int8", name=f"renamed{index}", **held)
        q.node("FULLY_CONNECTED", [stored, rounded, None], [stored := y], "FullyConnectedOptions")
    return finish(f, x), finish(q, stored)


@pytest.fixture
def samples(tmp_path):
    np.save(path := tmp_path / "x.npy", X)
    return [path]


@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"factor": 400}, "outlier-channel"),
        ({"factor": 1 / 400}, "outlier-channel"),
        ({"stretch": 0.1}, "clipped-range"),
        ({"stretch": 60}, "wide-range"),
        ({"weight_stretch": 0.2}, "wrong-weights"),
    ],
)
def test_the_maker_of_the_bad_tensor_is_blamed_with_the_cause(fault, cause, is_swapped, samples):
    source, quantized = twins(**fault)
    result = litelower.compare(*(source, quantized)[:: -1 if is_swapped else 1], files=samples)
    assert [(each.node, each.cause) for each in result.layers if each.blamed] == [(1, cause)]
    assert result.layers[0].damage == pytest.approx(error(quantized, source, X), rel=0.35)
    assert (result.agree, result.divergence.node) == (False, 1)


@pytest.mark.parametrize("tolerance", [None, 1e-4])
def test_nothing_is_blamed_in_a_healthy_model(tolerance, samples):
    for files in (samples, ()):
        result = litelower.compare(*twins(), files=files, tolerance=tolerance)
        assert result.layers
        assert not any(layer.blamed for layer in result.layers)
        assert result.agree == (tolerance is None)


@pytest.mark.parametrize(("side", "is_healthy"), [(10, True), (40, False)])
def test_the_scale_that_a_pool_inherits_is_blamed_only_over_the_tolerance(
    side, is_healthy, tmp_path
):
    def pool(type, **grid):
        b = litelower.Builder()
        x, y = b.input([1, side, side, 8], type, **grid), b.output([1, 1, 1, 8], type, **grid)
        window = {"filter_height": side, "filter_width": side, "stride_h": 1, "stride_w": 1}
        b.node("AVERAGE_POOL_2D", [x], [y], "Pool2DOptions", padding=1, **window)
        return b.build()

    np.save(path := tmp_path / "x.npy", np.random.default_rng(0).normal(size=(16, side, side, 8)))
    result = litelower.compare(pool("float32"), pool("int8", scale=0.04), files=[path])
    worst = result.layers[0]
    assert (worst.op, worst.cause) == ("AVERAGE_POOL_2D", "fixed-scale")
    assert worst.damage > 0.05
    assert (result.agree, worst.blamed) == (is_healthy, not is_healthy)


def test_the_command_ranks_and_blames(tmp_path, samples):
    paths = [tmp_path / "float.tflite", tmp_path / "int8.tflite"]
    for path, content in zip(paths, twins(400), strict=True):
        path.write_bytes(content)
    done = cli.litelower("compare", *paths, "--input", *samples)
    assert done.exit_code == 1
    words = 'To blame node 1 FULLY_CONNECTED "renamed1": outlier channel: channel 5 reaches'
    assert words in " ".join(done.stdout.split())
    first, *_ = json.loads(cli.litelower("compare", *paths, "--format", "json").stdout)["layers"]
    assert (first["node"], first["cause"], first["blamed"]) == (1, "outlier-channel", True)


def detector(nudge=0.0, overlap=0.5):
    """Two boxes overlap and are nearly tied, so a nudge decides which is kept."""
    b = litelower.Builder()
    corners = np.float32([[0, 0, 1, 1], [0, 0.2, 1, 1.2], [5, 5, 6, 6]])
    rest = b.constant(np.float32([0.9, 0.8999 + nudge, 0.5]))
    scores = then(b, "ADD", [b.input([3], name="x"), rest], "scores", "AddOptions")
    limits = [b.constant(np.int32(3)), b.constant(np.float32(overlap)), b.constant(np.float32(0))]
    outputs = [b.output([3], "int32"), b.output([], "int32")]
    b.node("NON_MAX_SUPPRESSION_V4", [b.constant(corners), scores, *limits], outputs)
    return b.build()


def test_two_detectors_are_judged_before_suppression(tmp_path):
    np.save(path := tmp_path / "x.npy", np.zeros(3, np.float32))
    result = litelower.compare(detector(), detector(0.0002), files=[path])
    assert (result.agree, result.outputs[0].unequal > 0) == (True, True)
    assert result.notes[0].startswith("Before suppression")
    assert not litelower.compare(detector(), detector(0.2), files=[path]).agree
    assert not litelower.compare(detector(), detector(overlap=0.9), files=[path]).agree


def test_a_signature_is_compared_on_its_own_arrays(tmp_path):
    decoder = transformers.Decoder(layers=1)
    (model := tmp_path / "decoder.tflite").write_bytes(decoder.build())
    arrays = decoder.inputs("decode", [7], 3) | decoder.empty_cache()
    np.savez(path := tmp_path / "x.npz", **{f"decode/{name}": x for name, x in arrays.items()})
    options = ["--between", "numpy,litert", "--input", path, "--signature"]
    assert cli.litelower("compare", model, *options, "decode").exit_code == 0
    done = cli.litelower("compare", model, *options, "encode")
    assert (done.exit_code, "no signature 'encode'" in done.stderr) == (2, True)


def filters(*shape):
    return np.float32(np.random.default_rng(1).normal(size=shape))


WINDOW = {"stride_h": 2, "stride_w": 1}
POOL = {**WINDOW, "filter_height": 2, "filter_width": 2, "padding": 1}
NODES = {
    "CONV_2D": (
        [filters(6, 3, 2, 2), filters(6)],
        "Conv2DOptions",
        {**WINDOW, "dilation_w_factor": 2, "fused_activation_function": 1},
    ),
    "DEPTHWISE_CONV_2D": ([filters(1, 3, 3, 8), filters(8)], "DepthwiseConv2DOptions", WINDOW),
    "FULLY_CONNECTED": ([filters(3, 4), filters(3)], "FullyConnectedOptions", {}),
    "BATCH_MATMUL": ([filters(5, 3)], "BatchMatMulOptions", {"adj_x": True}),
    "MAX_POOL_2D": ([], "Pool2DOptions", POOL),
    "AVERAGE_POOL_2D": ([], "Pool2DOptions", POOL),
    "SOFTMAX": ([], "SoftmaxOptions", {"beta": 2.0}),
    "LOG_SOFTMAX": ([], None, {}),
    "L2_NORMALIZATION": ([], "L2NormOptions", {}),
    "MEAN": ([np.int32([1, -1])], "ReducerOptions", {}),
    "REDUCE_MAX": ([np.int32([2])], "ReducerOptions", {}),
    "SQUARED_DIFFERENCE": ([filters(3, 1, 1, 4)], None, {}),
    "DIV": ([filters(4)], "DivOptions", {}),
    "TANH": ([], None, {}),
    "TRANSPOSE": ([np.int32([0, 3, 1, 2])], None, {}),
    "MIRROR_PAD": ([np.int32([[0, 0], [1, 2], [1, 0], [0, 0]])], "MirrorPadOptions", {}),
    "TRANSPOSE_CONV": (
        [np.int32([1, 12, 5, 3]), filters(3, 3, 3, 4)],
        "TransposeConvOptions",
        WINDOW,
    ),
}


@pytest.mark.parametrize("op", NODES)
def test_gradients_predict_what_litert_does_with_a_small_change(op):
    constants, table, options = NODES[op]
    b, (x, change) = litelower.Builder(), vectors(2, shape=(1, 6, 5, 4))
    operands = [b.input(x.shape), *map(b.constant, constants)]
    operands = [*operands[1:], operands[0]] if op == "TRANSPOSE_CONV" else operands
    b.node(op, operands, [b.output(None)], table, **options)
    run = RealRunner(read_model(content := b.build()), 0, [x])
    (step,), (y,) = run.graph.steps, run([x])
    probes = vectors(8, 5, y.shape)
    inputs = [value and (value.array if value.is_constant else x) for value in step.inputs]
    ((_, gradient),) = pull_back(step, inputs, [y], [probes], np.random.default_rng(0))
    above, below = (real_outputs(content, [x + size * change])[0] for size in (1e-3, -1e-3))
    expected = (probes * (above - below) / 2e-3).reshape(8, -1).sum(1)
    assert oracle.relative_rms((gradient * change).reshape(8, -1).sum(1), expected) < 0.02

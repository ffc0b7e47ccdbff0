import json
import math
from pathlib import Path

import numpy as np
import pytest

import litelower
from litelower.tools.compare import engines
from litelower.tools.compare.cuts import Cutter
from litelower.tools.tolerances import difference
from litelower_lowering.analysis.export import new_value
from litelower_lowering.backends.numpy import NumpyBackend
from litelower_models.sample import digit_model
from support import corpus, real_gpu
from support.cli import litelower as command
from support.oracle import relative_rms, run_litert
from support.other_runtimes import needs_micro


def transpose_into_matmul(before=0, after=0):
    """Stock XNNPACK gets this pair wrong when it fuses them. Other nodes stand around it."""
    b, shape = litelower.Builder(), [1, 4, 4, 4]
    x = b.input(shape)
    for _ in range(before):
        b.node("TANH", [x], [x := b.tensor(shape)])
    b.node("TRANSPOSE", [x, b.constant([0, 3, 1, 2])], [turned := b.tensor(shape)])
    if before:
        b.node("NEG", [x], [b.output(shape)])
    b.node("BATCH_MATMUL", [turned, turned], [x := b.tensor(shape)], "BatchMatMulOptions")
    for _ in range(after):
        b.node("ADD", [x, x], [x := b.tensor(shape)], "AddOptions")
    b.graph.outputs += (x,)
    return b.build()


@pytest.fixture
def stock_fault():
    model = transpose_into_matmul()
    calls = [litelower.random_inputs(model)]
    if relative_rms(run_litert(model, calls, "xnnpack"), run_litert(model, calls)) < 1e-3:
        pytest.skip("this LiteRT no longer has the fault")


def chain(type="float32", third=0.5, **quantization):
    """Five multiplications by a half; `third` is the factor of node 2."""
    b = litelower.Builder()
    x = b.input([1, 64], type, name="x", **quantization)
    for index, factor in enumerate([0.5, 0.5, third, 0.5, 0.5]):
        if quantization:
            constant = b.constant([round(factor * 100)], type, scale=0.01)
            quantization["scale"] /= 2
        else:
            constant = b.constant([factor])
        y = b.tensor([1, 64], type, name=f"layer{index}", **quantization)
        b.node("MUL", [x, constant], [x := y], "MulOptions")
    b.graph.outputs = (x,)
    return b.build()


@pytest.mark.parametrize(("before", "after", "nodes"), [(0, 0, (0, 1)), (5, 4, (5, 7))])
@pytest.mark.parametrize("pair", [None, ["litert", "litert-reference"], ["xnnpack", "litert"]])
def test_a_fault_that_needs_fusion_is_found_and_blamed(stock_fault, before, after, nodes, pair):
    result = litelower.compare(transpose_into_matmul(before, after), engines=pair)
    assert not result.agree
    place = result.divergence
    assert (place.node, place.op, place.nodes) == (nodes[-1], "BATCH_MATMUL", nodes)
    assert place.blamed == "litert"


def test_the_saved_subgraph_shows_the_fault(stock_fault, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.tflite").write_bytes(transpose_into_matmul(5, 4))
    result = command("compare", "model.tflite", "--save", "small.tflite")
    assert result.exit_code == 1
    assert "First to diverge: node 7 BATCH_MATMUL" in result.stdout
    assert "At fault: stock LiteRT with XNNPACK" in result.stdout
    calls = [[np.load("small.npz")["input0"]]]
    stock, exact = (run_litert("small.tflite", calls, path) for path in ("xnnpack", "reference"))
    assert relative_rms(stock, exact) > 0.1
    again = command("compare", "small.tflite", "--input", "small.npz", "--format", "json")
    assert json.loads(again.stdout)["divergence"]["nodes"] == [0, 1]
    assert command("compare", "model.tflite", "--save", "model.tflite").exit_code == 2


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param(
            name, marks={"litert-gpu": real_gpu.needs_gpu, "micro": needs_micro}.get(name, ())
        )
        for name in engines.engine_names()
        if name != "numpy"
    ],
)
def test_every_engine_agrees_on_a_sound_model(engine, monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", real_gpu.DRIVER)
    result = litelower.compare(digit_model(), engines=["numpy", engine])
    assert result.agree
    assert result.outputs[0].relative_rms < 1e-5


@pytest.mark.parametrize("settings", [{}, {"type": "int8", "scale": 0.1}])
def test_a_fault_of_our_own_is_blamed_on_us(monkeypatch, settings):
    from litelower_lowering.backends import numpy as backend

    make_kernel = backend.static_kernel

    def faulty(step, runtime):
        kernel = make_kernel(step, runtime)
        is_hit = step.label == "layer3"
        return (lambda *inputs: [kernel(*inputs)[0] // 2]) if is_hit else kernel

    monkeypatch.setattr(backend, "static_kernel", faulty)
    place = litelower.compare(chain(**settings), engines=["litert", "numpy"]).divergence
    assert (place.nodes, place.blamed) == ((3,), "numpy")


def test_a_fault_that_all_of_litert_shares_is_not_blamed_on_us():
    b = litelower.Builder()  # LiteRT's BATCH_MATMUL reads per-channel scales as a scale of 0
    weights = b.constant(100 * np.eye(4, dtype=np.int8), scale=[0.01, 0.02, 0.01, 0.02], axis=1)
    x, y = b.input([2, 4], "int16", scale=1e-4), b.output([2, 4], "int16", scale=2e-4)
    b.node("BATCH_MATMUL", [x, weights], [y], "BatchMatMulOptions")
    place = litelower.compare(b.build(), engines=["numpy", "litert"]).divergence
    assert (place.blamed, place.referee) == ("litert", "float arithmetic")


def test_an_engine_that_cannot_run_a_node_is_blamed():
    b = litelower.Builder()
    x, shape = b.tensor([1, 4]), [1, 1, 1, 1, 1, 1, 4]  # XNNPACK claims rank 7, and then fails
    b.node("TANH", [b.input([1, 4])], [x])
    b.node("RESHAPE", [x, b.constant(shape)], [x := b.tensor(shape)])
    dense = [x, b.constant(np.eye(4, dtype=np.float32)), None]
    b.node("FULLY_CONNECTED", dense, [b.output(shape)], "FullyConnectedOptions", keep_num_dims=True)
    result = litelower.compare(b.build())
    assert (result.divergence.nodes, result.divergence.blamed) == ((2,), "litert")
    assert result.notes[0].startswith("litert cannot run the model")


def test_quantizing_activations_on_the_fly_is_no_fault():
    b = litelower.Builder()
    x = b.tensor([1, 32])
    b.node("MUL", [b.input([1, 32]), b.constant([500.0] + [1.0] * 31)], [x], "MulOptions")
    weights = b.constant(100 * np.eye(32, dtype=np.int8)[1:], scale=0.01)  # blind to the outlier
    b.node("FULLY_CONNECTED", [x, weights, None], [b.output([1, 31])], "FullyConnectedOptions")
    result = litelower.compare(b.build(), engines=["litert", "litert-reference"])
    assert result.outputs[0].relative_rms > 0.5
    assert result.divergence is None
    assert not result.agree  # no node is at fault, but nothing excuses such outputs


def test_two_files():
    assert litelower.compare(chain(), chain()).agree
    result = litelower.compare(chain(), chain(third=0.6))
    assert (result.agree, result.divergence.node) == (False, 2)
    assert result.outputs[0].relative_rms == pytest.approx(1 / 6)


def test_a_float_model_against_its_quantized_twin():
    twin = chain("int8", scale=1 / 127)
    assert 0 < litelower.compare(chain(), twin, tolerance=0.02).outputs[0].relative_rms < 0.02
    assert not litelower.compare(chain(), twin, tolerance=1e-4).agree


def halver(kind):
    """Its quantized forms hold inputs from 0 to 0.1."""
    b, grid = litelower.Builder(), {"scale": 0.1 / 255, "zero_point": -128}
    x = b.input([1, 64], "int8", **grid) if kind == "int8" else b.input([1, 64])
    if kind == "wrapped":
        b.node("QUANTIZE", [x], [x := b.tensor([1, 64], "int8", **grid)])
    if kind != "float":
        b.node("DEQUANTIZE", [x], [x := b.tensor([1, 64])])
    b.node("MUL", [x, b.constant([0.5])], [b.output([1, 64])], "MulOptions")
    return b.build()


@pytest.mark.parametrize("kind", ["int8", "wrapped"])
def test_random_inputs_fit_both_models_in_either_order(kind, tmp_path):
    models = halver("float"), halver(kind)
    one, other = (litelower.compare(*each, tolerance=0.01) for each in (models, models[::-1]))
    assert (one.agree, other.agree, one.notes, other.notes) == (True, True, [], [])
    assert one.outputs[0].relative_rms == other.outputs[0].relative_rms > 0
    np.save(path := tmp_path / "x.npy", np.float32([[0.05, 0.5] * 32]))
    assert "clips 50.0% of the input" in litelower.compare(*models, files=[path]).notes[0]


def test_boxes_do_not_hide_scores_that_round_to_zero(tmp_path):
    for name in ("float", "int8"):
        b = litelower.Builder()
        b.node("MUL", [b.input([1, 64, 4]), b.constant([640.0])], [boxes := b.tensor([1, 64, 4])])
        b.node("LOGISTIC", [b.input([1, 64, 3])], [scores := b.tensor([1, 64, 3])])
        b.node(
            "CONCATENATION",
            [boxes, scores],
            [y := b.tensor([1, 64, 7])],
            "ConcatenationOptions",
            axis=2,
        )
        if name == "int8":
            b.node("QUANTIZE", [y], [y := b.tensor([1, 64, 7], "int8", scale=5.1)])
        b.graph.outputs = (y,)
        (tmp_path / f"{name}.tflite").write_bytes(b.build())
    done = command(
        "compare", tmp_path / "float.tflite", tmp_path / "int8.tflite", "--tolerance=0.1"
    )
    assert done.exit_code == 1
    assert "one number throughout in [:, :, 4:7]" in " ".join(done.stdout.split())


@pytest.mark.parametrize("type", ["int8", "uint8", "int16"])
def test_a_fault_of_litert_on_plain_integers_is_not_blamed_on_us(type):
    b = litelower.Builder()  # its MEAN reads a missing scale as 0
    x, y = b.input([1, 3, 4, 2, 2], type), b.output([1, 3, 1, 2, 2], type)
    b.node("MEAN", [x, b.constant([2])], [y], "ReducerOptions", keep_dims=True)
    place = litelower.compare(b.build()).divergence
    assert (place.blamed, place.referee) == ("litert", "float arithmetic")


@corpus.each_model(["coral_mobilenet_v1_025_128_uint8"])
def test_agreeing_only_node_by_node_is_explained(name):
    done = command("compare", corpus.path(name), "--between", "numpy,litert")
    said = " ".join(done.stdout.split())
    assert done.exit_code == 0
    assert "Measure its accuracy on the engine that you ship" in said
    assert "They agree node by node, but their outputs are" in said


@corpus.each_model(["support_ssd_mobilenet_v1_uint8_postprocess"])
def test_a_detector_is_judged_before_suppression(name):
    result = litelower.compare(corpus.path(name), engines=["litert-builtin", "litert"])
    assert (result.agree, result.by_node, len(result.outputs)) == (True, True, 4)
    assert result.notes[0].startswith("Before suppression")


@corpus.each_model(["microwakeword_vad_streaming_int8"])
def test_cuts_of_a_model_with_initialised_variables_run(name):
    graph = litelower.load(corpus.path(name), ["numpy"]).executor.plan.entries[0]
    cutter = Cutter(graph, [litelower.random_inputs(graph)], "litert-reference")
    cuts = [cutter.cut([step]) for step in cutter.steps if step.name == "READ_VARIABLE"]
    assert cuts
    for cut in cuts:
        theirs, ours = (engines.run_engine(e, cut.model, cut.calls) for e in engines.EXACT)
        np.testing.assert_array_equal(ours, theirs)


def test_a_back_end_instance_is_an_engine():
    class Mine(NumpyBackend):
        name = "mine"

    result = litelower.compare(chain(), engines=[Mine(), "litert"])
    assert (result.agree, result.engines, result.notes) == (True, ("mine", "litert"), [])
    assert litelower.regress(chain(), backends=[Mine()], samples=9).backends == ("mine",)


def test_flat_outputs_are_pointed_out():
    assert "proves little" in litelower.compare(chain(third=0.0)).notes[0]


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
def test_a_mask_is_no_difference_and_hides_none(hidden):
    b, mask = litelower.Builder(), np.float32([[0, 0, hidden, hidden]])
    b.node("ADD", [b.input([3, 4]), b.constant(mask)], [b.output([3, 4])], "AddOptions")
    inputs = litelower.random_inputs(b.build())
    (clamped,), ours = run_litert(b.build(), [inputs])[0], litelower.load(b.build())(*inputs)[0]
    assert np.isfinite(clamped).all()
    assert difference("scores", [clamped], [ours]).error == 0
    assert difference("scores", [clamped], [ours + np.float32(1)]).error > 0.1


def test_an_engine_that_does_not_round_its_activations_is_not_blamed(tmp_path):
    """`xnnpack` runs this layer in floats. The quiet part alone magnifies LiteRT's rounding."""
    b, rng = litelower.Builder(), np.random.default_rng(0)
    weights = b.constant(rng.integers(-127, 128, (1, 1, 3, 4)), "int8", scale=[0.01] * 4, axis=3)
    terms = [b.input([1, 1, 40, 1]), weights, b.constant(np.zeros(4, np.float32))]
    window = {"stride_h": 1, "stride_w": 1, "depth_multiplier": 4}
    b.node(
        "DEPTHWISE_CONV_2D",
        terms,
        [y := b.tensor([1, 1, 40, 4])],
        "DepthwiseConv2DOptions",
        **window,
    )
    b.node(
        "SLICE",
        [y, b.constant([0, 0, 20, 0]), b.constant([1, 1, 20, 4])],
        [b.output([1, 1, 20, 4])],
    )
    sound = rng.uniform(-1, 1, (1, 1, 40, 1)).astype(np.float32)
    sound[:, :, 20:] *= 0.005
    np.save(file := tmp_path / "sound.npy", sound)
    result = litelower.compare(b.build(), engines=("litert", "xnnpack"), files=[file])
    assert result.divergence is None
    assert result.agree and result.by_node


def test_nan_equals_only_nan():
    def gap(a, b):
        value = new_value((2,), "float32")
        return difference("x", [np.float32(a)], [np.float32(b)], value, value).relative_rms

    assert gap([np.nan, np.inf], [np.nan, np.inf]) == 0
    assert gap([np.nan, 1], [1, 1]) == gap([np.inf, 1], [-np.inf, 1]) == math.inf


@pytest.mark.parametrize("pair", [["numpy"], ["numpy", "numpy"], ["numpy", "gpu"]])
def test_engines_are_checked(pair):
    with pytest.raises(ValueError, match="engine"):
        litelower.compare(digit_model(), engines=pair)


def test_an_ill_formed_model_never_reaches_stock_litert():
    with pytest.raises(litelower.ModelError):
        litelower.compare(digit_model(broken=True), engines=["litert", "litert-builtin"])


@corpus.each_model(["coral_mobilenet_v1_025_128_uint8", "mlperf_kws_hybrid", "mlperf_vww_int8"])
def test_rounding_in_real_networks_is_no_fault(name):
    assert litelower.compare(corpus.path(name), engines=["numpy", "litert"]).agree

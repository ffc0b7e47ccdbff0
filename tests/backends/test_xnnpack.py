"""The xnnpack back end and the stock prediction, checked against the real XNNPACK."""

from itertools import permutations, product

import numpy as np
import pytest
from rich.console import Console

import litelower
from litelower.planning.plan import Plan
from litelower.render.stock import render_stock
from litelower.stock import predict_stock
from litelower_lowering.analysis.export import export_steps
from litelower_lowering.backends.xnnpack import XnnpackBackend
from litelower_lowering.runtime import Runtime
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from support import corpus, oracle, small_models
from support.generators import GENERATORS, cases
from support.small_models import noise
from support.true_plan import left_out, stock_plan


def nested_models(model):
    """The model that each xnnpack partition becomes. It has no leftovers in it."""
    plan = Plan(read_model(model), ["xnnpack", "numpy"], has_own_host=False)
    stages = (stage for planned in plan.graphs.values() for stage in planned.stages)
    return [
        stage.engine.compile(stage.partition, Runtime()).content
        for stage in stages
        if stage.engine.name == "xnnpack"
    ]


def assert_predicts_stock(content):
    prediction = predict_stock(content, try_convert=False)
    try:
        plans = stock_plan(content)
    except (RuntimeError, ValueError) as error:
        assert prediction.warnings or "XNNPack" not in str(error)
        return
    assert [(f.subgraph, f.node) for f in prediction.left_out] == [
        (subgraph, node) for subgraph in sorted(plans) for node in left_out(plans[subgraph])
    ]
    assert prediction.partitions == sum(bool(name) for plan in plans.values() for name, _ in plan)


@pytest.mark.parametrize("op", sorted(XnnpackBackend.operators() & GENERATORS.keys()))
def test_xnnpack_agrees_on_generated_nodes(op):
    taken = 0
    for case in (case for seed in range(24) for case in cases(op, seed)):
        assert_predicts_stock(case.model)
        for content in nested_models(case.model):
            assert not left_out(stock_plan(content)[0])
            taken += 1
    assert taken


@corpus.each_model(corpus.names())
def test_xnnpack_agrees_on_real_models(name):
    assert_predicts_stock(corpus.path(name).read_bytes())
    for content in nested_models(corpus.path(name)):
        assert not left_out(stock_plan(content)[0])


@corpus.needs_corpus
def test_xnnpack_takes_nine_tenths_of_the_suites():
    reports = (
        litelower.inspect(corpus.path(n), ["xnnpack"]) for n in corpus.names("quantized", "float")
    )
    nodes = [node for report in reports for node in report.nodes if node.status != "folded"]
    assert np.mean([node.backend == "xnnpack" for node in nodes]) >= 0.9


@corpus.needs_corpus
@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("mediapipe_face_detection_back_f16", "DEQUANTIZE"),
        ("mediapipe_hand_landmark_sparse_f32", "DENSIFY"),
    ],
)
def test_compressed_weights_reach_xnnpack_compressed(name, op):
    (content,) = nested_models(corpus.path(name))
    assert op in {node.op for node in read_model(content).subgraphs[0].nodes}
    assert len(content) < 1.1 * corpus.path(name).stat().st_size


@pytest.mark.parametrize("turned", ["left", "right", "both", "right, and an output"])
def test_every_transpose_into_a_product_is_right(turned):
    shape, x = [3, 3, 3], noise(3, 3, 3)
    for order, adj_x, adj_y in product(permutations(range(3)), (False, True), (False, True)):
        b = litelower.Builder()
        plain, moved = b.input(shape), (b.output if "output" in turned else b.tensor)(shape)
        b.node("TRANSPOSE", [plain, b.constant(order)], [moved])
        operands = {"left": [moved, plain], "both": [moved, moved]}.get(turned, [plain, moved])
        b.node(
            "BATCH_MATMUL",
            operands,
            [b.output(shape)],
            "BatchMatMulOptions",
            adj_x=adj_x,
            adj_y=adj_y,
        )
        actual, expected = (
            litelower.load(b.build(), ["xnnpack"])(x),
            oracle.run_litert(b.build(), [[x]])[0],
        )
        oracle.assert_matches(np.array(actual), np.array(expected))


@pytest.mark.parametrize(
    ("op", "neutral"), [("ADD", 0.0), ("SUB", 0.0), ("MUL", 1.0), ("DIV", 1.0)]
)
def test_a_neutral_constant_still_adds_its_axes(op, neutral):
    b, x = litelower.Builder(), noise(2, 2)
    raised = b.tensor([1, 2, 2])
    b.node(op, [b.input([2, 2]), b.constant([[[neutral]]])], [raised])
    b.node("SUM", [raised, b.constant([1])], [b.output([1, 2])], "ReducerOptions")
    assert predict_stock(b.build(), try_convert=False).warnings
    (content,) = nested_models(b.build())
    oracle.assert_matches(oracle.run_litert(content, [[x]], "xnnpack")[0][0], x.sum(0)[None])


def large_requantization():
    b = litelower.Builder()
    x, weights = b.input([1, 2], "int8", scale=1), b.constant([[1, -1]], "int8", scale=1)
    y = b.output([1, 1], "int8", scale=1 / 512)
    b.node("FULLY_CONNECTED", [x, weights, None], [y], "FullyConnectedOptions")
    return b.build(), np.array([[3, 2]], np.int8)


def rank_seven():
    b, ones = litelower.Builder(), [1] * 6
    inputs = [b.input([*ones, 2]), b.constant([[1.0, 2.0]]), None]
    b.node(
        "FULLY_CONNECTED",
        inputs,
        [b.output([*ones, 1])],
        "FullyConnectedOptions",
        keep_num_dims=True,
    )
    return b.build(), noise(*ones, 2)


@pytest.mark.parametrize("make", [large_requantization, rank_seven])
def test_what_stock_xnnpack_fails_on_runs_and_is_warned_of(make):
    model, x = make()
    with pytest.raises(RuntimeError):
        oracle.interpreter(model, "xnnpack")
    assert [finding.node for finding in predict_stock(model, try_convert=False).warnings] == [0]
    oracle.assert_matches(
        litelower.load(model, ["xnnpack"])(x)[0], oracle.run_litert(model, [[x]])[0][0]
    )


def test_the_prediction_tells_what_convert_cures():
    b = litelower.Builder()
    negated, squeezed, flat = b.tensor([1, 4]), b.tensor([4], name="[red]squeezed"), b.tensor([4])
    b.node("NEG", [b.input([1, 4])], [negated])
    b.node("SQUEEZE", [negated], [squeezed], "SqueezeOptions")
    b.node("ABS", [squeezed], [flat])
    b.node("CUMSUM", [flat, b.constant(0)], [b.output([4])], "CumsumOptions")
    report = predict_stock(b.build())
    assert [(f.node, f.convert_cures) for f in report.left_out] == [(1, True), (3, False)]
    assert (report.partitions, report.converted_partitions) == (2, 1)
    console = Console(width=120, record=True, quiet=False)
    with console.capture() as captured:
        console.print(render_stock(report))
    assert "takes 2 of 4 nodes, in 2 partitions" in captured.get()
    assert "XNNPACK has no SQUEEZE" in captured.get()


def test_exported_steps_are_static_and_canonical():
    b = litelower.Builder()
    target, shaped = b.constant([-1, 2], "int64"), b.tensor([-1, 2])
    b.node("RESHAPE", [b.input([-1, 4]), target], [shaped], "ReshapeOptions", new_shape=[7] * 9)
    b.node("NEG", [shaped], [b.output([-1, 2])])
    steps = Plan(read_model(b.build()), ["numpy"], {0: {2: (3, 4)}}).entries[0].steps
    results = oracle.run_litert(write_model(export_steps(steps)), [[noise(3, 4)]])
    oracle.assert_matches(results[0][0], -noise(6, 2))


def test_the_transposed_product_is_warned_of():
    (warning,) = predict_stock(small_models.transpose_into_product(), try_convert=False).warnings
    assert (warning.node, warning.op) == (1, "BATCH_MATMUL")


def test_a_float16_dense_layer_with_int8_weights_is_taken():
    b = litelower.Builder()
    weights = b.constant(np.ones((4, 8), np.int8), scale=0.1)
    inputs = [b.input([2, 8], "float16"), weights, None]
    b.node("FULLY_CONNECTED", inputs, [b.output([2, 4], "float16")], "FullyConnectedOptions")
    assert not left_out(stock_plan(b.build())[0])
    assert not predict_stock(b.build(), try_convert=False).left_out


def test_a_float_lstm_without_an_activation_is_warned_of():
    models = (read_model(c.model) for c in cases("UNIDIRECTIONAL_SEQUENCE_LSTM", 0))
    model = next(
        m for m in models if m.subgraphs[0].tensors[m.subgraphs[0].inputs[0]].type == "float32"
    )
    assert not predict_stock(model, try_convert=False).warnings
    model.subgraphs[0].nodes[0].options.fields["fused_activation_function"] = 0
    (warning,) = predict_stock(model, try_convert=False).warnings
    assert "activation NONE" in warning.reason

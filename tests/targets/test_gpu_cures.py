"""`convert --target gpu`: equal outputs on LiteRT's kernels, and a better plan on the real GPU."""

from dataclasses import replace

import numpy as np
import pytest

import litelower
from litelower import Builder
from litelower.stock import predict_stock
from litelower_lowering.litert.gpu import run_on_gpu
from litelower_lowering.rewrite import rewrite_model
from litelower_lowering.rewrite.gpu.moves import FORMS
from litelower_lowering.targets.gpu import operators
from litelower_models.diagnostics import ModelError
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from support import cli, corpus, oracle, real_gpu
from support.generators import GENERATORS, Sketch, cases
from support.generators.layout import Typed
from support.real_gpu import needs_gpu

# Those that share a form with others, or whose generated nodes the GPU takes as they are.
ALIKE = {*operators.UNARY[1:], *operators.RELUS[1:], *operators.BINARY} - {"ADD_N", "MUL", "SUB"}
ALIKE |= {"DEPTHWISE_CONV_2D", "HARD_SWISH", "REDUCE_PROD"}
ROUNDED_OTHERWISE = {"SOFTMAX", "LOG_SOFTMAX", "FULLY_CONNECTED", "BATCH_MATMUL", "SUM", "MEAN"}


@pytest.fixture
def g():
    return Sketch(np.random.default_rng(0))


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", real_gpu.DRIVER)


def ops(content):
    return [node.op for node in read_model(content).subgraphs[0].nodes]


def cured(g, target="gpu"):
    """The converted model, which LiteRT's own kernels run to the very same outputs."""
    content = litelower.convert(g.build(), target=target).content
    before, after = (oracle.run_litert(each, [g.arrays])[0] for each in (g.build(), content))
    for pair in zip(before, after, strict=True):
        np.testing.assert_array_equal(*pair, strict=True)
    return content


def with_flat_ends(case, shapes):
    """The case inside RESHAPE nodes, so that no input or output is of too high a rank."""
    b = Builder()
    b.model = read_model(case.model)
    b.graph, b.model.signatures = b.model.subgraphs[0], []
    inputs, outputs, nodes = b.graph.inputs, b.graph.outputs, b.graph.nodes
    b.graph.inputs, b.graph.outputs, b.graph.nodes = (), (), []

    def flat(index, size):
        b.graph.tensors.append(replace(b.graph.tensors[index], shape=(size,), shape_signature=None))
        return len(b.graph.tensors) - 1

    for index, array in zip(inputs, case.inputs, strict=True):
        b.graph.inputs += (index if array.ndim < 5 else flat(index, array.size),)
        if array.ndim > 4:
            b.node("RESHAPE", [b.graph.inputs[-1], b.constant(array.shape)], [index])
    b.graph.nodes += nodes
    for index, shape in zip(outputs, shapes, strict=True):
        b.graph.outputs += (index if len(shape) < 5 else flat(index, int(np.prod(shape))),)
        if len(shape) > 4:
            b.node("RESHAPE", [index, b.constant([np.prod(shape)], "int32")], b.graph.outputs[-1:])
    return b.build(), [array if array.ndim < 5 else array.ravel() for array in case.inputs]


@needs_gpu
@pytest.mark.parametrize("op", sorted(FORMS.keys() & GENERATORS.keys() - ALIKE))
def test_generated_nodes_keep_their_outputs(op):
    restated = 0
    for case in (case for seed in range(40) for case in cases(op, seed)):
        report = litelower.inspect(case.model, ["numpy"])
        tensors = read_model(case.model).subgraphs[0].tensors
        has_channels = any(
            t.quantization and t.quantization.scales.size > 1 and t.data is None for t in tensors
        )
        if case.expected or has_channels or any(each.shape is None for each in report.outputs):
            continue  # with no oracle, or not to be reshaped
        if not all(array.size for array in case.inputs):
            continue
        source, inputs = with_flat_ends(case, [each.shape for each in report.outputs])
        result = rewrite_model(read_model(source), target="gpu")
        if not any(c.kind == "rewrite" and c.op == op for c in result.changes):
            continue
        content = write_model(result.model)
        after = oracle.run_litert(content, [inputs], case.oracle)[0]
        for actual, wanted in zip(after, case.results()[0], strict=True):
            if op in ROUNDED_OTHERWISE and wanted.dtype.kind == "f":
                oracle.assert_matches(actual.reshape(wanted.shape), wanted)
            else:
                np.testing.assert_array_equal(actual.reshape(wanted.shape), wanted, strict=True)
        if not restated:
            assert real_gpu.ask(content).on_cpu == len(result.prediction.left_out)
        if (restated := restated + 1) == 6:
            break
    assert restated


def token_positions(g, length, type):
    """As RoBERTa numbers them: a running count of the tokens that are not padding."""
    shape = [1, length]
    tokens = g.feed(shape, "int32", values=g.rng.integers(0, 4, shape))
    is_token, ones, counts = g.tensor(shape, "bool"), g.tensor(shape, type), g.tensor(shape, type)
    g.node("NOT_EQUAL", [tokens, g.constant(1, "int32")], [is_token])
    g.node("CAST", [is_token], [ones])
    g.node("CUMSUM", [ones, g.constant(1, "int32")], [counts], "CumsumOptions")
    g.node("CAST", [counts], [g.output(shape, "float32")])


@needs_gpu
@pytest.mark.parametrize("type", ["int32", "int64"])
def test_a_running_count_goes_to_the_gpu(g, driver, type):
    token_positions(g, 48, type)
    assert real_gpu.ask(g.build()).on_cpu
    content = cured(g)
    assert real_gpu.ask(content).on_cpu == 0
    (counts,) = run_on_gpu(content, [g.arrays])[0]
    np.testing.assert_array_equal(counts, np.cumsum(g.arrays[0] != 1, 1))


def test_a_running_count_that_float16_cannot_hold_stays_on_the_cpu(g):
    token_positions(g, 2049, "int32")
    assert ops(cured(g)) == ops(g.build())


def test_a_chain_of_high_rank_tensors_goes_whole(g):
    split, moved, picked = (
        g.tensor([2, 3, 4, 5, 6]),
        g.tensor([4, 2, 6, 5, 3]),
        g.tensor([4, 1, 6, 5, 3]),
    )
    g.node("RESHAPE", [g.feed([720]), g.constant([2, 3, 4, 5, 6])], [split])
    g.node("TRANSPOSE", [split, g.constant([2, 0, 4, 3, 1])], [moved])
    g.node("SLICE", [moved, g.constant([0, 1, 0, 0, 0]), g.constant([4, 1, 6, 5, 3])], [picked])
    g.node("RESHAPE", [picked, g.constant([24, 15])], [g.output([24, 15])])
    assert predict_stock(cured(g), target="gpu").is_whole


@pytest.mark.parametrize(("factor", "fits"), [(1000, True), (2**30, False)])
def test_int64_narrows_only_where_its_values_fit(g, factor, fits):
    best, scaled = g.tensor([3], "int64"), g.tensor([3], "int64")
    g.node(
        "ARG_MAX", [g.feed([3, 9]), g.constant([1])], [best], "ArgMaxOptions", output_type="INT64"
    )
    g.node("MUL", [best, g.constant(factor, "int64")], [scaled], "MulOptions")
    g.node("CAST", [scaled], [g.output([3])])
    assert predict_stock(cured(g), target="gpu").is_whole == fits


def test_sparse_weights_are_stored_dense():
    case = next(cases("DENSIFY", 0))
    b = Builder()
    b.model = read_model(case.model)
    b.graph = b.model.subgraphs[0]
    b.graph.nodes, b.model.signatures = [n for n in b.graph.nodes if n.op == "DENSIFY"], []
    dense = b.graph.tensors[index := b.graph.nodes[0].outputs[0]]
    b.graph.inputs = b.graph.outputs = ()
    shape = b.graph.tensors[b.graph.nodes[0].inputs[0]].shape
    joined = b.output((2 * shape[0], *shape[1:]), dense.type)
    b.node("CONCATENATION", [b.input(shape, dense.type), index], [joined], "ConcatenationOptions")
    b.arrays = [np.ones(shape, dense.type)]
    assert ops(cured(b)) == ["CONCATENATION"]


def test_a_rewrite_that_gains_nothing_is_not_made(g):
    """The padding would take three nodes, and stay behind the norm all the same."""
    padded, data = g.tensor([2, 8]), g.tensor([2, 8])
    g.node("PAD", [g.feed([2, 6]), g.constant([[0, 0], [1, 1]])], [padded])
    g.node("L2_NORMALIZATION", [padded], [data], "L2NormOptions")
    for _ in range(4):
        g.node("TANH", [data], [data := g.tensor([2, 8])])
    g.graph.outputs = (data,)
    assert ops(cured(g)) == ops(g.build())
    assert not any(f.convert_cures for f in predict_stock(g.build(), target="gpu").left_out)


@pytest.mark.parametrize("target", ["xnnpack", "gpu"])
def test_an_in_order_gather_and_a_needless_broadcast_go(g, target):
    picked, spread = g.tensor([1, 16]), g.tensor([8, 16])
    g.node(
        "GATHER_ND", [g.feed([16]), g.constant(np.arange(16).reshape(1, 16, 1), "int32")], [picked]
    )
    g.node("BROADCAST_TO", [picked, g.constant([8, 16])], [spread])
    g.node("ADD", [spread, g.feed([8, 16])], [g.output([8, 16])], "AddOptions")
    assert ops(cured(g, target)) == ["RESHAPE", "ADD"]
    assert all(f.convert_cures for f in predict_stock(g.build(), target=target).left_out)


@pytest.mark.parametrize("kind", ["int32", "int64"])
def test_constant_negative_indices_are_wrapped(g, kind):
    data, shared = g.feed([5, 3]), g.constant([[1, -1], [-3, 0]], kind)
    g.node("GATHER", [data, shared], [g.output([2, 2, 3])], "GatherOptions")
    g.node("GATHER_ND", [data, shared], [g.output([2])])
    rows, elements = oracle.run_litert(litelower.convert(g.build()).content, [g.arrays])[0]
    np.testing.assert_array_equal(rows, g.arrays[0][[[1, -1], [-3, 0]]])
    np.testing.assert_array_equal(elements, g.arrays[0][[1, -3], [-1, 0]])


@pytest.mark.parametrize(("rows", "index"), [(5, -6), (5, 5), (-1, -1)])
def test_an_index_with_no_single_meaning_stays_an_error(rows, index):
    b = Builder()
    b.node("GATHER", [b.input([rows, 3]), b.constant([index])], [b.output([1, 3])], "GatherOptions")
    with pytest.raises(ModelError, match="index-range"):
        litelower.convert(b.build())


def traps(g):
    """Nodes that the GPU takes and gets wrong, each with an output of its own."""
    scale, dense = {"scale": 0.05, "zero_point": 3}, "FullyConnectedOptions"
    g.node(
        "FULLY_CONNECTED",
        [g.feed([1, 2, 2, 2]), g.weights([5, 8]), None],
        [g.output([1, 5])],
        dense,
    )
    g.node(
        "FULLY_CONNECTED",
        [g.feed([4, 8]), g.feed([5, 8]), g.weights([5])],
        [g.output([4, 5])],
        dense,
    )
    g.node("CUMSUM", [g.feed([6, 7]), g.constant(0)], [g.output([6, 7])], "CumsumOptions")
    g.node("REVERSE_V2", [g.feed([3, 7]), g.constant([1])], [g.output([3, 7])])
    g.node("SOFTMAX", [g.feed([9])], [g.output([9])], "SoftmaxOptions", beta=1.0)
    picks = g.feed([3], "int32", values=[1, 3, 0])
    g.node(
        "GATHER", [g.feed([3, 4]), picks], [g.output([3])], "GatherOptions", axis=1, batch_dims=1
    )
    terms = [g.feed([5, 3], "int32"), g.weights([3], "int32")]
    g.node("ADD", terms, [g.output([5, 3], "int32")], "AddOptions")
    terms = [g.feed([3, 5], "int8", **scale), g.feed([5], "int8", **scale)]
    g.node("SUB", terms, [g.output([3, 5], "int8", **scale)], "SubOptions")


def upsampling_traps(g):
    for size, activation, scale in ((3, "NONE", {}), (2, "RELU6", {}), (3, "RELU", {"scale": 0.3})):
        kind, shape = "int8" if scale else "float32", [1, 2 * size, 2 * size, 4]
        weights = g.weights([4, 3, 3, 2], kind, **{"scale": 0.004} if scale else {})
        g.node(
            "TRANSPOSE_CONV",
            [g.constant(shape), weights, g.feed([1, size, size, 2], kind, **scale)],
            [g.output(shape, kind, **scale)],
            "TransposeConvOptions",
            stride_w=2,
            stride_h=2,
            fused_activation_function=activation,
        )


def other_traps(g):
    terms = [g.feed([2, 8], "int32"), g.feed([2, 8], "int32")]
    g.node("SUB", terms, [g.output([2, 8], "int32")], "SubOptions", fused_activation_function=3)
    g.node("LEAKY_RELU", [g.feed([2, 7])], [g.output([2, 7])], "LeakyReluOptions", alpha=1.5)
    terms = [g.feed([8]), g.weights([4, 8]), None]
    g.node("FULLY_CONNECTED", terms, [g.output([1, 4])], "FullyConnectedOptions")
    terms = [g.feed([3], "int32", values=[3, 0, 8]), g.weights([9, 6], "int8", scale=0.1)]
    g.node("EMBEDDING_LOOKUP", terms, [g.output([3, 6])])
    g.node("SELECT_V2", [g.feed([8], "bool"), g.feed([8, 8]), g.feed([8, 8])], [g.output([8, 8])])
    g.node("PAD", [g.feed([2, 3, 4]), g.constant([[1, 0], [0, 0], [0, 0]])], [g.output([3, 3, 4])])
    results = [g.tensor([4, 5]), g.output([4, 5], "int32")]
    g.node("TOPK_V2", [g.feed([4, 9]), g.constant(5)], results)


def shortcut(g):
    weights = g.weights([4, 1, 1, 8], "int8", scale=0.002)
    bias = g.constant([0] * 4, "int32", scale=0.05 * 0.002)
    g.node(
        "CONV_2D",
        [g.feed([1, 7, 7, 8], "int8", scale=0.05), weights, bias],
        [g.output([1, 4, 4, 4], "int8", scale=0.05)],
        "Conv2DOptions",
        stride_w=2,
        stride_h=2,
    )


def padded_pool(g):
    widths = g.constant([[0, 0], [1, 1], [1, 0], [0, 0]])
    terms = [g.feed([1, 4, 4, 3]), widths, g.constant(-np.inf, "float32")]
    g.node("PADV2", terms, [g.output([1, 6, 5, 3])])


def wide_vocabulary(g):
    terms = [g.feed([1, 9, 8]), g.weights([33000, 8]), g.weights([33000])]
    logits = g.output([1, 9, 33000])
    g.node("FULLY_CONNECTED", terms, [logits], "FullyConnectedOptions", keep_num_dims=True)


def agreement_on_gpu(g, content):
    expected = oracle.run_litert(g.build(), [g.arrays])[0]
    return [
        np.allclose(actual.astype(float), wanted, atol=1 if wanted.dtype == "int8" else 1e-4)
        for actual, wanted in zip(run_on_gpu(content, [g.arrays])[0], expected, strict=True)
    ]


@needs_gpu
@pytest.mark.parametrize(
    "add", [traps, upsampling_traps, other_traps, shortcut, padded_pool, wide_vocabulary]
)
def test_what_the_gpu_gets_wrong_is_warned_of_and_cured(g, driver, add):
    add(g)
    report = predict_stock(g.build(), target="gpu")
    verdicts = [(f.effect, f.convert_cures) for f in report.warnings]
    assert verdicts == [("wrong", True)] * len(g.graph.nodes)
    assert not any(agreement_on_gpu(g, g.build()))
    assert all(agreement_on_gpu(g, litelower.convert(g.build(), target="gpu").content))


@needs_gpu
@pytest.mark.parametrize("type", ["float32", "int8"])
def test_a_lookup_at_constant_indices_is_stored_before_it_can_crash_the_gpu(g, driver, type):
    """As BERT's embedding of token types is exported."""
    scales = {"scale": [0.5, 0.25], "zero_point": [0, 0], "axis": 0} if type == "int8" else {}
    table, rows = g.constant(g.rng.integers(-9, 9, (2, 8)), type, **scales), g.tensor([3, 8])
    g.node("EMBEDDING_LOOKUP", [g.constant([0, 1, 0]), table], [rows])
    g.node("ADD", [g.feed([3, 8]), rows], [g.output([3, 8])], "AddOptions")
    assert not predict_stock(g.build(), target="gpu").loads
    with pytest.raises(RuntimeError):
        run_on_gpu(g.build(), [g.arrays])
    content = cured(g)
    assert ops(content) == ["ADD"]
    assert all(agreement_on_gpu(g, content))


@needs_gpu
@pytest.mark.parametrize(("units", "block_shape"), [(33000, None), (64, (1, 32))])
def test_weights_in_blocks_are_written_as_the_gpu_reads_them(driver, units, block_shape):
    g = Typed(np.random.default_rng(0))
    weights, result = g.weights([units, 64], "int4"), g.output([9, units])
    g.quantize_in_blocks(weights, g.rng.uniform(0.01, 1, (units, 2)))
    g.graph.tensors[weights].quantization.details.fields["block_shape"] = block_shape
    g.node("FULLY_CONNECTED", [g.feed([9, 64]), weights, None], [result], "FullyConnectedOptions")
    (warning,) = predict_stock(g.build(), target="gpu").warnings
    assert (warning.effect, warning.convert_cures) == ("fails" if block_shape else "wrong", True)
    [[expected]] = oracle.run_litert(g.build(), [g.arrays], "xnnpack")
    [[actual]] = run_on_gpu(litelower.convert(g.build(), target="gpu").content, [g.arrays])
    assert oracle.relative_rms(actual, expected) < 0.01  # the GPU does not round activations
    if block_shape:
        with pytest.raises(RuntimeError, match="crashed"):
            run_on_gpu(g.build(), [g.arrays])


@needs_gpu
@pytest.mark.parametrize(("size", "strides"), [(14, (2, 2)), (9, (2, 2)), (7, (3, 1)), (8, (1, 3))])
def test_a_dynamic_range_shortcut_keeps_its_one_range(g, driver, size, strides):
    scales = {"scale": g.rng.uniform(0.01, 0.1, 8), "zero_point": [0] * 8, "axis": 0}
    weights = g.constant(g.rng.integers(-127, 128, (8, 1, 1, 16)), "int8", **scales)
    terms = [g.feed([1, size, size, 16]), weights, g.weights([8])]
    result = g.output([1, *(-(-size // stride) for stride in strides), 8])
    window = {"stride_h": strides[0], "stride_w": strides[1], "padding": "VALID"}
    g.node("CONV_2D", terms, [result], "Conv2DOptions", **window)
    content = litelower.convert(g.build(), target="gpu").content
    before, after = (
        oracle.run_litert(m, [g.arrays], "xnnpack")[0][0] for m in (g.build(), content)
    )
    oracle.assert_matches(after, before)
    wrong, right = (run_on_gpu(each, [g.arrays])[0][0] for each in (g.build(), content))
    assert oracle.relative_rms(right, before) < 0.02 < oracle.relative_rms(wrong, before)


@needs_gpu
@pytest.mark.parametrize("shape", [[5, 96], [5, 3, 4]], ids=["blocks", "rank 3"])
def test_tables_that_crash_the_gpu_are_cured(driver, shape):
    g = Typed(np.random.default_rng(0))
    table = g.weights(shape, "int4" if len(shape) == 2 else "float32")
    if len(shape) == 2:
        g.quantize_in_blocks(table, g.rng.uniform(0.01, 1, (5, 3)).astype(np.float16))
    picks = g.feed([3], "int32", values=[4, 0, 2])
    g.node("EMBEDDING_LOOKUP", [picks, table], [g.output([3, *shape[1:]])])
    assert not predict_stock(g.build(), target="gpu").loads
    with pytest.raises(RuntimeError):
        run_on_gpu(g.build(), [g.arrays])
    content = cured(g)
    assert real_gpu.ask(content).on_cpu == 0
    assert all(agreement_on_gpu(g, content))


@needs_gpu
@pytest.mark.parametrize(("scale", "is_right"), [(0.5, True), (0.25, False)])
def test_the_gpu_ignores_the_scales_of_int16(g, driver, scale, is_right):
    terms = [g.feed([1, 4], "int16", values=[2, 40, 600, 8], scale=each) for each in (0.5, scale)]
    g.node("ADD", terms, [g.output([1, 4], "int16", scale=0.5)], "AddOptions")
    g.graph.outputs += (terms[0],)
    assert agreement_on_gpu(g, g.build()) == [is_right, True]
    assert predict_stock(g.build(), target="gpu").is_whole == is_right


@needs_gpu
def test_a_shortcut_is_cured_under_an_open_batch(g, driver):
    shortcut(g)
    for tensor in (g.graph.tensors[i] for i in (*g.graph.inputs, *g.graph.outputs)):
        tensor.shape_signature = (-1, *tensor.shape[1:])
    content = cured(g)
    assert ops(content) == ["STRIDED_SLICE", "CONV_2D"]
    assert all(agreement_on_gpu(g, content))
    batch = [g.rng.integers(-128, 128, (3, 7, 7, 8), np.int8)]
    (before,), (after,) = (
        litelower.load(each, ["numpy"], input_shapes=[batch[0].shape])(*batch)
        for each in (g.build(), content)
    )
    np.testing.assert_array_equal(before, after, strict=True)


@needs_gpu
@pytest.mark.parametrize("gate", [0, 1])
def test_a_gate_between_the_parts_of_a_split(g, driver, gate):
    parts, opened = [g.tensor([1, 8]), g.tensor([1, 8])], g.tensor([1, 8])
    g.node("SPLIT", [g.constant(1), g.feed([1, 16])], parts, "SplitOptions", num_splits=2)
    g.node("LOGISTIC", [parts[gate]], [opened])
    g.node("MUL", [opened, parts[1 - gate]], [g.output([1, 8])], "MulOptions")
    is_whole = predict_stock(g.build(), target="gpu").is_whole
    assert is_whole == all(agreement_on_gpu(g, g.build())) == bool(gate)
    assert all(agreement_on_gpu(g, cured(g)))


@needs_gpu
def test_restated_nodes_are_right_on_the_gpu(g, driver):
    places = g.feed([4, 2], "int32", values=[[0, 1], [4, 5], [2, 0], [3, 3]])
    g.node("GATHER_ND", [g.feed([5, 6, 3]), places], [g.output([4, 3])])
    g.node(
        "GATHER",
        [g.feed([7, 3]), g.constant([[6, 0], [2, 2]])],
        [g.output([2, 2, 3])],
        "GatherOptions",
    )
    g.node("BROADCAST_TO", [g.feed([3, 1]), g.constant([2, 3, 5])], [g.output([2, 3, 5])])
    ranges = [g.constant(each) for each in ([1, 5], [2, 0], [1, -2])]
    g.node(
        "STRIDED_SLICE",
        [g.feed([3, 7]), *ranges],
        [g.output([3])],
        "StridedSliceOptions",
        shrink_axis_mask=1,
    )
    g.node("PAD", [g.feed([2, 3]), g.constant([[1, 0], [2, 1]])], [g.output([3, 6])])
    g.node(
        "BATCH_MATMUL",
        [g.weights([4, 5]), g.feed([2, 5, 3])],
        [g.output([2, 4, 3])],
        "BatchMatMulOptions",
    )
    g.node("LOG_SOFTMAX", [g.feed([2, 9])], [g.output([2, 9])])
    blocks = [g.constant([2, 2]), g.constant([[1, 0], [0, 0]])]
    g.node("SPACE_TO_BATCH_ND", [g.feed([1, 3, 4, 3]), *blocks], [g.output([4, 2, 2, 3])])
    assert len(predict_stock(g.build(), target="gpu").blockers) == 8
    content = litelower.convert(g.build(), target="gpu").content
    assert real_gpu.ask(content).on_cpu == 0
    assert all(agreement_on_gpu(g, content))


@needs_gpu
def test_compare_finds_the_node_that_the_gpu_gets_wrong(g, driver, tmp_path):
    g.node("REVERSE_V2", [g.feed([3, 7]), g.constant([1])], [g.output([3, 7])])
    (path := tmp_path / "model.tflite").write_bytes(g.build())
    result = cli.litelower("compare", path, "--between", "litert-gpu,numpy")
    assert result.exit_code == 1
    assert "At fault: LiteRT's GPU accelerator" in result.stdout


def test_compare_runs_micro(g):
    pytest.importorskip("tflite_micro")
    g.node("TANH", [g.feed([3, 7])], [g.output([3, 7])])
    assert litelower.compare(g.build(), engines=["micro", "numpy"]).agree


@needs_gpu
@corpus.needs_corpus
def test_three_quarters_of_the_nodes_leave_the_cpu():
    before = after = 0
    for path in map(corpus.path, [*corpus.names(), *corpus.names_beside("wild")]):
        report = predict_stock(path, target="gpu", try_convert=False)
        if report.loads and report.left_out:
            was = real_gpu.ask_of_all_subgraphs(path).on_cpu
            content = write_model(rewrite_model(read_model(path), target="gpu").model)
            answer = real_gpu.ask_of_all_subgraphs(content)
            assert answer.was_asked and answer.on_cpu <= was, path.name
            before, after = before + was, after + answer.on_cpu
    assert after <= before / 4

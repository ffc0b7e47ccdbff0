"""Graphs that other runtimes get wrong: each has its verdict, and the right values if it runs."""

import math

import numpy as np
import pytest

import litelower
from support import oracle
from support.generators import Sketch

ON_EACH_PLAN = pytest.mark.parametrize(
    "backends", [["xnnpack", "numpy"], ["numpy"], None], ids=["xnnpack", "numpy", "default"]
)
GRAPHS = {}


def graph(verdict, node=0):
    """Register a function that fills in a Sketch and returns the right output, if there is one."""

    def register(make, name=None):
        GRAPHS[name or make.__name__] = (verdict, node, make)
        return make

    return register


def variants(make, **rows):
    for name, (verdict, *settings) in rows.items():
        graph(verdict)(lambda g, settings=settings: make(g, *settings), f"{make.__name__}_{name}")


def from_litert(g):
    return oracle.run_litert(g.build(), [g.arrays])[0][0]


def reshape(g, tensor, options, shape=(4, 6), given=(2, 3, 4), fed_as=None):
    inputs = [g.feed(given)]
    if fed_as:
        inputs.append(g.feed([len(tensor)], fed_as, values=tensor))
    elif tensor is not None:
        inputs.append(g.constant(tensor, "int32"))
    table = ("ReshapeOptions",) * (options is not None)
    g.node("RESHAPE", inputs, [g.output(shape)], *table, **{"new_shape": options} if table else {})
    return g.arrays[0].reshape(shape)


variants(
    reshape,
    options_disagree=("valid", [4, 6], [6, 4]),
    options_too_few=("valid", [4, 6], [2, 2]),
    options_garbage=("valid", [4, 6], [-7, 2**31 - 1, 0]),
    options_nine_dims_with_tensor=("valid", [4, 6], [1] * 9),
    options_only=("valid", None, [4, -1]),
    to_scalar=("valid", [], None, (), (1, 1)),
    to_scalar_by_options=("valid", None, [0], (), (1,)),
    empty_input=("valid", [0, -1], None, (0, 6), (2, 0, 3)),
    runtime_target=("dynamic", [4, 6], [6, 4], (4, 6), (24,), "int32"),
    runtime_target_int64=("dynamic", [4, 6], [6, 4], (4, 6), (24,), "int64"),
    tensor_wrong_count=("invalid", [5, 5], [4, 6]),
    target_not_1d=("invalid", [[2, 2], [2, 3]], None),
    two_wildcards=("invalid", [-1, -1], None),
    negative_dims=("invalid", [-4, -6], None),
    count_that_wraps_in_32_bits=("invalid", [2**29 + 3, 8], None),
    options_nine_dims=("invalid", None, [1] * 8 + [24]),
    no_target=("invalid", None, None),
)


@graph("valid", node=3)
def reshape_computed_target(g):
    x, shape, batch, target = g.feed([2, 3, 4]), *(g.tensor(s, "int32") for s in ([3], [], [2]))
    g.node("SHAPE", [x], [shape], "ShapeOptions", out_type="int32")
    bounds = [g.constant([number]) for number in (0, 1, 1)]
    g.node("STRIDED_SLICE", [shape, *bounds], [batch], "StridedSliceOptions", shrink_axis_mask=1)
    g.node("PACK", [batch, g.constant(-1)], [target], "PackOptions", values_count=2)
    g.node("RESHAPE", [x, target], [g.output([2, 12])])
    return g.arrays[0].reshape(2, 12)


def pool(g, given=(1, 9, 11, 4), declared=(1, 5, 6, 4), stride=2, window=3, kind="float32"):
    settings = {"stride_h": stride, "stride_w": stride, "filter_height": window}
    inputs, outputs = [g.feed(given)], [g.output(declared, kind)]
    g.node("MAX_POOL_2D", inputs, outputs, "Pool2DOptions", filter_width=window, **settings)
    return from_litert


POOL = (1, 9, 11, 4), (1, 5, 6, 4)
variants(
    pool,
    ok=("valid",),
    rank3_input=("invalid", (9, 11, 4)),
    rank6_input=("invalid", (1, 2, 2, 9, 11, 4)),
    output_channels=("invalid", POOL[0], (1, 5, 6, 5)),
    output_width=("invalid", POOL[0], (1, 5, 5, 4)),
    zero_stride=("invalid", *POOL, 0),
    zero_window=("invalid", *POOL, 2, 0),
    output_type=("invalid", *POOL, 2, 3, "int32"),
)


@graph("valid")
def average_pool_int8(g):
    x = g.feed([1, 2, 4, 1], "int8", values=[1, 0, -1, 0, 1, 0, -1, 0], scale=0.5)
    settings = dict.fromkeys(["stride_h", "stride_w", "filter_height", "filter_width"], 2)
    g.node("AVERAGE_POOL_2D", [x], [g.output(None, "int8", scale=0.5)], "Pool2DOptions", **settings)
    return from_litert


def mean(g, axes, declared, keep_dims=False, is_fed=False):
    x = g.feed([2, 3, 4, 5])
    tensor = g.feed([len(axes)], "int32", values=axes) if is_fed else g.constant(axes, "int32")
    g.node("MEAN", [x, tensor], [g.output(declared)], "ReducerOptions", keep_dims=keep_dims)
    return g.arrays[0].mean(tuple({axis % 4 for axis in axes}), keepdims=keep_dims)


variants(
    mean,
    unsorted_axes=("valid", [3, 2, 0], [3]),
    negative_axes=("valid", [-1, -4], [1, 3, 4, 1], True),
    repeated_axis=("valid", [1, -3], [2, 4, 5]),
    no_axes=("valid", [], [2, 3, 4, 5]),
    axis_too_large=("invalid", [4], [3, 4, 5]),
    axis_too_negative=("invalid", [-5], [2, 3, 4]),
    output_shape=("invalid", [0], [2, 3, 4, 5], True),
    runtime_axes=("dynamic", [1, 2], [2, 5], False, True),
)


@graph("valid")
def sum_of_an_empty_axis(g):
    g.node("SUM", [g.feed([3, 0]), g.constant([1])], [g.output([3])], "ReducerOptions")
    return np.zeros(3, np.float32)


def bias_gelu(g, width, approximate):
    inputs, total = [g.feed([2, width]), g.feed([width])], g.tensor([2, width])
    g.node("ADD", inputs, [total], "AddOptions")
    g.node("GELU", [total], [g.output([2, width])], "GeluOptions", approximate=approximate)
    x = g.arrays[0] + g.arrays[1]
    return (x * (1 + np.vectorize(math.erf, otypes="d")(x / 2**0.5)) / 2).astype(np.float32)


graph("valid", node=1)(lambda g: bias_gelu(g, 0, False), "bias_gelu_empty")
graph("valid", node=1)(lambda g: bias_gelu(g, 0, True), "fast_gelu_empty")
graph("valid", node=1)(lambda g: bias_gelu(g, 8, False), "bias_gelu_ok")


def add(g, other, activation=0):
    inputs, outputs = [g.feed([2, 8]), other(g)], [g.output([2, 8])]
    g.node("ADD", inputs, outputs, "AddOptions", fused_activation_function=activation)


def short_constant(g):
    index = g.weights([3])
    g.graph.tensors[index].shape = (2, 8)
    return index


variants(
    add,
    no_broadcast=("invalid", lambda g: g.feed([5])),
    unknown_activation=("invalid", lambda g: g.feed([8]), 99),
    tensor_index_out_of_range=("invalid", lambda g: 99),
    reads_its_output=("invalid", lambda g: len(g.graph.tensors)),
    constant_too_short=("invalid", short_constant),
)


def conv(g, depth=4, biases=8, scales=8, output_scale=0.5, table="Conv2DOptions"):
    inputs = [
        g.feed([1, 5, 5, 4], "int8", scale=0.1),
        g.weights([8, 3, 3, depth], "int8", scale=[0.01] * scales),
        g.weights([biases], "int32", scale=[0.001] * biases),
    ]
    fields = {"stride_h": 1, "stride_w": 1} if table == "Conv2DOptions" else {}
    g.node("CONV_2D", inputs, [g.output([1, 5, 5, 8], "int8", scale=output_scale)], table, **fields)
    return from_litert


variants(
    conv,
    ok=("valid",),
    channel_mismatch=("invalid", 3),
    bias_length=("invalid", 4, 5),
    scale_count=("invalid", 4, 8, 3),
    zero_output_scale=("invalid", 4, 8, 8, 0.0),
    options_of_other_op=("invalid", 4, 8, 8, 0.5, "ReshapeOptions"),
)


@graph("valid", node=1)
def transpose_into_matmul(g):
    x, turned = g.feed([1, 4, 4, 4]), g.tensor([1, 4, 4, 4])
    g.node("TRANSPOSE", [x, g.constant([0, 3, 1, 2])], [turned])
    g.node("BATCH_MATMUL", [turned, turned], [g.output([1, 4, 4, 4])], "BatchMatMulOptions")
    return g.arrays[0].transpose(0, 3, 1, 2) @ g.arrays[0].transpose(0, 3, 1, 2)


@graph("valid")
def dense_rank7(g):
    inputs = [g.feed([1, 2, 1, 2, 1, 2, 4]), g.weights([3, 4]), None]
    g.node("FULLY_CONNECTED", inputs, [g.output(None)], "FullyConnectedOptions", keep_num_dims=True)
    return from_litert


@graph("valid")
def dense_large_requantization(g):
    inputs = [g.feed([2, 4], "int8", scale=1.0), g.weights([3, 4], "int8", scale=1.0), None]
    output = g.output([2, 3], "int8", scale=1 / 512)
    g.node("FULLY_CONNECTED", inputs, [output], "FullyConnectedOptions")
    return from_litert


@graph("valid")
def slice_to_nothing(g):
    g.node("SLICE", [g.feed([2, 8]), g.constant([0, 3]), g.constant([2, 0])], [g.output([2, 0])])
    return g.arrays[0][:, 3:3]


@graph("valid")
def squeeze_of_an_empty_variable(g):
    g.node("SQUEEZE", [g.tensor([1, 0, 2], variable=True)], [g.output([0, 2])])
    return np.empty((0, 2), np.float32)


@graph("valid")
def slice_from_a_runtime_begin(g):
    inputs = [g.feed([5, 8]), g.feed([2], "int32", values=[2, 1]), g.constant([2, 4])]
    g.node("SLICE", inputs, [g.output([2, 4])])
    return g.arrays[0][2:4, 1:5]


@graph("dynamic")
def slice_to_the_end_from_a_runtime_begin(g):
    inputs = [g.feed([5, 8]), g.feed([2], "int32", values=[2, 1]), g.constant([-1, 4])]
    g.node("SLICE", inputs, [g.output(None)])
    return g.arrays[0][2:, 1:5]


@graph("valid")
def column_by_a_runtime_index(g):
    inputs = [g.feed([5, 8]), *(g.feed([2], "int32", values=[0, i]) for i in (-3, -2))]
    masks = {"begin_mask": 1, "end_mask": 1, "shrink_axis_mask": 2}
    inputs.append(g.constant([1, 1]))
    g.node("STRIDED_SLICE", inputs, [g.output([5])], "StridedSliceOptions", **masks)
    return g.arrays[0][:, -3]


@ON_EACH_PLAN
@pytest.mark.parametrize("name", GRAPHS)
def test_verdict_and_output(name, backends):
    verdict, node, make = GRAPHS[name]
    g = Sketch(np.random.default_rng(0))
    expected = make(g)
    # Without fallback, a valid node does not go to the host merely because that is faster.
    report = litelower.inspect(g.build(), backends, fallback=verdict != "valid")
    statuses = ("delegated", "folded") if verdict == "valid" else (verdict,)
    assert report.nodes[node].status in statuses, report.diagnostics
    if verdict == "invalid":
        with pytest.raises(litelower.ModelError) as refusal:
            litelower.load(g.build(), backends)
        assert [finding.node for finding in refusal.value.diagnostics] == [node]
        return
    (actual,) = litelower.load(g.build(), backends)(*g.arrays)
    expected = expected(g) if callable(expected) else expected
    oracle.assert_matches(actual, expected, steps=int(backends != ["numpy"]))


def test_an_independent_fault_beside_a_wrong_declaration_is_told_too():
    b = litelower.Builder()
    y = b.tensor([2, 9])
    b.node("RELU", [b.input([2, 8])], [y])
    b.node("ADD", [y, b.input([5])], [b.output([2, 8])], "AddOptions")
    assert [finding.node for finding in litelower.inspect(b.build(), ["numpy"]).diagnostics] == [
        0,
        1,
    ]


@pytest.mark.parametrize("op", ["ARG_MAX", "ARG_MIN", "REDUCE_MAX", "REDUCE_MIN"])
def test_searches_treat_nan_and_infinity_as_litert_does(op):
    g = Sketch(None)
    rows = [[np.nan, 1, 2], [1, np.nan, 2], [2, 1, np.nan], [-np.inf] * 3, [np.inf] * 3]
    inputs = [g.feed([3, 5], values=np.transpose(rows)), g.constant(0)]
    if op.startswith("ARG"):
        table = op.title().replace("_", "") + "Options"
        g.node(op, inputs, [g.output([5], "int32")], table, output_type="int32")
    else:
        g.node(op, inputs, [g.output([5])], "ReducerOptions")
    expected = from_litert(g)
    # The reference alone turns a row of infinities into the largest finite number.
    expected[3:] = oracle.run_litert(g.build(), [g.arrays], "builtin")[0][0][3:]
    np.testing.assert_array_equal(litelower.load(g.build(), ["numpy"])(*g.arrays)[0], expected)

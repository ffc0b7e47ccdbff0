"""One typical model for each builtin operator, at any size."""

from dataclasses import dataclass

import numpy as np

import litelower
from litelower_lowering.ir.definition import operators
from litelower_models.format.schema import make_options

RANDOM = np.random.default_rng(0)
STRIDES = {"stride_w": 1, "stride_h": 1}
WINDOW = {"filter_width": 3, "filter_height": 3, "stride_w": 2, "stride_h": 2}


@dataclass
class Given:
    """An input of the model, or with `is_state` a variable tensor."""

    shape: tuple
    type: str = "float32"
    is_state: bool = False


def weights(*shape):
    return RANDOM.normal(0, 0.1, shape).astype(np.float32)


def ids(bound, *shape):
    return RANDOM.integers(0, bound, shape).astype(np.int32)


def nodes(n):
    """By operator: inputs, output types and options. Most inputs are an n x n x 32 image."""
    c, m = 32, n * n
    x, rows, flat = Given((1, n, n, c)), Given((m, c)), Given((m * c,))
    whole, mask = Given(x.shape, "int32"), Given(x.shape, "bool")
    volume, cube = Given((1, 4, n // 2, n // 2, c)), {**STRIDES, "stride_d": 1}
    steps, width, f, i = Given((1, n, 2 * n)), 2 * n, ["float32"], ["int32"]
    state, tanh = Given((1, width), is_state=True), {"fused_activation_function": "TANH"}
    lstm = [*(weights(width, width) for _ in range(8)), *[None] * 3]
    lstm += [*(weights(width) for _ in range(4)), None, None]
    rnn = [weights(width, width), weights(width, width), weights(width), state]
    boxes = [Given((m, 4)), Given((m,)), 20, 0.5, 0.0]
    table = {}

    def add(names, inputs, outputs=f, **options):
        table.update(dict.fromkeys(names.split(), (inputs, outputs, options)))

    add("ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LOG LOGISTIC NEG RELU RELU6 RELU_0_TO_1", [x])
    add("RELU_N1_TO_1 ROUND RSQRT SIGN SIN SQRT SQUARE TANH ZEROS_LIKE L2_NORMALIZATION", [x])
    add("LOG_SOFTMAX LEAKY_RELU MATRIX_DIAG", [x])
    add("ADD SUB MUL DIV POW ATAN2 FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM SQUARED_DIFFERENCE", [x, x])
    add("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", [x, x], ["bool"])
    add("LOGICAL_AND LOGICAL_OR", [mask, mask], ["bool"])
    add("LOGICAL_NOT", [mask], ["bool"])
    add("BITWISE_XOR RIGHT_SHIFT", [whole, whole], i)
    add("SELECT SELECT_V2", [mask, x, x])
    add("ADD_N", [x, x, x])
    add("PRELU", [x, weights(1, 1, c)])
    add("CAST BITCAST", [x], i)
    add("QUANTIZE", [x], ["int8"])
    add("DEQUANTIZE", [Given(x.shape, "int8")])
    add("FAKE_QUANT", [x], min=-1.0, max=1.0, num_bits=8)
    add("REAL IMAG COMPLEX_ABS", [Given(x.shape, "complex64")])
    add("RFFT2D", [Given((m // 8, 1, 256)), [1, 256]], ["complex64"])
    add("SOFTMAX", [x], beta=1.0)
    add("LOCAL_RESPONSE_NORMALIZATION", [x], radius=2, bias=1.0, alpha=0.1, beta=0.75)
    add("CONV_2D", [x, weights(c, 3, 3, c), weights(c)], **STRIDES)
    add("DEPTHWISE_CONV_2D", [x, weights(1, 3, 3, c), weights(c)], depth_multiplier=1, **STRIDES)
    add("TRANSPOSE_CONV", [[1, 2 * n, 2 * n, c], weights(c, 3, 3, c), x], stride_w=2, stride_h=2)
    add("CONV_3D", [volume, weights(3, 3, 3, c, c), weights(c)], **cube)
    add("CONV_3D_TRANSPOSE", [list(volume.shape), weights(3, 3, 3, c, c), volume], **cube)
    add("FULLY_CONNECTED", [Given((n, 8 * n)), weights(8 * n, 8 * n), weights(8 * n)])
    add("BATCH_MATMUL", [Given((4, 2 * n, 2 * n))] * 2)
    add("AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D", [x], **WINDOW)
    add("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", [x, [2 * n, 2 * n]])
    add("MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD", [x, [1, 2]])
    add("REDUCE_ALL REDUCE_ANY", [mask, [3]], ["bool"])
    add("ARG_MAX ARG_MIN", [x, 3], i, output_type="INT32")
    add("CUMSUM", [x, 2])
    add("TOPK_V2", [Given((c, m)), 5], [*f, *i])
    add("UNIQUE", [Given((m * c,), "int32")], [*i, *i], idx_out_type="INT32")
    add("WHERE", [mask], ["int64"])
    add("BUCKETIZE", [x], i, boundaries=[-1.0, 0.0, 0.5, 1.0])
    add("NON_MAX_SUPPRESSION_V4", boxes, [*i, *i])
    add("NON_MAX_SUPPRESSION_V5", [*boxes, 0.0], [*i, *f, *i])
    add("RESHAPE", [x, [-1, c]])
    add("SQUEEZE", [x])
    add("EXPAND_DIMS", [x, 0])
    add("SHAPE", [x], i, out_type="INT32")
    add("RANK", [x], i)
    add("TRANSPOSE", [x, [0, 3, 1, 2]])
    add("SLICE", [x, [0, 1, 1, 0], [1, n - 2, n - 2, c]])
    add("STRIDED_SLICE", [x, [0, 0, 0, 0], list(x.shape), [1, 2, 2, 1]])
    add("DYNAMIC_UPDATE_SLICE", [x, Given((1, 1, n, c)), Given((4,), "int32")])
    add("CONCATENATION", [x, x], axis=3)
    add("PACK", [x, x], values_count=2, axis=1)
    add("UNPACK", [Given((2, m, c))], f * 2, num=2)
    add("SPLIT", [3, x], f * 2, num_splits=2)
    add("SPLIT_V", [x, [8, 24], 3], f * 2, num_splits=2)
    add("PAD MIRROR_PAD", [x, [[0, 0], [1, 1], [1, 1], [0, 0]]])
    add("PADV2", [x, [[0, 0], [1, 1], [1, 1], [0, 0]], 1.0])
    add("DILATE", [x, [1, 2, 2, 1], 0.0])
    add("TILE", [x, [1, 2, 1, 2]])
    add("BROADCAST_TO", [x, [3, n, n, c]])
    add("BROADCAST_ARGS", [Given((4,), "int32"), [1]], i)
    add("FILL", [list(x.shape), Given(())])
    add("RANGE", [Given((), "int32"), m * c, 1], i)
    add("REVERSE_V2", [x, [2]])
    add("REVERSE_SEQUENCE", [Given((n, n, c)), ids(n, n)], seq_dim=1)
    add("SPACE_TO_DEPTH DEPTH_TO_SPACE", [x], block_size=2)
    add("SPACE_TO_BATCH_ND", [x, [2, 2], [[0, 0], [0, 0]]])
    add("BATCH_TO_SPACE_ND", [Given((4, n // 2, n // 2, c)), [2, 2], [[0, 0], [0, 0]]])
    add("GATHER", [rows, Given((m,), "int32")])
    add("GATHER_ND", [rows, Given((m, 1), "int32")])
    add("EMBEDDING_LOOKUP", [Given((m,), "int32"), weights(m, c)])
    add("SCATTER_ND", [ids(m, m, 1), rows, [m, c]])
    add("SPARSE_TO_DENSE", [np.arange(0, 8 * m, 8, np.int32), [8 * m], Given((m,)), 0.0])
    add("ONE_HOT", [Given((m,), "int32"), c, 1.0, 0.0], axis=-1)
    add("MATRIX_SET_DIAG", [Given((n, n, n)), Given((n, n))])
    add("SEGMENT_SUM", [rows, np.arange(m, dtype=np.int32) // 4])
    add("UNSORTED_SEGMENT_SUM UNSORTED_SEGMENT_PROD", [rows, ids(n, m), n])
    add("UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN", [rows, ids(n, m), n])
    add("RNN", [Given((1, width)), *rnn], **tanh)
    add("UNIDIRECTIONAL_SEQUENCE_RNN", [steps, *rnn], **tanh)
    add("BIDIRECTIONAL_SEQUENCE_RNN", [steps, *rnn, *rnn, *[None] * 3], f * 2, **tanh)
    add("LSTM", [Given((1, width)), *lstm, state, state], **tanh)
    add("UNIDIRECTIONAL_SEQUENCE_LSTM", [steps, *lstm, state, state], **tanh)
    both = [steps, *lstm * 2, *[state] * 4, *[None] * 9]
    add("BIDIRECTIONAL_SEQUENCE_LSTM", both, f * 2, time_major=False, **tanh)
    memory = Given((1, 8 * width), is_state=True)
    add("SVDF", [Given((1, width)), rnn[0], weights(width, 8), rnn[2], memory], rank=1)
    return {name: _single(name, *entry) for name, entry in table.items()} | _calls(flat.shape)


def _single(op, inputs, output_types, options):
    b = litelower.Builder()

    def tensor(operand):
        if not isinstance(operand, Given):
            return None if operand is None else b.constant(operand)
        if operand.is_state:
            return b.tensor(operand.shape, variable=True)
        return b.input(operand.shape, operand.type, **_quantization(operand.type))

    outputs = [b.output(None, each, **_quantization(each)) for each in output_types]
    table = operators()[op, False].options
    b.node(op, list(map(tensor, inputs)), outputs, table and make_options(table, **options))
    for output in litelower.inspect(b.model, ["numpy"]).nodes[0].outputs:
        declared = b.graph.tensors[output.index]
        declared.shape, declared.has_rank = output.shape or (), output.shape is not None
    return b.build()


def _quantization(tensor_type):
    return {"scale": 0.05} if tensor_type == "int8" else {}


def _calls(shape):
    """Control flow and variables, around one ADD."""

    def doubling(b, counter=False):
        if counter:
            b.node("ADD", [b.input([], "int32"), b.constant(1)], [b.output([], "int32")])
        x = b.input(shape)
        b.node("ADD", [x, x], [b.output(shape)])
        return b.index

    def handle(b):
        b.node(
            "VAR_HANDLE", [], [h := b.tensor([], "resource")], "VarHandleOptions", shared_name="v"
        )
        return h

    branch, loop, composite, variable = (litelower.Builder() for _ in range(4))
    sides = {f"{side}_subgraph_index": doubling(branch.subgraph()) for side in ("then", "else")}
    given = [branch.input([], "bool"), branch.input(shape)]
    branch.node("IF", given, [branch.output(shape)], "IfOptions", **sides)

    cond = loop.subgraph()
    cond.node("LESS", [cond.input([], "int32"), cond.constant(8)], [cond.output([], "bool")])
    cond.input(shape)
    parts = {
        "cond_subgraph_index": cond.index,
        "body_subgraph_index": doubling(loop.subgraph(), True),
    }
    results = [loop.output([], "int32"), loop.output(shape)]
    loop.node("WHILE", [loop.constant(0), loop.input(shape)], results, "WhileOptions", **parts)

    body = {"decomposition_subgraph_index": doubling(composite.subgraph()), "name": "double"}
    ends = [composite.input(shape)], [composite.output(shape)]
    composite.node(
        "STABLEHLO_COMPOSITE", *ends, "StableHLOCompositeOptions", composite_attributes=[], **body
    )

    first = variable.subgraph()
    first.node("ASSIGN_VARIABLE", [handle(first), first.constant(weights(*shape))], [])
    variable.node("CALL_ONCE", [], [], "CallOnceOptions", init_subgraph_index=first.index)
    variable.node("READ_VARIABLE", [held := handle(variable)], [variable.output(shape)])
    variable.node("ASSIGN_VARIABLE", [held, variable.input(shape)], [])
    built = {"IF": branch, "WHILE": loop, "STABLEHLO_COMPOSITE": composite, "variables": variable}
    return {name: builder.build() for name, builder in built.items()}

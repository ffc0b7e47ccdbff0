"""Small models for the tests of loading, interpreters and delegation."""

import numpy as np

from litelower import Builder


def dense(rows=2, *, open_batch=False, width=4, units=3, seed=0, activation="RELU"):
    """y = activation(x @ weights.T + bias), then its absolute value."""
    rng, b = np.random.default_rng(seed), Builder()
    batch = -1 if open_batch else rows
    x, hidden = b.input([batch, width], name="x"), b.tensor([batch, units], name="hidden")
    weights = b.constant(rng.normal(size=(units, width)), "float32", name="weights")
    bias = b.constant(rng.normal(size=units), "float32", name="bias")
    options = {"fused_activation_function": activation}
    b.node("FULLY_CONNECTED", [x, weights, bias], [hidden], "FullyConnectedOptions", **options)
    b.node("ABS", [hidden], [b.output([batch, units], name="y")])
    b.signature("serving_default")
    return b.build()


def pinned_reshape():
    """Its input is open, but a constant holds the batch of 1."""
    b = Builder()
    x, target = b.input([-1, 6], name="x"), b.constant([2, 3], name="target")
    b.node("RESHAPE", [x, target], [b.output([2, 3])])
    return b.build()


def tangled():
    """Inputs that are unused or read in reverse, and outputs that repeat or pass through."""
    b = Builder()
    first, unused, second = (b.input([3], name=name) for name in ("first", "unused", "second"))
    difference = b.output([3], name="difference")
    b.node("SUB", [second, first], [difference])
    b.graph.outputs += (difference, unused)
    return b.build()


def split_by_cumsum():
    """CUMSUM, which XNNPACK lacks, between two nodes that it has."""
    b = Builder()
    x, negated, summed = b.input([-1, 5]), b.tensor([-1, 5]), b.tensor([-1, 5])
    b.node("NEG", [x], [negated])
    b.node("CUMSUM", [negated, b.constant(1)], [summed], "CumsumOptions")
    b.node("ABS", [summed], [b.output([-1, 5])])
    return b.build()


def recurrent(width=4, units=3):
    """An RNN cell, whose state is a variable tensor."""
    rng, b = np.random.default_rng(1), Builder()
    x = b.input([1, width], name="x")
    shapes = (units, width), (units, units), (units,)
    weights = [b.constant(rng.normal(0, 0.5, shape), "float32") for shape in shapes]
    state, y = b.tensor([1, units], name="state", variable=True), b.output([1, units], name="y")
    b.node("RNN", [x, *weights, state], [y], "RNNOptions", fused_activation_function="TANH")
    return b.build()


def accumulator():
    """The signature "add" adds to a resource variable that starts at 10, and "read" reads it."""
    add = Builder()
    read, start = add.subgraph("read"), add.subgraph("start")

    def handle(b):
        b.node(
            "VAR_HANDLE", [], [h := b.tensor([], "resource")], "VarHandleOptions", shared_name="v"
        )
        return h

    start.node("ASSIGN_VARIABLE", [handle(start), start.constant([10.0])], [])
    add.node("CALL_ONCE", [], [], "CallOnceOptions", init_subgraph_index=start.index)
    x, old, total, variable = (
        add.input([1], name="x"),
        add.tensor([1]),
        add.output([1], name="total"),
        handle(add),
    )
    add.node("READ_VARIABLE", [variable], [old])
    add.node("ADD", [old, x], [total])
    add.node("ASSIGN_VARIABLE", [variable, total], [])
    read.node("CALL_ONCE", [], [], "CallOnceOptions", init_subgraph_index=start.index)
    read.node("READ_VARIABLE", [handle(read)], [read.output([1], name="total")])
    add.signature("add")
    read.signature("read")
    return add.build()


def vocabulary():
    """Looks words up in a hash table that another subgraph fills, and gives the table's size."""
    b = Builder()
    fill = b.subgraph("fill")

    def table(builder):
        handle = builder.tensor([1], "resource")
        builder.node(
            "HASHTABLE", [], [handle], "HashtableOptions", table_id=7, key_dtype=5, value_dtype=4
        )
        return handle

    words = fill.constant([b"cat", b"dog", b"emu"], "string")
    fill.node("HASHTABLE_IMPORT", [table(fill), words, fill.constant([3, 5, 8], "int64")], [])
    b.node("CALL_ONCE", [], [], "CallOnceOptions", init_subgraph_index=fill.index)
    handle, asked = table(b), b.input([-1], "string", name="words")
    b.node("HASHTABLE_FIND", [handle, asked, b.constant([-1], "int64")], [b.output([-1], "int64")])
    b.node("HASHTABLE_SIZE", [handle], [b.output([1], "int64")])
    return b.build()


def transpose_into_product():
    """Stock XNNPACK gets this wrong."""
    b, shape = Builder(), [1, 4, 4, 4]
    turned = b.tensor(shape)
    b.node("TRANSPOSE", [b.input(shape), b.constant([0, 3, 1, 2])], [turned])
    b.node("BATCH_MATMUL", [turned, turned], [b.output(shape)], "BatchMatMulOptions")
    return b.build()


def runtime_reshape(type="int32", is_last=True):
    b = Builder()
    x, target = b.input([6]), b.input([2], type)
    negated, shaped = b.tensor([6]), (b.output if is_last else b.tensor)([-1, -1])
    b.node("NEG", [x], [negated])
    b.node("RESHAPE", [negated, target], [shaped])
    if not is_last:
        b.node("ABS", [shaped], [b.output([-1, -1])])
    return b.build()


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)

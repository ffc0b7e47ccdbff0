"""Models that are very large, or that ask for more than the limits allow."""

import itertools
import os

import numpy as np

from litelower import Builder
from litelower_lowering.ir import limits
from litelower_models.format.writer import model_pieces

WIDTH = 2048  # of a dense layer, whose float32 weights take 16 MiB


def chain(count):
    """Layers one after another, with a skip connection round each."""
    b, shape = Builder(), [1, 16]
    x = b.input(shape)
    for _ in range(count // 4):
        dense, flat, squashed, total = (b.tensor(shape) for _ in range(4))
        weights = b.constant(np.eye(16, dtype=np.float32))
        b.node("FULLY_CONNECTED", [x, weights, None], [dense], "FullyConnectedOptions")
        b.node("RESHAPE", [dense, b.constant(shape)], [flat])
        b.node("TANH", [flat], [squashed])
        b.node("ADD", [x, squashed], [total], "AddOptions")
        x = total
    b.graph.outputs = (x,)
    return b


def fan(count):
    """Every node has an input and an output of its own, and one node joins them all."""
    b = Builder()
    for _ in range(count - 1):
        b.node("RELU", [b.input([4])], [b.output([4])])
    b.node("CONCATENATION", b.graph.outputs, [b.output(None)], "ConcatenationOptions")
    b.signature("all")
    return b


def slivers(count):
    """Every other node is one that only the NumPy back end takes."""
    b = Builder()
    x, axis = b.input([8]), b.constant(0)
    for _ in range(count // 2):
        summed, y = b.tensor([8]), b.tensor([8])
        b.node("CUMSUM", [x, axis], [summed], "CumsumOptions")
        b.node("TANH", [summed], [y])
        x = y
    b.graph.outputs = (x,)
    return b


def folds(count):
    """A constant that passes through every node."""
    b = Builder()
    x = b.constant(np.ones(2048, np.float32))
    for _ in range(count - 1):
        b.node("NEG", [x], [x := b.tensor([2048])])
    b.node("ADD", [b.input([2048]), x], [b.output([2048])], "AddOptions")
    return b


def calls(count):
    """Each node calls a subgraph of its own."""
    b = Builder()
    x = b.input([4])
    for _ in range(count // 2):
        body = b.subgraph()
        body.node("TANH", [body.input([4])], [body.output([4])])
        x = call(b, body, x)
    b.graph.outputs = (x,)
    return b


def call(b, body, x):
    y = b.tensor([4])
    settings = {"name": "call", "decomposition_subgraph_index": body.index}
    b.node("STABLEHLO_COMPOSITE", [x], [y], "StableHLOCompositeOptions", **settings)
    return y


def heavy(size, kinds=("float32",)):
    """Dense layers with `size` bytes of weights, all zero and never touched, of `kinds` in turn."""
    b, kinds, stored = Builder(), itertools.cycle(kinds), 0
    x = b.input([1, WIDTH])

    def untouched(index, count):
        b.graph.tensors[index].data = np.zeros(count, np.uint8)
        return count

    while stored < size:
        kind = next(kinds)
        weights = b.tensor([WIDTH, WIDTH], kind)
        stored += untouched(weights, WIDTH**2 * {"float32": 8, "float16": 4, "int4": 1}[kind] // 2)
        if kind == "int4":
            b.quantize_in_blocks(weights, np.zeros((WIDTH, WIDTH // 32)))
        elif kind == "float16":
            b.node("DEQUANTIZE", [weights], [widened := b.tensor([WIDTH, WIDTH])])
            b.node(
                "TRANSPOSE", [widened, b.constant([1, 0])], [weights := b.tensor([WIDTH, WIDTH])]
            )
        b.node(
            "FULLY_CONNECTED",
            [x, weights, None],
            [x := b.tensor([1, WIDTH])],
            "FullyConnectedOptions",
        )
    b.graph.outputs = (x,)
    return b


def save_heavy(b, path):
    """Leave the zeros as holes in the file, so that they take no time and no disk."""
    with open(path, "wb") as file:
        for piece in model_pieces(b.model, buffers_by_offset=True):
            if isinstance(piece, memoryview) and len(piece) > 2**16:
                file.seek(len(piece), os.SEEK_CUR)
            else:
                file.write(piece)
        file.truncate()


def terabyte_tensor():
    b = Builder()
    b.node("RELU", [b.input([2**19, 2**19])], [b.output([2**19, 2**19])])
    return b


def high_rank():
    b, shape = Builder(), [1] * (limits.LARGEST_RANK + 1)
    b.node("RELU", [b.input(shape)], [b.output(shape)])
    return b


def generated_constant():
    b = Builder()
    b.node("RANGE", [b.constant(n) for n in (0, 2**30, 1)], [b.output(None, "int32")])
    return b


def doubling_constant():
    b = Builder()
    x = b.constant([1, 2])
    for _ in range(40):
        b.node("CONCATENATION", [x, x], [x := b.tensor(None, "int32")], "ConcatenationOptions")
    b.graph.outputs = (x,)
    return b


def live_tensors(count=8, size=2**30):
    b = Builder()
    x = b.input([size])
    for _ in range(count):
        b.node("RELU", [x], [b.output([size])])
    return b


def more_than_the_process_has():
    """Within the limits, but not within 2 GB."""
    return live_tensors(3, 2**28)


def nested(depth=limits.DEEPEST_NESTING + 2, width=1):
    graphs = [b := Builder(), *(b.subgraph() for _ in range(depth))]
    for caller, body in itertools.pairwise(graphs):
        x = caller.input([4])
        for _ in range(width):
            x = call(caller, body, x)
        caller.graph.outputs = (x,)
    graphs[-1].node("TANH", [graphs[-1].input([4])], [graphs[-1].output([4])])
    return b


def billion_calls():
    return nested(30, width=2)


def recursion():
    b = Builder()
    b.graph.outputs = (call(b, b, b.input([4])),)
    return b


SHAPES = [chain, fan, slivers, folds, calls]
OVER_A_LIMIT = [
    terabyte_tensor,
    high_rank,
    generated_constant,
    doubling_constant,
    live_tensors,
    more_than_the_process_has,
    nested,
    billion_calls,
    recursion,
]

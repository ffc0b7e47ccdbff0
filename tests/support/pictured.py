"""Models for the tests of reports and their pictures."""

import numpy as np

from litelower import Builder
from support.generators.control_flow import apply, counted_loop

MARKUP = '<img src=x onerror="document.title=1"></script>&amp;[bold]\\N"\x1b[2J'


def mixed_model(name="features"):
    """A folded node, a dense layer, a Reshape with stale options, and a node for the host."""
    b = Builder()
    x = b.input([1, 8], name="samples")
    weights, hidden = b.tensor([4, 8], name="weights"), b.tensor([1, 4], name=name)
    square, y = b.tensor([2, 2], name="square"), b.output([2, 2], name="result")
    b.node("DEQUANTIZE", [b.constant(np.ones((4, 8), np.float16))], [weights])
    b.node("FULLY_CONNECTED", [x, weights, None], [hidden], "FullyConnectedOptions")
    b.node("RESHAPE", [hidden, b.constant([2, 2])], [square], "ReshapeOptions", new_shape=[4, 1])
    noise = b.tensor([2, 2], name="noise")
    b.node("RANDOM_UNIFORM", [b.constant([2, 2])], [noise], "RandomOptions", seed=1, seed2=1)
    b.node("ADD", [square, noise], [y], "AddOptions")
    return b.build()


def deep_model(blocks, last=None):
    """Residual blocks of four nodes, each of which also reads the model's input."""
    b = Builder()
    x = first = b.input([1, 16], name="x")
    for block in range(blocks):
        left, right, joined, out = (b.tensor([1, 16], name=f"block{block}/{i}") for i in range(4))
        b.node("TANH", [x], [left])
        b.node("MUL", [x, first], [right], "MulOptions")
        b.node("ADD", [left, right], [joined], "AddOptions")
        b.node("SUB", [joined, x], [out], "SubOptions")
        x = out
    if last:  # a node that is ill-formed or falls back
        operand, x = b.constant([1, 16]) if last == "RANDOM_UNIFORM" else x, b.tensor([1, 16])
        if last.startswith("Flex"):
            b.custom(last, [operand], [x])
        else:
            b.node(last, [operand], [x], "RandomOptions")
    b.graph.outputs = (x,)
    return b.build()


def pool_and_add():
    """XNNPACK takes two nodes, and shares its interpreter with the third."""
    b, shape = Builder(), [1, 4, 4, 2]
    pooled, added = b.tensor(shape, name="padding/BiasAdd"), b.tensor(shape)
    window = {"filter_width": 2, "filter_height": 2, "stride_w": 1, "stride_h": 1}
    b.node("MAX_POOL_2D", [b.input(shape)], [pooled], "Pool2DOptions", **window)
    b.node("ADD", [pooled, pooled], [added], "AddOptions")
    b.node("CUMSUM", [added, b.constant(1)], [b.output(shape)], "CumsumOptions")
    return b.build()


def looping_model():
    def body(b, counter, value):
        b.graph.name = "step"
        return [apply(b, "NEG", [value], [2])]

    b = Builder()
    results = counted_loop(b, b.input([], "int32"), [(b.input([2]), [2], "float32")], body)
    b.graph.outputs = tuple(results)
    return b.build()

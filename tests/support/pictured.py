"""Models for the tests of reports and their pictures."""

import numpy as np

from litelower import Builder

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


def deep_model(blocks):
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
    b.graph.outputs = (x,)
    return b.build()

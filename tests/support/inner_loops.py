"""The assembly of the busiest loop in each kind of layer, for any target."""

import re

import litelower
from litelower_lowering.backends.jit.runtime import compiler
from support import jit
from support.networks import Network
from support.transformers import Layers

_MULTIPLICATION = re.compile(r"\s(fmla|sdot|smmla|smull2?|smlal2?|v?fmadd\w+|vpdp\w+|vpmadd\w+)\s")


def _convolution(kind, size, **details):
    net = Network(0, kind, (1, 28, 28, 96))
    return net.finish(net.conv(net.input, 96 if details else 192, size, **details))


def _dense(weights, rows):
    g = Layers(b := litelower.Builder(), weights)
    g.finish("layer", {"y": g.dense(g.input("x", (rows, 384)), "w", 384)})
    return b.model


def _attention():
    g = Layers(b := litelower.Builder())
    q, k, v = (g.input(name, (6, 192, 64)) for name in "qkv")
    g.finish("layer", {"y": g.product(g.softmax(g.product(q, k, adj_y=True)), v)})
    return b.model


LAYERS = {
    "float32 1x1": lambda: _convolution("float32", 1),
    "int8 1x1": lambda: _convolution("int8", 1),
    "int8 5x5": lambda: _convolution("int8", 5),
    "uint8 1x1": lambda: _convolution("uint8", 1),
    "int16 1x1": lambda: _convolution("int16", 1),
    "dynamic int8": lambda: _dense("dynamic-int8", 120),
    "dynamic int4": lambda: _dense("dynamic-int4", 120),
    "blockwise int4": lambda: _dense("blockwise-int4", 120),
    "attention": _attention,
}


def multiplications(lines):
    return [line for line in lines if _MULTIPLICATION.search(line)]


def spills(lines):
    return [line for line in lines if re.search(r"\[(sp|x29)\b|\(%rsp\)", line)]


def inner_loop(layer, target):
    with jit.image_for(target) as images:
        litelower.load(LAYERS[layer](), ["jit"], fallback=False)
    triple = f"{target.architecture}-unknown-linux-gnu"
    text = compiler.assembly(images[0].module(), target, triple)
    # A block that ends by jumping to its own label.
    loops = re.findall(
        r"^(\.LBB\w+):[^\n]*\n((?:\s[^\n]*\n)*?)\s+\S+\s+(?:\S+, )?\1$", text, re.MULTILINE
    )
    bodies = (
        [line for line in body.splitlines() if not line.strip().startswith(("/", "#"))]
        for _, body in loops
    )
    return max(bodies, key=lambda lines: len(multiplications(lines)))

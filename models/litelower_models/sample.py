"""The model of `litelower demo`: it reads a digit of 7 by 5 pixels by matching templates."""

from __future__ import annotations

import numpy as np

from litelower_models.builder import Builder
from litelower_models.graph import Array

LABELS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_FONT = """
.###. ..#.. .###. ####. #..#. ##### ..##. ##### .###. .###.
#...# .##.. #...# ....# #..#. #.... .#... ....# #...# #...#
#...# ..#.. ....# ....# #..#. ####. #.... ...#. #...# #...#
#...# ..#.. ...#. .###. ##### ....# ####. ..#.. .###. .####
#...# ..#.. ..#.. ....# ...#. ....# #...# ..#.. #...# ....#
#...# ..#.. .#... ....# ...#. ....# #...# .#... #...# ...#.
.###. .###. ##### ####. ...#. ####. .###. .#... .###. .##..
"""


def glyphs() -> Array:
    """The ten digits as float32 [10,7,5], where 1 is ink."""
    rows = [[list(cell) for cell in line.split()] for line in _FONT.strip().splitlines()]
    ink: Array = np.array(rows) == "#"
    return ink.transpose(1, 0, 2).astype(np.float32)


def smudged_digit(digit: int) -> Array:
    """A glyph with some ink lost and some added."""
    smudges = np.random.default_rng(digit).random((7, 5)) < 0.2
    return np.asarray(abs(glyphs()[digit] - smudges / 3), np.float32)


def digit_model(*, broken: bool = False) -> bytes:
    """From float32 [1,7,5,1] to ten probabilities.

    The Reshape's options are corrupt, which does no harm beside its shape tensor. In the `broken`
    variant the options are right and the tensor is wrong, which makes the model ill-formed.
    """
    templates = 0.3 * (2 * glyphs().reshape(10, 35) - 1)
    target, options = ([1, 36], [1, 35]) if broken else ([1, 35], [-7, 0, 9999])
    b = Builder()
    picture = b.input([1, 7, 5, 1], name="picture")
    signed = b.tensor([1, 7, 5, 1], name="contrast")
    flat = b.tensor([1, 35], name="flatten")
    matches = b.tensor([1, 10], name="match")
    scores = b.output([1, 10], name="probabilities")
    gain, offset = b.constant([[[[2.0]]]], name="gain"), b.constant([-1.0], name="offset")
    b.node("CONV_2D", [picture, gain, offset], [signed], "Conv2DOptions", stride_h=1, stride_w=1)
    shape = b.constant(target, name="flatten/shape")
    b.node("RESHAPE", [signed, shape], [flat], "ReshapeOptions", new_shape=options)
    weights = b.constant(templates, name="templates")
    b.node("FULLY_CONNECTED", [flat, weights, None], [matches], "FullyConnectedOptions")
    b.node("SOFTMAX", [matches], [scores], "SoftmaxOptions", beta=1.0)
    b.signature("serving_default")
    return b.build()

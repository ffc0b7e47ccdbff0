"""The model that the tests of `regress` and its baselines share."""

import numpy as np

import litelower


def small_model(axes_are_fed=False, seed=0):
    b, rng = litelower.Builder(), np.random.default_rng(seed)
    convolved, flat = b.tensor([1, 6, 6, 4]), b.tensor([36, 4])
    weights = [b.constant(rng.normal(size=shape), "float32") for shape in ([4, 3, 3, 2], [4])]
    settings = {"stride_h": 1, "stride_w": 1, "fused_activation_function": "relu"}
    b.node("CONV_2D", [b.input([1, 6, 6, 2]), *weights], [convolved], "Conv2DOptions", **settings)
    target = b.constant([36, 4])
    b.node("RESHAPE", [convolved, target], [flat], "ReshapeOptions", new_shape=[36, 4])
    axes = b.input([1], "int32") if axes_are_fed else b.constant([0])
    b.node("MEAN", [flat, axes], [b.output(None)], "ReducerOptions")
    return b.build()

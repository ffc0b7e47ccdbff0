"""Draw docs/plan.png: `python docs/screenshot.py`. Needs Chromium and the `browser` extra."""

import shutil
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import litelower


def model():
    """A small network that samples a class. Its Reshape's options are stale."""
    b = litelower.Builder()

    def layer(op, inputs, name, shape, *options, type="float32", **fields):
        b.node(op, inputs, [output := b.tensor(shape, type, name=name)], *options, **fields)
        return output

    def convolution(x, name, channels):
        weights = [b.constant(np.ones(s, np.float32)) for s in ([16, 3, 3, channels], [16])]
        strides = {"stride_h": 1, "stride_w": 1}
        return layer("CONV_2D", [x, *weights], name, [1, 32, 32, 16], "Conv2DOptions", **strides)

    stem = convolution(b.input([1, 32, 32, 3], name="image"), "stem/conv", 3)
    branch = convolution(stem, "block/conv", 16)
    x = layer("ADD", [stem, branch], "block/add", [1, 32, 32, 16], "AddOptions")
    axes = b.constant([1, 2])
    x = layer("MEAN", [x, axes], "pool", [1, 1, 1, 16], "ReducerOptions", keep_dims=True)
    target = b.constant([1, 16])
    x = layer("RESHAPE", [x, target], "flatten", [1, 16], "ReshapeOptions", new_shape=[4, 16])
    drawn = layer(
        "MULTINOMIAL", [x, b.constant(1)], "sample", [1, 1], "RandomOptions", type="int32"
    )
    best = [b.tensor([1, 3], name="scores"), b.tensor([1, 3], "int32", name="classes")]
    b.node("TOPK_V2", [x, b.constant(3)], best)
    b.graph.outputs = (best[0], drawn)
    return b.build()


if __name__ == "__main__":
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 680}, offline=True)
        page.set_content(litelower.to_html(litelower.inspect(model()), "sampler.tflite"))
        page.screenshot(path=Path(__file__).with_name("plan.png"))

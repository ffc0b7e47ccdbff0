"""Float models that quantize well or badly, and what stock LiteRT computes from them."""

from functools import cache

import numpy as np

import litelower
from support import oracle

CLASSES, SIDE, LOUD_CHANNEL = 10, 12, 3
RELU = 1


def pictures(count, seed):
    """Ten gratings, by direction and pitch, at any phase and under noise. With their classes."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=count)
    angle, pitch = (labels % 5 * np.pi / 5)[:, None, None], (0.9 + labels // 5)[:, None, None]
    y, x = np.mgrid[:SIDE, :SIDE]
    phase = rng.uniform(0, 2 * np.pi, (count, 1, 1))
    waves = np.sin(pitch * (x * np.cos(angle) + y * np.sin(angle)) + phase)
    return np.float32(waves + rng.normal(0, 1.0, waves.shape))[..., None], labels


def convolution(b, x, weights, bias, name, activation=RELU, padding=1):
    batch, height, width, _ = b.graph.tensors[x].shape
    lost = (weights.shape[1] - 1) * padding
    y = b.tensor([batch, height - lost, width - lost, len(weights)], name=name)
    operands = [x, b.constant(np.float32(weights)), b.constant(np.float32(bias))]
    options = {"padding": padding, "stride_h": 1, "stride_w": 1}
    b.node(
        "CONV_2D", operands, [y], "Conv2DOptions", fused_activation_function=activation, **options
    )
    return y


def dense(b, x, weights, name, bias=None, activation=0):
    y = b.tensor([*b.graph.tensors[x].shape[:-1], len(weights)], name=name)
    bias = np.zeros(len(weights)) if bias is None else bias
    operands = [x, b.constant(np.float32(weights)), b.constant(np.float32(bias))]
    options = {"keep_num_dims": True, "fused_activation_function": activation}
    b.node("FULLY_CONNECTED", operands, [y], "FullyConnectedOptions", **options)
    return y


def then(b, op, operands, name, table=None, shape=None, **options):
    y = b.tensor(shape or b.graph.tensors[operands[0]].shape, name=name)
    b.node(op, operands, [y], table, **options)
    return y


def finish(b, *outputs):
    b.graph.outputs = outputs
    b.signature("serving_default")
    return b.build()


def _features(b, factor):
    rng, scaling = np.random.default_rng(0), np.ones(16)
    first, second = rng.normal(0, 0.3, (16, 3, 3, 1)), rng.normal(0, 0.1, (48, 3, 3, 16))
    scaling[LOUD_CHANNEL] = factor
    x = b.input([1, SIDE, SIDE, 1], name="picture")
    x = convolution(b, x, first * scaling[:, None, None, None], -0.1 * scaling, "conv1")
    x = convolution(b, x, second / scaling, np.zeros(48), "conv2")
    return then(b, "MEAN", [x, b.constant([1, 2])], "pool", "ReducerOptions", [1, 48])


@cache
def _head():
    """Trained by ridge regression on the features of seeded filters."""
    b, (x, labels) = litelower.Builder(), pictures(1500, 1)
    (features,) = real_outputs(finish(b, _features(b, 1)), x)
    rows = np.c_[features, np.ones(len(x))]
    fitted = np.linalg.solve(rows.T @ rows + 1.5 * np.eye(49), rows.T @ np.eye(CLASSES)[labels])
    return 10 * fitted[:-1].T, 10 * fitted[-1]


def classifier(factor=1):
    """The same function for any `factor`, by which one channel of "conv1" is scaled."""
    b, (weights, bias) = litelower.Builder(), _head()
    logits = dense(b, _features(b, factor), weights, "logits", bias)
    return finish(b, then(b, "SOFTMAX", [logits], "scores", "SoftmaxOptions", beta=1.0))


def vectors(count=24, seed=0, shape=(16,)):
    return np.float32(np.random.default_rng(seed).normal(size=(count, *shape)))


def matrix(rows, columns, seed):
    return np.random.default_rng(seed).normal(0, columns**-0.5, (rows, columns))


def perceptron(factor=1, middle="GELU", width=16, batch=1):
    """With a `factor`, a loud channel passes through an activation that forbids rescaling it."""
    b, scaling = litelower.Builder(), np.r_[factor, np.ones(width - 1)]
    x = dense(b, b.input([batch, width], name="x"), matrix(width, width, 1), "first", None, RELU)
    x = dense(b, x, matrix(width, width, 2) * scaling[:, None], "second")
    x = then(b, middle, [x], "middle")
    x = dense(b, x, matrix(width, width, 3) * (scaling == 1), "third", None, RELU)
    return finish(b, dense(b, x, matrix(8, width, 4), "last"))


def detector_head():
    """Boxes in pixels and scores in one tensor."""
    b = litelower.Builder()
    x = dense(b, b.input([1, 32, 16], name="x"), matrix(16, 16, 1), "trunk", None, RELU)
    boxes = dense(b, x, 200 * matrix(4, 16, 2), "boxes")
    scores = then(b, "LOGISTIC", [dense(b, x, matrix(3, 16, 3), "logits")], "scores")
    table = "ConcatenationOptions"
    return finish(b, then(b, "CONCATENATION", [boxes, scores], "both", table, [1, 32, 7], axis=2))


def attention():
    """Tokens from a table, of which a mask hides some by the lowest float."""
    b = litelower.Builder()
    tokens, visible = b.input([8], "int32", name="tokens"), b.input([1, 8], "bool", name="visible")
    table = b.constant(np.float32(matrix(50, 32, 0) * 6))
    x = then(b, "EMBEDDING_LOOKUP", [tokens, table], "words", shape=[8, 32])
    q, k, v = (dense(b, x, matrix(32, 32, i) * 0.5, name) for i, name in enumerate("qkv", 1))
    scores = then(b, "BATCH_MATMUL", [q, k], "scores", "BatchMatMulOptions", [8, 8], adj_y=True)
    fills = [b.constant(np.float32(each)) for each in (0, np.finfo(np.float32).min)]
    mask = then(b, "SELECT_V2", [visible, *fills], "mask")
    masked = then(b, "ADD", [scores, mask], "masked", "AddOptions")
    shares = then(b, "SOFTMAX", [masked], "shares", "SoftmaxOptions", beta=1.0)
    return finish(b, then(b, "BATCH_MATMUL", [shares, v], "mixed", "BatchMatMulOptions", [8, 32]))


def sentences(count, seed):
    rng = np.random.default_rng(seed)
    visible = np.arange(8) < rng.integers(2, 8, (count, 1, 1))
    return {"tokens": np.int32(rng.integers(50, size=(count, 8))), "visible": visible}


def real_outputs(content, *stacks):
    """By stock LiteRT, in real numbers, with one call for each sample of the stacks."""
    stock, results = oracle.interpreter(content, "xnnpack"), []
    inputs, outputs = stock.get_input_details(), stock.get_output_details()
    for call in zip(*stacks, strict=True):
        for detail, array in zip(inputs, call, strict=True):
            scale, zero_point = detail["quantization"]
            if scale:
                limits = np.iinfo(detail["dtype"])
                array = np.round(array / scale + zero_point).clip(limits.min, limits.max)
            stock.set_tensor(
                detail["index"], array.astype(detail["dtype"]).reshape(detail["shape"])
            )
        stock.invoke()
        results.append([
            (stock.get_tensor(detail["index"]).astype(float) - zero_point) * (scale or 1)
            for detail in outputs
            for scale, zero_point in [detail["quantization"]]
        ])  # fmt: skip
    return [np.concatenate(column) for column in zip(*results, strict=True)]


def error(content, source, *stacks):
    return oracle.relative_rms(real_outputs(content, *stacks)[0], real_outputs(source, *stacks)[0])

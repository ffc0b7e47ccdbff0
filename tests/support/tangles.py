"""Seeded graphs that mix views, broadcasts and reductions, where each tensor may be read again."""

import math

import numpy as np

from support.networks import Network

_MOST_ELEMENTS = 20_000


class Tangle(Network):
    def axis(self, x):
        return int(self.rng.integers(len(x.shape)))

    def reshape(self, x, shape=None):
        if shape is None:
            shape, left = [], math.prod(x.shape)
            for _ in range(self.rng.integers(4)):
                shape.append(self.pick(*(n for n in range(1, 65) if left % n == 0)))
                left //= shape[-1]
            shape.insert(self.rng.integers(len(shape) + 1), left)
        return self.node("RESHAPE", [x, self.b.constant(list(shape))], shape, like=x)

    def shuffle(self, x):
        return self.transpose(x, self.rng.permutation(len(x.shape)).tolist())

    def stride(self, x):
        steps = [self.pick(1, 1, 2, 3, -1) for _ in x.shape]
        begin = [
            n - 1 if s < 0 else self.pick(0, 0, n // 2) for n, s in zip(x.shape, steps, strict=True)
        ]
        shape = [len(range(n)[i::s]) for n, i, s in zip(x.shape, begin, steps, strict=True)]
        inputs = [x, *map(self.b.constant, (begin, begin, steps))]
        mask = 2 ** len(shape) - 1
        return self.node(
            "STRIDED_SLICE", inputs, shape, "StridedSliceOptions", like=x, end_mask=mask
        )

    def border(self, x):
        return self.pad(x, [[self.pick(0, 0, 1), self.pick(0, 0, 2)] for _ in x.shape])

    def join(self, x):
        axis, other = self.axis(x), self.node("RELU", [x], x.shape, like=x)
        parts = [self.pick(x, other) for _ in range(self.pick(2, 3))]
        shape = [n * (len(parts) if a == axis else 1) for a, n in enumerate(x.shape)]
        return self.node("CONCATENATION", parts, shape, "ConcatenationOptions", like=x, axis=axis)

    def reduce(self, x):
        axes = sorted({self.axis(x), self.axis(x)})
        shape = [1 if a in axes else n for a, n in enumerate(x.shape)]
        inputs = [x, self.b.constant(axes)]
        return self.node("REDUCE_MAX", inputs, shape, "ReducerOptions", like=x, keep_dims=True)

    def normalise(self, x):
        return self.binary(self.pick("SUB", "MUL"), x, self.reduce(x))

    def gate(self, x):
        return self.binary("MUL", x, self.logistic(x))

    def mix(self, x):
        return self.binary("ADD", x, self.reshape(self.shuffle(x), x.shape))

    def pick_rows(self, x):
        axis = self.axis(x)
        rows = self.rng.integers(0, x.shape[axis], self.rng.integers(1, 9)).tolist()
        shape = [len(rows) if a == axis else n for a, n in enumerate(x.shape)]
        return self.node(
            "GATHER", [x, self.b.constant(rows)], shape, "GatherOptions", like=x, axis=axis
        )

    def softmax(self, x):
        if self.kind != "float32" or x.shape[-1] > 1024:  # the reference's own sum then drifts
            return self.gate(x)
        return self.node("SOFTMAX", [x], x.shape, "SoftmaxOptions", beta=1.0)

    def project(self, x):
        return self.dense(x, self.channels())

    def convolve(self, x):
        x = self.reshape(x, (1,) * (4 - len(x.shape)) + x.shape)
        return self.conv(
            x, self.channels(), self.pick(1, 3), self.pick(1, 2), depthwise=self.pick(False, True)
        )


def random_tangle(seed, kind, length=8):
    """A model and an input for it."""
    rng = np.random.default_rng(seed)
    net = Tangle(seed, kind, rng.choice([1, 2, 3, 4, 6, 8, 12, 16], rng.integers(2, 5)).tolist())
    moves = [net.reshape, net.shuffle, net.stride, net.border, net.join, net.normalise, net.gate]
    moves += [net.mix, net.pick_rows, net.softmax, net.project, net.convolve, net.shuffle]
    tensors = [net.input]
    for _ in range(length):
        x = net.pick(tensors[-1], tensors[-1], tensors[-1], net.pick(*tensors))
        move = net.reduce if math.prod(x.shape) > _MOST_ELEMENTS else net.pick(*moves)
        tensors.append(move(x))
    return net.finish(*tensors[-2:], net.pick(*tensors[1:])), net.data()

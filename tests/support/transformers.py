"""Small transformers, laid out node by node as litert-torch exports them from PyTorch.

A seed gives the same real weights in every form, which are then stored as `weights` says.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from flatbuffers import flexbuffers

from litelower_models.builder import Builder
from litelower_models.graph import Model

WEIGHTS = ("float32", "dynamic-int8", "dynamic-int4", "blockwise-int4", "weight-only-int8")
# "plain" has no composite, "norms" has `odml.rms_norm` as the exporter's default does, and
# "composites" adds `odml.cache_update` and `odml.sdpa_transposed`, with a mask of bools.
FORMS = ("plain", "norms", "composites")
BLOCK = 32
HIDDEN = -1e30  # what a mask of floats adds to a slot that it hides


class Wire(NamedTuple):
    index: int
    shape: tuple
    type: str = "float32"


class Layers:
    """Adds nodes to one subgraph. Those of one model share `stored`, and so their buffers."""

    def __init__(self, builder, weights="float32", seed=0, stored=None):
        assert weights in WEIGHTS
        self.b, self.weights, self.seed = builder, weights, seed
        self.stored = {} if stored is None else stored
        self._matrices = {}

    def input(self, name, shape, type="float32"):
        return Wire(self.b.input(shape, type, name=name), tuple(shape), type)

    def finish(self, key, outputs):
        for name, wire in outputs.items():
            self.b.graph.tensors[wire.index].name = name
        self.b.graph.outputs = tuple(wire.index for wire in outputs.values())
        if key:
            self.b.signature(key)

    def constant(self, values, type="float32"):
        return Wire(self.b.constant(values, type), np.shape(values), type)

    def ints(self, values):
        return self.constant(np.array(values, np.int32), "int32")

    def random(self, name, shape, mean, spread):
        return np.random.default_rng([self.seed, *name.encode()]).normal(mean, spread, shape)

    def vector(self, name, size, mean=0.0):
        return self.constant(self.random(name, size, mean, 0.1))

    def node(self, op, inputs, shape, options=None, type=None, **fields):
        type = type or inputs[0].type
        out = Wire(self.b.tensor(shape, type), tuple(shape), type)
        self.b.node(op, [x and x.index for x in inputs], [out.index], options, **fields)
        return out

    def each(self, op, *inputs, type=None):
        """An elementwise node, whose Python numbers become constants."""
        wires = [x if isinstance(x, Wire) else self.constant(x) for x in inputs]
        options = f"{op.title()}Options" if op in ("ADD", "SUB", "MUL", "DIV") else None
        return self.node(op, wires, np.broadcast_shapes(*(x.shape for x in wires)), options, type)

    def reshape(self, x, *shape):
        return self.node("RESHAPE", [x, self.ints(shape)], shape)

    def transpose(self, x, *order):
        shape = [x.shape[axis] for axis in order]
        if [axis for axis in order if x.shape[axis] > 1] == sorted(
            axis for axis in order if x.shape[axis] > 1
        ):
            return self.reshape(x, *shape)  # as the converter does where no element moves
        return self.node("TRANSPOSE", [x, self.ints(order)], shape)

    def slice(self, x, start, size):
        """A stretch of the last axis."""
        begin, shape = [0] * (len(x.shape) - 1) + [start], (*x.shape[:-1], size)
        return self.node("SLICE", [x, self.ints(begin), self.ints(shape)], shape)

    def join(self, parts, axis):
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.node("CONCATENATION", parts, shape, "ConcatenationOptions", axis=axis)

    def mean(self, x, *axes):
        shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
        return self.node("MEAN", [x, self.ints(axes)], shape, "ReducerOptions")

    def product(self, x, y, adj_y=False):
        shape = (*x.shape[:-1], y.shape[-2 if adj_y else -1])
        return self.node("BATCH_MATMUL", [x, y], shape, "BatchMatMulOptions", adj_y=adj_y)

    def softmax(self, x):
        return self.node("SOFTMAX", [x], x.shape, "SoftmaxOptions", beta=1.0)

    def update(self, cache, fresh, start):
        return self.node("DYNAMIC_UPDATE_SLICE", [cache, fresh, start], cache.shape)

    def matrix(self, name, rows, depth):
        if name not in self._matrices:
            self._matrices[name] = self._matrix(name, (rows, depth))
        return self._matrices[name]

    def _matrix(self, name, shape):
        real = self.random(name, shape, 0, 1 / math.sqrt(shape[1]))
        type = self.weights.rpartition("-")[2]
        if type == "float32":
            index = self.b.constant(real, type, name=name)
        else:
            in_blocks = self.weights == "blockwise-int4"
            groups = real.reshape(shape[0], -1, BLOCK if in_blocks else shape[1])
            scales = np.abs(groups).max(-1) / (7 if type == "int4" else 127)
            steps = (groups / scales[..., None]).round().reshape(shape)
            index = self.b.constant(steps, type, name=name, scale=scales[:, 0])
            if in_blocks:
                self.b.quantize_in_blocks(index, scales)
                table = self.b.graph.tensors[-1]
                table.data = self.stored.setdefault(f"{name} scales", table.data)
        tensor = self.b.graph.tensors[index]
        tensor.data = self.stored.setdefault(name, tensor.data)
        wire = Wire(index, shape, type)
        if self.weights == "weight-only-int8":
            return self.node("DEQUANTIZE", [wire], shape, type="float32")
        return wire

    def dense(self, x, name, units, bias=False):
        inputs = [x, self.matrix(name, units, x.shape[-1])]
        inputs.append(self.vector(f"{name} bias", units) if bias else None)
        shape = (*x.shape[:-1], units)
        return self.node(
            "FULLY_CONNECTED", inputs, shape, "FullyConnectedOptions", keep_num_dims=True
        )

    def embed(self, tokens, vocabulary, width):
        count = tokens.shape[1]
        inputs = [self.reshape(tokens, count), self.matrix("embedding", vocabulary, width)]
        rows = self.node("EMBEDDING_LOOKUP", inputs, (count, width), type="float32")
        return self.reshape(rows, 1, count, width)

    def composite(self, name, body, inputs, **attributes):
        """A composite node, and a subgraph for what `body(layers, *inputs)` returns."""
        inner = Layers(self.b.subgraph(f"{name}.impl"))
        results = body(inner, *(inner.input(f"arg{i}", *x[1:]) for i, x in enumerate(inputs)))
        inner.finish(None, {f"result{i}": x for i, x in enumerate(results)})
        outputs = [Wire(self.b.tensor(x.shape, x.type), *x[1:]) for x in results]
        self.b.node(
            "STABLEHLO_COMPOSITE",
            [x.index for x in inputs],
            [x.index for x in outputs],
            "StableHLOCompositeOptions",
            name=name,
            decomposition_subgraph_index=inner.b.index,
            composite_attributes=tuple(flexbuffers.Dumps(attributes)),
        )
        return outputs

    def layer_norm(self, x, name):
        _, count, width = x.shape
        mean = self.mean(x, 0, 2)
        squares = self.each("SQUARED_DIFFERENCE", x, self.reshape(mean, 1, count, 1))
        scale = self.each("RSQRT", self.each("ADD", self.mean(squares, 0, 2), 1e-12))
        shift = self.each("SUB", 0.0, self.each("MUL", scale, mean))
        x = self.each("MUL", x, self.reshape(scale, 1, count, 1))
        x = self.each("ADD", x, self.reshape(shift, 1, count, 1))
        x = self.each("MUL", x, self.vector(f"{name} gain", width, 1.0))
        return self.each("ADD", x, self.vector(f"{name} shift", width))


@dataclass(frozen=True)
class Encoder:
    """Like BERT: `input_ids` and `attention_mask` give `hidden`."""

    weights: str = "float32"
    length: int = 24
    width: int = 64
    heads: int = 4
    inner: int = 128
    layers: int = 2
    vocabulary: int = 96
    seed: int = 0

    def build(self):
        g, length = Layers(Builder(), self.weights, self.seed), self.length
        tokens = g.input("input_ids", (1, length), "int32")
        present = g.input("attention_mask", (1, length), "int32")
        present = g.reshape(g.each("CAST", present, type="bool"), 1, 1, 1, length)
        visible = g.each("LOGICAL_AND", g.constant(np.ones((1, 1, length, 1)), "bool"), present)
        mask = g.each("SELECT_V2", visible, 0.0, -np.inf, type="float32")
        x = g.embed(tokens, self.vocabulary, self.width)
        x = g.layer_norm(g.each("ADD", x, g.random("places", x.shape, 0, 0.1)), "first")
        for layer in range(self.layers):
            x = g.layer_norm(g.each("ADD", self._attend(g, x, mask, layer), x), f"{layer} a")
            wide = g.dense(x, f"{layer} up", self.inner, bias=True)
            wide = g.node("GELU", [wide], wide.shape, "GeluOptions")
            narrow = g.dense(wide, f"{layer} down", self.width, bias=True)
            x = g.layer_norm(g.each("ADD", narrow, x), f"{layer} b")
        g.finish("serving_default", {"hidden": x})
        return g.b.build()

    def _attend(self, g, x, mask, layer):
        length, heads, size = self.length, self.heads, self.width // self.heads

        def project(name, *order):
            rows = g.dense(x, f"{layer} {name}", self.width, bias=True)
            moved = g.transpose(g.reshape(rows, 1, length, heads, size), *order)
            return g.reshape(moved, *moved.shape[1:])

        scores = g.product(project("q", 0, 2, 1, 3), project("k", 0, 2, 3, 1))
        shares = g.reshape(g.softmax(g.each("ADD", scores, mask)), heads, length, length)
        mixed = g.reshape(g.product(shares, project("v", 0, 2, 1, 3)), 1, heads, length, size)
        rows = g.reshape(g.transpose(mixed, 0, 2, 1, 3), length, self.width)
        return g.dense(rows, f"{layer} o", self.width, bias=True)

    def inputs(self, used=None, seed=0):
        """Random tokens, of which the first `used` are not padding."""
        tokens = np.random.default_rng(seed).integers(0, self.vocabulary, (1, self.length))
        mask = np.arange(self.length)[None] < (used or self.length * 2 // 3)
        return {"input_ids": tokens.astype(np.int32), "attention_mask": mask.astype(np.int32)}


@dataclass(frozen=True)
class Decoder:
    """Like Llama: the signatures `prefill_N` and `decode`, which pass a cache through."""

    weights: str = "float32"
    form: str = "norms"
    prefills: tuple = (8,)
    slots: int = 64
    heads: int = 6
    groups: int = 2  # heads of keys and values
    head_size: int = 16
    inner: int = 128
    layers: int = 2
    vocabulary: int = 96
    seed: int = 0
    has_mask: bool = True  # the older generative API makes its mask from the positions
    has_embedder: bool = True  # without, it takes `embeddings`, as from `build_embedder`
    prefill_has_logits: bool = True

    @property
    def width(self):
        return self.heads * self.head_size

    @property
    def lengths(self):
        return {f"prefill_{length}": length for length in self.prefills} | {"decode": 1}

    def build(self):
        assert self.form in FORMS
        model, stored = Model(), {}
        builders = {key: Builder(model, key) for key in self.lengths}
        for key, builder in builders.items():
            self._signature(Layers(builder, self.weights, self.seed, stored), key)
        return builders["decode"].build()

    def build_embedder(self):
        g = Layers(Builder(), self.weights, self.seed)
        tokens = g.input("token_ids", (1, 1), "int32")
        g.finish("embedder", {"embeddings": g.embed(tokens, self.vocabulary, self.width)})
        return g.b.build()

    def empty_cache(self):
        keys = (1, self.groups, self.slots, self.head_size)
        shapes = {"k": keys, "v": (*keys[:2], keys[3], keys[2])}
        return {
            f"kv_cache_{kind}_{layer}": np.zeros(shape, np.float32)
            for layer in range(self.layers)
            for kind, shape in shapes.items()
        }

    def inputs(self, key, tokens, start=0):
        """All that the signature takes but the cache, for `tokens` from position `start`."""
        length = self.lengths[key]
        positions = np.arange(start, start + length, dtype=np.int32)
        padded = np.zeros((1, length), np.int32)
        padded[0, : len(tokens)] = tokens
        inputs = {"tokens": padded, "input_pos": positions}
        visible = (np.arange(self.slots) <= positions[:, None])[None, None]
        if self.form == "composites":
            bounds = [start, start + length, start + length, 0, 0, 0, 0]
            return inputs | {"mask": visible, "param_tensor": np.int32(bounds).reshape(1, 1, 1, 7)}
        mask = np.where(visible, 0, HIDDEN).astype(np.float32)
        return inputs | ({"mask": mask} if self.has_mask else {})

    def _signature(self, g, key):
        length, is_fused = self.lengths[key], self.form == "composites"
        if self.has_embedder:
            x = g.embed(g.input("tokens", (1, length), "int32"), self.vocabulary, self.width)
        else:
            x = g.input("embeddings", (1, length, self.width))
        positions = g.input("input_pos", (length,), "int32")
        if self.has_mask:
            mask = g.input("mask", (1, 1, length, self.slots), "bool" if is_fused else "float32")
        else:
            table = g.constant(np.where(np.tri(self.slots), 0, HIDDEN)[None, None])
            shape = (1, 1, length, self.slots)
            mask = g.node("GATHER", [table, positions], shape, "GatherOptions", axis=2)
        bounds = g.input("param_tensor", (1, 1, 1, 7), "int32") if is_fused else None
        cache = {name: g.input(name, array.shape) for name, array in self.empty_cache().items()}
        rotate, starts = self._rotation(g, positions), self._starts(g, positions)
        if not is_fused:
            mask = g.join([mask] * (self.heads // self.groups), 2)
        for layer in range(self.layers):
            names = f"kv_cache_k_{layer}", f"kv_cache_v_{layer}"
            normal = self._norm(g, x, f"{layer} a")
            q = rotate(self._heads(g, normal, f"{layer} q", self.heads, 0, 2, 1, 3))
            k = rotate(self._heads(g, normal, f"{layer} k", self.groups, 0, 2, 1, 3))
            order = (0, 2, 1, 3) if is_fused else (0, 2, 3, 1)
            v = self._heads(g, normal, f"{layer} v", self.groups, *order)
            q, old = g.each("MUL", q, self.head_size**-0.5), [cache[name] for name in names]
            if is_fused:
                new = g.composite(
                    "odml.cache_update", _cache_update, [k, v, bounds, *old, *starts],
                    cache_size=self.slots, head_size=self.head_size, is_ring_buffer=False,
                    kv_cache_batch_size=self.groups,
                )  # fmt: skip
                (mixed,) = g.composite(
                    "odml.sdpa_transposed", _attention_by_bools, [q, *new, mask, bounds],
                    from_cache_update=True, is_causal=True, k_ts_idx=2, v_ts_idx=3,
                )  # fmt: skip
            else:
                new = [g.update(*each) for each in zip(old, (k, v), starts, strict=True)]
                mixed = _attention(g, q, *new, lambda scores: g.each("ADD", scores, mask))
            cache |= zip(names, new, strict=True)
            rows = g.reshape(g.transpose(mixed, 0, 2, 1, 3), 1, length, self.width)
            x = g.each("ADD", x, g.dense(rows, f"{layer} o", self.width))
            normal = self._norm(g, x, f"{layer} b")
            gate = g.dense(normal, f"{layer} gate", self.inner)
            gate = g.each("MUL", gate, g.each("LOGISTIC", gate))
            wide = g.each("MUL", gate, g.dense(normal, f"{layer} up", self.inner))
            x = g.each("ADD", x, g.dense(wide, f"{layer} down", self.width))
        if key == "decode" or self.prefill_has_logits:
            cache["logits"] = g.dense(self._norm(g, x, "last"), "embedding", self.vocabulary)
        g.finish(key, cache)

    def _norm(self, g, x, name):
        inputs = [x, g.vector(f"{name} gain", self.width, 1.0)]
        if self.form == "plain":
            return _rms_norm(g, *inputs)[0]
        return g.composite("odml.rms_norm", _rms_norm, inputs, epsilon=1e-5)[0]

    def _heads(self, g, x, name, count, *order):
        rows = g.dense(x, name, count * self.head_size)
        return g.transpose(g.reshape(rows, 1, x.shape[1], count, self.head_size), *order)

    def _rotation(self, g, positions):
        half = self.head_size // 2
        places = g.each("CAST", g.reshape(positions, 1, *positions.shape, 1), type="float32")
        angles = g.each("MUL", places, 1e4 ** -(np.arange(half) / half)[None, None])
        angles = g.join([angles, angles], 2)
        cosine, sine = g.each("COS", angles), g.each("SIN", angles)

        def rotate(x):
            straight = g.each("MUL", x, cosine)
            low, high = g.slice(x, 0, half), g.slice(x, half, half)
            turned = g.join([g.each("MUL", high, -1.0), low], 3)
            return g.each("ADD", straight, g.each("MUL", turned, sine))

        return rotate

    def _starts(self, g, positions):
        """Where the new keys and the new values go."""
        first = positions if positions.shape == (1,) else g.slice(positions, 0, 1)
        if self.form == "composites":
            zero = g.ints([0])
            return [g.join([zero, zero, *last], 0) for last in ((first, zero), (zero, first))]
        first, zero = g.reshape(first), g.ints(0)
        return [
            g.node("PACK", [zero, zero, *last], (4,), "PackOptions", values_count=4)
            for last in ((first, zero), (zero, first))
        ]


def _rms_norm(g, x, gain):
    mean = g.each("ADD", g.mean(g.each("MUL", x, x), 2), 1e-5)
    scale = g.each("RSQRT", g.reshape(mean, *mean.shape, 1))
    return [g.each("MUL", g.each("MUL", x, scale), gain)]


def _cache_update(g, k, v, _bounds, keys, values, key_start, value_start):
    return [g.update(keys, k, key_start), g.update(values, g.transpose(v, 0, 1, 3, 2), value_start)]


def _attention(g, q, keys, values, hide):
    """The heads of a group are stacked as rows, so that keys and values are not repeated."""
    _, heads, length, size = q.shape
    groups = keys.shape[1]
    scores = g.product(g.reshape(q, 1, groups, heads // groups * length, size), keys, adj_y=True)
    return g.reshape(g.product(g.softmax(hide(scores)), values, adj_y=True), *q.shape)


def _attention_by_bools(g, q, keys, values, mask, _bounds):
    def hide(scores):
        stacked = g.join([g.each("CAST", mask, type="float32")] * (q.shape[1] // keys.shape[1]), 1)
        visible = g.reshape(g.each("NOT_EQUAL", stacked, 0.0, type="bool"), 1, 1, *scores.shape[2:])
        return g.each("SELECT_V2", visible, scores, -1e4, type="float32")

    return [_attention(g, q, keys, values, hide)]

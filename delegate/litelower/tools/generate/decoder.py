"""Feed tokens through a model's `prefill` and `decode` signatures, with its cache in place."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from litelower.compiled_model import CompiledModel, CpuOptions, Options, TensorBuffer
from litelower.loading import load
from litelower.planning.registry import Backends
from litelower_lowering.execution.alignment import aligned_zeros
from litelower_models.diagnostics import brackets, printable
from litelower_models.format.bundle import Bundle
from litelower_models.format.reader import read_bundled_model
from litelower_models.format.storage import dtype_of
from litelower_models.graph import Array, Model, Shape, Signature, Tensor

DECODE = "decode"

# Inputs that another model of the bundle makes from the tokens, and that model's role.
_EMBEDDERS = {"embeddings": "embedder", "per_layer_embeddings": "per_layer_embedder"}
_KNOWN_INPUTS = ("tokens", "input_pos", "mask", "param_tensor", *_EMBEDDERS)
_OPEN_PREFILL, _OPEN_SLOTS = 128, 4096  # for a model that leaves those sizes open
_TOKENS_FOR_A_CALL = 12  # reading the weights once takes as long as computing about so many


def check_is_decoder(model: Model) -> None:
    if not any(each.key == DECODE and "logits" in each.outputs for each in model.signatures):
        raise ValueError(
            printable(
                "this is not a language model: it has no signature `decode` with an output "
                f"`logits`; its signatures are {[each.key for each in model.signatures]}"
            )
        )


class TokenDecoder:
    """Raises ValueError for a model that is not laid out as litert-torch exports decoders."""

    def __init__(
        self,
        model: Model,
        bundle: Bundle | None = None,
        most_tokens: int | None = None,
        *,
        backends: Backends | None = None,
        num_threads: int = 1,
    ) -> None:
        check_is_decoder(model)
        signatures = {each.key: each for each in model.signatures}
        options = Options(cpu_options=CpuOptions(num_threads=num_threads))
        self._compiled = CompiledModel(model, options=options, backends=backends)
        keys = [DECODE, *(key for key in signatures if re.fullmatch(r"prefill(_\d+)?", key))]
        for key in keys:
            self._compiled.get_input_tensor_details(key)  # which raises for a bad signature
        self._tensors = {key: _inputs(model, signatures[key]) for key in keys}
        decode = self._tensors[DECODE]
        state = {name: decode[name] for name in decode if name in signatures[DECODE].outputs}
        _check_inputs(self._tensors, state)
        self.slots = _slots(model, decode, state, most_tokens)
        self.position = 0
        self._lengths = {key: _length(self._tensors[key], self.slots) for key in keys}
        for key in keys:
            for name, tensor in self._tensors[key].items():
                if (shape := self._shape(key, name, tensor)) != tensor.shape:
                    self._compiled.resize_input_tensor_by_name(key, name, shape)
        self._cache = {
            name: _zeros(self._shape(DECODE, name, tensor), tensor.type)
            for name, tensor in state.items()
        }
        self._buffers = {n: TensorBuffer.create_from_host_memory(x) for n, x in self._cache.items()}
        # Slots that padding fills are hidden until they are written again. Other state keeps it.
        self._may_pad = all(
            re.search(r"(^|_)[kv]_\d+$", name) and self.slots in array.shape
            for name, array in self._cache.items()
        )
        self._embedders = {
            name: _embedder(bundle, role, backends)
            for name, role in _EMBEDDERS.items()
            if name in decode
        }
        self._vocabulary = self._compiled.get_output_tensor_details(DECODE)["logits"]["shape"][-1]
        self._feeds: dict[str, _Feed] = {}

    def check(self, prompt: Sequence[int]) -> None:
        if not prompt:
            raise ValueError("the prompt is empty")
        if len(prompt) > self.slots:
            raise ValueError(
                f"the prompt has {len(prompt)} tokens, but the model's cache holds {self.slots} "
                "for the prompt and the reply together; shorten the prompt, or export the model "
                "with a longer cache"
            )
        if strays := [token for token in prompt if not 0 <= token < self._vocabulary]:
            raise ValueError(
                f"the tokenizer gives the token {strays[0]}, but the model has only "
                f"{self._vocabulary}; it is another model's tokenizer"
            )

    def prepare(self, count: int) -> None:
        """Compile what `begin` needs for that many tokens, and what `step` needs."""
        for key in (*(key for key, _ in self.chunks(count)), DECODE):
            self._feed(key)

    def begin(self, tokens: Sequence[int]) -> None:
        """Make the cache hold these tokens alone."""
        if self.position:
            for array in self._cache.values():
                array.fill(0)
        self.position = max(len(tokens), 1)  # so that the cache is cleared after an interruption
        for key, start in self.chunks(len(tokens)):
            self._feed(key).run(tokens[start : start + self._lengths[key]], start)
        self.position = len(tokens)

    def step(self, token: int) -> Array:
        """The logits after one more token. The next step overwrites them."""
        feed = self._feed(DECODE)
        self.position += 1
        feed.run([token], self.position - 1)
        return feed.outputs["logits"].reshape(-1)

    def chunks(self, count: int) -> list[tuple[str, int]]:
        """The signatures that take `count` tokens soonest, and where each starts."""
        chunks, done = [], 0
        while (left := count - done) > 0:
            most = self.slots if self._may_pad else left
            costs = {
                key: math.ceil(left / length) * (length + _TOKENS_FOR_A_CALL)
                for key, length in self._lengths.items()
                if length <= most
            }
            key = min(costs, key=costs.__getitem__)
            # An update past the cache's end would be moved back, so earlier tokens go in again.
            start = min(done, self.slots - self._lengths[key])
            chunks.append((key, start))
            done = start + self._lengths[key]
        return chunks

    def _shape(self, key: str, name: str, tensor: Tensor) -> Shape:
        """An input's shape, with a size for each open dimension."""
        sizes = tensor.shape_signature or tensor.shape
        fills = [self._lengths[key] if name in _KNOWN_INPUTS else self.slots] * len(sizes)
        if name == "mask":
            fills[-1] = self.slots
        return tuple(fill if size == -1 else size for size, fill in zip(sizes, fills, strict=True))

    def _feed(self, key: str) -> _Feed:
        if key not in self._feeds:
            self._feeds[key] = _Feed(self._compiled, key, self._buffers, self._embedders)
        return self._feeds[key]


class _Feed:
    """One signature, with arrays for all that it takes and gives besides the cache."""

    def __init__(
        self,
        model: CompiledModel,
        key: str,
        cache: dict[str, TensorBuffer],
        embedders: dict[str, Callable[[int], Array]],
    ) -> None:
        sides = model.get_input_tensor_details(key), model.get_output_tensor_details(key)
        self.inputs, self.outputs = (
            {n: _zeros(each["shape"], each["dtype"]) for n, each in side.items() if n not in cache}
            for side in sides
        )
        self._model, self._key, self._embedders = model, key, embedders
        self._maps = [
            cache | {name: TensorBuffer.create_from_host_memory(x) for name, x in arrays.items()}
            for arrays in (self.inputs, self.outputs)
        ]
        model.compile(key)

    def run(self, tokens: Sequence[int], start: int) -> None:
        inputs, end = self.inputs, start + self.inputs["input_pos"].size
        positions = np.arange(start, end)
        inputs["input_pos"].flat[:] = positions
        if (given := inputs.get("tokens")) is not None:
            given.flat[:] = [*tokens, *[0] * (given.size - len(tokens))]
        for name, embed in self._embedders.items():
            rows = inputs[name].reshape(len(positions), -1)
            rows[len(tokens) :] = 0
            for row, token in zip(rows, tokens, strict=False):
                row[:] = embed(token).reshape(-1)
        if (mask := inputs.get("mask")) is not None:
            visible = np.arange(mask.shape[-1]) <= positions[:, None]
            mask[...] = (
                visible if mask.dtype == bool else np.where(visible, *_mask_values(mask.dtype))
            )
        if (bounds := inputs.get("param_tensor")) is not None:
            bounds.flat[:3] = start, end, end
        self._model.run_by_name(self._key, *self._maps)


@cache
def _mask_values(dtype: np.dtype[np.floating]) -> Array:
    """What to add to a score that is seen, and to one that is hidden. Sums must stay finite."""
    return np.array([0, -3e4 if dtype == np.float16 else -1e30], dtype)


def _zeros(shape: Sequence[int], type: str) -> Array:
    dtype = dtype_of(type)
    return aligned_zeros(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def _inputs(model: Model, signature: Signature) -> dict[str, Tensor]:
    tensors = model.subgraphs[signature.subgraph].tensors
    return {name: tensors[index] for name, index in signature.inputs.items()}


def _length(inputs: dict[str, Tensor], slots: int = _OPEN_SLOTS) -> int:
    positions = inputs["input_pos"]
    is_open = -1 in (positions.shape_signature or ())
    return min(_OPEN_PREFILL, slots) if is_open else math.prod(positions.shape)


def _check_inputs(signatures: dict[str, dict[str, Tensor]], state: dict[str, Tensor]) -> None:
    for key, inputs in signatures.items():
        problem, words = "", inputs.get("tokens") or inputs.get("embeddings")
        if unknown := [name for name in inputs if name not in (*_KNOWN_INPUTS, *state)]:
            problem = f"takes {unknown}, which litelower does not know how to fill"
        elif words is None or "input_pos" not in inputs or not state.keys() <= inputs.keys():
            problem = "must take `tokens` or `embeddings`, `input_pos`, and the cache"
        elif words.shape[:1] != (1,) or not _length(inputs):
            problem = f"takes {brackets(words.shape)}, and not one sequence of tokens"
        elif key == DECODE and (_length(inputs) != 1 or not state):
            problem = "must take one token, and return its cache under the same names"
        if problem:
            raise ValueError(printable(f"the signature `{key}` {problem}"))


def _slots(
    model: Model, inputs: dict[str, Tensor], state: dict[str, Tensor], most_tokens: int | None
) -> int:
    """How many tokens the cache holds."""
    if mask := inputs.get("mask"):
        slots = (mask.shape_signature or mask.shape)[-1]
        return (most_tokens or _OPEN_SLOTS) if slots == -1 else slots
    # Without a mask, it is the axis along which a step updates a part of the cache.
    shapes, found = {tensor.shape for tensor in state.values()}, []
    for graph in model.subgraphs:
        for node in graph.nodes:
            if node.op == "DYNAMIC_UPDATE_SLICE" and len(node.inputs) == 3:
                whole, part = (graph.tensors[index].shape for index in node.inputs[:2])
                sizes = zip(whole, part, strict=False) if whole in shapes else ()
                found += [size for size, written in sizes if written < size]
    if not found and not most_tokens:
        raise ValueError("the model has no mask, and nothing else shows the length of its cache")
    return max(found, default=most_tokens or 0)


def _embedder(
    bundle: Bundle | None, role: str, backends: Backends | None
) -> Callable[[int], Array]:
    """From a token to its row, through the signature that takes one."""
    if bundle is None or role not in bundle.roles:
        raise ValueError(f"the model takes embeddings, so it needs a bundle with its {role}")
    model = read_bundled_model(bundle, role)
    loaded = load(model, backends)
    keys = [
        each.key
        for each in model.signatures
        if [math.prod(tensor.shape) for tensor in _inputs(model, each).values()] == [1]
    ]
    if model.signatures and not keys:
        raise ValueError(f"the bundle's {role} has no signature for one token")
    function = loaded.signature(keys[0]) if keys else loaded
    (port,) = function.inputs.values()
    return lambda token: function(np.full(port.shape, token, port.dtype))[0]

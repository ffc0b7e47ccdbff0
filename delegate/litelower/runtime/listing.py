"""A model's signatures as LiteRT's CompiledModel lists them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from litelower.planning.plan import check_signature_names
from litelower.runtime.tensor_buffer import TensorBuffer, is_bufferable
from litelower_models.graph import Model, Shape, Signature, Tensor

_UNNAMED = "<placeholder signature>"  # what LiteRT calls the main graph of a model that has none


@dataclass(frozen=True)
class ListedPorts:
    """A signature's inputs or outputs, in the subgraph's order."""

    word: str
    names: list[str]
    indices: tuple[int, ...]

    def position(self, key: int | str) -> int:
        if isinstance(key, str):
            if key not in self.names:
                raise RuntimeError(f"{self.word} tensor not found: {key}; there are {self.names}")
            return self.names.index(key)
        if not 0 <= key < len(self.names):
            raise RuntimeError(f"{self.word} index out of range: {key} of {len(self.names)}")
        return key

    def in_order(self, given: Mapping[str, TensorBuffer]) -> list[TensorBuffer]:
        if missing := [name for name in self.names if name not in given]:
            word = self.word.lower()
            raise RuntimeError(f"The given map is missing some {word} TensorBuffers: {missing}")
        return [given[name] for name in self.names]


class ListedSignature:
    """A signature as LiteRT lists it."""

    def __init__(self, model: Model, signature: Signature) -> None:
        self.key, self.subgraph = signature.key, signature.subgraph
        self.faults = check_signature_names(model, signature)
        graph = model.subgraphs[0 if self.faults else signature.subgraph]
        self.tensors = graph.tensors
        ports = (*graph.inputs, *graph.outputs)
        self.has_stray_ports = not all(0 <= index < len(graph.tensors) for index in ports)

        def side(word: str, indices: tuple[int, ...], aliases: dict[str, int]) -> ListedPorts:
            by_index: dict[int, list[str]] = {}
            for name, index in reversed(aliases.items()):
                by_index.setdefault(index, []).append(name)
            own = {i: graph.tensors[i].name for i in indices if 0 <= i < len(graph.tensors)}
            names = [by_index[i].pop() if by_index.get(i) else own.get(i, "") for i in indices]
            return ListedPorts(word, list(aliases) if self.faults else names, indices)

        self.inputs = side("Input", graph.inputs, signature.inputs)
        self.outputs = side("Output", graph.outputs, signature.outputs)

    def is_ready_to_compile(self) -> bool:
        """Whether it can be run on buffers, at sizes that are already known."""
        if self.faults or self.has_stray_ports:
            return False
        ports = (*self.inputs.indices, *self.outputs.indices)
        is_open = any(-1 in size_pattern(self.tensors[index]) for index in self.inputs.indices)
        return not is_open and all(is_bufferable(self.tensors[index].type) for index in ports)

    def listing(self) -> dict[str, list[str]]:
        return {"inputs": list(self.inputs.names), "outputs": list(self.outputs.names)}


def list_signatures(model: Model) -> list[ListedSignature]:
    signatures = model.signatures or [Signature(_UNNAMED, 0, {}, {})]
    return [ListedSignature(model, signature) for signature in signatures]


def size_pattern(tensor: Tensor) -> Shape:
    return tensor.shape_signature or tensor.shape

"""The arena that TFLite Micro lays out for a model: tensors at its head, records at its tail.

Sizes are those of the reference kernels with 64-bit pointers, so a 32-bit chip's tail is smaller.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from litelower_lowering.targets.micro.memory import aligned, kernel_memory, tensor_bytes
from litelower_models.format.calls import called_subgraphs
from litelower_models.graph import Model, Node, Tensor

OFFLINE_PLAN = "OfflineMemoryAllocation"

_FIXED_BYTES = 464  # the allocators and the planner
_SUBGRAPH_BYTES, _TENSOR_BYTES, _NODE_BYTES, _POINTER_BYTES = 16, 24, 64, 8
_FULL_TENSOR_BYTES, _QUANTIZATION_BYTES = 64, 24  # as the caller and `Prepare` see a tensor
_VARIABLES_BYTES, _VARIABLE_BYTES = 16, 40
# While it plans: for each tensor, for each one that it places, and for each scratch request.
_LIFETIME_BYTES, _PLACEMENT_BYTES, _REQUEST_BYTES, _SPARE_REQUESTS = 32, 40, 16, 12
_NEVER = -1
_SPAN = 32  # of the moments that share a list of placed blocks


@dataclass(frozen=True)
class ArenaTensor:
    subgraph: int
    tensor: int | None  # None for a kernel's scratch space
    name: str
    bytes: int


@dataclass(frozen=True)
class Arena:
    head: int  # activations and scratch space, which share memory over time
    tail: int  # what stays: state, and a record for each tensor and node
    to_allocate: int  # enough also for what `AllocateTensors` needs only while it works
    peak_node: tuple[int, int] | None  # the subgraph and the node at which most is alive
    alive: tuple[ArenaTensor, ...]  # then, the largest first

    @property
    def total(self) -> int:
        return self.head + self.tail


@dataclass(eq=False)
class _Block:
    content: ArenaTensor
    first: int = _NEVER
    last: int = _NEVER
    offset: int = -1

    @property
    def size(self) -> int:
        return aligned(self.content.bytes)


def offline_offsets(model: Model) -> list[int] | None:
    """The places that a tool chose for the tensors of all subgraphs; -1 leaves one to Micro."""
    if (stored := model.metadata.get(OFFLINE_PLAN)) is None:
        return None
    words = np.frombuffer(stored[: stored.size // 4 * 4].tobytes(), "<i4").tolist()
    return words[3 : 3 + words[2]] if len(words) > 2 else []


def plan_arena(model: Model, unread: Container[tuple[int, int | None]] = ()) -> Arena:
    """From the declared shapes, as Micro infers none. `unread` constants get a place too."""
    timeline = _Timeline(model)
    blocks = timeline.blocks(unread)
    head = _place(blocks)
    tail = aligned(timeline.state_bytes + sum(_records(model)) + timeline.kernel_bytes)
    requests = len(timeline.scratch)
    planning = _LIFETIME_BYTES * (sum(map(len, timeline.tensors)) + requests)
    planning += _PLACEMENT_BYTES * len(blocks) + _POINTER_BYTES * len(model.subgraphs)
    working = max([planning, *_preparing(model)]) + _REQUEST_BYTES * (requests + _SPARE_REQUESTS)
    moment = _fullest(blocks, len(timeline.nodes))
    alive = (block.content for block in blocks if block.first <= moment <= block.last)
    return Arena(
        head,
        tail,
        aligned(max(head, working + 32) + tail + 16),  # the start of an array may be unaligned
        timeline.nodes[moment],
        tuple(sorted(alive, key=lambda content: -content.bytes)),
    )


def count_variables(model: Model) -> int:
    nodes = (node for graph in model.subgraphs for node in graph.nodes if node.op == "VAR_HANDLE")
    return len({_variable_name(node) for node in nodes})


def _variable_name(handle: Node) -> object:
    fields = handle.options.fields if handle.options else {}
    return fields.get("container") or "", fields.get("shared_name")


def _present(indices: Iterable[int], tensors: list[Tensor]) -> list[Tensor]:
    return [tensors[index] for index in indices if 0 <= index < len(tensors)]


def _full_tensor(tensor: Tensor) -> int:
    scales = tensor.quantization.scales.size if tensor.quantization else 0
    return _FULL_TENSOR_BYTES + (scales and aligned(_QUANTIZATION_BYTES + 4 + 4 * scales, 8))


def _preparing(model: Model) -> Iterator[int]:
    """A kernel's `Prepare` borrows a full record of each operand, up to three times over."""
    for graph in model.subgraphs:
        for node in graph.nodes:
            yield 3 * sum(map(_full_tensor, _present(node.inputs + node.outputs, graph.tensors)))


def _records(model: Model) -> Iterator[int]:
    yield _FIXED_BYTES
    sizes: dict[object, int] = {}
    for graph in model.subgraphs:
        yield _SUBGRAPH_BYTES + _TENSOR_BYTES * len(graph.tensors) + _NODE_BYTES * len(graph.nodes)
        handles = {n.outputs[:1]: _variable_name(n) for n in graph.nodes if n.op == "VAR_HANDLE"}
        for node in graph.nodes:
            if node.op == "ASSIGN_VARIABLE" and node.inputs[:1] in handles:
                for content in _present(node.inputs[1:], graph.tensors):
                    sizes.setdefault(handles[node.inputs[:1]], aligned(tensor_bytes(content)))
    if count := count_variables(model):
        yield _VARIABLES_BYTES + aligned(_VARIABLE_BYTES * count) + sum(sizes.values())
    for main in model.subgraphs[:1]:
        for ends in (main.inputs, main.outputs):
            yield aligned(_POINTER_BYTES * len(ends))
            yield from map(_full_tensor, _present(ends, main.tensors))


class _Timeline:
    """When each tensor is alive. A moment is one node, or the start of a subgraph."""

    def __init__(self, model: Model) -> None:
        self._model, self._entered = model, set[int]()
        self.nodes: list[tuple[int, int] | None] = [None]  # by moment
        self.tensors = [
            [_Block(ArenaTensor(g, i, t.name, tensor_bytes(t))) for i, t in enumerate(each.tensors)]
            for g, each in enumerate(model.subgraphs)
        ]
        self.scratch: dict[tuple[int, int, int], _Block] = {}
        self._scratch_of: defaultdict[tuple[int, int], list[_Block]] = defaultdict(list)
        self.kernel_bytes = 0
        for number, graph in enumerate(model.subgraphs):
            for position, node in enumerate(graph.nodes):
                kept, requests = kernel_memory(node, graph.tensors)
                self.kernel_bytes += kept + _POINTER_BYTES * len(requests)
                for size in requests:
                    name = f"scratch space of node {position} {node.op}"
                    block = _Block(ArenaTensor(number, None, name, size))
                    self.scratch[number, position, len(self.scratch)] = block
                    self._scratch_of[number, position].append(block)
        declared = [tensor for graph in model.subgraphs for tensor in graph.tensors]
        self._declared = list(zip(declared, (b for g in self.tensors for b in g), strict=True))
        if len(offsets := offline_offsets(model) or ()) == len(declared):
            for (_, block), offset in zip(self._declared, offsets, strict=True):
                block.offset = offset
        state = (b.size for t, b in self._declared if t.is_variable and b.offset < 0)
        self.state_bytes = sum(state)
        with suppress(RecursionError):  # calls that deep are refused by validation
            self._enter(0)

    def blocks(self, unread: Container[tuple[int, int | None]]) -> list[_Block]:
        def is_placed(tensor: Tensor, block: _Block) -> bool:
            if tensor.is_variable:
                return block.offset >= 0
            is_unread = (block.content.subgraph, block.content.tensor) in unread
            return block.size > 0 and (tensor.data is None or not tensor.data.size or is_unread)

        placed = (block for tensor, block in self._declared if is_placed(tensor, block))
        return [*placed, *self.scratch.values()]

    def _enter(self, number: int) -> None:
        if not 0 <= number < len(self.tensors):
            return
        graph, blocks = self._model.subgraphs[number], self.tensors[number]
        if number in self._entered:  # its blocks have been made, and must last until now
            return self._use(block for block in blocks if block.first != _NEVER)
        self._entered.add(number)

        def of(indices: Iterable[int]) -> list[_Block]:
            return [blocks[index] for index in indices if 0 <= index < len(blocks)]

        self._make(of(graph.inputs))
        for position, node in enumerate(graph.nodes):
            self.nodes.append((number, position))
            written = of(node.outputs) + self._scratch_of.get((number, position), [])
            self._make(written)
            if node.op in ("IF", "WHILE", "CALL_ONCE"):
                for called in called_subgraphs(node.options).values():
                    self.nodes.append((number, position))
                    self._enter(called if isinstance(called, int) else -1)
            self._use(of(node.inputs) + written)
        self._make(of(graph.outputs))

    def _make(self, blocks: list[_Block]) -> None:
        for block in blocks:
            if block.first == _NEVER:
                block.first = len(self.nodes) - 1
        self._use(blocks)

    def _use(self, blocks: Iterable[_Block]) -> None:
        for block in blocks:
            block.last = len(self.nodes) - 1


def _place(blocks: list[_Block]) -> int:
    """The largest first, and the later of equals, each in the lowest gap that stays free."""
    placed: defaultdict[int, list[_Block]] = defaultdict(list)
    for block in sorted(blocks, key=lambda b: math.inf if b.offset >= 0 else b.size)[::-1]:
        spans = [placed[span] for span in range(block.first // _SPAN, block.last // _SPAN + 1)]
        if block.offset < 0:
            taken = {
                (other.offset, other.offset + other.size)
                for span in spans
                for other in span
                if other.first <= block.last and block.first <= other.last
            }
            block.offset = 0
            for start, end in sorted(taken):
                if start - block.offset >= block.size:
                    break
                block.offset = max(block.offset, end)
        for span in spans:
            span.append(block)
    return max((block.offset + block.size for block in blocks), default=0)


def _fullest(blocks: list[_Block], moments: int) -> int:
    changes = [0] * (moments + 1)
    for block in blocks:
        changes[max(block.first, 0)] += block.size
        changes[block.last + 1] -= block.size
    totals = list(accumulate(changes))[:moments]
    return max(range(min(1, moments - 1), moments), key=totals.__getitem__)

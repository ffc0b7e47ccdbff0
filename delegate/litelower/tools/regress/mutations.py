"""The single corruptions that can be made to a model's nodes, as its schema suggests them."""

from __future__ import annotations

import math
import random
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers import flexbuffers

from litelower_lowering.ir.definition import INDEX, Operand, operators
from litelower_models.diagnostics import Fault, brackets
from litelower_models.format import schema, storage
from litelower_models.graph import Model, Node, Options, Tensor

_LONGEST_SHAPE_OPERAND = 32
_MOST_OTHER_ENUM_VALUES = 5
_UNKNOWN_ENUM_VALUE = 99
# The first is within the limits, so that it reaches the kernels.
_HUGE = (2**16 + 1, 2**31 - 1)
_HUGE_FLOAT = float(np.float32(3e38))
_INTEGER_TYPES = {*INDEX, "int8", "int16"}

_Corruptions = Iterator[tuple[str, Any]]  # each value with the kind of its corruption


@dataclass(frozen=True, eq=False)
class Mutation:
    subgraph: int
    node: int
    kind: str  # such as "zero", "off by one" or "missing table"
    description: str
    replacement: Node
    operand: Tensor | None = None  # a new tensor, so that other readers keep the old one

    def apply(self, model: Model) -> Model:
        """A model with this change. It shares all else with `model`."""
        graph = model.subgraphs[self.subgraph]
        graph = replace(graph, nodes=list(graph.nodes), tensors=list(graph.tensors))
        graph.nodes[self.node] = self.replacement
        graph.tensors += [self.operand] if self.operand else []
        subgraphs = list(model.subgraphs)
        subgraphs[self.subgraph] = graph
        return replace(model, subgraphs=subgraphs, source=None)


def list_mutations(model: Model, seed: int) -> list[Mutation]:
    """In the order of the nodes. The seed picks the tables and the elements of vectors."""
    rng, mutations = random.Random(seed), []
    for subgraph, graph in enumerate(model.subgraphs):
        for index, node in enumerate(graph.nodes):
            of_options = _custom_options if node.is_custom else _builtin_options
            mutations += [Mutation(subgraph, index, *each) for each in of_options(node, rng)]
            of_operands = _shape_operands(node, graph.tensors, rng)
            mutations += [Mutation(subgraph, index, *each) for each in of_operands]
    return mutations


def _corruptions(value: Any, rng: random.Random) -> _Corruptions:
    """Each differs from `value`, and from the others."""
    found: list[tuple[str, Any]] = []
    if isinstance(value, bool):
        found = [("flipped", not value)]
    elif isinstance(value, int):
        found = [("zero", 0), ("off by one", value + 1), ("off by one", value - 1)]
        found += [("negative", number) for number in (-1, -abs(value), -(2**31))]
        found += [("huge", number) for number in _HUGE]
    elif isinstance(value, float):
        found = [("zero", 0.0), ("off by one", float(np.float32(value + 1)))]
        found += [("negative", -abs(value) or -1.0), ("huge", _HUGE_FLOAT), ("huge", math.inf)]
        found += [("not a number", math.nan)]
    elif isinstance(value, str):
        found = [("wrong length", ""), ("wrong length", value + "x")]
    elif isinstance(value, tuple):
        lengths = [(), value[:-1], (*value, 1), (1,) * (9 - len(value)) + value]
        found = [("wrong length", vector) for vector in lengths]
        if value:
            at = rng.randrange(len(value))
            elements = _corruptions(value[at], rng)
            found += [(kind, (*value[:at], new, *value[at + 1 :])) for kind, new in elements]
    kinds = {new: kind for kind, new in reversed(found) if new != value}
    return ((kind, new) for new, kind in reversed(kinds.items()))


def _shown(value: Any) -> str:
    return brackets(value) if isinstance(value, tuple) else repr(value)


def _builtin_options(node: Node, rng: random.Random) -> Iterator[tuple[str, str, Node]]:
    options = node.options
    if options is not None:
        yield "missing table", f"{options.table} removed", replace(node, options=None)
    other = rng.choice([name for name in _tables() if not options or name != options.table])
    stranger = replace(node, options=schema.make_options(other))
    yield "other table", f"the options replaced by {other}", stranger
    if options is None or not options.fields:
        definition = operators().get((node.op, False))
        table = definition and definition.options
        table = table or node.op.title().replace("_", "") + "Options"
        if table not in _tables():
            return
        options = schema.make_options(table)
    for field, old in options.fields.items():
        for kind, new in _field_corruptions(options.table, field, old, rng):
            if _can_be_stored(options.table, field, new):
                changed = Options(options.table, options.fields | {field: new})
                description = f"{field} {_shown(old)} -> {_shown(new)}"
                yield kind, description, replace(node, options=changed)


def _field_corruptions(table: str, field: str, old: Any, rng: random.Random) -> _Corruptions:
    if (enum := schema.field_enum(table, field)) is None:
        yield from _corruptions(() if old is None else old, rng)
        return
    others = [number for number in schema.enum_names(enum) if number != old]
    for number in rng.sample(others, min(len(others), _MOST_OTHER_ENUM_VALUES)):
        yield "other enum", number
    yield from (("unknown enum", number) for number in (-1, _UNKNOWN_ENUM_VALUE))


@cache
def _tables() -> list[str]:
    """The option tables that have fields."""
    names = (name for name in schema.enum_values("BuiltinOptions") if name != "NONE")
    return [name for name in names if schema.make_options(name).fields]


@cache
def _can_be_stored(table: str, field: str, value: Any) -> bool:
    """Only the generated code knows each field's width and sign."""
    try:
        schema.pack_options(Options(table, {field: value})).Pack(flatbuffers.Builder(64))
    except (TypeError, ValueError, OverflowError, struct.error):
        return False
    return True


def _custom_options(node: Node, rng: random.Random) -> Iterator[tuple[str, str, Node]]:
    def changed(raw: bytes | bytearray) -> Node:
        return replace(node, custom_options=bytes(raw))

    raw = node.custom_options
    yield "other table", "the options replaced by another map", changed(flexbuffers.Dumps({"a": 1}))
    if not raw:
        return
    yield "missing table", "the options removed", changed(b"")
    for size in (len(raw) // 2, len(raw) - 1):
        yield "wrong length", f"the options cut to {size} bytes", changed(raw[:size])
    fields = _flexbuffer_map(raw)
    for field, old in fields.items():
        rest = {name: value for name, value in fields.items() if name != field}
        yield "missing field", f"{field} removed", changed(flexbuffers.Dumps(rest))
        is_vector = isinstance(old, list) and all(isinstance(x, int | float) for x in old)
        old = tuple(old) if is_vector else old
        for kind, new in _corruptions(old, rng):
            encoded = flexbuffers.Dumps(rest | {field: list(new) if is_vector else new})
            yield kind, f"{field} {_shown(old)} -> {_shown(new)}", changed(encoded)
    if not fields:  # a C struct, whose fields are nearly always 32-bit
        for at in range(0, min(len(raw), 4 * _LONGEST_SHAPE_OPERAND) - 3, 4):
            (old,) = struct.unpack_from("<i", raw, at)
            for kind, new in _corruptions(old, rng):
                encoded = raw[:at] + struct.pack("<I", new % 2**32) + raw[at + 4 :]
                yield kind, f"the word at byte {at} {old} -> {new}", changed(encoded)


def _flexbuffer_map(raw: bytes) -> Mapping[str, Any]:
    with suppress(Exception):  # the library has no error of its own for other bytes
        root = flexbuffers.GetRoot(raw)
        if root.IsMap and len(root.AsMap) <= len(raw):
            return dict(root.Value)
    return {}


def _shape_operands(
    node: Node, tensors: list[Tensor], rng: random.Random
) -> Iterator[tuple[str, str, Node, Tensor]]:
    definition = operators().get((node.op, node.is_custom))
    unknown = [Operand("input", INDEX)] * len(node.inputs)
    for position, operand in enumerate(definition.operands if definition else unknown):
        if position >= len(node.inputs) or not 0 <= node.inputs[position] < len(tensors):
            continue
        tensor = tensors[node.inputs[position]]
        if not _is_shape_operand(operand, tensor):
            continue
        inputs = (*node.inputs[:position], len(tensors), *node.inputs[position + 1 :])
        old = tuple(storage.decode(tensor).ravel().tolist())
        subject = f"input {position} ({operand.name}) {brackets(old)} -> "
        variants = [(kind, new, None) for kind, new in _corruptions(old, rng)]
        for kind, new, shape in [*variants, ("wrong rank", old, (1, *tensor.shape))]:
            values = np.array(new).astype(tensor.type)
            shape = shape or (tensor.shape if len(new) == len(old) else _fitting(tensor, len(new)))
            data = storage.encode(values, tensor.type) if values.size else None
            copy = replace(tensor, shape=shape, shape_signature=None, data=data)
            shaped = f" as {brackets(shape)}" if shape != tensor.shape and len(shape) != 1 else ""
            description = subject + brackets(values.tolist()) + shaped
            yield kind, description, replace(node, inputs=inputs), copy


def _is_shape_operand(operand: Operand, tensor: Tensor) -> bool:
    """A small constant of sizes, axes or indices, as opposed to weights or numbers to add."""
    configures = operand.static or _INTEGER_TYPES.issuperset(operand.types or [""])
    if not configures or tensor.data is None or tensor.sparsity or tensor.is_variable:
        return False
    if tensor.type not in (*_INTEGER_TYPES, "float32"):
        return False
    with suppress(Fault):
        storage.check_constant(tensor)
        return math.prod(tensor.shape) <= _LONGEST_SHAPE_OPERAND
    return False


def _fitting(tensor: Tensor, count: int) -> tuple[int, ...]:
    """A shape for `count` elements that keeps the tensor's rows whole if it can."""
    row = math.prod(tensor.shape[1:]) or 1
    return (count,) if count % row else (count // row, *tensor.shape[1:])

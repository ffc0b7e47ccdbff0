"""Check that a host has the struct layout that we know, and the model that we were given."""

from __future__ import annotations

import ctypes
import os
import struct
from typing import TypeVar

import numpy as np

from litelower.plugin import c_api
from litelower_models.format import schema
from litelower_models.format.flatbuffer import Flatbuffer
from litelower_models.graph import Model

_Struct = TypeVar("_Struct", bound=ctypes.Structure)

_CHUNK = 2**16 if os.name == "posix" else 2**10
_LONGEST_LIST = 2**20
_TENSORS_SAMPLED = 8
_SUBGRAPHS_FIELD, _TENSORS_FIELD, _NAME_FIELD = 2, 0, 3

UNKNOWN_LAYOUT = (
    "this interpreter lays out its C structs in a way that litelower does not know; use "
    "ai-edge-litert, tf.lite or tflite-runtime 2.14, or litelower.Interpreter"
)


class UnknownHostError(RuntimeError):
    """The context cannot be trusted even to report this error."""


class _Memory:
    """Reads through a pipe, where a bad address is an OSError and not a crash."""

    def __enter__(self) -> _Memory:
        self._reader, self._writer = os.pipe()
        if os.name == "posix":
            os.set_blocking(self._writer, False)
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._reader)
        os.close(self._writer)

    def read(self, address: int, size: int) -> bytes:
        data = b""
        while (left := min(size - len(data), _CHUNK)) > 0:
            source = (ctypes.c_char * left).from_address(address + len(data))
            data += os.read(self._reader, os.write(self._writer, source))
        return data

    def struct(self, kind: type[_Struct], address: int) -> _Struct:
        return kind.from_buffer_copy(self.read(address, ctypes.sizeof(kind)))

    def ints(self, address: int | None) -> tuple[int, ...]:
        (count,) = struct.unpack("i", self.read(address or 0, 4))
        if not 0 <= count <= _LONGEST_LIST:
            raise OSError("no list is that long")
        return struct.unpack(f"{count}i", self.read((address or 0) + 4, 4 * count))

    def holds(self, address: int, content: memoryview) -> bool:
        try:
            return all(
                self.read(address + start, len(part := content[start : start + _CHUNK].tobytes()))
                == part
                for start in range(0, len(content), _CHUNK)
            )
        except OSError:
            return False


def identify(address: int, model: Model) -> int:
    """The subgraph of `model` that the context at `address` runs. Raises RuntimeError if none."""
    with _Memory() as memory:
        try:
            _check_layout(memory, address)
        except OSError:
            raise UnknownHostError(UNKNOWN_LAYOUT) from None
        context = c_api.Context.from_address(address)
        index = context.subgraph_index(len(model.subgraphs))
        try:
            difference = "it has more subgraphs" if index is None else None
            difference = difference or _difference(memory, context, model, index or 0)
        except OSError:
            raise RuntimeError(UNKNOWN_LAYOUT) from None
    if index is None or difference:
        raise RuntimeError(
            f"the interpreter has a different model than the Delegate was given: {difference}. "
            "Pass the same file or bytes to both"
        )
    return index


def _check_layout(memory: _Memory, address: int) -> None:
    context = memory.struct(c_api.Context, address)
    functions = (context.get_execution_plan, context.resize_tensor, context.report_error)
    for function in (*functions, context.get_node, context.replace_nodes, context.acquire_subgraph):
        memory.read(ctypes.cast(function, ctypes.c_void_p).value or 0, 1)
    if context.tensors_size > 2**31 or not -1 <= context.recommended_num_threads < 2**16:
        raise OSError("the counts are not where they should be")
    first = ctypes.cast(context.tensors, ctypes.c_void_p).value or 0
    for index in range(min(context.tensors_size, _TENSORS_SAMPLED)):
        tensor = memory.struct(
            c_api.NativeTensor, first + index * ctypes.sizeof(c_api.NativeTensor)
        )
        if not (
            0 <= tensor.type < 64 and 0 <= tensor.allocation_type <= c_api.LAST_ALLOCATION_TYPE
        ):
            raise OSError("the enums are not where they should be")
        if tensor.type and tensor.dims:
            memory.ints(tensor.dims)
        if tensor.name:
            memory.read(tensor.name, 1)


def _difference(memory: _Memory, context: c_api.Context, model: Model, index: int) -> str | None:
    graph, opcodes = model.subgraphs[index], schema.enum_names("BuiltinOperator")
    if context.tensors_size < len(graph.tensors):
        return f"it has {context.tensors_size} tensors, not {len(graph.tensors)}"
    for position in context.plan():
        node_at, registration_at = context.node_addresses(position)
        opcode = memory.struct(c_api.Registration, registration_at).builtin_code
        if position >= len(graph.nodes):
            continue  # made by a delegate, or by inlining a composite
        theirs, ours = memory.struct(c_api.NativeNode, node_at), graph.nodes[position]
        found = opcodes.get(opcode), memory.ints(theirs.inputs), memory.ints(theirs.outputs)
        if found != ("CUSTOM" if ours.is_custom else ours.op, ours.inputs, ours.outputs):
            return f"node {position} differs"
    # No call gives the host's file, but names and constants point into it.
    assert model.source is not None
    start = _start_of_file(context, model, index)
    if start is not None and not memory.holds(start, model.source):
        return "its weights, options or shapes differ"
    return None


def _start_of_file(context: c_api.Context, model: Model, index: int) -> int | None:
    assert model.source is not None
    subgraph = list(Flatbuffer(model.source).root().tables(_SUBGRAPHS_FIELD))[index]
    for position, table in enumerate(subgraph.tables(_TENSORS_FIELD)):
        theirs, data = context.tensors[position], model.subgraphs[index].tensors[position].data
        if name_at := table.target(_NAME_FIELD):
            return int(theirs.name or 0) - (name_at + 4)  # past the string's length
        if data is not None and theirs.data:
            file_at = np.frombuffer(model.source, np.uint8).ctypes.data
            return int(theirs.data) - (data.ctypes.data - file_at)
    return None

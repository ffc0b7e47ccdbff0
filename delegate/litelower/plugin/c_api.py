"""The structs of LiteRT's C delegate interface, which all supported hosts lay out alike."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)
from typing import Any

OK, ERROR = 0, 1
ALLOW_DYNAMIC_TENSORS = 1
DELEGATE_OPCODE = 51
DYNAMIC_ALLOCATION = 4
LAST_ALLOCATION_TYPE = 8

# Every callback is given a context and one more argument, which ours have no use for.
Callback = CFUNCTYPE(c_int, c_void_p)
# On Windows, every C runtime since 2015 allocates from the one heap of the process.
_C_LIBRARY = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
_malloc = CFUNCTYPE(c_void_p, c_size_t)(("malloc", _C_LIBRARY))


def _pointers(*names: str) -> list[tuple[str, Any]]:
    return [(name, c_void_p) for name in names]


class NativeTensor(Structure):
    _fields_ = (
        ("type", c_int),
        *_pointers("data", "dims"),
        ("scale", c_float),
        ("zero_point", c_int),
        ("allocation_type", c_int),
        ("bytes", c_size_t),
        *_pointers("allocation", "name", "delegate"),
        ("buffer_handle", c_int),
        ("data_is_stale", c_bool),
        ("is_variable", c_bool),
        ("quantization_type", c_int64),
        *_pointers("quantization", "sparsity", "dims_signature"),
    )


class NativeNode(Structure):
    _fields_ = (
        *_pointers("inputs", "outputs", "intermediates", "temporaries"),
        *_pointers("user_data", "builtin_data", "custom_initial_data"),
        ("custom_initial_data_size", c_int),
        ("delegate", c_void_p),
        ("might_have_side_effect", c_bool),
    )


class Registration(Structure):
    _fields_ = (
        *_pointers("init", "free", "prepare", "invoke", "profiling_string"),
        ("builtin_code", c_int),
        ("custom_name", c_char_p),
        ("version", c_int),
        *_pointers("registration_external", "async_kernel"),
        ("inplace_operator", c_uint64),
    )


class DelegateParams(Structure):
    _fields_ = _pointers("delegate", "nodes_to_replace", "input_tensors", "output_tensors")


class NativeDelegate(Structure):
    _fields_ = (
        *_pointers("data", "prepare", "copy_from_handle", "copy_to_handle", "free_handle"),
        ("flags", c_int64),
        ("opaque_builder", c_void_p),
    )


class Context(Structure):
    _fields_ = (
        ("tensors_size", c_size_t),
        ("get_execution_plan", CFUNCTYPE(c_int, c_void_p, POINTER(c_void_p))),
        ("tensors", POINTER(NativeTensor)),
        ("impl", c_void_p),
        ("resize_tensor", CFUNCTYPE(c_int, c_void_p, POINTER(NativeTensor), c_void_p)),
        ("report_error", CFUNCTYPE(None, c_void_p, c_char_p)),
        ("add_tensors", c_void_p),
        ("get_node", CFUNCTYPE(c_int, c_void_p, c_int, POINTER(c_void_p), POINTER(c_void_p))),
        ("replace_nodes", CFUNCTYPE(c_int, c_void_p, Registration, c_void_p, c_void_p)),
        ("recommended_num_threads", c_int),
        *_pointers("get_external_context", "set_external_context"),
        ("allow_fp16", c_bool),
        *_pointers("profiler", "allocate_persistent", "allocate_for_eval", "request_scratch"),
        *_pointers("get_scratch", "resize_explicit", "preview_partitioning", "get_tensor"),
        *_pointers("get_eval_tensor", "get_model_metadata"),
        ("acquire_subgraph", CFUNCTYPE(c_int, c_void_p, c_int, POINTER(c_void_p))),
        ("release_subgraph", CFUNCTYPE(c_int, c_void_p, c_int)),
    )

    @property
    def address(self) -> int:
        return ctypes.addressof(self)

    def plan(self) -> tuple[int, ...]:
        """The indices of the nodes that the host will run."""
        array = c_void_p()
        _check(self.get_execution_plan(self.address, array), "list its nodes")
        return read_ints(array.value or 0)

    def node_addresses(self, index: int) -> tuple[int, int]:
        """Where a node and its registration are."""
        node, registration = c_void_p(), c_void_p()
        _check(self.get_node(self.address, index, node, registration), f"find node {index}")
        return node.value or 0, registration.value or 0

    def subgraph_index(self, count: int) -> int | None:
        for index in range(count):
            found = c_void_p()
            if self.acquire_subgraph(self.address, index, found) != OK:
                break
            self.release_subgraph(self.address, index)
            if found.value == self.address:
                return index
        return None

    def claim(self, nodes: Sequence[int], kernel: Registration, delegate: int) -> None:
        array = (c_int * (len(nodes) + 1))(len(nodes), *nodes)
        _check(self.replace_nodes(self.address, kernel, array, delegate), "hand over its nodes")

    def shape(self, tensor: int) -> tuple[int, ...]:
        return read_ints(self.tensors[tensor].dims)

    def resize(self, tensor: int, shape: Sequence[int]) -> None:
        """The host takes the new dimensions over, and frees them."""
        count = len(shape) + 1
        dims = _malloc(4 * count)
        (c_int * count).from_address(dims)[:] = [len(shape), *shape]
        _check(self.resize_tensor(self.address, self.tensors[tensor], dims), "resize a tensor")

    def report(self, message: str) -> None:
        self.report_error(self.address, message.replace("%", "%%").encode(errors="replace"))


def read_ints(address: int) -> tuple[int, ...]:
    """A TfLiteIntArray."""
    count = c_int.from_address(address).value
    return tuple((c_int * count).from_address(address + 4))


def pinned(struct_or_callback: Any) -> int:
    """The address of something that is never freed.

    The host may use it until it is destroyed, which a `tensor()` view can put off until exit.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(struct_or_callback))
    if isinstance(struct_or_callback, Structure):
        return ctypes.addressof(struct_or_callback)
    return ctypes.cast(struct_or_callback, c_void_p).value or 0


def _check(status: int, action: str) -> None:
    if status != OK:
        raise RuntimeError(f"the host interpreter failed to {action}")

"""Open stock LiteRT's interpreter, and move arrays through it."""

from __future__ import annotations

import ctypes
import os
import threading
import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import util
from types import ModuleType
from typing import Any, Literal

import numpy as np

from litelower_lowering.ir.steps import Step
from litelower_models.builder import Builder
from litelower_models.diagnostics import Code, ModelError
from litelower_models.format.storage import dtype_of
from litelower_models.graph import Array

HOST_FAILED = Code(
    "host-failed",
    "error",
    "A node that is left to LiteRT's own kernel failed on this call's data, or gave another type "
    "or shape than the model declares.",
)

LITERT_ERRORS = (RuntimeError, ValueError)

# LiteRT's default, its optimised kernels without XNNPACK, and its reference kernels.
Kernels = Literal["xnnpack", "builtin", "reference"]
_RESOLVERS = {
    "xnnpack": "BUILTIN",
    "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "reference": "BUILTIN_REF",
}

_THREADED: weakref.WeakSet[Session] = weakref.WeakSet()
_greeting_lock = threading.Lock()
_has_greeted = False


class Session:
    """One interpreter. It raises one of LITERT_ERRORS for a model that it refuses."""

    def __init__(
        self,
        content: bytes,
        kernels: Kernels = "builtin",
        *,
        threads: int = 1,
        allocate: bool = True,
        **options: Any,
    ) -> None:
        self._owner = open_interpreter(
            kernels, model_content=content, num_threads=threads, **options
        )
        # The native object's methods cost no Python frame.
        self.native: Any = self._owner._interpreter
        if allocate:
            self.native.AllocateTensors()
        self.inputs: list[int] = self.native.InputIndices().tolist()
        self.outputs: list[int] = self.native.OutputIndices().tolist()
        self.lost_its_threads = False
        if threads > 1:
            _THREADED.add(self)

    def shape(self, tensor: int, subgraph: int = 0) -> tuple[int, ...]:
        return tuple(self.native.TensorSize(tensor, subgraph).tolist())

    def memory(self, tensor: int) -> Array:
        """The tensor's own memory. The array keeps the interpreter and its model alive."""
        view = self.native.tensor(self._owner, tensor, 0)
        if isinstance(view, np.ndarray):
            return view
        raise ValueError("LiteRT copies a tensor of rank 0")

    def run(
        self, inputs: dict[int, Array], outputs: Sequence[int], subgraph: int = 0
    ) -> list[Array]:
        """Run on arrays of any shape, strings included. The results are copies."""
        native = self.native
        for tensor, array in inputs.items():
            if array.shape != self.shape(tensor, subgraph):
                native.ResizeInputTensor(tensor, np.array(array.shape, np.int32), False, subgraph)
        native.AllocateTensors(subgraph)
        for tensor, array in inputs.items():
            if array.size or array.dtype.hasobject:
                native.SetTensor(tensor, array, subgraph)
        native.Invoke(subgraph)
        return [self._copy(tensor, subgraph) for tensor in outputs]

    def dtype(self, tensor: int, subgraph: int = 0) -> np.dtype[Any]:
        try:
            scalar_type = self.native.TensorType(tensor, subgraph)
        except ValueError:
            dtype_of("bfloat16")  # LiteRT can name this type only once NumPy knows it
            scalar_type = self.native.TensorType(tensor, subgraph)
        return np.dtype(object if scalar_type is np.bytes_ else scalar_type)

    def _copy(self, tensor: int, subgraph: int) -> Array:
        dtype, shape = self.dtype(tensor, subgraph), self.shape(tensor, subgraph)
        if 0 in shape:  # LiteRT sizes an empty tensor, but cannot return it
            return np.empty(shape, dtype)
        return np.asarray(self.native.GetTensor(tensor, subgraph), dtype)


def run_calls(
    content: bytes,
    calls: Sequence[Sequence[Array]],
    kernels: Kernels = "xnnpack",
    threads: int = 1,
    *,
    unfused: bool = False,
) -> list[list[Array]]:
    """The outputs of each call, from the initial state. The inputs' shapes resize the model.

    `unfused` makes LiteRT keep every tensor, so that XNNPACK merges no nodes.
    """
    with warnings.catch_warnings(action="ignore"):  # of the memory that `unfused` takes
        options = {"experimental_preserve_all_tensors": unfused}
        session = Session(content, kernels, threads=threads, allocate=False, **options)
    return [
        session.run(dict(zip(session.inputs, inputs, strict=True)), session.outputs)
        for inputs in calls
    ]


def host_failure(step: Step, message: str) -> ModelError:
    return ModelError([step.locate(HOST_FAILED(message))])


def open_interpreter(kernels: Kernels = "xnnpack", **options: Any) -> Any:
    """LiteRT's own `Interpreter`, given its own keyword arguments."""
    if kernels == "xnnpack":
        _silence_greeting()
    litert = module()
    resolver = litert.OpResolverType[_RESOLVERS[kernels]]
    return litert.Interpreter(experimental_op_resolver_type=resolver, **options)


@cache
def module() -> ModuleType:
    """Our own copy of `ai_edge_litert.interpreter`. Programs put our class into the shared one."""
    spec = util.find_spec("ai_edge_litert.interpreter")
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("LiteRT is missing: pip install ai-edge-litert")
    copy = util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    return copy


def _silence_greeting() -> None:
    """Use up the INFO line that XNNPACK's delegate writes to descriptor 2 once per process."""
    global _has_greeted
    with _greeting_lock:
        if _has_greeted:
            return
        b = Builder()
        b.node("ABS", [b.input([1])], [b.output([1])])
        interpreter = module().Interpreter(model_content=b.build())
        with suppress(OSError), open(os.devnull, "wb") as sink:  # there may be no descriptor 2
            saved = os.dup(2)
            try:
                os.dup2(sink.fileno(), 2)
                interpreter.allocate_tensors()
            finally:
                os.dup2(saved, 2)
                os.close(saved)
        _has_greeted = True


def _abandon_thread_pools() -> None:
    global _greeting_lock
    _greeting_lock = threading.Lock()
    for session in _THREADED:
        session.lost_its_threads = True
        # Freeing it would wait for workers that do not exist in this process.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session.native))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_thread_pools)

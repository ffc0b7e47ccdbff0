"""Open a stock LiteRT interpreter on a model that we wrote, and move arrays through it."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from litelower_lowering.steps import Step
from litelower_models.builder import Builder
from litelower_models.diagnostics import Code, ModelError
from litelower_models.graph import Array

HOST_FAILED = Code(
    "host-failed",
    "error",
    "A node that is left to LiteRT's own kernel failed on this call's data, or gave another type "
    "or shape than the model declares.",
)

LITERT_ERRORS = (RuntimeError, ValueError)

_THREADED: weakref.WeakSet[Session] = weakref.WeakSet()
_greeting_lock = threading.Lock()
_has_greeted = False


class Session:
    """One interpreter. It raises one of LITERT_ERRORS for a model that it refuses."""

    def __init__(
        self, content: bytes, *, xnnpack: bool = False, threads: int = 1, allocate: bool = True
    ) -> None:
        if xnnpack:
            silence_greeting()
        self._owner = _open(content, xnnpack, threads)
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

    def _copy(self, tensor: int, subgraph: int) -> Array:
        scalar_type, shape = self.native.TensorType(tensor, subgraph), self.shape(tensor, subgraph)
        dtype = object if scalar_type is np.bytes_ else scalar_type
        if 0 in shape:  # LiteRT sizes an empty tensor, but cannot return it
            return np.empty(shape, dtype)
        return np.asarray(self.native.GetTensor(tensor, subgraph), dtype)


def host_failure(step: Step, message: str) -> ModelError:
    return ModelError([step.locate(HOST_FAILED(message))])


def _open(content: bytes, xnnpack: bool, threads: int) -> Any:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(
        model_content=content,
        num_threads=threads,
        experimental_op_resolver_type=OpResolverType.BUILTIN if xnnpack else plain,
    )


def silence_greeting() -> None:
    """Use up the INFO line that XNNPACK's delegate writes to descriptor 2 once per process."""
    global _has_greeted
    with _greeting_lock:
        if _has_greeted:
            return
        b = Builder()
        b.node("ABS", [b.input([1])], [b.output([1])])
        interpreter = _open(b.build(), True, 1)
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

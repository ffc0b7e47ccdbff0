"""`load`: a model as a function from arrays to arrays."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from litelower.planning.plan import (
    InputShapes,
    Plan,
    check_signature_names,
    input_names,
    resolve_shapes,
)
from litelower.planning.registry import Backends
from litelower.planning.report import Report, describe
from litelower.runtime import pickling
from litelower.runtime.arguments import conform
from litelower.runtime.binding import DirectCall, is_bindable, is_worth_binding
from litelower.runtime.collector import seldom_collecting
from litelower.runtime.executor import Executor
from litelower.runtime.trial import settle_default_order
from litelower_lowering.execution.programs import BufferedRunner
from litelower_lowering.ir.values import Value
from litelower_lowering.runtime import Runner
from litelower_models.diagnostics import ModelError
from litelower_models.format.reader import ModelSource, read_model
from litelower_models.graph import Array, Signature

# One caller's way through the model. It has its own scratch memory, and checks its arguments.
_Call = Callable[..., list[Array]]
_Check = Callable[[Any], Array]

_HOW_TO_RESIZE = "pass input_shapes when loading the model to run it at that size"
_SERIALISED: weakref.WeakSet[_Shared] = weakref.WeakSet()


class _Shared:
    """What the signatures of one loaded model have in common."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.lock = threading.Lock() if executor.plan.is_stateful else None
        if self.lock:
            _SERIALISED.add(self)
        weakref.finalize(self, executor.release)


def _renew_locks() -> None:
    for shared in _SERIALISED:  # a thread that held one does not exist in the child
        shared.lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)


class LoadedModel:
    """A compiled model. Call it with arrays by position or name, from any number of threads."""

    def __init__(self, shared: _Shared, signature: Signature | None = None) -> None:
        self._shared, self._signature = shared, signature
        self.executor = shared.executor
        model, subgraph = self.executor.plan.model, signature.subgraph if signature else 0
        self._graph = graph = self.executor.plan.entries[subgraph]
        named = signature or next((s for s in model.signatures if s.subgraph == 0), None)
        self.input_names = _names(graph.inputs, named.inputs if named else {})
        self.output_names = _names(graph.outputs, named.outputs if named else {})
        position_of = {value.index: position for position, value in enumerate(graph.inputs)}
        self._positions = {
            name: position_of[index] for name, index in input_names(model, subgraph).items()
        } | {name: position for position, name in enumerate(self.input_names)}
        self._count = len(graph.inputs)
        self._functions: dict[str, LoadedModel] = {}
        self._idle = [] if signature is None and self._can_wait() else [self._open()]

    def __call__(self, /, *arrays: ArrayLike, **named: ArrayLike) -> list[Array]:
        """Run the model. The caller owns the arrays that it returns."""
        if named or len(arrays) != self._count:
            arrays = self._arrange(arrays, named)
        if (lock := self._shared.lock) is not None:
            with lock:
                return self._run(arrays)
        try:  # `_run`, spelled out because a Python call is a tenth of a small model's time
            call = self._idle.pop()
        except IndexError:
            return self._run(arrays)
        try:
            return call(*arrays)
        finally:
            self._idle.append(call)

    @property
    def inputs(self) -> dict[str, Value]:
        """Each input's `shape`, `dtype` and `quant`, by name and in the order of the call."""
        return dict(zip(self.input_names, self._graph.inputs, strict=True))

    @property
    def outputs(self) -> dict[str, Value]:
        return dict(zip(self.output_names, self._graph.outputs, strict=True))

    @property
    def signatures(self) -> list[str]:
        return [signature.key for signature in self.executor.plan.model.signatures]

    @property
    def report(self) -> Report:
        """Where each node runs."""
        return describe(self.executor.plan)

    def signature(self, key: str) -> LoadedModel:
        """The model's function of that name. It shares weights and state with this one."""
        if key not in self._functions:
            if key not in self.signatures:
                raise ValueError(f"the model has no signature {key!r}; it has {self.signatures}")
            signature = self.executor.plan.model.signatures[self.signatures.index(key)]
            if errors := check_signature_names(self.executor.plan.model, signature):
                raise ModelError(errors)
            self._functions[key] = LoadedModel(self._shared, signature)
        return self._functions[key]

    def reset(self) -> None:
        """Return all state to what it was when the model was loaded."""
        if (lock := self._shared.lock) is not None:
            with lock:
                self.executor.runtime.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        with self._shared.lock or threading.Lock():
            key = self._signature.key if self._signature else None
            return _unpickle, (pickling.save(self.executor, key),)

    def _can_wait(self) -> bool:
        """Whether the main graph is compiled only if it is called.

        The other signatures are reached through it, so it may never be, and its faults must not
        block them. Without fallback, a node that is refused as it compiles must fail the load.
        """
        plan = self.executor.plan
        return bool(plan.errors(0)) or (len(plan.entries) > 1 and plan.fallback)

    def _run(self, arrays: Sequence[ArrayLike]) -> list[Array]:
        call = self._idle.pop() if self._idle else self._open()
        try:
            return call(*arrays)
        finally:
            self._idle.append(call)

    def _open(self) -> _Call:
        checks = [
            partial(
                conform, value=value, subject=f'input {i} "{name}"', how_to_resize=_HOW_TO_RESIZE
            )
            for i, (name, value) in enumerate(self.inputs.items())
        ]
        runner = self.executor.runner(self._graph)
        if not isinstance(runner, BufferedRunner) or any(b.dtype.hasobject for b in runner.inputs):
            return _plain_call(runner, checks)
        if is_worth_binding(runner):
            return _direct_call(DirectCall(runner, self.executor.pool), runner.inputs, checks)
        if len(runner.inputs) == len(runner.outputs) == 1:
            return _single_call(runner, checks[0])
        return _buffered_call(runner, checks)

    def _arrange(
        self, arrays: Sequence[ArrayLike], named: dict[str, ArrayLike]
    ) -> tuple[ArrayLike, ...]:
        given = dict(enumerate(arrays))
        for name, array in named.items():
            if name not in self._positions:
                raise ValueError(f"the model has no input {name!r}; it has {self.input_names}")
            if self._positions[name] in given:
                raise ValueError(f"the input {name!r} is given twice")
            given[self._positions[name]] = array
        if len(given) != self._count or len(arrays) > self._count:
            missing = [name for i, name in enumerate(self.input_names) if i not in given]
            raise ValueError(
                f"the model takes the inputs {self.input_names}, but got {len(given)}"
                + (f"; missing: {missing}" if missing else "")
            )
        return tuple(map(given.__getitem__, range(self._count)))


def _names(values: Sequence[Value], aliases: dict[str, int]) -> list[str]:
    """Signature names, or else tensor names, made unique."""
    unused, names = dict(aliases), dict[str, None]()
    for position, value in enumerate(values):
        alias = next((name for name, index in unused.items() if index == value.index), "")
        unused.pop(alias, None)
        name = alias or value.tensor.name
        while not name or name in names:
            name = f"{name or 'tensor'}_{position}"
        names[name] = None
    return list(names)


def _plain_call(runner: Runner, checks: Sequence[_Check]) -> _Call:
    def call(*arrays: Any) -> list[Array]:
        inputs = [check(array) for check, array in zip(checks, arrays, strict=True)]
        return [output.copy() for output in runner(*inputs)]

    return call


def _single_call(runner: BufferedRunner, check: _Check) -> _Call:
    buffer, invoke, copy_output = runner.inputs[0], runner.invoke, runner.outputs[0].copy
    dtype, shape = buffer.dtype, buffer.shape

    def call(array: Any) -> list[Array]:
        try:
            fits = (array.dtype is dtype or array.dtype == dtype) and array.shape == shape
        except AttributeError:
            fits = False
        buffer[...] = array if fits else check(array)
        invoke()
        return [copy_output()]

    return call


def _buffered_call(runner: BufferedRunner, checks: Sequence[_Check]) -> _Call:
    ports = [(i, b, b.dtype, b.shape, checks[i]) for i, b in enumerate(runner.inputs)]
    invoke, outputs = runner.invoke, runner.outputs

    def call(*arrays: Any) -> list[Array]:
        for position, buffer, dtype, shape, check in ports:
            array = arrays[position]
            try:
                fits = (array.dtype is dtype or array.dtype == dtype) and array.shape == shape
            except AttributeError:
                fits = False
            buffer[...] = array if fits else check(array)
        invoke()
        return [output.copy() for output in outputs]

    return call


def _direct_call(run: DirectCall, ports: Sequence[Array], checks: Sequence[_Check]) -> _Call:
    def call(*arrays: Any) -> list[Array]:
        given = zip(arrays, ports, checks, strict=True)
        return run([x if is_bindable(x, port) else check(x) for x, port, check in given])

    return call


@seldom_collecting()
def load(
    model: ModelSource,
    backends: Backends | None = None,
    input_shapes: InputShapes | None = None,
    num_threads: int | None = None,
    fallback: bool = True,
    *,
    precision: str = "float32",
) -> LoadedModel:
    """Validate and compile a model. Raises ModelError if none of its signatures can run."""
    parsed = read_model(model)
    settle_default_order(backends)
    plan = Plan(parsed, backends, resolve_shapes(parsed, input_shapes), fallback=fallback)
    return LoadedModel(_Shared(Executor(plan, num_threads, precision)))


# Stored pickles name these two functions, so neither may move or change its arguments.


def _unpickle(saved: dict[str, Any]) -> LoadedModel:
    executor = pickling.restore(saved)
    signatures = (s for s in executor.plan.model.signatures if s.key == saved["signature"])
    return LoadedModel(_Shared(executor), next(signatures, None))


def _restore(*unversioned: Any) -> LoadedModel:
    return _unpickle(pickling.from_unversioned(*unversioned))

"""Run a partition of validated nodes as a small model in a nested LiteRT interpreter."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from litelower_lowering.analysis.export import Spec, export_specs, new_value, reshape
from litelower_lowering.execution.evaluation import static_kernel
from litelower_lowering.execution.programs import BufferedRunner, Partition
from litelower_lowering.execution.tape import Task, record
from litelower_lowering.ir.steps import Step
from litelower_lowering.litert.stock import LITERT_ERRORS, Kernels, Session
from litelower_lowering.ops.common.contraction import count_operations
from litelower_lowering.runtime import Runner, Runtime
from litelower_models.format.writer import write_model
from litelower_models.graph import Array

log = logging.getLogger("litelower")

# Each interpreter has its own pool, and waking one costs more than this many operations.
_LEAST_THREADED_WORK = 2**18


@dataclass(frozen=True)
class NestedNodes:
    """One step as nodes of the nested model."""

    specs: Sequence[Spec]
    on_host: bool = False  # run by LiteRT's own kernels, even beside XNNPACK


class NestedProgram:
    def __init__(
        self, partition: Partition[NestedNodes], runtime: Runtime, *, xnnpack: bool
    ) -> None:
        self._partition, self._runtime, self._xnnpack = partition, runtime, xnnpack
        self._kernels: Kernels = "xnnpack" if xnnpack else "builtin"
        specs = [spec for lowered in partition.recipes for spec in lowered.specs]
        self._threads = (
            runtime.threads if sum(map(_work, partition.steps)) >= _LEAST_THREADED_WORK else 1
        )
        # LiteRT gives no view of a scalar, so one crosses the border as a vector.
        vectors = {
            value: new_value((1,), value.type, value.quant)
            for value in (*partition.inputs, *partition.outputs)
            if not value.shape
        }
        specs[:0] = [reshape(vectors[v], v) for v in partition.inputs if v in vectors]
        specs += [reshape(v, vectors[v]) for v in partition.outputs if v in vectors]
        inputs, outputs = (
            [vectors.get(value, value) for value in values]
            for values in (partition.inputs, partition.outputs)
        )
        model = export_specs(specs, inputs, outputs)
        on_host = {s for lowered in partition.recipes if lowered.on_host for s in lowered.specs}
        self._has_host_nodes = bool(on_host)
        graph = model.subgraphs[0]
        checked = [*graph.outputs]
        for spec, node in zip(specs, graph.nodes, strict=True):
            checked += node.outputs if spec in on_host else ()
        self._shapes = {tensor: graph.tensors[tensor].shape for tensor in checked}
        self.content = write_model(model)
        self._unused: list[tuple[Session, list[Array], list[Array]]] = []

    def try_out(self) -> dict[Step, str]:
        """The nodes that LiteRT refuses, each with the reason. If none, it can be instantiated."""
        try:
            self._unused.append(self._open())
        except LITERT_ERRORS as error:
            steps = self._partition.steps
            halves = self._halves() if len(steps) > 1 else []
            reasons = {step: why for half in halves for step, why in half.try_out().items()}
            # Where only the whole fails, taking out the middle node leaves parts that work.
            said = " ".join(str(error).split())
            return reasons or {steps[len(steps) // 2]: f"LiteRT refused it at load: {said}"}
        return {}

    def instantiate(self) -> Runner:
        try:
            session, inputs, outputs = self._unused.pop()
        except IndexError:
            session, inputs, outputs = self._open()
        if session.lost_its_threads:
            session, inputs, outputs = self._open()
        invoke = session.native.Invoke
        if self._threads > 1:
            invoke = self._surviving_fork(session, inputs, outputs)
        if self._has_host_nodes:
            invoke = self._explaining_failure(invoke, inputs, outputs)
        return BufferedRunner(inputs, outputs, invoke)

    def _open(self) -> tuple[Session, list[Array], list[Array]]:
        session = Session(self.content, self._kernels, threads=self._threads)
        for tensor, shape in self._shapes.items():
            if session.shape(tensor) != shape:
                raise ValueError(f"LiteRT gives the shape {session.shape(tensor)}, not {shape}")
            if shape:  # this raises for a tensor that is sized at each call, and so may move
                session.memory(tensor)
        inputs, outputs = (
            [session.memory(i).reshape(v.shape) for i, v in zip(tensors, values, strict=True)]
            for tensors, values in (
                (session.inputs, self._partition.inputs),
                (session.outputs, self._partition.outputs),
            )
        )
        for array in (*inputs, *outputs):
            array.fill(0)
        return session, inputs, outputs

    def _surviving_fork(
        self, session: Session, inputs: list[Array], outputs: list[Array]
    ) -> Callable[[], None]:
        """In a forked child, a new interpreter works behind the arrays that callers hold."""
        native = session.native.Invoke
        heir: tuple[Session, list[Array], list[Array]] | None = None

        def invoke() -> None:
            nonlocal heir
            if not session.lost_its_threads:
                native()
                return
            if heir is None or heir[0].lost_its_threads:
                heir = self._open()
            _copy(inputs, heir[1])
            heir[0].native.Invoke()
            _copy(heir[2], outputs)

        return invoke

    def _explaining_failure(
        self, native: Callable[[], object], inputs: list[Array], outputs: list[Array]
    ) -> Callable[[], None]:
        """The definitions name the node that cannot take this data, or else give the result."""

        def invoke() -> None:
            try:
                native()
            except RuntimeError as error:
                said = str(error)
            else:
                return
            _copy(self._by_definition(*inputs), outputs)
            first = self._partition.steps[0]
            log.warning(
                "LiteRT failed on this call's data, so NumPy ran the partition that starts at "
                "subgraph %d node %d: %r", first.subgraph, first.index, said,
            )  # fmt: skip

        return invoke

    @cached_property
    def _by_definition(self) -> Runner:
        partition, runtime = self._partition, self._runtime
        tasks = [Task(static_kernel(s, runtime), s.inputs, s.outputs) for s in partition.steps]
        return record(tasks, partition.inputs, partition.outputs, runtime)

    def _halves(self) -> list[NestedProgram]:
        whole, middle = self._partition, len(self._partition.steps) // 2
        needed, halves = set(whole.outputs), list[NestedProgram]()
        for part in (slice(middle, None), slice(middle)):
            steps = whole.steps[part]
            written = dict.fromkeys(value for step in steps for value in step.outputs)
            read = dict.fromkeys(v for step in steps for v in step.operands if not v.is_constant)
            half = replace(
                whole,
                steps=steps,
                recipes=whole.recipes[part],
                inputs=tuple(value for value in read if value not in written),
                outputs=tuple(value for value in written if value in needed),
            )
            needed.update(half.inputs)
            halves.insert(0, NestedProgram(half, self._runtime, xnnpack=self._xnnpack))
        return halves


def _copy(sources: Sequence[Array], targets: Sequence[Array]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target[...] = source


def _work(step: Step) -> int:
    """Roughly, the node's operations. Touching an element costs as much as several."""
    return count_operations(step) + 16 * sum(output.size for output in step.outputs)

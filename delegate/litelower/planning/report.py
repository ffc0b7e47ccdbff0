"""`inspect`: a plan as plain data, under the node indices of the user's file."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from typing import Any, Literal

from litelower.planning.partitioner import Stage
from litelower.planning.placement import Placement, Status
from litelower.planning.plan import InputShapes, Plan, check_signature_names, resolve_shapes
from litelower.planning.registry import Backends
from litelower.planning.stretches import StretchEngine
from litelower_lowering.backends.numpy import NumpyBackend
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ir.variables import Access
from litelower_lowering.ops.common.contraction import Contraction
from litelower_lowering.ops.control_flow import Composite
from litelower_lowering.targets.versions import first_release
from litelower_models.diagnostics import Diagnostic, brackets
from litelower_models.format.calls import called_subgraphs
from litelower_models.format.reader import ModelSource, read_model
from litelower_models.graph import Model, Shape

FORMAT_VERSION = 1
_WORST_FIRST: tuple[Status, ...] = ("invalid", "dynamic", "unsupported", "delegated", "folded")


@dataclass(frozen=True)
class TensorReport:
    index: int
    name: str
    type: str
    shape: Shape | None  # None where it is known only at run time
    is_constant: bool
    scale: float | None = None  # with `zero_point`, where it is quantized per tensor
    zero_point: int | None = None

    def __str__(self) -> str:
        return f"{self.type} {'[?]' if self.shape is None else brackets(self.shape)}"


@dataclass(frozen=True)
class NodeReport:
    subgraph: int
    index: int
    op: str
    name: str
    status: Status
    backend: str | None
    partition: int | None  # a position in `Report.partitions`; in a composite's body, the caller's
    detail: str
    inputs: tuple[TensorReport, ...]
    outputs: tuple[TensorReport, ...]
    diagnostics: tuple[Diagnostic, ...]
    version: int = 1  # of the operator, as the file declares it
    since: str | None = None  # the first TensorFlow Lite release that has that version
    is_dynamic_range: bool = False  # it has float activations and quantized weights
    calls: tuple[int, ...] = ()  # subgraphs
    # It is dynamic, and compiled for the shapes of a call. `partition` is for the declared ones.
    is_compiled_by_call: bool = False

    @property
    def label(self) -> str:
        """Its index, after its subgraph's where that is not the main one: "12" or "3:12"."""
        return f"{self.subgraph}:{self.index}" if self.subgraph else str(self.index)


@dataclass(frozen=True)
class PartitionReport:
    subgraph: int
    backend: str
    nodes: tuple[int, ...]


@dataclass(frozen=True)
class SubgraphReport:
    index: int
    name: str
    signatures: tuple[str, ...]
    inputs: tuple[TensorReport, ...]
    outputs: tuple[TensorReport, ...]


@dataclass(frozen=True)
class SignatureReport:
    key: str
    subgraph: int
    inputs: dict[str, int]  # tensor indices, by the signature's names for them
    outputs: dict[str, int]


@dataclass(frozen=True)
class StateReport:
    """Something that one call leaves for the next."""

    kind: Literal["variable tensor", "resource variable"]
    name: str
    type: str
    shape: Shape | None
    subgraph: int  # with `node`, the first node that updates it
    node: int


@dataclass(frozen=True)
class Report:
    backends: tuple[str, ...]
    subgraphs: tuple[SubgraphReport, ...]
    nodes: tuple[NodeReport, ...]
    partitions: tuple[PartitionReport, ...]
    model_diagnostics: tuple[Diagnostic, ...]  # those that belong to no node
    signatures: tuple[SignatureReport, ...] = ()
    state: tuple[StateReport, ...] = ()

    @property
    def inputs(self) -> tuple[TensorReport, ...]:
        return self.subgraphs[0].inputs

    @property
    def outputs(self) -> tuple[TensorReport, ...]:
        return self.subgraphs[0].outputs

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        return (*self.model_diagnostics, *(d for node in self.nodes for d in node.diagnostics))

    @property
    def ok(self) -> bool:
        """Whether the model has no error."""
        return all(finding.severity != "error" for finding in self.diagnostics)

    @property
    def counts(self) -> dict[Status, int]:
        """How many nodes have each status, the best status first."""
        found = Counter(node.status for node in self.nodes)
        order: tuple[Status, ...] = ("delegated", "folded", "unsupported", "dynamic", "invalid")
        return {status: found[status] for status in order}

    def runs_on(self, node: NodeReport) -> str | None:
        """The back end or the host that runs a node, fallbacks included."""
        if node.partition is None:
            return node.backend
        backend = self.partitions[node.partition].backend
        # A leftover runs by its definition, or else on LiteRT's kernel in whatever partition.
        return "host" if node.status == "unsupported" and backend != NumpyBackend.name else backend

    def as_dict(self) -> dict[str, Any]:
        """What `--format json` writes."""
        return {
            "format_version": FORMAT_VERSION,
            "ok": self.ok,
            "counts": self.counts,
            "inputs": list(map(asdict, self.inputs)),
            "outputs": list(map(asdict, self.outputs)),
            **asdict(self),
        }


def inspect(
    model: ModelSource,
    backends: Backends | None = None,
    input_shapes: InputShapes | None = None,
    *,
    fallback: bool = True,
) -> Report:
    """Validate a model and tell where each node would run. Faults in nodes never raise.

    Without `fallback`, no node is given to the host merely because that is faster.
    """
    parsed = read_model(model, mapped=True)
    return describe(Plan(parsed, backends, resolve_shapes(parsed, input_shapes), fallback=fallback))


def describe(plan: Plan) -> Report:
    # A subgraph is analysed once for each caller, so one node may have several placements.
    placements: defaultdict[tuple[int, int], list[Placement]] = defaultdict(list)
    partitions: dict[PartitionReport, int] = {}
    partition_of: dict[Step, int] = {}
    findings, subgraphs = list(plan.diagnostics), dict(plan.entries)
    inlined = _inlined(plan)
    for graph, planned in sorted(plan.graphs.items(), key=lambda entry: entry[0].index):
        findings += graph.diagnostics
        subgraphs.setdefault(graph.index, graph)
        for placement in planned.placements:
            step, caller = placement.step, inlined.get(placement.step)
            if caller and caller.engine is not placement.engine:
                placement = Placement(step, "delegated", caller.engine)
            placements[graph.index, step.index].append(placement)
        for stage in planned.stages:
            if stage.partition.steps[0] in inlined:
                continue
            for engine, steps in _parts(plan, stage):
                entry = PartitionReport(graph.index, engine, tuple(step.index for step in steps))
                position = partitions.setdefault(entry, len(partitions))
                partition_of.update(dict.fromkeys(steps, position))
    partition_of |= {step: partition_of[caller.step] for step, caller in inlined.items()}
    sound = (s for s in plan.model.signatures if not check_signature_names(plan.model, s))
    return Report(
        backends=tuple(plan.placer.backends),
        subgraphs=tuple(_subgraph(plan.model, subgraphs[index]) for index in sorted(subgraphs)),
        nodes=tuple(_node(each, partition_of) for each in placements.values()),
        partitions=tuple(partitions),
        model_diagnostics=tuple(dict.fromkeys(findings)),
        signatures=tuple(SignatureReport(s.key, s.subgraph, s.inputs, s.outputs) for s in sound),
        state=tuple(_state(plan).values()),
    )


def _parts(plan: Plan, stage: Stage) -> Iterator[tuple[str, Sequence[Step]]]:
    """What runs a stage. A stretch of dynamic nodes is told as it runs for its declared shapes."""
    engine, steps = stage.engine, stage.partition.steps
    stretch = engine.as_declared(stage.partition) if isinstance(engine, StretchEngine) else None
    if stretch is None:
        yield engine.name if engine else "host", steps
        return
    originals = dict(zip(stretch.steps, steps, strict=True))
    for inner in plan.plan_graph(stretch).stages:
        for name, run in groupby(inner.placements, _runner):
            yield name, [originals[placement.step] for placement in run]


def _runner(placement: Placement) -> str:
    is_definition = isinstance(placement.engine, NumpyBackend)
    return placement.backend or (NumpyBackend.name if is_definition else "host")


def _inlined(plan: Plan) -> dict[Step, Placement]:
    """The nodes that run as part of a composite, each with the outermost such composite.

    A back end that takes a composite runs all of its body. The definition calls the body's own
    partitions, and those on other engines remain partitions.
    """
    inlined: dict[Step, Placement] = {}
    for planned in plan.graphs.values():  # callers come before their bodies
        for placement in planned.placements:
            if not isinstance(placement.step.op, Composite) or placement.engine is None:
                continue
            caller = inlined.get(placement.step, placement)
            is_whole = not isinstance(caller.engine, NumpyBackend)
            body = placement.step.bodies[0]
            for graph in body.walk() if is_whole else [body]:
                for stage in plan.graphs[graph].stages:
                    if is_whole or stage.engine is caller.engine:
                        inlined.update(dict.fromkeys(stage.partition.steps, caller))
    return inlined


def _state(plan: Plan) -> dict[object, StateReport]:
    """A called subgraph's variable tensors start afresh, and an initialiser only sets constants."""
    found: dict[object, StateReport] = {}
    for entry in plan.entries.values():
        for step in entry.steps:
            for value in (*step.operands, *step.outputs):
                if value.is_variable:
                    held = (value.tensor.name, value.type, value.shape, step.subgraph, step.index)
                    found.setdefault(value, StateReport("variable tensor", *held))
        for step in _repeated_steps(entry):
            if isinstance(op := step.op, Access) and op.is_write and (variable := op.variable):
                name = step.analysis.variables.name_of(variable.key)
                kept = (name, variable.type, variable.shape, step.subgraph, step.index)
                found.setdefault(variable.key, StateReport("resource variable", *kept))
    return found


def _repeated_steps(graph: Graph) -> Iterator[Step]:
    for step in graph.steps:
        yield step
        for body in step.bodies if step.name != "CALL_ONCE" else ():
            yield from _repeated_steps(body)


def _subgraph(model: Model, graph: Graph) -> SubgraphReport:
    return SubgraphReport(
        index=graph.index,
        name=model.subgraphs[graph.index].name,
        signatures=tuple(s.key for s in model.signatures if s.subgraph == graph.index),
        inputs=tuple(map(_tensor, graph.inputs)),
        outputs=tuple(map(_tensor, graph.outputs)),
    )


def _node(placements: Sequence[Placement], partition_of: dict[Step, int]) -> NodeReport:
    worst = min(placements, key=lambda placement: _WORST_FIRST.index(placement.status))
    step = worst.step
    refusals = (
        replace(step.locate(refusal.code(f"{name}: {refusal.reason}")), severity="note")
        for name, refusal in worst.refusals.items()
    )
    release = None if step.node.is_custom else first_release(step.name, step.node.version)
    return NodeReport(
        subgraph=step.subgraph,
        index=step.index,
        op=step.name,
        name=step.label,
        status=worst.status,
        backend=worst.backend,
        partition=partition_of.get(step),
        detail=step.op.describe() if step.op else "",
        inputs=tuple(map(_tensor, step.operands)),
        outputs=tuple(map(_tensor, step.outputs)),
        diagnostics=(*step.diagnostics, *refusals),
        version=step.node.version,
        since=release and ".".join(map(str, release if release[2] else release[:2])),
        is_dynamic_range=_is_dynamic_range(step),
        is_compiled_by_call=isinstance(worst.engine, StretchEngine),
        calls=tuple(
            dict.fromkeys(
                index
                for named in called_subgraphs(step.node.options).values()
                for index in (named if isinstance(named, tuple) else [named])
                if 0 <= index < len(step.analysis.model.subgraphs)
            )
        ),
    )


def _is_dynamic_range(step: Step) -> bool:
    if isinstance(step.op, Contraction):
        return step.op.arithmetic in ("dynamic-range", "blockwise")
    has_weights = step.name == "BATCH_MATMUL" or step.name.endswith(("LSTM", "RNN", "SVDF"))
    types = [value.type for value in step.operands]
    return has_weights and types[:1] == ["float32"] and not {"int8", "uint8"}.isdisjoint(types)


def _tensor(value: Value) -> TensorReport:
    shape = None if value.dynamic else value.shape
    quant = value.quant
    affine = (quant.scale, quant.zero_point) if quant and quant.scales.size == 1 else (None, None)
    name = value.tensor.name
    return TensorReport(value.index, name, value.type, shape, value.is_constant, *affine)

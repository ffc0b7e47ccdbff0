"""Where a call's time goes, under the node indices of the user's file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter

from litelower.planning.partitioner import Stage
from litelower.planning.plan import InputShapes, Plan, resolve_shapes
from litelower.planning.registry import Backends
from litelower.runtime.executor import Executor
from litelower.runtime.trial import settle_default_order
from litelower.tools.bench.inputs import Files, inputs_to_time
from litelower.tools.media.samples import Preprocessing
from litelower.tools.signatures import subgraph_of
from litelower_lowering.backends.base import NodeKey, NodeTimes
from litelower_lowering.execution.tape import Task, record
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.common.contraction import count_operations
from litelower_lowering.runtime import Runner
from litelower_models.format.reader import ModelSource, read_model
from litelower_models.graph import Array

_MOST_RUNS = 200
_MOVERS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "SLICE", "TRANSPOSE", "PAD")  # mostly fused away


@dataclass(frozen=True)
class ProfileEntry:
    """One node, or several that were fused and so have no times of their own."""

    nodes: tuple[NodeKey, ...]  # subgraph and index
    ops: tuple[str, ...]
    backend: str
    seconds: float
    operations: int  # the multiplications and additions of its convolutions and matrix products
    leader: str  # the operator that does most of its work


@dataclass(frozen=True)
class OperatorTotal:
    op: str
    count: int  # of the entries that it leads
    seconds: float
    operations: int


def totals_by_operator(entries: Sequence[ProfileEntry]) -> list[OperatorTotal]:
    """The slowest first. A fused group counts for its leading operator."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.leader].append(entry)
    totals = (
        OperatorTotal(op, len(led), sum(e.seconds for e in led), sum(e.operations for e in led))
        for op, led in groups.items()
    )
    return sorted(totals, key=lambda total: -total.seconds)


def profile(
    model: ModelSource,
    backends: Backends | None = None,
    input_shapes: InputShapes | None = None,
    num_threads: int | None = None,
    *,
    precision: str = "float32",
    seconds: float = 1.0,
    seed: int = 0,
    signature: str | None = None,
    files: Files = (),
    preprocessing: Preprocessing | None = None,
) -> list[ProfileEntry]:
    """The median time of each node or fused group, in the order of execution.

    The input is the first of `files`, or else random.
    """
    parsed = read_model(model)
    settle_default_order(backends)
    subgraph = subgraph_of(parsed, signature)
    plan = Plan(parsed, backends, resolve_shapes(parsed, input_shapes, subgraph))
    executor, graph = Executor(plan, num_threads, precision), plan.entries[subgraph]
    executor.check(subgraph)
    inputs = inputs_to_time(plan, signature, files, preprocessing, seed)
    programs = executor.programs(graph)
    given: dict[Stage, Sequence[Array]] = {}

    def watched(stage: Stage, run: Runner) -> Task:
        def call(*arrays: Array) -> Sequence[Array]:
            given[stage] = arrays
            return run(*arrays)

        return Task(call, stage.partition.inputs, stage.partition.outputs)

    tasks = [watched(stage, program.instantiate()) for stage, program in programs.items()]
    call = record(tasks, graph.inputs, graph.outputs, executor.runtime)
    stop, runs = perf_counter() + seconds / 2, 0
    while runs < 2 or (runs < _MOST_RUNS and perf_counter() < stop):
        call(*inputs)
        runs += 1
    steps: defaultdict[NodeKey, list[Step]] = defaultdict(list)
    for step in graph.all_steps():
        steps[step.subgraph, step.index].append(step)
    entries: list[ProfileEntry] = []
    for stage, program in programs.items():
        assert stage.engine is not None
        times = stage.engine.profile(stage.partition, program, given[stage], runs)
        name = next((p.backend for p in stage.placements if p.backend), stage.engine.name)
        entries += _entries(times, steps, name)
    return entries


def _entries(
    times: NodeTimes, steps: dict[NodeKey, list[Step]], backend: str
) -> Iterator[ProfileEntry]:
    # A convolution can be spread over kernels that pad or transform for it, some of them shared
    # with its neighbours. It belongs to the last, so that its operations are counted once.
    home = {node: piece for piece in times for node in piece if count_operations(steps[node][0])}
    homes = set(home.values())
    groups: defaultdict[tuple[NodeKey, ...], list[tuple[NodeKey, ...]]] = defaultdict(list)
    for piece in times:
        served = (home[node] for node in piece if node in home)
        groups[piece if piece in homes else next(served, piece)].append(piece)
    for group, members in groups.items():
        touched = {node for member in members for node in member}
        nodes = tuple(sorted(node for node in touched if home.get(node, group) == group))
        yield ProfileEntry(
            nodes,
            tuple(steps[node][0].name for node in nodes),
            backend,
            sum(times[member] for member in members),
            sum(count_operations(step) for node in nodes for step in steps[node]),
            _leader([steps[node][0] for node in nodes]),
        )


def _leader(steps: Sequence[Step]) -> str:
    """The one with the most products, or else the first that reads the most."""

    def work(step: Step) -> tuple[int, bool, int]:
        computes = step.name not in _MOVERS and not step.bodies
        return count_operations(step), computes, max((v.size for v in step.operands), default=0)

    return max(steps, key=work).name if steps else "(copies)"

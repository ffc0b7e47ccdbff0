"""Compile a plan's partitions once, and chain them into runners."""

from __future__ import annotations

import logging
import os
from dataclasses import replace

from litelower.planning.log import log, log_late_refusals, log_plan
from litelower.planning.partitioner import Stage
from litelower.planning.plan import Plan
from litelower.runtime.binding import OutputPool
from litelower.runtime.collector import seldom_collecting
from litelower.runtime.joining import JoinedRunner
from litelower_lowering.analysis.memory import available_memory, check_planned_memory
from litelower_lowering.backends.base import LateRefusal
from litelower_lowering.execution.programs import BufferedRunner, Program
from litelower_lowering.execution.tape import Task, record
from litelower_lowering.ir.limits import LARGEST_PLANNED_BYTES, LIMIT_EXCEEDED
from litelower_lowering.ir.steps import Graph
from litelower_lowering.runtime import Runner, Runtime
from litelower_models.diagnostics import ModelError

PRECISIONS = ("float32", "bf16")


class Executor:
    def __init__(
        self,
        plan: Plan,
        num_threads: int | None = None,
        precision: str = "float32",
        *,
        state_of: Runtime | None = None,
    ) -> None:
        """`state_of` is the runtime of an earlier plan of the model, whose state carries on."""
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {PRECISIONS}, not {precision!r}")
        plan.raise_if_nothing_runs()
        self.plan = plan
        self.runtime = replace(
            state_of or Runtime(),
            threads=thread_count(num_threads),
            precision=precision,
            runner_for=self.runner,
            initialisers=plan.initialisers,
        )
        self._programs: dict[Stage, Program] = {}
        self.pool = OutputPool()
        if log.isEnabledFor(logging.INFO):
            log_plan(plan)
        self.runtime.initialise()

    def check(self, entry: int) -> None:
        """Raise ModelError if a call of that subgraph reaches a fault, or lacks the memory."""
        self.plan.raise_for_errors(entry)
        available = available_memory() or LARGEST_PLANNED_BYTES  # the plan is within that limit
        is_scarce = available < LARGEST_PLANNED_BYTES
        if is_scarce and (errors := check_planned_memory([self.plan.entries[entry]], available)):
            raise ModelError(errors)

    def runner(self, graph: Graph, *, is_entry: bool = False) -> Runner:
        """A runner for a graph, with its own scratch memory.

        For an entry, whose results are never fed back uncopied, it is a `BufferedRunner` if all
        of its partitions have one.
        """
        if graph is self.plan.entries.get(graph.index):
            self.check(graph.index)
            is_entry = True
        try:
            with seldom_collecting():
                return self._runner(graph, is_entry)
        except MemoryError:
            message = "compiling the model needs more memory than this process can have"
            raise ModelError([LIMIT_EXCEEDED(message)]) from None

    def _runner(self, graph: Graph, is_entry: bool) -> Runner:
        tasks = [
            Task(program.instantiate(), stage.partition.inputs, stage.partition.outputs)
            for stage, program in self.programs(graph).items()
        ]
        if len(tasks) == 1 and tasks[0][1:] == (graph.inputs, graph.outputs):
            return tasks[0].run
        if (
            is_entry
            and all(isinstance(task.run, BufferedRunner) for task in tasks)
            and not any(value.is_variable for value in (*graph.inputs, *graph.outputs))
        ):
            return JoinedRunner(tasks, graph)
        return record(tasks, graph.inputs, graph.outputs, self.runtime)

    def programs(self, graph: Graph) -> dict[Stage, Program]:
        """A graph's compiled stages, in order. Nodes that are refused now are placed again."""
        while True:
            planned = self.plan.graphs.get(graph)
            # The caller of a graph that was analysed at run time decides how long to keep it.
            kept = self._programs if planned else {}
            programs = {}
            for stage in (planned or self.plan.plan_graph(graph)).stages:
                try:
                    # Two threads may both compile a stage. The first to finish wins.
                    programs[stage] = kept.get(stage) or kept.setdefault(
                        stage, self._compile(stage)
                    )
                except LateRefusal as late:
                    log_late_refusals(late.refusals)
                    for each in programs:
                        kept.pop(each, None)
                    self.plan.place_again(stage, late.refusals)
                    break
            else:
                return programs

    def _compile(self, stage: Stage) -> Program:
        assert stage.engine is not None
        return stage.engine.compile(stage.partition, self.runtime)

    def program_bytes(self) -> int:
        """The weights and code that nothing but this executor holds.

        A program that shares its weights says in `own_bytes` what it has besides.
        """
        total = 0
        for stage, program in list(self._programs.items()):
            if (own := getattr(program, "own_bytes", None)) is None:
                used = {value for step in stage.partition.steps for value in step.operands}
                own = sum(value.nbytes for value in used if value.is_constant)
            total += own
        return total

    def release(self) -> None:
        """Free the compiled programs now. The runtime refers back here, so they would linger."""
        self._programs.clear()
        self.pool = OutputPool()


def thread_count(num_threads: int | None) -> int:
    """As in LiteRT, None and 0 mean one thread and -1 leaves the choice to the runtime."""
    if num_threads is not None and num_threads < -1:
        raise ValueError(f"num_threads must be -1 or more, not {num_threads}")
    return (os.cpu_count() or 1) if num_threads == -1 else num_threads or 1

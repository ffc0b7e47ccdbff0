"""Compile a plan's partitions once, and chain them into runners."""

from __future__ import annotations

import logging
import os

from litelower.partitioner import Stage
from litelower.plan import Plan
from litelower_lowering.backends.base import Program
from litelower_lowering.runtime import Runner, Runtime
from litelower_lowering.steps import Graph
from litelower_lowering.tape import Task, record

log = logging.getLogger("litelower")
log.addHandler(logging.NullHandler())


class Executor:
    def __init__(
        self, plan: Plan, num_threads: int | None = None, precision: str = "float32"
    ) -> None:
        plan.raise_for_errors()
        self.plan = plan
        self.runtime = Runtime(thread_count(num_threads), precision, runner_for=self.runner)
        self._programs: dict[Stage, Program] = {}

    def runner(self, graph: Graph) -> Runner:
        """A runner for a planned graph, with its own scratch memory.

        Where one partition covers the graph, this is that partition's own runner, and so it may be
        a `BufferedRunner`.
        """
        tasks = [
            Task(
                self._program(stage).instantiate(), stage.partition.inputs, stage.partition.outputs
            )
            for stage in self.plan.graphs[graph].stages
        ]
        if len(tasks) == 1 and tasks[0][1:] == (graph.inputs, graph.outputs):
            return tasks[0].run
        return record(tasks, graph.inputs, graph.outputs, self.runtime)

    def _program(self, stage: Stage) -> Program:
        if stage not in self._programs:
            assert stage.engine is not None
            self._programs[stage] = stage.engine.compile(stage.partition, self.runtime)
        return self._programs[stage]


def thread_count(num_threads: int | None) -> int:
    """As in LiteRT, None and 0 mean one thread and -1 leaves the choice to the runtime."""
    if num_threads is not None and num_threads < -1:
        raise ValueError(f"num_threads must be -1 or more, not {num_threads}")
    return (os.cpu_count() or 1) if num_threads == -1 else num_threads or 1

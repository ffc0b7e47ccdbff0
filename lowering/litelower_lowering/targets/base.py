"""A target is a list of named constraints, which yields its findings and its page of the docs."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from litelower_lowering.analysis.export import Spec
from litelower_lowering.targets.report import Effect, Section, StockReport
from litelower_models.graph import Model

Subject = TypeVar("Subject", bound=Spec)
ReportType = TypeVar("ReportType", bound=StockReport)

# Yields a reason for each limit that the node breaks. Only the first is ever asked for, so later
# checks, and later constraints, trust earlier ones.
Check = Callable[[Subject], Iterator[str]]


@dataclass(frozen=True)
class Constraint:
    name: str
    text: str  # what must hold, for the docs
    ops: tuple[str, ...] = ()  # none for every node
    effect: Effect = "refused"
    fix: str | None = None


@dataclass(frozen=True)
class Breach:
    constraint: Constraint
    reason: str
    behind: int | None = None


class Constraints(Generic[Subject]):
    """Checked in the order in which they were added."""

    def __init__(self) -> None:
        self._listed: list[Constraint] = []
        self._checks: list[tuple[Constraint, Check[Subject]]] = []
        self._by_op: dict[str, list[tuple[Constraint, Check[Subject]]]] = {}
        self.ops: set[str] = set()  # those that a constraint names

    def __iter__(self) -> Iterator[Constraint]:
        return iter(self._listed)

    def rule(
        self, *ops: str, effect: Effect = "refused", fix: str | None = None
    ) -> Callable[[Check[Subject]], Check[Subject]]:
        """Add a check of single nodes. Its name and its docstring go into the docs."""

        def register(check: Check[Subject]) -> Check[Subject]:
            name = check.__name__.strip("_").replace("_", "-")
            text = " ".join((inspect.getdoc(check) or "").split())
            self._checks.append((self.state(name, text, *ops, effect=effect, fix=fix), check))
            self._by_op.clear()
            self.ops.update(ops)
            return check

        return register

    def state(
        self, name: str, text: str, *ops: str, effect: Effect = "refused", fix: str | None = None
    ) -> Constraint:
        """Add one that spans several nodes, and that the target checks by itself."""
        self._listed.append(Constraint(name, text, ops, effect, fix))
        return self._listed[-1]

    def breach(self, node: Subject) -> Breach | None:
        """The first constraint that the node breaks."""
        if node.op not in self._by_op:
            applying = ((c, check) for c, check in self._checks if not c.ops or node.op in c.ops)
            self._by_op[node.op] = list(applying)
        for constraint, check in self._by_op[node.op]:
            if reason := next(check(node), None):
                return Breach(constraint, reason)
        return None


class Target(ABC, Generic[ReportType]):
    """Another runtime, which is predicted and never run."""

    name: str  # as the user gives it: "gpu", "tflite-2.14"
    family: str  # names its page of the docs and its rewrites: "gpu", "tflite"
    title: str  # "LiteRT's GPU delegate"
    about: str  # Markdown that opens its page of the docs
    left_out_title: str  # "Left on the CPU"
    warnings_title = "It fails or is wrong"
    constraints: Sequence[Constraints[Any]]

    @abstractmethod
    def predict(self, model: Model) -> ReportType:
        """For the file as it is. An ill-formed node is a finding, and never an exception."""

    @abstractmethod
    def headline(self, report: ReportType) -> str:
        """The verdict, in one sentence."""

    def sections(self, report: ReportType) -> list[Section]:
        """The fields that this target adds to the report, for people."""
        return []

    def cost(self, report: ReportType) -> tuple[float, ...]:
        """Lower is better, compared in order. `convert` never raises it."""
        return not report.loads, len(report.left_out), len(report.warnings), report.partitions

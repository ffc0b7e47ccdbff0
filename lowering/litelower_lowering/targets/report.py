"""What a prediction says, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# refused: the target does not take the node. stranded: it would, but for another node.
# fails: the model does not load or run because of it. wrong: it runs, and may give wrong values.
Effect = Literal["refused", "stranded", "fails", "wrong"]


@dataclass(frozen=True)
class StockFinding:
    subgraph: int
    node: int
    op: str
    name: str
    reason: str
    convert_cures: bool = False
    effect: Effect = "refused"
    constraint: str = ""  # its name on the target's page of the docs
    fix: str | None = None
    behind: int | None = None  # for a stranded node, the refused node that holds it back
    needs_input_shape: bool = False  # `convert` cures it only with `--input-shape`


@dataclass(frozen=True)
class StockReport:
    """A target with more to say adds its fields in a subclass."""

    nodes: int
    partitions: int  # the target's, over all subgraphs
    left_out: tuple[StockFinding, ...]  # the nodes that the target does not run
    warnings: tuple[StockFinding, ...]  # the nodes that it takes, and fails on or gets wrong
    # After `litelower convert`; None where it cannot convert the model, or was not tried.
    converted_partitions: int | None = None
    converted_left_out: int | None = None
    target: str = "xnnpack"
    loads: bool = True  # whether the runtime gets as far as running the model
    # After `convert --input-shape`, for a model with open dimensions where that cures more.
    sized_left_out: int | None = None

    @property
    def is_whole(self) -> bool:
        """Whether the target runs every node, and runs it right."""
        return self.loads and not self.left_out and not self.warnings


@dataclass(frozen=True)
class Section:
    """A titled part of a report, for any renderer: a table, lines to paste, or both."""

    title: str
    headings: tuple[str, ...] = ()  # one that starts with ">" is over numbers
    rows: tuple[tuple[str, ...], ...] = ()
    lines: tuple[str, ...] = ()

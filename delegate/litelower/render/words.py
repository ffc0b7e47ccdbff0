"""Phrases that every format of a report shares."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING

from litelower_models.diagnostics import printable
from litelower_models.names import short_name

if TYPE_CHECKING:
    from litelower.planning.report import NodeReport, Report


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, most: int) -> str:
    """A name, printable and at most `most` long."""
    return short_name(printable(text), most)


def spans(indices: Iterable[int], most: int | None = 6) -> str:
    """Runs of consecutive numbers, as in "0-11, 14, 16-20"."""
    runs = groupby(enumerate(sorted(set(indices))), lambda entry: entry[1] - entry[0])
    numbers = ([index for _, index in run] for _, run in runs)
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in numbers]
    return ", ".join(parts[:most] + ["..."] * bool(most and len(parts) > most))


def node_spans(nodes: Iterable[NodeReport], most: int | None = 6) -> str:
    """Node indices, as in "0-11; subgraph 2: 4"."""
    parts = [
        (f"subgraph {subgraph}: " if subgraph else "") + spans((n.index for n in group), most)
        for subgraph, group in groupby(nodes, lambda node: node.subgraph)
    ]
    return "; ".join(parts[:most] + ["..."] * bool(most and len(parts) > most))


def tally(names: Iterable[str], most: int = 3) -> str:
    """The commonest names, as in "35 CONV_2D, 10 ADD, 4 more"."""
    ranked = Counter(names).most_common()
    rest = sum(count for _, count in ranked[most:])
    return ", ".join([f"{n} {name}" for name, n in ranked[:most]] + [f"{rest} more"] * bool(rest))


def summary(report: Report) -> str:
    """As in "68 nodes: 66 delegated, 2 folded"."""
    statuses = ", ".join(f"{count:,} {status}" for status, count in report.counts.items() if count)
    within = f" in {len(report.subgraphs)} subgraphs" if len(report.subgraphs) > 1 else ""
    return f"{counted(len(report.nodes), 'node')}{within}{': ' if statuses else ''}{statuses}"


def gravity(report: Report) -> str:
    """How the verdict is coloured: error, warning or passed."""
    if not report.ok:
        return "error"
    has_warning = any(finding.severity == "warning" for finding in report.diagnostics)
    return "warning" if has_warning or report.counts["unsupported"] else "passed"


def verdict(report: Report) -> str:
    """Whether the model runs, in one sentence."""
    severities = Counter(finding.severity for finding in report.diagnostics)
    if severities["error"]:
        return f"Refused: {counted(severities['error'], 'error')}."
    counts = report.counts
    fallen = (node for node in report.nodes if node.status == "unsupported")
    on_host = sum(report.runs_on(node) != "numpy" for node in fallen)
    by_definition = counts["unsupported"] - on_host
    remarks = [
        on_host and f"{counted(on_host, 'node')} on the host",
        by_definition and f"{counted(by_definition, 'node')} falling back to numpy",
        counts["dynamic"] and counted(counts["dynamic"], "dynamic node"),
        severities["warning"] and counted(severities["warning"], "warning"),
    ]
    caveats = ", ".join(remark for remark in remarks if remark)
    runs = f"Runs in {counted(len(report.partitions), 'partition')}"
    if len(entries := {signature.subgraph for signature in report.signatures}) > 1:
        runs += f" over {len(entries)} signatures"
    return f"{runs}, with {caveats}." if caveats else f"{runs}, with no fallback and no warning."

"""Benchmarks and profiles as terminal tables."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from rich.console import RenderableType

from litelower.render import words
from litelower.render.terminal import table
from litelower.tools.bench import Measurement
from litelower.tools.bench.footprint import STOCK
from litelower.tools.bench.profiling import ProfileEntry, totals_by_operator
from litelower.tools.generate import Generation
from litelower_models.diagnostics import printable

_ENDINGS: dict[str | None, str] = {
    "max-tokens": ". The reply was cut at --max-tokens.",
    "cache-full": ". The reply was cut where the model's cache became full.",
}


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def bench_text(rows: Sequence[Measurement]) -> list[RenderableType]:
    stock = next(row.median for row in rows if row.engine == STOCK)
    headings = [
        "engine",
        ">nodes",
        ">median",
        ">p90",
        ">p99",
        ">speed",
        ">first load",
        ">load",
        ">memory",
    ]
    cells = (
        [
            row.engine,
            "" if row.nodes is None else str(row.nodes),
            *map(duration, (row.median, row.p90, row.p99)),
            f"{stock / row.median:.2f}x" if stock else "",
            *map(duration, (row.cold_load, row.load)),
            f"{(row.memory_bytes or 0) / 1e6:.1f} MB",
        ]
        for row in rows
        if row.median
    )
    failures = (printable(f"{r.engine} cannot run it: {r.failure}") for r in rows if r.failure)
    return [table(headings, cells), *failures]


def profile_text(entries: Sequence[ProfileEntry]) -> list[RenderableType]:
    total = sum(entry.seconds for entry in entries)

    def figures(seconds: float, operations: int) -> list[str]:
        rate = f"{operations / seconds / 1e9:.1f}" if operations and seconds else ""
        return [duration(seconds), f"{seconds / (total or 1):.1%}", rate]

    totals = [
        [printable(each.op), str(each.count), *figures(each.seconds, each.operations)]
        for each in totals_by_operator(entries)
    ]
    cells = [
        [_nodes(e), words.tally(e.ops, 4), e.backend, *figures(e.seconds, e.operations)]
        for e in entries
    ]
    measures = [">time", ">share", ">GOP/s"]
    return [
        table(["operator", ">count", *measures], [*totals, ["total", "", duration(total), "", ""]]),
        "",
        table(["nodes", "operators", "back end", *measures], cells),
    ]


def generation_text(reply: Generation) -> str:
    prefilled, parts = len(reply.prompt_tokens) - 1, []
    if prefilled:
        parts.append(
            f"prefill: {prefilled} tokens, {prefilled / reply.prefill_seconds:,.0f} tokens/s"
        )
    parts.append(
        f"decode: {reply.steps} tokens, {reply.steps / reply.decode_seconds:,.1f} tokens/s"
    )
    return "; ".join(parts) + _ENDINGS.get(reply.ending, "")


def _nodes(entry: ProfileEntry) -> str:
    return "; ".join(
        (f"subgraph {subgraph}: " if subgraph else "") + words.spans(index for _, index in nodes)
        for subgraph, nodes in groupby(entry.nodes, lambda node: node[0])
    )

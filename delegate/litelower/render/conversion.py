"""What `convert` did, for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import astuple

from rich.console import RenderableType
from rich.text import Text

from litelower.render.terminal import heading, indented, table
from litelower.render.words import shortened
from litelower.tools.convert import Conversion
from litelower.tools.convert.quantize.report import Mend
from litelower_lowering.rewrite import Change
from litelower_models.diagnostics import printable

_MEASURES = ("bytes", "nodes", "XNNPACK partitions", "nodes outside XNNPACK")
_MOST_LISTED = 4
_UNQUANTIZED = ("kept", "left")


def conversion_text(result: Conversion, name: str, *, every: bool) -> Iterator[RenderableType]:
    yield Text.assemble("wrote ", (printable(name), "bold"))
    figures = zip(_MEASURES, astuple(result.before), astuple(result.after), strict=False)
    rows = [(measure, f"{before:,}", f"{after:,}") for measure, before, after in figures]
    if result.target != "xnnpack":
        old, new = result.before, result.after
        rows[2:] = [
            (
                f"nodes that {result.target} leaves out",
                f"{old.nodes_left_out:,}",
                f"{new.nodes_left_out:,}",
            ),
            (f"nodes that {result.target} gets wrong", f"{old.warnings:,}", f"{new.warnings:,}"),
            (
                f"loads on {result.target}",
                "yes" if old.loads else "no",
                "yes" if new.loads else "no",
            ),
        ]
    yield indented(table(("", ">before", ">after"), rows))
    if result.changes:
        yield heading("Changes")
        yield indented(table(("kind", "where", "what"), _rows(result.changes, every)))
    if result.mends:
        is_mended = result.plain_error and any(m.kind not in _UNQUANTIZED for m in result.mends)
        plain = f"Mended, as plain quantization is {result.plain_error or 0:.2g} off"
        yield heading(plain if is_mended else "Not quantized")
        columns = ("kind", "where", "why", ">layers", ">bytes", ">outside XNNPACK")
        yield indented(table(columns, _mend_rows(result.mends, every)))
    elif result.plain_error is not None:
        yield heading("Quantized, and nothing needed mending")
    elif not result.changes and result.before == result.after:
        yield heading("Nothing needed to change")
    yield heading("Outputs against the source" if result.differences else "Outputs are unchecked")
    if result.differences:
        errors = [
            (
                d.name,
                f"{d.relative_rms:.2g}",
                f"{d.largest:.3g}",
                "flat, so it proves little" if d.is_flat else d.remark,
            )
            for d in result.differences
        ]
        yield indented(table(("output", ">relative RMS", ">largest", ""), errors))
    if result.stock_refusal:
        message = f"stock LiteRT cannot load the result: {printable(result.stock_refusal)}"
        yield Text.assemble("\n", ("warning", "bold yellow"), ": ", message)


def _mend_rows(mends: Sequence[Mend], every: bool) -> Iterator[tuple[str, ...]]:
    """Mends of one kind at one operator share a row, with all their costs, if there are many."""
    groups: dict[tuple[str, str], list[Mend]] = {}
    for mend in mends:
        groups.setdefault((mend.kind, mend.op), []).append(mend)
    for group in groups.values():
        for shared in [[m] for m in group] if every or len(group) <= _MOST_LISTED else [group]:
            first, others = shared[0], len(shared) - 1
            place = f"subgraph {first.subgraph} " if first.subgraph else ""
            place += "" if first.node is None else f"node {first.node} "
            yield (
                first.kind,
                f'{place}{first.op} "{shortened(first.name, 24)}"' if first.op else "",
                first.message + (f" (and {others} more; see --all)" if others else ""),
                str(sum(mend.layers for mend in shared)),
                f"{sum(mend.added_bytes for mend in shared):+,}",
                f"{sum(mend.added_outside_xnnpack for mend in shared):+}",
            )


def _rows(changes: Sequence[Change], every: bool) -> Iterator[tuple[str, str, str]]:
    """Changes of one kind to one operator share a row if there are many."""
    groups: dict[tuple[str, int, str | None], list[Change]] = {}
    for change in changes:
        groups.setdefault((change.kind, change.subgraph, change.op), []).append(change)
    for (kind, subgraph, op), group in groups.items():
        prefix = f"subgraph {subgraph} " if subgraph else ""
        is_short = every or len(group) <= _MOST_LISTED
        for change in sorted(group, key=lambda c: c.node or 0)[: None if is_short else 1]:
            more = "" if is_short else f" (and {len(group) - 1} more; see --all)"
            node = "" if op is None else f"node {change.node} {op}"
            yield kind, prefix + node, change.message + more

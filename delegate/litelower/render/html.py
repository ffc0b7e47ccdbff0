"""A report as one web page that needs no network."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from litelower.planning.report import Report
from litelower.render import overview, words
from litelower.render.diagram import Box, Profile, TargetView, diagram, duration, node_id, timings
from litelower.render.layout import lay_out
from litelower_models.diagnostics import Diagnostic, printable, readable

# The page opens at the first node of the first of these kinds that it has.
_GRAVEST_FIRST = ("invalid", "fails", "wrong", "refused", "host", "dynamic")
_PLACELESS = ("invalid", "dynamic", "folded")


@dataclass(frozen=True)
class _Notice:
    """One thing that is said of a node, or of several."""

    severity: str
    title: str
    location: str
    message: str
    fix: str | None
    boxes: Sequence[Box]


def to_html(
    report: Report,
    title: str = "model",
    profile: Profile | None = None,
    *,
    target: TargetView | None = None,
) -> str:
    """The graph with its partitions, a node table linked to it, and the diagnostics.

    `profile` adds time bars. It maps each fused group, a tuple of (subgraph, index), to seconds.
    With `target`, the page shows where another runtime puts each node.
    """
    drawn = diagram(report, profile, target)
    boxes = [box for box in drawn.boxes if box.node]
    templates = Environment(
        loader=PackageLoader(__package__, "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        printable=printable,
        readable=readable,
        shortened=words.shortened,
        duration=duration,
        detail=overview.detail,
    )
    notices = _notices(report, boxes, target)
    kinds = Counter(box.kind for box in boxes)
    links = [link for panel in drawn.panels.values() for link in panel.links]
    passes = target and target.passes and report.ok
    return templates.get_template("page.html").render(
        title=title,
        target=target,
        summary=_summary(report, kinds, target),
        verdict=target.summary if target else words.verdict(report),
        gravity=("passed" if passes else "warning") if target else words.gravity(report),
        interfaces=list(overview.interfaces(report)),
        facts=[*(target.facts if target else ()), *overview.facts(report)],
        notices=notices,
        flagged={box: notice.severity for notice in reversed(notices) for box in notice.boxes},
        first=_first_concern(boxes, notices),
        diagram=drawn,
        boxes={(box.node.subgraph, box.node.index): box for box in boxes if box.node},
        links=links,
        layout=lay_out(drawn),
        kinds=kinds,
        distant=Counter(link.target for link in links if link.is_long),
        profile=profile,
        timings=timings(report, profile),
        slowest=max((profile or {}).values(), default=0) or 1,
    )


def _summary(report: Report, kinds: Counter[str], target: TargetView | None) -> str:
    """The same counts as on the chips."""

    def share(kind: str, count: int) -> str:
        is_place = kind == target.default if target else kind not in _PLACELESS
        return f"{count:,} {'on ' * is_place}{'failing' if kind == 'fails' else kind}"

    shares = ", ".join(share(*entry) for entry in kinds.items())
    within = f" in {len(report.subgraphs)} subgraphs" * (len(report.subgraphs) > 1)
    return f"{words.counted(len(report.nodes), 'node')}{within}{': ' * bool(shares)}{shares}"


def _notices(report: Report, boxes: Sequence[Box], target: TargetView | None) -> list[_Notice]:
    """Errors first. Our own warnings say nothing of another runtime."""
    by_id = {box.id: box for box in boxes}
    alike: defaultdict[object, list[Diagnostic]] = defaultdict(list)
    for finding in report.diagnostics:
        if finding.severity == "error":
            alike[finding].append(finding)
        elif finding.severity == "warning" and not target:
            alike[finding.code, finding.message].append(finding)
    notices = [
        _Notice(
            first.severity,
            f"{first.severity}[{first.code}]",
            first.location,
            first.message,
            first.fix,
            [by_id[node_id(d.subgraph or 0, d.node)] for d in (first, *rest) if d.node is not None],
        )
        for first, *rest in alike.values()
    ]
    judged = defaultdict(list)
    for box in boxes:
        if target and box.node and (verdict := target.verdict(box.node)).reason:
            is_follower = verdict.kind == "stranded"
            judged[is_follower, verdict, "" if is_follower else box.node.op].append(box)
    for (is_follower, verdict, _), members in sorted(judged.items(), key=lambda each: each[0][0]):
        severity, location = "note" if is_follower else "warning", f"node {members[0].title}"
        notices.append(
            _Notice(severity, verdict.kind, location, verdict.reason, verdict.fix, members)
        )
    return sorted(notices, key=lambda notice: notice.severity != "error")


def _first_concern(boxes: Sequence[Box], notices: Sequence[_Notice]) -> Box | None:
    """An error, or else a node that falls back, or else one with a warning."""
    concerns = [box for notice in notices if notice.severity == "error" for box in notice.boxes]
    concerns += (box for kind in _GRAVEST_FIRST for box in boxes if box.kind == kind)
    fallen = (b for b in boxes if b.frame and b.node and b.node.status == "unsupported")
    concerns += (*fallen, *(box for notice in notices for box in notice.boxes))
    return concerns[0] if concerns else None

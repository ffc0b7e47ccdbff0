"""A report as one web page that needs no network."""

from __future__ import annotations

from collections import Counter

from jinja2 import Environment, PackageLoader, StrictUndefined

from litelower.planning.report import Report
from litelower.render import words
from litelower.render.diagram import Profile, colours, diagram, node_id, timings
from litelower.render.layout import lay_out
from litelower_models.diagnostics import printable


def to_html(report: Report, title: str = "model", profile: Profile | None = None) -> str:
    """The graph with its partitions, a node table linked to it, and the diagnostics.

    `profile` adds time bars. It maps each fused group, a tuple of (subgraph, index), to seconds.
    """
    drawn = diagram(report, profile)
    templates = Environment(
        loader=PackageLoader(__package__, "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(printable=printable, shortened=words.shortened)
    findings = [finding for finding in report.diagnostics if finding.severity != "note"]
    return templates.get_template("page.html").render(
        title=title,
        report=report,
        summary=words.summary(report),
        verdict=words.verdict(report),
        gravity=words.gravity(report),
        findings=sorted(findings, key=lambda finding: finding.severity != "error"),
        diagram=drawn,
        layout=lay_out(drawn),
        kinds=Counter(box.kind for box in drawn.boxes if box.node),
        distant=Counter(link.target for link in drawn.links if link.is_long),
        colours=colours(report),
        timings=timings(profile),
        slowest=max((profile or {}).values(), default=0) or 1,
        node_id=node_id,
    )

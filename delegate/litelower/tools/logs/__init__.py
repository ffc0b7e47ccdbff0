"""Explain what a device printed: the nodes in the user's file, the cause and the fix."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass, replace
from typing import Any

from litelower.tools.logs import delegates, interpreter, micro  # noqa: F401  (they fill the table)
from litelower.tools.logs.messages import READERS, Message
from litelower.tools.logs.subject import OtherModel, Place, Reading, Subject
from litelower.tools.logs.text import MOST_BYTES, LogText, log_lines, wrapping_width
from litelower_models.format.reader import ModelSource, read_model

FORMAT_VERSION = 1
OTHER_MODEL = "other-model"


@dataclass(frozen=True)
class LoggedNode:
    subgraph: int
    node: int
    op: str
    name: str


@dataclass(frozen=True)
class LogFinding:
    line: int  # from 1, where the message first stands
    nodes: tuple[LoggedNode, ...]
    cause: str
    fix: str
    kind: str
    message: str  # the words that were recognised
    times: int = 1


@dataclass(frozen=True)
class LogReport:
    findings: tuple[LogFinding, ...]
    lines: int
    # False if any message cannot be about the model. None with no model, or with no finding.
    matches_model: bool | None

    def as_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def explain_log(log: str | bytes | os.PathLike[str], model: ModelSource | None = None) -> LogReport:
    """`log` is the text itself, its bytes in any usual encoding, or a `Path` to it.

    With `model`, each finding names its nodes, and says whether `convert` cures them.
    """
    if isinstance(log, os.PathLike):
        with open(log, "rb") as file:
            log = file.read(MOST_BYTES + 1)
    lines = log_lines(log)
    subject = None if model is None else Subject(read_model(model, mapped=True))
    findings = _findings(LogText(lines), subject)
    if width := wrapping_width(lines):
        findings = max(_findings(LogText(lines, width), subject), findings, key=_understood)
    matches = _understood(findings) == len(findings) if subject and findings else None
    return LogReport(findings, len(lines), matches)


def _understood(findings: tuple[LogFinding, ...]) -> int:
    return sum(finding.kind != OTHER_MODEL for finding in findings)


def _findings(text: LogText, subject: Subject | None) -> tuple[LogFinding, ...]:
    found = [(m, kind, read) for kind, known, read in READERS for m in known.finditer(text.text)]
    findings: dict[object, LogFinding] = {}
    if subject:
        subject.later_totals.clear()
    for match, kind, read in sorted(found, key=lambda each: each[0].start()):
        words = " ".join(match[0].split())
        try:
            reading = read(Message(match), subject)
        except OtherModel as conflict:
            cause = f"this message and the model do not belong together: {conflict}"
            reading, kind = Reading(cause, "give the very file that the device loaded"), OTHER_MODEL
        if reading is None:
            continue
        key = words, reading.cause, *reading.places[:1], len(reading.places)
        if first := findings.get(key):
            findings[key] = replace(first, times=first.times + 1)
        else:
            nodes = tuple(_node(p, subject) for p in sorted(reading.places)) if subject else ()
            line = text.line_at(match.start())
            findings[key] = LogFinding(line, nodes, reading.cause, reading.fix, kind, words)
    return tuple(findings.values())


def _node(place: Place, subject: Subject) -> LoggedNode:
    node, tensors = subject.node(place), subject.model.subgraphs[place[0]].tensors
    names = (tensors[index].name for index in node.outputs if 0 <= index < len(tensors))
    return LoggedNode(*place, node.op, next(names, ""))

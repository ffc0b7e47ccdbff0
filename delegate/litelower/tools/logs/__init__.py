"""Explain what a device printed: the nodes in the user's file, the cause and the fix."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass, replace
from typing import Any

from litelower.tools.logs import delegates, interpreter, micro  # noqa: F401  (they fill the table)
from litelower.tools.logs.messages import READERS, Message
from litelower.tools.logs.subject import OtherModel, Reading, Subject
from litelower.tools.logs.text import MOST_BYTES, LogText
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
    text = LogText(log)
    subject = None if model is None else Subject(read_model(model, mapped=True))
    found = [(m, kind, read) for kind, known, read in READERS for m in known.finditer(text.text)]
    findings: dict[object, LogFinding] = {}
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
            nodes, line = _nodes(reading, subject), text.line_at(match.start())
            findings[key] = LogFinding(line, nodes, reading.cause, reading.fix, kind, words)
    matches = all(finding.kind != OTHER_MODEL for finding in findings.values())
    verdict = matches if subject and findings else None
    return LogReport(tuple(findings.values()), text.line_count, verdict)


def _nodes(reading: Reading, subject: Subject | None) -> tuple[LoggedNode, ...]:
    nodes = []
    for number, position in sorted(reading.places) if subject else ():
        assert subject is not None
        node, tensors = subject.node((number, position)), subject.model.subgraphs[number].tensors
        names = (tensors[index].name for index in node.outputs if 0 <= index < len(tensors))
        nodes.append(LoggedNode(number, position, node.op, next(names, "")))
    return tuple(nodes)

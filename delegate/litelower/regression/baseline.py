"""Record each node's verdict and codes in a file, and compare models with that file later."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from litelower.placement import Placer
from litelower.plan import Plan
from litelower.regression.sources import Models, named_models
from litelower.report import describe
from litelower_models.diagnostics import printable
from litelower_models.files import write_atomically
from litelower_models.reader import ModelSource, read_model

FORMAT = "litelower-baseline"
FORMAT_VERSION = 1

_Entry = dict[str, Any]  # "op", "status" and "codes"
_Entries = dict[str, _Entry]  # by "subgraph:node", and under "model" what belongs to no node


@dataclass(frozen=True)
class Drift:
    model: str
    node: str | None  # "subgraph:index"; None for a model that the baseline lacks
    recorded: _Entry | None
    found: _Entry | None

    def __str__(self) -> str:
        if self.node is None:
            return printable(f"{self.model} is not in the baseline")
        place = "" if self.node == "model" else f" node {self.node.removeprefix('0:')}"
        return printable(f"{self.model}{place}: was {_said(self.recorded)}, is {_said(self.found)}")


@dataclass(frozen=True, repr=False)
class BaselineCheck:
    """True if the file was recorded or nothing has changed, so a test can assert it."""

    recorded: bool
    models: int
    nodes: int
    drifts: tuple[Drift, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.drifts

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join([f"{len(self.drifts)} changes since the baseline", *map(str, self.drifts)])

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "ok": self.ok, **asdict(self)}


def check_baseline(
    models: Models,
    baseline: str | os.PathLike[str],
    *,
    backends: Sequence[str] | None = None,
    update: bool = False,
) -> BaselineCheck:
    """Compare `models` with the file `baseline`. Record them if it is missing, or on `update`.

    Without `backends`, those that the file names are used.
    """
    path, sources = Path(baseline), named_models(models)
    is_new = not path.exists()
    stored_backends, stored = (None, {}) if is_new else _read(path)
    names = list(Placer(stored_backends if backends is None else backends).backends)
    found = {name: _entries(source, names) for name, source in sources.items()}
    nodes = sum(len(entries.keys() - {"model"}) for entries in found.values())
    if is_new or update:
        kept = stored if names == stored_backends else {}
        files = [source for source in sources.values() if isinstance(source, str | os.PathLike)]
        write_atomically(path, _text(names, kept | found).encode(), inputs=files)
        return BaselineCheck(True, len(found), nodes)
    drifts = [Drift(name, None, None, None) for name in found if name not in stored]
    drifts += (
        Drift(name, node, stored[name].get(node), entries.get(node))
        for name, entries in found.items()
        if name in stored
        for node in entries | stored[name]
        if stored[name].get(node) != entries.get(node)
    )
    return BaselineCheck(False, len(found), nodes, tuple(drifts))


def _entries(source: ModelSource, backends: Sequence[str]) -> _Entries:
    # Without fallback, no node goes to the host only because that is faster on this CPU.
    report = describe(Plan(read_model(source, mapped=True), backends, fallback=False))
    entries = {
        f"{node.subgraph}:{node.index}": {
            "op": node.op,
            "status": node.status,
            "codes": sorted({finding.code for finding in node.diagnostics}),
        }
        for node in report.nodes
    }
    if codes := sorted({finding.code for finding in report.model_diagnostics}):
        entries["model"] = {"op": "", "status": "invalid", "codes": codes}
    return entries


def _said(entry: _Entry | None) -> str:
    if entry is None:
        return "absent"
    codes = f" [{', '.join(entry['codes'])}]" if entry["codes"] else ""
    return f"{entry['op']} {entry['status']}{codes}".lstrip()


def _text(backends: Sequence[str], models: dict[str, _Entries]) -> str:
    """JSON with one line for each node, so that a change is one line of a diff."""

    def block(lines: list[str], indent: str) -> str:
        return "{\n" + ",\n".join(f"{indent}  {line}" for line in lines) + f"\n{indent}}}"

    def pairs(mapping: dict[str, Any]) -> list[str]:
        return [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in mapping.items()]

    head = pairs({"format": FORMAT, "format_version": FORMAT_VERSION, "backends": backends})
    body = [f"{json.dumps(name)}: {block(pairs(models[name]), '    ')}" for name in sorted(models)]
    return block([*head, f'"models": {block(body, "  ")}'], "") + "\n"


def _read(path: Path) -> tuple[list[str], dict[str, _Entries]]:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT:
            raise ValueError
        if (version := content["format_version"]) == FORMAT_VERSION:
            for entries in content["models"].values():
                list(map(_said, entries.values()))  # raises for an entry of another form
            return list(map(str, content["backends"])), content["models"]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"{path} is not a litelower baseline") from None
    raise ValueError(
        f"{path} has format version {version}, but this litelower reads {FORMAT_VERSION}; "
        "delete it and record it again"
    )

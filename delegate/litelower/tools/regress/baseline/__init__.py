"""Record what models are and where their nodes run, and compare them with that record later."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from litelower.planning.plan import Plan
from litelower.planning.registry import Backends
from litelower.tools.regress.baseline import fingerprints
from litelower.tools.regress.baseline.matching import changed_nodes
from litelower.tools.regress.baseline.records import (
    ModelRecord,
    NodeRecord,
    read_baseline,
    record,
    to_text,
    with_verdicts_of,
)
from litelower.tools.regress.sources import Models, find_models
from litelower_lowering.targets.catalogue import find_target
from litelower_models.diagnostics import printable
from litelower_models.files import write_atomically
from litelower_models.format.reader import read_model

REPORT_VERSION = 1


class IllFormedWarning(UserWarning):
    """A baseline was recorded of a model that cannot be loaded."""


@dataclass(frozen=True)
class Drift:
    model: str
    message: str
    node: str | None = None  # "subgraph:index", or "model"; None where it is not about codes
    recorded: dict[str, Any] | None = None  # "op", "status" and "codes"
    found: dict[str, Any] | None = None

    def __str__(self) -> str:
        return printable(self.message)


@dataclass(frozen=True, repr=False)
class BaselineCheck:
    """True if the file was recorded or nothing has changed, so a test can assert it."""

    recorded: bool
    models: int
    nodes: int
    drifts: tuple[Drift, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.drifts

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        summary = f"{len(self.drifts)} changes since the baseline"
        return "\n".join([summary, *map(str, self.drifts), *map(printable, self.notes)])

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": REPORT_VERSION, "ok": self.ok, **asdict(self)}


def check_baseline(
    models: Models,
    baseline: str | os.PathLike[str],
    *,
    backends: Backends | None = None,
    target: str | None = None,
    update: bool = False,
) -> BaselineCheck:
    """Compare `models` with the file `baseline`, or record them there on `update`.

    A missing file is recorded too, unless the environment sets CI. With `target`, the verdicts
    are that runtime's. Without it or `backends`, each model is planned as it was recorded.
    """
    if target is not None and backends is not None:
        raise ValueError("a baseline has the verdicts of back ends or of a target, not both")
    target = target and find_target(target).name
    path, (sources, folders) = Path(baseline), find_models(models)
    if not (path.exists() or update) and os.environ.get("CI", "").lower() not in ("", "0", "false"):
        message = f"{path} does not exist, and where CI is set only --update records a baseline"
        return BaselineCheck(False, 0, 0, (Drift("", message),))
    usual, stored = read_baseline(path) if path.exists() else (None, {})
    is_recorded = update or usual is None
    files = {name: each for name, each in sources.items() if isinstance(each, str | os.PathLike)}
    places = {name: _relative(file, path) for name, file in files.items()}
    names = _stored_names(list(sources), places, stored)
    found, notes = {}, []
    targets = {each.target for each in stored.values()}
    usual_target = targets.pop() if len(targets) == 1 else None
    for given, name in names.items():
        known = stored[name].backends if name in stored else usual
        # Without fallback, no node goes to the host only because that is faster on this CPU.
        model = read_model(sources[given], mapped=True)
        plan = Plan(model, known if backends is None else backends, fallback=False)
        found[name] = record(plan, places.get(given), is_stored=is_recorded)
        runtime = target or (stored[name].target if name in stored else usual_target)
        if runtime and backends is None:
            found[name] = with_verdicts_of(runtime, plan, found[name])
        if note := _ill_formed(name, plan):
            notes.append(note)
            if is_recorded:
                warnings.warn(note, IllFormedWarning, stacklevel=2)
    counts = len(found), sum(len(each.labelled_nodes()) for each in found.values())
    listed = [n for n in files if any(map(Path(files[n]).is_relative_to, folders))]
    scope = [_relative(folder, path) for folder in folders]
    gone = _gone(stored, found, scope, [names[name] for name in listed])
    if is_recorded:
        # Format 1 does not say where its models were, so they may be another folder's.
        dropped = [name for name in gone if stored[name].path]
        notes += [f"{name} has gone from its folder, and so from the baseline" for name in dropped]
        records = {name: each for name, each in stored.items() if name not in dropped} | found
        choices = [each.backends for each in records.values()]
        usual = usual if usual in choices else next(iter(choices), [])
        write_atomically(path, to_text(usual or [], records).encode(), inputs=files.values())
        return BaselineCheck(True, *counts, notes=tuple(notes))
    drifts = [Drift(name, f"{name} is in the baseline, but not in the folder") for name in gone]
    for name, new in found.items():
        drifts += _drifts(name, stored.get(name), new)
        if name in stored and stored[name].tensors is None:
            notes.append(
                f"{name} was recorded without shapes, weights or outputs; --update adds them"
            )
    return BaselineCheck(False, *counts, tuple(drifts), tuple(notes))


def _relative(place: str | os.PathLike[str], baseline: Path) -> str:
    with suppress(ValueError):  # on another drive
        place = os.path.relpath(place, baseline.parent)
    return Path(place).as_posix()


def _stored_names(
    names: Sequence[str], places: Mapping[str, str], stored: Mapping[str, ModelRecord]
) -> dict[str, str]:
    """A file keeps the name that it was recorded under when its namesakes come or go."""
    by_place = {each.path: name for name, each in stored.items() if each.path}
    known = {n: by_place.get(places.get(n, ""), n) for n in names}
    is_same_file = {n: PurePosixPath(known[n]).name == PurePosixPath(n).name for n in names}
    return {n: known[n] if is_same_file[n] and known[n] not in names else n for n in names}


def _gone(
    stored: Mapping[str, ModelRecord],
    found: Mapping[str, ModelRecord],
    folders: Sequence[str],
    listed: Sequence[str],
) -> list[str]:
    """Recorded models that `folders` no longer hold. Those that they do hold are `listed`.

    A folder may have moved since, so the places where those were recorded count as well.
    """

    def holders(name: str) -> list[PurePosixPath | None]:
        if (place := stored[name].path) is None:
            return [None]
        depth = max(len(PurePosixPath(place).parts) - place.split("/").count(".."), 1)
        return list(PurePosixPath(place).parents[:depth])

    scope = {*map(PurePosixPath, folders), *(holders(n)[0] for n in listed if n in stored)}
    return [name for name in stored if name not in found and not scope.isdisjoint(holders(name))]


def _ill_formed(name: str, plan: Plan) -> str | None:
    errors = (error for error in plan.errors() if error.code != "not-delegated")
    if codes := ", ".join(sorted({error.code for error in errors})):
        return f"{name} is ill-formed [{codes}]; `litelower inspect` says why"
    return None


def _drifts(name: str, old: ModelRecord | None, new: ModelRecord) -> Iterator[Drift]:
    if old is None:
        yield Drift(name, f"{name} is not in the baseline")
        return
    if old.target != new.target:
        was_for, is_for = (each.target or "litelower's back ends" for each in (old, new))
        yield Drift(name, f"{name} was recorded for {was_for}, not for {is_for}")
        return
    for label, figure in old.figures.items():
        if (current := new.figures.get(label, "absent")) != figure:
            yield Drift(name, f"{name} {label}: was {figure}, is {current}")
    if old.codes != new.codes:
        was, now = ([NodeRecord("", "invalid", (*r.codes,))] * bool(r.codes) for r in (old, new))
        yield _verdict_drift(name, ["model"], was, now)
    before, after = old.labelled_nodes(), new.labelled_nodes()
    for these, those in changed_nodes(before, after):
        was, now = [before[label] for label in these], [after[label] for label in those]
        yield _verdict_drift(name, those or these, was, now)
    if old.tensors is None or new.tensors is None:
        return
    for label in old.tensors | new.tensors:
        declared = [each.get(label, "absent") for each in (old.tensors, new.tensors)]
        if declared[0] != declared[1]:
            yield Drift(name, f"{name} {label}: was {declared[0]}, is {declared[1]}")
    if lost := fingerprints.count_lost(old.weights, new.weights):
        yield Drift(name, f"{name}: {lost} of its {len(old.weights)} weight tensors changed")
    for label, fingerprint in old.outputs.items() if old.tensors == new.tensors else ():
        if label not in new.outputs:
            yield Drift(name, f"{name} {label}: it can no longer be computed")
        elif (gap := fingerprints.distance(fingerprint, new.outputs[label])) > old.tolerances[
            label
        ]:
            moved = f"about {gap:.2g} relative RMS, over {old.tolerances[label]:g}"
            yield Drift(name, f"{name} {label}: its values have moved by {moved}")


def _verdict_drift(
    name: str, labels: Sequence[str], was: Sequence[NodeRecord], now: Sequence[NodeRecord]
) -> Drift:
    """Of several nodes, the message has them all and the other fields the last."""

    def said(nodes: Sequence[NodeRecord]) -> str:
        counts = Counter(map(str, nodes)).items()
        return " + ".join(f"{n} {node}" if n > 1 else node for node, n in counts) or "absent"

    def entry(nodes: Sequence[NodeRecord]) -> dict[str, Any] | None:
        return next(
            ({"op": n.op, "status": n.status, "codes": [*n.codes]} for n in nodes[-1:]), None
        )

    first, last = (label.removeprefix("0:") for label in (labels[0], labels[-1]))
    place = (
        f" nodes {first}-{last}" if first != last else "" if last == "model" else f" node {last}"
    )
    message = f"{name}{place}: was {said(was)}, is {said(now)}"
    return Drift(name, message, labels[-1], entry(was), entry(now))

"""What a baseline holds of each model, and the file that holds it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from litelower.planning.plan import Plan
from litelower.planning.report import describe
from litelower.tools.regress.baseline import fingerprints
from litelower.tools.regress.baseline.fingerprints import Fingerprint
from litelower_lowering.ir.values import Value
from litelower_lowering.targets.catalogue import find_target
from litelower_lowering.targets.report import StockReport
from litelower_models.diagnostics import brackets

FORMAT = "litelower-baseline"
FORMAT_VERSION = 2


@dataclass(frozen=True)
class NodeRecord:
    op: str
    status: str
    codes: tuple[str, ...]
    # These only tell which node it is. Format 1 has neither.
    name: str | None = None
    gives: str | None = None  # its outputs' types and shapes

    def __str__(self) -> str:
        codes = f" [{', '.join(self.codes)}]" if self.codes else ""
        return f"{self.op} {self.status}{codes}".lstrip()


@dataclass
class ModelRecord:
    backends: list[str]
    codes: list[str]  # those that belong to no node
    nodes: dict[str, list[NodeRecord]]  # by subgraph
    # Format 1 has none of the rest.
    path: str | None = None  # from the baseline's folder
    tensors: dict[str, str] | None = None  # the inputs and outputs
    outputs: dict[str, Fingerprint] = field(default_factory=dict)
    tolerances: dict[str, float] = field(default_factory=dict)  # for each of `outputs`
    weights: list[Fingerprint] = field(default_factory=list)
    target: str | None = None  # the runtime whose verdicts `nodes` has, if they are not ours
    figures: dict[str, str] = field(default_factory=dict)  # what it says of the whole model

    def labelled_nodes(self) -> dict[str, NodeRecord]:
        """By "subgraph:index"."""
        return {f"{s}:{i}": node for s, nodes in self.nodes.items() for i, node in enumerate(nodes)}


def record(plan: Plan, path: str | None, *, is_stored: bool) -> ModelRecord:
    """Only a record that `is_stored` needs its tolerances measured."""
    report, nodes = describe(plan), dict[str, list[NodeRecord]]()
    for node in report.nodes:
        codes = tuple(sorted({finding.code for finding in node.diagnostics}))
        entry = NodeRecord(
            node.op, node.status, codes, node.name, ", ".join(map(str, node.outputs))
        )
        nodes.setdefault(str(node.subgraph), []).append(entry)
    model_codes = sorted({finding.code for finding in report.model_diagnostics})
    found = ModelRecord(list(report.backends), model_codes, nodes, path, _interface(plan))
    found.weights = fingerprints.of_weights(plan)
    found.outputs = fingerprints.of_outputs(plan.model)
    if is_stored:
        found.tolerances = fingerprints.output_tolerances(plan.model)
        found.outputs = {name: found.outputs[name] for name in found.tolerances}
    return found


def with_verdicts_of(target: str, plan: Plan, found: ModelRecord) -> ModelRecord:
    """The record with another runtime's verdicts, and its constraints for codes."""
    report = find_target(target).predict(plan.model)
    verdicts = {(str(f.subgraph), f.node): f for f in (*report.warnings, *report.left_out)}

    def judged(node: NodeRecord, place: tuple[str, int]) -> NodeRecord:
        if finding := verdicts.get(place):
            return replace(node, status=finding.effect, codes=(finding.constraint,))
        return replace(node, status="taken", codes=())

    nodes = {
        subgraph: [judged(node, (subgraph, index)) for index, node in enumerate(each)]
        for subgraph, each in found.nodes.items()
    }
    common = {each.name for each in fields(StockReport)} - {"loads", "partitions"}
    figures = {
        name: str(value)
        for name, value in vars(report).items()
        if name not in common and isinstance(value, int | str)
    }
    return replace(found, nodes=nodes, target=report.target, figures=figures)


def _interface(plan: Plan) -> dict[str, str]:
    tensors = {}
    for index, graph in plan.entries.items():
        for role, values in (("input", graph.inputs), ("output", graph.outputs)):
            tables = (getattr(s, f"{role}s") for s in plan.model.signatures if s.subgraph == index)
            names = {tensor: f' "{name}"' for table in tables for name, tensor in table.items()}
            for position, value in enumerate(values):
                label = fingerprints.tensor_label(plan.model, index, role, position)
                tensors[label] = _declaration(value) + names.get(value.index, "")
    return tensors


def _declaration(value: Value) -> str:
    shape = brackets(value.tensor.shape_signature or value.shape)
    quant = value.quant
    scale = f" (scale {quant.scale:.4g}, zero point {quant.zero_point})" if quant else ""
    return f"{value.type} {shape}{scale}"


def to_text(backends: list[str], models: Mapping[str, ModelRecord]) -> str:
    """JSON with one line for each node and no index, so that a change is one line of a diff."""
    records = {name: asdict(models[name]) for name in sorted(models)}
    for each in records.values():
        if each["target"] is None:
            del each["target"], each["figures"]
    head = {"format": FORMAT, "format_version": FORMAT_VERSION, "backends": backends}
    return _layout(head | {"models": records}, "") + "\n"


def _layout(value: Any, indent: str) -> str:
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(key)}: {_layout(each, inner)}" for key, each in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + json.dumps(each) for each in value) + f"\n{indent}]"
    return json.dumps(value)


def read_baseline(path: Path) -> tuple[list[str], dict[str, ModelRecord]]:
    """The back ends for new models, and the records by name. Raises ValueError."""
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT:
            raise ValueError
        if (version := content["format_version"]) in (1, FORMAT_VERSION):
            backends, models = list(map(str, content["backends"])), content["models"]
            if version == 1:
                models = {name: _from_format_1(each, backends) for name, each in models.items()}
            return backends, {name: _parse(each) for name, each in models.items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"{path} is not a litelower baseline") from None
    raise ValueError(
        f"{path} has format version {version}, but this litelower reads 1 and {FORMAT_VERSION}; "
        "upgrade litelower"
    )


def _from_format_1(entries: dict[str, Any], backends: list[str]) -> dict[str, Any]:
    """Its nodes go by "subgraph:index", and the entry "model" has the codes of no node."""
    codes, nodes = entries.pop("model", {"codes": []})["codes"], dict[str, list[Any]]()
    for label in sorted(entries, key=lambda label: list(map(int, label.split(":")))):
        nodes.setdefault(label.split(":")[0], []).append(entries[label])
    return {"backends": backends, "codes": codes, "nodes": nodes}


def _parse(stored: dict[str, Any]) -> ModelRecord:
    """People edit and merge these files, so whatever is used later must raise here."""

    def node(codes: list[str], **texts: str | None) -> NodeRecord:
        known: dict[str, Any] = {key: str(text) for key, text in texts.items() if text is not None}
        return NodeRecord(codes=tuple(map(str, codes)), **known)

    def fingerprint(numbers: list[float], projections: int = 1) -> Fingerprint:
        return [float(number) for number, _ in zip(numbers, range(1 + projections), strict=True)]

    raw = ModelRecord(**stored)
    return ModelRecord(
        list(map(str, raw.backends)),
        list(map(str, raw.codes)),
        {key: [node(**each) for each in nodes] for key, nodes in stored["nodes"].items()},
        raw.path and str(raw.path),
        None if raw.tensors is None else {k: text.strip() for k, text in raw.tensors.items()},
        {name: fingerprint(each, fingerprints.PROJECTIONS) for name, each in raw.outputs.items()},
        {name: float(raw.tolerances[name]) for name in raw.outputs},
        list(map(fingerprint, raw.weights)),
        raw.target and str(raw.target),
        {name: str(figure) for name, figure in raw.figures.items()},
    )

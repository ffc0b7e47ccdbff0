"""What a caller must know of a model, in words that the text and the page share."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from litelower.planning.report import NodeReport, Report, SubgraphReport, TensorReport
from litelower.render import words
from litelower_lowering.targets.versions import parse_release
from litelower_models.diagnostics import brackets, printable

_LONGEST_NAME = 40
_SMALLEST_FAMILY = 5
_MOST_LISTED = 3
_LAST_NUMBER = re.compile(r"(.*\D)(\d{1,9})(\D*)")


@dataclass(frozen=True)
class Port:
    """An input or an output, or a numbered family of them that are alike."""

    role: str
    name: str
    tensor: TensorReport
    remark: str


@dataclass(frozen=True)
class Interface:
    title: str  # empty where the model has one way in
    ports: list[Port]


def interfaces(report: Report, *, grouped: bool = True) -> Iterator[Interface]:
    """Each signature, and the main subgraph if no signature leads to it."""
    graphs = {graph.index: graph for graph in report.subgraphs}
    if not graphs[0].signatures or not report.signatures:
        title = "Main subgraph" if report.signatures else ""
        yield Interface(title, _ports(graphs[0], {}, {}, grouped))
    for signature in report.signatures:
        index = signature.subgraph
        title = f'Signature "{words.shortened(signature.key, 60)}" (subgraph {index})'
        is_only_way = len(report.signatures) == 1 and not index
        ports = _ports(graphs[index], signature.inputs, signature.outputs, grouped)
        yield Interface("" if is_only_way else title, ports)


def _ports(
    graph: SubgraphReport, inputs: Mapping[str, int], outputs: Mapping[str, int], grouped: bool
) -> list[Port]:
    """In the subgraph's order, which is that of positional arguments and of results."""
    ports = []
    for role, tensors, names in (
        ("input", graph.inputs, inputs),
        ("output", graph.outputs, outputs),
    ):
        called = {index: name for name, index in names.items()}
        families: defaultdict[object, list[tuple[str, TensorReport]]] = defaultdict(list)
        named = [(called.get(tensor.index, tensor.name), tensor) for tensor in tensors]
        keys = [_family(*each) if grouped else None for each in named]
        for key, member in zip(keys, named, strict=True):
            families[key].append(member)
        for key, (name, tensor) in zip(keys, named, strict=True):
            if key is None or len(families[key]) < _SMALLEST_FAMILY:
                shown = words.shortened(name, _LONGEST_NAME if grouped else 4 * _LONGEST_NAME)
                own = f'tensor "{words.shortened(tensor.name, _LONGEST_NAME)}"'
                is_plain = any(tensor.name.startswith(f"{key}_{name}") for key in graph.signatures)
                is_plain = is_plain and grouped and "serving_default" not in graph.signatures
                remarks = [_quantization(tensor), own * (tensor.name != name and not is_plain)]
                ports.append(Port(role, shown, tensor, "; ".join(filter(None, remarks))))
            elif families[key][0][1] is tensor:
                ports.append(_family_port(role, families[key]))
    return ports


def _family(name: str, tensor: TensorReport) -> object:
    parts = _LAST_NUMBER.fullmatch(name[-200:])
    return parts and (parts[1], parts[3], str(tensor), tensor.scale, tensor.zero_point)


def _family_port(role: str, members: Sequence[tuple[str, TensorReport]]) -> Port:
    parts = [match for name, _ in members if (match := _LAST_NUMBER.fullmatch(name[-200:]))]
    numbers, tensor = words.spans(int(each[2]) for each in parts), members[0][1]
    before, after = (words.shortened(parts[0][group], _LONGEST_NAME) for group in (1, 3))
    remarks = [_quantization(tensor), f"{len(members)} tensors"]
    return Port(role, f"{before}{{{numbers}}}{after}", tensor, "; ".join(filter(None, remarks)))


def _quantization(tensor: TensorReport) -> str:
    return f"scale {tensor.scale:.4g}, zero point {tensor.zero_point}" if tensor.scale else ""


def facts(report: Report) -> list[tuple[str, str]]:
    """A label and a sentence for each thing that matters to whoever runs or ships the model."""
    found = {
        "runtime": _release(report),
        "arithmetic": _arithmetic(report),
        "state": _state(report),
        "shapes": _shapes(report),
    }
    return [(label, text) for label, text in found.items() if text]


def _release(report: Report) -> str:
    """Nothing where every operator has its first version, unless that is a recent one."""
    releases = {node.since for node in report.nodes if node.since}
    if not releases:
        return ""
    newest = max(releases, key=parse_release)
    nodes = [node for node in report.nodes if node.since == newest]
    if parse_release(newest) < (2, 0, 0) and all(node.version == 1 for node in nodes):
        return ""
    ops = list(dict.fromkeys(f"{node.op} version {node.version}" for node in nodes))
    return f"TensorFlow Lite {newest} or later, for {_some(ops)} ({_where(nodes)})"


def _arithmetic(report: Report) -> str:
    if not (nodes := [node for node in report.nodes if node.is_dynamic_range]):
        return ""
    return (
        f"dynamic-range in {words.tally(node.op for node in nodes)}: float activations may be "
        "rounded to 8 bits at each call, so runtimes differ by about 1% in such a node"
    )


def _state(report: Report) -> str:
    if not report.state:
        return ""
    held = [
        f'{each.kind} "{words.shortened(each.name, _LONGEST_NAME)}" {each.type} '
        f"{'[?]' if each.shape is None else brackets(each.shape)}"
        for each in report.state
    ]
    places = {(each.subgraph, each.node) for each in report.state}
    nodes = [node for node in report.nodes if (node.subgraph, node.index) in places]
    return (
        f"each call carries on from the last, through {_some(held)} ({_where(nodes)}); "
        "reset() starts afresh"
    )


def _shapes(report: Report) -> str:
    if not (nodes := [node for node in report.nodes if node.is_compiled_by_call]):
        return ""
    return (
        f"the plan of {words.counted(len(nodes), 'dynamic node')} ({words.node_spans(nodes)}) is "
        "for their declared shapes; with others they run on numpy, unless the call is large "
        "enough to repay compiling them"
    )


def _some(items: Sequence[str]) -> str:
    rest = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + f" and {rest} more" * (rest > 0)


def _where(nodes: Sequence[NodeReport]) -> str:
    labels = [node.label for node in nodes]
    return f"node{'s' * (len(nodes) > 1)} {_some(labels)}"


def detail(node: NodeReport) -> str:
    """How a node was resolved."""
    is_told = "dynamic-range" in node.detail or not node.is_dynamic_range
    return printable("; ".join(filter(None, [node.detail, "" if is_told else "dynamic-range"])))

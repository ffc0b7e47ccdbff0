"""Predict whether a release of TensorFlow Lite runs a file, and find the oldest that does."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from litelower_lowering.analysis.export import Spec
from litelower_lowering.targets.base import Breach, Constraint, Constraints, Target
from litelower_lowering.targets.declared import DeclaredGraph, DeclaredModel, Site
from litelower_lowering.targets.report import Section, StockReport
from litelower_lowering.targets.tflite.releases import (
    NEVER,
    NEWEST,
    Need,
    arrival,
    lowest_version,
    needs,
    newest_version,
    release_name,
    type_arrival,
)
from litelower_lowering.targets.versions import Release, parse_release
from litelower_models.format.calls import reached_subgraphs
from litelower_models.graph import Model, Node

EXAMPLE = "tflite-2.14"

_SHIPPED = frozenset({"TFLite_Detection_PostProcess", "AudioSpectrogram", "Mfcc", "NumericVerify"})
_NEWER = "update the runtime, or convert the source model with that release's converter"

_DATED = Constraints[Site]()
_OPERATOR = _DATED.state("operator", "The release has the operator.", effect="fails", fix=_NEWER)
_VERSION = _DATED.state(
    "version",
    "The release has the version that the node declares, even in a subgraph that never runs.",
    effect="fails",
    fix=_NEWER,
)
_FEATURE = _DATED.state(
    "feature",
    "The release's kernel takes the node's types, ranks and options, whatever version it declares.",
    effect="fails",
    fix=_NEWER,
)
_MISREAD = _DATED.state(
    "unchecked-feature",
    "So also for those that an older kernel misreads without a word, such as a scale for each "
    "channel in a dynamic-range FULLY_CONNECTED.",
    effect="wrong",
    fix=_NEWER,
)
_ALWAYS = Constraints[Site]()  # of every release


@_ALWAYS.rule(
    effect="fails",
    fix="link the Flex delegate (`tensorflow-lite-select-tf-ops`), or replace the operator in the "
    "source model",
)
def _no_flex(site: Site) -> Iterator[str]:
    """It is not a TensorFlow operator."""
    if site.is_custom and site.op.startswith("Flex"):
        yield "it is a TensorFlow (Flex) operator, which the runtime alone does not have"


@_ALWAYS.rule(effect="fails", fix="register its kernel, or apply the delegate that it was made for")
def _custom_operator(site: Site) -> Iterator[str]:
    """A custom one is TFLite_Detection_PostProcess, AudioSpectrogram, Mfcc or NumericVerify."""
    if site.is_custom and site.op not in _SHIPPED:
        yield f"the runtime has no kernel for the custom operator {site.op}"


@_ALWAYS.rule(effect="fails")
def _quantization(site: Site) -> Iterator[str]:
    """A quantized dimension is one of its tensor's, and each scale has a zero point."""
    for value in (*site.operands, *site.outputs):
        declared = value.tensor.quantization
        if declared and declared.scales.size:
            if value.rank and not 0 <= declared.axis < value.rank:
                yield f"{value} has no dimension {declared.axis} to be quantized along"
            if declared.zero_points.size != declared.scales.size:
                yield f"{value} does not have a zero point for each scale"


@_ALWAYS.rule("DENSIFY", effect="fails", fix="store the output's values in the app")
def _weights_as_output(site: Site) -> Iterator[str]:
    """Expanded float32 weights are not an output of the model."""
    if site.input().type == "float32" and site.outputs[0].index in site.graph.subgraph.outputs:
        yield "XNNPACK takes its output for weights, and then cannot write it"


@_ALWAYS.rule("SVDF", effect="wrong", fix="run it on TFLite Micro")
def _svdf_state(site: Site) -> Iterator[str]:
    """The state is not int8."""
    if site.input(4).type == "int8":
        yield "only TFLite Micro has an SVDF with int8 state; this runtime reads it as int16"


@_ALWAYS.rule(effect="fails", fix="`litelower inspect` tells the fault")
def _well_formed(site: Site) -> Iterator[str]:
    """The node passes litelower's validation."""
    if site.step and site.step.verdict == "invalid":
        yield "it is ill-formed, so the runtime may refuse the model, crash or run it anyway"


@dataclass(frozen=True)
class OperatorVersion:
    op: str
    version: int  # as declared
    nodes: int
    lowest_true: int  # what these nodes need
    newest_in_release: int | None  # None if the release lacks the operator
    since: str | None  # the first release with `version`


@dataclass(frozen=True)
class ReleaseReport(StockReport):
    oldest_release: str | None = None  # that runs the file as it is; None if none does by itself
    stated_release: str | None = None  # in the file's min_runtime_version
    operators: tuple[OperatorVersion, ...] = ()


_ABOUT = f"""\
A release of TensorFlow Lite's interpreter, from `tflite-2.0` to `tflite-{release_name(NEWEST)}`,
with its builtin kernels and no Flex delegate or custom kernels. It has no fallback: one node that
it lacks stops the model.

A node's declared version is only a claim. Converters declare more than some nodes need, and
quantizers leave the float model's versions on nodes that need more. So both are checked: the
number, and what the node really uses. Versions and limits from 2.12 to 2.21 were read off those
runtimes; the others are from the converter's table.

On 210 public models the verdict for 2.14 is that of `tflite-runtime` for 208. One fails only on
some input values, and one may survive misreading its int4 blocks. The tests repeat that on a
sample, and on generated nodes of every operator.

The report adds these fields.

| Field | Meaning |
| --- | --- |
| `oldest_release` | The oldest that runs the file rightly, or null if none does by itself |
| `stated_release` | The file's own `min_runtime_version`, which tools often leave stale |
| `operators` | A row for each operator and declared `version`, with its count of `nodes` |
| `lowest_true`, `newest_in_release`, `since` | Of a row: needed, on offer, first release |

`convert --target tflite-2.N` lowers each version that the release lacks to the lowest true one.
It also inlines composites, stores what constants compute, and restates nodes in older forms: a
dynamic-range FULLY_CONNECTED of version 12 becomes a 1x1 CONV_2D with the same int8 weights.
A layer with weights that the release cannot read at all gets float32 ones."""


class ReleaseTarget(Target[ReleaseReport]):
    family = "tflite"
    about = _ABOUT
    left_out_title = "It cannot run"
    warnings_title = "It runs, and is wrong"
    constraints = (_DATED, _ALWAYS)

    def __init__(self, release: Release) -> None:
        self.release, self._short = release, release_name(release)
        self.name, self.title = f"tflite-{self._short}", f"TensorFlow Lite {self._short}"

    def lacks(self, spec: Spec) -> Breach | None:
        """What the node uses and the release does not have, whatever version it declares."""
        missing = [need for need in needs(spec) if need.release > self.release]
        if not missing:
            return None
        need = max(missing, key=lambda need: (not need.is_silent, need.release))
        rule = _MISREAD if need.is_silent else _OPERATOR if need.what == spec.op else _FEATURE
        return self._breach(rule, need)

    def _breach(self, rule: Constraint, need: Need) -> Breach:
        if need.release == NEVER:
            fix = "replace it in the source model, or try the newest LiteRT"
            return Breach(replace(rule, fix=fix), f"no release that is known has {need.what}")
        verb = "misreads" if need.is_silent else "lacks"
        return Breach(
            rule, f"{self._short} {verb} {need.what}, new in {release_name(need.release)}"
        )

    def _unregistered(self, node: Node) -> Breach | None:
        if node.is_custom or (since := arrival(node.op, node.version)) <= self.release:
            return None
        if (newest := newest_version(node.op, self.release)) is None:
            return self._breach(_OPERATOR, Need(since, node.op))
        reason = f"it declares version {node.version}, and {self._short} has up to {newest}"
        origin = "" if since == NEVER else f"; that needs {release_name(since)}"
        return Breach(_VERSION, reason + origin)

    def predict(self, model: Model) -> ReleaseReport:
        declared, main = DeclaredModel(model), reached_subgraphs(model, [0])
        called = reached_subgraphs(model, [0, *(each.subgraph for each in model.signatures)])
        oldest: Release = (1, 5, 0)
        for graph in declared.graphs:
            for position, node in enumerate(graph.nodes):
                if breach := self._unregistered(node):
                    graph.left_out[position] = breach
                if not node.is_custom:
                    oldest = max(oldest, arrival(node.op, node.version))
                if graph.index in called:
                    oldest = max(oldest, self._check_kernel(graph, position, graph.index in main))
        oldest = max(oldest, self._check_types(declared))
        stated = model.metadata.get("min_runtime_version")
        text = "" if stated is None else stated.tobytes().strip(b"\0").decode(errors="replace")
        return ReleaseReport(
            declared.node_count,
            int(declared.loads),
            declared.left_out(),
            declared.warnings(),
            target=self.name,
            loads=declared.loads,
            oldest_release=None if oldest == NEVER else release_name(oldest),
            stated_release=text or None,
            operators=self._operators(declared),
        )

    def _check_kernel(self, graph: DeclaredGraph, position: int, is_main: bool) -> Release:
        """The oldest release for the node. A fault in another signature leaves the first usable."""
        oldest, refusal = NEVER, graph.left_out.get(position)
        with graph.reading(position):
            site = graph.site(position)
            fault = _ALWAYS.breach(site)
            if not fault:
                oldest = max((need.release for need in needs(site)), default=(1, 5, 0))
            if (breach := self.lacks(site) or fault) and breach.constraint.effect == "wrong":
                breach = fault or breach
            if breach and not refusal and breach.constraint.effect == "wrong":
                graph.warnings[position] = breach
            elif breach and not refusal:
                rule = (
                    breach.constraint if is_main else replace(breach.constraint, effect="refused")
                )
                graph.left_out[position] = Breach(rule, breach.reason)
        if refusal:
            graph.left_out[position] = refusal
        return oldest

    def _check_types(self, declared: DeclaredModel) -> Release:
        """Every tensor is read at load. One that no node answers for is told at the first node."""
        types = {tensor.type for graph in declared.graphs for tensor in graph.tensors}
        newest = max(types, key=type_arrival, default="float32")
        first = next((graph for graph in declared.graphs if graph.nodes), None)
        if first and declared.loads and type_arrival(newest) > self.release:
            need = Need(type_arrival(newest), f"the {newest} tensors that the file has elsewhere")
            first.left_out[0] = self._breach(_FEATURE, need)
        return type_arrival(newest)

    def _operators(self, declared: DeclaredModel) -> tuple[OperatorVersion, ...]:
        counts, lowest = Counter[tuple[str, int]](), dict[tuple[str, int], int]()
        for graph in declared.graphs:
            for node in (node for node in graph.nodes if not node.is_custom):
                key = node.op, node.version
                counts[key] += 1
                lowest[key] = max(lowest.get(key, 0), lowest_version(node, graph.tensors))
        return tuple(
            OperatorVersion(
                *key,
                counts[key],
                lowest[key],
                newest_version(key[0], self.release),
                None if arrival(*key) == NEVER else release_name(arrival(*key)),
            )
            for key in sorted(counts, key=lambda key: (arrival(*key), key), reverse=True)
        )

    def headline(self, report: ReleaseReport) -> str:
        if not report.loads:
            count = len(report.left_out)
            verdict = f"cannot run it, because of {count} of its {report.nodes} nodes"
        elif report.left_out:
            verdict = "runs its first signature, but not all the others"
        else:
            verdict = "runs it, with wrong results" if report.warnings else "runs it"
        if report.oldest_release is None:
            return f"{self.title} {verdict}. No known release runs all of it by itself."
        return (
            f"{self.title} {verdict}. The oldest release that runs it is {report.oldest_release}."
        )

    def sections(self, report: ReleaseReport) -> list[Section]:
        headings = ("operator", ">nodes", ">declared", ">needed", f">in {self._short}", ">since")
        rows = tuple(
            (
                each.op,
                *map(str, (each.nodes, each.version, each.lowest_true)),
                str(each.newest_in_release or "none"),
                each.since or "unknown",
            )
            for each in report.operators
        )
        return [Section("Operator versions", headings, rows)] if rows else []

    def cost(self, report: ReleaseReport) -> tuple[float, ...]:
        return not report.loads, len(report.left_out) + len(report.warnings)


def find(name: str) -> ReleaseTarget | None:
    if not (match := re.fullmatch(r"tflite-(2\.\d{1,2}(\.\d{1,2})?)", name)):
        return None
    if (release := parse_release(match[1]))[:2] > NEWEST[:2]:
        raise ValueError(f"the newest release that litelower knows is {release_name(NEWEST)}")
    return ReleaseTarget(release)

"""Predict whether TFLite Micro runs a file, and the memory that it needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from litelower_lowering.analysis.entries import analyse
from litelower_lowering.analysis.export import export_specs
from litelower_lowering.ir.steps import Step
from litelower_lowering.targets.base import Breach, Constraints, Target
from litelower_lowering.targets.declared import DeclaredGraph, DeclaredModel, Site
from litelower_lowering.targets.micro import kernels, rules
from litelower_lowering.targets.micro.arena import (
    OFFLINE_PLAN,
    ArenaTensor,
    count_variables,
    offline_offsets,
    plan_arena,
)
from litelower_lowering.targets.micro.memory import SIZED, appended_constants
from litelower_lowering.targets.report import Section, StockReport
from litelower_models.diagnostics import brackets
from litelower_models.format.calls import called_subgraphs, reached_subgraphs
from litelower_models.graph import Model, Shape

EXAMPLE = "micro"

_MOST_LISTED = 8
_FIX_SHAPES = "run `litelower convert --target micro`, with `--input-shape` for open sizes"
# These compare their output's declaration with their inputs'.
_CHECKING = frozenset({
    "BATCH_MATMUL", "BROADCAST_ARGS", "BROADCAST_TO", "CEIL", "CUMSUM", "EMBEDDING_LOOKUP", "EXP",
    "EXPAND_DIMS", "FILL", "LOG_SOFTMAX", "PAD", "PADV2", "ROUND", "SQUEEZE", "STRIDED_SLICE",
})  # fmt: skip
_SELF_SIZING = frozenset({"GATHER", "GATHER_ND", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "L2_POOL_2D"})

_FILE = Constraints[Site]()
_RUNNING = Constraints[Site]()


@dataclass(frozen=True)
class MicroReport(StockReport):
    fails_at: Literal["load", "invoke"] | None = None  # `AllocateTensors`, or only `Invoke`
    arena_bytes: int = 0  # what `arena_used_bytes` gives
    activation_bytes: int = 0  # of those, for tensors and scratch space
    arena_to_allocate: int = 0  # with what `AllocateTensors` needs only while it works
    peak_node: tuple[int, int] | None = None  # subgraph and node
    peak_tensors: tuple[ArenaTensor, ...] = ()
    weight_bytes: int = 0
    flash_bytes: int = 0  # the whole file
    resolver: tuple[str, ...] = ()  # lines of C++


def _misdeclared(site: Site, step: Step | None) -> Iterator[str]:
    for declared, value in zip(site.outputs, step.outputs if step else (), strict=False):
        shape = value.inferred[0] if value.inferred else value.shape
        is_harmless = site.op not in _CHECKING and _squeezed(shape) == _squeezed(declared.shape)
        if shape != declared.shape and not is_harmless and not value.dynamic:
            yield (
                f"Micro keeps the declared shape {brackets(declared.shape)} of tensor "
                f"{declared.index}, but the node gives {brackets(shape)}"
            )


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _on_declared_inputs(site: Site) -> Step | None:
    """The node as validation finds it where its inputs are what the file declares."""
    step = site.step
    inferred = [None if value.dynamic else value.shape for value in step.operands] if step else None
    if inferred == [value.shape for value in site.operands]:
        return step
    return analyse(export_specs([site]), [0]).entries[0].steps[0]


@_FILE.rule(*sorted(_CHECKING), "RESHAPE", effect="fails", fix=_FIX_SHAPES)
def _checked_shape(site: Site) -> Iterator[str]:
    """The output is declared with the shape that the node gives it."""
    if site.op != "RESHAPE":
        yield from _misdeclared(site, _on_declared_inputs(site))
    elif site.input().size != site.outputs[0].size:
        yield (
            f"Micro keeps the declared shapes, and {brackets(site.input().shape)} cannot become "
            f"{brackets(site.outputs[0].shape)}"
        )


@_FILE.rule(effect="fails")
def _intermediates(site: Site) -> Iterator[str]:
    """Intermediate tensors are empty."""
    if any(site.graph.value(index).size for index in site.node.intermediates):
        yield "Micro takes intermediate tensors only with the shape [0]"


@_FILE.rule("SQUEEZE", effect="fails")
def _squeezed_axes(site: Site) -> Iterator[str]:
    """Each named axis is declared with the size 1."""
    shape = site.input().shape
    for axis in site.option("squeeze_dims", ()) or ():
        if not -len(shape) <= axis < len(shape) or shape[axis] != 1:
            yield f"axis {axis} of {brackets(shape)} cannot be squeezed"


_UNSIZED = _FILE.state(
    "unused-tensor-type", "So also for tensors that no node uses.", effect="fails"
)
_APPENDED = _FILE.state(
    "inline-weights",
    "Constants are inside the flatbuffer, and not appended to it or in another file.",
    effect="wrong",
    fix="run `litelower convert --target micro`",
)
_OFFLINE = _FILE.state(
    "offline-plan", f"The {OFFLINE_PLAN} metadata has an offset for each tensor.", effect="fails"
)


@_RUNNING.rule("IF", "WHILE", effect="fails", fix=_FIX_SHAPES)
def _passed_sizes(site: Site) -> Iterator[str]:
    """What a call passes and returns has one declared size on both sides. Only `Invoke` checks."""
    arguments = site.operands[site.op == "IF" :]
    for field, index in called_subgraphs(site.options).items():
        assert isinstance(index, int)
        called = site.graph.owner.graphs[index]
        results = () if field.startswith("cond") else called.subgraph.outputs
        for ours, theirs in ((arguments, called.subgraph.inputs), (site.outputs, results)):
            for value, other in zip(ours, map(called.value, theirs), strict=False):
                if value.size != other.size:
                    yield f"{value} is declared as {brackets(other.shape)} in subgraph {index}"


@_RUNNING.rule(effect="wrong", fix=_FIX_SHAPES)
def _declared_shape(site: Site) -> Iterator[str]:
    """Outputs are declared with their true shapes, which depend on no values: Micro infers none."""
    step = site.step
    if step and step.verdict == "dynamic" and not any(value.dynamic for value in step.operands):
        yield "its output's shape depends on values, and Micro keeps the declared one"
    if site.op not in _SELF_SIZING:
        yield from _misdeclared(site, step)


@_RUNNING.rule(effect="wrong", fix="`litelower inspect` tells the fault")
def _well_formed(site: Site) -> Iterator[str]:
    """The node passes litelower's validation. Micro checks little."""
    is_micros_own = site.op == "SVDF" and site.input(4).type == "int8"
    if site.step and site.step.verdict == "invalid" and not is_micros_own:
        yield "it is ill-formed, and Micro may refuse it, crash or run it anyway"


def _type_table() -> str:
    rows: defaultdict[str, list[str]] = defaultdict(list)
    for op, types in sorted({**kernels.CHECKED_AT_LOAD, **kernels.CHECKED_AT_INVOKE}.items()):
        rows[", ".join(sorted(types)) or "any"].append(op)
    lines = (f"| {types} | {', '.join(ops)} |" for types, ops in sorted(rows.items()))
    return "\n".join(("| Data types | Kernels |", "| --- | --- |", *lines))


_ABOUT = f"""\
TFLite Micro (LiteRT for Microcontrollers) with its reference kernels, as in PyPI's `tflite-micro`
of October 2026. It has no fallback: one node that it cannot run stops the model. Kernels for a
chip, such as CMSIS-NN's, may take other types and add scratch space.

On 210 public models its verdict is the real runtime's for all, and for the 141 that run the arena
is within 3%. The tests repeat that on a sample, and on generated nodes of every operator.

The report adds these fields.

| Field | Meaning |
| --- | --- |
| `fails_at` | `load` if `AllocateTensors` fails, `invoke` if only `Invoke` does, or null |
| `arena_bytes` | The arena in use, with 64-bit pointers. A 32-bit chip's records are smaller. |
| `activation_bytes` | Its part for tensors and scratch space, which is the same on every chip |
| `arena_to_allocate` | The size to declare: `AllocateTensors` needs some more while it works |
| `peak_node`, `peak_tensors` | Where most is alive, and what is alive there, the largest first |
| `weight_bytes`, `flash_bytes` | The constants, and the whole file. Kernel code is not counted. |
| `resolver` | The lines of C++ that declare the arena and add the model's operators |

`convert --target micro` declares true shapes, stores what constants compute (float16, sparse and
per-channel weights too), inlines composites, narrows constant indices, and restates operators that
Micro lacks or limits in those that it has. Dynamic-range layers get float32 weights, which take
four times the flash; `convert --quantize int8` is the smaller way. A uint8 model has no exact
cure, as Micro's int8 filters have no zero point: quantize its float source to int8.

{_type_table()}

Micro's signal operators are known by name: their operands are not checked, and the arena
has an estimate of their state."""


class MicroTarget(Target[MicroReport]):
    name = family = "micro"
    title = "TFLite Micro"
    about = _ABOUT
    left_out_title = "`AllocateTensors` fails"
    warnings_title = "It fails in `Invoke`, or is wrong"
    constraints = (rules.AT_LOAD, _FILE, rules.AT_INVOKE, rules.SILENT, _RUNNING)

    def predict(self, model: Model) -> MicroReport:
        declared, called = DeclaredModel(model), reached_subgraphs(model, [0])
        for graph in declared.graphs:  # Micro prepares all of them, and can call only the first
            graph.check(rules.AT_LOAD, graph.left_out)
            graph.check(_FILE, graph.left_out)
            for later in (rules.AT_INVOKE, rules.SILENT, _RUNNING) if graph.index in called else ():
                graph.check(later, graph.warnings)
        _check_whole_file(declared)
        unread = _check_appended_weights(declared)
        left_out, arena = declared.left_out(), plan_arena(model, unread)
        loads = declared.loads and not left_out
        weights = model.stored_bytes()
        return MicroReport(
            declared.node_count,
            int(loads),
            left_out,
            declared.warnings(),
            target=self.name,
            loads=loads,
            fails_at=None if loads else "load" if left_out else "invoke",
            arena_bytes=arena.total,
            activation_bytes=arena.head,
            arena_to_allocate=arena.to_allocate,
            peak_node=arena.peak_node,
            peak_tensors=arena.alive,
            weight_bytes=weights,
            flash_bytes=len(model.source) if model.source else weights,
            resolver=tuple(_program(model, arena.to_allocate)),
        )

    def headline(self, report: MicroReport) -> str:
        if report.loads:
            doubt = ", but its results may be wrong" if report.warnings else ""
            return f"TFLite Micro runs it in an arena of {report.arena_bytes:,} bytes{doubt}."
        count = sum(f.effect != "wrong" for f in (*report.left_out, *report.warnings))
        verdict = "refuses it" if report.left_out else "loads it, and then fails in `Invoke`"
        return f"TFLite Micro {verdict}, because of {count} of its {report.nodes} nodes."

    def sections(self, report: MicroReport) -> list[Section]:
        memory = {
            "arena in use": report.arena_bytes,
            "  tensors and scratch space": report.activation_bytes,
            "  state and records": report.arena_bytes - report.activation_bytes,
            "arena to declare": report.arena_to_allocate,
            "flash for the file": report.flash_bytes,
            "  weights": report.weight_bytes,
        }
        rows = tuple((name, f"{size:,}") for name, size in memory.items())
        title = "Memory" if report.loads else "Memory, if it ran"
        sections = [Section(title, ("", ">bytes"), rows)]
        if report.peak_node and report.peak_tensors:
            subgraph, node = report.peak_node
            title = f"Alive at the peak, node {f'{subgraph}:' if subgraph else ''}{node}"
            sections.append(Section(title, ("tensor", "name", ">bytes"), _alive(report)))
        return [*sections, Section("For your program", lines=report.resolver)]

    def cost(self, report: MicroReport) -> tuple[float, ...]:
        return not report.loads, len(report.left_out) + len(report.warnings)


def _alive(report: MicroReport) -> tuple[tuple[str, ...], ...]:
    listed, rest = report.peak_tensors[:_MOST_LISTED], report.peak_tensors[_MOST_LISTED:]
    rows = [("" if t.tensor is None else str(t.tensor), t.name, f"{t.bytes:,}") for t in listed]
    more = [("", f"{len(rest)} more", f"{sum(t.bytes for t in rest):,}")] if rest else []
    return (*rows, *more)


def _check_whole_file(declared: DeclaredModel) -> None:
    """These faults are no node's, so they are told at the first node that has none of its own."""
    tensors = [tensor for graph in declared.graphs for tensor in graph.tensors]
    offsets = offline_offsets(declared.model)
    if offsets is not None and len(offsets) != len(tensors):
        reason = f"the file's {OFFLINE_PLAN} places {len(offsets)} tensors of {len(tensors)}"
        breach = Breach(replace(_OFFLINE, fix="remove that metadata, or plan again"), reason)
    elif unsized := next((tensor for tensor in tensors if tensor.type not in SIZED), None):
        breach = Breach(_UNSIZED, f'the file has the {unsized.type} tensor "{unsized.name}"')
    else:
        return
    first: DeclaredGraph | None = next((graph for graph in declared.graphs if graph.nodes), None)
    if first and not any(graph.left_out for graph in declared.graphs):
        first.left_out[0] = breach


def _check_appended_weights(declared: DeclaredModel) -> set[tuple[int, int]]:
    """Micro takes them for tensors that no node has written yet."""
    unread = appended_constants(declared.model)
    reason = "its constants are stored outside the flatbuffer, where Micro does not look"
    for graph in declared.graphs if unread else ():
        for position, node in enumerate(graph.nodes):
            lost = {i for i, tensor in enumerate(node.inputs) if (graph.index, tensor) in unread}
            if lost.intersection(rules.CONSTANT_OPERANDS.get(node.op, ())):
                graph.left_out.setdefault(
                    position, Breach(replace(_APPENDED, effect="fails"), reason)
                )
            elif lost and position not in graph.left_out:
                graph.warnings.setdefault(position, Breach(_APPENDED, reason))
    return unread


def _program(model: Model, arena_bytes: int) -> Iterator[str]:
    yield f"constexpr int kTensorArenaSize = {arena_bytes};"
    yield "alignas(16) static uint8_t tensor_arena[kTensorArenaSize];"
    yield from kernels.resolver_lines(n.op for graph in model.subgraphs for n in graph.nodes)
    if count := count_variables(model):
        yield "// Give the interpreter both of these, in place of the arena."
        yield "auto* allocator = tflite::MicroAllocator::Create(tensor_arena, kTensorArenaSize);"
        yield f"auto* variables = tflite::MicroResourceVariables::Create(allocator, {count});"


def find(name: str) -> MicroTarget | None:
    return MicroTarget() if name == "micro" else None

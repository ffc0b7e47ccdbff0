"""What TFLite Micro prints: its arena, its op resolver, and nodes that fail."""

from __future__ import annotations

import re

from litelower.tools.logs.messages import Message, builtin_name, kernel_words, reads
from litelower.tools.logs.subject import OtherModel, Reading, Subject, cure, place_of, reasons
from litelower_lowering.targets.micro import kernels
from litelower_lowering.targets.micro.target import MicroReport

_INSPECT = "`litelower inspect MODEL --target micro`"
_WRITE = "replace it in the source model, or write a kernel and add it to the resolver"
_ARENA_WORDS = re.compile(r"Failed to (?:allocate|resize)|Arena size")


def _report(subject: Subject) -> MicroReport:
    report = subject.report("micro")
    assert isinstance(report, MicroReport)
    return report


def _resolver(subject: Subject | None) -> str:
    if subject is None:
        return f"{_INSPECT} prints the whole resolver"
    lines = (line for line in _report(subject).resolver if "resolver" in line)
    return f"the model needs `{' '.join(lines)}`"


@reads(
    "micro-operator",
    r"Didn't find op for builtin opcode '(?P<op>\w{1,60})'(?! version)",
    r"Failed to get registration from op code (?P<op>[A-Z][A-Z0-9_]{1,60})\b",
)
def _missing_kernel(message: Message, subject: Subject | None) -> Reading | None:
    op = message["op"]
    if message.match[0].startswith("Failed") and f"opcode '{op}'" in message.before[-400:]:
        return None
    places = subject.all_of(op) if subject else []
    if op == "CUSTOM":
        if subject is None:
            cause = "the op resolver lacks a custom operator, which Micro does not name"
            return Reading(cause, f"{_INSPECT} names it")
        lacking = [place for place in places if subject.node(place).op not in kernels.CUSTOM]
        places = lacking or places
        op = ", ".join(sorted({subject.node(place).op for place in places}))
        call = (
            None if lacking and op != kernels.ETHOS_U else kernels.resolver_call(op) or "Add...()"
        )
    else:
        call = kernels.resolver_call(op)
    if call:
        fix = f"add `resolver.{call};` and raise the resolver's size by one; {_resolver(subject)}"
        return Reading(f"the program's op resolver lacks {op}, which Micro has", fix, places)
    findings = subject.findings("micro", places) if subject else []
    return Reading(f"Micro has no kernel for {op}", cure(findings, "micro", _WRITE), places)


@reads(
    "micro-resolver-size",
    r"Couldn't register builtin op #<code>, resolver size",
    r"Couldn't register custom op '(?P<op>[^'\n]{1,100})', resolver size",
)
def _full_resolver(message: Message, subject: Subject | None) -> Reading:
    op = message["op"] or builtin_name(message.number("code"))
    cause = f"the op resolver was full when {op} was added"
    fix = f"raise N in `MicroMutableOpResolver<N>` to the count of Add calls; {_resolver(subject)}"
    return Reading(cause, fix, subject.by_op.get(op, []) if subject else [])


@reads(
    "micro-arena",
    r"Failed to (?:(?P<head>resize buffer)|allocate (?:tail |temp |head )?memory)\. "
    r"Requested:? <wanted>, available:? <available>",
    r"(?P<head>Arena size is too small) for (?:all|activation) buffers\. "
    r"Needed <wanted> but only <available>",
    r"Too many buffers \(max is \d+\)",
)
def _small_arena(message: Message, subject: Subject | None) -> Reading:
    wanted = int(message["wanted"] or 0)
    cause = "the tensor arena is too small"
    if wanted:
        cause += f": one step asked for {wanted:,} bytes, with {message.number('available'):,} left"
    if subject is None:
        return Reading(cause, f"enlarge it; later steps need more, and {_INSPECT} gives the whole")
    report = _report(subject)
    # Kernels for a chip add scratch space, and a short list of requests is resized too.
    is_plan = message["head"] and wanted > 16 * (12 + 12 * report.nodes)
    if wanted > 2 * report.arena_to_allocate + 8192 or (
        is_plan and wanted < report.activation_bytes / 2
    ):
        raise OtherModel(
            f"the log asks for {wanted:,} bytes, and the model's tensors take "
            f"{report.activation_bytes:,}"
        )
    more = max(wanted - report.activation_bytes, 0) if is_plan else 0
    cause += f". The model needs {report.arena_bytes + more:,} in all"
    if report.peak_node and report.peak_tensors:
        largest = report.peak_tensors[0]
        cause += f', and peaks at this node, where "{largest.name}" takes {largest.bytes:,}'
    fix = f"set kTensorArenaSize to {report.arena_to_allocate + more}, or shrink the tensors there"
    return Reading(cause, fix, [report.peak_node] if report.peak_node else [])


@reads(
    "node-failed",
    r"Node (?P<op>[\w.\-]{1,100}) \(number <node>f?\) failed to (?P<stage>prepare|invoke)",
    r"Op#<node> \((?P<op>[\w.\-]{1,100})\) of subgraph <subgraph> has (?P<dynamic>dynamic) tensor",
)
def _failed_node(message: Message, subject: Subject | None) -> Reading:
    op, stage = message["op"], message["stage"]
    places = subject.numbered(message.number("node"), op) if subject else []
    if message["subgraph"]:
        places = [place for place in places if place[0] == message.number("subgraph")]
    cause = (
        f"{op} failed to {stage}{kernel_words(message)}" if stage else f"{op} has an empty output"
    )
    if _ARENA_WORDS.search(message.before[-600:]):
        cause = f"the arena ran out while {op} was prepared; the node is not at fault"
        return Reading(cause, "enlarge the arena", places[:1])
    if subject is None:
        return Reading(cause, f"{_INSPECT} tells what Micro lacks for it")
    if findings := subject.findings("micro", places):
        fix = cure(findings, "micro", "replace it in the source model")
        others = len(_report(subject).left_out) - len(findings)
        more = f". {_INSPECT} lists {others} more that Micro refuses" if others > 0 else ""
        return Reading(f"{cause}: {reasons(findings)}", fix + more, list(map(place_of, findings)))
    cause += "; today's reference kernel takes this node"
    return Reading(cause, "update Micro, or build it without the chip's own kernels", places[:1])


@reads("micro-hybrid", r"Hybrid models are not supported on TFLite Micro")
def _hybrid(message: Message, subject: Subject | None) -> Reading | None:
    if "failed to prepare" in message.after[:300]:
        return None
    cause = "Micro needs weights and activations of one kind: float32, or int8 with int8 or int16"
    fix = "quantize the whole model to int8, or keep it float32"
    if subject is None:
        return Reading(cause, fix)
    kinds = ("weights-type", "data-type")
    if not (findings := [f for f in _report(subject).left_out if f.constraint in kinds]):
        raise OtherModel("the model has no dynamic-range or uint8 layer")
    return Reading(cause, cure(findings, "micro", fix), list(map(place_of, findings)))


@reads("micro-variables", r"(?P<op>VAR_HANDLE|READ_VARIABLE|ASSIGN_VARIABLE) requires resource var")
def _no_variables(message: Message, subject: Subject | None) -> Reading:
    fix = f"give the interpreter a `MicroResourceVariables`; {_INSPECT} prints the lines"
    places = subject.all_of(message["op"]) if subject else []
    return Reading("the model keeps state, and the program made no room for it", fix, places)


@reads("micro-load", r"TFLM failed to allocate tensors")
def _silent_refusal(message: Message, subject: Subject | None) -> Reading | None:
    """All that a Python traceback shows, as the runtime's own lines go to stderr."""
    if re.search(
        r"failed to prepare|Failed to|Didn't find|dynamic tensor|Too many", message.before
    ):
        return None
    cause = "TFLite Micro refused the model"
    if subject is None:
        return Reading(f"{cause}, and this message does not say why", f"{_INSPECT} does")
    report = _report(subject)
    if not report.left_out:
        fix = f"pass `arena_size={report.arena_to_allocate}`"
        return Reading(f"{cause}; it has every kernel, so the arena is too small", fix)
    fix = cure(report.left_out, "micro", _WRITE)
    return Reading(
        f"{cause}: {reasons(report.left_out)}", fix, list(map(place_of, report.left_out))
    )

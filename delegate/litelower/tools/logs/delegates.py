"""What delegates print about the nodes that they take and leave."""

from __future__ import annotations

import re
from collections import Counter

from litelower.tools.logs.messages import Message, builtin_name, pattern, reads, target_of
from litelower.tools.logs.subject import OtherModel, Reading, Subject, cure, place_of, reasons
from litelower_models.format.schema import enum_values

_REPLACE = "replace it in the source model, or move it to the model's start or end"
_SECOND_TURN = "after another delegate had its turn"
_NOTHING = "nothing: no node is left out"
_OPS = "|".join(sorted(enum_values("BuiltinOperator"), key=len, reverse=True))
_HEADER = pattern(r"operations are not supported by (?:the )?GPU delegate:")
_LIST_EDGE = pattern(r"(?P<opens>GPU delegate:)|will run on")
_COUNTS = (
    r"<taken> op(?:eration)?s will run on the GPU, and the remaining <left>",
    r"No operations will run on the GPU, and all <left>",
)
_BLOCK = 20_000  # characters of refusals, among other programs' lines
_VERSIONS = pattern(r"Max version supported: <most>\. Requested version <version>")
_REPLACING = (
    r"Replacing <taken>(?: out of <total>)? node\(s\) with delegate \((?P<name>[^()\n]{0,80})\)"
    r"(?: node, yielding <parts> partitions(?: for subgraph <subgraph>)?)?"
)


def _gpu_subgraphs(counts: re.Match[str], subject: Subject) -> list[int]:
    """Those that the counts can be of. None, if they are of what another delegate left."""
    left = int(counts["left"])
    total = left + int(counts.groupdict().get("taken") or 0)
    predicted = Counter(finding.subgraph for finding in subject.report("gpu").left_out)
    numbers = [number for number, size in enumerate(subject.sizes) if size == total]
    if not numbers and any(subject.by_op[op] for op in ("STABLEHLO_COMPOSITE", "CUSTOM")):
        # LiteRT inlines composites first, and another delegate may have taken the custom nodes.
        numbers = [number for number, count in predicted.items() if count == left]
    if not numbers and total not in subject.later_totals:
        raise OtherModel(f"the log counts {total} nodes, and the model has {subject.counts()}")
    subject.later_totals.add(left + 1)
    return [number for number in numbers if predicted[number] == left][:1] or numbers[:1]


def _next_counts(text: str, start: int) -> re.Match[str] | None:
    found = (pattern(each).search(text, start, start + _BLOCK) for each in _COUNTS)
    first = min(filter(None, found), key=re.Match.start, default=None)
    return None if first is None or _HEADER.search(text, start, first.start()) else first


@reads(
    "gpu-refusal",
    rf"(?<![\w/.])(?:CUSTOM (?P<custom>[\w.\-]{{1,80}})|(?P<op>{_OPS})):(?=\s)"
    rf"(?P<why>(?:(?! (?:\d+|No) operations will| (?:CUSTOM [\w.\-]+|{_OPS}):)[^\n]){{0,300}})",
)
def _gpu_refusal(message: Message, subject: Subject | None) -> Reading | None:
    text, start = message.match.string, message.match.start()
    edges = list(_LIST_EDGE.finditer(text, max(start - _BLOCK, 0), start))
    why = message["why"].rstrip('",*')
    is_listed = edges and edges[-1]["opens"]
    if not is_listed and not why.startswith(("Operation is not supp", "OP is supported, but")):
        return None  # outside the delegate's list, only its own phrases count
    op = message["custom"] or message["op"]
    is_absent = why in ("", op) or why.startswith("Operation is")
    cause = f"the GPU delegate refused {op}" + (f': "{why}"' if why not in ("", op) else "")
    if subject is None:
        return Reading(cause, f"try `litelower convert MODEL -o OUT --target gpu`, or {_REPLACE}")
    counts = _next_counts(text, start)
    numbers = _gpu_subgraphs(counts, subject) if counts else None
    places = subject.all_of(op)
    places = [place for place in places if not numbers or place[0] in numbers] or places
    if versions := _VERSIONS.search(why):
        version = int(versions["version"])
        places = [place for place in places if subject.node(place).version == version] or places
    findings = [f for f in subject.findings("gpu", places) if f.effect != "stranded"]
    if findings and not (is_absent and len(findings) < len(places)):
        fix = cure(findings, "gpu", _REPLACE)
        return Reading(f"{cause}; {reasons(findings)}", fix, list(map(place_of, findings)))
    which = "" if is_absent or versions or len(places) == 1 else ", in one or more of these nodes"
    cause += f"{which}. The newest delegate takes them, so this one is probably older"
    return Reading(cause, f"update the GPU delegate, or {_REPLACE}", places)


@reads("gpu-count", *_COUNTS)
def _gpu_counts(message: Message, subject: Subject | None) -> Reading:
    left, taken = message.number("left"), int(message["taken"] or 0)
    cause = f"{left} of {left + taken} nodes run on the CPU"
    rule = "the GPU delegate keeps only its largest run of nodes, so a refused node strands others"
    if subject is None:
        return Reading(f"{cause}: {rule}", "try `litelower convert MODEL -o OUT --target gpu`")
    if not (numbers := _gpu_subgraphs(message.match, subject)):
        return Reading(f"{cause}, {_SECOND_TURN}", "see what the first delegate printed")
    return _left_out(cause, left, "gpu", numbers, subject)


def _left_out(
    cause: str, left: int | None, target: str, numbers: list[int], subject: Subject
) -> Reading:
    findings = [each for each in subject.report(target).left_out if each.subgraph in numbers]
    refused = [each for each in findings if each.effect != "stranded"]
    ops = ", ".join(f"{n} {op}" for op, n in Counter(f.op for f in refused).most_common(4))
    if not findings:
        cause += ". The newest delegate takes them all, so this one is older or set up otherwise"
        return Reading(cause, "update the runtime, and check the delegate's options")
    if left not in (None, len(findings)):
        cause += f". The newest delegate leaves {len(findings)}, so this one differs; of those"
    cause += f": {len(refused)} refused ({ops}), as {reasons(refused)}"
    if stranded := len(findings) - len(refused):
        cause += f"; and {stranded} stranded behind them"
    return Reading(cause, cure(refused, target, _REPLACE), list(map(place_of, findings)))


@reads(
    "delegated-count",
    _REPLACING,
    r"(?<!\w)(?P<name>\w{1,40}) delegate: <taken> nodes delegated out of <total> nodes",
)
def _replaced(message: Message, subject: Subject | None) -> Reading:
    name, taken = message["name"] or "a delegate", message.number("taken")
    total, numbers = int(message["total"] or 0), list[int]()
    is_second = False
    if subject:
        named = [message.number("subgraph")] if message["subgraph"] else range(len(subject.sizes))
        sizes = {number: subject.sizes[number] for number in named if number < len(subject.sizes)}
        numbers = [n for n, size in sizes.items() if (size == total if total else size >= taken)]
        if is_second := not numbers and total in subject.later_totals:
            numbers = [0]
        if not numbers and subject.by_op["STABLEHLO_COMPOSITE"] and total > subject.sizes[0]:
            numbers = [0]  # they were inlined
        if not numbers:
            raise OtherModel(
                f"the log counts {total or taken} nodes, and the model has {subject.counts()}"
            )
        total = total or sizes.get(numbers[0], 0)
        parts = min(int(message["parts"] or taken), taken, subject.sizes[numbers[0]])
        subject.later_totals.update(range(total - taken + 1, total - taken + parts + 1))
    if taken == total:
        return Reading(f"{name} took all {total} nodes", _NOTHING)
    cause = f"{name} took {taken} nodes" + (
        f" of {total}, and left {total - taken}" if total else ""
    )
    target = target_of(name)
    if subject is None or target is None or is_second:
        cause += f", {_SECOND_TURN}" * is_second
        return Reading(cause, _where_to_look(name))
    predicted = Counter(each.subgraph for each in subject.report(target).left_out)
    numbers = [n for n in numbers if predicted[n] == total - taken][:1] or numbers[:1]
    return _left_out(cause, total - taken, target, numbers, subject)


@reads(
    "delegated-count",
    r"applied (?P<name>\w{1,40}) delegate, and the model graph will be (?P<how>\w{1,10}ly)",
    r"Though (?P<name>\w{1,40}) delegate is explicitly applied, the model graph will (?P<how>not)",
)
def _applied(message: Message, subject: Subject | None) -> Reading:
    """`benchmark_model`'s summary, which is all that it prints of most delegates."""
    name, how = message["name"], message["how"]
    if how == "completely":
        return Reading(f"{name} took all the nodes", _NOTHING)
    cause = f"{name} took {'no node' if how == 'not' else 'only some of the nodes'}"
    if subject is None or (target := target_of(name)) is None:
        return Reading(cause, _where_to_look(name))
    return _left_out(cause, None, target, list(range(len(subject.sizes))), subject)


def _where_to_look(delegate: str) -> str:
    if target := target_of(delegate):
        return f"`litelower inspect MODEL --target {target}` names the nodes that it leaves"
    return "turn on that delegate's own log, for its reasons"


@reads(
    "gpu-failed",
    r"TfLite(?:Gpu|Metal)Delegate (?P<stage>Init|Prepare|Invoke): (?P<why>[^\n]{1,300})",
    r"Failed to create litert::ml_drift::DelegateKernel\w{0,20}: (?P<why>[^\n]{1,300})",
    r"object_reader\.cc:\d{1,6}\] (?P<why>Check failed: [^\n]{1,300})",
    r"Validation error: (?P<why>Texture size [^\n]{1,100} exceeded maximum texture size)",
)
def _gpu_failed(message: Message, subject: Subject | None) -> Reading | None:
    why = message["why"]
    if why.startswith("delegate is not initialized"):
        return None  # it follows the message with the cause
    cause = f'the GPU delegate took its nodes, and then failed: "{why}"'
    fix = "run on the CPU, to see whether the model itself is at fault"
    if subject is None:
        return Reading(cause, fix)
    warnings = subject.report("gpu").warnings
    if why.startswith("Texture size"):
        suspects = [each for each in warnings if each.constraint == "dense-width"]
    else:
        suspects = [each for each in warnings if each.effect == "fails"] or list(warnings)
    places = list(map(place_of, suspects))
    if named := re.match(rf"({_OPS}):", why):
        places = [p for p in places if subject.node(p).op == named[1]] or subject.all_of(named[1])
    return Reading(cause, cure(subject.findings("gpu", places), "gpu", fix), places)


@reads("delegate-refusal", r"operator #<code>,? node #<node>(?::[\x20\t]*(?P<more>[^\n]{0,200}))?")
def _arm_nn_node(message: Message, subject: Subject | None) -> Reading:
    """Its first number is the kind of operator, and only the second is a node."""
    op, line = builtin_name(message.number("code")), message.before.rpartition("\n")[2]
    why = re.sub(r"\s+in\s*$", "", line.rpartition("Delegate:")[2].strip())[-200:]
    places = subject.numbered(message.number("node"), op)[:1] if subject else []
    fix = f"that node runs on LiteRT's own kernels; to delegate it, {_REPLACE}"
    if "dynamic" in why.lower():
        fix = "run `litelower convert MODEL -o OUT --input-shape ...`, which folds computed shapes"
    said = " ".join(filter(None, (why, message["more"])))
    return Reading(f'Arm NN refused {op} (operator #{message["code"]}): "{said}"', fix, places)


@reads(
    "delegate-refusal",
    r"Operator (?P<op>\w{1,60}) \[\d{1,4}\] is not supported by armnn",
    rf"WARNING: (?P<op>{_OPS}): not supported by armnn:?(?P<why>[^\n]{{0,200}})",
)
def _arm_nn_operator(message: Message, subject: Subject | None) -> Reading:
    op, why = message["op"], message["why"]
    cause = f'Arm NN refused one or more {op} nodes: "{why}"' if why else f"Arm NN has no {op}"
    fix = f"they run on LiteRT's own kernels; update Arm NN, or {_REPLACE}"
    return Reading(cause, fix, subject.all_of(op) if subject else [])


@reads("delegate-refusal", rf"(?<!\w)(?:in|delegate) (?:(?P<op>{_OPS}) )?node #<node>")
def _refused_node(message: Message, subject: Subject | None) -> Reading:
    """XNNPACK's in a verbose build, and some of Arm NN's."""
    line = message.before.rpartition("\n")[2] + message.match[0] + message.after.partition("\n")[0]
    places = subject.numbered(message.number("node"), message["op"] or None)[:1] if subject else []
    findings = subject.findings("xnnpack", places) if subject and "Armnn" not in line else []
    cause = f'the delegate refused it: "{line.rpartition("ERROR:")[2].strip()[-200:]}"'
    return Reading(cause, cure(findings, "xnnpack", _REPLACE), places)

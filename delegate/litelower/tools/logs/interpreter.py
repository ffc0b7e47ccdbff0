"""What LiteRT's interpreter prints: missing kernels and versions, and nodes that fail."""

from __future__ import annotations

from litelower.tools.logs.messages import (
    Message,
    builtin_name,
    kernel_words,
    pattern,
    reads,
    target_of,
)
from litelower.tools.logs.subject import (
    OtherModel,
    Place,
    Reading,
    Subject,
    cure,
    is_flex,
    place_of,
    reasons,
)
from litelower_lowering.targets.tflite.releases import NEVER, NEWEST, arrival, release_name
from litelower_lowering.targets.versions import Release
from litelower_models.diagnostics import Diagnostic

_COMPILED = {
    "edgetpu-custom-op": ("an Edge TPU", "load `libedgetpu` as a delegate"),
    "ethos-u": ("an Ethos-U", "run it with the Ethos-U's driver"),
    "DISPATCH_OP": ("an NPU", "load it with `CompiledModel` and that NPU's dispatch library"),
}
_FLEX_FIX = (
    "link the Flex delegate (`tensorflow-lite-select-tf-ops` on Android, "
    "`TensorFlowLiteSelectTfOps` on iOS), or replace those operators in the source model"
)
_CALLER = pattern(
    r"\.? ?[^\n]{0,120}\n?[^\n]{0,120}Node number \d+ \((WHILE|IF|CALL_ONCE|STABLEHLO)"
)
_NEWEST_TARGET = f"tflite-{release_name(NEWEST)}"


def _target_before(release: Release) -> str:
    """The newest runtime that can have printed the message."""
    minor = NEWEST[1] if release == NEVER else release[1] - 1 if release[0] == 2 else 0
    return f"tflite-2.{max(minor, 0)}"


def _too_new(what: str, since: Release, places: list[Place], subject: Subject | None) -> Reading:
    target = _target_before(since)
    if since == NEVER:
        cause, update = f"the runtime lacks {what}", "update the runtime to the newest LiteRT"
    else:
        cause = f"the runtime is older than {release_name(since)}, the first with {what}"
        update = f"update the runtime to {release_name(since)} or later"
    if subject is None:
        return Reading(
            cause, f"{update}, or try `litelower convert MODEL -o OUT --target {target}`"
        )
    findings = subject.findings(target, places)
    if findings and all(finding.convert_cures for finding in findings):
        return Reading(
            cause, f"{cure(findings, target, '')} (name your release), or {update}", places
        )
    return Reading(cause, f"{update}, or convert the source model with the app's release", places)


@reads(
    "operator-version",
    r"Didn't find op for builtin opcode '(?P<op>\w{1,60})' version '<version>'",
)
def _missing_version(message: Message, subject: Subject | None) -> Reading:
    op, version = message["op"], message.number("version")
    places = subject.all_of(op, lambda node: node.version == version) if subject else []
    if subject and not places:
        raise OtherModel(f"no {op} node of the model has version {version}")
    if "Failed to get registration from op code" in message.after[:400]:
        cause = f"the op resolver of this old TFLite Micro lacks version {version} of {op}"
        fix = "add it to the resolver, or update Micro, which no longer looks at versions"
        return Reading(cause, fix, places)
    if version == 1 and arrival(op, 1) < (2, 0, 0):
        cause = f"the app's op resolver lacks {op}, as in a build with selected operators"
        return Reading(cause, "build the runtime again for this model, or use the full one", places)
    return _too_new(f"version {version} of {op}", arrival(op, version), places, subject)


@reads("unknown-operator", r"Op builtin_code out of range: <code>")
def _unknown_code(message: Message, subject: Subject | None) -> Reading:
    op = builtin_name(message.number("code"))
    return _too_new(op, arrival(op, 1), subject.all_of(op) if subject else [], subject)


def _unresolved(op: str, places: list[Place]) -> Reading:
    if op in _COMPILED:
        device, fix = _COMPILED[op]
        cause = f"the model was compiled for {device}, and only that device runs its {op} node"
        return Reading(cause, f"{fix}, or use the model from before it was compiled", places)
    if op.startswith("Flex"):
        return Reading(f"{op} is a TensorFlow operator, which the runtime lacks", _FLEX_FIX, places)
    fix = (
        f'register a kernel for it (`resolver.AddCustom("{op}", ...)`), apply the delegate that it '
        "was made for, or replace it in the source model"
    )
    return Reading(f"{op} is a custom operator, and the app has no kernel for it", fix, places)


@reads(
    "custom-operator",
    r"Encountered unresolved custom op: (?P<op>[\w:.\-/>]{1,100}?)\.?(?=\s|$|See|Node|[\"'])",
    r"Didn't find custom op for name '(?P<op>[^'\n]{1,100})'",
)
def _custom_operator(message: Message, subject: Subject | None) -> Reading:
    return _unresolved(message["op"], subject.all_of(message["op"]) if subject else [])


@reads(
    "flex-operator",
    r"Select TensorFlow op\(s\), included in the given model, is\(are\) not supported",
    r"Regular TensorFlow ops are not supported by this interpreter",
)
def _flex_operators(_: Message, subject: Subject | None) -> Reading:
    places, names = [], ""
    if subject:
        if not (places := subject.where(is_flex)):
            raise OtherModel("the model has no TensorFlow (Flex) operator")
        names = ": " + ", ".join(sorted({subject.node(place).op for place in places}))
    cause = f"the model has TensorFlow (Flex) operators, which the runtime alone lacks{names}"
    return Reading(cause, _FLEX_FIX, places)


@reads(
    "node-failed",
    r"Node number <node> \((?P<op>[^()\n]{0,100})\) failed to (?P<stage>prepare|invoke)",
)
def _failed_node(message: Message, subject: Subject | None) -> Reading:
    op, position, stage = message["op"], message.number("node"), message["stage"]
    if "delegate" in op.lower() or op.startswith(("TfLite", "LITERT_", "LiteRT ")):
        return _failed_delegate(message, subject)
    places = subject.numbered(position, op or None) if subject else []
    if subject and len(places) > 1:
        is_called = _CALLER.match(message.after) or "WHILE) failed" in message.after[:200]
        likely = [place for place in places if bool(place[0]) == bool(is_called)] or places
        places = [place for place in likely if place in subject.diagnostics] or likely
    is_unresolved = f"unresolved custom op: {op}" in message.before[-400:]
    if op in _COMPILED or is_unresolved or (op.startswith("Flex") and stage == "prepare"):
        return _unresolved(op, places)
    failure = f"{op} failed to {stage}"
    said = kernel_words(message)
    if op in ("WHILE", "IF", "CALL_ONCE") and "failed to" in message.before[-200:]:
        return Reading(f"{failure}, as a node that it calls did", "fix that node", places)
    if subject is None:
        return Reading(failure + said, "give the model, to have that node checked")
    fault = next((subject.diagnostics[p] for p in places if p in subject.diagnostics), None)
    if fault and fault.severity == "error":
        return Reading(f"{failure}: {fault.message}{said}", _correction(fault), places)
    dated = [f for f in subject.findings("tflite-2.0", places) if f.constraint == "feature"]
    if dated and ("support" in said or "type" in said):
        what = dated[0].reason.removeprefix("2.0 lacks ")
        fix = "update the runtime; `litelower inspect MODEL --target tflite-2.N` checks a release"
        return Reading(f"{failure}{said}. It uses {what}", fix, places)
    if fault:
        return Reading(f"{failure}{said}: {fault.message}", fault.fix or _check(stage), places)
    return Reading(
        f"{failure}{said}; the node is well-formed at the file's own shapes", _check(stage), places
    )


def _correction(fault: Diagnostic) -> str:
    return fault.fix or f"correct the node; `litelower explain {fault.code}` tells the rule"


def _check(stage: str) -> str:
    if stage == "invoke":
        return "check the values that the app feeds; `litelower run` on them names what is wrong"
    return (
        "check the shapes to which the app resizes the inputs; `litelower inspect MODEL "
        "--input-shape ...` names what is wrong with them"
    )


def _failed_delegate(message: Message, subject: Subject | None) -> Reading:
    """A delegate's nodes are numbered on from the file's, one for each partition."""
    name, position, stage = message["op"], message.number("node"), message["stage"]
    cause = (
        f"node {position} is not in the file: it stands for nodes that {name} took, "
        f"and then failed to {stage}{kernel_words(message)}"
    )
    plain = f"run without {name}, to see whether the model itself is at fault"
    if subject is None:
        return Reading(cause, plain)
    numbers = [n for n, size in enumerate(subject.sizes) if size <= position < 2 * size + 1]
    if not numbers:
        raise OtherModel(f"a delegate's node cannot be number {position} beside {subject.counts()}")
    number, target = numbers[0], target_of(name)
    if "flex" in name.lower():
        groups = subject.partitions(number, lambda place: is_flex(subject.node(place)))
    elif target:
        left = set(map(place_of, subject.report(target).left_out))
        groups = subject.partitions(number, lambda place: place not in left)
    else:
        groups = []
    order = position - subject.sizes[number]
    inside = groups[order] if order < len(groups) else [p for group in groups for p in group]
    suspects = inside or [(number, each) for each in range(subject.sizes[number])]
    faults = [
        (p, d) for p in suspects if (d := subject.diagnostics.get(p)) and d.severity == "error"
    ]
    hazards = (
        [f for f in subject.findings(target, suspects) if f.effect == "fails"] if target else []
    )
    if faults:
        fault, places = faults[0][1], [place for place, _ in faults]
        return Reading(f"{cause}. Among them {fault.message}", _correction(fault), places)
    if hazards and target:
        places = list(map(place_of, hazards))
        return Reading(f"{cause}: {reasons(hazards)}", cure(hazards, target, plain), places)
    return Reading(f"{cause}. No fault is known in any one of them", plain, inside)


@reads(
    "dynamic-tensor",
    r"only supports static-sized tensors with a graph that has dynamic-sized tensors"
    r"(?: \(tensor#<tensor>)?",
)
def _dynamic_tensors(message: Message, subject: Subject | None) -> Reading:
    cause = "the delegate needs every shape at load, and one is known only at run time"
    fix = "try `litelower convert MODEL -o OUT --input-shape ...`, which folds computed shapes"
    if subject is None:
        return Reading(cause, fix)
    places = [place for place, each in subject.diagnostics.items() if each.code == "dynamic-shape"]
    made = {(place[0], tensor) for place in places for tensor in subject.node(place).outputs}
    places = [p for p in places if made.isdisjoint((p[0], i) for i in subject.node(p).inputs)]
    if message["tensor"]:
        tensor, graphs = message.number("tensor"), subject.model.subgraphs
        writers = subject.where(lambda node: tensor in node.outputs)
        if not writers and not any(tensor in graph.inputs for graph in graphs):
            raise OtherModel(f"no node of the model writes tensor {tensor}")
        places = writers[:1] or places
    otherwise = "export the model with fixed shapes, or run it without this delegate"
    return Reading(cause, cure(subject.findings("gpu", places), "gpu", otherwise), places)


@reads("variable-tensor", r"Variable tensors not yet supported")
def _variable_tensors(_: Message, subject: Subject | None) -> Reading:
    places = []
    for number, graph in enumerate(subject.model.subgraphs if subject else ()):
        state = {index for index, tensor in enumerate(graph.tensors) if tensor.is_variable}
        places += [(number, i) for i, node in enumerate(graph.nodes) if state & {*node.inputs}]
    if subject and not places:
        raise OtherModel("no node of the model has a variable tensor")
    cause = "`CompiledModel` loads no file whose nodes keep state in variable tensors"
    fix = "use `Interpreter`, or export the model with its state as inputs and outputs"
    return Reading(cause, fix, places)


@reads("tensor-quantization", r"Tensor <tensor> has invalid quantization parameters")
def _bad_quantization(message: Message, subject: Subject | None) -> Reading:
    tensor = message.number("tensor")
    cause = f"tensor {tensor} has scales that the runtime does not take"
    if subject is None:
        return Reading(
            cause, "try `litelower convert MODEL -o OUT`, which repairs the usual faults"
        )
    graphs = subject.model.subgraphs
    if not any(tensor < len(g.tensors) and g.tensors[tensor].quantization for g in graphs):
        raise OtherModel(f"the model has no quantized tensor {tensor}")
    places = subject.where(lambda node: tensor in node.inputs + node.outputs)
    findings = subject.findings(_NEWEST_TARGET, places)
    fix = cure(findings, _NEWEST_TARGET, "quantize the model again")
    return Reading(f"{cause}: {reasons(findings)}" if findings else cause, fix, places)

"""Restate the nodes that the GPU delegate refuses, exactly, as nodes that it takes."""

from __future__ import annotations

from dataclasses import replace

from litelower_lowering.analysis.export import Spec, add_tensor
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.rewrite.editing import Editor
from litelower_lowering.rewrite.gpu import arithmetic  # noqa: F401  (registers its forms)
from litelower_lowering.rewrite.gpu.bounds import IntegerBounds
from litelower_lowering.rewrite.gpu.draft import Draft, Inexact
from litelower_lowering.rewrite.gpu.moves import FORMS
from litelower_lowering.rewrite.inlining import inlined
from litelower_lowering.rewrite.patterns import open_reshape
from litelower_lowering.rewrite.sizing import ShapeInvariants
from litelower_lowering.targets.gpu import hazards
from litelower_lowering.targets.gpu.rules import refusal
from litelower_lowering.targets.versions import needed_version
from litelower_models.graph import ABSENT, Node, Subgraph

_MOST_FOLDED_BYTES = 2**24
_FOR_ANY_SIZE = ("CONV_2D",)  # their forms write no size into the file
_INDICES = {"EMBEDDING_LOOKUP": 0, "GATHER": 1, "GATHER_ND": 1}  # an index in range fits in int32


class GpuRewriter:
    """The rule, with what it has learnt of each subgraph."""

    def __init__(self) -> None:
        self._twins: dict[Value, Value] = {}
        self._bounds: dict[Editor, IntegerBounds] = {}
        self._gated: dict[Editor, set[int]] = {}

    def __call__(self, editor: Editor, step: Step, known: ShapeInvariants) -> None:
        node = step.node
        is_composite = node.op == "STABLEHLO_COMPOSITE"
        if step.verdict not in ("ready", "folded") or step.state or node.is_custom:
            return
        if step.bodies and not is_composite:
            return
        inputs = step.inputs[: len(node.inputs)]
        stated = Spec(node.op, inputs, step.outputs, node.options, version=node.version)
        if editor not in self._gated:
            self._gated[editor] = set(hazards.gated_splits(editor.subgraph))
        is_sound = step.index not in self._gated[editor] and _is_taken(editor, stated)
        if is_sound or _is_half_weights(editor, step):
            return
        if step.verdict == "folded" and _is_worth_storing(editor, step, known):
            editor.fold(step)
        elif not known.is_settled(step) and step.name not in _FOR_ANY_SIZE:
            specs = open_reshape(step, known)
            if specs and all(_is_taken(editor, spec) for spec in specs):
                editor.replace(step, specs, "rewrite", "became RESHAPE")
        elif is_composite:
            if parts := inlined(step, lambda inner: None):
                message = f"became the {len(parts)} nodes of {step.options['name']}"
                editor.replace(step, parts, "rewrite", message)
        elif step.name in FORMS and all(v.size for v in (*step.operands, *step.outputs)):
            self._restate(editor, step, known)

    def _restate(self, editor: Editor, step: Step, known: ShapeInvariants) -> None:
        wide = [value for value in (*step.operands, *step.outputs) if value.type == "int64"]
        if step.name in _INDICES and step.input(_INDICES[step.name]) in wide:
            wide.remove(step.input(_INDICES[step.name]))

        def bounds() -> IntegerBounds:
            if editor not in self._bounds:
                self._bounds[editor] = IntegerBounds(editor.graph, known.is_fixed)
            return self._bounds[editor]

        if step.name != "FULLY_CONNECTED" and not all(bounds().fits_int32(v) for v in wide):
            return
        draft = Draft(editor, self._twins, lambda value: bounds().of(value))
        try:
            operands = [draft.declared(draft.narrow(v), v.shape) for v in step.operands]
            results = FORMS[step.name](draft, step, operands)
            for result, output in zip(results, step.outputs, strict=True):
                draft.deliver(result, output)
        except Inexact:
            return
        inner = [spec for spec in draft.specs if spec not in draft.edges]
        if not all(_is_taken(editor, _versioned(spec)) for spec in inner):
            return
        self._twins |= draft.new_twins
        for spec in () if known.is_settled(step) else draft.specs[:-1]:
            spec.outputs[0].dynamic = "an open size"  # so that it is declared as open
        first = draft.specs[0]
        if (
            len(draft.specs) == 1
            and draft.edges
            and (first.op, first.input()) == (step.name, step.input())
        ):
            return  # it is its own edge, and goes once its readers look through it
        names = " and ".join(dict.fromkeys(spec.op for spec in inner)) or "a view of its input"
        message = "restated for the GPU" if names == step.name else f"became {names}"
        editor.replace(step, draft.specs, "rewrite", message, keeps_version=False)


def _is_half_weights(editor: Editor, step: Step) -> bool:
    is_half = step.name == "DEQUANTIZE" and step.input().type == "float16"
    return is_half and editor.is_stored(step.input())


def _is_taken(editor: Editor, spec: Spec) -> bool:
    """A folded value is a constant to the delegate only if the file will store it."""
    seen: dict[Value, Value] = {}
    for value in spec.operands:
        writer = editor.writers.get(value)
        is_stored = writer is None or editor.is_stored(value) or _is_half_weights(editor, writer)
        seen.setdefault(value, value if is_stored else replace(value, source=None))
    spec = replace(spec, inputs=tuple(value and seen[value] for value in spec.inputs))
    if spec.op == "EMBEDDING_LOOKUP" and (quant := spec.input(1).quant) and quant.block:
        return False  # it crashes before it can refuse that
    return not refusal(spec) and not hazards.CONSTRAINTS.breach(spec)


def _versioned(spec: Spec) -> Spec:
    graph = Subgraph()
    inputs, outputs = (
        tuple(ABSENT if v is None else add_tensor(graph, v, is_computed=True) for v in values)
        for values in (spec.inputs, spec.outputs)
    )
    node = Node(spec.op, inputs, outputs, spec.options)
    return replace(spec, version=needed_version(node, graph.tensors))


def _is_worth_storing(editor: Editor, step: Step, known: ShapeInvariants) -> bool:
    if not step.outputs or any(
        not known.is_fixed(v) or not v.size or v.type == "resource" or v in editor.graph.outputs
        for v in step.outputs
    ):
        return False
    made, read = (sum(v.nbytes for v in values) for values in (step.outputs, step.operands))
    return made <= max(read, _MOST_FOLDED_BYTES)

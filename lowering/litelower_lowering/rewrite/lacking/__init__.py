"""Rewrites for runtimes with no fallback, where one node that they lack stops the model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from litelower_lowering.analysis.export import Spec
from litelower_lowering.ir.steps import Step
from litelower_lowering.rewrite.editing import Change, Editor
from litelower_lowering.rewrite.inlining import inlined
from litelower_lowering.rewrite.lacking.forms import other_forms
from litelower_lowering.rewrite.sizing import ShapeInvariants
from litelower_lowering.targets.tflite.releases import arrival, lowest_version
from litelower_lowering.targets.versions import Release
from litelower_models.graph import Model, Tensor

_PLAIN_TYPES = ("float32", "float16", "int8", "uint8", "int16", "int32", "int64", "bool")
_MOST_STORED_BYTES = 2**20  # of a generated constant; expanded weights may be any size


@dataclass(frozen=True)
class Restater:
    """A rule: it touches only what the runtime lacks, and only if that takes all of the cure."""

    lacks: Callable[[Spec], object]

    def __call__(self, editor: Editor, step: Step, known: ShapeInvariants) -> None:
        if step.verdict not in ("ready", "folded") or step.state or not self._is_lacking(step):
            return
        if self._can_store(editor, step, known):
            editor.fold(step)
        elif step.bodies:
            if step.name == "STABLEHLO_COMPOSITE" and known.is_settled(step):
                specs = inlined(step, lambda s: self._cure(s) if self._is_lacking(s) else None)
                if specs and not any(map(self.lacks, specs)):
                    editor.replace(step, specs, "rewrite", "became the nodes of its decomposition")
        elif cure := self._cure(step, known):
            _declare_like_the_ends(editor, step, cure)
            names = " and ".join(dict.fromkeys(spec.op for spec in cure))
            message = "restated" if names == step.name else f"became {names}"
            if _widens_weights(step, cure):
                message += ", with float32 weights in place of dynamic-range arithmetic"
            editor.replace(step, cure, "rewrite", message)

    def _is_lacking(self, step: Step) -> bool:
        node, inputs = step.node, step.inputs[: len(step.node.inputs)]
        spec = Spec(
            node.op, inputs, step.outputs, node.options, node.is_custom, node.custom_options
        )
        return bool(self.lacks(spec))

    def _cure(self, step: Step, known: ShapeInvariants | None = None) -> list[Spec] | None:
        forms = other_forms(step, known)
        return next((specs for specs in forms if specs and not any(map(self.lacks, specs))), None)

    @staticmethod
    def _can_store(editor: Editor, step: Step, known: ShapeInvariants) -> bool:
        is_weights = step.name in ("DEQUANTIZE", "DENSIFY")
        return bool(step.outputs) and all(
            known.is_fixed(value)
            and value not in editor.graph.outputs
            and value.size
            and (is_weights or value.nbytes <= _MOST_STORED_BYTES)
            for value in step.outputs
        )


def _declare_like_the_ends(editor: Editor, step: Step, cure: list[Spec]) -> None:
    """The step has trial sizes where they are open, and Micro keeps those that are declared."""
    tensors = editor.subgraph.tensors
    declared = {v.shape: tensors[v.index].shape for v in (step.input(), *step.outputs)}
    for value in (spec.outputs[0] for spec in cure[:-1] if spec.outputs[0].dynamic):
        value.shape = declared.get(value.shape, value.shape)


def _widens_weights(step: Step, cure: list[Spec]) -> bool:
    before, after = ([v.type for v in each.operands] for each in (step, cure[-1]))
    return len(cure) == 1 and after.count("float32") > before.count("float32") > 0


def blank_unused_tensors(model: Model, *, of_any_type: bool) -> Iterator[Change]:
    """A runtime must know their types too, and Micro makes room for them."""
    for number, graph in enumerate(model.subgraphs):
        used = {i for node in graph.nodes for i in node.inputs + node.outputs + node.intermediates}
        used.update(graph.inputs, graph.outputs)
        for signature in (each for each in model.signatures if each.subgraph == number):
            used.update(signature.inputs.values(), signature.outputs.values())
        unused = [
            (index, tensor)
            for index, tensor in enumerate(graph.tensors)
            if index not in used and tensor.data is None
            if tensor.type not in _PLAIN_TYPES or (of_any_type and 0 not in tensor.shape)
        ]
        for index, tensor in unused:
            graph.tensors[index] = Tensor(tensor.name, "float32", (0,), has_rank=True)
        if unused:
            yield Change("remove", f"emptied {len(unused)} tensors that no node uses", number)


def lower_versions(model: Model, release: Release) -> Iterator[Change]:
    """Where the release lacks a declared version, and has the lowest that is true of the node."""
    for number, graph in enumerate(model.subgraphs):
        lowered: dict[tuple[str, int, int], int] = {}
        for position, node in enumerate(graph.nodes):
            if not node.is_custom and arrival(node.op, node.version) > release:
                lowest = lowest_version(node, graph.tensors)
                if arrival(node.op, lowest) <= release:
                    key = node.op, node.version, lowest
                    lowered[key] = lowered.get(key, 0) + 1
                    graph.nodes[position] = replace(node, version=lowest)
        for (op, old, new), count in lowered.items():
            nodes = f"{count} {op} node" + "s" * (count > 1)
            yield Change("rewrite", f"{nodes} of version {old} became version {new}", number)

"""Every call into litert-quantizer, which rounds the weights and places the conversions."""

from __future__ import annotations

import hashlib
import logging
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, Literal

import numpy as np

from litelower_lowering.rewrite.editing import copy_model
from litelower_lowering.targets.versions import needed_version
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from litelower_models.graph import Array, Model, Node

# "weights" is float arithmetic on weights that are stored as int8. "dynamic", "int4" and
# "int4-blocks" quantize a layer's float input on the fly.
Precision = Literal[
    "int8", "int16", "int4", "int4-blocks", "dynamic", "weights", "float16", "float"
]
Place = tuple[int, int]  # a subgraph, and a node or a tensor in it
Precisions = Mapping[Place, Precision]

BLOCK = 32
_THEIR_NAMES = {"TRANSPOSE_CONV": "CONV_2D_TRANSPOSE"}


@cache
def supports(op: str, precision: Precision) -> bool:
    from litert_quantizer import qtyping, recipe_manager

    try:
        name = qtyping.TFLOperationName(_THEIR_NAMES.get(op, op))
        _add_rule(recipe_manager.RecipeManager(), ".*", name, precision)
    except ValueError:
        return False
    return True


class Quantizer:
    """Quantizes one model in as many ways as are asked for.

    The results have float inputs and outputs. Tensors keep their indices, and new ones follow.
    """

    def __init__(
        self, model: Model, entries: Iterable[int], ranges: Mapping[Place, tuple[float, float]]
    ) -> None:
        from litert_quantizer.utils import tfl_flatbuffer_utils

        self._model, self._ranges, self._entries = model, ranges, list(entries)
        given = replace(copy_model(model), signatures=[], metadata={})
        # It mishandles an output that other nodes read too, so each passes through a plain copy.
        for graph in (given.subgraphs[index] for index in self._entries):
            copies = range(len(graph.tensors), len(graph.tensors) + len(graph.outputs))
            graph.tensors += [replace(graph.tensors[i], data=None) for i in graph.outputs]
            pairs = zip(graph.outputs, copies, strict=True)
            graph.nodes += [Node("CAST", (old,), (new,)) for old, new in pairs]
            graph.outputs = tuple(copies)
        # It finds tensors by name, and real files repeat names or leave them out.
        for number, graph in enumerate(given.subgraphs):
            for index, tensor in enumerate(graph.tensors):
                tensor.name, tensor.quantization = _name((number, index)), None
        self._given = tfl_flatbuffer_utils.read_model(write_model(given))
        self._given.signatureDefs = []

    def __call__(self, precisions: Precisions) -> Model:
        from litert_quantizer import model_modifier, params_generator

        ranges = {
            _name(place): {"min": np.array(low, np.float32), "max": np.array(high, np.float32)}
            for place, (low, high) in self._ranges.items()
        }
        logging.root.addFilter(_is_not_theirs)
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                generator = params_generator.ParamsGenerator(self._given)
                recipe = self._recipe(precisions)
                found = generator.generate_quantization_parameters(recipe, ranges, False)
                content = model_modifier.ModelModifier(self._given).modify_model(found, None, False)
        except Exception as error:
            message = f"litert-quantizer failed: {self._in_users_names(str(error))}"
            raise ValueError(f"{message}; --keep-float can keep a layer from it") from None
        finally:
            logging.root.removeFilter(_is_not_theirs)
        return self._restored(read_model(bytes(content)))

    def _in_users_names(self, message: str) -> str:
        names = {
            _name((number, index)): f'"{tensor.name}"'
            for number, graph in enumerate(self._model.subgraphs)
            for index, tensor in enumerate(graph.tensors)
        }
        return re.sub(r"s\d+t\d+", lambda found: names.get(found[0], found[0]), message)

    def _recipe(self, precisions: Precisions) -> Any:
        from litert_quantizer import qtyping, recipe_manager

        scopes: dict[tuple[str, Precision], list[str]] = {}
        for (number, index), precision in precisions.items():
            node = self._model.subgraphs[number].nodes[index]
            if precision != "float":
                scopes.setdefault((node.op, precision), []).append(_name((number, node.outputs[0])))
        recipe = recipe_manager.RecipeManager()
        for (op, precision), names in scopes.items():
            their_name = qtyping.TFLOperationName(_THEIR_NAMES.get(op, op))
            _add_rule(recipe, f"^(?:{'|'.join(names)});", their_name, precision)
        return recipe

    def _restored(self, result: Model) -> Model:
        for number, graph in enumerate(result.subgraphs):
            old = self._model.subgraphs[number]
            if number in self._entries:
                copied = {n.outputs[0]: n.inputs[0] for n in graph.nodes if n.op == "CAST"}
                graph.nodes = [n for n in graph.nodes if set(n.outputs).isdisjoint(graph.outputs)]
                graph.outputs = tuple(copied[index] for index in graph.outputs)
            for tensor in graph.tensors:
                origin, separator, suffix = tensor.name.partition("t")[2].partition("_")
                if int(origin) < len(old.tensors):
                    declared = old.tensors[int(origin)]
                    tensor.name = declared.name + separator + suffix
                    if tensor.shape == declared.shape:
                        tensor.shape_signature = declared.shape_signature
                        tensor.has_rank = declared.has_rank
            for node in graph.nodes:
                node.version = max(node.version, needed_version(node, graph.tensors))
        _share_equal_constants(result)
        model = replace(copy_model(self._model), subgraphs=result.subgraphs)
        return with_signatures_of(self._model, model)


def _share_equal_constants(model: Model) -> None:
    """It gives each signature its own copy of the weights that they shared."""
    seen: dict[bytes, Array] = {}
    for tensor in (t for graph in model.subgraphs for t in graph.tensors):
        if len(model.subgraphs) > 1 and tensor.data is not None:
            tensor.data = seen.setdefault(hashlib.sha256(tensor.data.data).digest(), tensor.data)


def with_signatures_of(old: Model, new: Model) -> Model:
    """`new`, whose inputs and outputs are other tensors in the same order, under the old names."""
    signatures = []
    for signature in old.signatures:
        before, after = old.subgraphs[signature.subgraph], new.subgraphs[signature.subgraph]
        inputs = dict(zip(before.inputs, after.inputs, strict=True))
        outputs = dict(zip(before.outputs, after.outputs, strict=True))
        named_inputs = {name: inputs.get(i, i) for name, i in signature.inputs.items()}
        named_outputs = {name: outputs.get(i, i) for name, i in signature.outputs.items()}
        signatures.append(replace(signature, inputs=named_inputs, outputs=named_outputs))
    return replace(new, signatures=signatures)


def _is_not_theirs(record: logging.LogRecord) -> bool:
    """It warns of each weight that two signatures share, under names that the user never gave."""
    return "litert_quantizer" not in record.pathname


def _name(place: Place) -> str:
    return f"s{place[0]}t{place[1]}"


def _add_rule(recipe: Any, scope: str, op: Any, precision: Precision) -> None:
    from litert_quantizer import qtyping

    grain = qtyping.QuantGranularity
    match precision:
        case "int8" | "int16":
            # LiteRT's integer BATCH_MATMUL gives zeros if its columns have scales of their own.
            scales = grain.TENSORWISE if op == "BATCH_MATMUL" else grain.CHANNELWISE
            recipe.add_static_config(scope, op, int(precision[3:]), 8, scales)
        case "int4-blocks":
            recipe.add_dynamic_config(scope, op, 4, grain[f"BLOCKWISE_{BLOCK}"])
        case "int4" | "dynamic":
            recipe.add_dynamic_config(scope, op, 4 if precision == "int4" else 8)
        case "weights":
            recipe.add_weight_only_config(scope, op, 8)
        case "float16":
            recipe.add_weight_only_config(scope, op, 16, algorithm_key="float_casting")

"""Keep a model's metadata true of its edited nodes and tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from litelower_lowering.rewrite.editing import Change
from litelower_lowering.targets.versions import first_release, minimum_release, parse_release
from litelower_models.graph import Model

_RUNTIME = "min_runtime_version"
_RUNTIME_BYTES = 16  # converters pad it, and other tools overwrite it in place


def refresh_metadata(source: Model, result: Model) -> Iterator[Change]:
    """Edit that of `result`. Entries that speak only of inputs, outputs or origin stay true."""
    has_other_nodes = _wiring(source) != _wiring(result)
    stale = {}
    if has_other_nodes:
        stale["model_control_dependencies"] = (
            "it orders the old nodes; LiteRT then keeps those with side effects in the file's order"
        )
    if has_other_nodes or _arena_tensors(source) != _arena_tensors(result):
        stale["OfflineMemoryAllocation"] = (
            "it places the old tensors; TFLite Micro then plans the arena itself"
        )
    for name, reason in stale.items():
        if result.metadata.pop(name, None) is not None:
            yield Change("metadata", f"dropped {name}, as {reason}")
    if has_other_nodes and _RUNTIME in result.metadata:
        yield from _refresh_runtime(result)


def _wiring(model: Model) -> list[object]:
    return [[(n.op, n.version, n.inputs, n.outputs) for n in g.nodes] for g in model.subgraphs]


def _arena_tensors(model: Model) -> list[object]:
    return [[t.shape if t.data is None else None for t in g.tensors] for g in model.subgraphs]


def _refresh_runtime(model: Model) -> Iterator[Change]:
    stated = model.metadata[_RUNTIME].tobytes().rstrip(b"\0").decode(errors="replace")
    if (release := minimum_release(model)) is None:
        return
    builtins = (node for graph in model.subgraphs for node in graph.nodes if not node.is_custom)
    if not all(first_release(node.op, node.version) for node in builtins):
        with suppress(ValueError):  # the converter may have known a version that is new to us
            release = max(release, parse_release(stated))
    if (needed := ".".join(map(str, release))) != stated:
        padded = needed.encode().ljust(_RUNTIME_BYTES, b"\0")
        model.metadata[_RUNTIME] = np.frombuffer(padded, np.uint8)
        yield Change("metadata", f'{_RUNTIME} "{stated}" became "{needed}"')

"""Point a tool at one signature of a model, and read the user's files as its inputs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace

from litelower.planning.plan import Plan, check_signature_names, input_names
from litelower.tools.media.finding import find_files
from litelower.tools.media.samples import Calls, Preprocessing, Samples
from litelower_models.diagnostics import ModelError, printable
from litelower_models.format.calls import called_subgraphs
from litelower_models.format.metadata import Metadata, read_metadata
from litelower_models.graph import Model, Subgraph


def subgraph_of(model: Model, key: str | None) -> int:
    """The main one for None. Raises ValueError for an unknown key, ModelError for a bad one."""
    if key is None:
        return 0
    keys = [signature.key for signature in model.signatures]
    if key not in keys:
        raise ValueError(printable(f"the model has no signature {key!r}; it has {keys}"))
    signature = model.signatures[keys.index(key)]
    if errors := check_signature_names(model, signature):
        raise ModelError(errors)
    return signature.subgraph


def as_main(model: Model, key: str | None) -> Model:
    """A model whose main graph and only signature is that one. It shares the weights.

    Nodes, tensors and the subgraphs that it calls keep their indices.
    """
    chosen = subgraph_of(model, key)
    if key is None or (chosen == 0 and len(model.signatures) == 1):
        return model
    graphs, called, pending = model.subgraphs, set[int](), [chosen]
    while pending:
        for node in graphs[pending.pop()].nodes:
            for named in called_subgraphs(node.options).values():
                fresh = set(named if isinstance(named, tuple) else [named]) - called
                called |= fresh
                pending += [index for index in fresh if 0 <= index < len(graphs)]
    if chosen and 0 in called:
        raise ValueError(
            printable(f"the signature {key!r} calls the main graph, so it cannot be one")
        )
    kept = [graph if index in called else Subgraph() for index, graph in enumerate(graphs)]
    signature = next(each for each in model.signatures if each.key == key)
    return replace(
        model,
        subgraphs=[graphs[chosen], *kept[1 : max(called, default=0) + 1]],
        signatures=[replace(signature, subgraph=0)],
        metadata={} if chosen else model.metadata,  # which describes the main graph
        source=None,
    )


def read_calls(
    plan: Plan,
    paths: Iterable[str | os.PathLike[str]],
    preprocessing: Preprocessing | None = None,
    key: str | None = None,
) -> Calls:
    """The inputs of each call that the files make, of a signature or else of the main graph."""
    if not (found := find_files(paths)).files:
        return []
    model, subgraph = plan.model, subgraph_of(plan.model, key)
    key = key or next((each.key for each in model.signatures if each.subgraph == 0), None)
    graph = plan.entries[subgraph]
    names = {index: name for name, index in input_names(model, subgraph).items()}
    inputs = {names.get(v.index, f"input{i}"): v for i, v in enumerate(graph.inputs)}
    metadata = Metadata() if subgraph else read_metadata(model)
    samples = Samples(found, inputs, metadata, preprocessing or Preprocessing(), graph, key)
    calls = []
    for group in samples.groups:
        try:
            calls += samples.read(group)
        except ValueError as error:
            raise ValueError(f"{' '.join(map(str, group))}: {error}") from None
    return calls

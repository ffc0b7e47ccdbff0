"""Which subgraphs a node calls, and how many nodes a model has once calls are followed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from litelower_models.diagnostics import Code, ModelError
from litelower_models.graph import Model, Options, Subgraph

LIMIT_EXCEEDED = Code(
    "limit-exceeded",
    "error",
    "The model asks for more nodes, dimensions, nesting or memory than litelower allows. The "
    "limits are far above what real models need, so a size or an option is probably corrupt.",
)

MOST_NODES = 250_000  # a subgraph counts once for each node that calls it
DEEPEST_NESTING = 32


def called_subgraphs(options: Options | None) -> dict[str, int | tuple[int, ...]]:
    """The fields of a node's options that name subgraphs."""
    return {
        field: value
        for field, value in (options.fields.items() if options else ())
        if field.endswith(("subgraph", "subgraph_index", "subgraph_indices")) and value is not None
    }


def check_node_count(count: int) -> None:
    if count > MOST_NODES:
        message = f"the model has more than the limit of {MOST_NODES} nodes"
        raise ModelError([LIMIT_EXCEEDED(message)])


def check_calls(model: Model) -> None:
    """Refuse a small file that calls its way past the node limit, without validating that far."""
    graphs = model.subgraphs
    if len(graphs) == 1:
        return
    callees = [[i for i in _callees(graph) if 0 <= i < len(graphs)] for graph in graphs]
    count, reached = 0, set[int]()
    for root in range(len(graphs)):
        pending: list[tuple[int, ...]] = [] if root in reached else [(root,)]
        while pending:
            path = pending.pop()
            reached.add(path[-1])
            count += len(graphs[path[-1]].nodes) + 1
            check_node_count(count)
            if len(path) <= DEEPEST_NESTING:
                pending += [(*path, index) for index in callees[path[-1]] if index not in path]


def reached_subgraphs(model: Model, entries: Iterable[int]) -> set[int]:
    """These subgraphs, and all that they call."""
    reached, pending = set[int](), list(entries)
    while pending:
        if (index := pending.pop()) not in reached and 0 <= index < len(model.subgraphs):
            reached.add(index)
            pending += _callees(model.subgraphs[index])
    return reached


def _callees(graph: Subgraph) -> Iterator[int]:
    for node in graph.nodes:
        for named in called_subgraphs(node.options).values():
            yield from named if isinstance(named, tuple) else [named]

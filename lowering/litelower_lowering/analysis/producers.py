"""Find the node that writes a tensor, without validating anything."""

from __future__ import annotations

from litelower_models.graph import Model, Node


class Producers:
    """The node that writes each tensor of one subgraph, as the file has it."""

    def __init__(self, model: Model, subgraph: int) -> None:
        self.graph, self.subgraph = model.subgraphs[subgraph], subgraph
        self._nodes = {tensor: node for node in self.graph.nodes for tensor in node.outputs}

    def of(self, tensor: int) -> Node | None:
        return self._nodes.get(tensor)

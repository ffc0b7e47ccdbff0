"""Make models in code. Nothing is validated, so ill-formed graphs are as easy as good ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from flatbuffers import flexbuffers
from numpy.typing import ArrayLike

from litelower_models.format import schema, storage
from litelower_models.format.writer import write_model
from litelower_models.graph import (
    ABSENT,
    Model,
    Node,
    Options,
    Quantization,
    Signature,
    Subgraph,
    Tensor,
)


class Builder:
    """Builds one subgraph. Tensors are referred to by the indices that its methods return.

    >>> b = Builder()
    >>> x, y = b.input([2, 6]), b.output([3, 4])
    >>> b.node("RESHAPE", [x, b.constant([3, 4], "int32")], [y])
    0
    >>> content = b.build()
    """

    def __init__(self, model: Model | None = None, name: str = "main") -> None:
        self.model = model or Model(description="litelower")
        self.index = len(self.model.subgraphs)
        self.graph = Subgraph(name=name)
        self.model.subgraphs.append(self.graph)

    def subgraph(self, name: str = "") -> Builder:
        """A builder for one more subgraph of the same model; its `index` goes into options."""
        return Builder(self.model, name)

    def tensor(
        self,
        shape: Sequence[int] | None,
        type: str = "float32",
        *,
        name: str | None = None,
        scale: ArrayLike | None = None,
        zero_point: ArrayLike = 0,
        axis: int = 0,
        variable: bool = False,
    ) -> int:
        """Add a tensor. A size of -1 is open, with 1 as its default; a shape of None is unknown."""
        index = len(self.graph.tensors)
        sizes = tuple(map(int, () if shape is None else shape))
        tensor = Tensor(
            name=f"t{index}" if name is None else name,
            type=type,
            shape=tuple(1 if size == -1 else size for size in sizes),
            shape_signature=sizes if -1 in sizes else None,
            has_rank=shape is not None,
            is_variable=variable,
        )
        if scale is not None:
            scales = np.array(scale, np.float32, ndmin=1)
            zero_points = np.array(zero_point, np.int64, ndmin=1)
            if zero_points.size == 1:
                zero_points = zero_points.repeat(scales.size)
            tensor.quantization = Quantization(scales, zero_points, axis)
        self.graph.tensors.append(tensor)
        return index

    def input(self, shape: Sequence[int] | None, type: str = "float32", **details: Any) -> int:
        index = self.tensor(shape, type, **details)
        self.graph.inputs += (index,)
        return index

    def output(self, shape: Sequence[int] | None, type: str = "float32", **details: Any) -> int:
        index = self.tensor(shape, type, **details)
        self.graph.outputs += (index,)
        return index

    def constant(self, values: ArrayLike, type: str | None = None, **details: Any) -> int:
        """Add a constant. Python floats and ints default to float32 and int32."""
        array = np.asarray(values, object if type == "string" else None)
        if type is None:
            plain = not isinstance(values, np.ndarray | np.generic)
            type = array.dtype.name.replace("64", "32") if plain else array.dtype.name
        index = self.tensor(array.shape, type, **details)
        self.graph.tensors[index].data = storage.encode(array, type) if array.size else None
        return index

    def quantize_in_blocks(self, index: int, scales: ArrayLike) -> None:
        """Give a constant one float16 scale for each block of its last axis."""
        tensor, table = self.graph.tensors[index], np.asarray(scales, np.float16)
        details = schema.make_options(
            "BlockwiseQuantization",
            scales=self.constant(table),
            zero_points=ABSENT,
            block_size=tensor.shape[-1] // table.shape[-1],
        )
        nothing = np.empty(0)
        tensor.quantization = Quantization(nothing, nothing, details=details)

    def node(
        self,
        op: str,
        inputs: Sequence[int | None],
        outputs: Sequence[int],
        options: str | Options | None = None,
        /,
        *,
        intermediates: Sequence[int] = (),
        **fields: Any,
    ) -> int:
        """Add a builtin node. `options` names its table, and keywords set that table's fields."""
        if isinstance(options, str):
            options = schema.make_options(options, **fields)
        elif fields:
            raise ValueError(f"name the options table that has {', '.join(fields)}")
        node = Node(op, _indices(inputs), tuple(outputs), options)
        node.intermediates, node.version = tuple(intermediates), schema.OLDEST_VERSIONS.get(op, 1)
        self.graph.nodes.append(node)
        return len(self.graph.nodes) - 1

    def custom(
        self,
        op: str,
        inputs: Sequence[int | None],
        outputs: Sequence[int],
        options: Mapping[str, Any] | bytes = b"",
    ) -> int:
        """Add a custom node. A mapping is stored as a flexbuffer."""
        raw = options if isinstance(options, bytes) else bytes(flexbuffers.Dumps(dict(options)))
        index = self.node(op, inputs, outputs)
        self.graph.nodes[index].is_custom, self.graph.nodes[index].custom_options = True, raw
        return index

    def signature(self, key: str) -> None:
        """Expose this subgraph's inputs and outputs, under their tensor names, as a signature."""
        inputs, outputs = (
            {self.graph.tensors[index].name: index for index in indices}
            for indices in (self.graph.inputs, self.graph.outputs)
        )
        self.model.signatures.append(Signature(key, self.index, inputs, outputs))

    def build(self) -> bytes:
        return write_model(self.model)


def _indices(inputs: Sequence[int | None]) -> tuple[int, ...]:
    return tuple(ABSENT if index is None else index for index in inputs)

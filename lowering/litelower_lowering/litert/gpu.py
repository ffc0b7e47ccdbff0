"""Run a model on LiteRT's GPU accelerator, in a child, as it may abort the process."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module

import numpy as np

from litelower_lowering.litert import child
from litelower_models.builder import Builder
from litelower_models.format import storage
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from litelower_models.graph import Array, Signature

_SECONDS = 600  # a software driver compiles and runs slowly


def is_installed() -> bool:
    """Whether LiteRT has an accelerator, and that a driver, which only a run can tell."""
    builder = Builder()
    builder.node("NEG", [builder.input([1, 4])], [builder.output([1, 4])])
    try:
        run_on_gpu(builder.build(), [[np.ones((1, 4), np.float32)]])
    except RuntimeError:
        return False
    return True


def run_on_gpu(content: bytes, calls: Sequence[Sequence[Array]]) -> list[list[Array]]:
    """The first subgraph's outputs in float32 arithmetic, with the CPU for what is left out.

    Raises RuntimeError with LiteRT's own words.
    """
    try:
        return child.call(_run, content, calls, timeout=_SECONDS)
    except child.ChildFailed as failure:
        raise RuntimeError(f"LiteRT's GPU accelerator {failure}") from None


def _run(content: bytes, calls: Sequence[Sequence[Array]]) -> list[list[Array]]:
    api = import_module("ai_edge_litert.compiled_model")
    settings = import_module("ai_edge_litert.options")
    model = read_model(content)
    graph = model.subgraphs[0]
    # The accelerator sizes everything at load, and CompiledModel finds tensors by their names.
    for index, array in zip(graph.inputs, calls[0], strict=True):
        graph.tensors[index].shape = array.shape
    inputs, outputs = (
        {f"{role}{index}": index for index in indices}
        for role, indices in (("in", graph.inputs), ("out", graph.outputs))
    )
    model.signatures, model.source = [Signature("main", 0, inputs, outputs)], None
    options = settings.Options(api.HardwareAccelerator.GPU | api.HardwareAccelerator.CPU)
    options.gpu_options.enforce_f32 = True
    content = write_model(model)  # LiteRT keeps no copy
    compiled = api.CompiledModel.from_buffer(content, options=options)
    given = {name: compiled.create_input_buffer_by_name("main", name) for name in inputs}
    made = {  # a tensor has one buffer, also where it is both an input and an output
        name: given.get(f"in{index}") or compiled.create_output_buffer_by_name("main", name)
        for name, index in outputs.items()
    }
    details, results = compiled.get_output_tensor_details("main"), []

    def read(index: int) -> Array:
        shape = details[f"out{index}"]["shape"]
        dtype = storage.dtype_of(graph.tensors[index].type)
        stored = made[f"out{index}"].read(int(np.prod(shape)) * dtype.itemsize, np.int8)
        return np.array(stored).view(dtype).reshape(shape)

    for arrays in calls:
        for index, array in zip(graph.inputs, arrays, strict=True):
            given[f"in{index}"].write(array.ravel().view(np.int8))  # it lacks some other types
        compiled.run_by_name("main", given, made)
        results.append([read(index) for index in graph.outputs])
    return results

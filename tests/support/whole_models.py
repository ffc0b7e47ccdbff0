"""Run whole corpus models, and hold their outputs to those of LiteRT's paths.

Detectors are compared before suppression, where one near tie would reorder all their results.
"""

from contextlib import suppress
from functools import lru_cache

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import litelower
from litelower.tools import tolerances
from litelower.tools.compare.detectors import before_suppression, suppression_nodes
from litelower.tools.float_twin import float_twin, is_dynamic_range
from litelower_models.format import storage
from litelower_models.format.reader import read_model
from litelower_models.format.schema import make_options
from litelower_models.format.writer import write_model
from support import corpus, oracle, real_inputs

UNRUNNABLE = ("examples_planestrike_flex_ops", "tflm_audio_preprocessor_custom")
RUNNABLE = [name for name in corpus.names() if name not in UNRUNNABLE]
# LiteRT's BATCH_MATMUL takes a scale for each column as 0, so a dense layer stands in for theirs.
RESTATED = (
    "litert_attention_einsum_int16x8",
    *(f"wild/litert__static_w8_a16_quantized_{matrix}_einsum" for matrix in "kqv"),
)


def run(interpreter, name):
    """Each output of each signature over all its calls, from either kind of Interpreter."""
    results = {}
    for key, (graph, calls) in calls_of(name).items():
        outputs = [_call(interpreter, name, key, graph, inputs) for inputs in calls]
        for position, arrays in enumerate(zip(*outputs, strict=True)):
            results[key, position] = np.stack(arrays)
    return results


def _call(interpreter, name, key, graph, inputs):
    if graph.index:
        signature = interpreter.get_signature_runner(key)
        by_index = {value.index: array for value, array in zip(graph.inputs, inputs, strict=True)}
        named = {
            n: by_index[detail["index"]] for n, detail in signature.get_input_details().items()
        }
        return [array for _, array in sorted(signature(**named).items())]
    for value in graph.inputs if name in real_inputs.INPUT_SHAPES else ():
        interpreter.resize_tensor_input(value.index, value.shape)
    interpreter.allocate_tensors()
    for value, array in zip(graph.inputs, inputs, strict=True):
        interpreter.set_tensor(value.index, array)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


@lru_cache(1)
def calls_of(name):
    """By signature: its graph, and the inputs of each call."""
    entries = real_inputs.entries(name, before_suppression(read_model(corpus.path(name))))
    return {key: (graph, real_inputs.calls(name, graph)) for key, graph in entries.items()}


def _comparable(content):
    model = read_model(content)
    return content if (cut := before_suppression(model)) is model else write_model(cut)


def ours(name, **settings):
    if suppression_nodes(read_model(path := corpus.path(name))):
        return litelower.Interpreter(model_content=_comparable(path.read_bytes()), **settings)
    return litelower.Interpreter(model_path=str(path), **settings)


def stock(content, path, **settings):
    settings["experimental_op_resolver_type"] = oracle.PATHS[path]
    return Interpreter(model_content=_comparable(content), **settings)


def as_litert_takes_it(name):
    model = read_model(corpus.path(name))
    tensors = model.subgraphs[0].tensors
    if name == "tflm_person_detect_int8":  # it refuses the biases' quantized dimension
        for tensor in (t for t in tensors if len(t.shape) == 1 and t.quantization):
            tensor.quantization.axis = 0
    elif name in RESTATED:
        node = model.subgraphs[0].nodes[1]
        weights = tensors[node.inputs[1]]
        weights.data = storage.encode(storage.decode(weights).T, "int8")
        weights.shape, weights.quantization.axis = weights.shape[::-1], 0
        node.op, node.options = "FULLY_CONNECTED", make_options("FullyConnectedOptions")
        node.inputs += (-1,)
    else:
        return corpus.path(name).read_bytes()
    return write_model(model)


@lru_cache(None)
def litert_results(name):
    """By path, for those of LiteRT's paths that can run the model. The first is the oracle."""
    results, content = {}, as_litert_takes_it(name)
    for path in oracle.PATHS:
        with suppress(RuntimeError):
            results[path] = run(stock(content, path), name)
    assert results
    return results


def _steps(name):
    graphs = (graph for graph, _ in calls_of(name).values())
    return [step for graph in graphs for step in graph.all_steps() if step.verdict != "folded"]


@lru_cache(1)
def _float_results(name):
    """Float arithmetic on the dequantized weights of its dynamic-range nodes."""
    model = float_twin(read_model(corpus.path(name)), filter(is_dynamic_range, _steps(name)))
    return run(stock(write_model(model), "builtin"), name)


def _output(name, key, position):
    graph, _ = calls_of(name)[key]
    if not graph.index:
        return graph.outputs[position]
    (signature,) = (s for s in read_model(corpus.path(name)).signatures if s.key == key)
    _, index = sorted(signature.outputs.items())[position]
    return next(value for value in graph.outputs if value.index == index)


def complaint(name, value, actual, paths):
    """Why the output of each call is too far from that of LiteRT's first path, if it is."""

    def gap(other):
        return tolerances.difference(value.tensor.name, other, paths[0], value, value)

    is_amplified = tolerances.is_quantized(_steps(name))
    return gap(actual).beyond(tolerances.allowance(map(gap, paths[1:]) if is_amplified else []))


def assert_agrees(name, actual):
    """Within 1e-3, or for a quantized model within twice the spread of LiteRT's paths."""
    paths = list(litert_results(name).values())
    assert actual.keys() == paths[0].keys()
    for key, expected in paths[0].items():
        assert (actual[key].shape, actual[key].dtype) == (expected.shape, expected.dtype), key
        value, results = _output(name, *key), [list(path[key]) for path in paths]
        problem = complaint(name, value, list(actual[key]), results)
        if problem and any(map(is_dynamic_range, _steps(name))):
            # All of LiteRT's paths may round activations alike. It is no fault to round less.
            exact = list(_float_results(name)[key])
            problem = complaint(name, value, list(actual[key]), [exact, results[-1]])
        assert not problem, f"{key}: {problem}"

"""Run whole corpus models, and hold their outputs to those of LiteRT's paths."""

from contextlib import suppress
from functools import lru_cache

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from litelower_models.format import storage
from litelower_models.format.reader import read_model
from litelower_models.format.schema import make_options
from litelower_models.format.writer import write_model
from support import corpus, oracle, real_inputs

UNRUNNABLE = ("examples_planestrike_flex_ops", "tflm_audio_preprocessor_custom")
RUNNABLE = [name for name in corpus.names() if name not in UNRUNNABLE]
FLOAT_TOLERANCE = 1e-3  # relative RMS


def run(interpreter, name):
    """Each output of each signature over all its calls, from either kind of Interpreter."""
    results = {}
    for key, (graph, calls) in _calls(name).items():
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
def _calls(name):
    return {k: (g, real_inputs.calls(name, g)) for k, g in real_inputs.entries(name).items()}


def stock(content, path, **settings):
    resolver = oracle.PATHS[path]
    return Interpreter(model_content=content, experimental_op_resolver_type=resolver, **settings)


def _as_litert_takes_it(name):
    model = read_model(corpus.path(name))
    tensors = model.subgraphs[0].tensors
    if name == "tflm_person_detect_int8":  # it refuses the biases' quantized dimension
        for tensor in (t for t in tensors if len(t.shape) == 1 and t.quantization):
            tensor.quantization.axis = 0
    elif name == "litert_attention_einsum_int16x8":
        # Its BATCH_MATMUL takes a scale for each column as 0. The same dense layer is computed.
        node = model.subgraphs[0].nodes[1]
        weights = tensors[node.inputs[1]]
        weights.data = storage.encode(storage.decode(weights).T, "int8")
        weights.quantization.axis = 0
        node.op, node.options = "FULLY_CONNECTED", make_options("FullyConnectedOptions")
        node.inputs += (-1,)
    else:
        return corpus.path(name).read_bytes()
    return write_model(model)


@lru_cache(None)
def litert_results(name):
    """By path, for those of LiteRT's paths that can run the model. The first is the oracle."""
    results, content = {}, _as_litert_takes_it(name)
    for path in oracle.PATHS:
        with suppress(RuntimeError):
            results[path] = run(stock(content, path), name)
    assert results
    return results


def is_quantized(name):
    steps = (step for graph, _ in _calls(name).values() for step in graph.all_steps())
    return any(value.quant for step in steps if step.verdict != "folded" for value in step.operands)


def assert_agrees(name, actual):
    """Within 1e-3, or for a quantized model within twice the spread of LiteRT's paths."""
    paths = list(litert_results(name).values())
    assert actual.keys() == paths[0].keys()
    for key, expected in paths[0].items():
        assert (actual[key].shape, actual[key].dtype) == (expected.shape, expected.dtype), key
        allowed = FLOAT_TOLERANCE
        if is_quantized(name):
            spread = max(oracle.relative_rms(a[key], b[key]) for a in paths for b in paths)
            allowed = max(allowed, 2 * spread)
        assert oracle.relative_rms(actual[key], expected) <= allowed, key

"""LiteRT's own kernels as the source of expected values, and the rules for comparing with them.

A "call" is one list of input arrays. Results are one list of output arrays for each call.
"""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import litelower
from litelower.tools.tolerances import NODE_TOLERANCE

PATHS = {
    "reference": OpResolverType.BUILTIN_REF,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "xnnpack": OpResolverType.BUILTIN,
}
FLOAT_TOLERANCE = NODE_TOLERANCE


def interpreter(model, path="reference"):
    """An allocated stock interpreter for a model's bytes or its file."""
    source = {"model_content": model} if isinstance(model, bytes) else {"model_path": str(model)}
    stock = Interpreter(**source, experimental_op_resolver_type=PATHS[path])
    stock.allocate_tensors()
    return stock


def run_litert(model, calls, path="reference"):
    """The outputs of successive calls on one of LiteRT's PATHS. State carries over."""
    return invoke_each(interpreter(model, path), calls)


def invoke_each(stock, calls):
    """The outputs of successive calls on an allocated Interpreter, LiteRT's or ours."""
    results = []
    for inputs in calls:
        for detail, array in zip(stock.get_input_details(), inputs, strict=True):
            if array.size:
                stock.set_tensor(detail["index"], array)
        stock.invoke()
        results.append([_output(stock, detail) for detail in stock.get_output_details()])
    return results


def _output(stock, detail):
    if 0 in detail["shape"]:  # LiteRT sizes an empty output, but cannot return it
        return np.empty(detail["shape"], detail["dtype"])
    return stock.get_tensor(detail["index"])


def run_litelower(model, calls, backends=None, **settings):
    run = litelower.load(model, backends=backends, **settings)
    return [list(run(*inputs)) for inputs in calls]


def assert_matches(actual, expected, *, steps=0, tolerance=FLOAT_TOLERANCE):
    """Integers may be `steps` apart, and floats `tolerance` of the tensor's scale."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype.kind == "c":
        actual, expected = (np.stack([z.real, z.imag]) for z in (actual, expected))
    if actual.dtype.kind == "f":
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        bound = max(tolerance, np.finfo(actual.dtype).eps) * float(scale)
        # Below the smallest normal number, LiteRT flushes to zero.
        bound = max(bound, float(np.finfo(np.float32).tiny))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=bound)
    elif steps and actual.dtype.kind in "iu":
        np.testing.assert_allclose(actual.astype(np.int64), expected, rtol=0, atol=steps)
    else:
        np.testing.assert_array_equal(actual, expected)


def relative_rms(actual, expected):
    actual, expected = (np.asarray(array, np.float64) for array in (actual, expected))
    error, scale = np.linalg.norm(actual - expected), np.linalg.norm(expected)
    return error / scale if scale else error


def assert_dynamic_range(actual, exact, xnnpack):
    """The rule for nodes that quantize their activations on the fly.

    `exact` is float arithmetic on the dequantized weights. The error against it may be twice that
    of LiteRT's XNNPACK path.
    """
    assert (actual.shape, actual.dtype) == (xnnpack.shape, xnnpack.dtype)
    allowed = max(2 * relative_rms(xnnpack, exact), FLOAT_TOLERANCE)
    assert relative_rms(actual, exact) <= allowed


def assert_runs_on(model, backend, op=None):
    """Assert that `backend` takes every node that is not folded, or every such `op` node."""
    nodes = [n for n in litelower.inspect(model, [backend]).nodes if op in (None, n.op)]
    assert any(node.backend == backend for node in nodes)
    for node in nodes:
        assert node.status == "folded" or node.backend == backend, node.diagnostics

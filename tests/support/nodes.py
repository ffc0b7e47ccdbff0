"""Run one generated node on a back end, and compare it with LiteRT."""

import numpy as np

import litelower
from litelower_models.format.reader import read_model
from support import oracle


def check(op, backend, case, expected):
    """Compare one case's outputs, and tell whether `backend` ran its `op` node."""
    backends = list(dict.fromkeys([backend, "numpy"]))
    report = litelower.inspect(case.model, backends)
    assert report.ok, "\n".join(map(str, report.diagnostics))
    nodes = [node for node in report.nodes if node.op == op]
    assert nodes
    assert all(node.status != "unsupported" for node in nodes), report.diagnostics
    if backend != "numpy" and all(node.backend != backend for node in nodes):
        return False
    results = oracle.run_litelower(case.model, case.calls, backends)
    if case.float_model:
        exact = oracle.run_litert(case.float_model, case.calls)
        fast = oracle.run_litert(case.model, case.calls, "xnnpack")
        for call in zip(results, exact, fast, strict=True):
            for arrays in zip(*call, strict=True):
                oracle.assert_dynamic_range(*arrays)
        return True
    tolerance = case.tolerance
    if case.wide_model and backend != "xnnpack":
        calls = [[array.astype(np.float32) for array in call] for call in case.calls]
        wide = oracle.run_litert(case.wide_model, calls)
        expected = [[array.astype(np.float16) for array in call] for call in wide]
        tolerance = oracle.FLOAT_TOLERANCE  # which leaves one rounding
    tensors = read_model(case.model).subgraphs[0].tensors
    for call in zip(results, expected, strict=True):
        for output, actual, wanted in zip(report.outputs, *call, strict=True):
            # Indices and other plain integers are exact on every back end.
            steps = int(backend != "numpy" and tensors[output.index].quantization is not None)
            oracle.assert_matches(actual, wanted, steps=steps, tolerance=tolerance)
    return True

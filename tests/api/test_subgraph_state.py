"""The variable tensors of a called subgraph start afresh exactly when LiteRT's do."""

import numpy as np
import pytest

import litelower
from support import oracle
from support.generators.control_flow import apply, branch, counted_loop
from support.small_models import noise

ROW = [1, 3]


def cell(b, x):
    """An RNN step, whose result shows how many steps its state has seen."""
    weights = [b.constant(noise(*shape, seed=7) / 2) for shape in ((3, 3), (3, 3), (3,))]
    inputs = [x, *weights, b.tensor(ROW, variable=True)]
    return apply(b, "RNN", inputs, ROW, "float32", "RNNOptions", fused_activation_function="TANH")


def stateful_subgraph(b):
    graph = b.subgraph()
    graph.graph.outputs = (cell(graph, graph.input(ROW)),)
    return graph.index


def loop(b, x, turns):
    return counted_loop(b, turns, [(x, ROW, "float32")], lambda b, i, x: [cell(b, x)])[0]


def composite(b, x, turns):
    fields = {
        "name": "test.cell",
        "decomposition_subgraph_index": stateful_subgraph(b),
        "composite_attributes": (0, 0, 1, 0, 0, 36, 1),
    }
    return apply(
        b, "STABLEHLO_COMPOSITE", [x], ROW, "float32", "StableHLOCompositeOptions", **fields
    )


def either(b, x, turns):
    condition = apply(b, "GREATER", [turns, b.constant(1)], [], "bool")
    sides = {
        "then_subgraph_index": stateful_subgraph(b),
        "else_subgraph_index": branch(b, "NEG", ROW, ROW),
    }
    return apply(b, "IF", [condition, x], ROW, "float32", "IfOptions", **sides)


def within_a_loop(inner):
    def outer(b, x, turns):
        def body(b, counter, x):
            return [cell(b, inner(b, x, b.constant(2)))]

        return counted_loop(b, turns, [(x, ROW, "float32")], body)[0]

    return outer


def growing_loop(b, x, turns):
    def body(b, counter, x, rows):
        y = cell(b, x)
        return y, apply(b, "CONCATENATION", [rows, y], [-1, 3], "float32", "ConcatenationOptions")

    return counted_loop(b, turns, [(x, ROW, "float32"), (x, [-1, 3], "float32")], body)[1]


def loop_that_grows_once(b, x, turns):
    def body(b, counter, x, rows):
        y = cell(b, x)
        return y, apply(b, "CONCATENATION", [y, y], [2, 3], "float32", "ConcatenationOptions")

    return counted_loop(b, turns, [(x, ROW, "float32"), (x, [-1, 3], "float32")], body)[1]


CALLERS = {
    **{f.__name__: f for f in (loop, composite, either, growing_loop, loop_that_grows_once)},
    **{f"{f.__name__}_within_a_loop": within_a_loop(f) for f in (loop, composite, either)},
}


@pytest.mark.parametrize("backends", [None, ["numpy"], ["xnnpack", "numpy"]], ids=str)
@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("caller", CALLERS)
def test_later_calls_agree_with_litert(caller, is_constant, backends):
    b = litelower.Builder()
    x, turns = b.input(ROW), b.input([], "int32")
    # The main graph's own state carries on.
    b.graph.outputs = (CALLERS[caller](b, cell(b, x), b.constant(4) if is_constant else turns),)
    calls = [[noise(*ROW, seed=n), np.int32(n)] for n in (4, 3, 1, 4)]
    expected = oracle.run_litert(b.build(), calls)
    for (actual,), (wanted,) in zip(
        oracle.run_litelower(b.build(), calls, backends), expected, strict=True
    ):
        oracle.assert_matches(actual, wanted)

"""A fault blocks only the signatures that reach it."""

import numpy as np
import pytest

import litelower
from support.delegate_checks import two_signatures
from support.generators.control_flow import handle
from support.small_models import noise

X = noise(6)


def beside(make_fault):
    """The signature "good" negates, and "bad" has whatever `make_fault` puts in it."""
    good = litelower.Builder()
    good.node("NEG", [good.input([6], name="x")], [good.output([6], name="y")])
    good.signature("good")
    bad = good.subgraph()
    x, y = bad.input([6], name="x"), bad.output([6], name="y")
    bad.signature("bad")
    make_fault(bad, x, y)
    return good.build()


def flex(b, x, y):
    b.custom("FlexReluGrad", [x, x], [y])


def ill_formed(b, x, y):
    b.node("RESHAPE", [x, b.constant([7])], [y])


def inner_tensor(b, x, y):
    b.node("NEG", [x], [inner := b.tensor([6])])
    b.node("RELU", [inner], [y])
    b.model.signatures[-1].outputs["y"] = inner


def missing_subgraph(b, x, y):
    b.node("NEG", [x], [y])
    b.model.signatures[-1].subgraph = 9


def faulty_initialiser(b, x, y):
    init = b.subgraph()
    init.custom("FlexRandomUniform", [], [start := init.tensor([6])])
    init.node("ASSIGN_VARIABLE", [handle(init, "v"), start], [])
    b.node("CALL_ONCE", [], [], "CallOnceOptions", init_subgraph_index=init.index)
    b.node("READ_VARIABLE", [handle(b, "v")], [y])


@pytest.mark.parametrize(
    ("make_fault", "code"),
    [
        (flex, "no-kernel"),
        (ill_formed, "reshape-target"),
        (inner_tensor, "bad-signature"),
        (missing_subgraph, "bad-signature"),
        (faulty_initialiser, "no-kernel"),
    ],
)
def test_the_other_signature_runs(make_fault, code):
    model = beside(make_fault)
    assert code in [finding.code for finding in litelower.inspect(model).diagnostics]
    run = litelower.load(model)
    with pytest.raises(litelower.ModelError, match=code):
        run.signature("bad")
    np.testing.assert_array_equal([run(X), run.signature("good")(x=X)], [[-X]] * 2)
    interpreter = litelower.Interpreter(model_content=model)
    interpreter.allocate_tensors()
    bad, good = map(interpreter.get_signature_runner, ("bad", "good"))
    with pytest.raises(RuntimeError, match=code):
        bad(x=X)
    np.testing.assert_array_equal(good(x=X)["y"], -X)


def test_a_faulty_main_graph_fails_when_it_is_called():
    model = two_signatures(faulty="first")
    run, interpreter = litelower.load(model), litelower.Interpreter(model_content=model)
    for ask in (lambda: run(X), lambda: run.signature("first"), interpreter.allocate_tensors):
        with pytest.raises(litelower.ModelError, match="output-shape"):
            ask()
    np.testing.assert_array_equal(run.signature("second")(X), [-X])
    np.testing.assert_array_equal(interpreter.get_signature_runner("second")(x=X)["y"], -X)


def test_a_bad_signature_leaves_its_own_subgraph_usable():
    b = litelower.Builder()
    x, y = b.input([6], name="x"), b.output([6], name="y")
    b.signature("bad")
    inner_tensor(b, x, y)
    np.testing.assert_array_equal(litelower.load(b.build())(x=X), [np.maximum(-X, 0)])


def test_a_subgraph_that_nothing_calls_blocks_nothing():
    def unreachable(b, x, y):
        ill_formed(b, x, y)
        b.model.signatures.pop()

    assert not litelower.inspect(beside(unreachable)).ok
    np.testing.assert_array_equal(litelower.load(beside(unreachable))(X), [-X])


def test_fallback_is_demanded_only_of_the_signature_that_needs_it():
    def cumsum(b, x, y):
        b.node("CUMSUM", [x, b.constant(0)], [y], "CumsumOptions")

    run = litelower.load(beside(cumsum), ["xnnpack"], fallback=False)
    np.testing.assert_array_equal(run(X), [-X])
    with pytest.raises(litelower.ModelError, match="not-delegated"):
        run.signature("bad")

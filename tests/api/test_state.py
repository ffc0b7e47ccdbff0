"""Loops, branches and state: how they are planned, and what LiteRT's generated cases leave out."""

import signal
import threading

import numpy as np
import pytest

import litelower
from litelower_lowering.analysis.entries import analyse
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from support import oracle
from support.generators import cases
from support.generators.control_flow import apply, branch, counted_loop, handle, initialise

each_order = pytest.mark.parametrize("backends", [None, ["numpy"], ["xnnpack", "numpy"]])


def floats(*values):
    return np.array(values, np.float32)


def step_of(b, op):
    graph = analyse(read_model(b.build()), [0]).entries[0]
    return next(step for step in graph.all_steps() if step.name == op)


def statuses(b):
    return {node.status for node in litelower.inspect(b.build()).nodes}


def doubling_loop(b, limit):
    def body(b, counter, value):
        return [apply(b, "CONCATENATION", [value, value], [-1], "float32", "ConcatenationOptions")]

    b.graph.outputs = tuple(counted_loop(b, limit, [(b.input([1]), [-1], "float32")], body))


def test_a_loop_with_stable_shapes_keeps_one_body_and_its_constants():
    b = litelower.Builder()
    carried = [(tensor, [2], "float32") for tensor in (b.input([2]), b.constant([1.0, 2.0]))]
    counted_loop(b, b.constant(9), carried, lambda b, i, x, w: [apply(b, "ADD", [x, w], [2]), w])
    op = step_of(b, "WHILE").op
    assert op.chain is None
    assert [value.is_constant for value in op.body.inputs] == [False, True, False, True]
    assert "dynamic" not in statuses(b)


@each_order
def test_a_growing_loop_with_a_constant_trip_count_is_unrolled(backends):
    b = litelower.Builder()
    doubling_loop(b, b.constant(3))
    assert [graph.outputs[2].shape for graph in step_of(b, "WHILE").op.chain] == [(2,), (4,), (8,)]
    run = litelower.load(b.build(), backends, fallback=False)
    assert run(floats(5))[0].tolist() == [5] * 8


@each_order
def test_a_growing_loop_with_a_run_time_trip_count_is_dynamic(backends):
    b = litelower.Builder()
    doubling_loop(b, b.input([], "int32"))
    assert step_of(b, "WHILE").verdict == "dynamic"
    run = litelower.load(b.build(), backends)
    assert [run(np.int32(count), floats(1))[0].size for count in (3, 0, 1)] == [8, 1, 2]


@each_order
def test_carried_values_that_trade_places_do_not_overwrite_each_other(backends):
    def fibonacci(b, counter, low, high):
        return high, apply(b, "ADD", [low, high], [1])

    b = litelower.Builder()
    carried = [(b.input([1]), [1], "float32") for _ in range(2)]
    b.graph.outputs = tuple(counted_loop(b, b.constant(10), carried, fibonacci))
    assert np.ravel(litelower.load(b.build(), backends)(floats(0), floats(1))).tolist() == [55, 89]


def endless_loop(make_body):
    b = litelower.Builder()
    b.graph.outputs = tuple(
        counted_loop(b, b.constant(1), [(b.input([1]), [-1], "float32")], make_body)
    )
    cond = b.model.subgraphs[1]
    cond.nodes[0].op, cond.nodes[0].inputs = "EQUAL", (cond.inputs[1],) * 2
    return b


def test_analysis_stops_unrolling_an_endless_loop(monkeypatch):
    def lengthen(b, counter, value):
        inputs = [value, b.constant([0.0])]
        return [apply(b, "CONCATENATION", inputs, [-1], "float32", "ConcatenationOptions")]

    monkeypatch.setattr("litelower_lowering.analysis.walk._MOST_UNROLLED_NODES", 500)
    assert step_of(endless_loop(lengthen), "WHILE").verdict == "dynamic"


@each_order
def test_ctrl_c_ends_an_endless_loop(backends):
    b = endless_loop(lambda b, counter, value: [apply(b, "NEG", [value], [1])])
    run = litelower.load(b.build(), backends)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        run(floats(1))


@each_order
def test_branches_of_different_shapes_are_dynamic(backends):
    b = litelower.Builder()
    longer = b.subgraph()
    longer.node("TILE", [longer.input([2]), longer.constant([2])], [longer.output([4])])
    indices = {
        "then_subgraph_index": longer.index,
        "else_subgraph_index": branch(b, "NEG", [2], [2]),
    }
    b.node("IF", [b.input([], "bool"), b.input([2])], [b.output([-1])], "IfOptions", **indices)
    run = litelower.load(b.build(), backends)
    assert run(np.True_, floats(1, 2))[0].tolist() == [1, 2, 1, 2]
    assert run(np.False_, floats(1, 2))[0].tolist() == [-1, -2]


def store_and_fetch(*, store_initialises):
    """Two signatures over one variable, which "fetch" initialises."""
    fetch = litelower.Builder()
    store, init = fetch.subgraph(), initialise(fetch, v=floats(1, 2))
    fetch.node("READ_VARIABLE", [handle(fetch, "v")], [fetch.output([2], name="y")])
    if store_initialises:
        store.node("CALL_ONCE", [], [], "CallOnceOptions", init_subgraph_index=init.index)
    value = store.input([2], name="x")
    store.node("ASSIGN_VARIABLE", [handle(store, "v"), value], [])
    store.node("NEG", [value], [store.output([2], name="y")])
    fetch.signature("fetch")
    store.signature("store")
    return fetch.build()


@each_order
@pytest.mark.parametrize("store_initialises", [False, True])
def test_signatures_share_variables(backends, store_initialises):
    def history(interpreter):
        fetch, store = map(interpreter.get_signature_runner, ("fetch", "store"))
        return [(store(x=floats(turn, 7)), fetch()["y"].tolist())[1] for turn in (3, 4)]

    model = store_and_fetch(store_initialises=store_initialises)
    ours = litelower.Interpreter(model_content=model, backends=backends)
    assert history(ours) == history(oracle.interpreter(model))
    # It may run at load only if no signature can tell.
    assert bool(analyse(read_model(model), [0, 1]).initialisers) == store_initialises


@each_order
def test_a_variable_may_change_its_shape(backends):
    b = litelower.Builder()
    initialise(b, log=floats(0))
    log = handle(b, "log")
    inputs = [apply(b, "READ_VARIABLE", [log], [-1]), b.input([1])]
    b.node("CONCATENATION", inputs, [longer := b.output([-1])], "ConcatenationOptions")
    b.node("ASSIGN_VARIABLE", [log, longer], [])
    run = litelower.load(b.build(), backends)
    assert [run(floats(x))[0].tolist() for x in (1, 2)] == [[0, 1], [0, 1, 2]]
    run.reset()
    assert run(floats(3))[0].tolist() == [0, 3]


@each_order
def test_a_handle_may_be_chosen_at_run_time(backends):
    b = litelower.Builder()
    initialise(b, first=floats(1), second=floats(2))
    indices = {}
    for field, name in (("then_subgraph_index", "first"), ("else_subgraph_index", "second")):
        graph = b.subgraph()
        graph.graph.outputs, indices[field] = (handle(graph, name),), graph.index
    chosen = apply(b, "IF", [b.input([], "bool")], [], "resource", "IfOptions", **indices)
    b.node("READ_VARIABLE", [chosen], [b.output([1])])
    b.node("ASSIGN_VARIABLE", [chosen, b.input([1])], [])
    run = litelower.load(b.build(), backends)
    calls = [(np.True_, floats(5)), (np.False_, floats(6)), (np.True_, floats(7))]
    assert [run(*inputs)[0].item() for inputs in calls] == [1, 2, 5]


@each_order
def test_an_ordinary_node_may_write_a_variable_tensor(backends):
    b = litelower.Builder()
    total = b.tensor([2], variable=True)
    b.node("RESHAPE", [total, b.constant([1, 2])], [b.output([1, 2])])
    b.node("ADD", [total, b.input([2])], [total])
    run = litelower.load(b.build(), backends)
    assert [run(floats(1, 2))[0].tolist() for _ in range(3)] == [[[0, 0]], [[1, 2]], [[2, 4]]]


@each_order
@pytest.mark.parametrize("op", ["UNIDIRECTIONAL_SEQUENCE_LSTM", "RNN", "SVDF", "READ_VARIABLE"])
def test_a_reset_restores_the_first_results(op, backends):
    for case in cases(op, 1):
        run = litelower.load(case.model, backends)
        first = [list(run(*inputs)) for inputs in case.calls]
        run.reset()
        np.testing.assert_equal([list(run(*inputs)) for inputs in case.calls], first)


@pytest.mark.parametrize("op", ["LSTM", "SVDF", "READ_VARIABLE"])
def test_reset_all_variables_resets_what_litert_resets(op):
    def history(interpreter, case):
        interpreter.allocate_tensors()
        for turn, inputs in enumerate(case.calls):
            if turn == 2:
                interpreter.reset_all_variables()
            for detail, array in zip(interpreter.get_input_details(), inputs, strict=True):
                interpreter.set_tensor(detail["index"], array)
            interpreter.invoke()
            yield interpreter.get_tensor(interpreter.get_output_details()[0]["index"])

    for case in (case for case in cases(op, 2) if not case.float_model):
        ours = litelower.Interpreter(model_content=case.model, backends=["numpy"])
        stock = oracle.interpreter(case.model)
        for actual, expected in zip(history(ours, case), history(stock, case), strict=True):
            oracle.assert_matches(actual, expected)


@each_order
@pytest.mark.parametrize("seed", range(3))
def test_state_that_is_an_input_carries_on_until_it_is_set(backends, seed):
    def history(interpreter):
        interpreter.allocate_tensors()
        for count in (3, 1, 1, 3):
            for detail, array in zip(
                interpreter.get_input_details()[:count], case.inputs, strict=False
            ):
                interpreter.set_tensor(detail["index"], array)
            interpreter.invoke()
            yield interpreter.get_tensor(interpreter.get_output_details()[1]["index"])

    *_, case = cases("LSTM", seed)  # the basic kernel
    ours = litelower.Interpreter(model_content=case.model, backends=backends)
    for pair in zip(history(ours), history(oracle.interpreter(case.model)), strict=True):
        oracle.assert_matches(*pair)


@pytest.mark.parametrize("op", ["BIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_RNN"])
def test_batch_major_equals_litert_time_major(op):
    """LiteRT gets some batch-major forms wrong, so its time-major result is the oracle."""
    floats_only = (next(cases(op, seed)) for seed in range(24))
    for case in floats_only:
        model = read_model(case.model)
        graph = model.subgraphs[0]
        if not graph.nodes[0].options.fields["time_major"]:
            continue
        graph.nodes[0].options.fields["time_major"] = False
        for tensor in (tensor for tensor in graph.tensors if len(tensor.shape) == 3):
            tensor.shape = (tensor.shape[1], tensor.shape[0], tensor.shape[2])
        inputs = [a.swapaxes(0, 1) if a.ndim == 3 else a for a in case.inputs]
        results = litelower.load(write_model(model), ["numpy"])(*inputs)
        for actual, expected in zip(results, case.results()[0], strict=True):
            oracle.assert_matches(actual.swapaxes(0, 1), expected)

"""Large inputs are read where they lie, and large outputs are written into recycled memory."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import litelower
from litelower.compiled_model import TensorBuffer
from litelower.runtime import sizes
from litelower.runtime.executor import Executor
from support.transformers import Decoder

SHAPE = (256, 1024)


def counter(shape=SHAPE):
    b = litelower.Builder()
    state, step = b.input(shape, name="state"), b.input([], name="step")
    b.node("ADD", [state, step], [b.output(shape, name="total")], "AddOptions")
    b.node("NEG", [step], [b.output([], name="back")])
    b.signature("count")
    return b.build()


@pytest.fixture(params=["load", "runner"])
def add(request):
    if request.param == "load":
        model = litelower.load(counter())
        return lambda state, step=1.0: model(state, np.float32(step))[0]
    runner = litelower.Interpreter(model_content=counter()).get_signature_runner()
    return lambda state, step=1.0: runner(state=state, step=np.float32(step))["total"]


@pytest.fixture
def compiled(monkeypatch):
    """The subgraph of each stage that has been compiled."""
    found, original = [], Executor._compile

    def compile(self, stage):
        found.append(stage.partition.steps[0].subgraph)
        return original(self, stage)

    monkeypatch.setattr(Executor, "_compile", compile)
    return found


def test_results_that_are_held_never_change(add):
    holders = [lambda x: x, lambda x: x[3:, ::2].T, memoryview, lambda x: np.frombuffer(x, "f")]
    state, held = np.zeros(SHAPE, np.float32), []
    for turn in range(16):
        held.append(holders[turn % 4](state))
        state = add(add(state), 0.0)
    assert [np.unique(np.asarray(each)).tolist() for each in held] == [[i] for i in range(16)]


def test_results_that_are_dropped_are_recycled(add):
    state, blocks = np.zeros(SHAPE, np.float32), set()
    spoilers = []  # so that the allocator cannot be what gives the same memory again
    for _ in range(12):
        state = add(state)
        blocks.add(state.ctypes.data)
        spoilers.append(np.empty(state.nbytes + 64, np.uint8))
    assert len(blocks) <= 3
    assert (state == 12).all() and state.flags.writeable and state.flags.c_contiguous


def test_the_pool_is_bounded():
    model, zeros = litelower.load(counter()), np.zeros(SHAPE, np.float32)
    results = [model(zeros, 1.0) for _ in range(10)]
    assert model.executor.pool.nbytes == 3 * results[0][0].nbytes


def test_any_array_of_the_right_type_is_taken(add):
    values = np.arange(np.prod(SHAPE), dtype=np.float32).reshape(SHAPE)
    askew = np.ndarray(SHAPE, np.float32, np.zeros(values.nbytes + 1, np.uint8), 1)
    askew[...] = values
    fixed = np.frombuffer(values.tobytes(), np.float32).reshape(SHAPE)
    pickled = pickle.loads(pickle.dumps(values))
    for given in (np.asfortranarray(values), askew, fixed, pickled, values.astype(">f4")):
        assert np.array_equal(add(given), values + 1)
        assert np.array_equal(given, values)
    with pytest.raises(ValueError, match="float64"):
        add(values.astype(float))


def test_threads_never_share_a_result():
    model = litelower.load(counter())

    def count(step):
        state = np.zeros(SHAPE, np.float32)
        for _ in range(30):
            state = model(state, float(step))[0]
        return np.unique(state).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(4))) == [[30 * step] for step in range(4)]


def test_tensors_show_a_signature_s_last_call():
    interpreter = litelower.Interpreter(model_content=counter())
    interpreter.allocate_tensors()
    runner, state = interpreter.get_signature_runner(), np.ones(SHAPE, np.float32)
    result = runner(state=state, step=np.float32(2))
    assert isinstance(result["back"], np.float32)
    assert (interpreter.get_tensor(2) == 3).all()
    interpreter.set_tensor(1, np.float32(5))
    interpreter.invoke()
    assert (interpreter.get_tensor(2) == 6).all() and (result["total"] == 3).all()
    runner(state=state, step=np.float32(7))["total"][...] = 0
    assert (interpreter.get_tensor(2) == 8).all()


def test_a_type_from_a_pickle_takes_the_quick_path(monkeypatch):
    content, state = counter((2,)), pickle.loads(pickle.dumps(np.ones(2, np.float32)))
    for module in ("loading", "runtime.tensor_table"):
        monkeypatch.setattr(f"litelower.{module}.conform", lambda *_, **__: pytest.fail("slow"))
    assert state.dtype is not np.dtype(np.float32)
    assert litelower.load(content)(state, np.float32(1))[0].tolist() == [2, 2]
    interpreter = litelower.Interpreter(model_content=content)
    interpreter.get_signature_runner()(state=state, step=np.float32(1))
    interpreter.set_tensor(0, state)


@pytest.mark.parametrize(("budget", "again"), [(2**28, 0), (2**22, 8)])
def test_earlier_sizes_stay_ready_up_to_a_budget(budget, again, compiled, monkeypatch):
    monkeypatch.setattr(sizes, "BUDGET_BYTES", budget)
    interpreter = litelower.Interpreter(model_content=counter((-1,)), backends=["numpy"])
    for size in [*range(2, 10)] * 2:
        state = np.ones(size, np.float32)
        assert interpreter.get_signature_runner()(state=state, step=np.float32(1))["total"].sum()
    assert len(compiled) == 8 + again


def test_only_the_signatures_in_use_are_compiled(compiled):
    decoder = Decoder(form="plain", layers=1)
    model = litelower.load(decoder.build(), ["numpy"])
    assert not compiled
    model.signature("decode")
    assert set(compiled) == {1}
    model(**decoder.inputs("prefill_8", [1]), **decoder.empty_cache())
    assert set(compiled) == {0, 1}


@pytest.mark.parametrize("through_buffers", [False, True])
def test_resizing_one_signature_compiles_no_other(through_buffers, compiled, monkeypatch):
    monkeypatch.setattr(sizes, "BUDGET_BYTES", 0)  # so that early sizes are freed
    b = litelower.Builder()
    for graph, key in ((b, "fixed"), (b.subgraph(), "open")):
        graph.node("NEG", [graph.input([-1], name="x")], [graph.output([-1], name="y")])
        graph.signature(key)
    interpreter = litelower.Interpreter(model_content=b.build(), num_threads=2)
    model, host = litelower.CompiledModel(b.build()), TensorBuffer.create_from_host_memory
    for length in range(2, 7):
        for key, size in (("fixed", 2**19), ("open", length)):
            x, y = np.full(size, length, np.float32), np.empty(size, np.float32)
            if through_buffers:
                model.run_by_name(key, {"x": host(x)}, {"y": host(y)})
            else:
                y = interpreter.get_signature_runner(key)(x=x)["y"]
            assert (y == -length).all()
    assert (compiled.count(0), compiled.count(1)) == (1, 5)

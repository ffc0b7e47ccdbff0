"""What programs that were written for LiteRT rely on: its words, its views and its native code."""

import platform
import shutil

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert

import litelower
from litelower import interpreter as ours
from litelower_models.graph import SparseDimension, Sparsity
from support import external_delegate, oracle, small_models
from support.delegate_checks import call
from support.small_models import noise

each_module = pytest.mark.parametrize("module", [litert, ours], ids=["litert", "litelower"])
VIEW_HELD = "There is at least 1 reference to internal data"


def allocated(module, model, **settings):
    interpreter = module.Interpreter(model_content=model, **settings)
    interpreter.allocate_tensors()
    return interpreter


def fresh(m):
    return m.Interpreter(model_content=small_models.dense())


@each_module
@pytest.mark.parametrize(
    ("words", "misuse"),
    [
        ("num_threads should >= 1", lambda m, i: m.Interpreter(model_path="a", num_threads=-1)),
        ("type of num_threads should be int", lambda m, i: m.Interpreter("a", num_threads=1.5)),
        ("not a valid Flatbuffer buffer", lambda m, i: m.Interpreter(model_content=b"short")),
        ("Invoke called on model that is not ready", lambda m, i: fresh(m).invoke()),
        ("Tensor is unallocated", lambda m, i: fresh(m).set_tensor(0, noise(2, 4))),
        ("Tensor data is null. Run allocate_tensors", lambda m, i: fresh(m).get_tensor(4)),
        ("Invalid tensor index 99 exceeds max tensor index", lambda m, i: i.get_tensor(99)),
        ("Invalid subgraph index 3 exceeds max subgraph index 1", lambda m, i: i.get_tensor(0, 3)),
        ("subgraph_index is out of range", lambda m, i: i.get_tensor_details(-1)),
        ("Invalid node index", lambda m, i: i._get_op_details(9)),
        (
            "Got value of type FLOAT64 but expected type FLOAT32 for input 0, name: x",
            lambda m, i: i.set_tensor(0, np.zeros((2, 4))),
        ),
        ("Got 1 but expected 2 for input 0.", lambda m, i: i.set_tensor(0, noise(8))),
        (
            "Cannot set tensor: Dimension mismatch. Got 5 but expected 4 for dimension 1 of input",
            lambda m, i: i.set_tensor(0, noise(2, 5)),
        ),
        ("only allows mutating unknown", lambda m, i: i.resize_tensor_input(0, [3, 4], True)),
        ("resize a fixed-size tensor", lambda m, i: i.resize_tensor_input(3, [9])),
        ('Invalid signature_key provided: "a"', lambda m, i: i.get_signature_runner("a")),
        ("None interpreter provided", lambda m, i: m.SignatureRunner(signature_key="a")),
        ("None signature_key provided", lambda m, i: m.SignatureRunner(i)),
        ("expected 1 vs provided 0", lambda m, i: i.get_signature_runner()()),
        (r"Invalid Input name \(z\)", lambda m, i: i.get_signature_runner()(z=noise(2, 4))),
        (
            "Looking up symbol 'Absent' failed",
            lambda m, i: m.InterpreterWithCustomOps(["Absent"], model_content=small_models.dense()),
        ),
    ],
)
def test_errors_have_the_words_of_litert(module, words, misuse):
    with pytest.raises((RuntimeError, ValueError), match=words):
        misuse(module, allocated(module, small_models.dense()))


@each_module
def test_a_signature_runner_can_be_made_by_its_key(module):
    model = small_models.dense()
    interpreter = module.InterpreterWithCustomOps(model_content=model)
    runner = module.SignatureRunner(interpreter=interpreter, signature_key="serving_default")
    oracle.assert_matches(runner(x=noise(2, 4))["y"], call(allocated(litert, model), noise(2, 4)))


@each_module
def test_a_scalar_string_is_an_array_and_keeps_its_zeros(module):
    b = litelower.Builder()
    b.graph.outputs = (b.input([], "string"),)
    result = call(allocated(module, b.build()), np.array(b"ab\0\0"))
    assert (result.shape, result.item()) == ((), b"ab\0\0")


@each_module
def test_a_sparse_constant_reads_as_it_is_stored(module):
    b = litelower.Builder()
    tensor = b.graph.tensors[stored := b.constant([5.0, 7.0])]
    columns = SparseDimension(0, np.array([0, 1, 2], np.int32), np.array([1, 0], np.int32))
    tensor.shape, tensor.sparsity = (2, 2), Sparsity((0, 1), (), (SparseDimension(2), columns))
    b.node("DENSIFY", [stored], [b.output([2, 2])])
    assert allocated(module, b.build()).get_tensor(stored).tolist() == [5, 7]


@each_module
def test_an_output_may_be_resized_with_its_input(module):
    interpreter = allocated(module, small_models.split_by_cumsum())
    output = interpreter.get_output_details()[0]["index"]
    for rows, guess in ((3, 3), (4, 9)):
        interpreter.resize_tensor_input(0, [rows, 5])
        interpreter.resize_tensor_input(output, [guess, 5])
        assert interpreter.get_output_details()[0]["shape"].tolist() == [guess, 5]
        interpreter.allocate_tensors()
        oracle.assert_matches(call(interpreter, noise(rows, 5)), np.abs(noise(rows, 5).cumsum(1)))


@pytest.mark.parametrize("through_delegate", [False, True])
def test_state_may_be_resized_with_the_batch(through_delegate):
    def history(interpreter):
        interpreter.resize_tensor_input(0, [2, 4])
        interpreter.resize_tensor_input(4, [2, 3])
        interpreter.allocate_tensors()
        return np.array([call(interpreter, noise(2, 4)) for _ in range(2)])

    model = small_models.recurrent()
    module, delegates = (litert, [litelower.Delegate(model)]) if through_delegate else (ours, [])
    actual = history(allocated(module, model, experimental_delegates=delegates))
    oracle.assert_matches(actual, history(allocated(litert, model)))


@pytest.mark.parametrize("backends", [None, ["xnnpack", "numpy"], ["numpy"]], ids=str)
def test_a_held_view_stays_current(backends):
    interpreter = allocated(ours, small_models.split_by_cumsum(), backends=backends)
    source, result = (interpreter.tensor(index)()[0] for index in (0, 4))
    for seed in range(3):
        source[:] = noise(5, seed=seed)
        interpreter.invoke()
        oracle.assert_matches(result, np.abs(noise(5, seed=seed).cumsum()))


@each_module
def test_a_held_view_stops_whatever_would_outdate_it(module):
    interpreter = allocated(module, small_models.dense())
    row = interpreter.tensor(0)()[1]
    resize = lambda: interpreter.resize_tensor_input(0, [1, 4])  # noqa: E731
    for action in (resize, interpreter.allocate_tensors, interpreter.invoke):
        with pytest.raises(RuntimeError, match=VIEW_HELD):
            action()
    del row
    interpreter.invoke()


def test_a_view_that_cannot_stay_current_stops_invoke():
    dynamic = allocated(ours, small_models.runtime_reshape())
    call(dynamic, noise(6), np.array([2, 3], np.int32))
    resized = allocated(ours, small_models.dense(open_batch=True))
    views = [dynamic.tensor(3)(), resized.tensor(4)()]
    resized.get_signature_runner()(x=noise(5, 4))
    for interpreter in (dynamic, resized):
        with pytest.raises(RuntimeError, match=VIEW_HELD):
            interpreter.invoke()
    views.clear()
    assert call(dynamic, noise(6), np.array([6, 1], np.int32)).shape == (6, 1)
    assert call(resized, noise(5, 4)).shape == (5, 3)


def test_a_registerer_is_given_the_stock_resolver():
    resolvers, model = [], small_models.dense()
    interpreter = ours.InterpreterWithCustomOps([resolvers.append], model_content=model)
    interpreter.allocate_tensors()
    assert len(resolvers) == 1
    oracle.assert_matches(*(call(i, noise(2, 4)) for i in (interpreter, allocated(litert, model))))


class Counting(ours.Interpreter):
    calls = 0

    def invoke(self):
        self.calls += 1
        super().invoke()


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("ld.lld"), reason="needs x86-64 and ld.lld"
)
@pytest.mark.parametrize("kind", [ours.Interpreter, Counting])
@pytest.mark.parametrize("first", ["ABS", "accelerated", "BROADCAST_TO"])
def test_a_loaded_delegate_takes_its_nodes_and_we_take_the_rest(first, kind, tmp_path):
    b = litelower.Builder()
    x, middle = b.input([4], name="x"), b.tensor([4])
    # The BROADCAST_TO lacks its shape, which is for the delegate that takes it to judge.
    (b.node if first.isupper() else b.custom)(first, [x], [middle])
    b.node("SUB", [middle, x], [b.output([4], name="y")])
    b.signature("main")
    # One that takes a custom operator must allow dynamic tensors, as the Edge TPU's does.
    delegate = ours.load_delegate(external_delegate.build(tmp_path, flags=int(first != "ABS")))
    interpreter = kind(model_content=b.build(), experimental_delegates=[delegate])
    interpreter.allocate_tensors()
    expected = external_delegate.ANSWER - noise(4)
    oracle.assert_matches(call(interpreter, noise(4)), expected)
    oracle.assert_matches(ours.SignatureRunner(interpreter, "main")(x=noise(4))["y"], expected)
    assert isinstance(interpreter, kind)
    assert getattr(interpreter, "calls", 1) == 1
    if first != "BROADCAST_TO":
        assert [node.status for node in interpreter.report.nodes] == ["unsupported", "delegated"]

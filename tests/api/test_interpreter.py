"""`litelower.Interpreter` beside LiteRT's, asked the same things."""

import gc
import inspect
import warnings

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert

import litelower
from litelower import interpreter as ours
from support import corpus, oracle, small_models
from support.processes import TESTS, run_python
from support.small_models import noise

PLAIN = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
each_way = pytest.mark.parametrize("backends", [None, ["xnnpack"], ["numpy"]], ids=str)


def both(model, backends=None, *, allocate=True, **settings):
    with warnings.catch_warnings(action="ignore"):
        stock = litert.Interpreter(
            model_content=model, experimental_op_resolver_type=PLAIN, **settings
        )
    pair = ours.Interpreter(model_content=model, backends=backends, **settings), stock
    for interpreter in pair if allocate else ():
        interpreter.allocate_tensors()
    return pair


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        oracle.assert_matches(np.asarray(actual), np.asarray(expected))
    else:
        assert actual == expected


def step(interpreter, x):
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


@pytest.mark.parametrize("name", ["Interpreter", "SignatureRunner"])
def test_every_public_method_takes_the_same_arguments(name):
    stock, mine = getattr(litert, name), getattr(ours, name)
    public = [member for member in vars(stock) if not member.startswith("_")]
    for member in [*public, *["__init__"] * (name == "Interpreter")]:
        assert hasattr(mine, member)
        if inspect.isfunction(getattr(stock, member)):
            given, wanted = (
                [
                    (p.name, p.default)
                    for p in inspect.signature(getattr(c, member)).parameters.values()
                ]
                for c in (mine, stock)
            )
            assert given[: len(wanted)] == wanted


def assert_same_details(mine, stock):
    for method in (
        "get_input_details",
        "get_output_details",
        "get_signature_list",
        "num_subgraphs",
    ):
        assert_same(getattr(mine, method)(), getattr(stock, method)())
    assert_same(mine._get_ops_details(), stock._get_ops_details())
    for subgraph in range(stock.num_subgraphs()):
        details = mine.get_tensor_details(subgraph)  # LiteRT's list goes on with kernels' scratch
        assert_same(details, stock.get_tensor_details(subgraph)[: len(details)])


@pytest.mark.parametrize(
    "make", [small_models.dense, small_models.accumulator, small_models.vocabulary]
)
def test_details(make):
    assert_same_details(*both(make(), allocate=False))


@corpus.each_model(
    [
        "litert_multi_signatures",
        "litert_qwen_fc_blockwise_int4",
        "mediapipe_hand_landmark_sparse_f32",
        "microwakeword_vad_streaming_int8",
        "support_mobilenet_v1_025_224_f32",
        "support_ssd_mobilenet_v1_uint8_postprocess",
    ]
)
def test_details_of_real_models(name):
    assert_same_details(*both(corpus.path(name).read_bytes(), ["numpy"], allocate=False))


@pytest.mark.parametrize(
    ("allocate", "misuse"),
    [
        (False, lambda i: i.invoke()),
        (False, lambda i: i.set_tensor(0, noise(2, 4))),
        (False, lambda i: i.get_tensor(4)),
        (True, lambda i: i.set_tensor(0, np.zeros((2, 4)))),
        (True, lambda i: i.set_tensor(0, noise(1, 4))),
        (True, lambda i: i.set_tensor(99, noise(2, 4))),
        (True, lambda i: i.set_tensor("x", noise(2, 4))),
        (True, lambda i: i.get_tensor(-1)),
        (True, lambda i: i.get_tensor(0, 3)),
        (True, lambda i: i.tensor(99)()),
        (True, lambda i: i.get_tensor_details(1)),
        (True, lambda i: i.resize_tensor_input(99, [1, 4])),
        (True, lambda i: i.resize_tensor_input(0, [3, 4], strict=True)),
        (True, lambda i: (i.resize_tensor_input(0, [3, 4]), i.invoke())),
        (True, lambda i: i.resize_tensor_input(0, [[1, 4]])),
        (True, lambda i: i.get_signature_runner("other")),
        (True, lambda i: i.get_signature_runner()(other=noise(2, 4))),
        (True, lambda i: i.get_signature_runner()()),
        (True, lambda i: type(i)()),
        (True, lambda i: type(i)(model_path="a", model_content=b"b")),
        (True, lambda i: type(i)(model_path="no such file.tflite")),
        (True, lambda i: type(i)(model_content=b"no model at all")),
        (True, lambda i: type(i)(model_content=small_models.dense(), num_threads=0)),
        (
            True,
            lambda i: type(i)(model_content=small_models.dense(), experimental_op_resolver_type=9),
        ),
    ],
)
def test_misuse_raises_what_litert_raises(allocate, misuse):
    mine, stock = both(small_models.dense(), allocate=allocate)
    with pytest.raises((RuntimeError, TypeError, ValueError)) as expected:
        misuse(stock)
    with pytest.raises(expected.type):
        misuse(mine)


@each_way
def test_resizing(backends):
    pair = both(small_models.split_by_cumsum(), backends)
    for rows in (3, 3, 1, 7):
        for interpreter in pair:
            interpreter.resize_tensor_input(0, [rows, 5], strict=True)
            assert interpreter.get_input_details()[0]["shape"].tolist() == [rows, 5]
            interpreter.allocate_tensors()
        assert_same(*(interpreter.get_output_details() for interpreter in pair))
        assert_same(*(step(interpreter, noise(rows, 5)) for interpreter in pair))


def test_outputs_keep_their_sizes_from_a_resize_until_the_allocation():
    ours_and_stock = both(small_models.dense(open_batch=True))
    for rows in (5, 2):
        for interpreter in ours_and_stock:
            interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], [rows, 4])
        assert_same(*(interpreter.get_output_details() for interpreter in ours_and_stock))
        for interpreter in ours_and_stock:
            interpreter.allocate_tensors()


def two_open_signatures(is_stateful, is_dynamic=False):
    b = litelower.Builder()
    x, y = b.input([-1, 3], name="x"), b.output([-1, 3], name="y")
    if is_stateful:
        b.node("ADD", [x, b.tensor([3], variable=True)], [y], "AddOptions")
    else:
        b.node("ABS", [x], [y])
    if is_dynamic:
        b.node("WHERE", [x], [b.output([-1, 2], "int64", name="places")])
    b.signature("first")
    other = b.subgraph()
    other.node("NEG", [other.input([-1, -1], name="x")], [other.output([-1, -1], name="y")])
    other.signature("second")
    return b.build()


@pytest.mark.parametrize("is_stateful", [False, True])
@pytest.mark.parametrize("rows", [4, 2**16])
def test_resizing_one_signature_leaves_the_tensors_of_another(is_stateful, rows):
    def observed(interpreter):
        x = np.arange(rows * 3, dtype=np.float32).reshape(-1, 3)
        runner = interpreter.get_signature_runner
        seen = [step(interpreter, x[1:2]), runner("second")(x=x), interpreter.get_tensor(1)]
        seen += [runner("first")(x=x), runner("second").get_output_details()["y"]["shape"]]
        seen += [interpreter.get_tensor(1, 1), runner("second")(x=x[1:]), interpreter.get_tensor(1)]
        return [*seen, step(interpreter, x + 1)]

    assert_same(*map(observed, both(two_open_signatures(is_stateful))))


def test_going_back_to_a_recent_size_compiles_nothing(caplog):
    runner = ours.Interpreter(
        model_content=small_models.dense(open_batch=True)
    ).get_signature_runner()
    first = [runner(x=noise(rows, 4)) for rows in (2, 3)]
    with caplog.at_level("INFO", "litelower"):
        assert_same([runner(x=noise(rows, 4)) for rows in (2, 3)], first)
    assert not caplog.records


def test_a_broken_resize_names_the_constant_and_can_be_undone():
    interpreter = ours.Interpreter(model_content=small_models.pinned_reshape())
    interpreter.resize_tensor_input(0, [2, 6])
    with pytest.raises(litelower.ModelError, match=r'(?s)node 0 RESHAPE.*"target" holds \[2,3\]'):
        interpreter.allocate_tensors()
    interpreter.resize_tensor_input(0, [1, 6])
    interpreter.allocate_tensors()
    assert step(interpreter, noise(1, 6)).shape == (2, 3)


def test_a_model_that_is_right_only_at_other_sizes_can_be_resized():
    b = litelower.Builder()
    b.node("RESHAPE", [b.input([-1]), b.constant([2, 3])], [b.output([2, 3])])
    interpreter = ours.Interpreter(model_content=b.build())
    with pytest.raises(litelower.ModelError):
        interpreter.allocate_tensors()
    interpreter.resize_tensor_input(0, [6])
    interpreter.allocate_tensors()
    assert_same(step(interpreter, noise(6)), noise(2, 3))


@each_way
def test_tensor_views_are_live_and_outlive_the_interpreter(backends):
    mine, stock = both(small_models.dense(), backends)
    write, read = mine.tensor(0), mine.tensor(4)
    for seed in range(2):
        write()[...] = noise(2, 4, seed=seed)
        mine.invoke()
        assert_same(read(), expected := step(stock, noise(2, 4, seed=seed)))
    held = read()
    del mine, write, read
    gc.collect()
    assert_same(held, expected)


@each_way
def test_variable_tensors(backends):
    pair = both(small_models.recurrent(), backends)
    for turn in range(5):
        for interpreter in pair:
            if turn == 2:
                interpreter.reset_all_variables()
            if turn == 4:
                interpreter.set_tensor(4, noise(1, 3))
        assert_same(*(step(interpreter, noise(1, 4, seed=turn)) for interpreter in pair))
        assert_same(*(interpreter.get_tensor(4) for interpreter in pair))


@each_way
def test_signature_runners_resize_and_share_state(backends):
    pair = both(small_models.dense(open_batch=True), backends, allocate=False)
    runners = [interpreter.get_signature_runner() for interpreter in pair]
    for rows in (1, 4, 4, 2):
        assert_same(*(runner(x=noise(rows, 4)) for runner in runners))
        assert_same(*(runner.get_output_details() for runner in runners))
    pair = both(small_models.accumulator(), backends, allocate=False)
    for key, arrays in [("add", {"x": noise(1)}), ("add", {"x": noise(1)}), ("read", {})]:
        assert_same(*(interpreter.get_signature_runner(key)(**arrays) for interpreter in pair))


@each_way
def test_intermediates_and_constants(backends):
    pair = both(
        small_models.dense(activation="NONE"), backends, experimental_preserve_all_tensors=True
    )
    for interpreter in pair:
        step(interpreter, noise(2, 4))
    for index in range(5):
        assert_same(*(interpreter.get_tensor(index) for interpreter in pair))
    forgetful, _ = both(small_models.dense(), backends)
    with pytest.raises(ValueError, match="experimental_preserve_all_tensors"):
        forgetful.get_tensor(1)
    with pytest.raises(ValueError, match="constant"):
        forgetful.set_tensor(3, noise(3))


@each_way
def test_scalars_and_outputs_that_are_views_of_inputs(backends):
    b = litelower.Builder()
    b.node("RESHAPE", [b.input([1]), b.constant([], "int32")], [b.output([])])
    pair = both(b.build(), backends)
    assert_same(*(step(interpreter, noise(1)) for interpreter in pair))
    pair[0].set_tensor(0, noise(1, seed=1))
    assert pair[0].get_tensor(2) == noise(1)[0]


def test_dynamic_outputs_and_strings():
    pair = both(small_models.runtime_reshape())
    for target in ([2, 3], [6, 1]):
        for interpreter in pair:
            interpreter.set_tensor(1, np.array(target, np.int32))
        assert_same(*(step(interpreter, noise(6)) for interpreter in pair))
        assert_same(*(interpreter.get_output_details() for interpreter in pair))
    pair = both(small_models.vocabulary())
    for words in (["dog"], ["emu", "yak", "cat"]):
        for interpreter in pair:
            interpreter.resize_tensor_input(
                interpreter.get_input_details()[0]["index"], [len(words)]
            )
            interpreter.allocate_tensors()
        assert_same(*(step(interpreter, np.array(words)) for interpreter in pair))


def test_the_reference_resolver_selects_numpy():
    resolver = litelower.OpResolverType.BUILTIN_REF
    model = small_models.dense()
    interpreter = ours.Interpreter(model_content=model, experimental_op_resolver_type=resolver)
    assert {node.backend for node in interpreter.report.nodes} == {"numpy"}


@corpus.needs_corpus
@pytest.mark.parametrize(
    ("program", "model", "sample"),
    [
        ("classify", "support_mobilenet_v1_025_224_f32", "*.jpg"),
        ("detect", "support_ssd_mobilenet_v1_uint8_postprocess", "*.jpg"),
        ("listen", "dtln_stage1_f32", "*.wav"),
    ],
)
def test_programs_need_only_another_import(program, model, sample, tmp_path):
    source, printed = (TESTS / "programs" / f"{program}.py").read_text(), []
    assert source.count("tflite_runtime") == 1
    for package in ("ai_edge_litert", "litelower"):
        (script := tmp_path / f"{program}.py").write_text(source.replace("tflite_runtime", package))
        done = run_python(script, corpus.path(model), min((corpus.FOLDER / "inputs").glob(sample)))
        printed.append(np.loadtxt(done.stdout.splitlines()))
    assert printed[0].any()
    # The detector is quantized, so its scores and boxes may move by a few steps.
    np.testing.assert_allclose(*printed, rtol=1e-3, atol=0.05 if program == "detect" else 1e-4)


def test_resizing_one_signature_leaves_a_dynamic_output_of_another():
    def observed(interpreter):
        x = np.float32([[1, 0, 2]])
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, x)
        interpreter.invoke()
        interpreter.get_signature_runner("second")(x=x.repeat(2, 0))
        return [interpreter.get_tensor(interpreter.get_output_details()[1]["index"])]

    assert_same(*map(observed, both(two_open_signatures(True, is_dynamic=True))))

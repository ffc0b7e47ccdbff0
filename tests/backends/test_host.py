"""Falling back: where leftovers run, and nodes beyond the definitions."""

import numpy as np
import pytest

import litelower
from litelower_lowering.backends.host import probe
from support import children, oracle, small_models
from support.cli import litelower_process
from support.generators import GENERATORS, cases
from support.small_models import noise


def homes(model, backends):
    report = litelower.inspect(model, backends)
    return [(n.status, report.partitions[n.partition].backend) for n in report.nodes]


def test_an_ordinary_leftover_shares_the_interpreter_of_xnnpack():
    model, x = small_models.split_by_cumsum(), noise(1, 5)
    assert homes(model, ["xnnpack"])[1] == ("unsupported", "xnnpack")
    assert len(litelower.inspect(model, ["xnnpack"]).partitions) == 1
    oracle.assert_matches(litelower.load(model, ["xnnpack"])(x)[0], np.abs(x.cumsum(1)))


def test_a_hazard_goes_to_an_interpreter_without_xnnpack():
    model, x = small_models.transpose_into_product(), noise(1, 4, 4, 4)
    assert homes(model, ["xnnpack"]) == [("delegated", "xnnpack"), ("unsupported", "host")]
    turned = x.transpose(0, 3, 1, 2)
    oracle.assert_matches(litelower.load(model, ["xnnpack"])(x)[0], turned @ turned)


@pytest.mark.parametrize("op", sorted(GENERATORS))
def test_every_operator_is_right_with_no_back_end(op):
    for case in (case for seed in range(3) for case in cases(op, seed)):
        if not case.float_model:
            for call in zip(
                oracle.run_litelower(case.model, case.calls, []), case.results(), strict=True
            ):
                for actual, wanted in zip(*call, strict=True):
                    steps = int(actual.dtype.itemsize <= 2)
                    oracle.assert_matches(actual, wanted, steps=steps, tolerance=case.tolerance)


def test_bad_data_in_a_host_node_is_blamed_on_that_node():
    b = litelower.Builder()
    negated = b.tensor([4])
    b.node("NEG", [b.input([4])], [negated])
    b.node("GATHER", [negated, b.input([1], "int32")], [b.output([1])], "GatherOptions")
    run = litelower.load(b.build(), ["xnnpack"])
    with pytest.raises(litelower.ModelError, match="node 1 GATHER"):
        run(noise(4), [9])
    assert run(noise(4), [2])[0] == -noise(4)[2]


def test_a_division_that_would_kill_the_host_stays_with_its_definition():
    b = litelower.Builder()
    b.node("DIV", [b.input([1], "int32"), b.input([1], "int32")], [b.output([1], "int32")])
    assert homes(b.build(), []) == [("unsupported", "numpy")]


@pytest.mark.parametrize("backends", [["xnnpack"], []], ids=str)
def test_an_int64_permutation_is_not_misread(backends):
    b, x = litelower.Builder(), noise(2, 2, 2)
    b.node("TRANSPOSE", [b.input(x.shape), b.constant([1, 0, 2], "int64")], [b.output(x.shape)])
    oracle.assert_matches(litelower.load(b.build(), backends)(x)[0], x.transpose(1, 0, 2))


def test_a_node_that_litert_refuses_at_load_runs_by_its_definition():
    b = litelower.Builder()
    negated, summed = b.tensor([3]), b.tensor([3])
    b.node("NEG", [b.input([3])], [negated])
    b.node("CUMSUM", [negated, b.constant(0, "int64")], [summed], "CumsumOptions")
    b.node("NEG", [summed], [b.output([3])])
    with pytest.raises(RuntimeError):
        oracle.interpreter(b.build())
    oracle.assert_matches(litelower.load(b.build(), ["xnnpack"])(noise(3))[0], noise(3).cumsum())


@pytest.mark.parametrize("backends", [None, ["numpy"], []], ids=str)
def test_a_hash_table_is_shared_between_subgraphs(backends):
    run = litelower.load(small_models.vocabulary(), backends, input_shapes=[[3]])
    for _ in range(2):
        found, size = run(["emu", "yak", "cat"])
        assert (found.tolist(), size.tolist()) == ([8, -1, 3], [3])
        run.reset()


def test_a_foreign_node_with_strings_and_a_dynamic_output():
    b = litelower.Builder()
    options = {"ngram_size": 2, "max_skip_size": 0}
    b.node(
        "SKIP_GRAM",
        [b.input([1], "string")],
        [b.output([-1], "string")],
        "SkipGramOptions",
        **options,
    )
    run = litelower.load(b.build())
    assert run(["a b c"])[0].tolist() == [b"a b", b"b c"]
    assert run([b"x y"])[0].tolist() == [b"x y"]
    with pytest.raises(litelower.ModelError, match="not-delegated"):
        litelower.load(b.build(), fallback=False)


def test_float16_layers_run_as_they_do_in_stock_litert():
    b, x = litelower.Builder(), noise(2, 4).astype(np.float16)
    inputs = [b.input([2, 4], "float16"), b.constant(noise(3, 4, seed=1), "float16"), None]
    b.node("FULLY_CONNECTED", inputs, [b.output([2, 3], "float16")], "FullyConnectedOptions")
    expected = oracle.run_litert(b.build(), [[x]], "xnnpack")[0][0]
    oracle.assert_matches(litelower.load(b.build())(x)[0], expected, tolerance=1e-2)


@pytest.mark.parametrize(
    ("given", "wanted"), [("bfloat16", "float32"), ("float32", "bfloat16"), ("bfloat16", "int32")]
)
def test_bfloat16_inputs_and_outputs(tmp_path, given, wanted):
    b = litelower.Builder()
    b.node("CAST", [b.input([3], given)], [b.output([3], wanted)])
    (tmp_path / "cast.tflite").write_bytes(b.build())
    np.save(tmp_path / "x.npy", [-2.0, 3.0, 256.5])  # 8 bits of precision cannot hold the half
    # In a process that has not met the type before.
    done = litelower_process("run", "cast.tflite", "x.npy", "-o", "y.npy", cwd=tmp_path)
    assert "-2 3 256\n" in done.stdout, done.stderr
    assert np.load(tmp_path / "y.npy").tolist() == [-2, 3, 256]


def test_random_numbers_go_on_from_call_to_call():
    b = litelower.Builder()
    b.node("RANDOM_UNIFORM", [b.constant([4])], [b.output([4])], "RandomOptions", seed=1, seed2=2)
    calls = [[], []]
    np.testing.assert_array_equal(
        oracle.run_litelower(b.build(), calls), oracle.run_litert(b.build(), calls, "builtin")
    )


def test_a_foreign_node_takes_its_subgraph_along():
    b = litelower.Builder()
    b.subgraph("unused")
    body = b.subgraph("body")
    body.node("STABLEHLO_ADD", [body.input([1]), body.input([1])], [body.output([1])])
    window = {"window_dimensions": [2], "window_strides": [2], "padding": [0, 0]}
    window |= {"base_dilations": [1], "window_dilations": [1], "body_subgraph_index": body.index}
    inputs = [b.input([4]), b.constant([0.0])]
    b.node(
        "STABLEHLO_REDUCE_WINDOW", inputs, [b.output([2])], "StablehloReduceWindowOptions", **window
    )
    assert litelower.load(b.build())([1, 2, 3, 4])[0].tolist() == [3, 7]


def test_every_node_that_the_host_lacks_is_named():
    b = litelower.Builder()
    first, second = b.tensor([2]), b.tensor([2])
    b.custom("FlexErf", [b.input([2])], [first])
    b.node("STABLEHLO_COSINE", [first], [second])
    b.node("SKIP_GRAM", [second], [b.output([2])], "SkipGramOptions")
    with pytest.raises(litelower.ModelError) as raised:
        litelower.load(b.build())
    assert [(d.code, d.node) for d in raised.value.diagnostics] == [
        ("no-kernel", i) for i in range(3)
    ]
    assert not litelower.inspect(b.build()).ok


def test_a_probe_that_dies_is_an_answer_and_the_rest_go_on():
    class Deadly(bytes):
        def __reduce__(self):  # it becomes a model whose first use ends the process
            return children.Deadly, ()

    sound = probe.Probe(small_models.dense(), can_run=True)
    answers = probe.try_models([sound._replace(content=Deadly(b"x")), sound])
    assert answers == ["LiteRT's kernel crashes on it", ""]

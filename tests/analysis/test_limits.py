"""Beyond a limit a model is refused before it takes memory. Below them, work grows linearly."""

import subprocess
import sys

import numpy as np
import pytest

import litelower
from litelower_lowering.ir import limits
from litelower_models.format import calls
from litelower_models.format.reader import read_model
from support import extremes

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory accounting")

LOAD_UNDER_A_CAP = """
import resource, sys, litelower
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
for path in sys.argv[1:]:
    try:
        litelower.load(path)
        print("loaded")
    except litelower.ModelError as error:
        print(*{finding.code for finding in error.diagnostics})
"""
INSPECT_AND_WEIGH = """
import pathlib, sys, litelower
report = litelower.inspect(sys.argv[1])
peak = pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
print(report.ok, peak)
"""


def python(script, *arguments):
    return subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).split()


@on_linux
def test_refusal_under_a_memory_cap(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # each of its threads reserves address space
    paths = [tmp_path / make.__name__ for make in extremes.OVER_A_LIMIT]
    for path, make in zip(paths, extremes.OVER_A_LIMIT, strict=True):
        path.write_bytes(make().build())
    codes = dict(zip((path.name for path in paths), python(LOAD_UNDER_A_CAP, *paths), strict=True))
    assert codes.pop("recursion") == "subgraph-call"
    assert set(codes.values()) == {"limit-exceeded"}, codes


def test_nodes_are_counted_before_they_are_validated(monkeypatch):
    with pytest.raises(litelower.ModelError, match="limit of 250000 nodes"):
        read_model(extremes.billion_calls().build())
    monkeypatch.setattr(calls, "MOST_NODES", 7)
    with pytest.raises(litelower.ModelError, match="limit of 7 nodes"):
        read_model(extremes.chain(8).build())


def test_the_deepest_nesting_and_the_highest_rank_run():
    x = np.float32([0, 1, 2, 3])
    [y] = litelower.load(extremes.nested(limits.DEEPEST_NESTING).build())(x)
    np.testing.assert_allclose(y, np.tanh(x), atol=1e-6)
    b, shape = litelower.Builder(), [1] * (limits.LARGEST_RANK - 2) + [2, 2]
    b.node("TRANSPOSE", [b.input(shape), b.constant(range(len(shape))[::-1])], [b.output(None)])
    assert litelower.load(b.build())(x.reshape(shape))[0].ravel().tolist() == [0, 2, 1, 3]


def test_only_tensors_that_are_alive_together_count():
    b = litelower.Builder()
    x = b.input([2**30])
    for _ in range(20):
        b.node("RELU", [x], [x := b.tensor([2**30])])
    b.graph.outputs = (x,)
    assert litelower.inspect(b.build(), ["numpy"]).ok


@on_linux
def test_a_model_over_2_gb_inspects_without_reading_its_weights(tmp_path):
    model = extremes.heavy(2**31, ["float32", "float16", "int4"])
    extremes.save_heavy(model, path := tmp_path / "heavy.tflite")
    try:
        assert path.stat().st_size > 2**31
        is_ok, kilobytes = python(INSPECT_AND_WEIGH, path)
    finally:
        path.unlink()
    assert is_ok == "True"
    assert int(kilobytes) < 200_000


def test_a_long_chain_of_folds_gives_its_value():
    run = litelower.load(extremes.folds(2000).build(), ["numpy"])
    assert run(np.zeros(2048, np.float32))[0].tolist() == [-1] * 2048


def test_a_fold_that_reads_one_constant_twice_does_not_double_its_work():
    b = litelower.Builder()
    x = b.constant(np.ones(2048, np.float32))
    for _ in range(100):
        b.node("ADD", [x, x], [x := b.tensor([2048])], "AddOptions")
    b.graph.outputs = (x,)
    assert litelower.load(b.build(), ["numpy"])()[0].tolist() == [2.0**100] * 2048


@pytest.mark.parametrize("shape", extremes.SHAPES)
def test_work_is_linear_in_the_number_of_nodes(shape):
    def function_calls(count):
        content, events = shape(count).build(), iter(range(10**9))
        sys.setprofile(lambda *_: next(events))
        try:
            litelower.load(content, ["xnnpack", "numpy"])
        finally:
            sys.setprofile(None)
        return next(events)

    function_calls(8)  # imports
    assert function_calls(400) < 4.4 * function_calls(100)

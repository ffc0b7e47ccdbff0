"""A user's back end, through every interface and command."""

import json
import os
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import litelower
from litelower import custom
from litelower.cli import COMMANDS
from litelower.planning import registry
from support import oracle, small_models
from support.cli import litelower as command
from support.cli import litelower_process
from support.own_backends import Magnitude
from support.small_models import noise

MODEL, X = small_models.dense(), noise(2, 4)
MANUAL = (Path(__file__).parents[2] / "docs" / "backends.md").read_text(encoding="utf-8")
HALF = re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1]
TWICE = """
from litelower import custom

@custom.operator("Twice", custom.Operand("input", ["float32"]))
class Twice(custom.Op):
    def kernel(self, step, runtime):
        return lambda x: 2 * x
"""


def places(report):
    return [report.runs_on(node) for node in report.nodes]


def assert_right(actual):
    oracle.assert_matches(actual, oracle.run_litert(MODEL, [[X]])[0][0])


def test_load_and_inspect_take_an_instance():
    backends = [mine := Magnitude(), "xnnpack"]
    report = litelower.inspect(MODEL, backends)
    assert places(report) == ["xnnpack", "magnitude"]
    assert [d.code for d in report.nodes[0].diagnostics] == ["backend-limit"]
    assert "magnitude" in litelower.to_dot(report)
    assert '"on-magnitude"] {' in litelower.to_html(report)
    assert_right(litelower.load(MODEL, backends)(X)[0])
    assert mine.calls == 1
    assert places(litelower.inspect(MODEL, mine)) == ["host", "magnitude"]


@pytest.mark.parametrize("through_delegate", [False, True])
def test_interpreters_take_an_instance(through_delegate):
    from ai_edge_litert.interpreter import Interpreter

    mine = Magnitude()
    if through_delegate:
        delegates = [litelower.Delegate(MODEL, [mine])]
        interpreter = Interpreter(model_content=MODEL, experimental_delegates=delegates)
    else:
        interpreter = litelower.Interpreter(model_content=MODEL, backends=[mine])
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, X)
    interpreter.invoke()
    assert_right(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    assert mine.calls == 1


def test_compare_and_regress_find_a_wrong_instance():
    for gain in (1, 2):
        assert litelower.compare(MODEL, engines=[Magnitude(gain), "litert"]).agree == (gain == 1)

    class Shifted(custom.Backend):
        name = "shifted"

        def lower(self, step):
            if step.name == "FULLY_CONNECTED":
                return lambda *_: np.full(step.output.shape, 99, step.output.dtype)

    found = litelower.regress(MODEL, backends=[Shifted()])
    assert found.backends == ("shifted",) and found.counts["disagreement"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a child sees only plugins")
def test_bench_and_profile_take_an_instance():
    class Local(Magnitude):  # which no other process could import
        pass

    ours, _ = litelower.bench(MODEL, [Local()], seconds=0)
    assert (ours.engine, ours.failure, ours.nodes) == ("magnitude", None, 1)
    entries = litelower.profile(MODEL, [Local(), "xnnpack"], seconds=0)
    assert [(e.backend, e.nodes) for e in entries] == [
        ("xnnpack", ((0, 0),)),
        ("magnitude", ((0, 1),)),
    ]


def test_a_pickle_keeps_an_instance_s_settings():
    twin = pickle.loads(pickle.dumps(litelower.load(MODEL, [Magnitude(gain=2), "numpy"])))
    assert_right(twin(X)[0] / 2)


@pytest.mark.parametrize("wrong", [lambda x: x[0], lambda x: x.astype("f8"), lambda x: (x, x)])
def test_a_result_that_does_not_fit_is_an_error(wrong):
    mine = Magnitude()
    mine.kernel = wrong
    with pytest.raises(ValueError, match=r"magnitude gave .* node 1 ABS .* needs float32 \[2,3\]"):
        litelower.load(MODEL, [mine])(X)


def test_a_late_refusal_is_placed_again_and_reported():
    class Fickle(Magnitude):
        def compile(self, partition, runtime):
            raise custom.LateRefusal(dict.fromkeys(partition.steps[: self.gain], "it is full"))

    run = litelower.load(MODEL, [Fickle(), "numpy"])
    assert_right(run(X)[0])
    assert places(run.report) == ["numpy", "numpy"]
    assert run.report.nodes[1].diagnostics[0].message == "magnitude: it is full"
    with pytest.raises(ValueError, match="must name a step"):
        litelower.load(MODEL, [Fickle(0)])


@pytest.mark.parametrize("name", [None, "host", "litert", "Two Words", "<b>"])
def test_a_bad_name_is_refused(name):
    with pytest.raises(ValueError, match="lower-case word"):
        litelower.inspect(MODEL, [type("Odd", (Magnitude,), {"name": name})()])


def test_other_mistakes_are_named():
    with pytest.raises(TypeError, match="instance of Backend"):
        litelower.inspect(MODEL, [Magnitude])
    with pytest.raises(ValueError, match="two different"):
        litelower.inspect(MODEL, [Magnitude(1), Magnitude(2)])


def test_an_entry_point_gives_a_name_but_leaves_the_default_plan(tmp_path, monkeypatch):
    (package := tmp_path / "device-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: device\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[litelower.backends]\nmagnitude = support.own_backends:Magnitude\ngone = nowhere:Gone\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_installed", registry._installed.__wrapped__)
    assert places(litelower.inspect(MODEL, ["magnitude"]))[1] == "magnitude"
    assert "magnitude" not in litelower.inspect(MODEL).backends
    with pytest.raises(ImportError, match="'gone' cannot be loaded"):
        litelower.inspect(MODEL, ["gone"])


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_takes_plugins(name):
    assert "--plugin MODULE" in command(name, "--help").stdout


@pytest.mark.parametrize(
    ("source", "message"),
    [(None, "no such file"), ("\n1 / 0", "bad.py:2: ZeroDivisionError"), ("def", "SyntaxError")],
)
def test_a_bad_plugin_gets_one_line(tmp_path, monkeypatch, source, message):
    monkeypatch.setattr(sys, "path", [*sys.path])
    if source:
        (tmp_path / "bad.py").write_text(source)
    result = command("ops", "--plugin", tmp_path / "bad.py")
    assert result.exit_code == 2 and message in result.stderr


def test_bench_sees_plugins_in_its_children(tmp_path):
    b = litelower.Builder()
    doubled = b.tensor([1, 4])
    b.custom("Twice", [b.input([1, 4])], [doubled])
    inputs = [doubled, b.constant(noise(3, 4)), None]
    b.node("FULLY_CONNECTED", inputs, [b.output([1, 3])], "FullyConnectedOptions")
    (tmp_path / "model.tflite").write_bytes(b.build())
    (tmp_path / "twice.py").write_text(TWICE)
    (tmp_path / "device").mkdir()
    (tmp_path / "device" / "random.py").write_text(HALF)  # named like a standard module
    plugins = ("--plugin", "twice", "--plugin", "device/random.py")
    done = litelower_process(
        *("bench", "model.tflite", *plugins, "--backends", "half", "--seconds", 0),
        *("--format", "json"),
        cwd=tmp_path,
        env=os.environ | {"PYTHONSAFEPATH": "1"},  # as for the installed command
    )
    assert done.returncode == 0, done.stderr
    ours, stock = json.loads(done.stdout)["engines"]
    assert (ours["engine"], ours["failure"], ours["nodes"]) == ("half", None, 1)
    assert "Twice" in stock["failure"]

"""Reaching stock LiteRT, and the child-process runner."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from litelower_lowering.litert import child, plugins
from support import children

BOTH_WAYS = pytest.mark.parametrize("inherit", [False, True], ids=["fresh", "forked"])
PATHS = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


@BOTH_WAYS
def test_results_arrive_and_noise_does_not(inherit, capfd):
    assert list(child.stream(children.count_then, "end", inherit=inherit)) == [1, 2]
    assert capfd.readouterr() == ("", "")


@BOTH_WAYS
@pytest.mark.parametrize(
    ("ending", "error", "message"),
    [
        ("crash", child.ChildFailed, "crashed with SIGABRT"),
        ("hang", child.ChildFailed, "gave no result in 2 s"),
        ("raise", KeyError, "lost"),
    ],
)
def test_a_bad_ending_follows_the_results_before_it(inherit, ending, error, message):
    results = child.stream(children.count_then, ending, timeout=2, inherit=inherit)
    assert (next(results), next(results)) == (1, 2)
    with pytest.raises(error, match=message):
        next(results)


def test_a_child_imports_the_plugins_first(monkeypatch):
    monkeypatch.setattr(plugins, "imported", [])
    assert not child.call(children.is_imported, "colorsys")
    plugins.import_plugin("colorsys")
    assert child.call(children.is_imported, "colorsys")


def test_a_child_that_cannot_start_is_no_crash(monkeypatch):
    monkeypatch.setattr(plugins, "imported", ["a_module_that_went_away"])
    with pytest.raises(OSError, match=r"could not start.*a_module_that_went_away"):
        child.call(os.getpid)


@pytest.mark.skipif(sys.platform != "linux", reason="the child sleeps in Linux's C library")
@BOTH_WAYS
@pytest.mark.parametrize("how", ["SIGTERM", "SIGKILL"])
def test_a_child_dies_with_its_parent(tmp_path, inherit, how):
    note = tmp_path / "pid"
    script = (
        "from litelower_lowering.litert import child; from support import children\n"
        f"next(child.stream(children.hold_the_interpreter_lock, {str(note)!r}, {inherit=}))"
    )
    with subprocess.Popen([sys.executable, "-c", script], env=PATHS) as parent:
        while not (note.exists() and note.read_text().endswith("\n")):
            assert parent.poll() is None
            time.sleep(0.05)
        worker = psutil.Process(int(note.read_text()))
        parent.send_signal(signal.Signals[how])
    for _ in range(200):
        try:
            if worker.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.05)
    worker.kill()
    pytest.fail("the child outlived its parent")


def test_our_interpreter_can_be_put_in_the_place_of_litert_s():
    script = """
import ai_edge_litert.interpreter as litert, litelower, numpy as np
litert.Interpreter = lambda **options: litelower.Interpreter(**options, backends=["xnnpack"])
b = litelower.Builder()
b.node("NEG", [b.input([1])], [b.output([1])])
interpreter = litert.Interpreter(model_content=b.build())
interpreter.allocate_tensors()
interpreter.set_tensor(0, np.float32([2]))
interpreter.invoke()
print(interpreter.get_tensor(1))
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60).strip() == b"[-2.]"

"""Processes that are restricted, or that fork at a bad moment."""

import os
import subprocess
import sys

import pytest

from support import jit

pytestmark = [
    jit.needs_jit,
    pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's calls"),
]

MODEL = """
import ctypes, os, sys, threading, numpy as np, litelower
def model(size):
    b = litelower.Builder()
    b.node("RELU", [b.input([size])], [b.output([size])])
    return b.build()
def check(run, size=9):
    assert run(np.arange(size, dtype=np.float32) - 1)[0].sum() == (size - 1) * (size - 2) / 2
    return run.report.nodes[0].backend
"""


def python(script, **settings):
    command = [sys.executable, "-c", MODEL + script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_where_memory_may_not_become_executable():
    printed = python("""
before = litelower.load(model(9))
if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE
    sys.exit()
print(check(before), check(litelower.load(model(9))))
""")
    if not printed:
        pytest.skip("this kernel has no PR_SET_MDWE")
    assert printed == ["jit", "xnnpack"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become a user without a home")
def test_a_user_without_a_home(tmp_path):
    kept = {k: v for k, v in os.environ.items() if k not in ("HOME", "LITELOWER_CACHE")}
    script = """
litelower.load(model(8), ["jit", "xnnpack"]).report  # imports, from where only root may read
os.setuid(54321)
print(check(litelower.load(model(9))), litelower.inspect(model(9)).nodes[0].backend)
"""
    tmp_path.chmod(0o777)
    script = f"os.environ['LITELOWER_CACHE'] = {str(tmp_path / 'root')!r}\n" + script.replace(
        "os.setuid", "del os.environ['LITELOWER_CACHE']\nos.setuid"
    )
    assert python(script, env=kept, cwd=tmp_path) == ["jit", "jit"]
    assert [path.name for path in tmp_path.iterdir()] == ["root"]


def test_forks_while_another_thread_compiles(tmp_path):
    script = """
import signal
run, stop = litelower.load(model(9), ["jit"]), threading.Event()
check(run)
def compile_more():
    for size in range(100, 10**6):
        if not stop.is_set():
            litelower.load(model(size), ["jit"])
threading.Thread(target=compile_more, daemon=True).start()
for turn in range(20):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        check(run), check(litelower.load(model(10 + turn), ["jit"]), 10 + turn)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
os._exit(0)
"""
    python(script, env=os.environ | {"LITELOWER_CACHE": str(tmp_path)})

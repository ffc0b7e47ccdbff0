"""What only a whole process shows: imports, signals, pipes and terminals."""

import os
import signal
import subprocess
import sys

import pytest

from litelower import Builder
from support.cli import COMMAND, litelower_process
from support.pictured import MARKUP, mixed_model

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "litelower", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in log.splitlines()}


def test_help_imports_nothing_heavy():
    modules = imported_by("--help")
    assert "typer" in modules
    assert not modules & {"numpy", "rich", "litelower_lowering", "litelower_models"}


def test_inspect_compiles_nothing_and_loads_no_interpreter(demo, monkeypatch):
    monkeypatch.setenv("LITELOWER_CACHE", str(demo / "kernels"))
    modules = imported_by("inspect", "digits.tflite")
    assert "litelower_lowering.analysis.walk" in modules
    assert not modules & {"ai_edge_litert.interpreter", "PIL", "jinja2"}
    assert not list(demo.glob("kernels/*"))


def test_run_on_one_input_loads_no_compiler(demo):
    modules = imported_by("run", "digits.tflite")
    assert "litelower_lowering.analysis.walk" in modules
    assert "llvmlite.binding" not in modules


def endless_loop():
    b = Builder()
    condition, body = b.subgraph(), b.subgraph()
    x = condition.input([1])
    condition.node("EQUAL", [x, x], [condition.output([1], "bool")])
    body.node("NEG", [body.input([1])], [body.output([1])])
    indices = {"cond_subgraph_index": condition.index, "body_subgraph_index": body.index}
    b.node("WHILE", [b.input([1])], [b.output([1])], "WhileOptions", **indices)
    return b.build()


@posix_only
@pytest.mark.parametrize("backends", ["numpy", "jit,numpy"])
def test_ctrl_c_ends_an_endless_loop_and_leaves_no_file(tmp_path, backends):
    (tmp_path / "loop.tflite").write_bytes(endless_loop())
    arguments = ["run", "loop.tflite", "-v", "-o", "out.npy", "--backends", backends]
    with subprocess.Popen(
        [*COMMAND, *arguments],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert process.stderr.readline()  # the log has begun, so the model is planned
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == -signal.SIGINT  # no Python code had to run
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
    assert os.listdir(tmp_path) == ["loop.tflite"]


@posix_only
@pytest.mark.parametrize("format", ["text", "json"])
def test_a_closed_pipe_is_quiet(demo, format):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "inspect", "digits.tflite", "--format", format]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""


@posix_only
def test_colour_on_a_terminal_only_and_never_from_the_model(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(mixed_model(MARKUP))
    unset = ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE")
    environment = {k: v for k, v in os.environ.items() if k not in unset} | {"TERM": "xterm"}
    screen, terminal = os.openpty()
    subprocess.run(
        [*COMMAND, "inspect", path, "--all"], stdout=terminal, env=environment, timeout=120
    )
    shown = os.read(screen, 2**16)
    os.close(screen), os.close(terminal)
    assert b"\x1b[1m" in shown
    assert b"\x1b[2J" not in shown
    piped = litelower_process("inspect", path, "--all", env=environment).stdout
    assert "RESHAPE" in piped
    assert "\x1b" not in piped


@posix_only
@pytest.mark.parametrize("closed", [1, 2])
@pytest.mark.parametrize("command", ["inspect --format json", "run -o out.npy", "bench --help"])
def test_a_closed_stream_is_no_failure(demo, closed, command):
    done = litelower_process(*command.split(), "digits.tflite", preexec_fn=lambda: os.close(closed))
    assert (done.returncode, "Traceback" in done.stderr) == (0, False)
    assert ("out.npy" in command) == (demo / "out.npy").exists()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("command", ["inspect digits.tflite --format json", "ops", "--help"])
def test_a_full_disk_under_stdout_gets_one_line(demo, command):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, *command.split()], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2
    assert done.stderr == b"error: [Errno 28] No space left on device\n"

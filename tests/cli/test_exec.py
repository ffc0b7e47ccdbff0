"""`litelower exec` and `litelower.install()`, each in a process of its own."""

import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from litelower import Builder
from support import oracle, small_models
from support.cli import litelower, litelower_process

# Each is a way to write `Interpreter`.
LITERT_FORMS = [
    "from ai_edge_litert.interpreter import Interpreter",
    "from ai_edge_litert import interpreter; Interpreter = interpreter.Interpreter",
    "from ai_edge_litert.interpreter import *",
    "import tflite_runtime.interpreter as tflite; Interpreter = tflite.Interpreter",
    "from tflite_runtime.interpreter import Interpreter, load_delegate, OpResolverType",
    "from tflite_runtime.interpreter import *",
    "Interpreter = importlib.import_module('tflite_runtime.interpreter').Interpreter",
]
TENSORFLOW_FORMS = [
    "import tensorflow as tf; Interpreter = tf.lite.Interpreter",
    "from tensorflow import lite; lite.experimental.load_delegate; Interpreter = lite.Interpreter",
    "import tensorflow.lite as tflite; Interpreter = tflite.Interpreter",
    "import tensorflow.compat.v1 as tf; Interpreter = tf.lite.Interpreter",
    "from tensorflow.lite.python.interpreter import Interpreter, load_delegate",
    "from tensorflow.lite.python import interpreter; Interpreter = interpreter.Interpreter",
    "Interpreter = importlib.import_module('tensorflow.lite.python.interpreter').Interpreter",
]
USE = """
    model = Interpreter(model_path="cumsum.tflite")
    model.allocate_tensors()
    model.set_tensor(model.get_input_details()[0]["index"], np.float32([[1, -2, 3, -4, 5]]))
    model.invoke()
    print(type(model).__module__, *model.get_tensor(model.get_output_details()[0]["index"])[0])
"""
WHOSE = "from tflite_runtime.interpreter import Interpreter; print(Interpreter.__module__)"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cumsum.tflite").write_bytes(small_models.split_by_cumsum())  # it needs LiteRT's kernel


def python(script, executable=sys.executable):
    Path("program.py").write_text(script)
    done = subprocess.run([executable, "program.py"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def using(forms):
    loop = f"for form in {forms!r}:\n    Interpreter = None\n    exec(form)"
    return f"import importlib, numpy as np\n{loop}{USE}"


def expected(forms):
    [[result]] = oracle.run_litert("cumsum.tflite", [[np.float32([[1, -2, 3, -4, 5]])]])
    return [" ".join(map(str, ["litelower.interpreter", *result[0]]))] * len(forms)


def test_every_import_gives_ours():
    Path("program.py").write_text(using(forms := LITERT_FORMS + TENSORFLOW_FORMS))
    done = litelower_process("exec", "-v", "program.py")
    assert done.stdout.splitlines() == expected(forms), done.stderr
    assert done.stderr.count(" nodes (") == len(forms)


@pytest.mark.oldest_litert
def test_compiled_model_is_ours_too():
    script = """
import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.hardware_accelerator import HardwareAccelerator
from ai_edge_litert.tensor_buffer import TensorBuffer
model = CompiledModel.from_file("cumsum.tflite", HardwareAccelerator.CPU)
inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
inputs[0].write(np.float32([[1, -2, 3, -4, 5]]))
model.run_by_index(0, inputs, outputs)
print(type(model).__module__, isinstance(inputs[0], TensorBuffer))
print(*outputs[0].read(5, np.float32))
"""
    Path("program.py").write_text(script)
    theirs = python(script)
    ours = litelower_process("exec", "program.py").stdout.splitlines()
    assert ours == ["litelower.compiled_model True", theirs[1]]


def test_an_installed_tflite_runtime_gives_ours():
    if not (executable := os.environ.get("LITELOWER_TFLITE_RUNTIME_PYTHON")):
        pytest.skip("LITELOWER_TFLITE_RUNTIME_PYTHON is not set")
    forms = LITERT_FORMS + TENSORFLOW_FORMS
    script = f"import litelower\nlitelower.install()\n{using(forms)}"
    assert python(script, executable) == expected(forms)


# As if TensorFlow were not installed, whether or not it is.
WITHOUT_TENSORFLOW = """
import sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "tensorflow" else find(name, *rest)
import litelower
litelower.install()
"""


def test_tf_lite_needs_no_tensorflow():
    forms = [*TENSORFLOW_FORMS, "from tensorflow.lite import Interpreter"]
    assert python(WITHOUT_TENSORFLOW + using(forms)) == expected(forms)


def test_a_package_that_looks_for_all_of_tensorflow_does_not_find_it():
    Path("probe.py").write_text(
        "try:\n    import tensorflow\nexcept ImportError:\n    print('no tensorflow')\n"
        "import importlib.util, sys\n"
        "print(importlib.util.find_spec('tensorflow'), 'tensorflow' in sys.modules)"
    )
    script = "import tensorflow as tf\ntf.get_logger().setLevel(40)\ntf.lite\nimport probe\n"
    script += "try:\n    tf.keras\nexcept AttributeError as error:\n    print(error)"
    absent, trace, error = python(WITHOUT_TENSORFLOW + script)
    assert (absent, trace) == ("no tensorflow", "None False")
    assert error.startswith("tensorflow.keras needs the real tensorflow")


@pytest.mark.parametrize(
    ("variable", "module"),
    [
        ("", "ai_edge_litert.interpreter"),
        ("", "tensorflow.lite.python.interpreter"),
        ("LITELOWER_TFLITE_RUNTIME_PYTHON", "tflite_runtime.interpreter"),
    ],
)
def test_what_was_imported_earlier_is_switched_too(variable, module):
    package = module.partition(".")[0]
    if not (executable := os.environ.get(variable) or (find_spec(package) and sys.executable)):
        pytest.skip(f"{package} is not installed")
    Path("library.py").write_text(f"from {module} import Interpreter")
    forms = ["Interpreter = library.Interpreter", "Interpreter = module.Interpreter"]
    forms += TENSORFLOW_FORMS * (package == "tensorflow")
    script = f"import library, litelower, sys\nmodule = sys.modules[{module!r}]\n"
    script += (
        "old = module.Interpreter('cumsum.tflite')\nlitelower.install()\nlitelower.install()\n"
    )
    script += "old.allocate_tensors()\nold.invoke()\n"
    assert python(script + using(forms), executable) == expected(forms)


def test_our_back_ends_and_the_converters_keep_the_real_one():
    script = """
import litelower
litelower.install()
import ai_edge_litert.interpreter as shared
from litelower_lowering.litert import stock
print(stock.module().Interpreter.__module__, shared.Interpreter is litelower.Interpreter)
exec("print(shared.Interpreter.__module__)", {"shared": shared, "__name__": "litert_quantizer.x"})
shared.Interpreter = "the program's own"
print(shared.Interpreter)
"""
    real = "ai_edge_litert.interpreter"
    assert python(script) == [f"{real} True", real, "the program's own"]


REPORT = "import sys; print(__name__, sys.argv, sys.path[0], input()); sys.exit(7)"


@pytest.mark.parametrize("start", [["tool/show.py"], ["-m", "tool.show"], ["-c", REPORT]])
def test_the_program_starts_as_under_python(start):
    Path("tool").mkdir()
    Path("tool/show.py").write_text(REPORT)
    arguments = [*start, "-v", "--help", "--", "a b", "-m", "--plugin"]
    ours = litelower_process("exec", *arguments, input="typed")
    plain = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, input="typed"
    )
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, plain.stdout, "")


def test_a_crash_is_the_program_s_own():
    done = litelower_process("exec", "-c", "1 / 0")
    assert done.returncode == 1
    assert "ZeroDivisionError" in done.stderr and "litelower" not in done.stderr
    killed = litelower_process("exec", "python", "-c", "import os; os.kill(os.getpid(), 15)")
    assert killed.returncode == -signal.SIGTERM


def test_an_installed_command_runs():
    Path("bin").mkdir()
    Path("bin/listen").write_text(f"#!/usr/bin/env python3\n{WHOSE}")
    Path("bin/listen").chmod(0o755)
    path = {"PATH": os.path.abspath("bin")}
    done = litelower_process("exec", "listen", env=os.environ | path)
    assert done.stdout == "litelower.interpreter\n"


def test_children_are_switched_and_keep_their_sitecustomize(monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import os; os.write(1, b'customised\\n')")
    paths = [os.path.abspath("site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    script = f"""
import multiprocessing, subprocess, sys, litelower
if __name__ == "__main__":
    litelower.install()
    subprocess.run([sys.executable, "-c", {WHOSE!r}], check=True)
    worker = multiprocessing.get_context("spawn").Process(target=exec, args=[{WHOSE!r}])
    worker.start()
    worker.join()
"""
    lines = python(script)
    assert lines[:3] == ["customised", "customised", "litelower.interpreter"]
    assert lines.count("litelower.interpreter") == 2


def test_a_child_that_runs_no_model_loads_nothing_heavy():
    done = litelower_process("exec", "-c", "import sys; print('numpy' in sys.modules)")
    assert done.stdout == "False\n"


def test_plugins_reach_the_program():
    Path("mine.py").write_text("import os; print(os.environ.get('LITELOWER_INSTALL') is not None)")
    assert litelower_process("exec", "--plugin", "mine.py", "-c", "").stdout == "False\nTrue\n"


def test_a_faulty_model_gets_our_diagnostic():
    b = Builder()
    b.node("RESHAPE", [b.input([6]), b.constant([4, 2])], [b.output([4, 2])])
    Path("bad.tflite").write_bytes(b.build())
    done = litelower_process("exec", "-c", f"{WHOSE}; Interpreter('bad.tflite')")
    assert done.returncode == 1
    assert "error[reshape-target]: node 0 RESHAPE" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.py", "no such script or command"),
        ("cumsum.tflite", "not a Python program"),
        ("sh", "not a Python program"),
        ("-m -c x", "not both"),
        ("", "Missing argument"),
    ],
)
def test_mistakes_get_a_message(arguments, message):
    result = litelower("exec", *arguments.split())
    assert result.exit_code == 2
    assert message in result.stderr

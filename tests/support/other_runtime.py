"""A program that tries models on TFLite Micro or tflite-runtime, each in a process of its own.

    python other_runtime.py micro|tflite [--arena BYTES] FILE...

It prints a line of JSON for each file: how far the runtime got, and what it printed. A file's
inputs are those of the .npz beside it, or else ones. With outputs there too (`out_0`...), it tells
whether they agree. It imports nothing of this project.
"""

import argparse
import importlib
import json
import os
import signal
import tempfile
import traceback
from pathlib import Path

import numpy as np

MODULES = {
    "micro": "tflite_micro.python.tflite_micro.runtime",
    "tflite": "tflite_runtime.interpreter",
}
STAGES = ("load", "invoke", "wrong", "runs")


def arrays_beside(path):
    stored = Path(path).with_suffix(".npz")
    return np.load(stored) if stored.exists() else {}


def check_outputs(path, output):
    """Within two steps for integers, and 5% of the largest value for dynamic-range arithmetic."""
    for name, expected in arrays_beside(path).items():
        if name.startswith("out_") and expected.size and expected.dtype != np.uint16:
            found, wanted = output(int(name[4:])).astype(complex).ravel(), expected.astype(complex)
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            leeway = {"i": 2 + largest / 500, "u": 2, "b": 0}.get(expected.dtype.kind, largest / 20)
            assert np.allclose(found, wanted.ravel(), 0, leeway, equal_nan=True), f"{name} differs"


def inputs_of(path, details):
    arrays = arrays_beside(path)
    for position, detail in enumerate(details):
        array = arrays.get(f"arr_{position}")
        yield np.ones(detail["shape"], detail["dtype"]) if array is None else array


def try_micro(runtime, path, arena):
    content = Path(path).read_bytes()
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena)
    interpreter.print_allocations()
    yield
    count = runtime.schema_fb.Model.GetRootAs(content).Subgraphs(0).InputsLength()
    try:
        details = [interpreter.get_input_details(position) for position in range(count)]
        for position, array in enumerate(inputs_of(path, details)):
            interpreter.set_input(array, position)
    except (ValueError, TypeError):
        pass  # the Python wrapper takes fewer types than the runtime, which then reads zeros
    interpreter.invoke()
    yield
    check_outputs(path, interpreter.get_output)
    yield


def try_tflite(runtime, path, _):
    # A kernel that misreads sparse weights reads past the file. What lies there is a matter of
    # chance, so the mapping gets a tail that is sure to fault.
    content = Path(path).read_bytes()
    with tempfile.NamedTemporaryFile() as copy:
        copy.write(content)
        copy.truncate(8 * len(content) + 2**16)
        interpreter = runtime.Interpreter(copy.name)
        copy.truncate(len(content))
    interpreter.allocate_tensors()
    yield
    details = interpreter.get_input_details()
    for detail, array in zip(details, inputs_of(path, details), strict=True):
        if array.size and array.dtype != np.uint16:  # which the wrapper of 2.14 cannot set
            interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    yield
    if all(detail["dtype"] != np.uint16 for detail in details):
        outputs = interpreter.get_output_details()
        check_outputs(path, lambda position: interpreter.get_tensor(outputs[position]["index"]))
    yield


def outcome(steps):
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as progress:
        if not (child := os.fork()):
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            signal.alarm(60)
            try:
                for _ in steps:
                    os.write(progress.fileno(), b".")
            except Exception:
                os.write(2, traceback.format_exc().encode())
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        log.seek(0)
        stage = STAGES[os.fstat(progress.fileno()).st_size]
        return {"stage": stage, "status": status, "log": log.read().decode(errors="replace")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("runtime", choices=MODULES)
    parser.add_argument("--arena", type=int, default=1 << 30)
    parser.add_argument("files", nargs="+")
    arguments = parser.parse_args()
    module = importlib.import_module(MODULES[arguments.runtime])
    attempt = try_micro if arguments.runtime == "micro" else try_tflite
    for file in arguments.files:
        print(
            json.dumps({"file": file, **outcome(attempt(module, file, arguments.arena))}),
            flush=True,
        )

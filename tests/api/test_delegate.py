"""`litelower.Delegate` in the three stock interpreters."""

import ctypes
import os
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import litelower
from litelower.plugin import c_api
from support import corpus, delegate_checks, oracle, small_models
from support.delegate_checks import attach, call
from support.processes import run_python
from support.small_models import noise


@pytest.mark.parametrize("check", delegate_checks.CHECKS)
def test_in_litert(check):
    check(Interpreter)


@pytest.mark.parametrize(
    ("variable", "module", "attribute"),
    [
        ("LITELOWER_TFLITE_RUNTIME_PYTHON", "tflite_runtime.interpreter", "Interpreter"),
        ("LITELOWER_TENSORFLOW_PYTHON", "tensorflow", "lite.Interpreter"),
    ],
)
def test_in_other_hosts(variable, module, attribute):
    python = os.environ.get(variable) or (find_spec(module.split(".")[0]) and sys.executable)
    if not python:
        pytest.skip(f"{module} is not installed, and {variable} is not set")
    done = run_python("-m", "support.delegate_checks", module, attribute, python=python)
    assert "checks passed" in done.stdout


def test_the_struct_sizes_are_those_of_the_hosts():
    sizes = [
        ctypes.sizeof(kind) for kind in (c_api.NativeTensor, c_api.NativeNode, c_api.Registration)
    ]
    assert sizes == [112, 80, 88]


def test_an_unknown_host_layout_is_refused_without_being_called():
    delegate = litelower.Delegate(small_models.dense())
    pointer = delegate._get_native_delegate_pointer()
    prepare = c_api.Callback(c_api.NativeDelegate.from_address(pointer).prepare)
    context = ctypes.create_string_buffer(b"\x01" * ctypes.sizeof(c_api.Context))
    with pytest.warns(RuntimeWarning, match="lays out its C structs"):
        assert prepare(ctypes.addressof(context)) == c_api.ERROR


def test_an_invalid_model_is_refused_with_our_diagnostics():
    b = litelower.Builder()
    b.node("RESHAPE", [b.input([6]), b.constant([4, 2])], [b.output([4, 2])])
    with pytest.raises(litelower.ModelError, match="reshape-target"):
        litelower.Delegate(b.build())


def test_bad_data_is_an_error_with_our_diagnostic():
    b = litelower.Builder()
    b.node(
        "GATHER",
        [b.input([4]), b.input([1], "int32")],
        [b.output([1], name="100%s")],
        "GatherOptions",
    )
    with pytest.raises(RuntimeError, match='node 0 GATHER "100%s"'):
        call(attach(Interpreter, b.build()), noise(4), np.array([9], np.int32))


def test_the_report_counts_only_claimed_nodes():
    nodes = litelower.Delegate(small_models.accumulator(), ["numpy"]).report.nodes
    assert [node.op for node in nodes if node.status == "delegated"] == ["ADD"]


@corpus.each_model([name for name in corpus.names() if name != "tflm_person_detect_int8"])
def test_real_models_give_what_our_interpreter_gives(name):
    """The corpus tests hold `load` itself to LiteRT's results."""
    path, backends = corpus.path(name), None
    if not litelower.inspect(path, backends).ok:
        pytest.skip("no stock interpreter can run it")
    inputs, run = litelower.random_inputs(path), litelower.load(path, backends)
    interpreter = Interpreter(
        str(path), experimental_delegates=[litelower.Delegate(path, backends)]
    )
    interpreter.allocate_tensors()
    for _ in range(2):
        for detail, array in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        for detail, expected in zip(interpreter.get_output_details(), run(*inputs), strict=True):
            assert tuple(detail["shape"]) == expected.shape
            if expected.size:  # LiteRT cannot return an empty tensor
                oracle.assert_matches(np.asarray(interpreter.get_tensor(detail["index"])), expected)

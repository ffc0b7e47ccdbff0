import json
from pathlib import Path

import pytest

from litelower import Builder
from litelower.render.words import spans
from support.cli import litelower
from support.pictured import mixed_model


@pytest.fixture
def mixed(demo):
    Path("mixed.tflite").write_bytes(mixed_model())
    return "mixed.tflite"


@pytest.mark.parametrize("flags", [[], ["--all"]], ids=["attention", "all"])
def test_text(mixed, flags, snapshot):
    result = litelower("inspect", mixed, "--backends", "numpy", *flags)
    assert result.exit_code == 0
    assert result.stdout == snapshot


def test_an_ill_formed_model_fails_with_its_errors(demo, snapshot):
    result = litelower("inspect", "broken.tflite", "--backends", "numpy")
    assert result.exit_code == 1
    assert result.stdout == snapshot


def test_json(mixed):
    data = json.loads(litelower("inspect", mixed, "--backends=numpy", "--format=json").stdout)
    assert (data["format_version"], data["ok"]) == (1, True)
    assert [(node["op"], node["status"], node["backend"]) for node in data["nodes"]] == [
        ("DEQUANTIZE", "folded", None),
        ("FULLY_CONNECTED", "delegated", "numpy"),
        ("RESHAPE", "delegated", "numpy"),
        ("RANDOM_UNIFORM", "unsupported", None),
        ("ADD", "delegated", "numpy"),
    ]
    assert data["nodes"][2]["diagnostics"][0]["code"] == "reshape-options-ignored"
    assert data["partitions"][data["nodes"][3]["partition"]]["backend"] == "host"
    assert data["inputs"][0]["shape"] == [1, 8]


def test_strict_fails_only_on_leftovers(mixed):
    assert litelower("inspect", "digits.tflite", "--strict").exit_code == 0
    result = litelower("inspect", mixed, "--strict")
    assert result.exit_code == 1
    assert "no back end takes 1 node: 3" in result.stderr


def test_stock(mixed):
    result = litelower("inspect", mixed, "--stock")
    assert result.exit_code == 0
    assert "RANDOM_UNIFORM" in result.stdout
    data = json.loads(litelower("inspect", mixed, "--stock", "--format", "json").stdout)
    assert 3 in [finding["node"] for finding in data["left_out"]]
    assert litelower("inspect", mixed, "--stock", "--strict").exit_code == 1
    assert "error[reshape-target]" in litelower("inspect", "broken.tflite", "--stock").stderr


def test_a_warning_about_many_nodes_is_told_once(demo):
    b = Builder()
    x = b.tensor([-1, -1])
    b.node("RESHAPE", [b.input([6]), b.input([2], "int32")], [x])
    for _ in range(5):
        b.node("NEG", [x], [x := b.output([-1, -1])])
    Path("dynamic.tflite").write_bytes(b.build())
    text = litelower("inspect", "dynamic.tflite").stdout
    assert text.count("warning[dynamic-shape]") == 1
    assert "the same for 5 more nodes: 1-5" in text
    assert litelower("inspect", "dynamic.tflite", "--all").stdout.count("warning[") == 6


@pytest.mark.parametrize("shape", ["3,2", "3x2", "x=3,2", "0=[3, 2]"])
def test_input_shape(demo, shape):
    b = Builder()
    b.node("NEG", [b.input([1, 2], name="x")], [b.output([1, 2])])
    Path("neg.tflite").write_bytes(b.build())
    result = litelower("inspect", "neg.tflite", "--input-shape", shape, "--format", "json")
    assert json.loads(result.stdout)["outputs"][0]["shape"] == [3, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.tflite"], "missing.tflite: No such file"),
        (["digits.tflite", "--stock", "--backends", "numpy"], "the file as it is"),
        (["."], "Is a directory"),
        (["labels.txt"], "not-tflite"),
        (["digits.tflite", "--backends", "gpu"], "unknown back end 'gpu'"),
        (["digits.tflite", "--input-shape", "1,-1"], "not a list of sizes"),
        (["digits.tflite", "--input-shape", "nose=1"], "no input 'nose'"),
        (["digits.tflite", "-o", "digits.tflite"], "is an input"),
        (["digits.tflite", "-o", "nowhere/plan.txt"], "nowhere/plan.txt: No such file"),
    ],
)
def test_bad_usage(demo, arguments, message):
    before = Path("digits.tflite").read_bytes()
    result = litelower("inspect", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert Path("digits.tflite").read_bytes() == before


def test_spans():
    assert spans([7, 0, 1, 2, 9, 10]) == "0-2, 7, 9-10"
    assert spans([0, 2, 4], most=2) == "0, 2, ..."

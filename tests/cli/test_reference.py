"""`ops`, `explain` and `demo`."""

import json
import re

import pytest

from litelower_lowering.ir.definition import operators
from support.cli import litelower


def test_ops_lists_every_definition_with_its_back_ends():
    entries = json.loads(litelower("ops", "--format", "json").stdout)
    backends = {entry["op"]: entry["backends"] for entry in entries}
    assert set(backends) == {name for name, _ in operators()}
    assert backends["CONV_2D"] == ["jit", "xnnpack", "numpy"]
    assert backends["UNIQUE"] == ["numpy"]


def test_ops_filters_by_name():
    text = litelower("ops", "conv_2d").stdout
    assert "DEPTHWISE_CONV_2D" in text
    assert "RESHAPE" not in text
    assert litelower("ops", "teleport").exit_code == 1


@pytest.mark.parametrize("code", ["reshape-target", "error[reshape-target]:", "RESHAPE_TARGET"])
def test_explain(code):
    assert litelower("explain", code).stdout.startswith("error[reshape-target]: A Reshape's target")


def test_explain_suggests_a_code():
    result = litelower("explain", "reshape-targt")
    assert result.exit_code == 2
    assert "did you mean reshape-target" in result.stderr


@pytest.mark.parametrize(("digit", "word"), [(0, "zero"), (3, "three"), (7, "seven"), (8, "eight")])
def test_demo_reads_the_digit_and_rejects_the_broken_model(digit, word):
    result = litelower("demo", "--digit", digit)
    assert result.exit_code == 0
    assert re.search(r"%\s+(\w+)", result.stdout)[1] == word
    assert re.findall(r"^\w+\[[\w-]+\]", result.stdout, re.MULTILINE) == [
        "warning[reshape-options-ignored]",
        "error[reshape-target]",
    ]


def test_demo_keeps_a_file_of_the_user(tmp_path):
    (tmp_path / "labels.txt").write_text("mine")
    assert litelower("demo", "--save", tmp_path).exit_code == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]

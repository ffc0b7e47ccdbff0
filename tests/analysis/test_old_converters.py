"""Nodes as old converters wrote them run with a warning, and give what LiteRT gives."""

import pytest

import litelower
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from support import oracle
from support.generators import cases
from support.small_models import noise


def target_in_a_row():
    b = litelower.Builder()
    inputs = [b.input([2, 6]), b.constant([[3, 4]])]
    b.node("RESHAPE", inputs, [b.output([3, 4])], "ReshapeOptions", new_shape=[3, 4])
    return b.build(), [noise(2, 6)]


def axis_kept():
    b = litelower.Builder()
    inputs = [b.input([2, 6]), b.constant(1)]
    b.node("ARG_MAX", inputs, [b.output([2, 1], "int32")], "ArgMaxOptions", output_type="INT32")
    return b.build(), [noise(2, 6)]


def placeholder_outputs():
    case = next(cases("TFLite_Detection_PostProcess", 0))
    model = read_model(case.model)
    for index in model.subgraphs[0].outputs:
        model.subgraphs[0].tensors[index].shape = (1, 1)
    return write_model(model), case.inputs


@pytest.mark.parametrize("backends", [None, ["numpy"], ["xnnpack"], []], ids=str)
@pytest.mark.parametrize("build", [target_in_a_row, axis_kept, placeholder_outputs])
def test_it_runs_as_in_litert(build, backends):
    model, inputs = build()
    assert any(d.severity == "warning" for d in litelower.inspect(model, backends).diagnostics)
    (actual,), (expected,) = (
        oracle.run_litelower(model, [inputs], backends),
        oracle.run_litert(model, [inputs], "builtin"),
    )
    for arrays in zip(actual, expected, strict=True):
        oracle.assert_matches(*arrays)

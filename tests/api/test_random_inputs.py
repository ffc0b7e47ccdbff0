import numpy as np
import pytest

from litelower import Builder, random_inputs
from support.oracle import run_litert


def test_types_shapes_and_seeds():
    b = Builder()
    types = ["float32", "int8", "uint8", "int16", "int32", "int64", "bool", "complex64"]
    b.graph.outputs = tuple(b.input([4, 25], type) for type in types)
    first, again, other = (random_inputs(b.build(), seed) for seed in (0, 0, 1))
    assert [(x.dtype.name, x.shape) for x in first] == [(type, (4, 25)) for type in types]
    assert all(map(np.array_equal, first, again))
    assert not any(map(np.array_equal, first, other))
    assert random_inputs(b.build(), input_shapes={0: [2]})[0].shape == (2,)


@pytest.mark.parametrize("rows", [1, 3, 50])
def test_indices_cover_their_table_and_stay_inside(rows):
    b = Builder()
    flat, table = b.tensor([1000], "int32"), b.constant(np.zeros((2, rows), np.float32))
    b.node("RESHAPE", [b.input([1, 1000], "int32"), b.constant([1000])], [flat])
    b.node("GATHER", [table, flat], [b.output([2, 1000])], "GatherOptions", axis=1)
    assert set(random_inputs(b.build())[0].flat) == set(range(rows))


@pytest.mark.parametrize("declared", [[3, 4], [-1, -1]])
def test_a_run_time_reshape_target_fits(declared):
    b = Builder()
    b.node("RESHAPE", [b.input([2, 6]), b.input([2], "int32")], [b.output(declared)])
    assert run_litert(b.build(), [random_inputs(b.build())])[0][0].size == 12


def test_a_logarithm_gets_positive_numbers():
    b = Builder()
    b.node("LOG", [b.input([100])], [b.output([100])])
    assert random_inputs(b.build())[0].min() > 0

"""Calibration data as `convert` reads it."""

import numpy as np
import pytest

from litelower import Preprocessing
from litelower.tools.calibration import read_calibration
from litelower_lowering.analysis.export import new_value


def read(given, shape, *most):
    return list(read_calibration(given, {"x": new_value(shape, "float32")}, Preprocessing(), *most))


def test_samples_fill_whole_batches():
    calls = read(np.arange(3).reshape(3, 1), (2, 1))
    assert [call["x"].ravel().tolist() for call in calls] == [[0, 1], [2, 0]]
    assert calls[0]["x"].dtype == np.float32


def test_every_sample_is_read_unless_there_is_a_limit():
    assert [len(read(np.zeros((1200, 1)), (1, 1), *most)) for most in ([], [500])] == [1200, 400]


def test_samples_may_carry_a_batch_axis_of_their_own(tmp_path):
    np.save(tmp_path / "samples.npy", np.zeros((5, 1, 4)))
    assert [call["x"].shape for call in read(tmp_path / "samples.npy", (-1, 4))] == [(1, 4)] * 5


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (np.zeros((5, 3)), r"is float64 \[5,3\], but must be \[samples,4\]"),
        (np.zeros((0, 4)), "must be"),
        (np.full((5, 4), np.nan), "holds NaN"),
        ({"a": np.zeros((5, 4)), "b": np.zeros((5, 4))}, "no array 'x'"),
    ],
)
def test_unusable_data_is_explained(given, words):
    with pytest.raises(ValueError, match=words):
        read(given, (-1, 4))

"""Pickles from every release open with their state, and new ones hold only plain data.

Each stored file holds the models of `support.small_models` after one call.
"""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest

import litelower
from litelower_lowering.backends.numpy import NumpyBackend
from support import oracle, small_models

STORED = Path(__file__).parents[1] / "stored"


class OnlyPlainData(pickle.Unpickler):
    def find_class(self, module, name):
        assert (module, name) == ("litelower.loading", "_unpickle")
        return super().find_class(module, name)


@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("version", ["unversioned", "v1"])
def test_a_stored_pickle_opens_with_its_state(version, is_saved_again):
    models = pickle.loads((STORED / f"models_{version}.pickle").read_bytes())
    if is_saved_again:
        models = OnlyPlainData(io.BytesIO(pickle.dumps(models))).load()

    x = np.float32([[1, 2, 3, 4]])
    (first,), (second,) = oracle.run_litert(small_models.recurrent(), [[x], [x]])
    assert np.abs(first - second).max() > 1e-3
    oracle.assert_matches(models["recurrent"](x)[0], second)
    models["recurrent"].reset()
    oracle.assert_matches(models["recurrent"](x)[0], first)
    assert models["recurrent"].executor.runtime.threads == 2

    assert models["read"]()[0].tolist() == [15]
    assert models["accumulator"]([1.0])[0].tolist() == [16]
    assert models["accumulator"].report.backends == ("numpy",)
    models["read"].reset()
    assert models["read"]()[0].tolist() == [10]

    assert models["vocabulary"](["emu", "yak"])[0].tolist() == [8, -1]


def test_a_built_in_instance_goes_by_its_name():
    content = pickle.dumps(litelower.load(small_models.dense(), [NumpyBackend()]))
    assert OnlyPlainData(io.BytesIO(content)).load().report.backends == ("numpy",)


def test_a_later_format_is_refused():
    restore, (saved,) = litelower.load(small_models.dense(), ["numpy"]).__reduce__()
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        restore(saved | {"format_version": 2})

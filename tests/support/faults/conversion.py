"""Models that `convert` refuses."""

from pathlib import Path
from subprocess import CompletedProcess
from unittest import mock

import litelower
from support.faults import fault


@fault("ambiguous-batch", node=1)
def batch_is_merged_into_an_inner_axis(b):
    swapped = b.tensor([4, 1, 6])
    b.node("TRANSPOSE", [b.input([1, 4, 6]), b.constant([1, 0, 2])], [swapped])
    b.node("RESHAPE", [swapped, b.constant([4, 6])], [b.output([4, 6])])
    litelower.convert(b.build(), batch=2)


@fault("conversion-mismatch", node=None)
def batch_is_summed_over(b):
    b.node("SUM", [b.input([1, 6]), b.constant([0])], [b.output([6])], "ReducerOptions")
    litelower.convert(b.build(), batch=2)


@fault("tensorflow-failed", node=None)
def tensorflow_crashes(b):
    with (
        mock.patch("litelower.converter.job.find_spec"),
        mock.patch.object(Path, "exists"),
        mock.patch("subprocess.run", return_value=CompletedProcess([], -11, b"", b"")),
    ):
        litelower.convert("model.keras")

"""Files that cannot be read whole, and models that `convert` refuses."""

from unittest import mock

import numpy as np

import litelower
from litelower_lowering.litert.child import ChildFailed
from support import raw_models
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
        mock.patch("litelower.tools.convert.worker.check_source"),
        mock.patch(
            "litelower_lowering.litert.child.call", side_effect=ChildFailed("crashed with SIGSEGV")
        ),
    ):
        litelower.convert("model.keras")


@fault("external-weights", node=None)
def external_weights_without_a_path(b):
    return raw_models.pack(raw_models.external_adder())


@fault("unknown-field")
def buffer_of_a_newer_schema(b):
    return raw_models.pack_with_newer_field(raw_models.adder(), "Buffer")


@fault("unknown-model-field", node=None)
def model_of_a_newer_schema(b):
    return raw_models.pack_with_newer_field(raw_models.adder(), "Model")


@fault("float-layer")
def layer_without_an_integer_form(b):
    b.node("SIN", [b.input([1, 4])], [b.output([1, 4])])
    with (  # the row also runs where the quantizer is not installed
        mock.patch("litelower.tools.convert.require"),
        mock.patch("litelower.tools.convert.quantize.precisions.supports", return_value=False),
    ):
        litelower.convert(b.build(), quantize="int8", calibration=np.eye(2, 4), target="micro")

from unittest import mock

import litelower
from litelower_lowering.backends.jit import targets
from support.faults import fault


@fault("jit-operator", backends=["jit", "numpy"])
def jit_has_no_sparse_to_dense(b):
    inputs = [b.input([2], "int32"), b.constant([5]), b.input([2]), b.constant(0.0)]
    b.node("SPARSE_TO_DENSE", inputs, [b.output([5])], "SparseToDenseOptions")


@fault("jit-limit", backends=["jit", "numpy"])
def jit_has_no_mean_of_integers(b):
    b.node(
        "MEAN", [b.input([3], "int32"), b.constant(0)], [b.output([], "int32")], "ReducerOptions"
    )


@fault("jit-processor")
def jit_on_another_processor(b):
    b.node("RELU", [b.input([3])], [b.output([3])])
    with mock.patch.object(targets, "host_target", lambda: None):
        return litelower.inspect(b.build(), ["jit", "numpy"])


@fault("faster-elsewhere")
def a_small_node_is_faster_on_the_host(b):
    b.node("CUMSUM", [b.input([5]), b.input([], "int32")], [b.output([5])], "CumsumOptions")
    return litelower.inspect(b.build())

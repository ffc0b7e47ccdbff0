from unittest import mock

import litelower
from litelower_lowering.backends.jit import targets
from support.faults import fault


@fault("jit-operator", backends=["jit", "numpy"])
def jit_has_no_top_k(b):
    b.node("TOPK_V2", [b.input([5]), b.constant(2)], [b.output([2]), b.output([2], "int32")])


@fault("jit-limit", backends=["jit", "numpy"])
def jit_divides_integers_by_constants(b):
    b.node("DIV", [b.input([3], "int32"), b.input([3], "int32")], [b.output([3], "int32")])


@fault("jit-processor")
def jit_on_another_processor(b):
    b.node("RELU", [b.input([3])], [b.output([3])])
    with mock.patch.object(targets, "host_target", lambda: None):
        return litelower.inspect(b.build(), ["jit", "numpy"])


@fault("faster-elsewhere")
def a_small_node_is_faster_on_the_host(b):
    b.node("CUMSUM", [b.input([5]), b.constant(0)], [b.output([5])], "CumsumOptions")
    return litelower.inspect(b.build())

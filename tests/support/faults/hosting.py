"""Refusals by XNNPACK and the host, and faults in how a model is called."""

import numpy as np

import litelower
from litelower import custom
from support import small_models
from support.faults import fault

XNNPACK = ("xnnpack",)


@fault("xnnpack-limit", backends=XNNPACK)
def xnnpack_softmax_beta(b):
    b.node("SOFTMAX", [b.input([2, 3])], [b.output([2, 3])], "SoftmaxOptions", beta=0.5)


@fault("xnnpack-limit", backends=XNNPACK)
def xnnpack_integer_add(b):
    x = b.input([2], "int32")
    b.node("ADD", [x, x], [b.output([2], "int32")])


@fault("xnnpack-hazard", node=1, backends=XNNPACK)
def xnnpack_transpose_into_product(b):
    return small_models.transpose_into_product()


@fault("backend-limit")
def a_back_end_of_the_users_refuses(b):
    class Idle(custom.Backend):
        name = "idle"

        def lower(self, step):
            return None

    b.node("ABS", [b.input([2])], [b.output([2])])
    return litelower.inspect(b.build(), [Idle(), "numpy"])


@fault("no-kernel")
def host_lacks_flex(b):
    b.custom("FlexErf", [b.input([2])], [b.output([2])])


@fault("no-kernel")
def host_lacks_builtin(b):
    b.node("STABLEHLO_COSINE", [b.input([2])], [b.output([2])])


@fault("no-kernel")
def flex_list_of_an_open_loop(b):
    b.custom("FlexTensorListReserve", [b.constant([2]), b.constant(3)], [b.output([], "variant")])


@fault("no-kernel")
def flex_twin_of_a_builtin(b):
    x = b.input([2], "float64")
    b.custom("FlexAddV2", [x, x], [b.output([2], "float64")])


@fault("no-kernel")
def flex_without_a_builtin(b):
    b.custom("FlexMatrixInverse", [b.input([2, 2])], [b.output([2, 2])])


@fault("no-kernel")
def custom_operator_of_another_library(b):
    b.custom("Landmarks2TransformMatrix", [b.input([2])], [b.output([2])])


def _compiled(op):
    def make(b):
        program, scratch = b.constant(np.ones(8, np.uint8)), b.tensor([64], "uint8")
        b.custom(op, [program, scratch, b.input([4], "int8")], [b.output([4], "int8")], b"\1")

    return make


for _op in ("edgetpu-custom-op", "ethos-u", "DISPATCH_OP"):
    fault("no-kernel", name=f"compiled_into_{_op.lower().replace('-', '_')}")(_compiled(_op))


@fault("host-failed")
def host_gives_another_shape(b):
    b.node("RANDOM_UNIFORM", [b.input([1], "int32")], [b.output([1])], "RandomOptions")
    litelower.load(b.build())(np.array([3], np.int32))


@fault("table-access", node=1)
def table_never_filled(b):
    handle = b.tensor([1], "resource")
    b.node("HASHTABLE", [], [handle], "HashtableOptions", key_dtype=5, value_dtype=4)
    inputs = [handle, b.input([1], "string"), b.constant([0], "int64")]
    b.node("HASHTABLE_FIND", inputs, [b.output([1], "int64")])
    litelower.load(b.build())(np.array([b"cat"]))


@fault("not-delegated")
def fallback_is_off(b):
    b.node("CUMSUM", [b.input([3]), b.constant(0)], [b.output([3])], "CumsumOptions")
    litelower.load(b.build(), XNNPACK, fallback=False)


@fault("bad-signature", node=None)
def signature_names_a_stray_tensor(b):
    b.node("ABS", [b.input([2])], [b.output([2])])
    b.signature("main")
    b.model.signatures[0].inputs["other"] = 1


@fault("left-to-host")
def delegate_leaves_strings(b):
    x = b.input([2, 1], "string")
    b.node("RESHAPE", [x, b.constant([2])], [b.output([2], "string")])
    return litelower.Delegate(b.build(), ["numpy"]).report

"""The public way to define an operator, and the custom operators that ship."""

import struct
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

import litelower
from litelower import custom
from litelower_lowering.ir.definition import operators
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from support.generators import cases

X = np.float32([[1, -2, 3]])


@pytest.fixture(autouse=True)
def restored_operators():
    with mock.patch.dict(operators()):
        yield


def model(name="Mine", options=b"", shape=(1, 3), constant=False):
    b = litelower.Builder()
    b.custom(name, [b.constant(X) if constant else b.input(X.shape)], [b.output(shape)], options)
    return b.build()


def define(**methods):
    methods.setdefault("kernel", lambda self, step, runtime: np.negative)
    custom.operator("Mine", custom.Operand("input", ["float32"]))(
        type("Mine", (custom.Op,), methods)
    )


def test_a_registered_operator_is_validated_run_and_folded():
    assert litelower.inspect(model()).nodes[0].status != "delegated"

    @custom.operator("Mine", custom.Operand("input", ["float32"], rank=2))
    @dataclass(frozen=True)
    class Repeat(custom.Op):
        times: int

        @classmethod
        def parse(cls, step):
            return cls(custom.CustomOptions(step).integer("times"))

        def infer(self, step):
            rows, columns = step.input().shape
            return [custom.Result([np.int64(rows * self.times), columns], "float32")]

        def kernel(self, step, runtime):
            return lambda x: x.repeat(self.times, 0)

    good = model(options={"times": 2}, shape=(2, 3))
    assert litelower.inspect(good).nodes[0].backend == "numpy"
    np.testing.assert_array_equal(litelower.load(good)(X)[0], [X[0], X[0]])
    folded = model(options={"times": 1}, constant=True)
    assert litelower.inspect(folded).nodes[0].status == "folded"
    # Converters cannot infer a custom operator's output, so its declared shape is only a hint.
    guessed = model(options={"times": 3})
    findings = litelower.inspect(guessed, ["numpy"]).diagnostics
    assert [finding.code for finding in findings] == ["declared-shape-ignored"]
    np.testing.assert_array_equal(litelower.load(guessed)(X)[0], X.repeat(3, 0))


def test_a_shape_that_depends_on_the_data_makes_the_node_dynamic():
    define(
        infer=lambda self, step: [custom.Result(None, "float32")],
        kernel=lambda self, step, runtime: lambda x: x[x > 0],
    )
    assert litelower.inspect(model()).nodes[0].status == "dynamic"
    assert litelower.load(model())(X)[0].tolist() == [1, 3]


def test_a_shipped_operator_can_be_replaced():
    @custom.operator("FastGelu", custom.Operand("input"))
    class Identity(custom.Op):
        def kernel(self, step, runtime):
            return lambda x: x

    np.testing.assert_array_equal(litelower.load(model("FastGelu"))(X)[0], X)


def kernel(function):
    return {"kernel": lambda self, step, runtime: function}


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"parse": classmethod(lambda cls, step: None)}, "parse method returned NoneType"),
        ({"parse": classmethod(lambda cls, step: {}["size"])}, "parse method raised KeyError"),
        ({"infer": lambda self, step: 1 / 0}, r"ZeroDivisionError at .*test_custom_operators.py:"),
        ({"infer": lambda self, step: None}, "shape rule returned None"),
        ({"infer": lambda self, step: custom.Result((1, 3), "float32")}, "a list with a Result"),
        ({"infer": lambda self, step: [((1, -3), "float32")]}, "no negative size"),
        ({"infer": lambda self, step: [((1, 3.0), "float32")]}, "shape rule returned"),
        ({"infer": lambda self, step: [((1, 3), np.float32)]}, "shape rule returned"),
        ({"kernel": lambda self, step: None}, "kernel method raised TypeError"),
        (kernel(None), "must return a function"),
        (kernel(lambda x: x[5]), "kernel raised IndexError"),
        (kernel(lambda x: None), "returned NoneType, but must return an array"),
        (kernel(lambda x: (x, x)), "returned 2 results, but must return 1"),
        (kernel(lambda x: x.T), r"returned float32 \[3,1\], but must return float32 \[1,3\]"),
        (kernel(lambda x: np.negative(x, out=x)), "read-only"),
    ],
)
def test_a_faulty_definition_gives_a_diagnostic_at_its_node(methods, message, constant):
    define(**methods)
    with pytest.raises(litelower.ModelError, match=message) as caught:
        litelower.load(model(constant=constant))(*([] if constant else [X.copy()]))
    assert [(d.code, d.node) for d in caught.value.diagnostics] == [("custom-definition", 0)]


def test_registration_refuses_what_is_no_definition():
    with pytest.raises(TypeError, match="an Operand for each input"):
        custom.operator("Mine", "input")
    with pytest.raises(ValueError, match="must be a list such as"):
        custom.operator("Mine", custom.Operand("input", "float32"))
    with pytest.raises(TypeError, match="with a kernel method"):
        custom.operator("Mine")(type("Mine", (custom.Op,), {}))


@pytest.mark.parametrize(
    "op", ["MaxpoolWithMask", "MaxPool3D", "Convolution2DTransposeBias", "MaxUnpooling2D"]
)
def test_corrupt_options_give_a_diagnostic_or_another_valid_node(op):
    (case,), refused = cases(op, 0), 0
    parsed = read_model(case.model)
    node = parsed.subgraphs[0].nodes[-1]
    raw = bytes(node.custom_options)
    variants = [raw[:end] for end in range(0, len(raw), 3)]
    variants += [
        raw[:i] + byte + raw[i + 1 :] for i in range(len(raw)) for byte in (b"\0", b"\xff")
    ]
    for node.custom_options in variants:
        try:
            litelower.load(write_model(parsed), ["numpy"])(*case.inputs)
        except litelower.ModelError as error:
            assert error.diagnostics[0].op == op
            refused += 1
    assert refused > len(variants) / 4


@pytest.mark.parametrize("op", ["BiasGelu", "FastGelu"])
@pytest.mark.parametrize("shape", [(0,), (2, 0)])
def test_an_empty_input_with_an_empty_bias_is_a_no_op(op, shape):
    b = litelower.Builder()
    b.custom(op, [b.input(shape), b.input([0])], [b.output(shape)])
    assert litelower.inspect(b.build()).nodes[0].status == "folded"
    inputs = np.zeros(shape, np.float32), np.zeros(0, np.float32)
    assert litelower.load(b.build())(*inputs)[0].shape == shape


def test_unpooling_by_int32_positions_counts_through_the_image():
    b = litelower.Builder()
    inputs = [b.input([1, 1, 2, 1]), b.constant([[[[4], [3]]]])]
    options = struct.pack("<6i", 1, 2, 2, 2, 2, 0)
    b.custom("MaxUnpooling2D", inputs, [b.output([1, 2, 4, 1])], options)
    (result,) = litelower.load(b.build())(np.float32([7, 9]).reshape(1, 1, 2, 1))
    assert result.squeeze().tolist() == [[0, 0, 0, 9], [7, 0, 0, 0]]

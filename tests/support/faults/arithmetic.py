"""Faults in elementwise operators, layers and custom operators."""

import struct
from unittest import mock

import numpy as np
from flatbuffers import flexbuffers

import litelower
from litelower import custom
from litelower_lowering.ir.definition import operators
from support.faults import fault

INT8 = {"type": "int8", "scale": 0.5}
UNIT_STRIDES = {"stride_h": 1, "stride_w": 1}


def call(b, *arrays):
    litelower.load(b.build(), ["numpy"])(*arrays)


def ones(b, shape, type="float32", **details):
    return b.constant(np.ones(shape), type, **details)


@fault("operand-shape")
def add_no_broadcast(b):
    b.node("ADD", [b.input([2, 8]), b.input([5])], [b.output([2, 8])])


def add(b, activation):
    inputs = [b.input([2]), b.input([2])]
    b.node("ADD", inputs, [b.output([2])], "AddOptions", fused_activation_function=activation)


fault("option-enum", name="add_unknown_activation")(lambda b: add(b, 99))
fault("option-enum", name="add_fused_tanh")(lambda b: add(b, "TANH"))


@fault("quantization")
def add_int16_with_zero_point(b):
    x = b.input([2], "int16", scale=0.5, zero_point=3)
    b.node("ADD", [x, x], [b.output([2], "int16", scale=0.5)])


@fault("operand-shape")
def add_n_shapes_differ(b):
    b.node("ADD_N", [b.input([2, 3]), b.input([3])], [b.output([2, 3])])


@fault("operand-shape")
def prelu_slope_too_large(b):
    b.node("PRELU", [b.input([1, 3]), ones(b, [2, 3])], [b.output([1, 3])])


@fault("operand-shape")
def select_condition_shape(b):
    b.node("SELECT", [b.input([3], "bool"), b.input([2, 3]), b.input([2, 3])], [b.output([2, 3])])


@fault("arithmetic-domain")
def divide_by_zero(b):
    b.node("DIV", [b.input([2], "int32"), b.input([2], "int32")], [b.output([2], "int32")])
    call(b, np.int32([4, 5]), np.int32([2, 0]))


@fault("arithmetic-domain")
def constant_negative_power(b):
    b.node("POW", [b.constant([2]), b.constant([-1])], [b.output([1], "int32")])


@fault("arithmetic-domain")
def quantized_negative_root(b):
    b.node("SQRT", [b.input([1], **INT8)], [b.output([1], **INT8)])
    call(b, np.int8([-1]))


@fault("scales-ignored")
def maximum_with_two_scales(b):
    inputs = [b.input([2], **INT8), b.input([2], "int8", scale=2)]
    b.node("MAXIMUM", inputs, [b.output([2], **INT8)])


@fault("option-value")
def leaky_relu_nan_slope(b):
    b.node("LEAKY_RELU", [b.input([2])], [b.output([2])], "LeakyReluOptions", alpha=np.nan)


@fault("option-value")
def fake_quant_no_bits(b):
    b.node("FAKE_QUANT", [b.input([2])], [b.output([2])], "FakeQuantOptions", max=1, num_bits=0)


@fault("output-type")
def quantize_to_float(b):
    b.node("QUANTIZE", [b.input([2])], [b.output([2])])


@fault("quantization")
def softmax_output_scale(b):
    b.node("SOFTMAX", [b.input([4], **INT8)], [b.output([4], **INT8)], "SoftmaxOptions", beta=1)


def pool(shape=(1, 12, 12, 4), result=(1, 6, 6, 4), type="float32", **changes):
    def make(b):
        fields = {"filter_height": 3, "filter_width": 3, "stride_h": 2, "stride_w": 2} | changes
        b.node("MAX_POOL_2D", [b.input(shape)], [b.output(result, type)], "Pool2DOptions", **fields)

    return make


fault("operand-rank", name="pool_rank3_input")(pool([1, 12, 4]))
fault("operand-rank", name="pool_rank6_input")(pool([1, 4, 4, 4, 4, 2]))
fault("output-shape", name="pool_output_channels")(pool(result=[1, 6, 6, 5]))
fault("output-shape", name="pool_output_width")(pool(result=[1, 6, 5, 4]))
fault("output-type", name="pool_output_type")(pool(type="int32"))
fault("window", name="pool_zero_stride")(pool(stride_w=0))
fault("window", name="pool_zero_window")(pool(filter_height=0, filter_width=0))
fault("window", name="pool_window_too_large")(pool(filter_height=40, padding="VALID"))


def conv(b, weights=(6, 3, 3, 4), biases=6, options=("Conv2DOptions", UNIT_STRIDES)):
    inputs = [b.input([1, 4, 4, 4]), ones(b, weights), ones(b, [biases])]
    b.node("CONV_2D", inputs, [b.output([1, 4, 4, 6])], options[0], **options[1])


fault("operand-shape", name="conv_channel_mismatch")(lambda b: conv(b, (6, 3, 3, 3)))
fault("operand-shape", name="conv_groups_and_filters")(lambda b: conv(b, (6, 3, 3, 1)))
fault("operand-shape", name="conv_bias_length")(lambda b: conv(b, biases=5))
fault("options-table", name="conv_other_options")(lambda b: conv(b, options=("ReshapeOptions", {})))


def quantized_conv(b, output_scale=0.5, type="int8", **weighting):
    inputs = [b.input([1, 4, 4, 4], **INT8), ones(b, [8, 1, 1, 4], type, **weighting)]
    output = b.output([1, 4, 4, 8], "int8", scale=output_scale)
    b.node("CONV_2D", inputs, [output], "Conv2DOptions", **UNIT_STRIDES)


fault("quantization", name="conv_zero_output_scale")(lambda b: quantized_conv(b, 0, scale=1))
fault("quantization", name="conv_scale_count")(lambda b: quantized_conv(b, scale=[1, 1, 1]))
fault("quantization", name="conv_scale_axis")(lambda b: quantized_conv(b, scale=[1] * 4, axis=3))
fault("quantization", name="conv_asymmetric")(lambda b: quantized_conv(b, scale=1, zero_point=2))
fault("operand-type", name="conv_float_weights")(lambda b: quantized_conv(b, type="float32"))


@fault("operand-shape")
def depthwise_filter_batch(b):
    inputs = [b.input([1, 4, 4, 4]), ones(b, [2, 1, 1, 4])]
    output = b.output([1, 4, 4, 4])
    b.node("DEPTHWISE_CONV_2D", inputs, [output], "DepthwiseConv2DOptions", **UNIT_STRIDES)


def transpose_conv(b, target):
    inputs = [b.constant(target), ones(b, [2, 3, 3, 4]), b.input([1, 4, 4, 4])]
    b.node("TRANSPOSE_CONV", inputs, [b.output(target)], "TransposeConvOptions", **UNIT_STRIDES)


fault("operand-shape", name="transpose_conv_size")(lambda b: transpose_conv(b, [1, 9, 4, 2]))
fault("operand-shape", name="transpose_conv_channels")(lambda b: transpose_conv(b, [1, 4, 4, 3]))


@fault("operand-shape")
def dense_ragged_input(b):
    b.node("FULLY_CONNECTED", [b.input([2, 5]), ones(b, [3, 4])], [b.output([2, 3])])


@fault("quantization")
def dense_bias_scale(b):
    inputs = [b.input([1, 4], **INT8), ones(b, [3, 4], **INT8), ones(b, [3], "int32", scale=1)]
    b.node("FULLY_CONNECTED", inputs, [b.output([1, 3], **INT8)])


@fault("operand-shape")
def matmul_depths_differ(b):
    b.node("BATCH_MATMUL", [b.input([2, 5]), b.input([4, 3])], [b.output([2, 3])])


def masked_pool(shape, options, mask=None):
    def make(b):
        inputs = [b.input(shape), b.input(mask or shape, "int32")]
        b.custom("MaxpoolWithMask", inputs, [b.output(shape)], options)

    return make


for _name, (_code, *_arguments) in {
    "kernel_rank_too_low": ("window-rank", [1, 1, 4, 4], {"kernel_shape": [2]}),
    "kernel_rank_too_high": ("window-rank", [1, 1, 4], {"kernel_shape": [2, 2]}),
    "no_spatial_axis": ("spatial-rank", [1, 4], {"kernel_shape": [2]}),
    "four_spatial_axes": ("spatial-rank", [1, 1, 2, 2, 2, 2], {"kernel_shape": [1] * 4}),
    "large_pads": ("window", [1, 1, 4], {"kernel_shape": [2], "pads": [2, 0]}),
    "mask_shape": ("operand-shape", [1, 1, 4], {"kernel_shape": [1]}, [1, 1, 3]),
    "missing_option": ("custom-options", [1, 1, 4], {}),
    "option_of_wrong_kind": ("custom-options", [1, 1, 4], {"kernel_shape": "two"}),
    "unknown_padding": ("custom-options", [1, 1, 4], {"kernel_shape": [1], "auto_pad": "FULL"}),
    "corrupt_options": ("custom-options", [1, 1, 4], b"\xff\x24\x01"),
}.items():
    fault(_code, name=f"masked_pool_{_name}")(masked_pool(*_arguments))


@fault("operand-shape")
def bias_gelu_bias_length(b):
    b.custom("BiasGelu", [b.input([2, 0]), b.input([3])], [b.output([2, 0])])


def unpool(b, options):
    inputs = [b.input([1, 1, 1, 1]), b.input([1, 1, 1, 1])]
    b.custom("MaxUnpooling2D", inputs, [b.output([1, 2, 2, 1])], options)


fault("custom-options", name="unpool_short_options")(lambda b: unpool(b, b"\x01\x00"))


@fault("index-range")
def unpool_position_outside(b):
    unpool(b, struct.pack("<6i", 2, 2, 2, 2, 2, 0))
    call(b, np.ones([1] * 4, np.float32), np.full([1] * 4, 4, np.int32).view(np.float32))


@fault("custom-definition")
def custom_kernel_of_wrong_type(b):
    with mock.patch.dict(operators()):

        @custom.operator("Widens", custom.Operand("input"))
        class Widens(custom.Op):
            def kernel(self, step, runtime):
                return lambda x: x.astype(np.float64)

        b.custom("Widens", [b.input([2])], [b.output([2])])
        call(b, np.float32([1, 2]))


@fault("unread-option")
def dense_with_a_quantization_recipe(b):
    inputs = [b.input([1, 32]), b.constant(np.ones((2, 32)), "int2", scale=[0.1, 0.2]), None]
    recipe = flexbuffers.Dumps({"spec": "cint2_fp32_int4_e8m0_drq", "act_dilation": 0.0})
    output = b.output([1, 2])
    b.node("FULLY_CONNECTED", inputs, [output], "FullyConnectedOptions", quant_spec=tuple(recipe))


@fault("quantization")
def dense_with_a_subnormal_output_scale(b):
    inputs = [
        b.input([1, 2], "int8", scale=0.00323),
        b.constant([[1, 2]], "int8", scale=0.000291),
        b.constant([1], "int32", scale=9.3993e-07),
    ]
    output = b.output([1, 1], "int8", scale=4.6e-41)
    b.node("FULLY_CONNECTED", inputs, [output], "FullyConnectedOptions")

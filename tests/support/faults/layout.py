"""Faults in operators that move, select and reduce elements. Most are one row of a table."""

# ruff: noqa: E501

import numpy as np

import litelower
from support.faults import fault


class In(tuple):
    """An input by its shape, where a list or a number is a constant."""

    def __new__(cls, *shape):
        return super().__new__(cls, shape)


def row(code, name, op, inputs, options=None, outputs=("float32",), **fields):
    @fault(code, name=name)
    def make(b):
        indices = [b.input(each) if isinstance(each, In) else b.constant(each) for each in inputs]
        table = options and f"{options}Options"
        b.node(op, indices, [b.output(None, kind) for kind in outputs], table, **fields)


X, IMAGE, TWO = In(2, 3, 4), In(1, 4, 6, 3), ("float32",) * 2
ONE_BY_ONE = [[0, 0, 0], [1, 1, 1], [1, 1, 1]]
BOXES = [In(5, 4), In(5), 3, 0.5, 0.1]

# fmt: off
row("reshape-target", "reshape_tensor_wrong_count", "RESHAPE", [X, [5, 5]], "Reshape", new_shape=[24])
row("reshape-target", "reshape_two_wildcards", "RESHAPE", [X, [-1, -1]])
row("reshape-target", "reshape_negative_dims", "RESHAPE", [X, [-4, -6]])
row("reshape-target", "reshape_options_nine_dims", "RESHAPE", [X], "Reshape", new_shape=[1] * 8 + [24])
row("reshape-options-ignored", "reshape_options_disagree", "RESHAPE", [X, [4, 6]], "Reshape", new_shape=[6, 4])
row("operand-rank", "reshape_target_not_1d", "RESHAPE", [X, [[2, 3], [2, 2]]])
row("reshape-target-row", "reshape_target_in_a_row", "RESHAPE", [X, [[4, 6]]], "Reshape", new_shape=[4, -1])
row("operand-rank", "reshape_row_against_its_options", "RESHAPE", [X, [[4, 6]]], "Reshape", new_shape=[6, 4])
row("options-table", "reshape_no_target", "RESHAPE", [X])
row("option-value", "squeeze_of_a_long_axis", "SQUEEZE", [X], "Squeeze", squeeze_dims=[1])
row("axis-range", "expand_dims_axis", "EXPAND_DIMS", [X, 4])
row("operand-shape", "bitcast_last_axis", "BITCAST", [X], outputs=["int64"])
row("option-value", "shape_of_floats", "SHAPE", [X], "Shape", out_type="float32")

row("index-range", "slice_past_the_end", "SLICE", [X, [0, 2, 0], [2, 2, 4]])
row("operand-value", "slice_negative_size", "SLICE", [X, [0, 0, 0], [2, -2, 4]])
row("operand-shape", "slice_begin_length", "SLICE", [X, [0, 0], [2, 2, 4]])
row("operand-value", "strided_slice_zero_stride", "STRIDED_SLICE", [X, [0], [1], [0]])
row("operand-shape", "strided_slice_too_many_axes", "STRIDED_SLICE", [In(2), *ONE_BY_ONE])
row("option-value", "strided_slice_two_ellipses", "STRIDED_SLICE", [X, *ONE_BY_ONE], "StridedSlice", ellipsis_mask=3)
row("index-range", "strided_slice_missing_element", "STRIDED_SLICE", [X, [2], [3], [1]], "StridedSlice", shrink_axis_mask=1)
row("operand-shape", "update_larger_than_its_target", "DYNAMIC_UPDATE_SLICE", [In(2), In(3), [0]])

row("operand-shape", "concatenation_shapes_differ", "CONCATENATION", [X, In(2, 5, 4)], "Concatenation")
row("option-value", "concatenation_activation", "CONCATENATION", [X, X], "Concatenation", fused_activation_function="relu")
row("option-value", "pack_count", "PACK", [X, X], "Pack", values_count=3)
row("operand-shape", "split_unevenly", "SPLIT", [1, X], "Split", TWO, num_splits=2)
row("operand-value", "split_sizes_sum", "SPLIT_V", [X, [1, 1], 1], "SplitV", TWO, num_splits=2)
row("operand-value", "split_two_wildcards", "SPLIT_V", [X, [-1, -1], 1], "SplitV", TWO, num_splits=2)
row("operand-shape", "unpack_count", "UNPACK", [X], "Unpack", TWO, num=2, axis=1)

row("operand-value", "pad_negative", "PAD", [In(4), [[-1, 0]]])
row("operand-shape", "pad_rows", "PAD", [X, [[1, 1]]])
row("operand-shape", "pad_fill_not_single", "PADV2", [In(4), [[1, 1]], [1.0, 2.0]])
row("operand-value", "mirror_pad_too_wide", "MIRROR_PAD", [In(3), [[3, 0]]], "MirrorPad")
row("operand-value", "dilation_of_zero", "DILATE", [In(3), [0], 0.0])
row("operand-value", "transpose_repeats_an_axis", "TRANSPOSE", [X, [0, 1, 1]])
row("limit-exceeded", "tile_to_a_terabyte", "TILE", [X, [2**12] * 3])
row("operand-value", "broadcast_mismatch", "BROADCAST_TO", [X, [2, 6, 4]])
row("operand-value", "broadcast_args_mismatch", "BROADCAST_ARGS", [[2, 3], [4]], outputs=["int32"])
row("option-value", "space_to_depth_zero_block", "SPACE_TO_DEPTH", [IMAGE], "SpaceToDepth")
row("option-value", "depth_to_space_remainder", "DEPTH_TO_SPACE", [IMAGE], "DepthToSpace", block_size=2)
row("operand-value", "space_to_batch_remainder", "SPACE_TO_BATCH_ND", [X, [2], [[0, 0]]])
row("operand-value", "batch_to_space_remainder", "BATCH_TO_SPACE_ND", [X, [3], [[0, 0]]])
row("operand-value", "batch_to_space_crops_everything", "BATCH_TO_SPACE_ND", [X, [2], [[4, 4]]])
row("operand-value", "reverse_repeats_an_axis", "REVERSE_V2", [X, [0, -3]])
row("option-value", "reverse_sequence_one_axis", "REVERSE_SEQUENCE", [X, [1, 1]], "ReverseSequence")
row("operand-value", "resize_to_nothing", "RESIZE_BILINEAR", [IMAGE, [0, 4]], "ResizeBilinear")
row("operand-shape", "resize_of_nothing", "RESIZE_NEAREST_NEIGHBOR", [In(1, 0, 2, 1), [4, 4]])
row("option-value", "resize_contradiction", "RESIZE_BILINEAR", [IMAGE, [2, 2]], "ResizeBilinear", align_corners=True, half_pixel_centers=True)

row("index-range", "gather_constant_index", "GATHER", [X, [0, 2]], "Gather")
row("option-value", "gather_batch_dims", "GATHER", [X, [0, 1]], "Gather", batch_dims=1)
row("operand-shape", "gather_nd_too_deep", "GATHER_ND", [In(2), [0, 0]])
row("operand-shape", "scatter_updates_shape", "SCATTER_ND", [[[0], [1]], In(3), [4]])
row("index-range", "sparse_to_dense_index", "SPARSE_TO_DENSE", [[5], [4], 1.0, 0.0])
row("operand-value", "range_goes_the_wrong_way", "RANGE", [0.0, 5.0, -1.0])
row("operand-value", "fill_negative_size", "FILL", [[2, -3], 1.0])
row("operand-value", "one_hot_negative_depth", "ONE_HOT", [[1], -2, 1.0, 0.0], "OneHot")
row("operand-shape", "diagonal_length", "MATRIX_SET_DIAG", [X, In(2, 4)])
row("operand-value", "top_k_too_many", "TOPK_V2", [X, 5], outputs=["float32", "int32"])
row("operand-shape", "arg_max_of_nothing", "ARG_MAX", [In(2, 0), 1], "ArgMax", ["int32"], output_type="int32")
row("option-value", "bucketize_unsorted", "BUCKETIZE", [X], "Bucketize", ["int32"], boundaries=[2.0, 1.0])
row("operand-value", "fft_length", "RFFT2D", [X, [3, 4]], outputs=["complex64"])
row("operand-value", "soft_suppression_sigma", "NON_MAX_SUPPRESSION_V5", [*BOXES, -1.0], outputs=["int32", "float32", "int32"])

row("axis-range", "mean_axis_too_large", "MEAN", [IMAGE, [4]], "Reducer")
row("axis-range", "mean_axis_too_negative", "MEAN", [IMAGE, [-5]], "Reducer")
row("operand-value", "segments_unsorted", "SEGMENT_SUM", [In(3), [0, 2, 1]])
row("index-range", "segment_id_too_large", "UNSORTED_SEGMENT_SUM", [In(2), [0, 2], 2])
# fmt: on


@fault("output-shape")
def mean_output_shape(b):
    inputs = [b.input([2, 3, 4]), b.constant([0])]
    b.node("MEAN", inputs, [b.output([2, 3, 4])], "ReducerOptions", keep_dims=True)


@fault("declared-shape-ignored")
def arg_max_keeps_its_axis(b):
    inputs = [b.input([2, 3]), b.constant(1)]
    b.node("ARG_MAX", inputs, [b.output([2, 1], "int32")], "ArgMaxOptions", output_type="int32")


@fault("dynamic-shape")
def mean_runtime_axes(b):
    inputs = [b.input([2, 3]), b.input([1], "int32", name="axes")]
    b.node("MEAN", inputs, [b.output([2])], "ReducerOptions")


@fault("quantization")
def concatenation_scales_differ(b):
    parts = [b.input([2], "int8", scale=scale) for scale in (0.5, 0.25)]
    b.node("CONCATENATION", parts, [b.output([4], "int8", scale=0.5)], "ConcatenationOptions")


def call(b, *inputs):
    litelower.load(b.build(), ["numpy"])(*inputs)


@fault("index-range")
def gather_index_at_run_time(b):
    b.node("GATHER", [b.constant([1.0, 2.0]), b.input([1], "int32")], [b.output([1])])
    call(b, np.array([-1], np.int32))


@fault("index-range")
def slice_begin_at_run_time(b):
    inputs = [b.constant([1.0, 2.0, 3.0]), b.input([1], "int32"), b.constant([2])]
    b.node("SLICE", inputs, [b.output([2])])
    call(b, np.array([2], np.int32))


@fault("reshape-target")
def reshape_target_at_run_time(b):
    b.node("RESHAPE", [b.constant([1.0, 2.0, 3.0]), b.input([1], "int32")], [b.output(None)])
    call(b, np.array([2], np.int32))


def detector(b, columns=3, **changes):
    options = {f"{axis}_scale": 1.0 for axis in "yxhw"} | {"nms_iou_threshold": 0.5}
    options |= {"num_classes": 2, "max_detections": 4, "max_classes_per_detection": 1}
    inputs = [b.input([1, 9, 4]), b.input([1, 9, columns]), b.input([9, 4])]
    outputs = [b.output(None) for _ in range(4)]
    b.custom("TFLite_Detection_PostProcess", inputs, outputs, options | changes)


fault("operand-shape", name="detector_class_count")(lambda b: detector(b, columns=5))
fault("option-value", name="detector_overlap")(lambda b: detector(b, nms_iou_threshold=1.5))
fault("option-value", name="detector_count")(lambda b: detector(b, max_detections=-1))


@fault("scales-ignored")
def transpose_changes_the_scale(b):
    inputs = [b.input([2, 3], "int8", scale=0.5), b.constant([1, 0])]
    b.node("TRANSPOSE", inputs, [b.output([3, 2], "int8", scale=0.25)])

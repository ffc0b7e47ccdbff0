"""Which fields of the schema's options tables the definitions account for.

The schema comes from the installed LiteRT, so it may have fields that are newer than this list. A
node that sets such a field is left to LiteRT's own kernel.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

from litelower_models.format import schema
from litelower_models.graph import Options

_ACTIVATION = "fused_activation_function"
_WINDOW = f"padding stride_w stride_h {_ACTIVATION}"
_DILATED = f"{_WINDOW} dilation_w_factor dilation_h_factor"
_RNN = f"{_ACTIVATION} asymmetric_quantize_inputs"
_LSTM = f"{_RNN} cell_clip proj_clip"

# What `parse` methods read.
READ = {
    "AddOptions": f"{_ACTIVATION} pot_scale_int16",
    "ArgMaxOptions": "output_type",
    "ArgMinOptions": "output_type",
    "BatchMatMulOptions": "adj_x adj_y",
    "BidirectionalSequenceLSTMOptions": f"{_LSTM} time_major merge_outputs",
    "BidirectionalSequenceRNNOptions": f"{_RNN} time_major merge_outputs",
    "BucketizeOptions": "boundaries",
    "CallOnceOptions": "init_subgraph_index",
    "ConcatenationOptions": f"axis {_ACTIVATION}",
    "Conv2DOptions": f"{_DILATED} quantized_bias_type",
    "Conv3DOptions": f"{_DILATED} stride_d dilation_d_factor",
    "CumsumOptions": "exclusive reverse",
    "DepthToSpaceOptions": "block_size",
    "DepthwiseConv2DOptions": _DILATED,
    "DivOptions": _ACTIVATION,
    "FakeQuantOptions": "min max num_bits narrow_range",
    "FullyConnectedOptions": f"{_ACTIVATION} weights_format keep_num_dims",
    "GatherOptions": "axis batch_dims",
    "GeluOptions": "approximate",
    "HashtableOptions": "table_id",
    "IfOptions": "then_subgraph_index else_subgraph_index",
    "L2NormOptions": _ACTIVATION,
    "LSTMOptions": f"{_LSTM} kernel_type",
    "LeakyReluOptions": "alpha",
    "LocalResponseNormalizationOptions": "radius bias alpha beta",
    "MirrorPadOptions": "mode",
    "MulOptions": _ACTIVATION,
    "OneHotOptions": "axis",
    "PackOptions": "values_count axis",
    "Pool2DOptions": f"{_WINDOW} filter_width filter_height",
    "RNNOptions": _RNN,
    "ReducerOptions": "keep_dims",
    "ReshapeOptions": "new_shape",
    "ResizeBilinearOptions": "align_corners half_pixel_centers",
    "ResizeNearestNeighborOptions": "align_corners half_pixel_centers",
    "ReverseSequenceOptions": "seq_dim batch_dim",
    "SVDFOptions": f"{_RNN} rank",
    "SequenceRNNOptions": f"{_RNN} time_major",
    "ShapeOptions": "out_type",
    "SoftmaxOptions": "beta",
    "SpaceToDepthOptions": "block_size",
    "SplitOptions": "num_splits",
    "SplitVOptions": "num_splits",
    "SqueezeOptions": "squeeze_dims",
    "StableHLOCompositeOptions": "name decomposition_subgraph_index",
    "StridedSliceOptions": (
        "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask offset"
    ),
    "SubOptions": f"{_ACTIVATION} pot_scale_int16",
    "TransposeConvOptions": f"{_WINDOW} quantized_bias_type",
    "UnidirectionalSequenceLSTMOptions": f"{_LSTM} time_major",
    "UniqueOptions": "idx_out_type",
    "UnpackOptions": "num axis",
    "VarHandleOptions": "container shared_name",
    "WhileOptions": "cond_subgraph_index body_subgraph_index",
}

_AS_XNNPACK = "XNNPACK, whose dynamic-range arithmetic the definitions follow, never reads it"
_BY_TENSORS = "LiteRT's kernel goes by the tensors' types"
_BY_IMPORT = "a table has the types of what is imported into it"
_BY_DECOMPOSITION = "a composite means what its decomposition computes"

# What has no effect on a node's result, and why.
INERT = {
    ("BatchMatMulOptions", "asymmetric_quantize_inputs"): _AS_XNNPACK,
    ("CastOptions", "in_data_type"): _BY_TENSORS,
    ("CastOptions", "out_data_type"): _BY_TENSORS,
    ("DepthwiseConv2DOptions", "depth_multiplier"): "LiteRT's kernel takes it from the shapes",
    ("FullyConnectedOptions", "asymmetric_quantize_inputs"): _AS_XNNPACK,
    ("FullyConnectedOptions", "quantized_bias_type"): "it sizes the sums, and ours are exact",
    ("HashtableOptions", "key_dtype"): _BY_IMPORT,
    ("HashtableOptions", "value_dtype"): _BY_IMPORT,
    ("SparseToDenseOptions", "validate_indices"): "LiteRT's kernel never reads it",
    ("StableHLOCompositeOptions", "composite_attributes"): _BY_DECOMPOSITION,
    ("StableHLOCompositeOptions", "composite_attributes_format"): _BY_DECOMPOSITION,
    ("StableHLOCompositeOptions", "version"): _BY_DECOMPOSITION,
    ("UnidirectionalSequenceLSTMOptions", "diagonal_recurrent_tensors"): (
        "LiteRT's kernel goes by the rank of the recurrent weights"
    ),
}


@cache
def defaults(table: str) -> Mapping[str, Any]:
    return schema.make_options(table).fields


def unread(options: Options) -> list[str]:
    """The fields that are set, and that no definition accounts for."""
    table, read = options.table, READ.get(options.table, "").split()
    return [
        field
        for field, value in options.fields.items()
        if field not in read and (table, field) not in INERT
        if value not in (defaults(table).get(field), ())  # an empty vector says nothing
    ]

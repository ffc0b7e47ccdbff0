"""Faults in a file, in a tensor's declaration, in a graph's wiring and in a node's signature."""

import numpy as np

import litelower
from litelower_models.graph import Options, SparseDimension, Sparsity
from support.faults import fault


def relu(b, shape=(2, 8), **details):
    x = b.input(shape, **details)
    b.node("RELU", [x], [b.output(shape, **details)])
    return b.graph.tensors[x]


def add_constant(b, values):
    constant = b.constant(values)
    b.node("ADD", [b.input([2, 8]), constant], [b.output([2, 8])], "AddOptions")
    return b.graph.tensors[constant]


FOREIGN_FILES = {
    "empty_file": b"",
    "git_lfs_pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    "html_page": b"\xef\xbb\xbf\n<!DOCTYPE html><html></html>",
    "keras_archive": b"PK\x03\x04" + bytes(40),
    "hdf5_file": b"\x89HDF\r\n\x1a\n" + bytes(40),
    "gzip_archive": b"\x1f\x8b\x08" + bytes(40),
    "onnx_model": b"\x08\x09\x12\x07pytorch" + bytes(40),
    "plain_text": b"not a model at all",
}
for _name, _content in FOREIGN_FILES.items():
    fault("not-tflite", None, name=_name)(lambda b, content=_content: content)


@fault("damaged-file", None)
def truncated_file(b):
    relu(b)
    return b.build()[:64]


@fault("tensor-index")
def tensor_index_out_of_range(b):
    b.node("RESHAPE", [99, b.constant([4])], [b.output([4])])


@fault("tensor-index", None)
def graph_output_out_of_range(b):
    relu(b)
    b.graph.outputs = (7,)


@fault("data-flow")
def node_reads_its_output(b):
    y = b.output([2, 8])
    b.node("ADD", [b.input([2, 8]), y], [y], "AddOptions")


@fault("data-flow", 1)
def tensor_written_twice(b):
    x, y = b.input([3]), b.output([3])
    b.node("RELU", [x], [y])
    b.node("TANH", [x], [y])


@fault("data-flow")
def tensor_without_data_or_writer(b):
    b.node("RELU", [b.tensor([3])], [b.output([3])])


@fault("tensor-declaration")
def negative_dimension(b):
    relu(b).shape = (2, -8)


@fault("constant-size")
def constant_too_short(b):
    add_constant(b, [1.0, 2.0, 3.0]).shape = (2, 8)


@fault("constant-size")
def constant_too_long(b):
    add_constant(b, np.ones(9, np.float32)).shape = (8,)


@fault("sparse-encoding")
def sparse_index_outside_the_shape(b):
    rows = SparseDimension(
        segments=np.array([0, 1, 2], np.int32), indices=np.array([0, 8], np.int32)
    )
    tensor = add_constant(b, [1.0, 2.0])
    tensor.shape, tensor.sparsity = (2, 8), Sparsity((0, 1), (), (SparseDimension(2), rows))


@fault("quantization")
def scale_is_not_a_number(b):
    relu(b, type="int8", scale=0.5).quantization.scales[0] = np.nan


@fault("quantization")
def zero_point_outside_its_type(b):
    relu(b, type="int8", scale=0.5).quantization.zero_points[0] = 128


@fault("operand-count")
def input_missing(b):
    b.node("TRANSPOSE", [b.input([2, 3])], [b.output([3, 2])])


@fault("operand-count")
def input_left_out(b):
    b.node("TRANSPOSE", [b.input([2, 3]), None], [b.output([3, 2])])


@fault("operand-type")
def permutation_of_floats(b):
    b.node("TRANSPOSE", [b.input([2, 3]), b.constant([1.0, 0.0])], [b.output([3, 2])])


@fault("operand-type")
def joined_types_differ(b):
    parts = [b.input([2]), b.input([2], "int32")]
    b.node("CONCATENATION", parts, [b.output([4])], "ConcatenationOptions")


@fault("unsupported-type")
def rare_type_goes_to_the_host(b):
    b.node("GATHER", [b.input([3], "string"), b.constant([0])], [b.output([1], "string")])


@fault("unknown-operator")
def operator_without_a_definition(b):
    b.node("RANDOM_UNIFORM", [b.constant([2])], [b.output([2])], "RandomOptions")


@fault("options-table")
def options_of_another_operator(b):
    b.node("SQUEEZE", [b.input([1, 2])], [b.output([2])], Options("AddOptions"))


@fault("option-enum")
def unknown_mirror_mode(b):
    inputs = [b.input([3]), b.constant([[1, 1]])]
    b.node("MIRROR_PAD", inputs, [b.output([5])], "MirrorPadOptions", mode=7)


@fault("output-shape")
def wrong_shape_is_told_once(b):
    y = b.tensor([2, 9])
    b.node("RELU", [b.input([2, 8])], [y])
    b.node("ADD", [y, b.input([2, 8])], [b.output([2, 8])], "AddOptions")


@fault("output-type")
def wrong_type_is_told_once(b):
    y = b.tensor([4], "int32")
    b.node("RESHAPE", [b.input([2, 2]), b.constant([4])], [y])
    b.node("TANH", [y], [b.output([4])])


@fault("declared-shape-ignored")
def wrong_size_beside_an_open_one(b):
    b.node("RELU", [b.input([-1, 8])], [b.output([-1, 5])])


@fault("limit-exceeded", None)
def terabyte_input(b):
    b.graph.outputs = (b.input([2**19, 2**19]),)


@fault("limit-exceeded", None)
def rank_over_the_limit(b):
    b.graph.outputs = (b.input([1] * 17),)


@fault("limit-exceeded")
def huge_generated_constant(b):
    b.node("FILL", [b.constant([2**14, 2**14]), b.constant(1.0)], [b.output(None)])


@fault("limit-exceeded", 5)
def constant_that_keeps_doubling(b):
    y = b.tensor(None)
    b.node("FILL", [b.constant([2**20]), b.constant(1.0)], [y])
    for _ in range(12):
        x, y = y, b.tensor(None)
        b.node("CONCATENATION", [x, x], [y], "ConcatenationOptions")
    b.graph.outputs = (y,)


@fault("limit-exceeded", 3)
def too_many_live_tensors(b):
    x = b.input([2**30])
    for _ in range(4):
        b.node("RELU", [x], [b.output([2**30])])
    litelower.load(b.build(), ["numpy"])

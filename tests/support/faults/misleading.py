"""Nodes that are sound by themselves, and faults that the reader finds in one node."""

import struct

import numpy as np

import litelower
from support import raw_models
from support.faults import fault
from support.generators.control_flow import handle


@fault("variable-unset", node=1)
def variable_is_never_assigned(b):
    b.node("READ_VARIABLE", [handle(b, "v")], [b.output([2])])


@fault("variable-unset", node=1)
def variable_is_assigned_too_late(b):
    variable = handle(b, "v")
    b.node("READ_VARIABLE", [variable], [b.output([2])])
    b.node("ASSIGN_VARIABLE", [variable, b.input([2])], [])


@fault("variable-unset", node=1)
def table_is_never_imported(b):
    b.node("HASHTABLE", [], [table := b.tensor([1], "resource")], "HashtableOptions", table_id=3)
    inputs = [table, b.input([1], "string"), b.constant([0], "int64")]
    b.node("HASHTABLE_FIND", inputs, [b.output([1], "int64")])


@fault("variable-access", node=1)
def variable_is_assigned_by_another_signature(b):
    b.node("READ_VARIABLE", [handle(b, "v")], [b.output([2], name="y")])
    b.signature("get")
    other = b.subgraph()
    other.node("ASSIGN_VARIABLE", [handle(other, "v"), other.input([2], name="x")], [])
    other.signature("set")
    model = b.build()
    assert not litelower.inspect(model, ["numpy"]).diagnostics
    litelower.load(model, ["numpy"])()


def _scores_beside_boxes(b, type, scale):
    lowest = np.iinfo(type).min
    wide = {"scale": scale, "zero_point": lowest}
    scores = b.tensor([4, 1], type, scale=1 / 256, zero_point=lowest)
    b.node("LOGISTIC", [b.input([4, 1], type, scale=0.1)], [scores])
    if type == "int8":  # only uint8 parts may have scales of their own
        b.node("QUANTIZE", [scores], [scores := b.tensor([4, 1], type, **wide)])
    parts, joined = [b.input([4, 4], type, **wide), scores], b.output([4, 5], type, **wide)
    b.node("CONCATENATION", parts, [joined], "ConcatenationOptions", axis=1)


@fault("precision-lost", node=2)
def scores_round_to_zero_beside_boxes(b):
    _scores_beside_boxes(b, "int8", 2.5)


@fault("precision-lost", node=1)
def scores_keep_a_few_values_beside_boxes(b):
    _scores_beside_boxes(b, "uint8", 0.25)


@fault("index-range")
def gather_counts_from_the_end(b):
    b.node("GATHER", [b.input([5, 3]), b.constant([0, -1])], [b.output([2, 3])], "GatherOptions")


@fault("index-range")
def gather_nd_counts_from_the_end(b):
    b.node("GATHER_ND", [b.input([5, 3]), b.constant([[0, -2]])], [b.output([1])])


@fault("node-declaration")
def operator_code_is_missing(b):
    root = raw_models.adder()
    root.subgraphs[0].operators[0].opcodeIndex = 7
    return raw_models.pack(root)


@fault("node-declaration")
def custom_options_lie_outside_the_file(b):
    root = raw_models.adder()
    node = root.subgraphs[0].operators[0]
    node.largeCustomOptionsOffset, node.largeCustomOptionsSize = 2**30, 8
    return raw_models.pack(root)


def _with_endless(content, *elements):
    vector = struct.pack(f"<I{len(elements)}i", len(elements), *elements)
    assert content.count(vector) == 1
    return content.replace(vector, struct.pack("<I", 2**30) + vector[4:])


@fault("node-declaration")
def list_of_inputs_is_endless(b):
    x = [b.input([5]) for _ in range(4)][3]
    b.node("ADD_N", [x, x, x], [b.output([5])])
    return _with_endless(b.build(), 3, 3, 3)


@fault("tensor-declaration")
def shape_is_endless(b):
    b.node("SHAPE", [b.input([13, 17])], [b.output([2], "int32")], "ShapeOptions", out_type=2)
    return _with_endless(b.build(), 13, 17)


@fault("tensor-declaration")
def weights_lie_outside_the_file(b):
    root = raw_models.adder()
    weights = root.buffers[root.subgraphs[0].tensors[1].buffer]
    weights.data, weights.offset, weights.size = None, 2**30, 32
    return raw_models.pack(root)


@fault("custom-options")
def spectrogram_without_a_stride(b):
    options = {"window_size": 8, "stride": 0}
    b.custom("AudioSpectrogram", [b.input([64, 1])], [b.output([1, 8, 5])], options)


@fault("operand-type", node=1)
def table_of_floats(b):
    b.node("HASHTABLE", [], [table := b.tensor([1], "resource")], "HashtableOptions")
    b.node("HASHTABLE_IMPORT", [table, b.input([2], "int64"), b.input([2])], [])

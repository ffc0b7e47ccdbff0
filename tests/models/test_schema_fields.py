"""No field of the schema is ignored or lost, nor one that a later schema adds."""

import inspect
import re
from copy import deepcopy

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as generated

import litelower
from litelower_models.format import schema
from litelower_models.format.reader import read_model
from litelower_models.format.tables import FIELDS_READ
from litelower_models.format.writer import write_model
from litelower_models.graph import Quantization
from support import oracle, raw_models
from support.raw_models import pack, unpack

TABLES = [name for name in dir(generated) if hasattr(generated, name + "T")]
OPTIONS = [t for u in ("BuiltinOptions", "BuiltinOptions2") for t in schema.enum_values(u)]
DETAILS = [name for name in schema.enum_values("QuantizationDetails") if name != "NONE"]
STRUCTURE = [name for name in TABLES if name not in OPTIONS]

# These say where bytes lie, and the writer chooses anew. The bytes themselves are compared.
PLACEMENT = {
    "Buffer": {"offset", "size"},
    "Operator": {"largeCustomOptionsOffset", "largeCustomOptionsSize"},
    "Tensor": {"externalBuffer"},
    "Model": {"externalBufferGroups", "externalBuffers"},
    "ExternalBuffer": {"id", "group", "offset", "length", "packing"},
    "ExternalBufferGroup": {"name"},
}
REFUSED = {"Operator": {"customOptionsFormat"}}  # only its default is defined


def make(table, **fields):
    return getattr(generated, table + "T")(**fields)


def union(name, field, table, **fields):
    return {field + "Type": schema.enum_values(name)[table], field: make(table, **fields)}


def full_model():
    """It means nothing, but sets every field outside the operators' options."""

    def quantization(table, **fields):
        numbers = {"min": [-1], "max": [2], "scale": [0.5], "zeroPoint": [3]}
        details = union("QuantizationDetails", "details", table, **fields)
        return make("QuantizationParameters", quantizedDimension=1, **numbers, **details)

    def level(segments, indices):
        segments = union("SparseIndexVector", "arraySegments", segments, values=[0, 1])
        indices = union("SparseIndexVector", "arrayIndices", indices, values=[2])
        return make("DimensionMetadata", format=1, denseSize=4, **segments, **indices)

    tables = {"scales": 1, "zeroPoints": 2, "blockSize": 32}
    levels = [level("Int32Vector", "Uint8Vector"), level("Uint16Vector", "Int32Vector")]
    tensor = make("Tensor", shape=[2], type=9, buffer=1, name="a", isVariable=True, hasRank=True)
    tensor.shapeSignature = [-1]
    tensor.variantTensors = [make("VariantSubType", shape=[3], type=2, hasRank=True)]
    tensor.sparsity = make(
        "SparsityParameters", traversalOrder=[1, 0], blockMap=[1], dimMetadata=levels
    )
    tensors = [deepcopy(tensor) for _ in DETAILS]
    tensors[0].quantization = quantization("CustomQuantization", custom=[1, 2])
    tensors[1].quantization = quantization("BlockwiseQuantization", blockShape=[2], **tables)
    tensors[2].quantization = quantization(
        "MultiAxisQuantization", quantizedDimensions=[1], **tables
    )
    common = {"inputs": [0], "outputs": [1], "intermediates": [2], "debugMetadataIndex": 4}
    common |= {"mutatingVariableInputs": [True], "customOptions": [5]}
    first = union("BuiltinOptions", "builtinOptions", "SoftmaxOptions", beta=2.0)
    second = union("BuiltinOptions2", "builtinOptions2", "ReduceWindowOptions", reduceFunction=1)
    nodes = [make("Operator", **common, **first), make("Operator", **common, **second)]
    nodes[1].opcodeIndex = 1
    graph = make("SubGraph", tensors=tensors, inputs=[0], outputs=[1], operators=nodes, name="g")
    graph.debugMetadataIndex = 2
    names = [make("TensorMap", name="x", tensorIndex=1)]
    return make(
        "Model",
        version=3,
        description="all",
        operatorCodes=[
            make("OperatorCode", deprecatedBuiltinCode=127, builtinCode=150, version=2),
            make("OperatorCode", deprecatedBuiltinCode=32, builtinCode=32, customCode="Mine"),
        ],
        subgraphs=[graph],
        buffers=[make("Buffer"), *(make("Buffer", data=[n, n]) for n in (1, 2, 3))],
        metadata=[make("Metadata", name="note", buffer=2), make("Metadata", name="empty")],
        metadataBuffer=[3],
        signatureDefs=[
            make("SignatureDef", inputs=names, outputs=names, signatureKey="k", subgraphIndex=1)
        ],
    )


def set_fields(item, path=()):
    """The table, name, place and value of each field that is not at its default."""
    defaults = vars(type(item)())
    for name, value in vars(item).items():
        value = value.tolist() if isinstance(value, np.ndarray) else value
        if value == defaults[name] or value == []:
            continue
        parts = value if isinstance(value, list) else [value]
        is_nested = hasattr(parts[0], "Pack")
        yield type(item).__name__[:-1], name, path, len(parts) if is_nested else value
        for position, part in enumerate(parts if is_nested else ()):
            yield from set_fields(part, (*path, name, position))


def test_the_reader_knows_each_field_of_the_installed_schema():
    fixed = [table for table in STRUCTURE if table not in DETAILS]
    assert {table: schema.field_count(table) for table in fixed} == FIELDS_READ


@pytest.mark.parametrize("table", STRUCTURE)
def test_the_full_model_sets_each_field(table):
    """A field that LiteRT adds fails here, until it is given a meaning or refused."""
    covered = {name for owner, name, _, _ in set_fields(full_model()) if owner == table}
    assert set(vars(make(table))) == covered.union(PLACEMENT.get(table, ()), REFUSED.get(table, ()))


def test_reading_and_writing_keep_each_field():
    content = pack(full_model())
    written = write_model(read_model(content))
    assert list(set_fields(unpack(written))) == list(set_fields(unpack(content)))


@pytest.mark.parametrize("table", sorted(set(OPTIONS) & set(TABLES)))
def test_reading_and_writing_keep_each_option(table):
    source, options = inspect.getsource(getattr(generated, table)), make(table)
    for name, default in vars(options).items():
        if default is None:
            is_vector = re.search(f"def {name}Length", source, re.IGNORECASE)
            setattr(options, name, [1, 1] if is_vector else "text")
        else:
            setattr(options, name, type(default)(not default))
    root = raw_models.adder()
    node = root.subgraphs[0].operators[0] = make("Operator")
    if table in schema.enum_values("BuiltinOptions"):
        vars(node).update(union("BuiltinOptions", "builtinOptions", table), builtinOptions=options)
    else:
        vars(node).update(union("BuiltinOptions2", "builtinOptions2", table))
        node.builtinOptions2 = options
    content = pack(root)
    written = write_model(read_model(content))
    assert list(set_fields(unpack(written))) == list(set_fields(unpack(content)))


def test_large_custom_options_are_kept():
    root = raw_models.adder()
    node = root.subgraphs[0].operators[0]
    node.largeCustomOptionsOffset, node.largeCustomOptionsSize = 2, 4
    node.largeCustomOptionsOffset = len(pack(root))
    written = unpack(write_model(read_model(pack(root) + b"mine")))
    assert bytes(written.subgraphs[0].operators[0].customOptions) == b"mine"


@pytest.mark.parametrize("table", [*STRUCTURE, "SoftmaxOptions", "ReduceWindowOptions"])
def test_a_newer_field_is_never_lost(table, tmp_path):
    root = raw_models.external_adder() if table.startswith("External") else full_model()
    path = raw_models.save_external(tmp_path)
    path.write_bytes(raw_models.pack_with_newer_field(root, table))
    with pytest.raises(litelower.ModelError, match=f"unknown-field.*\n?.*field \\d+ of {table},"):
        write_model(read_model(path))


@pytest.mark.parametrize("table", ["Tensor", "Buffer", "Operator", "OperatorCode", "AddOptions"])
def test_a_newer_field_stops_the_node_that_it_may_change(table):
    content = raw_models.pack_with_newer_field(raw_models.adder(), table)
    with pytest.raises(litelower.ModelError) as refusal:
        litelower.load(content)
    assert {(d.code, d.node) for d in refusal.value.diagnostics} == {("unknown-field", 0)}


@pytest.mark.parametrize("table", ["Model", "SubGraph", "SignatureDef", "TensorMap"])
def test_a_newer_field_elsewhere_is_a_warning(table):
    run = litelower.load(raw_models.pack_with_newer_field(raw_models.adder(), table))
    assert "unknown-model-field" in [finding.code for finding in run.report.diagnostics]
    np.testing.assert_array_equal(run(np.zeros((2, 4), np.float32))[0], raw_models.WEIGHTS)


@pytest.mark.parametrize(
    ("field", "value"), [("customOptionsFormat", 1), ("builtinOptionsType", 255)]
)
def test_a_newer_value_is_neither_run_nor_lost(field, value):
    root = raw_models.adder()
    setattr(root.subgraphs[0].operators[0], field, value)
    with pytest.raises(litelower.ModelError):
        litelower.load(pack(root))
    with pytest.raises(litelower.ModelError, match="unknown-field"):
        write_model(read_model(pack(root)))


def in_blocks(b, shape, counts, zero_counts=None, table="BlockwiseQuantization", **fields):
    rng = np.random.default_rng(0)
    weights = b.constant(rng.integers(-8, 8, shape), "int4")
    scales = b.constant(rng.uniform(0.5, 2, counts), "float16")
    zero_points = b.constant(rng.integers(-3, 4, zero_counts), "int8") if zero_counts else -1
    details = schema.make_options(table, scales=scales, zero_points=zero_points, **fields)
    b.graph.tensors[weights].quantization = Quantization(np.empty(0), np.empty(0), details=details)
    return weights


@pytest.mark.parametrize("backends", [None, ["numpy"], ["xnnpack"]])
@pytest.mark.parametrize("is_input", [False, True])
@pytest.mark.parametrize(
    ("shape", "blocks", "counts", "zero_counts"),
    [
        ((32, 64), (32, 1), (1, 64), None),
        ((4, 64), (2, 32), (2, 2), (2, 2)),
        ((5, 10), (2, 4), (3, 3), (1, 1)),
        ((2, 6, 4), (1, 3, 8), (1, 2, 1), (2, 2, 1)),
    ],
)
def test_blocks_of_any_shape(shape, blocks, counts, zero_counts, is_input, backends):
    b = litelower.Builder()
    stored = in_blocks(b, shape, counts, zero_counts, block_size=32, block_shape=blocks)
    b.node("DEQUANTIZE", [stored], [real := b.tensor(shape)])
    b.node("ADD", [real, b.input(shape)], [b.output(shape)], "AddOptions")
    inputs = [np.ones(shape, np.float32)]
    if is_input:
        b.graph.inputs += (stored,)
        b.graph.tensors[stored].type, b.graph.tensors[stored].data = "int8", None
        inputs.append(np.random.default_rng(1).integers(-128, 128, shape, np.int8))
    [[expected]] = oracle.run_litert(b.build(), [inputs])
    np.testing.assert_allclose(litelower.load(b.build(), backends)(*inputs)[0], expected, 1e-6)


@pytest.mark.parametrize("backends", [None, ["numpy"], ["xnnpack"]])
def test_a_dense_layer_with_blocks_over_several_rows(backends):
    b = litelower.Builder()
    inputs = [b.input([64, 64]), in_blocks(b, (4, 64), (2, 2), block_shape=(2, 32)), None]
    b.node("FULLY_CONNECTED", inputs, [b.output([64, 4])], "FullyConnectedOptions")
    x = np.eye(64, dtype=np.float32)
    [[expected]] = oracle.run_litert(b.build(), [[x]])
    np.testing.assert_allclose(litelower.load(b.build(), backends)(x)[0], expected, 1e-2)


@pytest.mark.parametrize("table", [name for name in DETAILS if name != "BlockwiseQuantization"])
def test_other_schemes_are_not_taken_for_plain_scales(table):
    b = litelower.Builder()
    b.node("DEQUANTIZE", [b.input([4], "int8", scale=0.5)], [b.output([4])])
    b.graph.tensors[0].quantization.details = schema.make_options(table)
    with pytest.raises(litelower.ModelError, match=f"has {table}, which no kernel reads"):
        litelower.load(b.build())


def test_blocks_along_another_axis_are_not_taken_for_the_last():
    b = litelower.Builder()
    b.node("DEQUANTIZE", [in_blocks(b, (2, 4, 4), (2, 2, 4), block_size=2)], [b.output([2, 4, 4])])
    b.graph.tensors[0].quantization.axis = 1
    with pytest.raises(litelower.ModelError, match="blocks along axis 1"):
        litelower.load(b.build())

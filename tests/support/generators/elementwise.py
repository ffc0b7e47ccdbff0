"""Unary and binary elementwise operators, and conversions."""

import numpy as np

from litelower_models.graph import SparseDimension, Sparsity
from support.generators import Sketch, generator, pick, random_quant, random_shape, random_values

BYTES = "float32 int8 uint8"
SIGNED = "float32 int8 int16"
QUANTIZED = "float32 int8 uint8 int16"
NUMBERS = f"{QUANTIZED} int32 int64 float16"
BITS = "int8 uint8 int16 int32 uint16 uint32"
CLAMPS = ("NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")

UNARY = {
    "ABS": f"{SIGNED} int32",
    "CEIL": "float32",
    "COS": "float32 float16",
    "ELU": "float32 int8",
    "EXP": SIGNED,
    "FLOOR": "float32 float16",
    "GELU": QUANTIZED,
    "HARD_SWISH": BYTES,
    "LEAKY_RELU": QUANTIZED,
    "LOG": SIGNED,
    "LOGICAL_NOT": "bool",
    "LOGISTIC": f"{QUANTIZED} float16",
    "NEG": f"{SIGNED} int32 int64 float16",
    "RELU": QUANTIZED,
    "RELU6": QUANTIZED,
    "RELU_0_TO_1": BYTES,
    "RELU_N1_TO_1": BYTES,
    "ROUND": "float32 float16",
    "RSQRT": SIGNED,
    "SIGN": "float32 float64 int32",
    "SIN": "float32 float16",
    "SQRT": SIGNED,
    "SQUARE": "float32",
    "TANH": f"{QUANTIZED} float16",
}
RESCALING = {
    "ADD": NUMBERS,
    "SUB": f"{QUANTIZED} int32 int64",
    "MUL": f"{NUMBERS} complex64 uint32",
    "DIV": f"{QUANTIZED} int32",
    "SQUARED_DIFFERENCE": "float32 int8 int32",
}
PLAIN = {
    "ATAN2": "float32 float16 float64",
    "BITWISE_XOR": BITS,
    "FLOOR_DIV": f"{SIGNED} int32",
    "FLOOR_MOD": f"{SIGNED} int32 int64",
    "LOGICAL_AND": "bool",
    "LOGICAL_OR": "bool",
    "MAXIMUM": NUMBERS,
    "MINIMUM": NUMBERS,
    "POW": "float32 int32",
    "RIGHT_SHIFT": BITS,
}
COMPARISONS = dict.fromkeys(["GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"], NUMBERS)
COMPARISONS |= dict.fromkeys(["EQUAL", "NOT_EQUAL"], f"{NUMBERS} bool")


def pick_type(rng, types):
    """float32 and int8 come up more often, as they do in models."""
    names = types.split()
    return pick(rng, *names, *(name for name in names if name in ("float32", "int8")))


def some_shape(rng, ranks=range(7)):
    return random_shape(rng, ranks, empty=0.05)


def shrunk(rng, shape):
    """A shape that broadcasts to `shape`."""
    return [pick(rng, 1, size, size) for size in shape[rng.integers(len(shape) + 1) :]]


def shape_pair(rng, ranks=range(7)):
    shape = some_shape(rng, ranks)
    pair = [pick(rng, shape, shape, shrunk(rng, shape)) for _ in range(2)]
    return *pair, np.broadcast_shapes(*pair)


def operand(g, shape, type, values=None, **details):
    """A second operand, which is a constant half of the time."""
    values = random_values(g.rng, shape, type) if values is None else np.asarray(values, type)
    if values.size and g.rng.random() < 0.5:
        return g.constant(values, type, **details)
    return g.feed(shape, type, values=values, **details)


@generator(*UNARY)
def unary(op, rng):
    g, type = Sketch(rng), pick_type(rng, UNARY[op])
    source = random_quant(rng, type, pick(rng, 0.5, 8, 8, 16))
    target = random_quant(rng, type, pick(rng, 1, 8, 8, 20 if op == "HARD_SWISH" else 200))
    shape = [3, 701] if source and rng.random() < 0.5 else some_shape(rng)
    values = random_values(rng, shape, type)
    if op in ("SQRT", "RSQRT", "LOG") and not source:
        values = np.abs(values) + values.dtype.type(0.01)
    elif op in ("SQRT", "RSQRT"):
        values = np.maximum(values, source["zero_point"])
    elif op == "ROUND":
        values = np.round(values * 4) / 4
    if op in ("LOGISTIC", "TANH") and type == "int16":
        source["scale"] = pick(rng, source["scale"], 2**-12, 2**-11, 2**-13)
        target["scale"] = 2**-15
    elif op in ("LOGISTIC", "TANH") and source:
        middle = 128 * (op == "TANH")
        target = {"scale": 1 / (256 - middle), "zero_point": np.iinfo(type).min + middle}
    elif op == "NEG" and source:
        source = target = {**source, "zero_point": 0}
    table, fields = {
        "GELU": ("GeluOptions", {"approximate": pick(rng, False, True)}),
        "LEAKY_RELU": ("LeakyReluOptions", {"alpha": pick(rng, 0.2, 0.01, 1.5, -0.3, 0)}),
    }.get(op, (None, {}))
    x = g.feed(shape, type, values=values, **source)
    g.node(op, [x], [g.output(shape, type, **target)], table, **fields)
    return g.case(note=f"{type} {source} {target} {fields}")


@generator(*RESCALING)
def rescaling(op, rng):
    g, type = Sketch(rng), pick_type(rng, RESCALING[op])
    *shapes, shape = shape_pair(rng, range(7 if op in ("ADD", "SUB", "MUL") else 5))
    if "8" in type and rng.random() < 0.1:
        shapes, shape = [(257, 1), (257, 259)], (257, 259)
    unit = pick(rng, 1, 1, 1, 1e-9, 1e6)
    power = {"ADD": 1, "SUB": 1, "DIV": 0}.get(op, 2)
    quants = [random_quant(rng, type, unit * pick(rng, 8, 8, 0.3)) for _ in range(2)]
    quants.append(random_quant(rng, type, unit**power * pick(rng, 4, 16, 100)))
    fields = {}
    if type == "int16" and op in ("ADD", "SUB"):
        fields["pot_scale_int16"] = pick(rng, False, True)
        if rng.random() < 0.4:
            shapes = [shape, shape]
            quants = [{"scale": 2.0**-power} for power in (*rng.permutation([12, 14]), 12)]
    if type == "int16" and op in ("ADD", "MUL") and rng.random() < 0.2:
        quants = [{}] * 3
    if op != "SQUARED_DIFFERENCE" and type not in ("complex64", "uint32") and unit == 1:
        fields["fused_activation_function"] = pick(rng, *CLAMPS)
    first, second = (random_values(rng, size, type) for size in shapes)
    if op == "DIV":
        zero = quants[1].get("zero_point", 0)
        second = np.where(second == zero, zero ^ 1, second)
    if op == "DIV" and quants[0]:
        # The reference shifts by more than 31 bits, and gives noise, for quotients under a step.
        half, zero = 2 ** (8 * first.itemsize - 1), quants[0]["zero_point"]
        first = np.where(
            np.abs(first - float(zero)) < half / 4, zero ^ np.iinfo(type).max // 2 + 1, first
        )
        quants[2]["scale"] = quants[0]["scale"] / quants[1]["scale"] / half**0.5 / rng.uniform(2, 4)
    x = g.feed(shapes[0], type, values=first, **quants[0])
    inputs = [x, operand(g, shapes[1], type, second, **quants[1])]
    table = op.title().replace("_", "") + "Options"
    g.node(op, inputs, [g.output(shape, type, **quants[2])], table, **fields)
    return g.case(note=f"{type} {shapes} {quants} {fields}")


@generator(*PLAIN)
def plain(op, rng):
    g, type = Sketch(rng), pick_type(rng, PLAIN[op])
    *shapes, shape = shape_pair(rng, range(5))
    shapes = [shape, shape] if op == "ATAN2" else shapes
    first, second = (random_values(rng, size, type) for size in shapes)
    if op == "POW" and type == "int32":
        first, second = first % 15 - 7, second % 9
    elif op == "POW":
        first = np.abs(first) + 0.1
    elif op == "RIGHT_SHIFT":
        second = second % 40 - 3 * (type[0] == "i")
    elif op.startswith("FLOOR"):
        second = np.where((second == 0) | (second == -1), 3, second)
    quant = random_quant(rng, type) if op.endswith("IMUM") else {}
    x = g.feed(shapes[0], type, values=first, **quant)
    y = operand(g, shapes[1], type, second, **quant)
    g.node(op, [x, y], [g.output(shape, type, **quant)])
    return g.case(note=f"{type} {shapes}")


@generator(*COMPARISONS)
def comparison(op, rng):
    g, type = Sketch(rng), pick_type(rng, COMPARISONS[op])
    *shapes, shape = shape_pair(rng, range(5))
    quants = [random_quant(rng, type, pick(rng, 0.5, 8, 100)) for _ in range(2)]
    quants = pick(rng, quants, quants[:1] * 2)
    # The reference orders int16 without its scales, and has no NOT_EQUAL for plain int16.
    if type == "int16" and op != "NOT_EQUAL":
        quants = pick(rng, [{}, {}], quants if op == "EQUAL" else quants[:1] * 2)
    ties = [rng.integers(0, 4, size) if rng.random() < 0.5 else None for size in shapes]
    x = g.feed(shapes[0], type, values=ties[0], **quants[0])
    g.node(op, [x, operand(g, shapes[1], type, ties[1], **quants[1])], [g.output(shape, "bool")])
    return g.case(note=f"{type} {shapes} {quants}")


@generator("PRELU")
def prelu(op, rng):
    g, type, shape = Sketch(rng), pick_type(rng, QUANTIZED), random_shape(rng, range(1, 5))
    slope_type = "int8" if type == "int16" else type
    x = g.feed(shape, type, **random_quant(rng, type))
    size = pick(rng, shape[-1:], shrunk(rng, shape))
    slope = operand(g, size, slope_type, **random_quant(rng, slope_type, 2))
    g.node(op, [x, slope], [g.output(shape, type, **random_quant(rng, type))])
    return g.case(note=type)


@generator("ADD_N")
def add_n(op, rng):
    g, type, shape = Sketch(rng), pick(rng, "float32", "int32"), random_shape(rng)
    g.node(op, [g.feed(shape, type) for _ in range(rng.integers(2, 6))], [g.output(shape, type)])
    return g.case()


@generator("SELECT", "SELECT_V2")
def select(op, rng):
    g, type = Sketch(rng), pick_type(rng, f"{NUMBERS} bool complex64 uint32")
    shape, quant = some_shape(rng, range(6)), random_quant(rng, type)
    if op == "SELECT":
        shapes = [pick(rng, shape, shape[:1], []), shape, shape]
    else:
        shapes = [pick(rng, shape, shrunk(rng, shape)) for _ in range(3)]
        shape = np.broadcast_shapes(*shapes)
    inputs = [g.feed(shapes[0], "bool"), *(g.feed(size, type, **quant) for size in shapes[1:])]
    g.node(op, inputs, [g.output(shape, type, **quant)])
    return g.case(note=f"{type} {shapes}")


@generator("REAL", "IMAG", "COMPLEX_ABS")
def complex_part(op, rng):
    g, shape = Sketch(rng), some_shape(rng)
    whole, part = pick(rng, ("complex64", "float32"), ("complex128", "float64"))
    g.node(op, [g.feed(shape, whole)], [g.output(shape, part)])
    return g.case()


@generator("CAST")
def cast(op, rng):
    g, shape = Sketch(rng), some_shape(rng)
    types = f"{NUMBERS} bool complex64 float64 uint16 uint32"
    source, target = pick_type(rng, types), pick_type(rng, types)
    values = random_values(rng, shape, source)
    if source in ("float32", "float64") and "int" in target:
        values = values * 10.0 ** rng.integers(0, 22, shape)
        values = np.where(rng.random(shape) < 0.1, pick(rng, np.nan, np.inf, -np.inf), values)
    g.node(op, [g.feed(shape, source, values=values)], [g.output(shape, target)])
    return g.case(note=f"{source} to {target}")


def per_channel(rng, shape, type):
    """Quantization along a random axis, or per tensor."""
    if not shape or 0 in shape or rng.random() < 0.6:
        return random_quant(rng, type, pick(rng, 8, 8, 0.01, 1e4))
    axis = int(rng.integers(len(shape)))
    quants = [random_quant(rng, type) for _ in range(shape[axis])]
    return {key: [quant[key] for quant in quants] for key in quants[0]} | {"axis": axis}


@generator("QUANTIZE")
def quantize(op, rng):
    g, shape = Sketch(rng), some_shape(rng)
    source = pick_type(rng, f"{QUANTIZED} int32")
    choices = {"int16": "int8 int16 int32", "int32": "int8 int16"}.get(source, "int8 uint8 int16")
    target = pick_type(rng, choices)
    if source == "float32":
        before, after = {}, per_channel(rng, shape, target)
    else:
        before, after = (random_quant(rng, type) or {"scale": 0.003} for type in (source, target))
    g.node(op, [g.feed(shape, source, **before)], [g.output(shape, target, **after)])
    return g.case(note=f"{source} {before} to {target} {after}")


@generator("DEQUANTIZE")
def dequantize(op, rng):
    g, shape, type = Sketch(rng), some_shape(rng), pick_type(rng, "int8 uint8 int16 float16 int4")
    quant = per_channel(rng, shape, type) if "8" in type else random_quant(rng, type)
    if type == "int4":
        shape = random_shape(rng, range(1, 4))
        x = g.weights(shape, type, scale=0.3)
    else:
        x = g.feed(shape, type, **quant)
    g.node(op, [x], [g.output(shape)])
    return g.case(note=f"{type} {quant}")


@generator("FAKE_QUANT")
def fake_quant(op, rng):
    g, shape = Sketch(rng), some_shape(rng)
    low, bits = rng.uniform(-4, 1), pick(rng, 2, 4, 8, 16)
    fields = {"min": low, "max": low + rng.uniform(0.5, 8), "num_bits": bits}
    g.node(op, [g.feed(shape)], [g.output(shape)], "FakeQuantOptions", **fields)
    return g.case()


def sparse_matrix(g, rows, columns, type="float32", **details):
    """A constant with about a third of its elements, in compressed rows."""
    kept = g.rng.random((rows, columns)) < 0.3
    kept[0, 0] = True
    index = g.weights([kept.sum()], type, **details)
    segments = np.append(0, kept.sum(1).cumsum()).astype(np.int32)
    compressed = SparseDimension(0, segments, kept.nonzero()[1].astype(np.int32))
    g.graph.tensors[index].shape = (rows, columns)
    g.graph.tensors[index].sparsity = Sparsity((0, 1), (), (SparseDimension(rows), compressed))
    return index


@generator("DENSIFY")
def densify(op, rng):
    g, shape, type = Sketch(rng), random_shape(rng, 2), pick(rng, "float32", "float16", "int8")
    g.node(op, [sparse_matrix(g, *shape, type)], [g.output(shape, type)])
    return g.case()

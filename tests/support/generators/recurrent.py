"""Recurrent nodes in every form, each with several calls so that state carries over."""

import numpy as np

from support.generators import Case, Sketch, generator, pick, random_quant, random_values

ACTIVATIONS = ("TANH", "TANH", "RELU", "RELU6", "RELU_N1_TO_1")


class Layers(Sketch):
    """Makes weights in one `form`: "float", "hybrid", or "dequantized", its float twin."""

    def __init__(self, rng, form):
        super().__init__(rng)
        self.form = form
        self.is_fed = form == "float" and rng.random() < 0.15

    def matrix(self, *shape):
        stored = self.rng.integers(-127, 128, shape).astype(np.int8)
        scale = np.float32(self.rng.uniform(0.5, 1) / 127 / max(shape[-1], 4) ** 0.5)
        if self.form == "hybrid":
            return self.constant(stored, scale=scale)
        if self.is_fed:
            return self.feed(shape, values=stored * scale)
        return self.constant(stored * scale)

    def vector(self, size):
        return self.constant(self.rng.normal(0, 0.5, size).astype(np.float32))

    def state(self, *shape):
        return self.tensor(shape, variable=True)

    def calls(self, changing=1, **settings):
        """The first `changing` inputs differ from call to call."""
        later = [
            [random_values(self.rng, a.shape, a.dtype.name) for a in self.arrays[:changing]]
            + self.arrays[changing:]
            for _ in range(3)
        ]
        return Case(self.build(), self.arrays, later, **settings)


def float_and_hybrid(*ops):
    """Register `function(op, rng, g) -> Case` in both forms."""

    def register(function):
        def hybrid(op, rng):
            seed = rng.integers(2**32)
            case, twin = (
                function(op, g.rng, g)
                for form in ("hybrid", "dequantized")
                for g in [Layers(np.random.default_rng(seed), form)]
            )
            case.float_model = twin.model
            return case

        generator(*ops)(lambda op, rng: function(op, rng, Layers(rng, "float")))
        generator(*ops)(hybrid)
        return function

    return register


def flag(rng):
    return bool(rng.integers(2))


def sequence(op, rng):
    """The leading axes of the input, the batch, and the options that tell them apart."""
    batch, steps = rng.integers(1, 5, 2).tolist()
    if "SEQUENCE" not in op:
        return [batch], batch, {}
    time_major = flag(rng)
    return [steps, batch] if time_major else [batch, steps], batch, {"time_major": time_major}


def auxiliary(g, leading, features, *, may_replace=True):
    """An auxiliary input or None, and the number of features that have weights of their own."""
    mode = pick(g.rng, "none", "weighted", "backward" if may_replace else "none")
    # LiteRT's RNN kernels step through both inputs by the first one's size.
    return (None if mode == "none" else g.feed([*leading, features])), features * (
        mode == "weighted"
    )


def two_way_outputs(g, leading, units, options, *, may_merge):
    options["merge_outputs"] = flag(g.rng) and may_merge
    sizes = [sum(units)] if options["merge_outputs"] else units
    return [g.output([*leading, size]) for size in sizes]


@float_and_hybrid("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN")
def rnn(op, rng, g):
    leading, batch, options = sequence(op, rng)
    features, *units = rng.integers(2, 20, 3).tolist()
    options["asymmetric_quantize_inputs"] = flag(rng)
    options["fused_activation_function"] = pick(rng, "NONE", *ACTIVATIONS)
    data = g.feed([*leading, features])
    if g.form != "float":
        units.sort(reverse=True)  # LiteRT sizes both layers' scratch memory by the forward one

    def layer(size):
        return [
            g.matrix(size, features),
            g.matrix(size, size),
            g.vector(size),
            g.state(batch, size),
        ]

    if not op.startswith("BI"):
        table = "RNNOptions" if op == "RNN" else "SequenceRNNOptions"
        g.node(op, [data, *layer(units[0])], [g.output([*leading, units[0]])], table, **options)
        return g.calls()
    # Batch-major, LiteRT's backward layer overlooks the auxiliary input that replaces its own.
    aux, weighted = auxiliary(g, leading, features, may_replace=options["time_major"])
    inputs = [data, *layer(units[0]), *layer(units[1]), aux]
    inputs += [g.matrix(size, weighted) if weighted else None for size in units]
    may_merge = g.form == "float" or not options["time_major"]  # LiteRT crashes otherwise
    outputs = two_way_outputs(g, leading, units, options, may_merge=may_merge)
    g.node(op, inputs, outputs, "BidirectionalSequenceRNNOptions", **options)
    return g.calls()


def svdf_sizes(rng):
    batch, features, units, rank, memory = rng.integers(1, (4, 30, 9, 4, 7)).tolist()
    return batch, features, units, rank, memory, units * rank


@float_and_hybrid("SVDF")
def svdf(op, rng, g):
    batch, features, units, rank, memory, filters = svdf_sizes(rng)
    inputs = [g.feed([batch, features]), g.matrix(filters, features), g.matrix(filters, memory)]
    inputs += [g.vector(units) if flag(rng) else None, g.state(batch, filters * memory)]
    options = {
        "rank": rank,
        "fused_activation_function": pick(rng, "NONE", *ACTIVATIONS),
        "asymmetric_quantize_inputs": flag(rng),
    }
    g.node(op, inputs, [g.output([batch, units])], "SVDFOptions", **options)
    return g.calls()


@generator("SVDF")
def integer_svdf(op, rng):
    g = Layers(rng, "integer")
    batch, features, units, rank, memory, filters = svdf_sizes(rng)
    inputs = [
        g.feed([batch, features], "int8", **random_quant(rng, "int8", 2)),
        g.weights([filters, features], "int8", scale=0.004),
        g.constant(rng.integers(-4000, 4000, (filters, memory)), "int16", scale=1e-4),
        g.constant(rng.integers(-(10**6), 10**6, units), "int32") if flag(rng) else None,
        g.tensor([batch, filters * memory], "int16", variable=True, **random_quant(rng, "int16")),
    ]
    output = g.output([batch, units], "int8", **random_quant(rng, "int8", 4))
    g.node(op, inputs, [output], "SVDFOptions", rank=rank, fused_activation_function="RELU")
    return g.calls()


class Form:
    """The optional parts of an LSTM layer."""

    def __init__(self, rng):
        self.coupled, self.peepholes, self.projected, self.norms, self.biased = rng.random(5) < 0.5
        self.cells = int(rng.integers(3, 40))
        self.units = int(rng.integers(1, self.cells)) if self.projected else self.cells

    def gates(self, make, count=4, *, used=True):
        return [make() if used and (i or not self.coupled) else None for i in range(count)]

    def weights(self, features, matrix, recurrent, peephole, bias):
        return [
            *self.gates(lambda: matrix(self.cells, features)),
            *self.gates(lambda: recurrent(self.cells, self.units)),
            *self.gates(lambda: peephole(self.cells), 3, used=self.peepholes),
            *self.gates(lambda: bias(self.cells)),
            matrix(self.units, self.cells) if self.projected else None,
            bias(self.units) if self.projected and self.biased else None,
        ]


def clips(rng):
    return {"cell_clip": pick(rng, 0, 0.6, 10), "proj_clip": pick(rng, 0, 0.3)}


def one_way_table(op):
    return "LSTMOptions" if op == "LSTM" else "UnidirectionalSequenceLSTMOptions"


@float_and_hybrid("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(op, rng, g):
    leading, batch, options = sequence(op, rng)
    options |= clips(rng) | {"fused_activation_function": pick(rng, *ACTIVATIONS)}
    options["asymmetric_quantize_inputs"] = flag(rng)
    features = int(rng.integers(2, 20))
    inputs, forms = [g.feed([*leading, features])], [Form(rng)] * (1 + ("BI" in op))
    is_diagonal = op.startswith("UNI") and not forms[0].projected and rng.random() < 0.3
    recurrent = (lambda cells, _: g.vector(cells)) if is_diagonal else g.matrix
    for form in forms:
        inputs += form.weights(features, g.matrix, recurrent, g.matrix, g.vector)
    inputs += [g.state(batch, size) for form in forms for size in (form.units, form.cells)]
    if len(forms) == 1:
        if form.norms or flag(rng):
            inputs += form.gates(lambda: g.vector(form.cells), used=form.norms)
        g.node(op, inputs, [g.output([*leading, form.units])], one_way_table(op), **options)
        return g.calls()
    aux, weighted = auxiliary(g, leading, features)
    inputs.append(aux)
    for form in forms:
        inputs += form.gates(lambda form=form: g.matrix(form.cells, weighted), used=weighted)
    # Merged and batch-major, LiteRT's kernel runs off the end of its state.
    outputs = two_way_outputs(
        g, leading, [form.units] * 2, options, may_merge=options["time_major"] or batch == 1
    )
    g.node(op, inputs, outputs, "BidirectionalSequenceLSTMOptions", **options)
    return g.calls()


@generator("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def integer_lstm(op, rng):
    g, form = Layers(rng, "integer"), Form(rng)
    leading, batch, options = sequence(op, rng)
    if form.peepholes:
        form.units = form.cells  # LiteRT's peepholes cover as many cells as there are units
    features, shown = int(rng.integers(1, 40)), random_quant(rng, "int8", 2)

    def matrix(*shape):
        return g.weights(shape, "int8", scale=rng.uniform(0.001, 0.005))

    def vector(size):
        return g.weights([size], "int16", scale=rng.uniform(1e-5, 4e-5))

    def bias(size):
        return g.constant(rng.integers(-9000, 9000, size), "int32", scale=1e-4)

    inputs = [
        g.feed([*leading, features], "int8", **random_quant(rng, "int8", 4)),
        *form.weights(features, matrix, matrix, vector, bias),
        g.tensor([batch, form.units], "int8", variable=True, **shown),
        g.tensor([batch, form.cells], "int16", variable=True, scale=2.0 ** rng.integers(-15, -8)),
        *form.gates(lambda: vector(form.cells), used=form.norms),
    ]
    inner = [g.tensor([0], "int16", scale=rng.uniform(2e-4, 5e-4)) for _ in range(4)]
    hidden = {"scale": 0.008, "zero_point": rng.integers(-9, 9)} if form.projected else shown
    inner.append(g.tensor([0], "int8", **hidden))
    output = g.output([*leading, form.units], "int8", **shown)
    options |= clips(rng) | {"fused_activation_function": "TANH"}
    g.node(op, inputs, [output], one_way_table(op), intermediates=inner, **options)
    return g.calls()


@generator("LSTM")
def basic_lstm(op, rng):
    g, is_float = Layers(rng, "float"), flag(rng)
    batch, features, units = rng.integers(1, (4, 20, 20)).tolist()
    shape = [4 * units, features + units]
    if is_float:
        narrow = wide = {}
        weights, bias = g.constant(random_values(rng, shape) / 8), g.vector(4 * units)
    else:
        narrow = {"type": "uint8", "scale": 1 / 128, "zero_point": 128}
        wide = {"type": "int16", "scale": 2.0**-11}
        weights = g.weights(shape, "uint8", scale=0.008, zero_point=rng.integers(100, 150))
        bias = g.weights([4 * units], "int32", scale=0.008 / 128)
    data, hidden = g.feed([batch, features], **narrow), g.feed([batch, units], **narrow)
    outputs = [g.output([batch, units], **narrow), g.output([batch, units], **wide)]
    outputs += [g.output([batch, shape[1]], **narrow), g.output([batch, shape[0]], **wide)]
    inputs = [data, hidden, weights, bias, g.feed([batch, units], **wide)]
    g.node(
        op, inputs, outputs, "LSTMOptions", kernel_type="BASIC", fused_activation_function="TANH"
    )
    return g.calls(changing=3)

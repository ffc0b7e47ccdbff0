"""Calls of subgraphs, and resource variables."""

import numpy as np

from support.generators import Case, Sketch, generator, pick, random_shape, random_values


def apply(b, op, inputs, shape, type="float32", *options, **fields):
    """Add a node with one new output, and return that tensor."""
    b.node(op, inputs, [result := b.tensor(shape, type)], *options, **fields)
    return result


def handle(b, name):
    return apply(b, "VAR_HANDLE", [], [], "resource", "VarHandleOptions", shared_name=name)


def initialise(b, **contents):
    """Add a CALL_ONCE that assigns each named variable."""
    init = b.subgraph("init")
    for name, content in contents.items():
        init.node("ASSIGN_VARIABLE", [handle(init, name), init.constant(content)], [])
    b.node("CALL_ONCE", [], [], "CallOnceOptions", init_subgraph_index=init.index)
    return init


def counted_loop(b, limit, carried, make_body):
    """Add a WHILE that counts to the tensor `limit`, and return what becomes of `carried`.

    `carried` lists (tensor, shape, type). `make_body(body, counter, *tensors)` gives the next.
    """
    cond, body = b.subgraph("cond"), b.subgraph("body")
    declared = [([], "int32"), ([], "int32"), *(entry[1:] for entry in carried)]
    (counter, end, *_), taken = ([g.input(*each) for each in declared] for g in (cond, body))
    cond.node("LESS", [counter, end], [cond.output([], "bool")])
    following = apply(body, "ADD", [taken[0], body.constant(1)], [], "int32")
    body.graph.outputs = (following, taken[1], *make_body(body, taken[0], *taken[2:]))
    results = [b.tensor(*each) for each in declared]
    inputs = [b.constant(0), limit, *(entry[0] for entry in carried)]
    indices = {"cond_subgraph_index": cond.index, "body_subgraph_index": body.index}
    b.node("WHILE", inputs, results, "WhileOptions", **indices)
    return results[2:]


def branch(b, op, *shapes):
    """A subgraph that applies `op` to its inputs. The last shape is its output's."""
    graph = b.subgraph(op)
    graph.node(op, [graph.input(shape) for shape in shapes[:-1]], [graph.output(shapes[-1])])
    return graph.index


def repeated(g):
    later = [
        [a if a.dtype == np.int32 else random_values(g.rng, a.shape, a.dtype) for a in g.arrays]
        for _ in range(3)
    ]
    return Case(g.build(), g.arrays, later)


def trip_count(g):
    count = int(g.rng.integers(6))
    return g.constant(count) if g.rng.integers(2) else g.feed([], "int32", values=count)


@generator("WHILE")
def loop_that_swaps_its_values(op, rng):
    g, shape = Sketch(rng), random_shape(rng, range(4))

    def body(b, counter, first, second, weight):
        scaled = apply(b, "MUL", [first, weight], shape)
        return apply(b, "ADD", [scaled, second], shape), apply(b, "NEG", [first], shape), weight

    carried = [(t, shape, "float32") for t in (g.feed(shape), g.feed(shape), g.weights(shape))]
    g.graph.outputs = tuple(counted_loop(g, trip_count(g), carried, body)[:2])
    return repeated(g)


@generator("WHILE")
def loop_that_grows_a_tensor(op, rng):
    g, width = Sketch(rng), int(rng.integers(1, 20))

    def body(b, counter, rows, table):
        row = apply(b, "GATHER", [table, counter], [1, width], "float32", "GatherOptions")
        options = ("float32", "ConcatenationOptions")
        return apply(b, "CONCATENATION", [rows, row], [-1, width], *options), table

    carried = [(g.feed([1, width]), [-1, width], "float32")]
    carried += [(g.feed([6, 1, width]), [6, 1, width], "float32")]
    g.graph.outputs = tuple(counted_loop(g, trip_count(g), carried, body)[:1])
    return repeated(g)


@generator("IF")
def either_branch(op, rng):
    g, shape = Sketch(rng), random_shape(rng, range(4))
    condition = pick(rng, g.feed, g.feed, g.weights)(pick(rng, [], [1]), "bool")
    then, otherwise = (branch(g, name, shape, shape, shape) for name in ("ADD", "MUL"))
    inputs = [condition, g.feed(shape), pick(rng, g.feed, g.weights)(shape)]
    indices = {"then_subgraph_index": then, "else_subgraph_index": otherwise}
    g.node(op, inputs, [g.output(shape)], "IfOptions", **indices)
    return repeated(g)


@generator("STABLEHLO_COMPOSITE")
def composite(op, rng):
    g, shape = Sketch(rng), random_shape(rng, range(4))
    fields = {
        "name": "test.product",
        "decomposition_subgraph_index": branch(g, "MUL", shape, shape, shape),
        "composite_attributes": (0, 0, 1, 0, 0, 36, 1),
    }
    inputs = [g.feed(shape), pick(rng, g.feed, g.weights)(shape)]
    g.node(op, inputs, [g.output(shape)], "StableHLOCompositeOptions", **fields)
    return repeated(g)


@generator("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
def running_total(op, rng):
    g, shape = Sketch(rng), random_shape(rng, range(1, 4))
    initialise(g, total=random_values(rng, shape))
    total, addend = handle(g, "total"), g.feed(shape)

    def add(b, counter, total, addend):
        before = apply(b, "READ_VARIABLE", [total], shape)
        b.node("ASSIGN_VARIABLE", [total, apply(b, "ADD", [before, addend], shape)], [])
        return total, addend

    g.node("READ_VARIABLE", [total], [g.output(shape)])
    if rng.integers(2):
        add(g, None, total, addend)
    else:
        carried = [(total, [], "resource"), (addend, shape, "float32")]
        total = counted_loop(g, trip_count(g), carried, add)[0]
    g.node("READ_VARIABLE", [total], [g.output(shape)])
    return repeated(g)

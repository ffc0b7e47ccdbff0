"""Hash tables and sorted lookups."""

import numpy as np

from litelower_models.format.schema import TYPE_CODES
from support.generators import Sketch, generator, pick, random_shape


def _items(numbers, type):
    spell = np.vectorize(lambda n: b"w%d" % n if n else b"", otypes=[object])
    return spell(numbers) if type == "string" else numbers * 2**33


@generator("HASHTABLE", "HASHTABLE_IMPORT", "HASHTABLE_FIND", "HASHTABLE_SIZE")
def hash_table(op, rng):
    g, (key, value) = Sketch(rng), pick(rng, ("string", "int64"), ("int64", "string"))
    types = {"key_dtype": TYPE_CODES[key], "value_dtype": TYPE_CODES[value]}
    number, filler = int(rng.integers(9)), pick(rng, g, None) or g.subgraph()

    def table(b):
        handle = b.tensor([1], "resource")
        b.node("HASHTABLE", [], [handle], "HashtableOptions", table_id=number, **types)
        return handle

    for _ in range(rng.integers(1, 3)):  # some keys repeat, and a second import changes nothing
        keys, values = map(_items, rng.integers(0, 12, (2, rng.integers(1, 10))), (key, value))
        pair = [filler.constant(keys, key), filler.constant(values, value)]
        filler.node("HASHTABLE_IMPORT", [table(filler), *pair], [])
    if filler is not g:
        g.node("CALL_ONCE", [], [], "CallOnceOptions", init_subgraph_index=filler.index)
    shape = random_shape(rng, range(1, 4))
    asked, again = (_items(rng.integers(0, 14, shape), key) for _ in range(2))
    default = g.constant(_items(np.array([99]), value), value)
    inputs = [table(g), g.feed(shape, key, values=asked), default]
    g.node("HASHTABLE_FIND", inputs, [g.output(shape, value)])
    g.node("HASHTABLE_SIZE", [table(g)], [g.output([1], "int64")])
    return g.case(later_calls=[[again]])


@generator("HASHTABLE_LOOKUP")
def sorted_lookup(op, rng):
    g, type = Sketch(rng), pick(rng, "float32", "int32", "int64")
    (count, *row), asked = random_shape(rng, range(1, 4)), int(rng.integers(1, 20))
    keys = np.sort(rng.choice(2 * count, count, replace=False)) - 3
    lookups = g.feed([asked], "int32", values=rng.integers(-5, 2 * count, asked))
    inputs = [lookups, g.constant(keys, "int32"), g.feed([count, *row], type)]
    g.node(op, inputs, [g.output([asked, *row], type), g.output([asked], "uint8")])
    return g.case()

"""No field of an options table is set and then ignored, in this schema or in a later one."""

from collections import defaultdict

import numpy as np
import pytest

import litelower
from litelower_lowering.analysis import option_fields, validation
from litelower_lowering.analysis.walk import Analysis
from litelower_lowering.ir.definition import operators
from litelower_models.format import schema
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from support import oracle
from support.faults import rows
from support.generators import GENERATORS, cases

DEFINED = {name: each for (name, is_custom), each in operators().items() if not is_custom}
TABLES = [
    table
    for union in ("BuiltinOptions", "BuiltinOptions2")
    for table in schema.enum_values(union)
    if table != "NONE"
]


def own_table(name):
    """A definition that reads no options names no table, but the schema may have one for it."""
    spelled = name.replace("_", "").lower() + "options"
    return DEFINED[name].options or next((t for t in TABLES if t.lower() == spelled), None)


def listed(table):
    return set(option_fields.READ.get(table, "").split())


def test_every_field_is_read_or_inert_or_sends_its_node_to_the_host():
    unaccounted = {
        (table, field)
        for table in filter(None, map(own_table, DEFINED))
        for field in schema.make_options(table).fields
        if field not in listed(table) and (table, field) not in option_fields.INERT
    }
    # A newer LiteRT may add to these. Its nodes are safe on the host: implement or list each.
    assert unaccounted <= {("FullyConnectedOptions", "quant_spec")}
    for table, field in unaccounted:
        assert option_fields.unread(schema.make_options(table, **{field: (1,)})) == [field]


def test_the_fields_listed_as_read_are_the_ones_that_definitions_read(monkeypatch):
    read, checked = defaultdict(set), validation._options

    def recorded(step, definition):
        class Recorder(dict):
            def __getitem__(self, field):
                read[definition.options].add(field)
                return super().__getitem__(field)

            def get(self, field, default=None):
                read[definition.options].update({field} & self.keys())
                return super().get(field, default)

        return Recorder(checked(step, definition))

    monkeypatch.setattr(validation, "_options", recorded)
    for name in GENERATORS:
        for seed in range(30 if name in ("ADD", "SUB") else 3):
            for case in cases(name, seed) if name in DEFINED else ():
                assert Analysis(read_model(case.model)).entry(0).is_sound
    # A Reshape reads its options from the node, and only where it has no shape tensor.
    assert read == {t: listed(t) for t in option_fields.READ if t != "ReshapeOptions"}


@pytest.mark.parametrize("name", ["SOFTMAX", "ADD"])
def test_a_field_that_the_definitions_do_not_know_goes_to_the_host(name, monkeypatch):
    b = litelower.Builder()
    field = {"SOFTMAX": "beta", "ADD": "fused_activation_function"}[name]
    table, x = own_table(name), b.input([4])
    b.node(name, [x] * (1 + (name == "ADD")), [b.output([4])], table, **{field: 3})
    monkeypatch.setitem(option_fields.READ, table, "")
    report = litelower.inspect(b.build())
    assert report.nodes[0].status == "unsupported"
    assert [finding.code for finding in report.diagnostics] == ["unread-option"]


@pytest.mark.parametrize("backends", [None, ["numpy"], ["xnnpack"], ["jit"]])
def test_a_dense_layer_with_a_quantization_recipe_gives_litert_s_result(backends):
    b = litelower.Builder()
    rows()["dense_with_a_quantization_recipe"].make(b)
    calls = [[np.linspace(-1, 3, 32, dtype=np.float32)[None]]]
    (expected,) = oracle.run_litert(b.build(), calls, "builtin")[0]
    oracle.assert_matches(oracle.run_litelower(b.build(), calls, backends)[0][0], expected)
    plain = read_model(b.build())
    plain.subgraphs[0].nodes[0].options.fields["quant_spec"] = None
    (without,) = oracle.run_litelower(write_model(plain), calls, ["numpy"])[0]
    assert oracle.relative_rms(without, expected) > 0.1

"""Operator versions, against those that converters wrote into real files."""

import pytest

from litelower_lowering.targets.versions import minimum_release, needed_version, parse_release
from litelower_models.format.reader import read_model
from support import corpus

# Converters of 2020 and before numbered these otherwise: the operator, their number and today's.
OLD_NUMBERS = {
    ("DEQUANTIZE", 2, 3),
    ("FULLY_CONNECTED", 3, 1),
    ("QUANTIZE", 2, 1),
    ("SPLIT", 3, 1),
    ("UNPACK", 1, 2),
}
# A separate tool quantized these afterwards, and left the float model's versions in them.
QUANTIZED_LATER = ("einsum", "recipe_quantized", "mul_quant", "simple_quantized_ops")


@pytest.fixture(scope="module")
def converted():
    """The files that state a release, as those of TensorFlow's converter do."""
    names = [*corpus.names(), *corpus.wild_names()]
    models = {name: read_model(corpus.path(name), mapped=True) for name in names}
    return {name: m for name, m in models.items() if "min_runtime_version" in m.metadata}


@corpus.needs_corpus
def test_versions_are_those_that_converters_wrote(converted):
    seen = set()
    for name, model in converted.items():
        needed = {}  # an old converter gives all nodes of one operator the highest version
        for graph in () if any(word in name for word in QUANTIZED_LATER) else model.subgraphs:
            for node in graph.nodes:
                key = node.op, node.version
                needed[key] = max(needed.get(key, 0), needed_version(node, graph.tensors))
        seen |= {(*key, version) for key, version in needed.items()}
    assert {entry for entry in seen if entry[1] != entry[2]} <= OLD_NUMBERS
    assert sum(written == needed > 1 for _, written, needed in seen) > 25


@corpus.needs_corpus
def test_releases_are_those_that_recent_converters_wrote(converted):
    """Older ones stated the release before they quantized the model."""
    recent = {name: m for name, m in converted.items() if "CONVERSION_METADATA" in m.metadata}
    stated = {name: m.metadata["min_runtime_version"].tobytes() for name, m in recent.items()}
    releases = {
        n: parse_release(text.strip(b"\0").decode()) for n, text in stated.items() if any(text)
    }
    assert len(releases) > 30
    assert releases == {name: minimum_release(recent[name]) for name in releases}

"""A .litertlm bundle opens wherever a .tflite file does."""

import pickle

import numpy as np
import pytest

import litelower
from litelower.planning.plan import Plan
from litelower.tools.signatures import as_main
from litelower_models.format.reader import read_model, read_with_bundle
from litelower_models.format.writer import file_content
from support import bundles, raw_models
from support.cli import litelower as command
from support.transformers import Decoder

DECODER = Decoder(layers=1)
INPUTS = DECODER.inputs("decode", [5], 2) | DECODER.empty_cache()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    models = {"embedder": DECODER.build_embedder(), "prefill_decode": DECODER.build()}
    return bundles.write_bundle(tmp_path_factory.mktemp("bundle") / "chat.litertlm", models)


def logits(interpreter):
    return interpreter.get_signature_runner("decode")(**INPUTS)["logits"]


def test_each_interface_opens_a_bundle(path):
    import ai_edge_litert.interpreter as stock

    expected = logits(stock.Interpreter(model_content=DECODER.build()))
    loaded = pickle.loads(pickle.dumps(litelower.load(path, ["numpy"]).signature("decode")))
    for found in (
        loaded(**INPUTS)[-1],
        logits(litelower.Interpreter(path, backends=["numpy"])),
        logits(litelower.Interpreter(model_content=path.read_bytes(), backends=["numpy"])),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert litelower.CompiledModel.from_file(path).get_signature_index("decode") == 1


def test_models_are_views_of_the_bundle_s_one_buffer(path):
    model, bundle = read_with_bundle(path)
    assert bundle.roles == ["embedder", "prefill_decode"]
    assert len(model.source.obj) == path.stat().st_size and model.source == DECODER.build()
    assert all(section.content.obj is model.source.obj for section in bundle.sections)


def test_a_role_names_another_model(path):
    assert litelower.load(f"{path}#embedder", ["numpy"]).input_names == ["token_ids"]
    result = command("inspect", f"{path}#vision")
    assert result.exit_code == 2 and "['embedder', 'prefill_decode']" in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect"],
        ["run", "--backends", "numpy"],
        ["bench", "--backends", "numpy", "--seconds", "0"],
        ["compare", "--between", "numpy,litert"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_commands_open_a_bundle(path, arguments):
    result = command(*arguments, f"{path}#embedder")
    assert result.exit_code == 0 and "cannot" not in result.stdout


def test_a_damaged_bundle_is_refused(path):
    content = path.read_bytes()
    cuts = [content[:size] for size in (8, 20, 40, 100, 20_000, len(content) - 9)]
    for damaged in [*cuts, content[:8] + b"\x02" + content[9:]]:
        with pytest.raises(litelower.ModelError, match="damaged-file"):
            read_model(damaged)
    rng = np.random.default_rng(0)
    for position in rng.integers(8, 600, 40):
        changed = bytearray(content)
        changed[position] ^= 1 << rng.integers(8)
        try:
            assert read_model(changed).subgraphs
        except litelower.ModelError as error:
            assert error.diagnostics[0].code in ("damaged-file", "not-tflite")


def test_a_signature_can_stand_as_the_main_graph():
    import ai_edge_litert.interpreter as stock

    whole = DECODER.build()
    alone = as_main(read_model(whole), "decode")
    Plan(alone, ["numpy"]).raise_for_errors()
    found, expected = (
        logits(stock.Interpreter(model_content=c)) for c in (file_content(alone), whole)
    )
    assert np.array_equal(found, expected)
    assert litelower.load(alone, ["numpy"]).inputs["tokens"].shape == (1, 1)


def test_weights_may_have_a_section_of_their_own(tmp_path):
    models = {"prefill_decode": raw_models.pack(raw_models.external_adder("tflite_weights"))}
    weights, x = bytes(64) + raw_models.WEIGHTS.tobytes(), np.ones((2, 4), np.float32)
    whole, short = (
        bundles.write_bundle(tmp_path / name, models, weights={"prefill_decode": content})
        for name, content in (("whole.litertlm", weights), ("short.litertlm", weights[:-1]))
    )
    run = pickle.loads(pickle.dumps(litelower.load(whole, ["numpy"])))
    assert np.array_equal(run(x)[0], x + raw_models.WEIGHTS)
    with pytest.raises(litelower.ModelError, match="damaged-file"):
        litelower.load(short)

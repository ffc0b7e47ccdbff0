"""Weights that are stored in a file beside the model."""

import os
import pickle

import numpy as np
import pytest

import litelower
from support import oracle, raw_models
from support.raw_models import WEIGHTS, external_adder, save_external

X = np.full((2, 4), 0.5, np.float32)


def refusal(source):
    with pytest.raises(litelower.ModelError) as caught:
        litelower.load(source)
    [finding] = caught.value.diagnostics
    return str(finding)


def test_litert_reads_them_alike(tmp_path):
    from ai_edge_litert.compiled_model import CompiledModel

    theirs = CompiledModel.from_file(str(path := save_external(tmp_path)))
    inputs, outputs = theirs.create_input_buffers(0), theirs.create_output_buffers(0)
    inputs[0].write(X)
    theirs.run_by_index(0, inputs, outputs)
    expected = outputs[0].read(X.size, np.float32)
    np.testing.assert_array_equal(litelower.load(path)(X)[0].ravel(), expected)


@pytest.mark.parametrize("backends", [None, ["numpy"], ["xnnpack"]])
@pytest.mark.parametrize("offset", [0, 3])
def test_a_loaded_model_outlives_its_files_and_pickles_whole(backends, offset, tmp_path):
    run = litelower.load(save_external(tmp_path, offset=offset), backends)
    for path in tmp_path.iterdir():
        path.write_bytes(bytes(256))
    for each in (run, pickle.loads(pickle.dumps(run))):
        np.testing.assert_array_equal(each(X)[0], X + WEIGHTS)


def test_the_folder_is_the_models_and_not_the_current_one(tmp_path, monkeypatch):
    (tmp_path / "inner").mkdir()
    save_external(tmp_path / "inner")
    (tmp_path / "weights.bin").write_bytes(bytes(256))
    monkeypatch.chdir(tmp_path)
    interpreter = litelower.Interpreter("inner/model.tflite")
    np.testing.assert_array_equal(interpreter.get_signature_runner()(x=X)["y"], X + WEIGHTS)


def test_bytes_have_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "give the path of the .tflite file" in refusal(save_external(tmp_path).read_bytes())


@pytest.mark.skipif(os.name != "posix", reason="needs links")
@pytest.mark.parametrize("name", ["../weights.bin", "{}/weights.bin", "link.bin"])
def test_a_file_outside_the_folder_is_not_read(name, tmp_path):
    save_external(tmp_path)
    (inner := tmp_path / "inner").mkdir()
    (inner / "link.bin").symlink_to("../weights.bin")
    path = save_external(inner, external_adder(name.format(tmp_path)))
    assert "outside the model's folder" in refusal(path)


@pytest.mark.skipif(os.name != "posix", reason="needs links")
def test_a_download_cache_links_to_both_files(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    save_external(blobs)
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, path in enumerate(list(blobs.iterdir())):
        (snapshot / path.name).symlink_to(path.rename(blobs / str(number)))
    np.testing.assert_array_equal(litelower.load(snapshot / "model.tflite")(X)[0], X + WEIGHTS)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"name": "absent.bin"}, "no such file"),
        ({"name": "."}, "no such file"),
        ({"name": "a\0b"}, "error[external-weights]"),
        ({"offset": 65}, "has 96 bytes, and they end at byte 97"),
        ({"offset": 2**64 - 1}, "has 96 bytes"),
        ({"length": 16}, "needs 32 bytes"),
        ({"id": 5}, "names no file"),
        ({"group": 1}, "names no file"),
        ({"packing": "tiled"}, 'sets the packing "tiled"'),
    ],
)
def test_a_bad_reference_gets_one_error(fields, words, tmp_path):
    assert words in refusal(save_external(tmp_path, external_adder(**fields)))


def test_convert_brings_them_into_the_file(tmp_path):
    result = litelower.convert(save_external(tmp_path))
    assert "weights.bin" in result.changes[0].message
    assert not raw_models.unpack(result.content).externalBuffers
    np.testing.assert_array_equal(oracle.run_litert(result.content, [[X]])[0][0], X + WEIGHTS)


def test_convert_does_not_overwrite_them(tmp_path):
    with pytest.raises(FileExistsError):
        litelower.convert(save_external(tmp_path), tmp_path / "weights.bin")

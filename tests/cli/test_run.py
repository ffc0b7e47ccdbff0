import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from litelower import Builder, Preprocessing
from litelower.tools import run_files as running
from litelower_models import sample
from support import corpus
from support.cli import litelower
from support.oracle import assert_matches, run_litert

PIXELS = ["--mean", "0", "--std", "255"]


def predictions(*arguments):
    result = litelower("run", *arguments, "--format", "json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["results"][0]["predictions"]


@pytest.fixture
def subtraction(demo):
    b = Builder()
    x, y = b.input([2], name="x"), b.input([2], name="y")
    b.node("SUB", [x, y], [b.output([2], name="gap")], "SubOptions")
    b.node("NEG", [x], [b.output([2], name="file")])
    Path("sub.tflite").write_bytes(b.build())
    np.save("x.npy", [5.0, 7.0])
    np.save("y.npy", [1.0, 2.0])
    np.savez("named.npz", y=[1.0, 2.0], x=[5.0, 7.0], extra=0)
    np.savez("ordered.npz", [5.0, 7.0], [1.0, 2.0])


def test_npy_in_and_out(demo):
    picture = sample.smudged_digit(2)[None, :, :, None]
    np.save("two.npy", picture)
    assert litelower("run", "digits.tflite", "two.npy", "-o", "out.npy").exit_code == 0
    assert_matches(np.load("out.npy"), run_litert("digits.tflite", [[picture]])[0][0])


@pytest.mark.parametrize("files", [["x.npy", "y.npy"], ["named.npz"], ["ordered.npz"]])
def test_several_inputs_and_outputs(subtraction, files):
    result = litelower("run", "sub.tflite", *files, "-o", "out.npz")
    assert "gap  float32 [2]\n    4 5\n" in result.stdout
    with np.load("out.npz") as saved:
        assert {name: x.tolist() for name, x in saved.items()} == {"gap": [4, 5], "file": [-5, -7]}


def test_a_signature_is_called(demo):
    first = Builder()
    for b, op in ((first, "ABS"), (first.subgraph(), "NEG")):
        b.node(op, [b.input([2], name="x")], [b.output([2], name="y")])
        b.signature(op.lower())
    np.save("x.npy", [5.0, -7.0])
    (result,) = running.run_files(first.build(), "x.npy", signature="neg")
    assert result.outputs["y"].tolist() == [-5, 7]
    with pytest.raises(ValueError, match="only the main subgraph"):
        running.run_files(first.build(), signature="neg", input_shapes=[[3]])


def test_random_input_follows_the_seed(demo):
    first, again, other = (predictions("digits.tflite", "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_picture_is_classified(demo, snapshot):
    result = litelower(
        "run", "digits.tflite", "digit.png", "--labels=labels.txt", "--top=2", *PIXELS
    )
    assert result.stdout == snapshot
    assert "stretched to 5x7 grey; (pixel - 0) / 255 from --mean and --std" in result.stderr


def test_one_unreadable_file_does_not_stop_a_folder(demo):
    Path("photos/more").mkdir(parents=True)
    for name in ("a.PNG", "more/c.png", ".hidden.png"):
        shutil.copy("digit.png", f"photos/{name}")
    Path("photos/b.png").write_bytes(Path("digit.png").read_bytes()[:50])
    Path("photos/notes.txt").write_text("not an input")
    result = litelower("run", "digits.tflite", "photos", *PIXELS, "--format=json", "-o", "all.npz")
    assert result.exit_code == 2
    assert "b.png: " in result.stderr
    found = json.loads(result.stdout)["results"]
    assert [Path(entry["files"][0]).name for entry in found] == ["a.PNG", "b.png", "c.png"]
    assert [entry["predictions"][0]["index"] for entry in found if not entry["error"]] == [7, 7]
    assert len(np.load("all.npz")) == 2


def product_model(rows, size):
    """A waveform of `rows` times 256 samples, through a dense layer of `size` outputs."""
    b, product = Builder(), [rows, size]
    b.node(
        "RESHAPE", [b.input([rows * 256]), b.constant([rows, 256])], [x := b.tensor([rows, 256])]
    )
    weights = b.constant(np.ones((size, 256), np.float32))
    b.node("FULLY_CONNECTED", [x, weights, None], [b.output(product)], "FullyConnectedOptions")
    return b.build()


def compiles(model, files, **settings):
    return "jit" in running.run_files(model, files, **settings).model.report.backends


def test_jit_is_used_where_the_work_repays_it(demo):
    light, heavy = product_model(1, 8), product_model(4096, 4096)
    np.save("x.npy", np.zeros(1))
    assert not compiles(light, ["x.npy"] * 1000)
    assert not compiles(heavy, ["x.npy"])
    assert compiles(heavy, ["x.npy"] * 20)
    assert not compiles(heavy, ["x.npy"])  # though its kernels are in the cache now
    assert compiles(light, ["x.npy"], backends=["jit"])


def test_each_window_of_a_sound_counts_as_work(demo):
    model, rate = product_model(64, 4096), Preprocessing(sample_rate=64 * 256)
    for seconds in (1, 600):
        soundfile.write(f"{seconds}.wav", np.zeros(100 * seconds), 100)
    assert not compiles(model, ["1.wav"], preprocessing=rate)
    assert compiles(model, ["600.wav"], preprocessing=rate)


def test_each_file_starts_from_the_initial_state(demo):
    b = Builder()
    one, zero = b.constant([[1.0]]), b.constant([0.0])
    inputs = [b.input([1, 1]), one, one, zero, b.tensor([1, 1], variable=True)]
    b.node("RNN", inputs, [b.output([1, 1], name="sum")], "RNNOptions")
    np.save("x.npy", [[2.0]])
    assert [r.outputs["sum"].item() for r in running.run_files(b.build(), ["x.npy"] * 2)] == [2, 2]


def test_json_stays_standard_for_nan(demo):
    np.save("nan.npy", np.full((1, 7, 5, 1), np.nan))
    text = litelower("run", "digits.tflite", "nan.npy", "--format=json", "--backends=numpy").stdout
    assert json.loads(text, parse_constant=pytest.fail)["results"][0]["outputs"][0]["max"] == "nan"


def test_verbose_writes_the_delegation_log(demo):
    assert "numpy" in litelower("run", "digits.tflite", "-v", "--backends", "numpy").stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("broken.tflite", 1, "error[reshape-target]: node 1 RESHAPE"),
        ("digits.tflite --backends= --no-fallback", 1, "not-delegated"),
        ("digits.tflite digit.png", 2, "give --mean and --std"),
        ("digits.tflite digit.png --mean 0.5 --std 0.2", 2, "multiply yours by 255"),
        ("digits.tflite digit.png --mean 1,2,3", 2, "3 numbers, but the input has 1"),
        ("digits.tflite digit.png --mean dark", 2, "is not one number"),
        ("digits.tflite missing.png", 2, "missing.png: No such file"),
        ("digits.tflite labels.txt --std 255", 2, "labels.txt: this is not a picture"),
        ("digits.tflite x.npy", 2, "takes float32 [1,7,5,1], but this is float64 [2]"),
        ("digits.tflite --labels digit.png", 2, "is not text"),
        ("digits.tflite --signature other", 2, "no signature 'other'"),
        ("digits.tflite -o out.csv", 2, "must end in .npy or .npz"),
        ("sub.tflite x.npy", 2, "one .npy file for each"),
        ("sub.tflite digit.png", 2, "one .npy file for each"),
        ("sub.tflite named.npz -o named.npz", 2, "is an input"),
        ("sub.tflite named.npz -o out.npy", 2, "write an .npz file"),
    ],
)
def test_mistakes_get_a_message(subtraction, arguments, status, message):
    result = litelower("run", *arguments.split())
    assert result.exit_code == status
    assert message in result.stderr


@corpus.needs_corpus
@pytest.mark.parametrize(
    ("model", "arguments", "answer"),
    [
        (
            "coral_mobilenet_v2_224_int8",
            "grace_hopper.jpg --labels imagenet_labels.txt",
            "military uniform",
        ),
        ("coral_mobilenet_v2_224_uint8", "grace_hopper.jpg", "military uniform"),
        ("support_ssd_mobilenet_v1_uint8_postprocess", "grace_hopper.jpg", "person"),
        ("support_yamnet_int8", "yes_1000ms.wav", "Speech"),
    ],
)
def test_real_models(model, arguments, answer, monkeypatch):
    monkeypatch.chdir(corpus.FOLDER / "inputs")
    assert predictions(corpus.path(model), *arguments.split())[0]["label"] == answer

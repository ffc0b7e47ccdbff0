"""`convert` from Keras and SavedModel.

TensorFlow is slow to start. So the script that makes the models also converts them, with the
worker's function called in its own process, and one test goes through the command and a worker.
"""

import signal
import subprocess
import sys
import time
from importlib.util import find_spec

import numpy as np
import psutil
import pytest
from PIL import Image

import litelower
from support import cli, oracle

pytestmark = pytest.mark.skipif(not find_spec("tensorflow"), reason="needs the convert extra")

MAKE_MODELS = """
import keras, numpy as np
from keras import layers

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
picture = keras.Sequential([
    keras.Input((12, 12, 3)), layers.Conv2D(8, 3, activation="relu"), layers.BatchNormalization(),
    layers.MaxPooling2D(), layers.Flatten(), layers.Dropout(0.5), layers.Dense(10),
])
picture.save("picture.keras")
picture.save("picture.h5")
picture.export("saved")
pictures = rng.uniform(-1, 1, (16, 12, 12, 3)).astype("float32")
np.savez("picture.npz", x=pictures, y=picture(pictures))

words, extra = keras.Input((3, 4), name="words"), keras.Input((3,), name="extra")
outputs = [layers.LSTM(6, name="topic")(words), layers.Dense(2, name="mood")(extra)]
pair = keras.Model([words, extra], outputs)
pair.save("pair.keras")
inputs = [rng.uniform(-1, 1, (16, *each.shape[1:])).astype("float32") for each in pair.inputs]
topic, mood = pair(inputs)
np.savez("pair.npz", words=inputs[0], extra=inputs[1], topic=topic, mood=mood)

import litelower.tools.convert.worker
litelower.tools.convert.translate = litelower.tools.convert.worker.run
for source, mode in [
    ("picture.keras", "none"), ("picture.h5", "float16"), ("saved", "dynamic"), ("saved", "int8")
]:
    litelower.convert(source, f"{mode}.tflite", quantize=mode, batch=2, calibration=pictures)
litelower.convert("pair.keras", "pair-none.tflite")
litelower.convert("pair.keras", "pair-int8.tflite", quantize="int8", calibration="pair.npz")
litelower.convert("picture.keras", "open.tflite")

# Four large samples stretch the input's range, and only the other 96 suffer from it.
dense = keras.Sequential([keras.Input((8,)), layers.Dense(4, "tanh", use_bias=False)])
dense.save("dense.keras")
samples = rng.uniform(-0.3, 0.3, (100, 8)).astype("float32")
samples[::25] *= 300
try:
    litelower.convert("dense.keras", "dense.tflite", quantize="int8", calibration=samples)
except litelower.ModelError as error:
    open("dense.txt", "w").write(str(error))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("keras")
    script = subprocess.run([sys.executable, "-c", MAKE_MODELS], cwd=path, capture_output=True)
    assert script.returncode == 0, script.stderr.decode()
    return path


def real_outputs(content, *inputs):
    """By stock LiteRT, with quantized inputs and outputs converted."""
    stock = oracle.interpreter(content, "xnnpack")
    for detail, array in zip(stock.get_input_details(), inputs, strict=True):
        scale, zero_point = detail["quantization"]
        array = np.round(array / scale + zero_point).clip(-128, 127) if scale else array
        stock.set_tensor(detail["index"], array.astype(detail["dtype"]))
    stock.invoke()
    return [
        (stock.get_tensor(detail["index"]).astype(float) - zero_point) * (scale or 1)
        for detail in stock.get_output_details()
        for scale, zero_point in [detail["quantization"]]
    ]


def picture_error(folder, path):
    data = np.load(folder / "picture.npz")
    return oracle.relative_rms(real_outputs(path.read_bytes(), data["x"][:2])[0], data["y"][:2])


@pytest.mark.parametrize(
    ("mode", "weights", "error"),
    [
        ("none", "float32", 1e-5),
        ("float16", "float16", 2e-3),
        ("dynamic", "int8", 3e-2),
        ("int8", "int8", 0.1),
    ],
)
def test_each_mode_converts_and_runs(folder, mode, weights, error):
    report = litelower.inspect(path := folder / f"{mode}.tflite")
    assert weights in {t.type for node in report.nodes for t in node.inputs if t.is_constant}
    assert report.inputs[0].type == ("int8" if mode == "int8" else "float32")
    assert picture_error(folder, path) < error


def test_an_open_batch_is_checked_on_random_inputs_and_stays_open(folder):
    (detail,) = oracle.interpreter((folder / "open.tflite").read_bytes()).get_input_details()
    assert detail["shape_signature"].tolist() == [-1, 12, 12, 3]


def test_int8_is_checked_on_every_sample(folder):
    assert "conversion-mismatch" in (folder / "dense.txt").read_text()
    assert not (folder / "dense.tflite").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the worker's memory map")
def test_tensorflow_ends_with_the_command(folder):
    arguments = ["-m", "litelower", "convert", "picture.keras", "-o", "never.tflite"]
    with psutil.Popen([sys.executable, *arguments], cwd=folder) as command:
        while not (workers := command.children()):
            assert command.poll() is None
            time.sleep(0.05)
        while not any("tensorflow" in part.path for part in workers[0].memory_maps()):
            time.sleep(0.05)
        command.send_signal(signal.SIGTERM)
    time.sleep(1)
    assert not workers[0].is_running() or workers[0].status() == psutil.STATUS_ZOMBIE


def test_the_command_calibrates_on_a_folder_of_pictures(folder, tmp_path):
    for number, picture in enumerate(np.load(folder / "picture.npz")["x"]):
        Image.fromarray(np.uint8(picture * 127.5 + 127.5)).save(tmp_path / f"{number}.png")
    output, scaling = tmp_path / "out.tflite", ["--mean", "127.5", "--std", "127.5"]
    options = ["--quantize", "int8", "--batch", "2", "--calibration", tmp_path, *scaling]
    done = cli.litelower("convert", folder / "picture.keras", "-o", output, *options)
    assert (done.exit_code, done.stderr) == (0, "")
    assert picture_error(folder, output) < 0.1


@pytest.mark.parametrize(("mode", "error"), [("none", 1e-5), ("int8", 0.1)])
def test_a_recurrent_model_keeps_its_order_and_names(folder, mode, error):
    data = np.load(folder / "pair.npz")
    content = (folder / f"pair-{mode}.tflite").read_bytes()
    (signature,) = oracle.interpreter(content).get_signature_list().values()
    assert sorted(signature["outputs"]) == ["mood", "topic"]
    results = real_outputs(content, data["words"][:1], data["extra"][:1])
    for result, name in zip(results, ("topic", "mood"), strict=True):
        assert oracle.relative_rms(result, data[name][:1]) < error

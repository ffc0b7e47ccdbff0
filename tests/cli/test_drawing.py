"""`run -o` with pictures: boxes, masks and timelines."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

import litelower as library
from litelower import Builder, Preprocessing
from litelower.render.drawing.style import colour_of
from support import corpus
from support.cli import litelower
from support.described import describe_outputs

PIXELS = ["--mean", "0", "--std", "255"]
GREY = (90, 90, 90)


@pytest.fixture(autouse=True)
def scene(demo):
    Image.new("RGB", (400, 200), GREY).save("grey.png")
    halves = Image.new("RGB", (400, 200), (200, 0, 0))
    halves.paste((0, 0, 200), (200, 100, 400, 200))
    halves.save("corner.png")


def run(*arguments):
    result = litelower("run", *arguments)
    assert result.exit_code == 0, result.stderr
    return result


def only_result(model, file, **settings):
    (result,) = library.run_files(model, file, preprocessing=Preprocessing(std=[255]), **settings)
    return result


def detector():
    """The standard operator finds class 1 at x 0.5 to 0.9, y 0.4 to 0.8, and faintly class 0."""
    b = Builder()
    b.node("MEAN", [b.input([1, 8, 8, 3]), b.constant([0, 1, 2, 3])], [mean := b.tensor([])])
    b.node("MUL", [mean, b.constant(np.zeros((1, 2, 4), "f"))], [shifts := b.tensor([1, 2, 4])])
    anchors = b.constant([[0.6, 0.7, 0.4, 0.4], [0.7, 0.2, 0.2, 0.2]])
    inputs = [shifts, b.constant([[[0, 0.9], [0.3, 0]]]), anchors]
    outputs = [b.output(shape) for shape in ([1, 2, 4], [1, 2], [1, 2], [1])]
    b.graph.outputs = b.graph.outputs[::-1]
    options = {"num_classes": 2, "max_detections": 2, "max_classes_per_detection": 1}
    options |= {f"{axis}_scale": 1.0 for axis in "yxhw"} | {"nms_iou_threshold": 0.5}
    b.custom("TFLite_Detection_PostProcess", inputs, outputs, options)
    Path("detector.tflite").write_bytes(b.build())
    return "detector.tflite"


def test_boxes_are_drawn_on_the_picture_at_its_own_size():
    run(detector(), "grey.png", *PIXELS, "-o", "out.png")
    drawn = Image.open("out.png")
    assert drawn.size == (400, 200)
    edges = [(200, 120), (359, 120), (340, 80), (300, 159)]
    assert [drawn.getpixel(at) for at in edges] == [colour_of(1)] * 4
    assert drawn.getpixel((300, 120)) == drawn.getpixel((40, 150)) == GREY
    assert len(drawn.crop((200, 66, 260, 79)).getcolors()) > 5  # the letters of its label
    run(detector(), "grey.png", *PIXELS, "-o", "out.png", "--min-score", 0.2)
    assert Image.open("out.png").getpixel((40, 150)) == colour_of(0)


def test_a_picture_is_drawn_upright():
    (tags := Image.Exif())[0x0112] = 6
    Image.open("grey.png").save("turned.jpg", exif=tags)
    assert library.draw(only_result(detector(), "turned.jpg")).size == (200, 400)


@pytest.mark.parametrize(
    ("form", "numbers"),
    [
        (([1, 0, 3, 2], 1), [0.25, 0.5, 0.75, 1]),
        (([0, 1, 2, 3], 2), [0.5, 0.25, 0.5, 0.5]),
        (([0, 1, 2, 3], 3, True), [12, 4, 8, 4]),
    ],
)
def test_metadata_tells_where_the_boxes_are(form, numbers):
    b = Builder()
    b.input([1, 8, 16, 3])
    for values in ([[0.75]], [[numbers]], [[1]]):
        b.node("ABS", [b.constant(values, "float32")], [b.output(np.shape(values))])
    describe_outputs(b, "score", ("location", *form), "category")
    Path("two.txt").write_text("cat\ndog\n")
    (found,) = only_result(b.build(), "grey.png", labels="two.txt").detections
    assert (found.label, found.score, found.box) == ("dog", 0.75, (0.25, 0.5, 0.75, 1))


def segmenter(form):
    """Each pixel's class is its strongest colour."""
    b = Builder()
    x = b.input([1, 8, 8, 3])
    if form == "classes":
        b.node("ARG_MAX", [x, b.constant(3)], [b.output([1, 8, 8], "int64")], "ArgMaxOptions",
               output_type="int64")  # fmt: skip
    elif form == "softmax":
        b.node("SOFTMAX", [x], [b.output([1, 8, 8, 3])], "SoftmaxOptions", beta=1.0)
    elif form == "planes":
        b.node("TRANSPOSE", [x, b.constant([0, 3, 1, 2])], [b.output([1, 3, 8, 8])])
    else:
        inputs = [x, b.constant([[[[-1.0, 0, 1]]]]), b.constant([0.0])]
        b.node("CONV_2D", inputs, [y := b.tensor([1, 8, 8, 1])], "Conv2DOptions", stride_w=1,
               stride_h=1)  # fmt: skip
        b.node("LOGISTIC" if form == "probability" else "ABS", [y], [b.output([1, 8, 8, 1])])
    Path("segmenter.tflite").write_bytes(b.build())
    return "segmenter.tflite"


@pytest.mark.parametrize("form", ["classes", "softmax", "planes", "probability"])
def test_a_mask_is_drawn_with_its_legend(form):
    names = ["background", "sea"] if form == "probability" else ["background", "grass", "sea"]
    Path("names.txt").write_text("\n".join(names))
    arguments = [segmenter(form), "corner.png", *PIXELS, "--labels", "names.txt"]
    assert "25.0%  sea" in run(*arguments, "-o", "out.png").stdout
    drawn, colour = Image.open("out.png"), colour_of(len(names) - 1)
    assert drawn.size == (400, 200)
    assert drawn.getpixel((100, 150)) == drawn.getpixel((300, 50)) == (200, 0, 0)
    blend = (150 * np.array(colour) + 105 * np.array([0, 0, 200])) / 255
    np.testing.assert_allclose(drawn.getpixel((300, 150)), blend, atol=1)
    assert colour in [each for _, each in drawn.crop((0, 0, 100, 50)).getcolors(5000)]
    (entry,) = json.loads(run(*arguments, "--format=json").stdout)["results"]
    assert [(s["label"], s["share"]) for s in entry["mask"]] == [
        ("background", 0.75),
        ("sea", 0.25),
    ]


@pytest.mark.parametrize("form", ["planes", "depth"])
def test_a_picture_or_a_depth_map_is_not_taken_for_a_mask(form):
    result = only_result(segmenter(form), "corner.png")
    assert result.mask is None
    with pytest.raises(ValueError, match="nothing to draw"):
        library.draw(result)


def test_an_array_s_output_is_no_mask_without_labels():
    np.save("x.npy", np.ones((1, 8, 8, 3)))
    assert only_result(segmenter("softmax"), "x.npy").mask is None


def listener(seconds):
    """Class 1 is a positive signal, in windows of half a second."""
    b = Builder()
    weights = b.constant(np.float32([[-1] * 500, [1] * 500]) / 50)
    b.node("FULLY_CONNECTED", [b.input([1, 500]), weights, None], [b.output([1, 2])])
    signal = np.concatenate([np.full(round(1000 * abs(s)), np.sign(s) / 2) for s in seconds])
    soundfile.write("long.wav", signal, 1000)
    Path("listener.tflite").write_bytes(b.build())
    Path("two.txt").write_text("low\nhigh\n")
    return ["listener.tflite", "long.wav", "--sample-rate=1000", "--labels=two.txt"]


def test_a_long_sound_gets_a_timeline():
    arguments = listener([-2, 1, -62, 0.05])
    text = run(*arguments, "-o", "out.png").stdout
    assert "0:02.0 to 0:03.0  5.0000  high" in text
    (entry,) = json.loads(run(*arguments, "--format=json").stdout)["results"]
    heard = [(each["start"], each["end"], each["label"]) for each in entry["timeline"]]
    assert heard == [(0, 2, "low"), (2, 3, "high"), (3, pytest.approx(65.05), "low")]
    drawn = np.asarray(Image.open("out.png"))
    low, high = (np.flatnonzero((drawn == colour_of(i)).all(2).any(0)) for i in (0, 1))
    seconds = (high[[0, -1]] - low[0]) / (low[-1] - low[0]) * 65.05
    np.testing.assert_allclose(seconds, [2, 3], atol=0.1)


def test_a_short_event_shows_in_an_hour_of_sound():
    listener([-1800, 0.5, -1800])
    settings = Preprocessing(sample_rate=1000)
    (result,) = library.run_files("listener.tflite", "long.wav", preprocessing=settings)
    assert [(each.start, each.index) for each in result.timeline.stretches][1] == (1800, 1)
    assert (np.asarray(library.draw(result)) == colour_of(1)).all(2).any()


def test_a_folder_of_pictures_is_mirrored():
    Path("in/more").mkdir(parents=True)
    for name in ("a.jpg", "more/a.png"):
        Image.open("grey.png").save(f"in/{name}")
    Path("in/bad.png").write_text("no picture")
    assert litelower("run", detector(), "in", *PIXELS, "-o", "out").exit_code == 2
    assert sorted(map(str, Path("out").rglob("*.*"))) == ["out/a.png", "out/more/a.png"]
    Image.open("corner.png").save("in/a.png")
    run("digits.tflite", "in/a.jpg", "in/a.png", *PIXELS, "-o", "v1.0/")
    assert sorted(file.name for file in Path("v1.0").iterdir()) == ["a.jpg.png", "a.png.png"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("grey.png -o grey.png", "is an input"),
        ("grey.png corner.png -o .", "is an input"),
        ("grey.png corner.png -o out.png", "give a folder"),
        ("grey.png -o labels.txt/", "is a file"),
        ("grey.png -o nowhere/out.png", "No such file"),
        ("-o out.png", "drawn for pictures and sounds"),
    ],
)
def test_mistakes_get_a_message_and_lose_nothing(arguments, message):
    model, before = detector(), Path("grey.png").read_bytes()
    result = litelower("run", model, *arguments.split(), *PIXELS)
    assert (result.exit_code, Path("grey.png").read_bytes()) == (2, before)
    assert message in result.stderr


@corpus.needs_corpus
@pytest.mark.parametrize("name", ["support_deeplabv3_f32", "coral_deeplabv3_dm05_uint8"])
def test_real_segmenters_find_the_person(name):
    photo = corpus.FOLDER / "inputs" / "grace_hopper.jpg"
    (result,) = library.run_files(corpus.path(name), photo)
    assert result.mask.shares[0].index == 15
    changed = np.asarray(library.draw(result)) != np.asarray(Image.open(photo))
    assert changed[250, 260].any() and not changed[200, 490].any()

"""Pictures, sounds, labels and metadata. The models copy their input, to show what was fed."""

import io
import json
import zipfile

import flatbuffers
import numpy as np
import pytest
import soundfile
from PIL import Image

from litelower import Builder, Preprocessing, run_files
from litelower.tools.media.labels import parse_labels

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
RAW = Preprocessing(mean=[0], std=[1])


def copier(shape, type="float32", metadata=None, **quantization):
    b = Builder()
    x, y = b.input(shape, type, **quantization), b.output(shape, type, name="y", **quantization)
    b.node("RESHAPE", [x, b.constant(shape)], [y])
    if metadata:
        b.model.metadata["TFLITE_METADATA"] = np.frombuffer(metadata, np.uint8)
    return b.build()


def fed(model, path, preprocessing=None):
    (result,) = run_files(model, path, preprocessing=preprocessing, backends=["numpy"])
    if result.error:
        raise result.error
    return result.outputs["y"]


def metadata(mean=None, std=None, sample_rate=None, label_file=None):
    """A TFLITE_METADATA flatbuffer for one input and one output."""
    fb = flatbuffers.Builder()

    def table(offsets=None, numbers=None):
        fb.StartObject(8)
        for field, offset in (offsets or {}).items():
            fb.PrependUOffsetTRelativeSlot(field, offset, 0)
        for field, number in (numbers or {}).items():
            fb.PrependUint32Slot(field, number, 0)
        return fb.EndObject()

    def only(offset):
        fb.StartVector(4, 1, 4)
        fb.PrependUOffsetTRelative(offset)
        return fb.EndVector()

    given, output = {}, {}
    if mean:
        vectors = [fb.CreateNumpyVector(np.float32(values)) for values in (mean, std)]
        given[4] = only(table({1: table(dict(enumerate(vectors)))}, {0: 1}))
    if sample_rate:
        given[3] = table({1: table(numbers={0: sample_rate})}, {0: 4})
    if label_file:
        output[6] = only(table({0: fb.CreateString(label_file)}, {2: 2}))
    fb.Finish(table({3: only(table({2: only(table(given)), 3: only(table(output))}))}), b"M001")
    return bytes(fb.Output())


@pytest.fixture
def png(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    return tmp_path / "a.png"


def test_layouts(png):
    np.testing.assert_array_equal(fed(copier([1, 6, 8, 3]), png, RAW)[0], PIXELS)
    np.testing.assert_array_equal(fed(copier([6, 8, 3]), png, RAW), PIXELS)
    np.testing.assert_array_equal(fed(copier([2, 6, 8, 3]), png, RAW), [PIXELS] * 2)
    np.testing.assert_array_equal(fed(copier([1, 3, 6, 8]), png, RAW)[0], PIXELS.transpose(2, 0, 1))
    swapped = fed(copier([1, 6, 8, 3]), png, Preprocessing(std=[1], bgr=True))
    np.testing.assert_array_equal(swapped[0], PIXELS[..., ::-1])


@pytest.mark.parametrize("shape", [[1, 6, 8, 1], [1, 1, 6, 8], [1, 6, 8], [6, 8]])
def test_grey_inputs_get_luminance(png, shape):
    luminance = PIXELS @ [0.299, 0.587, 0.114]
    np.testing.assert_allclose(fed(copier(shape), png, RAW).reshape(6, 8), luminance, atol=0.51)


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(fed(copier([6, 8, 3]), tmp_path / "turned.png", RAW), PIXELS)


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 90, "jpg", [90, 90, 90]),
        ("1", 1, "bmp", [255, 255, 255]),
        ("I;16", 0x8080, "png", [128, 128, 128]),
        ("RGBA", (10, 20, 30, 255), "png", [10, 20, 30]),
        ("RGBA", (10, 20, 30, 0), "png", [255, 255, 255]),
        ("P", (10, 20, 30), "gif", [10, 20, 30]),
        ("CMYK", (255, 0, 0, 0), "tiff", [0, 255, 255]),
    ],
)
def test_modes_at_another_size(tmp_path, mode, colour, suffix, expected):
    Image.new(mode, (31, 50), colour).save(path := tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(fed(copier([6, 8, 3]), path, RAW), np.full((6, 8, 3), expected))


def test_metadata_normalises_and_flags_override_it(png):
    model = copier([6, 8, 3], metadata=metadata([10, 20, 30], [2]))
    np.testing.assert_array_equal(fed(model, png), (PIXELS - [10, 20, 30]) / 2)
    np.testing.assert_array_equal(fed(model, png, RAW), PIXELS)


def test_quantized_by_the_scale_and_zero_point(png):
    model = copier([6, 8, 3], "int8", scale=0.5, zero_point=-100)
    expected = np.clip(PIXELS.astype(int) - 20 - 100, -128, 127)
    np.testing.assert_array_equal(fed(model, png, Preprocessing([20], [2])), expected)
    with pytest.raises(ValueError, match="give --mean and --std"):
        fed(model, png)


def test_bytes_that_span_a_usual_range_need_no_flags(png):
    np.testing.assert_array_equal(fed(copier([6, 8, 3], "uint8"), png), PIXELS)
    signed = copier([6, 8, 3], "int8", scale=1 / 255, zero_point=-128)
    np.testing.assert_array_equal(fed(signed, png), PIXELS.astype(int) - 128)


def test_damaged_metadata_is_as_good_as_none(png):
    model = copier([6, 8, 3], metadata=metadata([1], [2])[:30])
    np.testing.assert_array_equal(fed(model, png, RAW), PIXELS)


def tone(rate, seconds):
    return 0.5 * np.sin(2 * np.pi * 200 * np.arange(int(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("rate", "channels", "subtype"),
    [(8000, 1, "PCM_16"), (44100, 2, "PCM_24"), (48000, 1, "FLOAT"), (8000, 1, "PCM_U8")],
)
def test_sound_is_mixed_and_resampled(tmp_path, rate, channels, subtype):
    soundfile.write(tmp_path / "a.wav", np.tile(tone(rate, 0.1), (channels, 1)).T, rate, subtype)
    samples = fed(copier([1, 800], metadata=metadata(sample_rate=8000)), tmp_path / "a.wav")[0]
    np.testing.assert_allclose(samples[50:-50], tone(8000, 0.1)[50:-50], atol=0.01)


def test_a_long_sound_is_cut_into_windows(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.arange(1, 11, dtype=np.int16), 8000)
    windows = fed(copier([4], "int16"), path, Preprocessing(sample_rate=8000))
    assert windows.tolist() == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 0, 0]]
    with pytest.raises(ValueError, match="give --sample-rate"):
        fed(copier([4]), path)
    with pytest.raises(ValueError, match="is not a waveform"):
        fed(copier([1, 49, 10]), path)


def test_the_models_own_labels(tmp_path):
    content = io.BytesIO(copier([1, 3], metadata=metadata(label_file="names.txt")))
    with zipfile.ZipFile(content, "a") as archive:
        archive.writestr("names.txt", "ant\nbee\ncat\n")
    np.save(tmp_path / "x.npy", [[0.2, 0.7, 0.1]])
    (result,) = run_files(content.getvalue(), tmp_path / "x.npy", top=2, backends=["numpy"])
    assert [prediction.label for prediction in result.predictions] == ["bee", "ant"]


NAMES = ["café", "tench, Tinca tinca", "4 wheeler"]
PLAIN = "\n".join(NAMES)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode(),
        (PLAIN.replace("\n", " \r\n") + "\r\n\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\n\n").encode("utf-16"),
        PLAIN.replace("\n", "\r").encode("cp1252"),
        json.dumps(NAMES).encode(),
        json.dumps(dict(enumerate(NAMES))).encode(),
        str(dict(enumerate(NAMES))).replace("', ", "',\n ").encode(),
        *(
            (heading + "".join(row.format(i + first, NAMES[i]) + "\n" for i in (2, 0, 1))).encode()
            for heading, row, first in [
                ("", "{}  {}", 0),
                ("", "{}:{}", 0),
                ("", "{}\t{}", 1),
                ("", '"{}";"{}"', 0),
                ("index,name\n", '{},"{}"', 0),
                ("index,id,name\n", '{},/m/09x0r,"{}"', 0),
                ("class_id;Label;notes\n", "{};{};checked", 0),
                ("name\tindex\n", "{1}\t{0}", 0),
            ]
        ),
    ],
)
def test_label_files_as_people_save_them(content):
    assert parse_labels(content, 3) == dict(enumerate(NAMES))


def test_labels_that_only_look_indexed():
    assert parse_labels(b"5 euro\n10 euro\n", 2) == {0: "5 euro", 1: "10 euro"}
    assert parse_labels(b"1.0 l\n2.0 l\n", 2) == {0: "1.0 l", 1: "2.0 l"}
    assert parse_labels(b"1\n0\n", 2) == {0: "1", 1: "0"}


@pytest.mark.parametrize(
    "content", [b"id,name\n0.0,ant\n1.0,bee\n", b"0.0\tant\n1.0\tbee\n", b"bee,1.0\nant,0.0\n"]
)
def test_label_indices_written_as_floats(content):
    assert parse_labels(content, 2) == {0: "ant", 1: "bee"}


def test_labels_with_gaps():
    assert parse_labels(b"0 ant\n3 bee\n", 4) == {0: "ant", 3: "bee"}
    assert parse_labels(b"ant\n\nbee\n", 3) == {0: "ant", 1: "", 2: "bee"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"ant\nbee\n", "2 labels, but the model has 3 classes; if its first class is the back"),
        (b"pets\nant\nbee\ncat\n", "if the first line, 'pets', is a heading"),
        (b"0 ant\n1 bee\n7 cat\n", "indices up to 7"),
        (b"index,a,b\n0,x,y\n1,x,y\n2,x,y\n", "call one of them 'name'"),
        (b"", "empty"),
    ],
)
def test_labels_that_do_not_fit_are_refused(content, message):
    with pytest.raises(ValueError, match=message):
        parse_labels(content, 3)

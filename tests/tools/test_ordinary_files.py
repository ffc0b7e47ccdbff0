"""Folders, deep pictures and long sounds: nothing is misread, and nothing is skipped in silence."""

import os
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from litelower import Builder, Preprocessing, run_files
from litelower.tools.media.finding import SUFFIXES
from support import corpus
from support.cli import litelower

GREY = np.arange(0, 256, 17, dtype=np.uint8).reshape(4, 4)
RAW, RATE = Preprocessing(mean=[0], std=[1]), Preprocessing(sample_rate=8000)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def copier(shape, type="float32", names=("x",), outputs=("y",), **quantization):
    b = Builder()
    for name, output in zip(names, outputs, strict=True):
        x = b.input(shape, type, name=name, **quantization)
        b.node(
            "RESHAPE", [x, b.constant(shape)], [b.output(shape, type, name=output, **quantization)]
        )
    return b.build()


def results(model, paths, preprocessing=None, **options):
    return list(run_files(model, paths, preprocessing=preprocessing, backends=["numpy"], **options))


def save(values):
    for name, value in values.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        np.save(name, [float(value)])


NAMES = ("serving_default_input_ids:0", "attention_mask", "token_type_ids")
TEXT_MODEL = copier([1], names=NAMES, outputs="abc")


def fed_numbers(paths):
    return [[y.item() for y in result.outputs.values()] for result in results(TEXT_MODEL, paths)]


@pytest.mark.parametrize("pattern", ["d/{0}/{1}.npy", "d/{0}_{1}.npy", "d/{1}-{0}.npy"])
def test_files_go_to_the_inputs_of_their_names(pattern):
    stems = ("input_ids", "Attention_Mask", "token_type_ids")
    save({pattern.format(k, stem): 10 * k + i for k in (1, 2) for i, stem in enumerate(stems)})
    assert fed_numbers("d") == [[10, 11, 12], [20, 21, 22]]


def test_names_outrank_the_order_of_a_shell(caplog):
    save({"attention_mask.npy": 2, "input_ids.npy": 1, "token_type_ids.npy": 3})
    assert fed_numbers(".") == [[1, 2, 3]]
    assert not caplog.text
    assert fed_numbers(sorted(os.listdir())) == [[1, 2, 3]]
    assert "not in the given order" in caplog.text


def test_a_folder_s_alphabet_is_no_order():
    save({"d/q.npy": 1, "d/p.npy": 2, "d/r.npy": 3})
    assert fed_numbers(["d/q.npy", "d/p.npy", "d/r.npy"]) == [[1, 2, 3]]
    with pytest.raises(ValueError, match=r"p\.npy is named after no input"):
        fed_numbers("d")


def test_a_sample_that_lacks_a_file_is_reported():
    save({f"d/1/{n}.npy": 1 for n in ("input_ids", *NAMES[1:])} | {"d/2/input_ids.npy": 1})
    whole, lacking = results(TEXT_MODEL, "d")
    assert whole.error is None
    assert "lacks a file" in str(lacking.error)


@pytest.mark.parametrize(
    "pixels",
    [
        GREY / np.float32(255),
        np.float32(GREY),
        np.int32(GREY),
        np.int32(GREY) * 257,
        np.uint16(GREY),
    ],
    ids=["floats to 1", "floats to 255", "int32 to 255", "int32 to 65535", "uint16 to 255"],
)
def test_deep_tiffs_keep_their_brightness(pixels, caplog):
    Image.fromarray(pixels).save("a.tif")
    np.testing.assert_array_equal(results(copier([4, 4]), "a.tif", RAW)[0].outputs["y"], GREY)
    assert "is taken for white" in caplog.text


@pytest.mark.parametrize(
    "pixels", [np.float32(GREY) - 100, np.int32(GREY) << 20, GREY * np.float32("nan")]
)
def test_a_tiff_of_unknown_range_is_refused(pixels):
    Image.fromarray(pixels).save("a.tif")
    assert "black and white are unknown" in str(results(copier([4, 4]), "a.tif", RAW)[0].error)


@pytest.mark.parametrize("suffix", SUFFIXES["picture"].split())
def test_every_listed_picture_format_decodes(suffix):
    Image.new("L", (8, 8), 90).save(f"a{suffix}")
    np.testing.assert_allclose(results(copier([4, 4]), ".", RAW)[0].outputs["y"], 90, atol=2)


@pytest.mark.parametrize("suffix", SUFFIXES["sound"].split())
def test_every_listed_sound_format_decodes(suffix):
    formats = {".aif": "AIFF", ".aifc": "AIFF", ".oga": "OGG", ".opus": "OGG", ".wave": "WAV"}
    tone = 0.5 * np.sin(np.arange(16000) / 8)
    subtype = "OPUS" if suffix == ".opus" else None
    soundfile.write(f"a{suffix}", tone, 16000, subtype, format=formats.get(suffix))
    assert results(copier([8000]), ".", RATE)[0].outputs["y"].std() == pytest.approx(0.35, abs=0.02)


def test_what_is_left_out_is_named(caplog):
    Path("d").mkdir()
    frames = [Image.new("L", (4, 4), shade) for shade in (0, 99)]
    frames[0].save("d/a.gif", save_all=True, append_images=frames[1:])
    np.savez("d/b.npz", x=np.zeros((4, 4)), spare=0)
    for name in ("c.heic", "d.m4a", ".e.png"):
        Path("d", name).write_bytes(b"\0\0\0\x18ftypheic")
    assert len(results(copier([4, 4]), "d", RAW)) == 2
    for words in ("first of 2 frames", "no input for ['spare']", "c.heic", "d.m4a", ".e.png"):
        assert words in caplog.text


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_linked_folders_are_followed_once():
    save({"d/a.npy": 1, "elsewhere/b.npy": 2})
    for link, target in {"d/more": "../elsewhere", "elsewhere/up": "../d", "d/z.npy": "no"}.items():
        os.symlink(target, link)
    first, second, broken = results(copier([1]), "d")
    assert (first.outputs["y"], second.outputs["y"]) == (1, 2)
    assert isinstance(broken.error, FileNotFoundError)


def test_a_file_with_another_ending_goes_by_its_content():
    soundfile.write("voice.dat", np.full(8, 0.5), 8000, format="WAV")
    Path("table.csv").write_text("1,2,3\n")
    voice, table = results(copier([8]), ["voice.dat", "table.csv"], RATE)
    assert voice.outputs["y"].tolist() == [0.5] * 8
    assert "numbers with numpy.save" in str(table.error)


def test_the_last_piece_of_a_sound_counts_for_its_length():
    soundfile.write("a.wav", [0] * 8 + [0.5], 8000)
    (result,) = results(copier([1, 4]), "a.wav", RATE, top=1)
    assert result.outputs["y"][:, 0].tolist() == [[0] * 4, [0] * 4, [0.5, 0, 0, 0]]
    assert result.predictions[0].score == pytest.approx(0.5 / 9)


def test_a_long_sound_is_never_whole_in_memory():
    b = Builder()
    b.node("SUM", [b.input([8000]), b.constant([0])], [b.output([], name="y")], "ReducerOptions")
    soundfile.write("a.wav", np.full((200 * 16000, 2), 2**13, np.int16), 16000)
    job = run_files(b.build(), "a.wav", preprocessing=RATE, backends=["numpy"])
    tracemalloc.start()
    (result,) = job
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(result.outputs["y"], [2000] * 200, rtol=1e-3)
    assert peak < os.path.getsize("a.wav") / 8


def test_a_flat_spectrogram_takes_no_sound():
    soundfile.write("a.wav", np.zeros(99), 8000)
    with pytest.raises(ValueError, match=r"not a waveform: it holds 0 to 25\.5"):
        results(copier([1, 60], "int8", scale=0.1, zero_point=-128), "a.wav", RATE)
    assert not results(copier([1, 60], "int8", scale=1 / 128), "a.wav", RATE)[0].error
    b = Builder()
    picture = b.tensor([1, 6, 10, 1])
    b.node("RESHAPE", [b.input([1, 60]), b.constant([1, 6, 10, 1])], [picture])
    inputs = [picture, b.constant(np.ones((1, 3, 3, 1), np.float32)), b.constant([0.0])]
    b.node("CONV_2D", inputs, [b.output([1, 6, 10, 1])], "Conv2DOptions", stride_w=1, stride_h=1)
    with pytest.raises(ValueError, match="reads it as a 6x10 spectrogram"):
        results(b.build(), "a.wav", RATE)


def test_every_row_of_a_batch_is_ranked():
    b = Builder()
    b.node("RESHAPE", [b.input([2, 1, 3]), b.constant([2, 3])], [b.output([2, 3])])
    np.save("x.npy", [[[1.0, 0, 0]], [[0, 0, 1]]])
    (result,) = results(b.build(), "x.npy", top=1)
    assert [(p.row, p.index) for p in result.predictions] == [(0, 0), (1, 2)]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_utf_8_loses_nothing():
    save({"d/a.npy": 1, os.fsdecode(b"d/caf\xe9.npy"): 2})
    Path("m.tflite").write_bytes(copier([1]))
    assert litelower("run", "m.tflite", "d", "-o", "out.npz").exit_code == 0
    assert dict(np.load("out.npz")) == {"d/a.npy:y": 1, "d/caf%E9.npy:y": 2}


def test_tensor_names_stay_inside_an_archive():
    names = ["../../up", "/root", "..\\up", "a/../b", "a/_/b", "C:/x", "dense/out:0"]
    Path("m.tflite").write_bytes(copier([1], names="abcdefg", outputs=names))
    assert litelower("run", "m.tflite", "-o", "out.npz").exit_code == 0
    safe = ["_/_/up", "_root", ".._up", "a/_/b", "a/_/b_", "_C:/x", "dense/out:0"]
    assert zipfile.ZipFile("out.npz").namelist() == [f"{name}.npy" for name in safe]


@corpus.needs_corpus
def test_a_detector_takes_a_label_map_that_counts_from_one():
    inputs = corpus.FOLDER / "inputs"
    names = (inputs / "coco_labels.txt").read_text().splitlines()
    items = [f'item {{ id: {i} name: "{n}" }}' for i, n in enumerate(names, 1) if n != "n/a"]
    model = corpus.path("support_ssd_mobilenet_v1_uint8_postprocess")
    for lines in (items, ["???", *names], names):
        Path("labels").write_text("\n".join(lines))
        (result,) = run_files(model, inputs / "grace_hopper.jpg", labels="labels")
        assert result.predictions[0].label == "person"

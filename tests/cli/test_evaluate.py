"""`evaluate`, on a model whose best class is the largest number in its input."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import litelower as library
from litelower import Builder
from litelower_models import sample
from support import corpus, oracle
from support.cli import litelower

NAMES = ["ant", "bee", "Sea lion, seal", "crane", "élan", "fox", "gnu"]
# Each sample's true class, and the class that the model answers. The true one is then last.
SAMPLES = [(0, 0), (0, 0), (0, 0), (1, 1), (1, 0), (1, 0), (2, 2), (2, 2), (4, 4), (4, 4)]
FOLDERS = {0: "ant", 1: "Bee", 2: "sea_lion", 4: "élan"}


def save(name, gains=(1,) * 7, type="float32", **quantization):
    b = Builder()
    x, count = b.input([1, len(gains)], type, name="x", **quantization), len(gains)
    if quantization:
        b.node("DEQUANTIZE", [x], [x := b.tensor([1, count])])
    b.node("MUL", [x, b.constant(gains, "float32")], [b.output([1, count])])
    Path(name).write_bytes(b.build())


@pytest.fixture(autouse=True)
def rows(demo):
    save("m.tflite")
    Path("names.txt").write_text("\n".join(NAMES), encoding="utf-8")
    rows = np.full((len(SAMPLES), 7), 0.5, np.float32)
    for place, (truth, answer) in enumerate(SAMPLES):
        rows[place, truth], rows[place, answer] = 0.25, 1
        Path("data", FOLDERS[truth]).mkdir(parents=True, exist_ok=True)
        np.save(f"data/{FOLDERS[truth]}/{place}.npy", rows[place][None])
    return rows


def measured(*arguments):
    result = litelower("evaluate", *arguments, "--format=json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def refusal(*arguments):
    result = litelower("evaluate", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    return result.stderr


def test_a_folder_of_classes():
    Path("data/__MACOSX").mkdir()
    for stray in ("README.txt", ".DS_Store", "__MACOSX/x.png"):
        Path("data", stray).touch()
    (model,) = measured("m.tflite", "data", "--labels=names.txt")["models"]
    assert (model["top1"], model["top5"], model["samples"]) == (0.8, 0.8, 10)
    assert model["top1_interval"] == pytest.approx([0.4902, 0.9433], abs=1e-4)  # Wilson's
    worst = model["classes"][0]
    assert (worst["label"], worst["correct"], worst["mistaken_for"]) == ("bee", 1, "ant")
    text = litelower("evaluate", "m.tflite", "data", "--labels=names.txt").stdout
    assert "80.00%  49.0% to 94.3%" in text
    assert "bee    33.3%  1 of 3  ant (2)" in text


def test_top_5_counts_the_five_best():
    data = {"x": np.tile(-np.arange(7.0), (7, 1)), "y": np.arange(7)}
    seen = []
    (model,) = library.evaluate("m.tflite", data, progress=lambda *n: seen.append(n)).models
    assert (model.top1, model.top5, seen[-1]) == (1 / 7, 5 / 7, (7, 7))


def test_ties_and_nan_earn_nothing(caplog):
    data = {"x": np.ones((7, 7)), "y": np.arange(7)}
    save("nan.tflite", [np.nan] * 7)
    tied, broken = library.evaluate(["m.tflite", "nan.tflite"], data).models
    assert (tied.correct, tied.top5, broken.top5) == (1, 5 / 7, 0)
    assert "NaN for 7 samples" in caplog.text


def test_where_models_part():
    save("other.tflite", [0.1, 1, 1, 1, 1, 1, 1])
    report = measured("m.tflite", "other.tflite", "m.tflite", "data", "--labels=names.txt")
    assert [model["top1"] for model in report["models"]] == [0.8, 0.5, 0.8]
    assert report["models"][1]["against_first"] == {
        "gained": 0, "lost": 3, "p_value": pytest.approx(2 / 2**3)
    }  # fmt: skip
    assert sorted(Path(each["source"]).stem for each in report["disagreements"]) == [*"01245"]
    text = litelower("evaluate", "m.tflite", "other.tflite", "data", "--labels=names.txt").stdout
    assert "gains 0 and loses 3" in text
    assert "data/ant/0.npy  ant    ant 1.00  bee 0.50" in text


@pytest.mark.parametrize(("least", "status"), [(0.8, 0), ("80%", 0), (0.81, 1), (81, 1), ("x", 2)])
def test_a_least_accuracy_is_a_check(least, status):
    arguments = ["m.tflite", "data", "--labels=names.txt", "--min-accuracy", least]
    assert litelower("evaluate", *arguments).exit_code == status


def test_an_unreadable_file_is_reported_and_fails_the_command():
    Path("data/ant/0.npy").write_text("cut short")
    result = litelower("evaluate", "m.tflite", "data", "--labels=names.txt", "--min-accuracy=0.1")
    assert result.exit_code == 2
    assert "9 samples of 4 classes, without 1 " in result.stdout
    assert "data/ant/0.npy: this is not a whole" in result.stderr


def renumber(shift):
    for index, name in FOLDERS.items():
        Path("data", name).rename(f"data/{index + shift:02}")


def test_subfolders_may_be_class_numbers():
    renumber(0)
    assert measured("m.tflite", "data")["models"][0]["top1"] == 0.8


def test_shifted_numbers_are_noticed():
    renumber(1)
    assert "add -1 to --label-offset" in litelower("evaluate", "m.tflite", "data").stderr
    assert measured("m.tflite", "data", "--label-offset=-1")["models"][0]["top1"] == 0.8


def test_numbers_that_are_also_labels_are_ambiguous():
    renumber(0)
    Path("names.txt").write_text(json.dumps([f"{n:02}" for n in (1, 0, 2, 3, 4, 5, 6)]))
    arguments = ["m.tflite", "data", "--labels=names.txt"]
    assert "--classes numbers or --classes names" in refusal(*arguments)
    assert measured(*arguments, "--classes=numbers")["models"][0]["top1"] == 0.8
    assert measured(*arguments, "--classes=names")["models"][0]["top1"] == 0.6


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ant", "ants", "'ants' matches none of the model's labels; did you mean 'ant'?"),
        ("ant", "seal", "'sea_lion' and 'seal' are both class 2"),
        ("ant", "0", "'0' matches none"),
        ("ant", "train", "give the folder that holds"),
        ("ant/0.npy", "0.npy", "is in no class's subfolder"),
    ],
)
def test_unclear_folders_are_refused(old, new, message):
    Path("data", old).rename(Path("data", new))
    assert message in refusal("m.tflite", "data", "--labels=names.txt")


def test_names_are_never_guessed():
    assert "give --labels" in refusal("m.tflite", "data")
    Path("names.txt").write_text("\n".join([*NAMES[:-1], "ant"]), encoding="utf-8")
    assert "classes 0 ('ant') and 6 ('ant')" in refusal("m.tflite", "data", "--labels=names.txt")


@pytest.mark.parametrize(
    ("heading", "row", "encoding"),
    [
        ("", "{file},{name}", "utf-8"),
        ("file,label\r\n", '"{file}","{name}"\r', "utf-8-sig"),
        ("Our test set\n\nEtikett;Bild\n", "{name};{windows};;", "cp1252"),
        ("\tpath\tsplit\tLabel\tclass_id\n", "7\t{file}\ttest\t{name}\t0", "utf-16"),
        ("", "{file} {number}", "utf-8"),
        ("size,path,class\nkB,-,-\n", "1,{file},{number}", "utf-8"),
        ("path,target\n", "{file},{number}.0\n,", "utf-8"),
        ("# file, label\n", "{file}, {label}", "utf-8"),
    ],
)
def test_tables_as_people_save_them(heading, row, encoding):
    lines = [
        row.format(
            file=(file := f"{FOLDERS[truth]}/{place}.npy"), windows=file.replace("/", "\\"),
            name=FOLDERS[truth], number=truth, label=NAMES[truth],
        )
        for place, (truth, _) in enumerate(SAMPLES)
    ]  # fmt: skip
    Path("data/list.csv").write_bytes((heading + "\n".join(lines)).encode(encoding))
    (model,) = measured("m.tflite", "data/list.csv", "--labels=names.txt")["models"]
    assert (model["samples"], model["top1"]) == (10, 0.8)


def test_a_table_with_a_column_for_each_class():
    lines = [", ".join(["filename", *FOLDERS.values()])] + [
        ", ".join([f"{FOLDERS[truth]}/{place}.npy", *(str(int(k == truth)) for k in FOLDERS)])
        for place, (truth, _) in enumerate(SAMPLES)
    ]
    Path("data/list.csv").write_text("\n".join(lines), encoding="utf-8")
    assert measured("m.tflite", "data/list.csv", "--labels=names.txt")["models"][0]["top1"] == 0.8


def test_python_may_give_a_pair_of_arrays_and_a_list_of_names(rows):
    names = np.array(NAMES)[TRUTHS]
    assert library.evaluate("m.tflite", (rows, names), labels=NAMES).models[0].top1 == 0.8
    with pytest.raises(ValueError, match="inputs, labels"):
        library.evaluate("m.tflite", rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("file,label\n", "no row with a file and its label"),
        ("ant/0.npy,0\nant/9.npy,0", "line 2: there is no file 'ant/9.npy'"),
        ("ant/0.npy,0\nant/1.npy,", "line 2: 'ant/1.npy' has no label"),
        ("file,label\nant/1.npy,\nant/0.npy,0", "line 2: 'ant/1.npy' has no label"),
        ("ant/1.npy\nant/0.npy,0", "line 1: 'ant/1.npy' has no label"),
        ("file,label\nant/1.np,0\nant/0.npy,0", "line 2: there is no file 'ant/1.np'"),
        ("ant/1.np,0\nant/0.npy,0", "line 1: there is no file 'ant/1.np'"),
        ("ant/0.npy,0\nant/0.npy,1", "is '0' in line 1, but '1' in line 2"),
        ("ant/0.npy,0,1", "not clear which holds the labels"),
        ("file,label,class\nant/0.npy,0,1", "not clear which holds the labels"),
        ("ant/0.npy,7", "classes 0 to 6; if the data counts from 1"),
    ],
)
def test_unclear_tables_are_refused(text, message):
    Path("data/list.csv").write_text(text)
    assert message in refusal("m.tflite", "data/list.csv")


TRUTHS = np.array([truth for truth, _ in SAMPLES])


@pytest.mark.parametrize(
    "arrays",
    [
        lambda x: {"x": x, "y": TRUTHS},
        lambda x: {"arr_0": x[:, None], "arr_1": TRUTHS[:, None].astype(float)},
        lambda x: {"labels": np.eye(7)[TRUTHS], "features": x.astype(np.float64)},
        lambda x: {"x_train": x, "y_train": 0 * TRUTHS, "x_test": x, "y_test": TRUTHS},
        lambda x: {"x": x, "y": np.array(NAMES)[TRUTHS]},
        lambda x: {"X_train": x, "Y_train": 0 * TRUTHS, "X_val": x, "Y_val": TRUTHS},
        lambda x: {"data": x, "y_true": TRUTHS, "files": TRUTHS.astype(str), "classes": NAMES},
    ],
)
def test_one_archive_serves_a_float_and_a_quantized_model(rows, arrays):
    save("q.tflite", type="int8", scale=1 / 255, zero_point=-128)
    np.savez("data.npz", **arrays(rows))
    report = measured("m.tflite", "q.tflite", "data.npz", "--labels=names.txt")
    assert [model["top1"] for model in report["models"]] == [0.8, 0.8]
    assert report["disagreements"] == []


def test_files_of_real_values_without_their_batch_serve_both_too(rows):
    save("q.tflite", type="int8", scale=1 / 255, zero_point=-128)
    for file in Path("data").rglob("*.npy"):
        np.save(file, rows[int(file.stem)])
    arguments = ["m.tflite", "q.tflite", "data", "--labels=names.txt"]
    assert [model["top1"] for model in measured(*arguments)["models"]] == [0.8, 0.8]
    np.save("data/ant/0.npy", 255 * rows[0])
    assert "the quantized input keeps only" in litelower("evaluate", *arguments).stderr


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (lambda x: {"x": x}, "one array called y or labels"),
        (lambda x: {"x": x, "y": TRUTHS, "labels": TRUTHS}, "one array called y or labels"),
        (lambda x: {"x": x[1:], "y": TRUTHS}, "has 10 labels, but 'x' is [9,7]"),
        (lambda x: {"x": x[:0], "y": TRUTHS[:0]}, "has no samples"),
        (lambda x: {"x": x[:, 1:], "y": TRUTHS}, "the model takes float32 [1,7]"),
        (lambda x: {"x": x.astype(np.int8), "y": TRUTHS}, "'x' is int8"),
        (lambda x: {"x": x * np.nan, "y": TRUTHS}, "NaN"),
        (lambda x: {"x": x, "y": TRUTHS / 3}, "one whole number"),
        (lambda x: {"x": x, "y": TRUTHS - 1}, "classes 0 to 6"),
        (lambda x: {"x": x, "y": TRUTHS.astype(object)}, "pickled objects are not read"),
    ],
)
def test_unclear_archives_are_refused(rows, arrays, message):
    np.savez("data.npz", **arrays(rows))
    assert message in refusal("m.tflite", "data.npz")


def test_pictures_and_pixels_agree_with_litert():
    digits, rng = np.arange(40) % 10, np.random.default_rng(0)
    noisy = [sample.smudged_digit(digit) + rng.normal(0, 0.5, (7, 5)) for digit in digits]
    pixels = np.uint8(np.clip(noisy, 0, 1) * 255)
    calls = [[np.float32(each[None, :, :, None]) / 255] for each in pixels]
    answers = [scores.argmax() for (scores,) in oracle.run_litert("digits.tflite", calls)]
    assert 0.5 < (expected := np.mean(answers == digits)) < 1
    np.savez("pixels.npz", images=pixels, labels=digits)
    for place, (digit, each) in enumerate(zip(digits, pixels, strict=True)):
        Path(f"png/{digit}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(each).save(f"png/{digit}/{place}.png")
    for data in ("png", "pixels.npz"):
        assert "give --mean and --std" in refusal("digits.tflite", data)
        assert measured("digits.tflite", data, "--std=255")["models"][0]["top1"] == expected


def test_one_probability_stands_for_two_classes():
    b = Builder()
    b.node("LOGISTIC", [b.input([1, 1])], [b.output([1, 1])])
    data = {"x": np.array([-2.0, -1, 1, 2]), "y": np.array([0, 1, 1, 1])}
    assert library.evaluate(b.build(), data).models[0].top1 == 0.75


def test_inputs_go_by_name_and_scores_are_chosen(rows):
    b = Builder()
    a, c = b.input([1, 7], name="a"), b.input([1, 7], name="c")
    b.node("SUB", [a, c], [b.output([1, 7], name="scores")])
    b.node("NEG", [a], [b.output([1, 7], name="features")])
    data = {"c": 0 * rows, "a": rows, "y": TRUTHS}
    with pytest.raises(ValueError, match="choose with --scores"):
        library.evaluate(b.build(), data)
    assert library.evaluate(b.build(), data, scores="scores").models[0].top1 == 0.8


def test_misplaced_arguments_get_a_message():
    b = Builder()
    b.node("NEG", [b.input([3, 3])], [b.output([3, 3])])
    Path("map.tflite").write_bytes(b.build())
    assert "and then the labelled data" in refusal("m.tflite")
    assert "is no labelled data" in refusal("m.tflite", "m.tflite")
    assert "No such file" in refusal("m.tflite", "missing")
    assert "needs a classifier's row of scores" in refusal("map.tflite", "data")


@corpus.needs_corpus
def test_real_models_with_their_own_labels():
    for folder, file in (
        ("a/military_uniform", "grace_hopper.jpg"),
        ("b/speech", "yes_1000ms.wav"),
    ):
        Path(folder).mkdir(parents=True)
        shutil.copy(corpus.FOLDER / "inputs" / file, folder)
    for name, data in (("coral_mobilenet_v2_224_uint8", "a"), ("support_yamnet_int8", "b")):
        assert library.evaluate(corpus.path(name), data).models[0].top1 == 1

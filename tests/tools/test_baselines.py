"""Baselines, from Python and from the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import litelower
from litelower import check_baseline
from litelower.tools.regress.baseline import fingerprints
from support import corpus
from support.cli import litelower as command
from support.regressed import small_model

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(autouse=True)
def outside_ci(monkeypatch):
    monkeypatch.delenv("CI", raising=False)


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "small.tflite").write_bytes(small_model())
    return path


@pytest.fixture
def baseline(tmp_path):
    return tmp_path / "baseline.json"


def broken_model():
    b = litelower.Builder()
    b.node("RELU", [b.input([2])], [b.output([3])])
    return b.build()


def folder_of(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(small_model())
    return folder


def changes(old, new, baseline, **settings):
    check_baseline({"m": old}, baseline, update=True, **settings)
    return list(map(str, check_baseline({"m": new}, baseline).drifts))


def dense(weights, *after, type="float32", activation="none"):
    b = litelower.Builder()
    inputs = [b.input([1, 32]), b.constant(weights, "float32"), None]
    x, options = b.tensor([1, 8]), {"fused_activation_function": activation}
    b.node("FULLY_CONNECTED", inputs, [x], "FullyConnectedOptions", **options)
    for op in after:
        b.node(op, [x], [x := b.tensor([1, 8], type)])
    b.graph.outputs = (x,)
    return b.build()


WEIGHTS = np.random.default_rng(0).normal(size=(8, 32))


def test_other_weights_are_a_change(baseline):
    weights, outputs = changes(small_model(), small_model(seed=1), baseline)
    assert weights == "m: 2 of its 2 weight tensors changed"
    assert outputs.startswith("m output 0: its values have moved by about")


def test_other_weights_show_where_the_outputs_are_blank(baseline):
    old, new = (dense(w, "ZEROS_LIKE") for w in (WEIGHTS, WEIGHTS[::-1]))
    assert changes(old, new, baseline) == ["m: 1 of its 1 weight tensors changed"]


def test_other_options_show_in_the_outputs(baseline):
    [change] = changes(dense(WEIGHTS), dense(WEIGHTS, activation="relu"), baseline)
    assert "output 0: its values have moved" in change


def test_weights_that_were_rounded_otherwise_are_no_change(baseline):
    assert changes(dense(WEIGHTS), dense(np.nextafter(np.float32(WEIGHTS), 9)), baseline) == []


def test_another_type_or_shape_is_a_change(baseline):
    old, new = (dense(WEIGHTS, "CAST", type=type) for type in ("int32", "int64"))
    assert changes(old, new, baseline, backends=["numpy"]) == [
        "m output 0: was int32 [1,8], is int64 [1,8]"
    ]


@corpus.each_model(
    [
        "mlperf_resnet8_f32",
        "mlperf_kws_hybrid",
        "mlperf_vww_int8",
        "microwakeword_vad_streaming_int8",
        "litert_multi_signatures",
        "support_ssd_mobilenet_v1_uint8_postprocess",
    ]
)
def test_a_fingerprint_holds_where_sums_are_rounded_otherwise(name, baseline, monkeypatch):
    check_baseline(corpus.path(name), baseline, backends=["numpy"])
    assert json.loads(baseline.read_text())["models"][f"{name}.tflite"]["outputs"]
    monkeypatch.setattr(fingerprints, "load", lambda model, _: litelower.load(model))
    assert check_baseline(corpus.path(name), baseline)


def long_chain(rewritten=(), inserted=(), prefix="layer"):
    b = litelower.Builder()
    x = b.input([1, 8])
    for i in range(200):
        if i in inserted:
            b.node("ABS", [x], [x := b.tensor([1, 8], name=f"new{i}")])
        op = "RELU6" if i in rewritten else ("TANH", "RELU", "LOGISTIC")[i % 3]
        b.node(op, [x], [x := b.tensor([1, 8], name=f"{prefix}{i}")])
    b.graph.outputs = (x,)
    return b.build()


@pytest.mark.parametrize("prefix", ["layer", "renamed"])
def test_eight_changed_nodes_give_eight_lines(prefix, baseline):
    new = long_chain(rewritten=(1, 40, 91, 130), inserted=(3, 60, 120, 150), prefix=prefix)
    lines = changes(long_chain(), new, baseline, backends=["numpy"])
    assert len(lines) == 8
    assert "m node 41: was RELU delegated, is RELU6 delegated" in lines
    assert "m node 61: was absent, is ABS delegated" in lines


@corpus.each_model(["yolox_nano_f16"])
def test_a_node_that_was_rewritten_as_several_gives_one_line(name, baseline):
    source = corpus.path(name)
    converted = litelower.convert(source, check=False)
    rewritten = sum(change.kind == "rewrite" for change in converted.changes)
    lines = changes(source, converted.content, baseline, backends=["xnnpack"])
    assert 0 < len(lines) <= rewritten


@pytest.mark.parametrize("moved", [False, True])
def test_a_model_that_has_gone_from_the_folder_is_a_change(moved, tmp_path, baseline):
    folder = folder_of(tmp_path / "models", "a.tflite", "b.tflite", "deep/c.tflite")
    other = folder_of(tmp_path / "other", "d.tflite")
    check_baseline([folder, other], baseline)
    assert all(check_baseline(x, baseline) for x in (folder, folder / "deep", folder / "a.tflite"))
    folder = folder.rename(tmp_path / "moved") if moved else folder
    (folder / "deep/c.tflite").unlink()
    result = command("regress", folder, "--baseline", baseline)
    assert result.exit_code == 1
    assert "c.tflite is in the baseline, but not in the folder\n1 change" in result.stdout
    assert "c.tflite has gone" in check_baseline(folder, baseline, update=True).notes[0]
    assert check_baseline([folder, other], baseline)


def test_a_model_keeps_its_name_when_its_namesake_goes(tmp_path, baseline):
    check_baseline(folder_of(tmp_path, "a/model.tflite", "b/model.tflite"), baseline)
    shutil.rmtree(tmp_path / "a")
    assert [drift.model for drift in check_baseline(tmp_path, baseline).drifts] == [
        "a/model.tflite"
    ]


def test_an_update_with_other_back_ends_keeps_the_other_models(tmp_path, baseline):
    check_baseline(folder_of(tmp_path, "a.tflite", "b.tflite"), baseline, backends=["numpy"])
    before = json.loads(baseline.read_text())["models"]
    command(
        "regress", tmp_path / "a.tflite", "--baseline", baseline, "--update", "--backends=xnnpack"
    )
    after = json.loads(baseline.read_text())["models"]
    assert (after["a.tflite"]["backends"], after["b.tflite"]) == (["xnnpack"], before["b.tflite"])
    assert check_baseline(tmp_path, baseline)


def test_recording_an_ill_formed_model_says_so(model, baseline):
    model.write_bytes(broken_model())
    said = command("regress", model, "--baseline", baseline).stdout
    assert "small.tflite is ill-formed [output-shape]" in said
    with pytest.warns(UserWarning, match="ill-formed"):
        check_baseline(model, baseline, update=True)


def test_in_ci_a_missing_baseline_fails(model, baseline, monkeypatch):
    monkeypatch.setenv("CI", "true")
    result = command("regress", model, "--baseline", baseline)
    assert (result.exit_code, baseline.exists()) == (1, False)
    assert "--update" in result.stdout
    assert not check_baseline(model, baseline)
    assert check_baseline(model, baseline, update=True).recorded
    assert check_baseline(model, baseline)


def test_format_1_opens_checks_and_survives_an_update(tmp_path, baseline):
    shutil.copy(STORED / "baseline_v1.json", baseline)
    folder = folder_of(tmp_path / "models", "small.tflite")
    (folder / "broken.tflite").write_bytes(broken_model())
    (folder / "fed.tflite").write_bytes(small_model(axes_are_fed=True))
    assert check_baseline(folder, baseline)
    assert baseline.read_bytes() == (STORED / "baseline_v1.json").read_bytes()
    swapped = {"fed.tflite": small_model()}
    report = check_baseline(swapped, baseline).to_dict()
    assert report["format_version"] == 1
    assert (
        report["drifts"][0].items()
        >= {
            "model": "fed.tflite",
            "node": "0:2",
            "recorded": {"op": "MEAN", "status": "dynamic", "codes": ["dynamic-shape"]},
            "found": {"op": "MEAN", "status": "delegated", "codes": []},
        }.items()
    )

    only = folder_of(tmp_path / "only", "small.tflite")
    assert len(check_baseline(only, baseline).drifts) == 2
    check_baseline(only, baseline, update=True)
    assert check_baseline(only, baseline)
    assert check_baseline(folder, baseline)
    assert not check_baseline(swapped, baseline)


def test_format_2_as_it_was_first_written_still_checks():
    """Neither the seeded inputs nor the projections may change under a stored fingerprint."""
    assert check_baseline({"small.tflite": small_model()}, STORED / "baseline_v2.json")
    assert not check_baseline({"small.tflite": small_model(seed=1)}, STORED / "baseline_v2.json")


@pytest.mark.parametrize("field", ["nodes", "weights", "outputs", "tolerances", "tensors"])
@pytest.mark.parametrize("junk", [7, [[]], {"output 0": [1]}])
def test_a_damaged_record_is_refused(field, junk, model, baseline):
    content = json.loads((STORED / "baseline_v2.json").read_text())
    content["models"]["small.tflite"][field] = junk
    baseline.write_text(json.dumps(content))
    with pytest.raises(ValueError, match="is not a litelower baseline"):
        check_baseline(model, baseline)


def test_a_baseline_notices_a_node_that_stops_being_delegated(model, tmp_path):
    arguments = ("regress", model, "--baseline", baseline := tmp_path / "baseline.json")
    assert "Recorded 3 nodes" in command(*arguments, "--backends", "xnnpack").stdout
    stored = json.loads(baseline.read_text())
    assert (stored["format_version"], stored["backends"]) == (2, ["xnnpack"])
    mean = {"op": "MEAN", "status": "delegated", "codes": []}
    assert mean.items() <= stored["models"]["small.tflite"]["nodes"]["0"][2].items()
    assert command(*arguments).exit_code == 0

    model.write_bytes(small_model(axes_are_fed=True))
    changed = command(*arguments)
    assert changed.exit_code == 1
    assert "node 2: was MEAN delegated, is MEAN dynamic [dynamic-shape]" in changed.stdout
    assert json.loads(baseline.read_text()) == stored
    assert command(*arguments, "--update").exit_code == 0
    assert check_baseline(model, baseline)


def test_a_baseline_tells_models_of_one_name_apart(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "model.tflite").write_bytes(small_model())
    assert check_baseline(tmp_path, baseline := tmp_path / "baseline.json").recorded
    assert list(json.loads(baseline.read_text())["models"]) == ["a/model.tflite", "b/model.tflite"]
    assert "new is not in the baseline" in repr(check_baseline({"new": small_model()}, baseline))


def test_a_baseline_saved_on_windows_is_read(model, tmp_path):
    check_baseline(model, baseline := tmp_path / "baseline.json")
    baseline.write_bytes(baseline.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert check_baseline(model, baseline)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a litelower baseline"),
        (b'{"format": "other"}', "is not a litelower baseline"),
        (small_model(), "is not a litelower baseline"),
        (b'{"format": "litelower-baseline", "format_version": 3}', "has format version 3"),
    ],
    ids=["empty", "foreign", "model", "newer"],
)
def test_another_file_is_no_baseline_and_is_kept(content, message, model, tmp_path):
    (baseline := tmp_path / "baseline.json").write_bytes(content)
    result = command("regress", model, "--baseline", baseline, "--update")
    assert result.exit_code == 2
    assert message in result.stderr
    assert baseline.read_bytes() == content

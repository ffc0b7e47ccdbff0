import json

import numpy as np
import pytest

from support.cli import litelower
from support.networks import Network
from support.transformers import Decoder


@pytest.fixture
def model(tmp_path):
    net = Network(0, "float32", (1, 8, 8, 4))
    x = net.conv(net.input, 4, 3)
    net.finish(net.conv(net.binary("ADD", x, net.input), 6))
    (tmp_path / "model.tflite").write_bytes(net.b.build())
    return tmp_path / "model.tflite"


def test_each_engine_gets_latency_load_time_and_memory(model):
    result = litelower("bench", model, "--seconds", "0", "--backends", "jit", "--format", "json")
    ours, stock = json.loads(result.stdout)["engines"]
    assert [ours["engine"], ours["nodes"], stock["engine"]] == ["jit", 3, "litert"]
    for row in (ours, stock):
        assert 0 < row["median"] <= row["p90"] <= row["p99"]
        assert row["load"] > 0 and row["cold_load"] > 0 and row["memory_bytes"] > 0


@pytest.mark.parametrize(
    ("backend", "groups"),
    [("jit", [[0, 1], [2]]), ("numpy", [[0], [1], [2]]), ("xnnpack", [[0, 1, 2]])],
)
def test_a_profile_names_the_files_own_nodes(model, backend, groups):
    arguments = ("bench", model, "--profile", "--seconds", "0", "--backends", backend)
    entries = json.loads(litelower(*arguments, "--format", "json").stdout)["profile"]
    assert [[index for _, index in entry["nodes"]] for entry in entries] == groups
    assert sum(entry["operations"] for entry in entries) == 2 * 64 * (4 * 36 + 6 * 4)
    assert {entry["backend"] for entry in entries} == {backend}
    assert "GOP/s" in litelower(*arguments).stdout


@pytest.mark.parametrize("threads", [1, 2])
def test_convolutions_that_share_kernels_are_counted_once(tmp_path, threads):
    net = Network(0, "float32", (1, 32, 32, 16))
    net.finish(net.conv(net.conv(net.conv(net.input, 16, 3), 16, 3), 16, 3))
    path = tmp_path / "winograd.tflite"
    path.write_bytes(net.b.build())
    arguments = ("--profile", "--seconds", "0", "--backends", "jit", "--threads", str(threads))
    entries = json.loads(litelower("bench", path, *arguments, "--format", "json").stdout)["profile"]
    assert [index for entry in entries for _, index in entry["nodes"]] == [0, 1, 2]
    assert sum(entry["operations"] for entry in entries) == 3 * 2 * 32 * 32 * 16 * 16 * 9


def test_html_needs_a_profile(model):
    assert litelower("bench", model, "--format", "html").exit_code == 2
    assert (
        "<html"
        in litelower("bench", model, "--profile", "--seconds", "0", "--format", "html").stdout
    )


@pytest.fixture
def decoder(tmp_path):
    """A language model, and an archive with inputs for both of its signatures."""
    small = Decoder(form="plain", layers=1)
    (tmp_path / "decoder.tflite").write_bytes(small.build())
    arrays = {
        f"{key}/{name}": array
        for key in small.lengths
        for name, array in (small.inputs(key, [7], 3) | small.empty_cache()).items()
    }
    np.savez(tmp_path / "inputs.npz", **arrays)
    arrays["decode/tokens"][...] = small.vocabulary
    np.savez(tmp_path / "stray.npz", **arrays)
    return tmp_path / "decoder.tflite"


def test_a_signature_is_timed_on_real_inputs(decoder):
    arguments = ("--signature", "decode", "--seconds", "0", "--backends", "numpy")
    inputs = ("--input", decoder.with_name("inputs.npz"))
    result = litelower("bench", decoder, *arguments, *inputs, "--format", "json")
    assert all(row["median"] > 0 for row in json.loads(result.stdout)["engines"])
    assert result.stderr == ""
    stray = litelower(
        "bench", decoder, "--profile", *arguments, "--input", decoder.with_name("stray.npz")
    )
    assert stray.exit_code == 1 and "EMBEDDING_LOOKUP" in stray.stderr
    unknown = litelower("bench", decoder, "--signature", "encode")
    assert unknown.exit_code == 2 and "['prefill_8', 'decode']" in unknown.stderr


@pytest.mark.parametrize(("chosen", "subgraph"), [((), 0), (("--signature", "decode"), 1)])
def test_a_profile_opens_with_totals_by_operator(decoder, chosen, subgraph):
    arguments = ("bench", decoder, "--profile", "--seconds", "0", "--backends", "numpy", *chosen)
    arguments += ("--input", decoder.with_name("inputs.npz"))
    report = json.loads(litelower(*arguments, "--format", "json").stdout)
    entries, totals = report["profile"], {total["op"]: total for total in report["totals"]}
    assert {node[0] for entry in entries for node in entry["nodes"]} == {subgraph}
    assert totals["FULLY_CONNECTED"]["count"] == 8 and totals["SOFTMAX"]["count"] == 1
    seconds = [total["seconds"] for total in totals.values()]
    assert seconds == sorted(seconds, reverse=True)
    assert sum(seconds) == pytest.approx(sum(entry["seconds"] for entry in entries))
    assert litelower(*arguments).stdout.split()[:2] == ["operator", "count"]

"""`litelower log`, on what the real runtimes print."""

import json
import random
import textwrap

import numpy as np
import pytest

from litelower import Builder, explain_log
from litelower_models.sample import digit_model
from support import real_gpu
from support.cli import litelower, litelower_process
from support.other_runtimes import needs_2_14, needs_micro, outcomes, save


def around(add_node, shape=(1, 4, 4, 8), type="float32"):
    """Two RELUs, the node as node 2, and one more RELU."""
    b = Builder()
    tensors = [b.input(shape, type), *(b.tensor(shape, type) for _ in range(3))]
    b.node("RELU", tensors[:1], tensors[1:2])
    b.node("RELU", tensors[1:2], tensors[2:3])
    add_node(b, tensors[2], tensors[3])
    b.node("RELU", tensors[3:], [b.output(shape, type)])
    return b.build()


def unary(op, version=1):
    def add(b, x, y):
        b.graph.nodes[b.node(op, [x], [y])].version = version

    return around(add)


def custom(name):
    return around(lambda b, x, y: b.custom(name, [x], [y]))


def log_of(runtime, model, tmp_path, *options):
    return outcomes(runtime, [save(tmp_path, "model", model)], *options)[0].log


def nodes(finding):
    return [(each.subgraph, each.node) for each in finding.nodes]


def only(log, model, kind):
    report = explain_log(log, model)
    assert report.matches_model, report
    (finding,) = [finding for finding in report.findings if finding.kind == kind]
    assert finding.message.split()[0] in log.replace("\r\n", "\n").split("\n")[finding.line - 1]
    return finding


def is_foreign(log):
    report = explain_log(log, digit_model())
    return report.matches_model is False and not any(f.nodes for f in report.findings)


@needs_2_14
@pytest.mark.parametrize(
    ("model", "kind", "cause", "fix"),
    [
        (unary("SIN", 2), "operator-version", "older than 2.23", "which cures it"),
        (unary("STABLEHLO_CBRT"), "unknown-operator", "STABLEHLO_CBRT", "update the runtime"),
        (custom("Mine.v2"), "custom-operator", "Mine.v2 is a custom", 'AddCustom("Mine.v2"'),
        (custom("Mine"), "node-failed", "Mine is a custom", "AddCustom"),
        (custom("edgetpu-custom-op"), "custom-operator", "Edge TPU", "libedgetpu"),
        (custom("FlexErf"), "flex-operator", "FlexErf", "select-tf-ops"),
        (
            around(lambda b, x, y: b.node("RESHAPE", [x, b.constant([3, 3])], [y])),
            "node-failed",
            "has 9 elements",
            "",
        ),
    ],
    ids=range(7),
)
def test_an_older_runtime(tmp_path, model, kind, cause, fix):
    log = log_of("tflite", model, tmp_path)
    finding = only(log, model, kind)
    assert nodes(finding) == [(0, 2)]
    assert cause in finding.cause
    assert fix in finding.fix
    assert is_foreign(log)
    assert kind in {each.kind for each in explain_log(log).findings}


def test_a_delegates_node_that_the_file_lacks():
    from ai_edge_litert.interpreter import Interpreter

    b = Builder()
    x, y = b.input([1, 8], "int8", scale=1.0), b.tensor([1, 8], "int8", scale=1.0)
    b.node("MAXIMUM", [x, x], [y])
    weights = b.constant(np.ones((2, 8), np.int8), scale=1.0)
    result = b.output([1, 2], "int8", scale=1 / 512)
    b.node("FULLY_CONNECTED", [y, weights, None], [result], "FullyConnectedOptions")
    with pytest.raises(RuntimeError) as raised:
        Interpreter(model_content=b.build()).allocate_tensors()
    finding = only(str(raised.value), b.build(), "node-failed")
    assert "node 2 is not in the file" in finding.cause
    assert nodes(finding) == [(0, 1)]


@needs_2_14
def test_a_node_that_fails_on_its_values(tmp_path):
    b = Builder()
    b.node("GATHER", [b.constant([1.0]), b.input([1], "int32")], [b.output([1])], "GatherOptions")
    finding = only(log_of("tflite", b.build(), tmp_path), b.build(), "node-failed")
    assert nodes(finding) == [(0, 0)]
    assert "index out of bounds" in finding.cause
    assert "values" in finding.fix


@needs_micro
@pytest.mark.parametrize(
    ("model", "kind", "cause", "fix"),
    [
        (unary("SIGN"), "micro-operator", "no kernel for SIGN", "write a kernel"),
        (unary("RELU_0_TO_1"), "micro-operator", "no kernel for RELU_0_TO_1", "which cures it"),
        (custom("Mine"), "micro-operator", "no kernel for Mine", "write a kernel"),
        (around(lambda b, x, y: b.node("NEG", [x], [y]), type="int16"), "node-failed", "int16", ""),
        (around(lambda b, x, y: b.node("EXP", [x], [y]), type="int16"), "node-failed", "int16", ""),
    ],
    ids=range(5),
)
def test_micro(tmp_path, model, kind, cause, fix):
    log = log_of("micro", model, tmp_path)
    finding = only(log, model, kind)
    assert nodes(finding) == [(0, 2)]
    assert cause in finding.cause
    assert fix in finding.fix
    assert is_foreign(log)


@needs_micro
@pytest.mark.parametrize("arena", [700, 1200, 50_000])
def test_micros_arena(tmp_path, arena):
    model = around(lambda b, x, y: b.node("ABS", [x], [y]), (1, 32, 32, 8))
    finding = only(log_of("micro", model, tmp_path, "--arena", arena), model, "micro-arena")
    size = finding.fix.split()[3].rstrip(",")
    assert outcomes("micro", [tmp_path / "model.tflite"], "--arena", size)[0].stage == "runs"


def test_a_resolver_that_lacks_what_micro_has():
    """The Python runtime's resolver has every kernel, so it cannot print this."""
    log = "Didn't find op for builtin opcode 'ABS'\r\nFailed to get registration from op code ABS"
    finding = only(log, unary("ABS"), "micro-operator")
    assert "add `resolver.AddAbs();`" in finding.fix
    assert "MicroMutableOpResolver<2>" in finding.fix


GATHERED = around(
    lambda b, x, y: b.node("GATHER_ND", [x, b.input([1, 1], "int32")], [y], "GatherNdOptions")
)


@pytest.fixture(scope="module")
def gpu_log():
    return real_gpu.ask(GATHERED).log


@real_gpu.needs_gpu
def test_the_gpu_delegate(gpu_log):
    assert nodes(only(gpu_log, GATHERED, "gpu-refusal")) == [(0, 2)]
    counted = only(gpu_log, GATHERED, "gpu-count")
    assert nodes(counted) == [(0, 2), (0, 3)]
    assert "1 stranded" in counted.cause
    assert is_foreign(gpu_log)


@real_gpu.needs_gpu
def test_what_stops_the_gpu_before_it_counts():
    b = Builder()
    b.node("RESHAPE", [b.input([4]), b.input([2], "int32")], [y := b.tensor([2, 2])])
    b.node("RELU", [y], [b.output([2, 2])])
    assert nodes(only(real_gpu.ask(b.build()).log, b.build(), "dynamic-tensor")) == [(0, 0)]
    model = around(lambda b, x, y: b.node("ADD", [x, b.tensor([8], variable=True)], [y]))
    log = real_gpu.ask(model).log
    assert nodes(only(log, model, "variable-tensor")) == [(0, 2)]
    assert is_foreign(log)


@real_gpu.needs_gpu
def test_a_gpu_that_fails_after_it_took_the_nodes():
    b = Builder()
    choices = [b.input([1, 2, 5, 4]) for _ in range(2)]
    b.node("SELECT_V2", [b.input([5, 4], "bool"), *choices], [b.output([1, 2, 5, 4])])
    finding = only(real_gpu.ask(b.build(), whole=True).log, b.build(), "gpu-failed")
    assert nodes(finding) == [(0, 0)]
    assert "which cures it" in finding.fix


def constant_lookup(b):
    table, rows = b.constant(np.ones((2, 8), np.float32)), b.tensor([3, 8])
    b.node("EMBEDDING_LOOKUP", [b.constant([0, 1, 0]), table], [rows])
    b.node("ADD", [b.input([3, 8]), rows], [b.output([3, 8])], "AddOptions")


def wide_layer(b):
    terms = [b.input([9, 8]), b.constant(np.ones((33000, 8), np.float32)), None]
    b.node("FULLY_CONNECTED", terms, [b.output([9, 33000])], "FullyConnectedOptions")


@real_gpu.needs_gpu
@pytest.mark.parametrize("add", [constant_lookup, wide_layer])
def test_a_gpu_that_aborts_or_outgrows_its_textures(add):
    add(b := Builder())
    finding = only(real_gpu.ask(b.build(), whole=True).log, b.build(), "gpu-failed")
    assert nodes(finding) == [(0, 0)]
    assert "which cures it" in finding.fix


def prefixed(prefix, end="\n"):
    return lambda log: "".join(prefix + line + end for line in log.splitlines()).encode()


FORMS = {
    "logcat": prefixed("01-04 14:02:11.123  8779  8801 E tflite  : ", "\r\r\n"),
    "brief logcat": prefixed("E/tflite  ( 8779): "),
    "Xcode": prefixed("2027-01-04 14:02:11.123456+0100 App[612:40211] "),
    "colours": prefixed("\x1b[0;31m", "\x1b[0m\r\n"),
    "quoted": prefixed("> ", "\r"),
    "PowerShell": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda log: log.encode("utf-16-be"),
    "Windows": lambda log: ("caf\xe9 " + log.replace(" ", "\xa0")).encode("utf-8-sig"),
    "serial noise": lambda log: b"\xfe\x81\x00\xff" + log.encode(),
}


@real_gpu.needs_gpu
@pytest.mark.parametrize("form", FORMS)
def test_logs_as_people_save_them(gpu_log, form):
    assert explain_log(FORMS[form](gpu_log), GATHERED) == explain_log(gpu_log, GATHERED)


@real_gpu.needs_gpu
def test_a_log_in_json_and_among_other_lines(gpu_log):
    expected = [(f.nodes, f.cause) for f in explain_log(gpu_log, GATHERED).findings]
    mixed = gpu_log.replace("\n", "\nD/Camera: frame 12 ready\n")
    for log in (json.dumps({"message": gpu_log}, indent=2), mixed, gpu_log * 3):
        assert [(f.nodes, f.cause) for f in explain_log(log, GATHERED).findings] == expected


def cut_at(width):
    return lambda line: "\n".join(line[at : at + width] for at in range(0, len(line), width))


@real_gpu.needs_gpu
@pytest.mark.parametrize("wrap", [cut_at(40), cut_at(53), textwrap.TextWrapper(30).fill])
@pytest.mark.parametrize("joint", ["\n", " "], ids=["lines", "one line"])
def test_wrapped_lines(gpu_log, wrap, joint):
    wrapped = "\n".join(map(wrap, joint.join(gpu_log.splitlines()).splitlines()))
    found, expected = (explain_log(log, GATHERED).findings for log in (wrapped, gpu_log))
    assert [(f.kind, f.nodes, f.fix) for f in found] == [(f.kind, f.nodes, f.fix) for f in expected]


def test_counts_of_replaced_nodes():
    """Only Android and debug builds print this line, so it is written out."""
    line = (
        "I/tflite: Replacing {} out of {} node(s) with delegate (TfLiteXNNPackDelegate) node, "
        "yielding 3 partitions for the whole graph."
    )
    assert nodes(only(line.format(3, 4), GATHERED, "delegated-count")) == [(0, 2)]
    assert nodes(only(line.format(4, 4), GATHERED, "delegated-count")) == []
    assert explain_log(line.format(60, 66), GATHERED).matches_model is False
    first = line.format(2, 4).replace("XNNPack", "Nnapi")
    first += "\nD/Camera: frame ready" * 200
    assert explain_log(f"{first}\n{line.format(1, 3)}", GATHERED).matches_model
    assert not explain_log(f"{first}\n{line.format(1, 2)}", GATHERED).matches_model
    on_gpu = line.format(2, 4).replace("TfLiteXNNPackDelegate", "LITERT_CL")
    assert nodes(only(on_gpu, GATHERED, "delegated-count")) == [(0, 2), (0, 3)]


def test_the_summary_of_benchmark_model():
    log = (
        "INFO: Explicitly applied GPU delegate, and the model graph will be partially executed by "
        "the delegate w/ 1 delegate kernels."
    )
    assert nodes(only(log, GATHERED, "delegated-count")) == [(0, 2), (0, 3)]


def test_arm_nn():
    """It has no build for these tests' machines. Its 107 is GATHER_ND, and no node's number."""
    line = (
        "ERROR: TfLiteArmnnDelegate: Dynamic tensors are not supported in operator #107 node #2: "
    )
    finding = only(line, GATHERED, "delegate-refusal")
    assert nodes(finding) == [(0, 2)]
    assert "GATHER_ND" in finding.cause
    assert is_foreign(line)
    log = "ERROR: Operator GATHER_ND [107] is not supported by armnn_delegate."
    assert nodes(only(log, GATHERED, "delegate-refusal")) == [(0, 2)]


def test_the_command(tmp_path):
    model, log = save(tmp_path, "m", custom("Mine")), tmp_path / "log.txt"
    log.write_text("start\nNode number 2 (Mine) failed to invoke.\x07\n" * 2)
    stored = json.loads(litelower("log", log, "--model", model, "--format", "json").stdout)
    (finding,) = stored["findings"]
    assert (stored["format_version"], finding["line"], finding["times"]) == (1, 2, 2)
    assert finding["nodes"] == [{"subgraph": 0, "node": 2, "op": "Mine", "name": "t3"}]
    piped = litelower_process("log", "--model", model, input=log.read_text())
    assert (piped.returncode, piped.stdout) == (0, litelower("log", log, "-m", model).stdout)
    other = litelower("log", log, "--model", save(tmp_path, "other", digit_model()))
    assert other.exit_code == 1
    assert "The log and the model do not belong together" in other.stdout
    assert "Add --model" in litelower("log", log).stdout
    assert (litelower("log", model).exit_code, litelower("log", "absent").exit_code) == (2, 2)


@pytest.mark.parametrize(
    "content", [b"", b"ADD: 3 items\nnode 7 is up\n", random.Random(0).randbytes(99_999)], ids=len
)
def test_nothing_recognised(tmp_path, content):
    (tmp_path / "log").write_bytes(content)
    assert "Recognised nothing" in litelower("log", tmp_path / "log").stdout
    assert explain_log(content, digit_model()).matches_model is None

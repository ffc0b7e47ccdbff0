"""The reader, the writer and the builder, against LiteRT's generated schema code."""

import dataclasses
import io
import os
import signal
import stat
import threading
import zipfile

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as generated

import litelower
from litelower_models.files import write_atomically
from litelower_models.format import storage
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from litelower_models.graph import SparseDimension, Sparsity, Tensor
from support import corpus, oracle
from support.faults.graphs import FOREIGN_FILES

WEIGHTS = np.arange(4096, dtype=np.float32)


def adder():
    b = litelower.Builder()
    inputs = [b.input([-1, 4096], name="x"), b.constant(WEIGHTS)]
    b.node("ADD", inputs, [b.output([-1, 4096], name="y")], "AddOptions")
    b.signature("add")
    return b


def varied():
    b = adder()
    b.model.metadata["note"] = np.frombuffer(b"kept", np.uint8)
    other = b.subgraph("other")
    weights = other.constant([[1, -8], [7, 0]], "int4", scale=[0.5, 0.25])
    state = other.tensor([2], "int8", scale=0.1, zero_point=-3, variable=True, name="état")
    other.custom("Mine", [weights, None, state], [other.output(None)], {"size": 3})
    other.node("DILATE", [weights], [other.output([])], "DilateOptions", intermediates=[state])
    other.quantize_in_blocks(other.constant(np.ones((2, 64)), "int4"), np.ones((2, 2)))
    other.constant(["a", "", "bc"], "string")
    rows = SparseDimension(0, np.array([0, 1, 2], np.int32), np.array([1, 0], np.uint8))
    sparse = other.graph.tensors[other.constant([5.0, 6.0])]
    sparse.shape, sparse.sparsity = (2, 2), Sparsity((0, 1), (), (SparseDimension(2), rows))
    return b.model


def plain(item):
    """Nested lists and numbers, which compare by value."""
    if dataclasses.is_dataclass(item):
        names = {field.name for field in dataclasses.fields(item)} - {"source", "file"}
        return {name: plain(getattr(item, name)) for name in names}
    if isinstance(item, dict):
        return {key: plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(plain, item))
    return item.tobytes() if isinstance(item, np.ndarray) else item


@pytest.mark.parametrize("by_offset", [False, True])
def test_round_trip(by_offset):
    model = varied()
    assert plain(read_model(write_model(model, buffers_by_offset=by_offset))) == plain(model)


@pytest.mark.parametrize("by_offset", [False, True])
def test_litert_runs_what_is_written(by_offset):
    content = write_model(adder().model, buffers_by_offset=by_offset)
    assert (generated.Model.GetRootAs(content).Buffers(1).Offset() > 1) == by_offset
    assert content.index(WEIGHTS.tobytes()) % 16 == 0
    [[total]] = oracle.run_litert(content, [[np.ones((1, 4096), np.float32)]])
    np.testing.assert_array_equal(total[0], WEIGHTS + 1)


@corpus.each_model(corpus.names())
def test_real_models_are_read_as_the_schema_says_and_round_trip(name):
    content = corpus.path(name).read_bytes()
    model, root = read_model(content), generated.Model.GetRootAs(content)
    assert len(model.subgraphs) == root.SubgraphsLength()
    for index, graph in enumerate(model.subgraphs):
        theirs = root.Subgraphs(index)
        for i, node in enumerate(graph.nodes[:20]):
            stated = theirs.Operators(i)
            assert node.inputs == tuple(map(stated.Inputs, range(stated.InputsLength())))
        for i, tensor in enumerate(graph.tensors[:20]):
            stated = theirs.Tensors(i)
            assert tensor.shape == tuple(map(stated.Shape, range(stated.ShapeLength())))
            size = (
                root.Buffers(stated.Buffer()).DataLength() or root.Buffers(stated.Buffer()).Size()
            )
            assert (0 if tensor.data is None else tensor.data.size) == size
    assert plain(read_model(write_model(model))) == plain(model)


@pytest.mark.parametrize("name", FOREIGN_FILES)
def test_a_foreign_file_gets_one_line(name, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(FOREIGN_FILES[name])
    with pytest.raises(litelower.ModelError, match=r"^error\[not-tflite\]: [^\n]+$"):
        litelower.load(path)


@pytest.mark.parametrize("by_offset", [False, True])
def test_every_truncation_is_refused_or_loses_nothing(by_offset):
    model = varied()
    model.subgraphs[0].tensors[1].data = storage.encode(WEIGHTS[:4], "float32")
    content = write_model(model, buffers_by_offset=by_offset)
    for size in range(0, len(content) - 3, 3):  # up to three bytes are padding
        with pytest.raises(litelower.ModelError) as refusal:
            read_model(content[:size])
        assert refusal.value.diagnostics[0].code in ("not-tflite", "damaged-file")


def test_an_appended_archive_is_kept_and_ignored():
    file = io.BytesIO(adder().build())
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat")
    model = read_model(file.getvalue())
    assert plain(model) == plain(adder().model)
    assert bytes(model.source) == file.getvalue()


def test_a_mapped_model_shares_the_file(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(content := adder().build())
    weights = read_model(path, mapped=True).subgraphs[0].tensors[1]
    with path.open("r+b") as file:
        file.seek(content.index(WEIGHTS.tobytes()))
        file.write(np.float32(7).tobytes())
    assert storage.decode(weights)[0] == 7


@pytest.mark.parametrize("backends", [["numpy"], None])
def test_a_loaded_model_outlives_its_file(backends, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(adder().build())
    run = litelower.load(path, backends)
    path.write_bytes(b"")
    np.testing.assert_array_equal(run(np.zeros((1, 4096), np.float32))[0][0], WEIGHTS)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_can_be_read(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    writer = threading.Thread(target=path.write_bytes, args=[adder().build()])
    writer.start()
    assert plain(read_model(path, mapped=True)) == plain(adder().model)
    writer.join()


def test_other_sources_are_named():
    with pytest.raises(TypeError, match="path or bytes, not int"):
        read_model(3)
    with pytest.raises(FileNotFoundError):
        read_model("no such model.tflite")


def test_packed_and_sparse_constants_decode():
    tensors = varied().subgraphs[1].tensors
    assert tensors[0].data.tolist() == [0x81, 0x07]  # the first value is in the low bits
    assert storage.decode(tensors[0]).tolist() == [[1, -8], [7, 0]]
    assert storage.decode(tensors[-2]).tolist() == [b"a", b"", b"bc"]
    assert storage.decode(tensors[-1]).tolist() == [[0, 5], [6, 0]]


def test_a_constant_may_be_padded_and_unaligned():
    stored = np.frombuffer(b"\xff" + np.float32([1, 2]).tobytes() + bytes(7), np.uint8)[1:]
    storage.check_constant(tensor := Tensor("padded", "float32", (2,), stored))
    assert storage.decode(tensor).tolist() == [1, 2]
    assert storage.decode(tensor).flags.aligned


def test_the_builder_names_a_wrong_option():
    with pytest.raises(ValueError, match="AddOptions has no field axis"):
        litelower.Builder().node("ADD", [], [], "AddOptions", axis=1)


def test_an_input_is_never_overwritten(tmp_path):
    (path := tmp_path / "model").write_bytes(b"old")
    (link := tmp_path / "link").symlink_to(path)
    with pytest.raises(FileExistsError):
        write_atomically(path, b"new", inputs=[link])
    assert path.read_bytes() == b"old"


def test_an_interrupted_write_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(type(tmp_path), "replace", lambda *_: signal.raise_signal(signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        with pytest.raises(KeyboardInterrupt):
            write_atomically(tmp_path / "model", b"new")
        assert signal.getsignal(signal.SIGINT) is signal.SIG_DFL
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not list(tmp_path.iterdir())


posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links, pipes and permissions")


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_a_replaced_file_keeps_its_permissions(mode, tmp_path):
    (path := tmp_path / "model").write_bytes(b"old")
    path.chmod(mode)
    write_atomically(path, b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", mode)


@posix_only
@pytest.mark.parametrize("exists", [False, True])
def test_a_link_is_written_through(exists, tmp_path):
    (tmp_path / "store").mkdir()
    (link := tmp_path / "latest").symlink_to("store/model")
    if exists:
        link.write_bytes(b"old")
    write_atomically(link, b"new")
    assert link.is_symlink()
    assert [path.read_bytes() for path in (tmp_path / "store").iterdir()] == [b"new"]


@posix_only
def test_a_loop_of_links_is_an_error(tmp_path):
    (link := tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match="symbolic links"):
        write_atomically(link, b"new")
    assert link.is_symlink()


@posix_only
def test_a_pipe_is_written_into(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        write_atomically(path, b"new")
        assert pipe.read() == b"new"
    assert path.is_fifo()


@posix_only
def test_a_device_is_written_into():
    reader, terminal = os.openpty()
    with open(reader, "rb", buffering=0) as screen, open(terminal, "wb"):
        write_atomically(os.ttyname(terminal), b"new")
        assert screen.read(3) == b"new"


def test_the_longest_name_can_be_written(tmp_path):
    write_atomically(path := tmp_path / ("n" * 255), b"new")
    assert path.read_bytes() == b"new"

"""Whatever is wrong with the kernel cache, a load gives the right result."""

import subprocess
import sys

import numpy as np
import pytest

import litelower
from litelower_lowering.backends.jit.runtime import cache, compiler
from support import jit, oracle
from support.networks import Network

pytestmark = jit.needs_jit


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """Counts compilations of models, in an empty cache."""
    check()  # the shared functions are compiled once for each process
    monkeypatch.setenv("LITELOWER_CACHE", str(tmp_path))
    made, real = [], compiler.object_code
    monkeypatch.setattr(compiler, "object_code", lambda *a: made.append(a) or real(*a))
    return made


def network(size=6):
    net = Network(0, "float32", (1, size, 5, 4))
    net.finish(net.conv(net.input, 8))
    return net


def check(net=None):
    net = net or network()
    calls = [[net.data()]]
    ((actual,),) = oracle.run_litelower(net.b.build(), calls, ["jit"], fallback=False)
    oracle.assert_matches(actual, oracle.run_litert(net.b.build(), calls)[0][0])


def test_a_second_load_compiles_nothing_and_entries_are_private(compiles):
    check()
    check()
    (entry,) = cache.folder().iterdir()
    assert len(compiles) == 1
    assert (cache.folder().stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)


def test_cached_code_holds_no_weights(compiles):
    check()
    other = network()
    weights = next(t for t in other.b.graph.tensors if t.data is not None)
    weights.data = (-2 * weights.data.view(np.float32)).view(np.uint8)
    check(other)
    assert len(compiles) == 1


def test_inspect_compiles_nothing(compiles):
    assert litelower.inspect(network().b.build(), ["jit"]).nodes[0].backend == "jit"
    assert not compiles


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b[100:]])
def test_a_damaged_entry_is_compiled_again(compiles, damage):
    check()
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    check()
    check()
    assert len(compiles) == 2


def test_an_entry_under_another_name_is_not_trusted(compiles):
    check()
    check(network(7))
    first, second = cache.folder().iterdir()
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    check()
    assert len(compiles) == 3


def test_a_folder_that_others_can_write_is_not_used(compiles):
    check()
    cache.folder().chmod(0o777)
    check()
    assert len(compiles) == 2


def test_a_folder_that_cannot_be_written(compiles, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LITELOWER_CACHE", str(tmp_path / "file"))
    check()
    check()
    assert len(compiles) == 2


def test_the_size_is_bounded(compiles, monkeypatch):
    monkeypatch.setattr(cache, "LARGEST_BYTES", 2**17)
    for size in range(1, 6):
        check(network(size))
    assert len(list(cache.folder().iterdir())) == 2


def test_processes_that_compile_at_once(compiles, tmp_path):
    (tmp_path / "model.tflite").write_bytes(network().b.build())
    script = "import litelower; litelower.load('model.tflite', ['jit'])"
    processes = [subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    check()
    assert not compiles

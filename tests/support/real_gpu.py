"""Ask LiteRT's real GPU delegate what it takes. It runs on SwiftShader, a Vulkan driver for CPUs.

Each question is a fork of one helper process, which is stopped before it compiles any shader.
"""

import atexit
import os
import pickle
import re
import select
import signal
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

DRIVER = os.environ.get("VK_ICD_FILENAMES", "/usr/lib/chromium/vk_swiftshader_icd.json")
needs_gpu = pytest.mark.skipif(
    not Path(DRIVER).exists(), reason="needs Debian's chromium and libvulkan1, for SwiftShader"
)

_COUNT = re.compile(r"(?:the remaining|and all) (\d+) operations will run on the CPU")
_REFUSALS = re.compile(r"not supported by GPU delegate:\n(.*?)\n\w+ operations will", re.DOTALL)
_STARTED = "Initializing WebGPU-based API"
_XNNPACK = "Created TensorFlow Lite XNNPACK delegate"
_SECONDS = 120


@dataclass(frozen=True)
class Answer:
    log: str

    @property
    def counts(self):
        """The nodes left on the CPU, for each subgraph that has any."""
        first_pass = self.log.partition(_XNNPACK)[0]  # LiteRT applies it again after XNNPACK
        return [int(count) for count in _COUNT.findall(first_pass)]

    @property
    def on_cpu(self):
        return sum(self.counts)

    @property
    def refusals(self):
        return [line for lines in _REFUSALS.findall(self.log) for line in lines.splitlines()]

    @property
    def was_asked(self):
        """False if the file failed before the delegate saw it."""
        return bool(self.counts) or _STARTED in self.log

    @property
    def loads(self):
        """Only for a question with `whole`."""
        return self.log.endswith("loaded\n")


def ask(model, whole=False):
    """Of a path or bytes. With `whole` it compiles too, which later subgraphs have to wait for."""
    helper = _helper()
    pickle.dump((model if isinstance(model, bytes) else str(model), whole), helper.stdin)
    helper.stdin.flush()
    return Answer(pickle.load(helper.stdout))


def ask_of_all_subgraphs(model):
    from litelower_models.format.reader import read_model

    return ask(model, whole=len(read_model(model, mapped=True).subgraphs) > 1)


@cache
def _helper():
    helper = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "VK_ICD_FILENAMES": DRIVER},
    )
    atexit.register(helper.communicate)
    return helper


def _load(model):
    from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator

    load = CompiledModel.from_buffer if isinstance(model, bytes) else CompiledModel.from_file
    try:
        kept = load(model, hardware_accel=HardwareAccelerator.GPU | HardwareAccelerator.CPU)
        os.write(2, b"loaded\n" if kept else b"")
    except Exception as error:
        os.write(2, f"failed: {error}\n".encode())
    finally:
        os._exit(0)


def _serve():
    import ai_edge_litert.compiled_model  # noqa: F401  (once, for all the forks)

    while sys.stdin.buffer.peek(1):
        model, whole = pickle.load(sys.stdin.buffer)
        reader, writer = os.pipe()
        if not (child := os.fork()):
            os.dup2(writer, 1)
            os.dup2(writer, 2)
            _load(model)
        os.close(writer)
        log = b""
        while select.select([reader], [], [], _SECONDS)[0] and (more := os.read(reader, 2**16)):
            log += more
            if not whole and _STARTED.encode() in log:
                break
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(reader)
        pickle.dump(log.decode(errors="replace"), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()

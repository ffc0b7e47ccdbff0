"""Run the jit back end on other targets than the host's, and between guard pages."""

import ctypes
import mmap
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from llvmlite import binding

from litelower_lowering.backends.jit import targets
from litelower_lowering.backends.jit.ir.views import Buffer
from litelower_lowering.backends.jit.passes import schedule
from litelower_lowering.backends.jit.passes.table import MAILBOXES
from litelower_lowering.backends.jit.runtime import compiler, libraries, native, program
from litelower_lowering.execution.programs import BufferedRunner

binding.initialize_all_targets()  # the product loads only the host's
binding.initialize_all_asmprinters()

NAMES = [target.name for target in targets.TARGETS]
ARM_TRIPLE = "aarch64-unknown-linux-gnu"

needs_jit = pytest.mark.skipif(not targets.host_target(), reason="jit has no target for this CPU")


def named(name):
    return next(target for target in targets.TARGETS if target.name == name)


@contextmanager
def on_target(name, **changes):
    """Generate kernels for one row of the table.

    A row that this processor has runs as it is, with any wider features masked. AArch64 runs under
    qemu. Any other row keeps its lanes, tiles and packing, with its dot products written out.
    """
    target, host = named(name), targets.host_target()
    is_native = name in (each.name for each in targets.runnable_targets())
    make = program.JitProgram
    if not is_native and target.architecture == "aarch64":
        if not all(map(shutil.which, ("qemu-aarch64", "ld.lld", "nm"))):
            pytest.skip("qemu-aarch64, ld.lld and nm are needed")
        make = EmulatedProgram
    elif not is_native:
        plain = tuple((storage, "") for storage, _ in target.dots)
        target = replace(host, lanes=target.lanes, registers=target.registers, dots=plain)
    with (
        mock.patch.object(targets, "host_target", lambda: replace(target, **changes)),
        mock.patch.object(program, "JitProgram", make),
    ):
        yield


@contextmanager
def image_for(target):
    """Collect what loads would compile for a target. They compile nothing, and cannot be called."""
    images = []

    def record(lowered, target, runtime):
        images.append(program.Image(lowered, target, runtime.threads))
        return mock.Mock()

    with (
        mock.patch.object(targets, "host_target", lambda: target),
        mock.patch.object(program, "JitProgram", record),
    ):
        yield images


@contextmanager
def eager_threads(cores=4):
    """Split even the smallest layers, whatever the number of cores."""
    with (
        mock.patch.object(schedule.Schedule, "_thread_count", lambda s, _, n: min(s._threads, n)),
        mock.patch.object(program, "usable_cores", lambda: cores),
    ):
        yield


def open_sizes():
    """Give the first size the kernels that later ones get."""
    return mock.patch.object(libraries, "_EXACT_SIZES", 0)


@contextmanager
def guard_pages(side):
    """Put every buffer right beside an inaccessible page, at its "start" or at its "end"."""
    allocate = program.Image.allocate

    def guarded(image, table):
        memory = allocate(image, table)
        return {b: a if b.kind == "state" else _guarded(b, a, side) for b, a in memory.items()}

    with mock.patch.object(program.Image, "allocate", guarded):
        yield


def _guarded(buffer, array, side):
    page = mmap.PAGESIZE
    inner = -(-array.size // page) * page
    whole = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        address = ctypes.c_void_p(whole.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page if side == "start" else page + inner - array.size
    result = whole[start : start + array.size]
    # Scratch memory starts as NaNs, so that reading what nobody wrote shows.
    result[:] = 0xFF if buffer.kind == "scratch" else array
    return result


# Reads an image of memory, runs the table at its start, and writes the image back.
_DRIVER = """
@memory = global [268435456 x i8] zeroinitializer, align 4096
declare ptr @run(ptr)
define void @sched_yield() { ret void }
; mov x8, x3; svc 0; ret. llvmlite has no assembler for another architecture.
@system = constant [3 x i32] [i32 u0xAA0303E8, i32 u0xD4000001, i32 u0xD65F03C0], section ".text"
define ptr @memmove(ptr %to, ptr %from, i64 %count) {
start:
  br label %copy
copy:
  %i = phi i64 [0, %start], [%next, %copy]
  %a = getelementptr i8, ptr %from, i64 %i
  %b = getelementptr i8, ptr %to, i64 %i
  %byte = load volatile i8, ptr %a
  store volatile i8 %byte, ptr %b
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %copy, label %done
done:
  ret ptr %to
}
define void @_start() {
  %size = call i64 @system(i64 0, ptr @memory, i64 268435456, i64 63)
  call ptr @run(ptr @memory)
  call i64 @system(i64 1, ptr @memory, i64 %size, i64 64)
  call i64 @system(i64 0, ptr null, i64 0, i64 93)
  unreachable
}
"""


@cache
def _arm_support():
    target = named("neon")
    modules = (_DRIVER, native.support_module(target))
    return [compiler.object_code(module, target, ARM_TRIPLE) for module in modules]


class EmulatedProgram:
    """Stands in for JitProgram: links the kernels into an executable, and runs that under qemu."""

    def __init__(self, lowered, target, runtime):
        self.image = program.Image(
            lowered, target, runtime.threads, is_open=not libraries._EXACT_SIZES
        )
        self.folder = tempfile.TemporaryDirectory()
        self.executable = Path(self.folder.name, "model")
        codes = [*_arm_support(), compiler.object_code(self.image.module(), target, ARM_TRIPLE)]
        objects = [Path(self.folder.name, f"{number}.o") for number in range(len(codes))]
        for path, code in zip(objects, codes, strict=True):
            path.write_bytes(code)
        subprocess.run(["ld.lld", "-static", "-o", self.executable, *objects], check=True)
        listing = subprocess.check_output(["nm", self.executable], text=True)
        self.symbols = {line.split()[2]: int(line.split()[0], 16) for line in listing.splitlines()}

    def instantiate(self):
        table, start = self.image.schedule, self.symbols["memory"]
        memory = self.image.allocate(table)
        memory[MAILBOXES] = np.zeros(4096, np.uint8)
        offsets, size = {}, table.offsets.nbytes
        for key, array in memory.items():
            offsets[key] = size = -(-size // 64) * 64
            size += array.size
        addresses = self.symbols | {key: start + offset for key, offset in offsets.items()}
        words = program.link(table, addresses.__getitem__, start).view(np.uint8)

        def invoke():
            image = np.zeros(size, np.uint8)
            image[: words.size] = words
            for key, array in memory.items():
                image[offsets[key] :][: array.size] = array
            given, result = (self.executable.with_suffix(end) for end in (".in", ".out"))
            image.tofile(given)
            with given.open("rb") as source, result.open("wb") as sink:
                subprocess.run(
                    ["qemu-aarch64", self.executable], stdin=source, stdout=sink, check=True
                )
            image = np.fromfile(result, np.uint8)
            for key, array in memory.items():
                if isinstance(key, Buffer) and key.kind in ("fixed", "state"):
                    array[:] = image[offsets[key] :][: array.size]

        return BufferedRunner(*self.image.ports(memory), invoke)

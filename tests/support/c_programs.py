"""Write, link and run C programs that call compiled models."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import litelower

ARM_CORES = ["cortex-a72", "cortex-a76"]
ARM_LIBRARIES = "/usr/aarch64-linux-gnu"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
STRICT = ["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-Wl,--fatal-warnings"]

# Obeys a script on stdin. Every array is one byte off alignment, and ends one byte before a page
# that cannot be touched. Inputs are read-only unless an output shares them.
DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include "%(header)s"

typedef int (*Run)(void *, const void *const *, void *const *);
static const Run runs[] = {%(runs)s};

/* Any number of threads is tried, whatever the machine has. */
int sched_getaffinity(int process, size_t size, void *mask) {
  (void)process, memset(mask, 0xFF, size);
  return 0;
}

static long number(void) {
  long value;
  return fread(&value, sizeof value, 1, stdin) ? value : -1;
}

static char *array(long size, int is_input, int is_written) {
  long span = (size + 65536) / 65536 * 65536;
  char *pages = mmap(0, span + 65536, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char *start = memset(pages + span - size - 1, 0xA5, size);
  if (is_input && fread(start, 1, size, stdin) != (size_t)size) abort();
  if (!is_written) mprotect(pages, span, PROT_READ);
  mprotect(pages + span, 65536, PROT_NONE);
  return start;
}

int main(void) {
  void *model = %(prefix)s_create(number());
  if (!model) return fputs(%(prefix)s_error(0), stderr), 3;
  for (long function; (function = number()) != -1;) {
    if (function == -2) {
      %(prefix)s_reset(model);
      continue;
    }
    long input_count = number(), output_count = number(), is_shared = number(), sizes[256];
    void *inputs[256], *outputs[256];
    for (long i = 0; i < input_count; i++) inputs[i] = array(number(), 1, is_shared);
    for (long i = 0; i < output_count; i++) {
      long size = sizes[i] = number(), input = number();
      outputs[i] = input < 0 ? array(size, 0, 1) : inputs[input];
    }
    int status = runs[function](model, (const void *const *)inputs, outputs);
    char message[1024] = {0};
    snprintf(message, sizeof message, "%%d %%s", status, %(prefix)s_error(model));
    fwrite(message, 1, sizeof message, stdout);
    for (long i = 0; i < output_count; i++) fwrite(outputs[i], 1, sizes[i], stdout);
  }
  %(prefix)s_destroy(model);
}
"""

RESET = "reset"


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def link(made, *arguments):
    """Run the C compiler for the architecture of an object file, in its folder."""
    is_native = made.architecture == platform.machine()
    compiler = tool("gcc" if is_native else f"{made.architecture}-linux-gnu-gcc")
    command = [compiler, *STRICT, *map(str, arguments), "-lm", "-pthread"]
    subprocess.run(command, cwd=made.path.parent, check=True)


def program(made, source, *others, shared=False, flags=()):
    """A position-independent executable, with the object in it or in a shared library."""
    folder = made.path.parent
    (folder / "main.c").write_text(source)
    objects = [each.path for each in (made, *others)]
    if shared:
        link(made, "-shared", "-Wl,-z,text,-z,defs", *objects, "-o", "libmodel.so")
        objects = [folder / "libmodel.so"]
    link(made, "-fPIE", "-pie", *flags, "main.c", *objects, "-o", "main")
    return folder / "main"


def execute(made, executable, script=b"", core=None):
    """`core` is a processor for qemu to be."""
    emulator = []
    if core:
        libraries = ["-L", ARM_LIBRARIES] if made.architecture != platform.machine() else []
        emulator = [tool(f"qemu-{made.architecture}"), "-cpu", core, *libraries]
    return subprocess.run([*emulator, executable], input=script, capture_output=True, timeout=300)


class Driver:
    """A model compiled into `folder`, and a C program that makes the calls that it is given."""

    def __init__(self, model, folder, *, shared=False, core=None, name="net", **options):
        self.made = made = litelower.compile(model, Path(folder, f"{name}.o"), **options)
        fields = {"header": made.header, "prefix": made.prefix, "runs": ", ".join(made.functions)}
        self.executable, self.core = program(made, DRIVER % fields, shared=shared), core

    def run(self, calls, threads=1, sharing=None):
        """Each call is RESET, or a signature's key, its inputs, and arrays like its outputs.

        Gives the outputs of each, or its status and message. `sharing` has, for an output, the
        input whose memory it is to have.
        """
        script, keys, sharing = [_numbers(threads)], [*self.made.functions.values()], sharing or {}
        for call in calls:
            if call is RESET:
                script.append(_numbers(-2))
                continue
            key, inputs, outputs = call
            script.append(_numbers(keys.index(key), len(inputs), len(outputs), len(sharing)))
            script += [_numbers(array.nbytes) + array.tobytes() for array in inputs]
            script += [_numbers(a.nbytes, sharing.get(i, -1)) for i, a in enumerate(outputs)]
        done = execute(self.made, self.executable, b"".join(script), self.core)
        assert done.returncode == 0, done.stderr
        results, at = [], 0
        for _, _, outputs in (call for call in calls if call is not RESET):
            outcome, arrays = done.stdout[at : at + 1024].rstrip(b"\0").decode(), []
            at += 1024
            for like in outputs:
                arrays.append(
                    np.frombuffer(done.stdout, like.dtype, like.size, at).reshape(like.shape)
                )
                at += like.nbytes
            results.append(arrays if outcome == "0 " else outcome)
        return results

    def assert_same_bits(self, calls, threads=1, sharing=None):
        """The arrays of each call are what it must give."""
        wanted = [call[2] for call in calls if call is not RESET]
        for actual, expected in zip(self.run(calls, threads, sharing), wanted, strict=True):
            assert not isinstance(actual, str), actual
            for ours, theirs in zip(actual, expected, strict=True):
                np.testing.assert_array_equal(ours, theirs)
                assert ours.tobytes() == theirs.tobytes()


def jit_calls(model, seeds=(0, 1), input_shapes=None):
    """Calls of every signature on random inputs, with what jit gives."""
    run = litelower.load(model, ["jit"], input_shapes, fallback=False)
    calls = []
    for seed in seeds:
        for key in (None, *run.signatures):
            function = run if key is None else run.signature(key)
            inputs = litelower.random_inputs(function._graph, seed)
            calls.append((key, inputs, function(*inputs)))
    return calls


def _numbers(*values):
    return np.array(values, "<i8").tobytes()

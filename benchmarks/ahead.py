"""Time compiled models from a C program beside jit, and give the size of that program.

    python benchmarks/ahead.py quantized float small --threads 1

It needs `cc`, and takes suites as suite.py does. The two sides take turns, and their outputs must
have the same bits. jit is timed as a whole call of `load`'s function, and as its native call alone.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median

import litelower
from suite import models_in

ROUNDS = 7

# Reads the inputs, writes the outputs, and then answers each count with the seconds of one run.
PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "net.h"

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(void) {
  size_t sizes[] = {%(sizes)s}, count = NET_INPUT_COUNT + NET_OUTPUT_COUNT;
  void *arrays[count], **outputs = arrays + NET_INPUT_COUNT, *net = net_create(%(threads)d);
  for (size_t i = 0; i < count; i++) arrays[i] = malloc(sizes[i]);
  for (size_t i = 0; i < NET_INPUT_COUNT; i++)
    if (fread(arrays[i], 1, sizes[i], stdin) != sizes[i]) return 1;
  if (net_run(net, (const void **)arrays, outputs)) return fputs(net_error(net), stderr), 1;
  for (size_t i = NET_INPUT_COUNT; i < count; i++) fwrite(arrays[i], 1, sizes[i], stdout);
  for (int runs; fflush(stdout), scanf("%%d", &runs) == 1;) {
    net_run(net, (const void **)arrays, outputs);
    double start = now();
    for (int run = 0; run < runs; run++) net_run(net, (const void **)arrays, outputs);
    printf("%%g\n", (now() - start) / runs);
  }
}
"""


def seconds_each(call, runs):
    call()
    start = time.perf_counter()
    for _ in range(runs):
        call()
    return (time.perf_counter() - start) / runs


def measure(path, folder, options):
    """Median seconds from C, through `load` and of jit's native call, and the program's bytes."""
    litelower.compile(path, folder / "net.o")
    run = litelower.load(path, ["jit"], num_threads=options.threads, fallback=False)
    inputs = litelower.random_inputs(path)
    outputs = run(*inputs)
    runner = run.executor.runner(run.executor.plan.entries[0])
    runner(*inputs)
    sizes = ", ".join(str(array.nbytes) for array in (*inputs, *outputs))
    (folder / "main.c").write_text(PROGRAM % {"sizes": sizes, "threads": options.threads})
    subprocess.run(
        ["cc", "-O2", "-s", "main.c", "net.o", "-lm", "-pthread"], cwd=folder, check=True
    )

    with subprocess.Popen(folder / "a.out", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:

        def send(content):
            child.stdin.write(content)
            child.stdin.flush()

        def from_c(runs):
            send(b"%d\n" % runs)
            return float(child.stdout.readline())

        send(b"".join(array.tobytes() for array in inputs))
        if any(child.stdout.read(array.nbytes) != array.tobytes() for array in outputs):
            raise SystemExit(f"{path}: the C program's outputs differ from jit's")
        sides = [
            from_c,
            lambda runs: seconds_each(lambda: run(*inputs), runs),
            lambda runs: seconds_each(getattr(runner, "invoke", lambda: runner(*inputs)), runs),
        ]
        runs, samples = max(int(options.seconds / ROUNDS / from_c(1)), 1), [[] for _ in sides]
        for _ in range(ROUNDS):
            for side, times in zip(sides, samples, strict=True):
                times.append(side(runs))
                time.sleep(0.005)  # until its workers sleep
    return [median(times) for times in samples], (folder / "a.out").stat().st_size


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="+", help="suite names, folders or .tflite files")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each side and model")
    options = parser.parse_args()
    for suite in options.suites:
        print(f"\n| {suite} | C ms | jit ms | its native call | ratio | program bytes |")
        print("| --- |" + " ---: |" * 5)
        ratios = []
        for path in models_in(suite):
            with tempfile.TemporaryDirectory() as folder:
                times, nbytes = measure(path, Path(folder), options)
            ratios.append(times[1] / times[0])
            cells = " | ".join(f"{seconds * 1e3:.4g}" for seconds in times)
            print(f"| {path.stem} | {cells} | {ratios[-1]:.2f} | {nbytes:,} |", flush=True)
        print(f"\nGeometric mean {geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()

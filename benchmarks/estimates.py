"""Estimate the inner loops of kernels for processors that are not at hand, with llvm-mca.

    python benchmarks/estimates.py cortex-a72 cortex-a76 neoverse-v1

For each kind of layer it takes the loop that has the most multiplications, and prints how much of
the time that the core could issue those alone it does, and how often the loop touches the stack.
These are estimates from LLVM's models, with every load in the cache. They are not timings.
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from litelower_lowering.backends.jit import targets
from support.inner_loops import LAYERS, inner_loop, multiplications, spills

_ITERATIONS = 200


def cycles(lines, target, core, mca):
    command = [
        mca,
        f"-mtriple={target.architecture}",
        f"-mcpu={core}",
        f"-iterations={_ITERATIONS}",
    ]
    report = subprocess.run(
        command, input="\n".join(lines), text=True, capture_output=True, check=True
    )
    pattern = r"Total Cycles: +(\d+).*Block RThroughput: ([\d.]+)"
    total, least = re.search(pattern, report.stdout, re.DOTALL).groups()
    return int(total) / _ITERATIONS, float(least)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cores", nargs="+", help="by LLVM's names")
    parser.add_argument("--mca", default=shutil.which("llvm-mca"), help="the path of llvm-mca")
    parser.add_argument("--show", choices=list(LAYERS), help="print this layer's loop")
    options = parser.parse_args()
    if not options.mca:
        parser.error("llvm-mca is not on the PATH; LLVM's packages have it")
    for core in options.cores:
        target = next(each for each in targets.TARGETS if core in each.cores)
        print(f"\n| {core} ({target.name}) | multiplications | cycles | issue rate | spills |")
        print("| --- |" + " ---: |" * 4)
        for name in [options.show] if options.show else LAYERS:
            loop = inner_loop(name, target)
            products = multiplications(loop)
            taken, least = (
                cycles(loop, target, core, options.mca)[0],
                cycles(products, target, core, options.mca)[1],
            )
            cells = name, len(products), f"{taken:.1f}", f"{least / taken:.0%}", len(spills(loop))
            print("|", " | ".join(map(str, cells)), "|")
            if options.show:
                print("\n".join(loop))


if __name__ == "__main__":
    main()

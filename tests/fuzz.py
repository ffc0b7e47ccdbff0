"""Fuzz the reader, the validator and the back ends with atheris (the `fuzz` extra).

    python tests/fuzz.py FOLDER -max_total_time=1200

An empty FOLDER is first filled with generated graphs. libFuzzer takes the other arguments, and
writes a failing input to FOLDER-findings. Name that file instead of a folder to run it again.
"""

import random
import resource
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["litelower_models", "litelower_lowering"]):
    from litelower_lowering.ir.definition import operators
    from support import fuzzing

    operators()

MEMORY_CAP = 2**31


def mutate(data, most, seed):
    rng = random.Random(seed)
    return fuzzing.damage(data, rng) if rng.random() < 0.7 else atheris.Mutate(data, most)


def main(target, *flags):
    defaults = ["-timeout=60", "-max_len=6000", "-rss_limit_mb=0"]
    if not (folder := Path(target)).is_file():
        folder.mkdir(parents=True, exist_ok=True)
        if not any(folder.iterdir()):
            for number, model in enumerate(fuzzing.sample_graphs(range(4))):
                (folder / f"sample{number}").write_bytes(model)
        (findings := Path(f"{folder}-findings")).mkdir(exist_ok=True)
        defaults.append(f"-artifact_prefix={findings}/")
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    arguments = [sys.argv[0], target, *defaults, *flags]
    atheris.Setup(arguments, fuzzing.exercise, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)

"""Time every command as a whole process: `python benchmarks/commands.py [LARGE.tflite]`.

"Cold" starts with an empty kernel cache, and "warm" with what the cold run left in it. Both are
medians. Without a file, the large model is the largest one in $LITELOWER_CORPUS.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from litelower.cli import COMMANDS
from litelower_models.sample import digit_model

WITHOUT_MODEL = ["--help", "demo", "ops", "explain reshape-target", "exec -m this"]
NEED_MORE = {"evaluate", "generate"}  # labelled data, and a language model, which `llm.py` times
WITH_MODEL = [
    "inspect MODEL",
    "inspect MODEL --stock",
    "inspect MODEL --format html",
    "inspect MODEL --target gpu",
    "inspect MODEL --target micro",
    "log device.log --model MODEL",
    "compile MODEL -o net.o",
    "run MODEL",
    "run MODEL --backends jit,xnnpack,numpy",
    "compare MODEL",
    "convert MODEL -o converted.tflite",
    "regress MODEL --samples 20",
    "bench MODEL",
]


def seconds(arguments, folder):
    environment = {**os.environ, "LITELOWER_CACHE": str(Path(folder, "kernels"))}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    command = [sys.executable, "-m", "litelower", *arguments]
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    elapsed = time.perf_counter() - start
    if done.returncode > 1 or "Traceback" in done.stderr:  # 1 is a verdict
        sys.exit(f"`litelower {' '.join(arguments)}` failed:\n{done.stdout}{done.stderr}")
    return elapsed


def cold_and_warm(line, model, rounds):
    arguments = [str(model) if word == "MODEL" else word for word in line.split()]
    pairs = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "device.log").write_text("ERROR: Node number 1 failed to prepare.")
            pairs.append((seconds(arguments, folder), seconds(arguments, folder)))
    return [f"{statistics.median(times):.2f}" for times in zip(*pairs, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("large", nargs="?", type=Path, help="a large .tflite model")
    parser.add_argument("--rounds", type=int, default=3)
    settings = parser.parse_args()
    corpus = os.environ.get("LITELOWER_CORPUS")
    candidates = Path(corpus).glob("*.tflite") if corpus else ()
    large = settings.large or max(candidates, key=os.path.getsize, default=None)
    if large is None:
        parser.error("name a large model, or set LITELOWER_CORPUS")
    if (
        untimed := set(COMMANDS)
        - NEED_MORE
        - {line.split()[0] for line in WITHOUT_MODEL + WITH_MODEL}
    ):
        sys.exit(f"add a line for {', '.join(untimed)} to this script")

    print(f"Seconds. Tiny is the demo's model; large is {large.name}.\n")
    print("| Command | Tiny, cold | Tiny, warm | Large, cold | Large, warm |")
    print("| --- | ---: | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as folder:
        tiny = Path(folder, "digits.tflite")
        tiny.write_bytes(digit_model())
        for line in WITHOUT_MODEL + WITH_MODEL:
            cells = cold_and_warm(line, tiny, settings.rounds)
            has_model = line in WITH_MODEL
            cells += (
                cold_and_warm(line, large.resolve(), settings.rounds) if has_model else ["", ""]
            )
            print(f"| `{line}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

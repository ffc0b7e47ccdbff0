"""Time a language model beside LiteRT and llama.cpp.

    python benchmarks/llm.py modern/smollm2-dyn8.tflite modern/smollm2-dyn4b32.tflite
    python benchmarks/llm.py modern/smollm2-dyn8.tflite --threads 2 --full
    python benchmarks/llm.py modern/smollm2-dyn8.tflite --gguf smollm2.gguf

`make_modern.py` makes the models, and the NAME.npz beside each, whose prompt is repeated to give
the tokens. A round is one prefill and 64 steps. Every engine is fed the same tokens, lives in a
process of its own, and takes its turn while the others wait. Linux only.

For llama.cpp, build llama-cpp-python on this machine, since a generic build is several times
slower, and make a float16 file with llama.cpp's `convert_hf_to_gguf.py`. It is quantized beside it.
"""

import argparse
import contextlib
import importlib
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

for _variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they slow a current NumPy
    os.environ.pop(_variable, None)
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np  # noqa: E402

STEPS = 64
LEAST_AGREEMENT = 0.85  # of greedy choices with LiteRT's; quantized engines differ on near ties
IN_PLACE, PASSED_BACK = "LiteRT CompiledModel", "LiteRT signature runner"
# Each of ours, and the peer that it is measured against.
PEERS = {
    "litelower CompiledModel": IN_PLACE,
    "litelower signature runner": PASSED_BACK,
    "litelower load": PASSED_BACK,
}
LLAMA = "llama.cpp"


def fill(arrays, tokens, start):
    """Write a call's tokens, positions and mask."""
    positions = np.arange(start, start + len(tokens))
    arrays["tokens"][0], arrays["input_pos"][:] = tokens, positions
    mask = arrays["mask"]
    visible = np.arange(mask.shape[-1]) <= positions[:, None]
    mask[...] = visible if mask.dtype == bool else np.where(visible, 0, np.float32(-1e30))
    if "param_tensor" in arrays:
        arrays["param_tensor"].flat[:3] = start, positions[-1] + 1, positions[-1] + 1


def blank(job, key, of_cache):
    ports = job["inputs"][key].items()
    return {name: np.zeros(*port) for name, port in ports if ("kv_cache" in name) == of_cache}


def compiled_model(module, job):
    """The cache stays in buffers that are both inputs and outputs."""
    options = module.Options(cpu_options=module.CpuOptions(num_threads=job["threads"]))
    model = module.CompiledModel.from_file(job["model"], options=options)
    cache, calls = {}, {}
    for name, zeros in blank(job, "decode", True).items():
        cache[name] = model.create_input_buffer_by_name("decode", name)
        cache[name].write(zeros)
    for key, names in model.get_signature_list().items():
        if key in job["inputs"]:
            inputs, outputs = (
                {name: cache.get(name) or create(key, name) for name in names[side]}
                for side, create in (
                    ("inputs", model.create_input_buffer_by_name),
                    ("outputs", model.create_output_buffer_by_name),
                )
            )
            calls[key] = blank(job, key, False), inputs, outputs
    vocabulary = model.get_output_tensor_details("decode")["logits"]["shape"][-1]

    def run(key, tokens, start):
        arrays, inputs, outputs = calls[key]
        fill(arrays, tokens, start)
        for name, array in arrays.items():
            inputs[name].write(array)
        model.run_by_name(key, inputs, outputs)
        return outputs["logits"].read(vocabulary, np.float32) if key == "decode" else None

    return run


def passing_back(functions, job):
    """Each call returns a new cache, which the next one is given."""
    cache, arrays = blank(job, "decode", True), {key: blank(job, key, False) for key in functions}

    def run(key, tokens, start):
        fill(arrays[key], tokens, start)
        cache.update(functions[key](**arrays[key], **cache))
        return cache.pop("logits", None)

    return run


def signature_runner(module, job):
    interpreter = module.Interpreter(job["model"], num_threads=job["threads"])
    return passing_back({key: interpreter.get_signature_runner(key) for key in job["inputs"]}, job)


def loaded_model(module, job):
    model = module.load(job["model"], num_threads=job["threads"])

    def by_name(function):
        return lambda **inputs: dict(zip(function.output_names, function(**inputs), strict=True))

    return passing_back({key: by_name(model.signature(key)) for key in job["inputs"]}, job)


def llama(module, job):
    threads = {"n_threads": job["threads"], "n_threads_batch": job["threads"]}
    model = module.Llama(job["gguf"], n_ctx=job["slots"], verbose=False, **threads)

    def run(key, tokens, start):
        model.n_tokens = start
        model.eval(tokens)
        return np.ctypeslib.as_array(module.llama_get_logits_ith(model.ctx, -1), [model.n_vocab()])

    return run


ENGINES = {
    IN_PLACE: ("ai_edge_litert.compiled_model", compiled_model),
    PASSED_BACK: ("ai_edge_litert.interpreter", signature_runner),
    "litelower CompiledModel": ("litelower.compiled_model", compiled_model),
    "litelower signature runner": ("litelower.interpreter", signature_runner),
    "litelower load": ("litelower.loading", loaded_model),
    LLAMA: ("llama_cpp", llama),
}
# What a load would import, which is no part of its time.
LAZY_IMPORTS = ("ops", "backends.xnnpack", "backends.jit.runtime.program")


def serve(name):
    """Load, report the time to the first token, and then run a round for each line on stdin."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    job, (module_name, open_engine) = json.loads(input()), ENGINES[name]
    module = importlib.import_module(module_name)
    for each in LAZY_IMPORTS if name in PEERS else ():
        importlib.import_module(f"litelower_lowering.{each}")
    if name == LLAMA and not Path(job["gguf"]).exists():
        settings = module.llama_model_quantize_default_params()
        settings.ftype = getattr(module, f"LLAMA_FTYPE_MOSTLY_{job['gguf_type']}")
        module.llama_model_quantize(job["gguf_source"].encode(), job["gguf"].encode(), settings)
    key, size, start, tokens = job["prefill"], job["size"], job["start"], job["tokens"]

    began = time.perf_counter()
    run = open_engine(module, job)
    run(key, tokens[:size], 0)
    run("decode", tokens[size : size + 1], size).argmax()
    print(json.dumps(time.perf_counter() - began), file=replies)

    for turn, _ in enumerate(sys.stdin):
        for earlier in range(0, start if turn == 0 else 0, size):
            run(key, tokens[earlier : earlier + size], earlier)
        began = time.perf_counter()
        run(key, tokens[start : start + size], start)
        prefilled = time.perf_counter()
        places = range(start + size, start + size + STEPS)
        choices = [int(run("decode", tokens[at : at + 1], at).argmax()) for at in places]
        result = {
            "decode": STEPS / (time.perf_counter() - prefilled),
            "prefill": size / (prefilled - began),
            "choices": choices,
            "peak": int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]),
        }
        print(json.dumps(result), file=replies)


class Worker:
    def __init__(self, name, job, options):
        python = options.llama_python if name == LLAMA else sys.executable
        self.name = name
        self.process = subprocess.Popen(
            [python, __file__, "--serve", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if options.verbose else subprocess.DEVNULL,
            text=True,
        )
        self.first_token = self.ask(job)

    def ask(self, message=None):
        time.sleep(0.05)  # for the threads of the engine before to stop spinning
        print(json.dumps(message), file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        return json.loads(reply) if reply else sys.exit(f"{self.name} failed; see --verbose")

    def close(self):
        self.process.communicate()


def describe(path, options):
    with np.load(path.with_suffix(".npz")) as archive:
        arrays = dict(archive)
    inputs = {}
    for member, array in arrays.items():
        key, name = member.split("/")
        inputs.setdefault(key, {})[name] = array.shape, array.dtype.name
    (prefill,) = inputs.keys() - {"decode"}
    prompt, slots = arrays[f"{prefill}/tokens"][0], arrays["decode/mask"].shape[-1]
    job = {"model": str(path), "threads": options.threads, "inputs": inputs, "prefill": prefill}
    job |= {"size": prompt.size, "slots": slots}
    job["start"] = slots - STEPS - prompt.size if options.full else 0
    job["tokens"] = np.resize(np.trim_zeros(prompt, "b"), slots).tolist()
    if options.gguf:
        kind = "Q4_0" if "dyn4" in path.name else "Q8_0" if "dyn8" in path.name else "F16"
        quantized = options.gguf.with_stem(f"{options.gguf.stem}-{kind}")
        job |= {"gguf": str(quantized), "gguf_source": str(options.gguf), "gguf_type": kind}
    return job


def measure(job, names, options):
    first_tokens = {name: [] for name in names}
    for name in [*names] * options.loads:  # the first of these fills the caches, and is left out
        with contextlib.closing(Worker(name, job, options)) as worker:
            first_tokens[name].append(worker.first_token)
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(Worker(n, job, options))) for n in names]
        rounds = [[worker.ask() for worker in workers] for _ in range(options.rounds)]
    return {
        worker.name: {
            "decode": median(each["decode"] for each in results),
            "prefill": median(each["prefill"] for each in results),
            "peak": results[-1]["peak"] * 1024 / 1e6,
            "first": median([*first_tokens[worker.name][1:], worker.first_token]),
            "choices": np.array([each["choices"] for each in results]),
        }
        for worker, results in zip(workers, zip(*rounds, strict=True), strict=True)
    }


def read_bandwidth(threads):
    """Bytes a second, by the quickest of three loops over far more than the caches hold."""
    parts = np.array_split(np.ones(2**27, np.float32), threads)
    loops = (
        np.max,
        lambda x: x.view(np.uint8).max(),
        lambda x: np.dot(*np.split(x[: x.size & -2], 2)),
    )
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for loop in loops * 5:
            began = time.perf_counter()
            list(pool.map(loop, parts))
            seconds.append(time.perf_counter() - began)
    return sum(part.nbytes for part in parts) / min(seconds)


def show(path, job, rows, bandwidth):
    """Print the table, and return whether all of ours chose the tokens that LiteRT did."""
    context = f"positions {job['start']} to {job['start'] + job['size'] + STEPS} of {job['slots']}"
    print(f"\n{path.name}, {context}\n")
    print("| Engine | Decode | Prefill | Peak MB | First token, s | Bandwidth | Same tokens |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    reference, is_right = next(iter(rows.values()))["choices"], True
    for name, row in rows.items():
        peer, cells = rows.get(PEERS.get(name)), []
        for figure, digits in (("decode", 1), ("prefill", 0), ("peak", 0), ("first", 2)):
            ratio = f" ({row[figure] / peer[figure]:.2f}x)" if peer else ""
            cells.append(f"{row[figure]:,.{digits}f}{ratio}")
        weights = Path(job["gguf"]) if name == LLAMA else path  # a step reads all of them once
        agreement = (row["choices"] == reference).mean()
        is_right &= name not in PEERS or agreement >= LEAST_AGREEMENT
        cells += [f"{weights.stat().st_size * row['decode'] / bandwidth:.0%}", f"{agreement:.0%}"]
        title = f"{name}, {job['gguf_type']}" if name == LLAMA else name
        print(f"| {title} | {' | '.join(cells)} |", flush=True)
    return is_right


def main():
    if sys.argv[1:2] == ["--serve"]:
        return serve(sys.argv[2])
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--full", action="store_true", help="end each round at the cache's end")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--loads", type=int, default=3, help="timed loads of each engine")
    parser.add_argument("--only", default="", help="a pattern that engines' names must contain")
    parser.add_argument("--gguf", type=Path, help="the same model in float16, for llama.cpp")
    parser.add_argument("--llama-python", default=sys.executable, help="one that has llama_cpp")
    parser.add_argument("--verbose", action="store_true", help="show the engines' logs")
    options = parser.parse_args()
    names = [n for n in ENGINES if re.search(options.only, n) and (options.gguf or n != LLAMA)]
    bandwidth, is_right = read_bandwidth(options.threads), True
    print(f"{options.threads} thread(s), which read memory at {bandwidth / 1e9:.1f} GB/s.")
    print("Decode and prefill are in tokens a second. Ratios are to LiteRT's like interface.")
    for path in options.models:
        job = describe(path, options)
        is_right &= show(path, job, measure(job, names, options), bandwidth)
    return 0 if is_right else "litelower's tokens differ from LiteRT's"


if __name__ == "__main__":
    sys.exit(main())

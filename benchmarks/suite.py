"""Time whole calls beside LiteRT and OpenVINO, and print the ratios.

    python benchmarks/suite.py quantized float small --threads 1
    python benchmarks/suite.py model.tflite --through delegate

A suite is a group of models in the manifest of the folder that LITELOWER_CORPUS names, and "other"
is those in no group. OpenVINO comes with the `bench` extra.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from statistics import geometric_mean

for _variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they slow a current NumPy
    os.environ.pop(_variable, None)
sys.modules["openvino_telemetry"] = None

import numpy as np  # noqa: E402
from ai_edge_litert.interpreter import Interpreter as StockInterpreter  # noqa: E402

import litelower  # noqa: E402
from litelower import compiled_model  # noqa: E402
from litelower.tools.bench.timing import race, whole_call  # noqa: E402
from litelower_lowering.backends.jit import targets  # noqa: E402
from litelower_models.format.reader import read_model  # noqa: E402

# The geometric mean and the worst model that are aimed at, by suite and thread count.
TARGETS = {("quantized", 1): (3.0, 1.3), ("float", 1): (1.67, 1.05), ("small", 1): (4.26, 1.1)}
INTERFACES = ("interpreter", "load", "compiled", "delegate")


def models_in(name):
    if name.endswith(".tflite"):
        return [Path(name)]
    if Path(name).is_dir():
        return sorted(Path(name).glob("*.tflite"))
    folder = Path(os.environ["LITELOWER_CORPUS"])
    manifest = json.loads((folder / "MANIFEST.json").read_text())
    return [folder / entry["file"] for entry in manifest if (entry["suite"] or "other") == name]


def compile_openvino(path, inputs, threads, precision="float32"):
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if model.is_dynamic():
        model.reshape(dict(enumerate(list(array.shape) for array in inputs)))
    hint = "bf16" if precision == "bf16" else "f32"
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": hint}
    return core.compile_model(model, "CPU", settings)


def openvino_call(path, inputs, options):
    request = compile_openvino(
        path, inputs, options.threads, options.precision
    ).create_infer_request()
    return lambda: list(request.infer(inputs).values())


def litert_call(path, inputs, options):
    return whole_call(StockInterpreter(str(path), num_threads=options.threads), inputs)


def our_call(path, inputs, options):
    backends = options.backends and options.backends.split(",")
    settings = {"backends": backends, "num_threads": options.threads}
    if options.through == "delegate":
        delegates = [litelower.Delegate(path, backends)]
        host = StockInterpreter(str(path), None, delegates, num_threads=options.threads)
        return whole_call(host, inputs)
    if options.through == "compiled":
        return compiled_call(path, inputs, options.threads, backends)
    if options.through == "load":
        run = litelower.load(path, **settings, precision=options.precision)
        return lambda: run(*inputs)
    ours = litelower.Interpreter(str(path), **settings, precision=options.precision)
    return whole_call(ours, inputs)


def compiled_call(path, inputs, threads, backends):
    cpu = compiled_model.Options(cpu_options=compiled_model.CpuOptions(num_threads=threads))
    model = compiled_model.CompiledModel.from_file(str(path), options=cpu, backends=backends)
    sources, results = model.create_input_buffers(0), model.create_output_buffers(0)
    model.run_by_index(
        0, [compiled_model.TensorBuffer.create_from_host_memory(x) for x in inputs], results
    )
    details = [result.get_tensor_details() for result in results]
    sizes = [(int(np.prod(each["shape"])), np.dtype(each["dtype"])) for each in details]
    writes, reads = list(zip(sources, inputs, strict=True)), list(zip(results, sizes, strict=True))

    def call():
        for source, array in writes:
            source.write(array)
        model.run_by_index(0, sources, results)
        return [result.read(*size) for result, size in reads]

    return call


def interpreter_call(path, inputs, options):
    return our_call(path, inputs, argparse.Namespace(**vars(options) | {"through": "interpreter"}))


PEERS = {"litert": litert_call, "openvino": openvino_call, "interpreter": interpreter_call}


def distance(actual, expected):
    """The largest relative RMS error among the outputs."""
    pairs = (
        [np.asarray(x, np.float64).ravel() for x in pair]
        for pair in zip(actual, expected, strict=True)
    )
    return max(np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs)


def inputs_for(path):
    """Those that `make_modern.py` saved beside the model, or else random ones."""
    model = read_model(path, mapped=True)
    if not path.with_suffix(".npz").exists() or len(model.signatures) != 1:
        return litelower.random_inputs(path)
    (signature,), archive = model.signatures, np.load(path.with_suffix(".npz"))
    names = {index: name for name, index in signature.inputs.items()}
    return [archive[f"{signature.key}/{names[index]}"] for index in model.subgraphs[0].inputs]


def measure(path, options):
    """Median seconds by engine, and how far our first outputs are from LiteRT's."""
    inputs, calls, first = inputs_for(path), {}, {}
    for name in options.peers.split(","):
        try:
            call = PEERS[name](path, inputs, options)
            first[name], calls[name] = call(), call
        except (RuntimeError, ValueError):
            pass  # a peer that cannot run the model is no bar
    calls["ours"] = our_call(path, inputs, options)
    ours = calls["ours"]()
    error = distance(ours, first["litert"]) if "litert" in first else np.nan
    samples = race(calls, options.seconds, settle=options.threads > 1)
    return {name: float(np.median(each)) for name, each in samples.items()}, error


def run_suite(suite, options):
    peers, ratios = options.peers.split(","), []
    print(f"\n| {suite} | {' | '.join(f'{n} ms' for n in [*peers, 'litelower'])} | ratio | error |")
    print("| --- |" + " ---: |" * (len(peers) + 3))
    for path in models_in(suite):
        try:
            times, error = measure(path, options)
        except litelower.ModelError:
            continue
        if best := min((times[name] for name in peers if name in times), default=None):
            ratios.append(best / times["ours"])
            cells = (f"{times[n] * 1e3:.4g}" if n in times else "fails" for n in [*peers, "ours"])
            row = f"| {path.stem} | {' | '.join(cells)} | {ratios[-1]:.2f} | {error:.0e} |"
            print(row, flush=True)
    is_standard = (options.backends, options.through) == (None, "interpreter")
    target = TARGETS.get((suite, options.threads)) if is_standard else None
    aim = " (target {}x, and {}x for every model)".format(*target) if target else ""
    print(f"\nGeometric mean {geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x{aim}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="+", help="suite names, folders or .tflite files")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each engine and model")
    parser.add_argument("--backends", help="such as xnnpack; the default plan otherwise")
    parser.add_argument("--peers", default="litert,openvino", help=f"from {', '.join(PEERS)}")
    parser.add_argument("--through", choices=INTERFACES, default="interpreter")
    parser.add_argument("--precision", choices=["float32", "bf16"], default="float32")
    rows = {target.name: target for target in targets.runnable_targets()}
    parser.add_argument("--target", choices=list(rows), help="mask the CPU's wider features")
    options = parser.parse_args()
    if options.target:
        targets.host_target = lambda: rows[options.target]
    for suite in options.suites:
        run_suite(suite, options)


if __name__ == "__main__":
    main()

"""`bench`: latency, load time and memory of each back end, beside stock LiteRT."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from litelower.planning.plan import InputShapes, Plan, resolve_shapes
from litelower.planning.registry import Backends, backend_names, listed, name_of
from litelower.tools.bench.footprint import DEFAULT, STOCK, Engine, Footprint, measure
from litelower.tools.bench.inputs import Files, inputs_to_time
from litelower.tools.bench.timing import Inputs, SignatureInputs, race
from litelower.tools.media.samples import Preprocessing
from litelower.tools.signatures import subgraph_of
from litelower_models.format.reader import ModelSource, is_bundle, read_model
from litelower_models.format.writer import file_content


@dataclass(frozen=True)
class Measurement:
    """Times are in seconds. An engine that cannot run the model has only a `failure`."""

    engine: str  # "default", a back end, or "litert"
    failure: str | None = None
    nodes: int | None = None  # how many of the unfolded nodes this back end takes itself
    median: float | None = None
    p90: float | None = None
    p99: float | None = None
    cold_load: float | None = None  # with an empty kernel cache
    load: float | None = None
    memory_bytes: int | None = None


def bench(
    model: ModelSource,
    backends: Backends | None = None,
    input_shapes: InputShapes | None = None,
    num_threads: int = 1,
    *,
    precision: str = "float32",
    seconds: float = 1.0,
    seed: int = 0,
    signature: str | None = None,
    files: Files = (),
    preprocessing: Preprocessing | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Measurement]:
    """Time whole calls, for about `seconds` with each back end in turn.

    A `signature` is called through its runner. The input is the first of `files`, or else random.
    """
    parsed = read_model(model)
    subgraph = subgraph_of(parsed, signature)
    resizes = resolve_shapes(parsed, input_shapes, subgraph)
    plan = Plan(parsed, backends, resizes)
    plan.raise_for_errors()
    arrays = inputs_to_time(plan, signature, files, preprocessing, seed)
    inputs: Inputs = arrays
    if signature is not None:
        by_index = dict(zip(parsed.subgraphs[subgraph].inputs, arrays, strict=True))
        names = next(each.inputs for each in parsed.signatures if each.key == signature)
        inputs = SignatureInputs(signature, {name: by_index[i] for name, i in names.items()})
    source: str | bytes
    if isinstance(model, str | os.PathLike) and not is_bundle(model):
        source = os.fspath(model)
    else:
        source = file_content(parsed)
    choices = [DEFAULT, *backend_names()] if backends is None else listed(backends)
    by_name = {name_of(choice): choice for choice in (*choices, STOCK)}
    engines = [Engine(choice, num_threads, precision) for choice in by_name.values()]
    # Every engine's child starts in the same way, so that their figures compare.
    inherit = any(engine.needs_this_process for engine in engines)
    loads: dict[str, tuple[Footprint | str, Footprint | str]] = {}
    for done, engine in enumerate(engines):
        progress(done, len(engines) + 1)
        with tempfile.TemporaryDirectory() as cache:
            cold = measure(engine, source, inputs, cache, inherit)
            warm = measure(engine, source, inputs, cache, inherit) if os.listdir(cache) else cold
        loads[engine.name] = cold, warm
    progress(len(engines), len(engines) + 1)
    working = [engine for engine in engines if isinstance(loads[engine.name][1], Footprint)]
    calls = {engine.name: engine.open(source, inputs) for engine in working}
    samples = race(calls, seconds, settle=num_threads > 1)

    def summarise(engine: Engine) -> Measurement:
        cold, warm = loads[engine.name]
        if isinstance(cold, str) or isinstance(warm, str):
            return Measurement(engine.name, str(cold if isinstance(cold, str) else warm))
        taken = None
        if engine.name not in (DEFAULT, STOCK):
            own = Plan(parsed, engine.backends, resizes)
            graphs = [own.graphs[graph] for graph in own.entries[subgraph].walk()]
            steps = (p.step for g in graphs for p in g.placements if p.backend == engine.name)
            taken = len({(step.subgraph, step.index) for step in steps})
        median, p90, p99 = np.percentile(samples[engine.name], [50, 90, 99]).tolist()
        loading = cold.load_seconds, warm.load_seconds, warm.memory_bytes
        return Measurement(engine.name, None, taken, median, p90, p99, *loading)

    return [summarise(engine) for engine in engines]

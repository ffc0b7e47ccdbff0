"""Run a seeded whole graph as a user might, and hold it to LiteRT."""

from contextlib import ExitStack

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import litelower
from litelower_models.format.writer import write_model
from support import jit, oracle
from support.leeway import Leeway
from support.whole_graphs import random_graph

BACKENDS = ("jit", "xnnpack", "numpy")


def through_load(content, calls, threads):
    run = litelower.load(content, BACKENDS, num_threads=threads, fallback=False)
    return [run(*inputs) for inputs in calls], run.report


def through_interpreter(content, calls, threads):
    ours = litelower.Interpreter(model_content=content, num_threads=threads, backends=BACKENDS)
    ours.allocate_tensors()
    return oracle.invoke_each(ours, calls), ours.report


def through_delegate(content, calls, threads):
    delegate = litelower.Delegate(content, BACKENDS)
    host = Interpreter(
        model_content=content, num_threads=threads, experimental_delegates=[delegate]
    )
    host.allocate_tensors()
    return oracle.invoke_each(host, calls), delegate.report


INTERFACES = (through_load, through_interpreter, through_delegate)


def check_seed(seed):
    graph, rng = random_graph(seed), np.random.default_rng([seed, 2])
    interface, threads = INTERFACES[rng.integers(3)], int(rng.integers(1, 3))
    # Small tensors are cut into strips and shared among threads too, if the machine seems tiny.
    is_cramped = not graph.is_large and rng.random() < 0.4
    try:
        with ExitStack() as stack:
            if is_cramped:
                name, size = jit.targets.host_target().name, 2 ** int(rng.integers(9, 16))
                stack.enter_context(jit.on_target(name, cache_bytes=size))
                stack.enter_context(jit.eager_threads())
            results, report = interface(write_model(graph.model), graph.calls, threads)
        places = {report.runs_on(node) for node in report.nodes if node.status != "folded"}
        assert "jit" in places
        if interface is through_load and all(node.op != "CUMSUM" for node in report.nodes):
            assert places == {"jit"}
        Leeway(graph).assert_allows(results)
    except Exception as error:
        ops = [" ".join(node.op for node in each.nodes) for each in graph.model.subgraphs]
        way = f"{interface.__name__}, {threads} threads{', cramped' * is_cramped}"
        error.add_note(f"{graph.arithmetic} {graph.calls[0][0].shape}, {way}: {' | '.join(ops)}")
        raise
    return report

"""The workers: shared among callers, asleep when idle, and not needed after a fork."""

import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import litelower
from litelower_lowering.backends.jit import targets
from litelower_lowering.backends.jit.runtime import program
from support import jit
from support.networks import Network

pytestmark = jit.needs_jit


@pytest.fixture(scope="module")
def loaded():
    net = Network(0, "int8", (1, 20, 20, 16))
    model, data = net.finish(net.bottleneck(net.residual(net.input))), net.data()
    with jit.eager_threads(6):
        run = litelower.load(model, ["jit"], num_threads=6)
    return run, data, litelower.load(model, ["jit"])(data)[0]


def test_many_callers_share_the_workers(loaded):
    run, data, expected = loaded
    with ThreadPoolExecutor(4) as pool:
        for (actual,) in pool.map(run, [data] * 200):
            np.testing.assert_array_equal(actual, expected)
    assert sum(thread.name == "litelower worker" for thread in threading.enumerate()) >= 5


def test_idle_workers_go_to_sleep(loaded):
    run, data, _ = loaded
    run(data)
    _, workers = program._shared(targets.host_target())
    for _ in range(3000):
        if not workers.count_awake():
            break
        time.sleep(0.01)
    assert workers.count_awake() == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_a_threaded_model(loaded):
    run, data, expected = loaded
    run(data)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(run(data)[0], expected)
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_small_layers_stay_on_one_thread():
    net = Network(0, "float32", (1, 4, 4, 8))
    with jit.image_for(targets.host_target()) as images:
        litelower.load(net.finish(net.bottleneck(net.input)), ["jit"], num_threads=2)
    assert images[0].schedule.threads_used == 1
